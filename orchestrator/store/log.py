"""This module reads events from the log, and deletes the events that have been copied to the archive.

Each function returns its whole result at once. `log_scans.py` reads ranges that may not fit in memory.
"""

from collections.abc import Collection, Iterable

from sqlalchemy import bindparam, delete, func, select

from orchestrator.events.envelope import Record
from orchestrator.limits import MAX_COUNT
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, Statement, among
from orchestrator.store.tables import EVENTS

_in_stream = EVENTS.c.stream == bindparam("stream")
_last_position = select(func.max(EVENTS.c.position)).scalar_subquery()
_other_event = EVENTS.alias()

_FROM_POSITION = Query(
    Record,
    select(EVENTS)
    .where(EVENTS.c.position > bindparam("after"), EVENTS.c.position <= bindparam("horizon"))
    .order_by(EVENTS.c.position)
    .limit(bindparam("limit")),
)
_NEXT = Statement(
    select(EVENTS.c.position, EVENTS.c.at_us)
    .where(EVENTS.c.position > bindparam("after"))
    .order_by(EVENTS.c.position)
    .limit(1)
)
_RECENT_OF_TYPE = Query(
    Record,
    select(EVENTS)
    .where(EVENTS.c.position > _last_position - bindparam("span"), EVENTS.c.type == bindparam("type"))
    .order_by(EVENTS.c.position),
)
_LAST = Query(Record, select(EVENTS).where(EVENTS.c.position == _last_position))
_LAST_POSITION = Statement(select(_last_position))
_LAST_POSITION_UNTIL = Statement(
    select(func.max(EVENTS.c.position)).where(EVENTS.c.position <= bindparam("until"))
)

_OF_STREAM = Query(
    Record,
    select(EVENTS)
    .where(_in_stream, EVENTS.c.version > bindparam("after"))
    .order_by(EVENTS.c.version)
    .limit(bindparam("limit")),
)
_OF_TYPE = Query(Record, select(EVENTS).where(_in_stream, EVENTS.c.type == bindparam("type")))
_NEXT_OF_TYPE = Query(
    Record,
    select(EVENTS)
    .where(_in_stream, EVENTS.c.version > bindparam("after"), EVENTS.c.type == bindparam("type"))
    .order_by(EVENTS.c.version)
    .limit(1),
)
_LATEST = Query(Record, select(EVENTS).where(_in_stream).order_by(EVENTS.c.version.desc()).limit(1))
_IN_STREAM_OF = Query(
    Record,
    select(EVENTS)
    .where(
        EVENTS.c.stream
        == select(_other_event.c.stream).where(_other_event.c.position == bindparam("of")).scalar_subquery(),
        EVENTS.c.version >= bindparam("version"),
    )
    .order_by(EVENTS.c.version)
    .limit(1),
)
_ANY_OF_TYPES = Statement(
    select(EVENTS.c.version)
    .where(_in_stream, EVENTS.c.version > bindparam("after"))
    .where(among(EVENTS.c.type, "types"))
    .limit(1)
)
_VERSION = Statement(select(func.max(EVENTS.c.version)).where(_in_stream))

_REMOVE = Statement(
    delete(EVENTS).where(
        EVENTS.c.stream == bindparam("of"),
        EVENTS.c.version > bindparam("after"),
        EVENTS.c.version <= bindparam("until"),
    )
)
# `+ 0` keeps the planner from searching by position.
_REMOVE_ALL_BUT_FIRST = Statement(
    delete(EVENTS).where(
        among(EVENTS.c.stream, "streams"), EVENTS.c.version > 1, EVENTS.c.position + 0 <= bindparam("until")
    )
)


def from_position(connection: Connection, after: int, limit: int) -> list[Record]:
    """Returns up to `limit` events after a position in the log.

    It stops before any position at which an open transaction may still commit an event, so a reader that
    continues from the last event misses none.
    """
    return connection.fetch(_FROM_POSITION, after=after, horizon=connection.horizon(), limit=limit)


def position_after(connection: Connection, position: int) -> int | None:
    """Returns the position of the first event after this position, if there is such an event."""
    return next((int(found) for found, _ in connection.rows(_NEXT, after=position)), None)


def time_after(connection: Connection, position: int) -> int | None:
    """Returns the time of the first event after this position, if there is such an event."""
    return next((at_us for _, at_us in connection.rows(_NEXT, after=position)), None)


def recent_of_type(connection: Connection, kind: str, span: int) -> list[Record]:
    """Returns the events of one type that lie within the last `span` positions of the log."""
    return connection.fetch(_RECENT_OF_TYPE, type=kind, span=span)


def last(connection: Connection) -> Record | None:
    """Returns the event that has the highest position in the log."""
    return connection.fetch_one(_LAST)


def last_position(connection: Connection) -> int:
    """Returns the highest position in the log, or 0 if the log is empty."""
    [(position,)] = connection.rows(_LAST_POSITION)
    return int(position or 0)


def last_safe_position(connection: Connection) -> int:
    """Returns the position of the last event up to which the log is final.

    No open transaction can still commit an event at a lower position.
    """
    return last_position_until(connection, connection.horizon())


def last_position_until(connection: Connection, position: int) -> int:
    """Returns the position of the last event at or before this position, or 0 if there is none."""
    [(found,)] = connection.rows(_LAST_POSITION_UNTIL, until=position)
    return int(found or 0)


def of_stream(connection: Connection, stream: str, after: int = 0, limit: int = MAX_COUNT) -> list[Record]:
    """Returns a stream's events after the version `after`, in order."""
    return connection.fetch(_OF_STREAM, stream=stream, after=after, limit=limit)


def of_type(connection: Connection, stream: str, kind: str) -> list[Record]:
    """Returns a stream's events of one type."""
    return connection.fetch(_OF_TYPE, stream=stream, type=kind)


def next_of_type(connection: Connection, stream: str, after: int, kind: str) -> Record | None:
    """Returns a stream's first event of one type after the version `after`, if it has one."""
    return connection.fetch_one(_NEXT_OF_TYPE, stream=stream, after=after, type=kind)


def in_stream_of(connection: Connection, position: int, version: int) -> Record | None:
    """Returns the event with this version, from the same stream as the event at this log position.

    If that version has been moved to the archive, this returns the snapshot event that replaced it.
    """
    return connection.fetch_one(_IN_STREAM_OF, of=position, version=version)


def has_any(connection: Connection, stream: str, after: int, types: list[str]) -> bool:
    """Returns whether a stream has an event of one of these types after the version `after`."""
    return bool(connection.rows(_ANY_OF_TYPES, stream=stream, after=after, types=types))


def latest_of(connection: Connection, stream: str) -> Record | None:
    """Returns a stream's latest event, or None if the stream does not exist."""
    return connection.fetch_one(_LATEST, stream=stream)


def latest_of_each(connection: Connection, streams: list[str]) -> list[Record | None]:
    """Returns the latest event of each stream, or None for a stream that has none, in one round trip."""
    results = [connection.send(_LATEST, stream=stream) for stream in streams]
    connection.wait()
    return [next(map(_LATEST.make_row, rows), None) for rows in results]


def lock_and_read_latest(connection: Connection, stream: str) -> tuple[Record | None, Collection[str]]:
    """Tries to lock a stream, and returns its latest event and the streams locked, in one round trip."""
    rows, locked = connection.lock_and_query([stream], _LATEST, stream=stream)
    return next(map(_LATEST.make_row, rows), None), locked


def versions(connection: Connection, streams: Iterable[str]) -> dict[str, int]:
    """Returns the latest version of each stream, or 0 for a stream that has no events, in one round trip."""
    results = {stream: connection.send(_VERSION, stream=stream) for stream in streams}
    connection.wait()
    return {stream: version or 0 for stream, [(version,)] in results.items()}


def remove(connection: Connection, stream: str, after: int, until: int) -> None:
    """Deletes a stream's events in a range of versions.

    A SQL trigger refuses the delete unless the stream has a snapshot event that replaces those events.
    """
    connection.send(_REMOVE, of=stream, after=after, until=until)


def remove_all_but_first(connection: Connection, streams: list[str], position: int) -> None:
    """Deletes these streams' events up to a log position, except each stream's first event.

    Each stream must have a snapshot event that replaces the deleted events.
    """
    connection.send(_REMOVE_ALL_BUT_FIRST, streams=streams, until=position)
