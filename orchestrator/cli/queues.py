"""This module holds the commands about queues: `queues`, `pause`, `resume`, `tune` and `breakers`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import coloured, table, table_or, timestamp
from orchestrator.cli.terminal import show, text
from orchestrator.clock import steady
from orchestrator.durations import in_words
from orchestrator.errors import Unreachable
from orchestrator.limits import MAX_COUNT, check_int

if TYPE_CHECKING:
    from orchestrator import BreakerStatus, Orchestrator, QueueStatus
    from orchestrator.app.tuning_advice import Advice

_REFRESH_S = 0.5
# Counting a very deep queue is slow. So that `--watch` does not keep the database busy, it sleeps at least
# this many times as long as its last query took.
_SLEEP_PER_QUERY = 4
_BAR_CELLS = 16
_PACE_HEADERS = "oldest wait", "rate", "time left"
_NO_QUEUES = "No task is queued or running."

QueueName = Annotated[str, Argument(metavar="QUEUE", help="The queue's name.")]

commands = CommandSet(Panel.WORK)


@commands.add("orchestrator queues", "orchestrator queues --watch")
def queues(
    watch: Annotated[
        bool, Option("--watch", help="Show a live progress bar for each queue, until Ctrl-C.")
    ] = False,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Show how many tasks each queue has, and how fast it drains."""
    with open_database(db) as app:
        if watch:
            _watch(app, as_json)
        else:
            show(app.queues(), render_queues, as_json)


@commands.add("orchestrator pause default")
def pause(
    queue: QueueName,
    expected_version: flags.ExpectedVersion = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Stop workers from taking tasks from a queue.

    Tasks that are already running finish. New tasks wait in the queue until you resume it.
    """
    with open_database(db) as app:
        app.pause(queue, expected_version=expected_version)
        _show_whether_paused(app, queue, as_json)


@commands.add("orchestrator resume default")
def resume(
    queue: QueueName,
    expected_version: flags.ExpectedVersion = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Let workers take tasks from a paused queue again."""
    with open_database(db) as app:
        app.resume(queue, expected_version=expected_version)
        _show_whether_paused(app, queue, as_json)


@commands.add("orchestrator tune")
def tune(
    last: Annotated[int, Option(metavar="N", help="How many of the latest events to analyse.")] = 200_000,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Suggest settings for workers and queues, from recent events.

    The advice covers the length of leases, the size of tasks and work stealing. Nothing is changed.
    """
    from orchestrator.app import tuning_advice

    check_int(last, "--last", 1, MAX_COUNT)
    with open_database(db) as app:
        show(tuning_advice.advise(app, last), _render_advice, as_json)


@commands.add("orchestrator breakers")
def breakers(db: flags.Db = None, as_json: flags.Json = False) -> None:
    """List the circuit breakers, and show which are open.

    A circuit breaker opens after repeated failures of a step. While it is open, the step fails at once,
    or waits in its queue if the breaker has when_open="wait".
    """
    with open_database(db) as app:
        show(app.breakers(), _render_breakers, as_json)


def render_queues(statuses: Sequence[QueueStatus]) -> RenderableType:
    """Formats queues as a table, followed by the settings of each queue that has any."""
    if not statuses:
        return text(_NO_QUEUES)
    rows = [(each.name, each.ready, each.running, each.delayed, *_pace_cells(each)) for each in statuses]
    headers = "queue", "ready", "running", "delayed", *_PACE_HEADERS
    settings = [text(f"{each.name}: {line}", "dim") for each in statuses if (line := _settings_text(each))]
    return Group(table(headers, rows, no_wrap=headers[1:]), *settings)


def _show_whether_paused(app: Orchestrator, queue: str, as_json: bool) -> None:
    from orchestrator.app import internal_api

    status = internal_api.queue_status(app, queue)
    state = "paused" if status.paused else "not paused"
    show(status, lambda _: text(f"Queue {queue} is {state}, with {status.ready:,} ready."), as_json)


def _watch(app: Orchestrator, as_json: bool) -> None:
    """Redraws the queues until Ctrl-C. In a pipe, or as JSON, it prints again whenever a count changes."""
    from rich.live import Live

    console, peaks, printed = terminal.console(), Counter[str](), None
    with (
        suppress(KeyboardInterrupt),
        Live(console=console, auto_refresh=False, redirect_stdout=False) as live,
    ):
        for statuses in _poll_queues(app):
            peaks |= Counter({each.name: _depth(each) for each in statuses})
            counts = [(each.name, each.ready, each.running, each.delayed, each.paused) for each in statuses]
            if console.is_terminal and not as_json:
                live.update(_render_bars(statuses, peaks), refresh=True)
            elif counts != printed and as_json:
                terminal.print_json(statuses, one_line=True)
            elif counts != printed:
                console.print(_render_bars(statuses, peaks))
            printed = counts


def _poll_queues(app: Orchestrator) -> Iterator[list[QueueStatus]]:
    """Yields the queues' statuses for ever, and skips a reading while the database is unreachable."""
    while True:
        started = steady()
        with suppress(Unreachable):
            yield app.queues()
        time.sleep(max(_REFRESH_S, (steady() - started) * _SLEEP_PER_QUERY))


def _depth(status: QueueStatus) -> int:
    return status.ready + status.running + status.delayed


def _render_bars(statuses: Sequence[QueueStatus], peaks: Mapping[str, int]) -> RenderableType:
    """Draws a progress bar for each queue, which fills as the queue drains.

    `peaks` has the most tasks that each queue has held, which counts as 0%. A drained queue keeps its bar.
    """
    by_name, rows = {each.name: each for each in statuses}, []
    for name in sorted({*peaks, *by_name}):
        status = by_name.get(name)
        left = _depth(status) if status else 0
        done = 1 - left / max(peaks[name], 1)
        cells = int(done * _BAR_CELLS)
        bar = text("\u2501" * cells, "green") + text("\u2500" * (_BAR_CELLS - cells), "dim")
        rows.append((name, bar, f"{int(done * 100)}%", f"{left:,}", *(_pace_cells(status) if status else ())))
    headers = "queue", "", "done", "depth", *_PACE_HEADERS
    return table(headers, rows, no_wrap=headers[1:]) if rows else text(_NO_QUEUES)


def _pace_cells(status: QueueStatus) -> tuple[str, str, Text]:
    """Returns table cells for a queue: its oldest task's wait, its throughput, and the time left to drain."""
    time_left = text(in_words(status.time_left) if status.time_left else "")
    return (
        "" if status.oldest_wait is None else in_words(status.oldest_wait),
        _rate_text(status.rate) if status.rate else "",
        coloured("paused") if status.paused else time_left,
    )


def _rate_text(per_second: float) -> str:
    """Formats a rate per second, minute or hour: whichever is the first to give a count of at least one."""
    if per_second >= 1:
        count, unit = per_second, "s"
    elif per_second * 60 >= 1:
        count, unit = per_second * 60, "m"
    else:
        count, unit = per_second * 3_600, "h"
    return f"{count:,.0f}/{unit}" if count >= 100 else f"{count:.3g}/{unit}"


def _settings_text(status: QueueStatus) -> str:
    """Lists the settings of a queue that differ from the defaults."""
    settings = {
        "policy": status.policy != "pull" and status.policy,
        "concurrency": status.concurrency,
        "per_key": status.per_key,
        "rate": status.rate_limit and _rate_text(status.rate_limit),
        "max_depth": status.max_depth,
        "steal": not status.steal and "no",
        "steal_after": status.steal_after and in_words(status.steal_after),
    }
    return " ".join(f"{name}={value}" for name, value in settings.items() if value)


def _render_advice(advice: Sequence[Advice]) -> RenderableType:
    if not advice:
        return text("No task has completed in these events, so there is nothing to go by.")
    lines = []
    for each in advice:
        lines.append(text(f"{each.queue}, {each.topic}: ", "bold") + text(each.advice))
        lines.append(text(f"  {each.because}", "dim"))
    return Group(*lines)


def _render_breakers(statuses: Sequence[BreakerStatus]) -> RenderableType:
    rows = [
        (each.name, coloured(each.state), each.failures or "", each.probe_at and timestamp(each.probe_at))
        for each in statuses
    ]
    return table_or("No breaker has counted a failure.", ("breaker", "state", "failures", "probe from"), rows)
