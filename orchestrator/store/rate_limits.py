"""Rate-limit buckets and holds. They are not events: losing one lets some task start early."""

from sqlalchemy import bindparam, select

from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Insert, Statement, delete_unless_held
from orchestrator.store.tables import BUCKETS, HOLDS

# A booking that ended this long ago is as good as none.
_STALE_US = 1_000_000

_named = BUCKETS.c.name == bindparam("name")
_NEXT = Statement(select(BUCKETS.c.next_us).where(_named).order_by(BUCKETS.c.next_us.desc()).limit(1))
_BOOK = Insert(BUCKETS, replace=("name",))
_UNBOOK = Statement(delete_unless_held(BUCKETS, _named, BUCKETS.c.next_us == bindparam("time_us")))
_TIDY_BUCKETS = Statement(delete_unless_held(BUCKETS, BUCKETS.c.next_us < bindparam("before_us")))
_HOLD = Insert(HOLDS, replace=("key",))
_HOLDS = Statement(select(HOLDS).where(HOLDS.c.until_us > bindparam("now_us")).order_by(HOLDS.c.until_us))
_ENDING_AT = Statement(select(HOLDS).where(HOLDS.c.until_us == bindparam("until_us")))
_TIDY_HOLDS = Statement(delete_unless_held(HOLDS, HOLDS.c.until_us < bindparam("now_us")))


def next_us(connection: Connection, bucket: str) -> int:
    """When its last booking ends. To go on and book, have the lock of that name first."""
    return next((int(time_us) for (time_us,) in connection.rows(_NEXT, name=bucket)), 0)


def book(connection: Connection, bucket: str, until_us: int, now_us: int) -> None:
    connection.insert(_BOOK, [(bucket, until_us)])
    connection.send(_TIDY_BUCKETS, before_us=now_us - _STALE_US)


def unbook(connection: Connection, bucket: str, until_us: int) -> None:
    connection.send(_UNBOOK, name=bucket, time_us=until_us)


def hold(connection: Connection, queue: str, key: str, until_us: int, now_us: int) -> None:
    connection.insert(_HOLD, [(until_us, queue, key)])
    connection.send(_TIDY_HOLDS, now_us=now_us)


def holds(connection: Connection, now_us: int) -> dict[tuple[str, str], int]:
    """Until when each queue and key is held."""
    return {(queue, key): until_us for until_us, queue, key in connection.rows(_HOLDS, now_us=now_us)}


def ending_at(connection: Connection, until_us: int) -> list[Row]:
    """The rows of those holds, which may share the next round trip."""
    return connection.send(_ENDING_AT, until_us=until_us)
