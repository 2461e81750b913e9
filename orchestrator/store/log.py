"""Appends to the log and reads it."""

from collections.abc import Sequence

from sqlalchemy import bindparam, select, text

from orchestrator.events.envelope import Record, Sealed
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Insert, Statement
from orchestrator.store.tables import EVENTS

_APPEND = Insert(EVENTS, skip=1)
_FROM_POSITION = Statement(
    select(EVENTS)
    .where(EVENTS.c.position > bindparam("after"))
    .order_by(EVENTS.c.position)
    .limit(bindparam("limit"))
)
_OF_STREAM = Statement(
    select(EVENTS)
    .where(EVENTS.c.stream == bindparam("stream"), EVENTS.c.version > bindparam("after"))
    .order_by(EVENTS.c.version)
)
# CROSS JOIN tells SQLite to keep this order: one index search for each stream.
_TAILS = Statement(
    text(
        f"SELECT e.* FROM json_each(:heads) AS head CROSS JOIN {EVENTS.name} AS e "
        "ON e.stream = head.key AND e.version > head.value ORDER BY e.position"
    )
)


def append(connection: Connection, events: Sequence[Sealed]) -> Sequence[int]:
    """Returns the events' positions. They are consecutive, because the writer has the file to itself."""
    last = connection.insert(_APPEND, events)
    return range(last - len(events) + 1, last + 1)


def from_position(connection: Connection, after: int, limit: int) -> list[Record]:
    return list(map(Record._make, connection.rows(_FROM_POSITION, after=after, limit=limit)))


def of_stream(connection: Connection, stream: str, after: int = 0) -> list[Record]:
    return list(map(Record._make, connection.rows(_OF_STREAM, stream=stream, after=after)))


def tails(connection: Connection, heads: dict[str, int]) -> list[Record]:
    """The events that each of these streams has after the given version."""
    return list(map(Record._make, connection.rows(_TAILS, heads=heads)))
