"""How statuses and events look on a terminal."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal import text
from orchestrator.events.envelope import Event
from orchestrator.projections.queues import QueueStatus
from orchestrator.projections.status import ErrorInfo, RunStatus
from orchestrator.projections.workers import WorkerStatus
from orchestrator.store.database import Finding

_STYLES = {
    "green": ("completed", "done", "idle", "busy", "ok"),
    "yellow": (
        "compensating",
        "compensated",
        "cancelled",
        "skipped",
        "undoing",
        "undone",
        "retry",
        "draining",
        "warning",
    ),
    "red": ("failed", "escalated", "abandoned", "dead", "expired", "late", "fault"),
    "cyan": ("running",),
}
_STYLE_OF = {word: style for style, words in _STYLES.items() for word in words}
_MAX_VALUE_CHARS = 120


def word(status: str) -> Text:
    return text(status, _STYLE_OF.get(status, "dim"))


def run(status: RunStatus) -> RenderableType:
    facts = [
        ("run", status.id),
        ("saga", f"{status.saga} (version {status.saga_version})"),
        ("status", word(status.status) + text(f" at version {status.version}")),
        ("input", _value(status.input)),
        ("labels", ", ".join(f"{name}={value}" for name, value in status.labels.items())),
        ("started", _time(status.created_at)),
        ("ended", status.ended_at and _time(status.ended_at)),
        ("waiting for", status.waiting_for),
        ("error", cause(status)),
    ]
    steps = [
        (
            name,
            word(step.status) + text(" (a late result differs)" if step.disputed else "", "red"),
            step.attempts or "",
            step.owner,
            _error(step.error) if step.error else "" if step.result is None else _value(step.result),
        )
        for name, step in status.steps.items()
    ]
    return Group(
        _table((), [(text(name, "bold"), value) for name, value in facts if value]),
        Text(),
        _table(("step", "status", "attempts", "owner", "result or error"), steps),
    )


def outcome(status: RunStatus) -> Text:
    why = _why_not_completed(status)
    if status.status == "completed":
        result = next(reversed(status.steps.values())).result
        why = None if result is None else f"result {_value(result)}"
    return text(f"Run {status.id} is ") + word(status.status) + text(f" ({why})" if why else "")


def runs(statuses: Sequence[RunStatus]) -> RenderableType:
    rows = [(each.id, each.saga, word(each.status), _time(each.created_at), cause(each)) for each in statuses]
    return _table(("run", "saga", "status", "started", "cause"), rows) if rows else text("No runs.")


def not_completed(statuses: Sequence[RunStatus]) -> RenderableType:
    rows = [(each.id, word(each.status), _why_not_completed(each)) for each in statuses]
    return _table(("run", "status", "cause"), rows)


def counts(by_status: Counter[str]) -> Text:
    total = by_status.total()
    parts = [text(f"{count:,} ") + word(status) for status, count in by_status.most_common()]
    return text(f"{total:,} run{'' if total == 1 else 's'}{': ' if parts else ''}") + text(", ").join(parts)


def queues(statuses: Sequence[QueueStatus]) -> RenderableType:
    rows = [(each.name, each.ready, each.running, each.delayed) for each in statuses]
    return _table(("queue", "ready", "running", "delayed"), rows) if rows else text("No tasks are open.")


def findings(found: Sequence[Finding]) -> RenderableType:
    return _table(
        ("check", "status", "detail"), [(each.check, word(each.status), each.detail) for each in found]
    )


def workers(statuses: Sequence[WorkerStatus]) -> RenderableType:
    rows = [
        (
            each.name,
            word(each.state),
            f"{each.running}/{each.concurrency}",
            ", ".join(each.queues or ["(all)"]),
            _time(each.seen_at),
        )
        for each in statuses
    ]
    if not rows:
        return text("No workers. Start one with: orchestrator worker APP")
    return _table(("worker", "state", "running", "queues", "last seen"), rows)


def event(each: Event) -> Text:
    head = f"{each.position:>6}  {_time(each.at, 'microseconds')}  {each.stream} v{each.version}  "
    data = dict(each.data)
    if "error" in data:
        data["error"] = failure(data["error"])
    # What is unset says nothing to a reader, but a value of the user's does.
    shown = [f"{key}={_value(value)}" for key, value in data.items() if value or key in ("input", "result")]
    return text(head, "dim") + text(each.type, "bold") + text(f"  {' '.join(shown)}  by {each.actor}")


def cause(status: RunStatus) -> str:
    error = status.error
    if error is None:
        return ""
    return f"{error.step}: {_error(error)}" if error.step else _error(error)


def failure(error: Mapping[str, Any]) -> str:
    """The error in an event's data."""
    return f"{error['type']}: {error['message']}"


def _why_not_completed(status: RunStatus) -> str | None:
    return cause(status) or (status.waiting_for and f"waiting for {status.waiting_for}")


def _error(error: ErrorInfo) -> str:
    return f"{error.type}: {error.message}" if error.message else error.type


def _value(value: Any) -> str:
    written = json.dumps(value, ensure_ascii=False)
    return written if len(written) <= _MAX_VALUE_CHARS else f"{written[: _MAX_VALUE_CHARS - 3]}..."


def _time(moment: datetime, precision: str = "seconds") -> str:
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def _table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers or ("", ""):
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(
            *(cell if isinstance(cell, Text) else text("" if cell is None else cell) for cell in row)
        )
    return table
