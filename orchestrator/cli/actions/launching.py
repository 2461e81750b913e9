"""The `run` and `start` commands."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass

from orchestrator import durations
from orchestrator.app import operations
from orchestrator.app import start as app_start
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.start import StartRequest
from orchestrator.cli import terminal
from orchestrator.cli.actions import following
from orchestrator.cli.display import parts, run_views
from orchestrator.cli.inputs import flags
from orchestrator.cli.inputs.csv_files import Conventions, DateOrder, DecimalMark
from orchestrator.cli.inputs.run_inputs import each, single
from orchestrator.cli.load_app import load_app
from orchestrator.errors import InvalidInput
from orchestrator.queries.run_status import RunStatus
from orchestrator.text import safe


@dataclass(frozen=True)
class Launch:
    app: str
    saga: str
    input: str | None
    id: str | None
    each: str | None
    labels: list[str] | None
    dates: DateOrder | None
    decimal: DecimalMark | None
    policies: str | None
    db: str | None
    delay: str | None = None


def start(launch: Launch, as_json: bool) -> None:
    with _started(launch, quiet=True) as (app, ids):
        statuses = operations.statuses(app, ids) if as_json else []
    if as_json:
        terminal.print_json(statuses if launch.each is not None else statuses[0])
    else:
        print(*map(safe, ids), sep="\n", end="\n" if ids else "")


def run(launch: Launch, as_json: bool) -> int:
    with _started(launch, quiet=as_json, to_run=True) as (app, ids):
        terminal.show_logs(logging.ERROR)
        if launch.each is None:
            following.one_run(app, ids[0], silent=as_json)
        else:
            following.many_runs(app, ids, silent=as_json)
        statuses = operations.statuses(app, ids)
    if launch.each is None:
        terminal.show(statuses[0], run_views.outcome, as_json)
        return int(statuses[0].status != "completed")
    if as_json:
        terminal.print_json(statuses)
    else:
        _summarise(statuses)
    return int(any(status.ended_at is None for status in statuses))


@contextmanager
def _started(
    launch: Launch, *, quiet: bool, to_run: bool = False
) -> Iterator[tuple[Orchestrator, list[str]]]:
    """`quiet` sends what the user's code prints to standard error, so that ours stands alone."""
    if launch.input is not None and launch.each is not None:
        raise InvalidInput("Give --input for one run or --each for many, not both.")
    labels = flags.labels(launch.labels)
    delay = None if launch.delay is None else durations.parse(launch.delay, "--delay")
    with (
        redirect_stdout(sys.stderr if quiet else sys.stdout),
        load_app(launch.app, launch.db, launch.policies) as app,
    ):
        program = app._runtime.registry.find(launch.saga)
        if launch.each is None:
            entries = [
                StartRequest(single(launch.input, app._runtime.max_value_bytes), launch.id, "The input")
            ]
        else:
            entries = each(launch.each, program.input, launch.id, Conventions(launch.dates, launch.decimal))
        prepared = app_start.prepare(app._runtime, program, entries, labels, delay)
        yield app, (app_start.with_any_delay(prepared) if to_run else prepared).start()


def _summarise(statuses: list[RunStatus]) -> None:
    console = terminal.console()
    others = [status for status in statuses if status.status != "completed"]
    # Those that need attention come first.
    others.sort(key=lambda status: status.ended_at is not None)
    if others:
        console.print(run_views.not_completed(others[: parts.MAX_LISTED]))
    if unlisted := others[parts.MAX_LISTED :]:
        console.print(f"... and {len(unlisted):,} more. List them with: orchestrator runs --status STATUS")
    console.print(run_views.counts(Counter(status.status for status in statuses)))
