"""This module stores the signs that a worker is alive: its heartbeat, and the renewals of its leases.

Both are plain rows, and not events in the log. A lost heartbeat is written again within a third of a lease,
and a lost renewal at worst lets a lease expire early.
"""

from typing import NamedTuple

from sqlalchemy import BigInteger, and_, bindparam, exists, select, text, update

from orchestrator.events.types import WorkerKind
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import (
    Insert,
    Query,
    S,
    Statement,
    columns_from,
    constant,
    delete_unless_locked,
    indexed,
)
from orchestrator.store.tables import LEASES, PRESENT, TASKS, WORKERS

RENEWALS_PER_LEASE = 3
# A worker's row is deleted this long after its last heartbeat expired.
_FORGOTTEN_AFTER_US = 3_600 * 1_000_000


class Heartbeat(NamedTuple):
    """A heartbeat is the row with which a worker, or an external program that takes tasks, shows it is alive.

    `tables.WorkersTable` explains the fields.
    """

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
    asked: str = "{}"
    blocked_by: str | None = None
    via: str | None = None

    @property
    def is_working(self) -> bool:
        return self.state in ("working", "recovered")

    def has_lapsed(self, now_us: int) -> bool:
        """Returns whether the heartbeat has expired, while the worker is not yet marked dead or stopped."""
        return self.state not in ("dead", "stopped") and self.deadline_us <= now_us


def only_present(query: S) -> S:
    """Restricts a query on the workers' table to the workers that are neither dead nor stopped."""
    return indexed(query.where(text(PRESENT)), WORKERS, "present")


_named = WORKERS.c.name == bindparam("worker")
_lapsed = WORKERS.c.deadline_us <= bindparam("now_us", type_=BigInteger)
# Selects the workers whose heartbeat has expired, and that are not yet marked dead.
LAPSED = only_present(select(WORKERS.c.name)).where(_lapsed)
# Joins a task to the latest renewal of its current claim.
RENEWAL_OF_TASK = and_(LEASES.c.stream == TASKS.c.stream, LEASES.c.fence == TASKS.c.fence)

# Finds a row if any other worker may be claiming the tasks that have code.
ANY_OTHER_WORKER = Statement(
    only_present(select(WORKERS.c.name)).where(~_named, WORKERS.c.kind != constant("agent")).limit(1)
)

_SAVE = Insert(WORKERS, replace=columns_from(WORKERS, "state"))
_DELETE_OLD_WORKERS = Statement(delete_unless_locked(WORKERS, WORKERS.c.deadline_us < bindparam("before_us")))
_ALL = Query(Heartbeat, select(WORKERS).order_by(WORKERS.c.name))
_PRESENT = Query(Heartbeat, only_present(select(WORKERS)))
_ONE = Query(Heartbeat, select(WORKERS).where(_named))
_unless_locked = select(WORKERS.c.name).where(_named).with_for_update(skip_locked=True).correlate(None)
_MARK_DEAD = Statement(
    update(WORKERS).where(WORKERS.c.name.in_(_unless_locked.where(_lapsed))).values(state=constant("dead"))
)
_COUNT_STEALS = Statement(
    update(WORKERS)
    .where(WORKERS.c.name.in_(_unless_locked))
    .values(steals=WORKERS.c.steals + bindparam("more"))
)
_RENEW = Insert(LEASES, replace=("deadline_us", "progress"))
_DELETE_OLD_RENEWALS = Statement(
    delete_unless_locked(
        LEASES,
        LEASES.c.deadline_us < bindparam("now_us"),
        ~exists().where(RENEWAL_OF_TASK, TASKS.c.phase == constant("running")),
    )
)


def save(connection: Connection, heartbeat: Heartbeat) -> None:
    """Stores a worker's heartbeat, and deletes the rows of workers that have long been gone.

    The stored `steals`, which counts the tasks that the worker took from other workers, is not overwritten.
    """
    connection.insert(_SAVE, [heartbeat])
    connection.send(_DELETE_OLD_WORKERS, before_us=heartbeat.seen_us - _FORGOTTEN_AFTER_US)


def mark_dead_if_lapsed(connection: Connection, worker: str, now_us: int) -> None:
    """Marks a worker dead, unless it has sent a new heartbeat or another transaction has locked its row."""
    connection.send(_MARK_DEAD, worker=worker, now_us=now_us)


def count_steals(connection: Connection, worker: str, more: int) -> None:
    """Adds to the count of tasks that a worker has taken from other workers (work stealing).

    Does nothing if another transaction has locked the worker's row.
    """
    connection.send(_COUNT_STEALS, worker=worker, more=more)


def read(connection: Connection) -> list[Heartbeat]:
    """Returns the latest heartbeat of every known worker, by name."""
    return connection.fetch(_ALL)


def read_present(connection: Connection) -> list[Heartbeat]:
    """Returns the latest heartbeats of the workers that are neither dead nor stopped, by name."""
    return sorted(connection.fetch(_PRESENT))


def latest(connection: Connection, worker: str) -> Heartbeat | None:
    """Returns one worker's latest heartbeat."""
    return connection.fetch_one(_ONE, worker=worker)


def renew_leases(
    connection: Connection, renewals: list[tuple[str, int, int, str | None]], now_us: int
) -> None:
    """Stores lease renewals, and deletes the expired renewals of task claims that have ended.

    Each renewal is the run's stream, the fencing token, the new deadline and the task's reported progress.
    """
    connection.insert(_RENEW, renewals)
    connection.send(_DELETE_OLD_RENEWALS, now_us=now_us)
