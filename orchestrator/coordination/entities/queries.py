"""This module reads entities: their states, their queues of calls, and pages of their keys."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from orchestrator.durations import to_datetime
from orchestrator.events.decoding import decode
from orchestrator.events.entities import EntityCallEnded, EntityEvent
from orchestrator.events.envelope import ENTITY_PREFIX
from orchestrator.queries import non_run_streams
from orchestrator.queries.non_run_streams import Head, head_of
from orchestrator.saga import codec_metadata
from orchestrator.store import log
from orchestrator.store.connection import Connection


@dataclass(frozen=True, slots=True)
class EntityStatus:
    """An `EntityStatus` describes one entity at one moment.

    `state` is plain JSON, and is None until a handler has changed the first state. `current` is the id of the
    run whose turn it is, and `waiting` counts the calls behind that one. `version` and `updated_at` are those
    of the entity's latest event, and are 0 and None for an entity that has never been called.
    """

    entity: str
    key: str
    state: Any
    current: str | None
    waiting: int
    version: int
    updated_at: datetime | None


def stream_of(entity: str, key: str) -> str:
    """Returns the name of an entity's stream. The entity's name has no colon, so the two parts stay apart."""
    return f"{ENTITY_PREFIX}{entity}:{key}"


def queue_of(head: Head) -> EntityEvent:
    """Returns what an entity is doing, given its stream's latest event."""
    return head.event if isinstance(head.event, EntityEvent) else EntityEvent()


def stored_state(connection: Connection, stream: str, head: Head | None = None) -> list[Any]:
    """Returns a list of the entity's one stored state, or an empty list while it has its first state."""
    head = head or non_run_streams.head(connection, stream)
    stored = state_in(head)
    return state_at(connection, stream, queue_of(head).state_version) if stored is None else stored


def state_in(head: Head) -> list[Any] | None:
    """Does what `stored_state` does with only the entity's latest event, or returns None if it cannot."""
    if not (version := queue_of(head).state_version):
        return []
    return [head.event.state] if version == head.version and isinstance(head.event, EntityCallEnded) else None


def state_at(connection: Connection, stream: str, version: int) -> list[Any]:
    """Returns a list of the one state that the entity's event of this version holds. Version 0 has none."""
    if not version:
        return []
    event = decode(log.of_stream(connection, stream, version - 1, 1)[0], whole=True)
    assert isinstance(event, EntityCallEnded)
    return [event.state]


def status(connection: Connection, stream: str, head: Head | None = None) -> EntityStatus:
    """Returns an entity's status."""
    head = head or non_run_streams.head(connection, stream)
    entity, _, key = stream.removeprefix(ENTITY_PREFIX).partition(":")
    state, queue = stored_state(connection, stream, head), queue_of(head)
    return EntityStatus(
        entity,
        key,
        codec_metadata.remove(state[0]) if state else None,
        queue.current,
        queue.waiting,
        head.version,
        to_datetime(head.at_us) if head.version else None,
    )


def statuses(
    connection: Connection, entity: str | None, prefix: str, after: tuple[str, str] | None, limit: int
) -> list[EntityStatus]:
    """Returns a page of the entities that have ever been called, in order of name and key."""
    begins, last = "" if entity is None else f"{entity}:{prefix}", None if after is None else ":".join(after)
    records = non_run_streams.latest_under(connection, ENTITY_PREFIX, begins, last, limit)
    return [status(connection, record.stream, head_of(record)) for record in records]
