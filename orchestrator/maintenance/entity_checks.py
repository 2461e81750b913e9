"""This module checks the entities in an export, and that they agree with the runs of their handlers."""

from collections import deque
from collections.abc import Iterable

from orchestrator.coordination.entities.writes import entity_of
from orchestrator.events.entities import EntityCalled, EntityCallEnded, EntityEvent
from orchestrator.events.envelope import ENTITY_PREFIX, Record
from orchestrator.events.types import Payload
from orchestrator.rules.state import RunState


class EntityChecker:
    """An entity checker raises `ValueError` for an entity or a call that the engine could not have written.

    It must be given all the entities before any run, which is their order in an export.
    """

    def __init__(self) -> None:
        # By the id of a run that the export has not shown yet: the entity whose queue has it, and its place.
        self._queued: dict[str, tuple[str, int]] = {}
        # The ids of the calls that some run or entity waits for, and of all the calls so far.
        self._awaited: set[str] = set()
        self._calls: set[str] = set()

    def check_entity(self, stream: str, events: Iterable[tuple[Record, Payload]]) -> None:
        """Replays an entity's queue, and compares it with what each event says of the queue."""
        if not all(stream.removeprefix(ENTITY_PREFIX).partition(":")):
            raise ValueError("its stream does not name an entity and a key")
        queue, state_version = deque[tuple[str, int]](), 0
        for record, event in events:
            assert isinstance(event, EntityEvent)
            if isinstance(event, EntityCalled):
                queue.append((event.run, record.version))
            elif not queue or (isinstance(event, EntityCallEnded) and event.run != queue.popleft()[0]):
                raise ValueError("its run does not have the entity's turn")
            elif isinstance(event, EntityCallEnded) and event.state_version == record.version:
                state_version = record.version if event.status == "completed" else state_version
            expected = *(queue[0] if queue else (None, 0)), max(len(queue) - 1, 0), state_version
            if (event.current, event.current_version, event.waiting, event.state_version) != expected:
                raise ValueError("it does not describe the entity as the events before it do")
            awaits = event.awaits
        self._awaited.update(run for _, run in awaits)
        for place, (run, _) in enumerate(queue):
            if self._queued.setdefault(run, (stream, place)) != (stream, place):
                raise ValueError(f"run {run!r} is queued twice")

    def check_run(self, state: RunState) -> None:
        """Checks that a run is in an entity's queue if, and only if, it may be."""
        entity, (queued_at, place) = entity_of(state), self._queued.pop(state.id, (None, 0))
        is_due = state.ended_us is None and (state.is_queued or not state.delay)
        # A call that has ended may be reopened, to undo the work of a worker that had lost its claim.
        must_be_queued = is_due and state.reported_outcome is None and not state.undoing
        if queued_at != entity and (queued_at is not None or must_be_queued):
            raise ValueError(f"run {state.id!r} and its entity are not both in the export, or disagree")
        if place and not (state.gated or state.undoing or state.ended_us):
            raise ValueError(f"run {state.id!r} has begun before its turn at its entity")
        if entity is not None:
            self._calls.add(state.id)
        waits = (task.wait for task in state.open.values())
        self._awaited.update(wait.topic or "" for wait in waits if wait and wait.kind == "entity")

    def finish(self) -> None:
        for run in (*self._queued, *self._awaited - self._calls):
            raise ValueError(f"it lacks the run {run!r}, a call of an entity that is queued or awaited")
