"""Reads the log, and removes what has been archived."""

from collections.abc import Iterable

from sqlalchemy import bindparam, delete, func, select

from orchestrator.events.envelope import Record
from orchestrator.limits import MAX_COUNT
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among
from orchestrator.store.tables import EVENTS

_FROM_POSITION = Statement(
    select(EVENTS)
    .where(EVENTS.c.position > bindparam("after"), EVENTS.c.position <= bindparam("horizon"))
    .order_by(EVENTS.c.position)
    .limit(bindparam("limit"))
)
_NEXT = Statement(
    select(EVENTS.c.position, EVENTS.c.at_us)
    .where(EVENTS.c.position > bindparam("after"))
    .order_by(EVENTS.c.position)
    .limit(1)
)
_OF_STREAM = Statement(
    select(EVENTS)
    .where(EVENTS.c.stream == bindparam("stream"), EVENTS.c.version > bindparam("after"))
    .order_by(EVENTS.c.version)
    .limit(bindparam("limit"))
)
_OF_TYPE = Statement(
    select(EVENTS).where(EVENTS.c.stream == bindparam("stream"), EVENTS.c.type == bindparam("type"))
)
_LATEST = Statement(
    select(EVENTS).where(EVENTS.c.stream == bindparam("stream")).order_by(EVENTS.c.version.desc()).limit(1)
)
_newest = select(func.max(EVENTS.c.position)).scalar_subquery()
_RECENT = Statement(
    select(EVENTS)
    .where(EVENTS.c.position > _newest - bindparam("span"), EVENTS.c.type == bindparam("type"))
    .order_by(EVENTS.c.position)
)
_LAST_POSITION = Statement(select(_newest))
_SETTLED = Statement(select(func.max(EVENTS.c.position)).where(EVENTS.c.position <= bindparam("horizon")))
_REMOVE = Statement(
    delete(EVENTS).where(
        EVENTS.c.stream == bindparam("of"),
        EVENTS.c.version > bindparam("after"),
        EVENTS.c.version <= bindparam("until"),
    )
)
_CLEAR = Statement(
    delete(EVENTS).where(
        among(EVENTS.c.stream, "streams"), EVENTS.c.version > 1, EVENTS.c.position + 0 <= bindparam("until")
    )
)
_beside = EVENTS.alias()
_IN_STREAM_OF = Statement(
    select(EVENTS)
    .where(
        EVENTS.c.stream
        == select(_beside.c.stream).where(_beside.c.position == bindparam("of")).scalar_subquery(),
        EVENTS.c.version >= bindparam("version"),
    )
    .order_by(EVENTS.c.version)
    .limit(1)
)
_ANY = Statement(
    select(EVENTS.c.version)
    .where(EVENTS.c.stream == bindparam("stream"), EVENTS.c.version > bindparam("after"))
    .where(among(EVENTS.c.type, "types"))
    .limit(1)
)
_VERSION = Statement(select(func.max(EVENTS.c.version)).where(EVENTS.c.stream == bindparam("stream")))
_LAST = Statement(select(EVENTS).where(EVENTS.c.position == _newest))


def from_position(connection: Connection, after: int, limit: int) -> list[Record]:
    """It stops short of any position that a transaction may yet commit, so a follower skips nothing."""
    rows = connection.rows(_FROM_POSITION, after=after, horizon=connection.horizon(), limit=limit)
    return list(map(Record._make, rows))


def of_stream(connection: Connection, stream: str, after: int = 0, limit: int = MAX_COUNT) -> list[Record]:
    return list(map(Record._make, connection.rows(_OF_STREAM, stream=stream, after=after, limit=limit)))


def of_type(connection: Connection, stream: str, kind: str) -> list[Record]:
    return list(map(Record._make, connection.rows(_OF_TYPE, stream=stream, type=kind)))


def in_stream_of(connection: Connection, position: int, version: int) -> Record | None:
    """This version of the stream that has this position, or the snapshot that covers it."""
    return next(map(Record._make, connection.rows(_IN_STREAM_OF, of=position, version=version)), None)


def has_any(connection: Connection, stream: str, after: int, types: list[str]) -> bool:
    return bool(connection.rows(_ANY, stream=stream, after=after, types=types))


def recent(connection: Connection, kind: str, span: int) -> list[Record]:
    """Those of this type among the last `span` positions."""
    return list(map(Record._make, connection.rows(_RECENT, type=kind, span=span)))


def latest_of(connection: Connection, stream: str) -> Record | None:
    return latest_of_each(connection, [stream])[0]


def latest_of_each(connection: Connection, streams: list[str]) -> list[Record | None]:
    """In one round trip."""
    answers = [connection.send(_LATEST, stream=stream) for stream in streams]
    connection.wait()
    return [next(map(Record._make, rows), None) for rows in answers]


def versions(connection: Connection, streams: Iterable[str]) -> dict[str, int]:
    """In one round trip."""
    answers = {stream: connection.send(_VERSION, stream=stream) for stream in streams}
    connection.wait()
    return {stream: rows[0][0] or 0 for stream, rows in answers.items()}


def position_after(connection: Connection, position: int) -> int | None:
    return next((int(found) for found, _ in connection.rows(_NEXT, after=position)), None)


def time_after(connection: Connection, position: int) -> int | None:
    """That of the next event, if there is one."""
    return next((at_us for _, at_us in connection.rows(_NEXT, after=position)), None)


def last_position(connection: Connection) -> int:
    return int(connection.rows(_LAST_POSITION)[0][0] or 0)


def last_settled_position(connection: Connection) -> int:
    """No event will ever appear before it that is not there now."""
    return last_position_until(connection, connection.horizon())


def last_position_until(connection: Connection, position: int) -> int:
    return int(connection.rows(_SETTLED, horizon=position)[0][0] or 0)


def remove(connection: Connection, stream: str, after: int, until: int) -> None:
    """The database refuses unless a snapshot covers these versions."""
    connection.send(_REMOVE, of=stream, after=after, until=until)


def clear(connection: Connection, streams: list[str], position: int) -> None:
    """The same for all their events after the first, up to this position."""
    connection.send(_CLEAR, streams=streams, until=position)


def last(connection: Connection) -> Record | None:
    return next(map(Record._make, connection.rows(_LAST)), None)
