"""How replays, explanations and past moments look on a terminal."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from orchestrator.cli import terminal
from orchestrator.cli.display import parts, run_views
from orchestrator.cli.display.parts import table, table_or, time, word
from orchestrator.cli.terminal import text
from orchestrator.durations import in_words
from orchestrator.events.types import Role
from orchestrator.history.explain import Explanation
from orchestrator.history.replay import Change, Frame
from orchestrator.history.snapshot_at import Moment, TaskThen
from orchestrator.history.timeline import Span
from orchestrator.text import signed

_BAR_CELLS = 8, 30
_MAX_PATH_SHOWN = 30


def difference(changes: Sequence[Change]) -> RenderableType:
    rows = [
        (_subject(each), each.field, _held(each, each.before), _held(each, each.after)) for each in changes
    ]
    return table_or("Nothing differs.", ("of", "field", "from", "to"), rows)


def frame(shown: Frame) -> Text:
    lines = [
        text(f"        {_subject(each)} {each.field}: ")
        + _held(each, each.before)
        + text(" -> ")
        + _held(each, each.after)
        for each in shown.changes
    ]
    return Text("\n").join([run_views.event(shown.event), *lines])


def explanation(told: Explanation) -> RenderableType:
    first, *rest = [(time(each.at, "microseconds"), each.text) for each in told.causes]
    parts: list[RenderableType] = [text(first[1], "bold"), *map(text, told.waiting), Text()]
    parts += [table(("at", "because"), rest, whole=("at",))]
    if told.timeline:
        path = list(dict.fromkeys(_name(each.step, each.role, each.item) for each in told.critical_path))
        if len(path) > _MAX_PATH_SHOWN:
            path[_MAX_PATH_SHOWN // 2 : -_MAX_PATH_SHOWN // 2] = [f"({len(path) - _MAX_PATH_SHOWN:,} more)"]
        spent = ", ".join(
            f"{in_words(seconds)} {kind}" for kind, seconds in Counter(told.seconds).most_common()
        )
        parts += [
            Text(),
            _timeline(told),
            Text(),
            text(f"Critical path (*): {' -> '.join(path)}"),
            text(f"Along it: {spent}."),
        ]
    return Group(*parts)


def moment(then: Moment) -> RenderableType:
    queues = [
        (
            each.name,
            word("paused") if each.paused else "",
            each.ready,
            each.running,
            each.delayed,
            each.waiting,
            each.escalated,
        )
        for each in then.queues
    ]
    workers = [(signed(each.name, each.via), each.state, each.running) for each in then.workers]
    held = sum(each.running for each in then.queues)
    queued = sum(each.ready + each.delayed + each.waiting + each.escalated for each in then.queues)
    return Group(
        text(f"At {time(then.at, 'auto')}, ") + run_views.counts(Counter(then.runs)),
        Text(),
        table_or(
            "No queue had work.", ("queue", "", "ready", "running", "delayed", "waiting", "escalated"), queues
        ),
        Text(),
        table_or("No worker was there.", ("worker", "state", "held"), workers),
        *_tasks(then.at, then.held, held, "held by"),
        *_tasks(then.at, then.queued, queued, "backlog of"),
    )


def _tasks(at: datetime, tasks: Sequence[TaskThen], count: int, worker: str) -> list[RenderableType]:
    rows = [
        (
            each.run_id,
            _name(each.step, each.role, each.item),
            each.queue,
            word(each.status),
            each.attempt or "",
            each.worker and signed(each.worker, each.via),
            in_words((at - each.since).total_seconds()),
        )
        for each in tasks
    ]
    more = [text(f"... and {count - len(rows):,} more. See --limit.")] if count > len(rows) else []
    return (
        [
            Text(),
            table(
                ("run", "step", "queue", "status", "try", worker, "for"), rows, whole=("status", "try", "for")
            ),
            *more,
        ]
        if count
        else []
    )


def _timeline(told: Explanation) -> RenderableType:
    began = told.causes[-1].at
    offsets = [max((each.start - began).total_seconds(), 0) for each in told.timeline]
    total = max(offset + each.seconds for offset, each in zip(offsets, told.timeline, strict=True)) or 1
    headers = ["", "step", "was", "from", "for", "worker", "then"]
    rows: list[list[object]] = [
        [
            "*" * each.critical,
            _name(each.step, each.role, each.item),
            each.kind,
            f"+{in_words(offset)}",
            in_words(each.seconds),
            signed(each.worker or "", each.via),
            "so far" if each.outcome is None else each.outcome,
        ]
        for offset, each in zip(offsets, told.timeline, strict=True)
    ]
    # The bars get the room that the words leave.
    taken = sum(max(len(str(cell)) for cell in column) + 2 for column in zip(headers, *rows, strict=True))
    if (cells := min(terminal.console().width - taken, _BAR_CELLS[1])) >= _BAR_CELLS[0]:
        headers.append("timeline")
        for row, offset, each in zip(rows, offsets, told.timeline, strict=True):
            row.append(_bar(each, offset / total * cells, each.seconds / total * cells, cells))
    shown, left_out = table(headers, rows, whole=("was", "from", "for", "timeline")), told.spans - len(rows)
    return Group(shown, text(f"... and {left_out:,} more stretches.")) if left_out else shown


def _bar(span: Span, start: float, length: float, cells: int) -> Text:
    before = min(int(start), cells - 1)
    return text(
        " " * before + ("#" if span.kind == "running" else ".") * min(max(round(length), 1), cells - before)
    )


def _subject(change: Change) -> str:
    return "run" if change.role is None else _name(change.step or "", change.role, change.item)


def _name(step: str, role: Role, item: int | None) -> str:
    return ("" if role == "do" else f"{role} ") + step + ("" if item is None else f"[{item}]")


def _held(change: Change, value: Any) -> Text:
    if value is None:
        return text("-", "dim")
    return (
        word(value)
        if change.field == "status"
        else text(parts.value(value) if change.field == "result" else value)
    )
