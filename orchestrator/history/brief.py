"""This module summarises a run in a limited number of characters, for the prompt of a language model."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from sqlalchemy import bindparam

from orchestrator.events.decoding import decode
from orchestrator.events.descriptions import EventDetails, describe, short_json, task_name
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import SignalReceived, StepCalled, TaskFailed, WaitEnded
from orchestrator.history.questions_and_spending import (
    OUTPUT_EVENTS,
    QuestionTracker,
    quoted,
    spending_in_words,
    who_may_answer,
)
from orchestrator.history.task_names import step_of, workflow_of
from orchestrator.queries import questions, runs
from orchestrator.queries.projection_rows import TaskFields
from orchestrator.queries.run_status import QUESTION_PREFIX, RunStatus, StepStatus, asked_version, error_of
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.graph import Graph
from orchestrator.rules.questions import question_id
from orchestrator.rules.state_machine import WHOLE_RUN_EVENTS
from orchestrator.saga import codec_metadata
from orchestrator.store import log, log_scans
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, constant
from orchestrator.store.tables import EVENTS
from orchestrator.text import counted, name_with_actor, printable

_RECENT_EVENTS = 200
_MAX_RECENT = 10
_MAX_QUESTIONS = 5
_MAX_ARGUMENT_CHARS = 60
# These events add nothing to the run's status, with which a brief begins.
_STATUS_EVENTS = {
    "RunStarted",
    "RunReleased",
    "UndoStarted",
    "RunAbandoned",
    "RunEnded",
    "RunReopened",
    "RunSnapshot",
    "RunQueued",
    "SignalKept",
}
_VALUE_FIELDS = {"input", "value"}
_RECENT_TYPES = {
    "Checkpointed",
    "WorkCommitted",
    "TaskFailed",
    "LeaseExpired",
    "EscalationResolved",
    *WHOLE_RUN_EVENTS - _STATUS_EVENTS,
}
# No line is cut shorter than the minimum to make room for another, and none is longer than the maximum.
_MIN_LINE_CHARS, _MAX_LINE_CHARS = 100, 4_000
# How a task that has failed or is open is labelled, the most urgent first.
_LABELS = {
    "escalated": "ESCALATED",
    **dict.fromkeys(("failed", "skipped", "completed", "cancelled"), "FAILED"),
    **dict.fromkeys(("delayed", "running", "ready", "waiting"), "OPEN"),
}
_AFTER_FAILURE = {
    "skipped": "was skipped",
    "completed": "its fallback stood in",
    "cancelled": "was cancelled",
}
_LATEST_EVENTS = Query(
    Record,
    log_scans.WITHOUT_LARGE_DATA.where(
        EVENTS.c.stream == bindparam("stream"),
        EVENTS.c.type.not_in([constant(each) for each in sorted(OUTPUT_EVENTS)]),
    )
    .order_by(EVENTS.c.version.desc())
    .limit(bindparam("limit")),
)


def brief(connection: Connection, plans: Plans, stream: str, max_chars: int) -> str:
    """Returns a summary of the run of at most `max_chars` characters. What matters least is cut first."""
    status = runs.status(connection, plans, stream)
    graph = plans.graph(connection, runs.plans_and_children(connection, [stream])[stream][0])
    latest = connection.fetch(_LATEST_EVENTS, stream=stream, limit=_RECENT_EVENTS)
    recent = list(log_scans.with_large_data(connection, list(reversed(latest))))
    tasks, published = runs.failed_or_open_tasks(connection, stream), runs.all_published(connection, stream)
    asked = list(_question_lines(connection, status, tasks))
    return _fit(_lines(status, graph, tasks, asked, recent, published), max_chars)


def _question_lines(connection: Connection, status: RunStatus, tasks: list[TaskFields]) -> Iterator[str]:
    """Yields a line for each of the run's oldest open questions."""
    versions = sorted(
        asked_version(task.awaits)
        for task in tasks
        if task.awaits and task.awaits.startswith(QUESTION_PREFIX)
    )
    for version in versions[:_MAX_QUESTIONS]:
        [record] = log.of_stream(connection, RUN_PREFIX + status.id, version - 1, 1)
        if found := questions.from_record(record, status.saga):
            question = found.question
            subject = "" if question.subject is None else f", about {_json(question.subject)}"
            whom = f"{question_id(status.id, version)}, for {who_may_answer(question)}"
            yield f"QUESTION {quoted(question)} ({whom}){subject}"
    if len(versions) > _MAX_QUESTIONS:
        yield f"({counted(len(versions) - _MAX_QUESTIONS, 'more open question')})"


def _lines(
    status: RunStatus,
    graph: Graph,
    tasks: list[TaskFields],
    asked: list[str],
    recent: list[Record],
    published: dict[str, Any],
) -> Iterator[str]:
    """Yields the lines of a run's summary, the most important first.

    The order is failures, open tasks and questions, spending, the input, published values, results from the
    latest back, recent events, and the steps not yet reached. Recent events come before the results of all
    but the latest calls.
    """
    yield f"Run {status.id!r:.60} of saga {status.saga!r:.60} is {status.status} (version {status.version})."
    if error := status.error:
        yield f"ERROR{f' in {error.step}' if error.step else ''}: {error}"
    groups = defaultdict(list)
    for task in sorted(tasks, key=lambda task: (task.error is None, list(_LABELS).index(task.phase))):
        # The line of what the run is waiting for covers a function's concurrent waits.
        if task.phase == "escalated" or not (
            task.role == "deadline" or (task.role == "wait" and task.awaits)
        ):
            is_call = task.step not in graph.nodes
            groups[is_call, step_of(task.step) if is_call else task.step, task.role, task.phase].append(task)
    calls = (decode(record) for record in recent if record.type == "StepCalled")
    arguments = {call.step: call.arguments for call in calls if isinstance(call, StepCalled)}
    workflow = workflow_of(graph.plan)
    yield from (_task_line(status, workflow, arguments, *group) for group in groups.values())
    if status.waiting_for:
        yield f"WAITING for {status.waiting_for}"
    yield from asked
    if spent := spending_in_words(status.spent, status.budget):
        yield f"spent: {spent}"
    if status.unconsumed_signals:
        yield f"UNCONSUMED signals: {_json(status.unconsumed_signals)}"
    yield f"input: {_json(status.input)}"
    if published:
        yield f"published: {_json(published)}"
    already_shown = {(task.step, task.phase) for task in tasks if task.role == "do"}
    already_shown |= {(task.step, "waiting") for task in tasks if task.step == workflow and task.awaits}
    calls_left, earlier_calls = _MAX_RECENT, []
    for name, step in reversed(status.steps.items()):
        if (
            step.result is not None
            or step.items
            or (step.status != "pending" and (name, step.status) not in already_shown)
        ):
            calls_left -= name not in graph.nodes
            if calls_left < 0 and name not in graph.nodes:
                earlier_calls.append(name)
            else:
                yield _step_line(name, step)
    answers = _answer_lines(recent)
    events = (
        answers.get(record.version) or _recent_event_line(record, workflow) for record in reversed(recent)
    )
    yield from islice(filter(None, events), _MAX_RECENT)
    yield from (_step_line(name, status.steps[name]) for name in earlier_calls)
    if pending := [name for name, step in status.steps.items() if step.status == "pending"]:
        yield f"not reached ({len(pending):,}): {', '.join(pending)}"
    if status.labels:
        yield f"labels: {_json(status.labels)}"


def _task_line(
    status: RunStatus, workflow: str | None, arguments: dict[str, Any], task: TaskFields, *others: TaskFields
) -> str:
    """Returns the line of a run's summary for a failed or unfinished task.

    `others` are the tasks for other items or calls of the same step that are in the same state, and share the
    line. `arguments` has those of the run's recent calls.
    """
    name = task_name(task.step, task.role, task.item, workflow)
    if given := arguments.get(task.step):
        name += f" with {short_json(codec_metadata.remove(given), _MAX_ARGUMENT_CHARS)}"
    more = f" and {len(others):,} more {'calls' if task.item is None else 'items'}" if others else ""
    parts = [name + more]
    if task.phase == "escalated":
        parts.append(f"an operator must resolve {status.id}@{task.escalation}")
    elif task.phase != "failed":
        phase = "waiting" if task.awaits else task.phase
        step = status.steps.get(task.step)
        owner = name_with_actor(task.owner or "", step.via if step else None)
        parts.append(f"running on {owner}" if phase == "running" else _AFTER_FAILURE.get(phase, phase))
    if task.attempts > 1:
        parts.append(f"attempt {task.attempts}")
    error = error_of(task.error, task.step)
    return f"{_LABELS[task.phase]} {', '.join(parts)}" + (
        f": {error}" if error not in (None, status.error) else ""
    )


def _step_line(name: str, step: StepStatus) -> str:
    return f"{name}: {_step_summary(step)}" + (
        "" if step.result is None else f", result {_json(step.result)}"
    )


def _step_summary(step: StepStatus) -> str:
    parts = [step.status, *[f"attempt {step.attempts}"] * (step.attempts > 1)]
    parts += [f"{count:,} items {status}" for status, count in (step.items or {}).items()]
    return ", ".join(parts + ["a late result differs"] * step.disputed)


def _answer_lines(recent: list[Record]) -> dict[int, str]:
    """Returns a line for each of these events that has ended a question, by the event's version."""
    tracker, lines = QuestionTracker(), {}
    for record in (each for each in recent if each.type in ("WaitStarted", "WaitEnded")):
        if ending := tracker.ending(record, event := decode(record)):
            answer = event.answer if isinstance(event, WaitEnded) else None
            if answer and not isinstance(answer.value, bool):
                ending = ending._replace(what=f"{ending.what} with {_json(answer.value)}")
            lines[record.version] = f"at version {record.version}: {ending.sentence(_MAX_LINE_CHARS)}"
    return lines


def _recent_event_line(record: Record, workflow: str | None) -> str | None:
    """Returns the line of a run's summary for a recent event, or None if the event is not worth one.

    Only checkpoints, commits, signals, new inputs, retries, expired leases and resolutions get a line.
    """
    if record.type not in _RECENT_TYPES:
        return None
    event = decode(record)
    # A failure that is not retried has a line of its own, among the failed tasks.
    if isinstance(event, TaskFailed) and event.then != "retry":
        return None
    # A token that may read a brief may not be allowed to know who sent a signal.
    if isinstance(event, SignalReceived):
        return f"at version {record.version}: signal {event.name!r} came with {_json(event.payload)}"
    values = {
        name: codec_metadata.remove(getattr(event, name)) for name in vars(event).keys() & _VALUE_FIELDS
    }
    details = EventDetails(record.stream, record.actor, _MAX_LINE_CHARS, workflow=workflow)
    description = describe(event.model_copy(update=values), details)
    return f"at version {record.version}: {description.sentence(_MAX_LINE_CHARS)}"


def _json(value: Any) -> str:
    return short_json(value, _MAX_LINE_CHARS)


def _fit(lines: Iterator[str], room: int) -> str:
    """Joins the lines into a text of at most `room` characters.

    It keeps as many lines as fit when each is cut short, and then lengthens them with the room that is left.
    """
    least, most = _MIN_LINE_CHARS, _MAX_LINE_CHARS
    kept, used, left_out = list[str](), -1, 0
    for line in lines:
        if left_out or (kept and used + 1 + min(len(line), least) > room):
            left_out += 1
        else:
            # Escaping keeps a user's text from starting a line of its own.
            kept.append(printable(line[: 2 * most]))
            used += 1 + min(len(kept[-1]), least)
    # Lines are dropped to make room for the note, except the first three, which say what went wrong.
    while left_out and used + 1 + len(_omission_note(left_out)) > room and len(kept) > 3:
        used, left_out = used - 1 - min(len(kept.pop()), least), left_out + 1
    end = [_omission_note(left_out)] if left_out and used + 1 + len(_omission_note(left_out)) <= room else []
    spare = room - used - sum(len(each) + 1 for each in end)
    for index, line in enumerate(kept):
        # A line may take half of the spare room, or all of it if no later line needs any.
        is_needed_later = any(len(later) > least for later in kept[index + 1 :])
        width = min(least + (spare // 2 if is_needed_later else spare), most) if spare > 0 else least
        spare -= max(min(len(line), width) - least, 0)
        kept[index] = line if len(line) <= width else line[: width - 3] + "..."
    return "\n".join(kept + end)[:room]


def _omission_note(count: int) -> str:
    return f"({count:,} more left out)"
