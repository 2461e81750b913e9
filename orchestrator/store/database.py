"""This module defines `Database`, the interface that SQLite and PostgreSQL implement, and its errors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, TypeVar

import sqlalchemy

from orchestrator.backoff import Backoff, retry
from orchestrator.errors import StoreError, Unreachable
from orchestrator.store.connection import Connection, Topic

T = TypeVar("T")

# What connecting may do to the tables: create or upgrade them, only upgrade them, or leave them as they are.
OpenMode = Literal["create", "upgrade", "inspect"]

# How long a command waits for a lock that another transaction holds.
LOCK_WAIT_S = 60
# A transaction that has been open for this long is reported as the cause of whatever waits for it.
BLOCKING_S = 2.0
# A SQLAlchemy execution option for a user transaction. It says that the user's statements are over, and that
# only the orchestrator's brief statements follow, so a slow answer means that PostgreSQL is frozen.
ENGINE_STATEMENTS_ONLY = "orchestrator_own_statements"
REBUILD_ADVICE = "If a projection was dropped, `orchestrator rebuild` makes it again"


class Busy(StoreError):
    """Another transaction holds a lock that this one needs. Nothing was written, and a retry may succeed."""


class RolledBack(Busy):
    """A user's transaction conflicted with another transaction, and was rolled back. A retry may succeed."""


class Outdated(StoreError):
    """The caller's transaction reads from a snapshot that hides a newer commit, so it must begin again."""


class InDoubt(Unreachable):
    """A step's database transaction may or may not have been committed.

    Either its connection was lost, or no synchronous standby confirmed the commit.
    """


def retry_while_locked(attempt: Callable[[], T], sleep: Callable[[float], None] | None = None) -> T:
    """Calls `attempt`, and retries it for up to `LOCK_WAIT_S` while it raises `Busy` for a held lock."""
    return retry(attempt, Busy, Backoff(LOCK_WAIT_S), sleep)


@dataclass(frozen=True, slots=True)
class Finding:
    """A finding is the outcome of one of the checks that `orchestrator doctor` makes."""

    check: str
    status: Literal["ok", "warning", "fault"]
    detail: str
    # The ids of the runs that the finding concerns.
    runs: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Blocker:
    """A blocker is an open database transaction whose locks keep some runs, or all runs, from advancing."""

    # Says to an operator whose transaction it is, and how to end it.
    detail: str
    # Stays the same for as long as the transaction is open.
    id: str
    # The transaction's age, or None if PostgreSQL hides that from our role.
    seconds: float | None
    # The streams of the blocked runs.
    streams: Sequence[str]
    stops_all: bool = False


class Database(ABC):
    """A database owns one process's connections to the event log, and runs transactions on them.

    Creating a `Database` does no I/O. Each connection opens when it is first used.
    """

    # The path or URL, without any password, for use in messages.
    name: str
    access: OpenMode = "create"
    # Whether several transactions can write at once, as on PostgreSQL.
    has_many_writers = False
    # The base class of the driver's errors. A transaction cannot continue after one of them.
    driver_error: type[Exception]
    # When, by the steady clock, the latest `write` began to wait for the database.
    write_requested_at = 0.0
    # A counter that rises when the database may have lost commits, as in a failover. Whatever was cached
    # under an earlier value must then be discarded.
    generation = 0

    @abstractmethod
    def write(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` in one transaction, which is on disk when this returns.

        On PostgreSQL, `work` runs again if the connection is lost before the commit. It also runs again if
        the connection is lost during the commit, unless the last event that it appended is found in the log.
        So work that appends no event may be committed twice, and must be safe to repeat.
        """

    def has_spare_writer(self) -> bool:
        """Returns whether two calls of `write` can commit at the same time.

        On PostgreSQL the first call of this method begins to open the second connection.
        """
        return False

    def wait_for_open_writes(self) -> bool:
        """Waits for the engine's write transactions that are open now, which may have missed a commit.

        Returns whether they have ended within `LOCK_WAIT_S`. With a single writer, none can miss a commit.
        """
        return True

    def write_separately(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` in a write transaction that, on PostgreSQL, does not queue behind calls of `write`.

        It uses a spare connection there, and is otherwise the same as `write`.
        """
        return self.write(work)

    @abstractmethod
    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        """Runs `work` in a read-only transaction that sees one snapshot of the database.

        Pass `following` if `work` calls `Connection.horizon` to learn up to which position the log is final.
        On PostgreSQL each statement then takes a new snapshot, since an older snapshot could lack events
        below that position.
        """

    @abstractmethod
    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        """Runs `work` under a savepoint inside the caller's transaction, and leaves that transaction open."""

    @abstractmethod
    def user_transaction(
        self, idle_timeout_s: float | None = None, claim: tuple[str, int] | None = None
    ) -> AbstractContextManager[sqlalchemy.Connection]:
        """Opens a transaction for a user's own writes, and commits it durably when the block ends.

        PostgreSQL ends the transaction if it is idle for `idle_timeout_s`. A step instead passes the `claim`
        on its task, as the run's stream and a fencing token. The transaction is then ended when that claim
        expires, or when the step's process has been frozen for the length of a lease.
        """

    @property
    @abstractmethod
    def epoch(self) -> int:
        """A counter that rises when another process may have committed something.

        A caller compares two values to learn whether to query again. Our own commits do not change it.
        """

    def epoch_of(self, topics: Iterable[Topic]) -> int:
        """Returns a counter like `epoch`, which on PostgreSQL ignores the notifications of other topics."""
        return self.epoch

    @abstractmethod
    def refresh_epoch(self) -> int:
        """Checks whether another process may have committed, and returns the change counter `epoch`."""

    @abstractmethod
    def refresh_interval_s(self) -> float:
        """Returns how long to sleep between two checks for other processes' commits (`refresh_epoch`)."""

    def listening(self, topics: Iterable[Topic], wake: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls `wake` whenever a notification arrives during the block. SQLite has no notifications."""
        return nullcontext()

    def notify_work(self) -> None:  # noqa: B027
        """Notifies every process, including this one, that there are new runs. This does not block."""

    @abstractmethod
    def now_us(self) -> int:
        """Estimates the database's time without I/O, in microseconds since 1970.

        The estimate may be a little off. It serves to decide when to query, and as the value of `ctx.now`.
        Inside a transaction, use `Connection.now_us`.
        """

    @property
    def last_timeout_at(self) -> float:
        """The time on the monotonic clock at which one of this process's connections last timed out."""
        return -math.inf

    def expect_lease(self, lease_s: float) -> None:  # noqa: B027
        """Adapts the timeouts of idle transactions to a worker's lease of this length.

        If this process freezes, the database then releases its locks about when its leases expire.
        """

    def after_fork(self) -> "Database":
        """Returns an object for the same database that a forked child process can use."""
        return self

    @abstractmethod
    def clone(self) -> "Database":
        """Returns another object for the same database, with connections of its own.

        A long read on the new object does not delay the reads on this one.
        """

    @abstractmethod
    def default_folder(self, kind: str) -> str:
        """Returns the default folder for archived events ("archive") or for large results ("artifacts").

        On PostgreSQL that folder is only searched for existing files, which early releases wrote there.
        """

    @abstractmethod
    def recreate_tables(self, tables: Sequence[sqlalchemy.Table]) -> None:
        """Creates any of these tables that are missing, and any of their indexes that are missing."""

    @abstractmethod
    def diagnose(self) -> list[Finding]:
        """Runs the checks of `orchestrator doctor` that are specific to this kind of database."""

    @abstractmethod
    def blockers(self, streams: list[str] | None = None) -> list[Blocker]:
        """Finds the open transactions that block these runs, or any run. That can take a few seconds."""

    @abstractmethod
    def check_health(self) -> None:
        """Raises `StoreError` unless the database can be read and written."""

    @abstractmethod
    def close(self) -> None:
        """Closes the connections. A later use of the database opens them again."""
