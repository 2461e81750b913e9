"""What the layers above need of a database. Building one does no I/O."""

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

# What opening may do to the tables: create absent ones, only upgrade old ones, or neither.
Access = Literal["create", "upgrade", "inspect"]

# How long a command waits for what another transaction holds.
LOCK_WAIT_S = 60
# A transaction that has been open for this long is named as the cause of what waits for it.
BLOCKING_S = 2.0
# An execution option of a lent connection. It says that only our own statements follow, which are brief.
OWN_STATEMENTS = "orchestrator_own_statements"
DROPPED = "If a projection was dropped, `orchestrator rebuild` makes it again"


class Busy(StoreError):
    """Another transaction holds what this one needs. Nothing was written, and a later try may succeed."""


def retry_while_locked(attempt: Callable[[], T], sleep: Callable[[float], None] | None = None) -> T:
    """Calls `attempt` again for as long as it raises `Busy`, for at most `LOCK_WAIT_S`."""
    return retry(attempt, Busy, Backoff(LOCK_WAIT_S), sleep)


class Outdated(StoreError):
    """The caller's transaction reads from a snapshot that others have overtaken, so it must begin again."""


class RolledBack(Busy):
    """A lent transaction conflicted with another, and was rolled back. A new one may succeed."""


class InDoubt(Unreachable):
    """A step's transaction is in doubt: its connection was lost, or no standby has confirmed it."""


@dataclass(frozen=True, slots=True)
class Finding:
    """The outcome of one of `doctor`'s checks."""

    check: str
    status: Literal["ok", "warning", "fault"]
    detail: str
    # The ids of the runs that it concerns.
    runs: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Blocker:
    """An open transaction that holds up the runs with these `streams`, or everything.

    `id` stays the same while it lasts. `seconds` is its age, or None where the server does not show that.
    """

    detail: str
    id: str
    seconds: float | None
    streams: Sequence[str]
    stops_all: bool = False


class Database(ABC):
    # For messages. It holds no password.
    name: str
    access: Access = "create"
    has_many_writers = False
    # The driver's errors, which end a transaction.
    failures: type[Exception]
    # When, by the steady clock, the latest write began to ask for the database.
    asked_at = 0.0
    # Rises when the database may have gone back in time, as after a failover.
    generation = 0

    @property
    @abstractmethod
    def epoch(self) -> int:
        """Rises when what others have committed may be worth a look. Our own commits leave it alone."""

    @property
    def silent_at(self) -> float:
        """When, by the steady clock, a connection last stopped answering."""
        return -math.inf

    @abstractmethod
    def write(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in one transaction, again if the connection is lost. On return it is on disk."""

    def write_apart(self, work: Callable[[Connection], T]) -> T:
        """The same, but beside `write` where the database `has_many_writers`."""
        return self.write(work)

    @abstractmethod
    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        """Run `work` on one consistent view of the database. `following`: it asks for the horizon."""

    @abstractmethod
    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        """Run `work`, whole or not at all, inside the caller's transaction. That is left open."""

    @abstractmethod
    def lend(
        self, silence_s: float | None = None, claim: tuple[str, int] | None = None
    ) -> AbstractContextManager[sqlalchemy.Connection]:
        """A transaction for a user's own writes, as durable as ours. It commits as the block ends.

        A server ends it once it has been silent for `silence_s`. A step's has its `claim`, as a stream and a
        fence. It is ended when that expires, or when its process has been frozen for a lease.
        """

    @abstractmethod
    def now_us(self) -> int:
        """An estimate of the log's clock, without I/O. It only says when to look."""

    @abstractmethod
    def poll(self) -> int:
        """The epoch, brought up to date."""

    @abstractmethod
    def poll_pause(self) -> float:
        """How long to wait before the next `poll`."""

    def listening(self, topics: Iterable[Topic], wake: Callable[[], None]) -> AbstractContextManager[None]:
        """Where the database can tell us, `wake` is called as soon as the epoch rises."""
        return nullcontext()

    def announce_work(self) -> None:  # noqa: B027
        """Tell every process, without waiting, this one too, that there are new runs."""

    def expect_lease(self, lease_s: float) -> None:  # noqa: B027
        """If this process freezes, its locks should not outlast its leases."""

    def after_fork(self) -> "Database":
        """The same database, for use in a child process."""
        return self

    @abstractmethod
    def twin(self) -> "Database":
        """The same database on connections of its own, for a long read that should hold up no other."""

    @abstractmethod
    def folder_for(self, kind: str) -> str:
        """The default for files of this kind. A server's is only read: format 1 wrote there."""

    @abstractmethod
    def restore(self, tables: Sequence[sqlalchemy.Table]) -> None:
        """Create those of these tables, and of their indexes, that have been dropped."""

    @abstractmethod
    def examine(self) -> list[Finding]:
        """The checks that only this kind of database has."""

    @abstractmethod
    def blockers(self, streams: list[str] | None = None) -> list[Blocker]:
        """Finds what holds up these runs, or any. If there is something, that can take a few seconds."""

    @abstractmethod
    def check_health(self) -> None:
        """Raises `StoreError` unless the database can be read and written."""

    @abstractmethod
    def close(self) -> None:
        """A later use connects again."""
