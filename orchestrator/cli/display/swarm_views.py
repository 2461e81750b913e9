"""How queues, workers and advice look on a terminal."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from rich.console import Group, RenderableType
from rich.text import Text

from orchestrator.app.tuning import Advice
from orchestrator.cli.display.parts import table, word
from orchestrator.cli.terminal import text
from orchestrator.durations import in_words
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.workers import WorkerStatus
from orchestrator.text import signed

_BAR_CELLS = 16
_PACE = "oldest wait", "rate", "time left"
_NO_QUEUES = "No task is queued or running."


def depth(status: QueueStatus) -> int:
    return status.ready + status.running + status.delayed


def queues(statuses: Sequence[QueueStatus]) -> RenderableType:
    rows = [(each.name, each.ready, each.running, each.delayed, *_pace(each)) for each in statuses]
    headers = "queue", "ready", "running", "delayed", *_PACE
    policies = [text(f"{each.name}: {policy}", "dim") for each in statuses if (policy := _policy(each))]
    return Group(table(headers, rows, headers[1:]), *policies) if rows else text(_NO_QUEUES)


def bars(statuses: Sequence[QueueStatus], peaks: Mapping[str, int]) -> RenderableType:
    """A bar fills as its queue drains from the greatest depth seen. A drained queue keeps its bar."""
    by_name, rows = {each.name: each for each in statuses}, []
    for name in sorted({*peaks, *by_name}):
        status = by_name.get(name)
        left = depth(status) if status else 0
        done = 1 - left / max(peaks[name], 1)
        cells = int(done * _BAR_CELLS)
        bar = text("\u2501" * cells, "green") + text("\u2500" * (_BAR_CELLS - cells), "dim")
        rows.append((name, bar, f"{int(done * 100)}%", f"{left:,}", *(_pace(status) if status else ())))
    headers = "queue", "", "done", "depth", *_PACE
    return table(headers, rows, headers[1:]) if rows else text(_NO_QUEUES)


def workers(statuses: Sequence[WorkerStatus]) -> RenderableType:
    rows = [
        (
            signed(each.name, each.via),
            word(each.state),
            f"{each.running}/{each.concurrency}",
            each.backlog,
            each.steals,
            ", ".join(each.tags),
            ", ".join(each.queues or ["(all)"]),
            in_words(max((datetime.now(UTC) - each.seen_at).total_seconds(), 0)),
        )
        for each in statuses
    ]
    if not rows:
        return text("No workers. Start one with: orchestrator worker APP")
    counts = "state", "running", "backlog", "steals"
    return table(("worker", *counts, "tags", "queues", "silent"), rows, (*counts, "silent"))


def advice(found: Sequence[Advice]) -> RenderableType:
    lines = [
        line
        for each in found
        for line in (
            text(f"{each.queue}, {each.topic}: ", "bold") + text(each.advice),
            text(f"  {each.because}", "dim"),
        )
    ]
    return (
        Group(*lines)
        if lines
        else text("No task has completed in these events, so there is nothing to go by.")
    )


def _pace(status: QueueStatus) -> tuple[str, str, Text]:
    rate = status.rate
    left = word("paused") if status.paused else text(in_words(status.time_left) if status.time_left else "")
    return (
        "" if status.oldest_wait is None else in_words(status.oldest_wait),
        _rate(rate) if rate else "",
        left,
    )


def _rate(per_s: float) -> str:
    count, unit = next(
        (each for each in ((per_s, "s"), (per_s * 60, "m")) if each[0] >= 1), (per_s * 3_600, "h")
    )
    return f"{count:,.0f}/{unit}" if count >= 100 else f"{count:.3g}/{unit}"


def _policy(status: QueueStatus) -> str:
    limits = {
        "policy": status.policy != "pull" and status.policy,
        "concurrency": status.concurrency,
        "per_key": status.per_key,
        "rate": status.rate_limit and _rate(status.rate_limit),
        "max_depth": status.max_depth,
        "steal": not status.steal and "no",
        "steal_after": status.steal_after and in_words(status.steal_after),
    }
    return " ".join(f"{name}={value}" for name, value in limits.items() if value)
