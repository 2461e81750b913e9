"""Rate-limit buckets and holds. They are not events: losing one lets some task start early."""

from sqlalchemy import bindparam, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Insert, Statement, delete_unless_held
from orchestrator.store.tables import BUCKETS, HOLDS

# A bucket that is this far in the past is as good as none.
_STALE_US = 60_000_000

_NEXT = Statement(select(BUCKETS.c.next_us).where(BUCKETS.c.name == bindparam("name")))
_SET_NEXT = Insert(BUCKETS, replace=("next_us",))
_TIDY_BUCKETS = Statement(delete_unless_held(BUCKETS, BUCKETS.c.next_us < bindparam("before_us")))
_HOLD = Insert(HOLDS, replace=("key",))
_HOLDS = Statement(select(HOLDS).where(HOLDS.c.until_us > bindparam("now_us")).order_by(HOLDS.c.until_us))
_TIDY_HOLDS = Statement(delete_unless_held(HOLDS, HOLDS.c.until_us < bindparam("now_us")))


def next_us(connection: Connection, bucket: str) -> int:
    """To go on and set it, have the lock of that name first."""
    return next((int(time_us) for (time_us,) in connection.rows(_NEXT, name=bucket)), 0)


def set_next(connection: Connection, bucket: str, time_us: int, now_us: int) -> None:
    connection.insert(_SET_NEXT, [(bucket, time_us)])
    connection.send(_TIDY_BUCKETS, before_us=now_us - _STALE_US)


def hold(connection: Connection, queue: str, key: str, until_us: int, now_us: int) -> None:
    connection.insert(_HOLD, [(until_us, queue, key)])
    connection.send(_TIDY_HOLDS, now_us=now_us)


def holds(connection: Connection, now_us: int) -> dict[tuple[str, str], int]:
    """Until when each queue and key is held."""
    return {(queue, key): until_us for until_us, queue, key in connection.rows(_HOLDS, now_us=now_us)}
