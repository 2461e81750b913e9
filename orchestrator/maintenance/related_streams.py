"""This module finds the streams that must be exported with a run, so that the run can go on elsewhere."""

from collections.abc import Iterator

from orchestrator.coordination.entities.queries import queue_of
from orchestrator.coordination.entities.writes import entity_of
from orchestrator.events.decoding import decode, misplaced
from orchestrator.events.entities import EntityCalled
from orchestrator.events.envelope import ENTITY_PREFIX, PLAN_PREFIX, RUN_PREFIX
from orchestrator.events.types import RunStarted
from orchestrator.history.replay import current_state
from orchestrator.queries import non_run_streams, runs
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.lanes import shorten
from orchestrator.rules.state import OPEN_STATUSES, RunState
from orchestrator.store import log, log_scans
from orchestrator.store.connection import Connection

# `ctx.entity` records a call that it waits for, and a read of a state, under names that begin like this.
_CALL_PREFIX, _READ_PREFIX = "call ", "state of "
_PAGE = 500


def related_streams(connection: Connection, plans: Plans, run_id: str) -> set[str]:
    """Returns the streams of a run's root run and all its descendants, and of their sagas' plans.

    An open run also brings the entity whose handler it executes, the entities whose states it has read, and
    the calls of entities that it waits or has waited for. An entity brings the calls in its queue.
    """
    found, pending = set[str](), [RUN_PREFIX + run_id]
    while pending:
        if (stream := pending.pop()) in found:
            continue
        if stream.startswith(ENTITY_PREFIX):
            found.add(stream)
            pending += _queued_calls(connection, stream)
            continue
        tree = runs.run_tree(connection, _root_of(connection, stream))
        found |= {stream, *tree, *(PLAN_PREFIX + plan for plan in tree.values())}
        for each, status in runs.brief_statuses(connection, list(tree)).items():
            if status.status in OPEN_STATUSES:
                pending += _needed_by(connection, current_state(connection, plans, each))
    return found


def _root_of(connection: Connection, stream: str) -> str:
    if not (first := log.of_stream(connection, stream, limit=1)):
        raise no_such_run(stream)
    if not isinstance(started := decode(first[0]), RunStarted):
        raise misplaced(first[0])
    return started.lineage.root if started.lineage else stream.removeprefix(RUN_PREFIX)


def _queued_calls(connection: Connection, entity: str) -> Iterator[str]:
    """Yields the streams of an entity's current run, the calls that it awaits, and those behind it."""
    if (queue := queue_of(non_run_streams.head(connection, entity))).current is not None:
        yield from (RUN_PREFIX + run for _, run in queue.awaits)
        for record in log_scans.of_stream(connection, entity, queue.current_version - 1):
            if isinstance(event := decode(record), EntityCalled):
                yield RUN_PREFIX + event.run


def _needed_by(connection: Connection, state: RunState) -> Iterator[str]:
    """Yields the streams of the entities, and of their calls, that an open run will read."""
    if entity := entity_of(state):
        yield entity
    for task in state.open.values():
        for name, call in (task.calls or {}).items():
            if name.startswith(_CALL_PREFIX) and call.effect == "request" and isinstance(call.value, str):
                yield RUN_PREFIX + call.value
        for name in task.answers or ():
            if name.startswith(_READ_PREFIX):
                yield from _entities_read(connection, name.removeprefix(_READ_PREFIX))


def _entities_read(connection: Connection, name: str) -> Iterator[str]:
    """Yields the entity's stream whose shortened name comes first in `name`, before a number or the like."""
    words = name.split(" ")
    if name.startswith(ENTITY_PREFIX):
        candidates = (" ".join(words[:count]) for count in range(len(words) - 1, 0, -1))
        yield from (each for each in candidates if log.latest_of(connection, each))
        return
    # Only a hash of a long name is stored.
    after = None
    while page := non_run_streams.latest_under(connection, ENTITY_PREFIX, "", after, _PAGE):
        yield from (record.stream for record in page if shorten(record.stream) == words[0])
        after = page[-1].stream.removeprefix(ENTITY_PREFIX)
