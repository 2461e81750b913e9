"""The work of the commands about queues and workers."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from rich.live import Live

from orchestrator.app import operations, tuning
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli import terminal
from orchestrator.cli.display import swarm_views
from orchestrator.cli.terminal import show, text
from orchestrator.clock import steady
from orchestrator.errors import Unreachable
from orchestrator.limits import MAX_COUNT, check_int
from orchestrator.queries.queues import QueueStatus

_REFRESH_S = 0.5
# Counting a very deep queue takes a while, and watching it must not keep the database busy.
_REST_PER_READ = 4


def queues(db: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        show(app.queues(), swarm_views.queues, as_json)


def watch(db: str | None, as_json: bool) -> None:
    """Away from a terminal, it prints a table, or a line of JSON, whenever a count has changed."""
    console, peaks, shown = terminal.console(), Counter[str](), None
    with (
        operations.existing(db) as app,
        suppress(KeyboardInterrupt),
        Live(console=console, auto_refresh=False, redirect_stdout=False) as live,
    ):
        for statuses in _readings(app):
            peaks |= Counter({each.name: swarm_views.depth(each) for each in statuses})
            counts = [(each.name, each.ready, each.running, each.delayed, each.paused) for each in statuses]
            if console.is_terminal and not as_json:
                live.update(swarm_views.bars(statuses, peaks), refresh=True)
            elif counts != shown and as_json:
                terminal.print_json(statuses, one_line=True)
            elif counts != shown:
                console.print(swarm_views.bars(statuses, peaks))
            shown = counts


def workers(db: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        show(app.workers(), swarm_views.workers, as_json)


def set_paused(db: str | None, queue: str, paused: bool, version: int | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        (app.pause if paused else app.resume)(queue, expected_version=version)
        status = operations.queue(app, queue)
    state = "paused" if status.paused else "not paused"
    show(status, lambda _: text(f"Queue {queue} is {state}, with {status.ready:,} ready."), as_json)


def tune(db: str | None, last: int, as_json: bool) -> None:
    check_int(last, "--last", 1, MAX_COUNT)
    with operations.existing(db) as app:
        show(tuning.advise(app, last), swarm_views.advice, as_json)


def _readings(app: Orchestrator) -> Iterator[list[QueueStatus]]:
    while True:
        began = steady()
        with suppress(Unreachable):
            yield app.queues()
        time.sleep(max(_REFRESH_S, (steady() - began) * _REST_PER_READ))
