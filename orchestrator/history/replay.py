"""This module replays a run's events, to show its state at an earlier point or its changes between two."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, NamedTuple

from orchestrator.durations import to_datetime
from orchestrator.engine.projector import status_of_state
from orchestrator.engine.run_stream import Stream, apply_record, replay_records
from orchestrator.errors import NotFound
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX, Event, Record, to_event
from orchestrator.events.types import Amounts, ChunksWritten, Failure, Payload, Role, RunContinued, TaskEvent
from orchestrator.history.log_reader import LogReader, records_of_state
from orchestrator.queries import delegated_claims
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.saga_plans import Graphs, Plans
from orchestrator.rules.seeds_and_hashes import same_value
from orchestrator.rules.state import RunState, TaskState
from orchestrator.store.connection import Connection


class Point(NamedTuple):
    """A `Point` is a place in a run's history: after a version, or at a time. With neither, it is now."""

    version: int | None = None
    at_us: int | None = None


@dataclass(frozen=True, slots=True)
class Change:
    """A `Change` is one field of a run or task that differs between two points of the run's history.

    Without a `step`, the field is the run's `status`, its `error` or what it has `spent`. With a `step`, it
    belongs to one of that step's tasks, whose `question` is the text of the one that it has open.
    """

    step: str | None
    role: Role | None
    item: int | None
    field: str
    before: Any
    after: Any


@dataclass(frozen=True, slots=True)
class Frame:
    """A `Frame` is one event of a run, with the changes that the event caused."""

    event: Event
    changes: list[Change]


class _VisibleState(NamedTuple):
    """A `_VisibleState` holds the fields of a task, or of the run itself, whose changes are reported.

    The first three fields identify the task, and the rest are compared.
    """

    step: str | None = None
    role: Role | None = None
    item: int | None = None
    status: str | None = None
    attempts: int = 0
    owner: str | None = None
    result: Any = None
    error: str | None = None
    question: str | None = None
    spent: Amounts | None = None


def status_at(reader: LogReader, stream: str, point: Point) -> RunStatus:
    """Returns the status that a run had at a given version or time."""
    records = list(records_until(reader.history(stream), point))
    state = replay_records(reader.graphs, records).state
    delegated_claims.fill_via(
        found := status_of_state(state), delegated_claims.fences_by_step(state), records
    )
    return found


def current_state(connection: Connection, plans: Plans, stream: str) -> RunState:
    """Returns a new copy of a run's state. Raises `NotFound` if the run does not exist."""
    records = records_of_state(connection, stream)
    if (first := next(records, None)) is None:
        raise no_such_run(stream)
    return replay_records(plans.lookup_with_connection(connection), chain([first], records)).state


def difference(reader: LogReader, stream: str, first: Point, second: Point) -> list[Change]:
    """Returns the changes to a run and its tasks between two points in the run's history."""
    history = reader.history(stream)
    before, after = (
        _visible_states(replay_records(reader.graphs, records_until(history, each)).state)
        for each in (first, second)
    )
    return [change for key in after | before for change in _changes(before.get(key), after.get(key))]


def frames(reader: LogReader, stream: str, first: Point | None, last: Point) -> Iterator[Frame]:
    """Returns each of a run's events after the point `first` and up to `last`, with the changes it caused.

    Of consecutive events that write chunks, only the first is included. A point that the run does not have
    raises at once, and not when the result is iterated.
    """
    history = reader.history(stream)
    return _frames(
        reader.graphs,
        records_until(history, last),
        0 if first is None else len(records_until(history, first)),
    )


def records_until(history: list[Record], point: Point) -> list[Record]:
    """Returns a run's events up to a version or time. Raises `NotFound` if the run has no such point."""
    run, (version, at_us) = history[0].stream.removeprefix(RUN_PREFIX), point
    if version is not None and version > history[-1].version:
        raise NotFound(f"Run {run!r} has versions 1 to {history[-1].version}, not {version}.")
    if at_us is not None and at_us < history[0].at_us:
        began = to_datetime(history[0].at_us).isoformat()
        raise NotFound(f"Run {run!r} had not started yet at that time. It did at {began}.")
    return history[:version] if at_us is None else list(takewhile(lambda each: each.at_us <= at_us, history))


def replay_events(graphs: Graphs, history: list[Record]) -> Iterator[tuple[Record, Payload, RunState]]:
    """Yields each event with the run's state after it. The state is one object, which is changed in place."""
    stream: Stream | None = None
    for record in history:
        stream = apply_record(graphs, stream, record)
        yield record, decode(record), stream.state


def _frames(graphs: Graphs, history: list[Record], skipped: int) -> Iterator[Frame]:
    """Yields each of a run's events after the version `skipped`, with the changes that it caused.

    Only the tasks that an event can change are compared, so an event is cheap even in a large run.
    """
    seen: dict[int | None, _VisibleState] = {}
    was_writing = False
    for record, event, state in replay_events(graphs, history):
        is_repeat, was_writing = was_writing and type(event) is ChunksWritten, type(event) is ChunksWritten
        if is_repeat:
            continue
        now: dict[int | None, _VisibleState] = {None: _visible_run(state)}
        if isinstance(event, TaskEvent):
            task = state.tasks[event.task]
            now |= {each.id: _visible_task(each) for each in (task, task.of) if each}
        changes = [change for key, visible in now.items() for change in _changes(seen.get(key), visible)]
        if isinstance(event, RunContinued):
            # The run has forgotten its tasks.
            changes += [change for key in seen if key is not None for change in _changes(seen[key], None)]
            seen.clear()
        seen |= now
        if record.version > skipped:
            yield Frame(to_event(record, event), changes)


def _visible_states(state: RunState) -> dict[int | None, _VisibleState]:
    tasks = (task for task in state.tasks.values() if task.role != "deadline" or task.phase == "escalated")
    return {None: _visible_run(state), **{task.id: _visible_task(task) for task in tasks}}


def _visible_run(state: RunState) -> _VisibleState:
    return _VisibleState(status=state.status, error=_error_text(state.error), spent=state.spent or None)


def _visible_task(task: TaskState) -> _VisibleState:
    where = task.node.name, task.role, task.index
    question = task.wait.question.text if task.wait and task.wait.question else None
    return _VisibleState(
        *where, task.phase, task.attempts, task.owner, task.result, _error_text(task.error), question
    )


def _error_text(error: Failure | None) -> str | None:
    return None if error is None else str(error)


def _changes(before: _VisibleState | None, after: _VisibleState | None) -> list[Change]:
    where = (after or before or _VisibleState())[:3]
    return [
        Change(*where, field, old, new)
        for field, old, new in zip(
            _VisibleState._fields[3:],
            (before or _VisibleState())[3:],
            (after or _VisibleState())[3:],
            strict=True,
        )
        if old is not new and not same_value(old, new)
    ]
