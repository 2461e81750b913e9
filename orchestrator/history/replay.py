"""A run as it was: at one point, event by event, or as the difference between two points."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from orchestrator.durations import to_datetime
from orchestrator.engine.cache import Stream, fold
from orchestrator.engine.runs import replayed
from orchestrator.errors import NotFound
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import RUN_PREFIX, Event, Record, present
from orchestrator.events.types import Failure, Payload, Role, TaskEvent
from orchestrator.history.sources import Sources
from orchestrator.queries import delegation
from orchestrator.queries.plans import Graphs
from orchestrator.queries.run_status import RunStatus, status_of_state
from orchestrator.rules.derived_keys import same_value
from orchestrator.rules.state import RunState, TaskState


class Point(NamedTuple):
    """After the event of a version, or at a time. With neither, it is now."""

    version: int | None = None
    at_us: int | None = None


@dataclass(frozen=True, slots=True)
class Change:
    """A change to the run's `status` or `error`, or with a `step`, to a field of one of its tasks."""

    step: str | None
    role: Role | None
    item: int | None
    field: str
    before: Any
    after: Any


@dataclass(frozen=True, slots=True)
class Frame:
    """An event, and what it changed."""

    event: Event
    changes: list[Change]


class _VisibleState(NamedTuple):
    """Of a task, or of the run itself."""

    step: str | None = None
    role: Role | None = None
    item: int | None = None
    status: str | None = None
    attempts: int = 0
    owner: str | None = None
    result: Any = None
    error: str | None = None


def status(sources: Sources, stream: str, point: Point) -> RunStatus:
    records = list(until(sources.history(stream), point))
    state = replayed(sources.graphs, records).state
    delegation.note_claims(found := status_of_state(state), delegation.fences_of(state), records)
    return found


def difference(sources: Sources, stream: str, first: Point, second: Point) -> list[Change]:
    history = sources.history(stream)
    before, after = (_looks(replayed(sources.graphs, until(history, each)).state) for each in (first, second))
    return [change for key in after | before for change in _changes(before.get(key), after.get(key))]


def frames(sources: Sources, stream: str, first: Point | None, last: Point) -> Iterator[Frame]:
    """Those after `first`. Anything wrong with the points is raised at once."""
    history = sources.history(stream)
    return _frames(sources.graphs, until(history, last), 0 if first is None else len(until(history, first)))


def until(history: list[Record], point: Point) -> list[Record]:
    run, (version, at_us) = history[0].stream.removeprefix(RUN_PREFIX), point
    if version is not None and version > history[-1].version:
        raise NotFound(f"Run {run!r} has versions 1 to {history[-1].version}, not {version}.")
    if at_us is not None and at_us < history[0].at_us:
        began = to_datetime(history[0].at_us).isoformat()
        raise NotFound(f"Run {run!r} had not started yet at that time. It did at {began}.")
    return history[:version] if at_us is None else list(takewhile(lambda each: each.at_us <= at_us, history))


def unfolding(graphs: Graphs, history: list[Record]) -> Iterator[tuple[Record, Payload, RunState]]:
    """Each event, with the one state that they all change."""
    stream: Stream | None = None
    for record in history:
        stream = fold(graphs, stream, record)
        yield record, decode(record), stream.state


def _frames(graphs: Graphs, history: list[Record], skipped: int) -> Iterator[Frame]:
    """Only the tasks that an event can have changed are looked at, so that each costs the same."""
    seen: dict[int | None, _VisibleState] = {}
    for record, event, state in unfolding(graphs, history):
        now: dict[int | None, _VisibleState] = {None: _of_run(state)}
        if isinstance(event, TaskEvent):
            task = state.tasks[event.task]
            now |= {each.id: _of_task(each) for each in (task, task.of) if each}
        changes = [change for key, look in now.items() for change in _changes(seen.get(key), look)]
        seen |= now
        if record.version > skipped:
            yield Frame(present(record, event), changes)


def _looks(state: RunState) -> dict[int | None, _VisibleState]:
    tasks = (task for task in state.tasks.values() if task.role != "deadline" or task.phase == "escalated")
    return {None: _of_run(state), **{task.id: _of_task(task) for task in tasks}}


def _of_run(state: RunState) -> _VisibleState:
    return _VisibleState(status=state.status, error=_words(state.error))


def _of_task(task: TaskState) -> _VisibleState:
    where = task.node.name, task.role, task.index
    return _VisibleState(*where, task.phase, task.attempts, task.owner, task.result, _words(task.error))


def _words(error: Failure | None) -> str | None:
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
