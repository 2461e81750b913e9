"""A run in so many characters, for a model's context. What matters least is cut first."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from orchestrator.events import types as events
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import Record
from orchestrator.queries import runs
from orchestrator.queries.plans import Plans
from orchestrator.queries.rows import TaskFields
from orchestrator.queries.run_status import RunStatus, StepStatus, error_of
from orchestrator.rules.common import name_of, task_name
from orchestrator.store import log_scans
from orchestrator.store.connection import Connection
from orchestrator.text import safe, signed

_RECENT_EVENTS = 200
_MAX_RECENT = 10
# No line is cut shorter than this to make room for another, or longer than that however much room there is.
_LINE_CHARS = 100, 4_000
# How a task that has failed or is open is labelled, the most urgent first.
_LABELS = {
    "escalated": "ESCALATED",
    **dict.fromkeys(("failed", "skipped", "completed", "cancelled"), "FAILED"),
    **dict.fromkeys(("delayed", "running", "ready", "waiting"), "OPEN"),
}
_AFTERMATH = {"skipped": "was skipped", "completed": "its fallback stood in", "cancelled": "was cancelled"}


def brief(connection: Connection, plans: Plans, stream: str, max_chars: int) -> str:
    status = runs.one(connection, plans, stream)
    recent = list(log_scans.of_stream(connection, stream, max(status.version - _RECENT_EVENTS, 0)))
    return _fit(_lines(status, runs.troubled_or_open(connection, stream), recent), max_chars)


def _lines(status: RunStatus, tasks: list[TaskFields], recent: list[Record]) -> Iterator[str]:
    """Failures, open work, the input, results from the latest back, the latest news, and what is to come."""
    yield f"Run {status.id!r:.60} of saga {status.saga!r:.60} is {status.status} (version {status.version})."
    if error := status.error:
        yield f"ERROR{f' in {error.step}' if error.step else ''}: {error}"
    alike = defaultdict(list)
    for task in sorted(tasks, key=lambda task: (task.error is None, list(_LABELS).index(task.phase))):
        if task.role != "deadline" or task.phase == "escalated":
            alike[task.step, task.role, task.phase].append(task)
    yield from (_trouble(status, *group) for group in alike.values())
    if status.waiting_for:
        yield f"WAITING for {status.waiting_for}"
    if status.unconsumed_signals:
        yield f"UNCONSUMED signals: {_json(status.unconsumed_signals)}"
    yield f"input: {_json(status.input)}"
    told = {(task.step, task.phase) for task in tasks if task.role == "do"}
    for name, step in reversed(status.steps.items()):
        if (
            step.result is not None
            or step.items
            or (step.status != "pending" and (name, step.status) not in told)
        ):
            yield f"{name}: {_standing(step)}" + (
                "" if step.result is None else f", result {_json(step.result)}"
            )
    yield from list(filter(None, map(_news, reversed(recent))))[:_MAX_RECENT]
    if pending := [name for name, step in status.steps.items() if step.status == "pending"]:
        yield f"not reached ({len(pending):,}): {', '.join(pending)}"
    if status.labels:
        yield f"labels: {_json(status.labels)}"


def _trouble(status: RunStatus, task: TaskFields, *others: TaskFields) -> str:
    parts = [
        task_name(task.step, task.role, task.item) + (f" and {len(others):,} more items" if others else "")
    ]
    if task.phase == "escalated":
        parts.append(f"a person must resolve {status.id}@{task.escalation}")
    elif task.phase != "failed":
        phase = "waiting" if task.awaits else task.phase
        step = status.steps.get(task.step)
        owner = signed(task.owner or "", step.via if step else None)
        parts.append(f"running on {owner}" if phase == "running" else _AFTERMATH.get(phase, phase))
    if task.attempts > 1:
        parts.append(f"attempt {task.attempts}")
    error = error_of(task.error, task.step)
    return f"{_LABELS[task.phase]} {', '.join(parts)}" + (
        f": {error}" if error not in (None, status.error) else ""
    )


def _standing(step: StepStatus) -> str:
    parts = [step.status, *[f"attempt {step.attempts}"] * (step.attempts > 1)]
    parts += [f"{count:,} items {status}" for status, count in (step.items or {}).items()]
    return ", ".join(parts + ["a late result differs"] * step.disputed)


def _news(record: Record) -> str | None:
    if record.type not in (
        "Checkpointed",
        "SignalReceived",
        "TaskFailed",
        "LeaseExpired",
        "EscalationResolved",
    ):
        return None
    match event := decode(record):
        case events.Checkpointed(effect="request"):
            what = f"{name_of(event)} made the request {event.name}"
        case events.Checkpointed():
            what = f"{name_of(event)} stored {event.name} = {_json(event.value)}"
        case events.SignalReceived():
            what = f"signal {event.name} came with {_json(event.payload)}"
        case events.TaskFailed(then="retry"):
            what = f"attempt {event.attempt} of {name_of(event)} failed. {event.error}"
        case events.LeaseExpired():
            what = f"{event.worker} lost its lease on {name_of(event)}"
        case events.EscalationResolved():
            what = (
                f"{signed(event.by, record.actor)} chose {event.action} for {name_of(event)}: {event.reason}"
            )
        case _:
            return None
    return f"at version {record.version}: {what}"


def _json(value: Any) -> str:
    return to_json(value)[: 4 * _LINE_CHARS[1] + 4].decode(errors="ignore")


def _fit(lines: Iterator[str], room: int) -> str:
    """As many lines as fit when cut short, and then as much of each as there is room for."""
    least, most = _LINE_CHARS
    kept, used, left_out = list[str](), -1, 0
    for line in lines:
        if left_out or (kept and used + 1 + min(len(line), least) > room):
            left_out += 1
        else:
            # So no user's text can begin a line of its own.
            kept.append(safe(line[: 2 * most]))
            used += 1 + min(len(kept[-1]), least)
    # The note gives way to the first three lines, which say what went wrong.
    while left_out and used + 1 + len(_note(left_out)) > room and len(kept) > 3:
        used, left_out = used - 1 - min(len(kept.pop()), least), left_out + 1
    end = [_note(left_out)] if left_out and used + 1 + len(_note(left_out)) <= room else []
    spare = room - used - sum(len(each) + 1 for each in end)
    for index, line in enumerate(kept):
        # The earlier a line, the more of what is left it may take, but never all.
        needy = any(len(later) > least for later in kept[index + 1 :])
        width = min(least + (spare // 2 if needy else spare), most) if spare > 0 else least
        spare -= max(min(len(line), width) - least, 0)
        kept[index] = line if len(line) <= width else line[: width - 3] + "..."
    return "\n".join(kept + end)[:room]


def _note(count: int) -> str:
    return f"({count:,} more left out)"
