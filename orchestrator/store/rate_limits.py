"""This module stores the state of rate limits, and the holds (pauses) that `RetryAfter` puts on tasks.

A bucket is one rate limit, and a reservation in it allows no other task to start until a given time. A hold
pauses a whole queue, or its tasks with one fairness key. Neither is an event in the log: losing a reservation
or a hold only lets some task start early.
"""

from sqlalchemy import bindparam, select

from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import Insert, Statement, delete_unless_locked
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
    """Returns the time until which a rate limit allows no task to start, or 0 if it has no such time.

    A caller that will go on to `reserve` must first take the lock that is named after `bucket`.
    """
    return next((int(time_us) for (time_us,) in connection.rows(_RESERVED_UNTIL, name=bucket)), 0)


def reserve(connection: Connection, bucket: str, until_us: int, now_us: int) -> None:
    """Records that the rate limit `bucket` allows no other task to start until a time.

    Also deletes the outdated reservations of all rate limits.
    """
    connection.insert(_RESERVE, [(bucket, until_us)])
    connection.send(_DELETE_STALE_RESERVATIONS, before_us=now_us - _STALE_US)


def cancel_reservation(connection: Connection, bucket: str, until_us: int) -> None:
    """Deletes the reservation that blocks task starts under the rate limit `bucket` until this time."""
    connection.send(_CANCEL, name=bucket, time_us=until_us)


def add_hold(connection: Connection, queue: str, key: str, until_us: int, now_us: int) -> None:
    """Pauses a queue's tasks that have this fairness key until a time. The key "" pauses the whole queue."""
    connection.insert(_ADD_HOLD, [(until_us, queue, key)])
    connection.send(_DELETE_ENDED_HOLDS, now_us=now_us)


def active_holds(connection: Connection, now_us: int) -> dict[tuple[str, str], int]:
    """Returns when each current pause of tasks ends, by queue and fairness key ("" for a whole queue)."""
    return {(queue, key): until_us for until_us, queue, key in connection.rows(_ACTIVE_HOLDS, now_us=now_us)}


def holds_ending_at(connection: Connection, until_us: int) -> list[Row]:
    """Queues a query for the pauses of a queue or of a fairness key that end at exactly this time.

    After the next round trip, the returned list holds their rows as (until_us, queue, key).
    """
    return connection.send(_HOLDS_ENDING_AT, until_us=until_us)
