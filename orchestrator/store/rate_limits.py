"""This module stores the state of rate limits, and the holds that a `RetryAfter` puts on a queue or a key.

A bucket is one rate limit, and a reservation in it allows no other start until a given time. Neither
reservations nor holds are events: losing one only lets some task start early.
"""

from sqlalchemy import bindparam, select

from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Insert, Statement, delete_unless_locked
from orchestrator.store.tables import BUCKETS, HOLDS

# A reservation that ended this long ago no longer affects any start.
_STALE_US = 1_000_000

_named = BUCKETS.c.name == bindparam("name")
_RESERVED_UNTIL = Statement(
    select(BUCKETS.c.next_us).where(_named).order_by(BUCKETS.c.next_us.desc()).limit(1)
)
_RESERVE = Insert(BUCKETS, replace=("name",))
_CANCEL = Statement(delete_unless_locked(BUCKETS, _named, BUCKETS.c.next_us == bindparam("time_us")))
_DELETE_STALE_RESERVATIONS = Statement(
    delete_unless_locked(BUCKETS, BUCKETS.c.next_us < bindparam("before_us"))
)
_ADD_HOLD = Insert(HOLDS, replace=("key",))
_ACTIVE_HOLDS = Statement(
    select(HOLDS).where(HOLDS.c.until_us > bindparam("now_us")).order_by(HOLDS.c.until_us)
)
_HOLDS_ENDING_AT = Statement(select(HOLDS).where(HOLDS.c.until_us == bindparam("until_us")))
_DELETE_ENDED_HOLDS = Statement(delete_unless_locked(HOLDS, HOLDS.c.until_us < bindparam("now_us")))


def reserved_until_us(connection: Connection, bucket: str) -> int:
    """Returns when a bucket's last reservation ends, or 0.

    Lock the bucket's name first if you will reserve.
    """
    return next((int(time_us) for (time_us,) in connection.rows(_RESERVED_UNTIL, name=bucket)), 0)


def reserve(connection: Connection, bucket: str, until_us: int, now_us: int) -> None:
    """Reserves a rate limit's bucket until a time, and deletes the stale reservations of all buckets."""
    connection.insert(_RESERVE, [(bucket, until_us)])
    connection.send(_DELETE_STALE_RESERVATIONS, before_us=now_us - _STALE_US)


def cancel_reservation(connection: Connection, bucket: str, until_us: int) -> None:
    """Deletes a bucket's reservation that ends at this time."""
    connection.send(_CANCEL, name=bucket, time_us=until_us)


def add_hold(connection: Connection, queue: str, key: str, until_us: int, now_us: int) -> None:
    """Keeps a queue's tasks with this key from starting until a time. The key "" holds the whole queue."""
    connection.insert(_ADD_HOLD, [(until_us, queue, key)])
    connection.send(_DELETE_ENDED_HOLDS, now_us=now_us)


def active_holds(connection: Connection, now_us: int) -> dict[tuple[str, str], int]:
    """Returns, for each queue and key that is on hold, the time at which its last hold ends."""
    return {(queue, key): until_us for until_us, queue, key in connection.rows(_ACTIVE_HOLDS, now_us=now_us)}


def holds_ending_at(connection: Connection, until_us: int) -> list[Row]:
    """Queues a query, as `send` does, for the (until_us, queue, key) of the holds that end then."""
    return connection.send(_HOLDS_ENDING_AT, until_us=until_us)
