"""A run as it was: at one point, event by event, or as the difference between two points."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from orchestrator.durations import to_datetime
from orchestrator.engine.runs import replayed
from orchestrator.engine.streams import Stream, fold
from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX, Event, Record, present
from orchestrator.events.types import Failure, Payload, Role, TaskEvent
from orchestrator.events.upcasting import decode
from orchestrator.forensics.sources import Sources
from orchestrator.projections import agency
from orchestrator.projections.plans import Graphs
from orchestrator.projections.status import RunStatus, status_of_state
from orchestrator.rules.keys import same_value
from orchestrator.rules.state import RunState, Task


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


class _Look(NamedTuple):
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
    agency.note_claims(found := status_of_state(state), agency.fences_of(state), records)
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
    seen: dict[int | None, _Look] = {}
    for record, event, state in unfolding(graphs, history):
        now: dict[int | None, _Look] = {None: _of_run(state)}
        if isinstance(event, TaskEvent):
            task = state.tasks[event.task]
            now |= {each.id: _of_task(each) for each in (task, task.of) if each}
        changes = [change for key, look in now.items() for change in _changes(seen.get(key), look)]
        seen |= now
        if record.version > skipped:
            yield Frame(present(record, event), changes)


def _looks(state: RunState) -> dict[int | None, _Look]:
    tasks = (task for task in state.tasks.values() if task.role != "deadline" or task.phase == "escalated")
    return {None: _of_run(state), **{task.id: _of_task(task) for task in tasks}}


def _of_run(state: RunState) -> _Look:
    return _Look(status=state.status, error=_words(state.error))


def _of_task(task: Task) -> _Look:
    where = task.node.name, task.role, task.index
    return _Look(*where, task.phase, task.attempts, task.owner, task.result, _words(task.error))


def _words(error: Failure | None) -> str | None:
    return None if error is None else str(error)


def _changes(before: _Look | None, after: _Look | None) -> list[Change]:
    where = (after or before or _Look())[:3]
    return [
        Change(*where, field, old, new)
        for field, old, new in zip(
            _Look._fields[3:], (before or _Look())[3:], (after or _Look())[3:], strict=True
        )
        if old is not new and not same_value(old, new)
    ]
