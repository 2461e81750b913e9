"""Workers' heartbeats. They are not events: a lost one is written again within a third of a lease."""

from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, select, text, update

from orchestrator.events.types import WorkerKind
from orchestrator.store.connection import Connection
from orchestrator.store.statements import (
    Insert,
    S,
    Statement,
    columns_from,
    constant,
    delete_unless_held,
    indexed,
)
from orchestrator.store.tables import PRESENT, WORKERS

FORGOTTEN_AFTER_US = 3_600 * 1_000_000


def present(query: S) -> S:
    return indexed(query.where(text(PRESENT)), WORKERS, "present")


_named = WORKERS.c.name == bindparam("worker")
_lapsed = WORKERS.c.deadline_us <= bindparam("now_us", type_=BigInteger)
LAPSED = present(select(WORKERS.c.name)).where(_lapsed)

_BEAT = Insert(WORKERS, replace=columns_from(WORKERS, "state"))
_FORGET = Statement(delete_unless_held(WORKERS, WORKERS.c.deadline_us < bindparam("before_us")))
_ALL = Statement(select(WORKERS).order_by(WORKERS.c.name))
_PRESENT = Statement(present(select(WORKERS)))
_ONE = Statement(select(WORKERS).where(_named))
_still_lapsed = (
    select(WORKERS.c.name).where(_named, _lapsed).with_for_update(skip_locked=True).correlate(None)
)
_BURY = Statement(update(WORKERS).where(WORKERS.c.name.in_(_still_lapsed)).values(state=constant("dead")))
_unheld = select(WORKERS.c.name).where(_named).with_for_update(skip_locked=True).correlate(None)
_COUNT_STEALS = Statement(
    update(WORKERS).where(WORKERS.c.name.in_(_unheld)).values(steals=WORKERS.c.steals + bindparam("more"))
)


class Heartbeat(NamedTuple):
    """`queues` (null for all), `tags` and `codes` are JSON. A beat leaves the stored `steals` as they are."""

    name: str
    steals: int
    state: str
    kind: WorkerKind
    host: str
    pid: int
    concurrency: int
    seen_us: int
    deadline_us: int
    queues: str
    tags: str
    codes: str
    # For an agent, as JSON: until when it is taken to serve each queue that it has asked.
    asked: str = "{}"
    # In words, the code that has blocked its event loop, if that keeps it from taking async steps.
    blocked_by: str | None = None
    # The token that gave this heartbeat in the worker's name, if that is another.
    via: str | None = None

    @property
    def is_working(self) -> bool:
        return self.state in ("working", "recovered")

    def has_lapsed(self, now_us: int) -> bool:
        return self.state not in ("dead", "stopped") and self.deadline_us <= now_us


def beat(connection: Connection, heartbeat: Heartbeat) -> None:
    connection.insert(_BEAT, [heartbeat])
    connection.send(_FORGET, before_us=heartbeat.seen_us - FORGOTTEN_AFTER_US)


def bury(connection: Connection, worker: str, now_us: int) -> None:
    connection.send(_BURY, worker=worker, now_us=now_us)


def count_steals(connection: Connection, worker: str, more: int) -> None:
    connection.send(_COUNT_STEALS, worker=worker, more=more)


def read(connection: Connection) -> list[Heartbeat]:
    return list(map(Heartbeat._make, connection.rows(_ALL)))


def read_present(connection: Connection) -> list[Heartbeat]:
    return sorted(map(Heartbeat._make, connection.rows(_PRESENT)))


def latest(connection: Connection, worker: str) -> Heartbeat | None:
    return next(map(Heartbeat._make, connection.rows(_ONE, worker=worker)), None)
