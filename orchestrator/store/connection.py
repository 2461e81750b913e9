"""One transaction's connection, as the layers above use it on any database."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal

from orchestrator.events.envelope import Record, Sealed
from orchestrator.store.statements import PLACE, Insert, Query, R, Statement

Row = tuple[Any, ...]
# What other processes may be waiting to hear: a task needs a worker's attention, or a run has settled.
Topic = Literal["work", "settled"]


class Connection(ABC):
    # Whether a writer has the whole database to itself, so that streams need no locks.
    exclusive: bool
    # A small number that few other connections have.
    shard = 0

    @abstractmethod
    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        """Run a statement. A list or a dict is passed as JSON."""

    def send(self, statement: Statement, **parameters: Any) -> list[Row]:
        """Like `rows`, but it may share the next round trip. The list is filled by then, or by `wait`."""
        return self.rows(statement, **parameters)

    def fetch(self, query: Query[R], /, **parameters: Any) -> list[R]:
        """Runs a query, and returns its rows with named fields."""
        return list(map(query.make_row, self.rows(query, **parameters)))

    def fetch_one(self, query: Query[R], /, **parameters: Any) -> R | None:
        """Runs a query, and returns its first row with named fields, or None if it has no rows."""
        rows = self.rows(query, **parameters)
        return query.make_row(rows[0]) if rows else None

    def fetch_later(self, query: Query[R], /, **parameters: Any) -> Callable[[], list[R]]:
        """Queues a query as `send` does, and returns a function that gives its rows with named fields.

        Call that function only after the next round trip.
        """
        rows = self.send(query, **parameters)
        return lambda: list(map(query.make_row, rows))

    def ahead(self, statement: Statement) -> Callable[[], list[Row]]:
        """For rows that may be wanted later. A server is asked with the first statement, if there is one."""
        return partial(self.rows, statement)

    def try_lock(self, name: str) -> bool:
        """Hold this name until the transaction ends, unless another does."""
        return True

    def entries_read(self, index: str) -> list[Row]:
        """Like `send`, a counter of the entries read from this index, where those can include dead ones."""
        return [(0,)]

    def wait(self) -> None:  # noqa: B027
        """For the answers to all that was sent."""

    @abstractmethod
    def insert(self, statement: Insert, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def append(self, events: Sequence[Sealed], *, placed: bool) -> Sequence[int]:
        """Add to the log. With `placed`, the events' positions are returned."""

    @abstractmethod
    def tails(self, heads: dict[str, int], *, lock: Collection[str]) -> tuple[list[Row], Collection[str]]:
        """Lock some streams, then read what each of `heads` has after its version. Also gives those locked.

        It never waits for a lock. A stream that another transaction holds is read all the same.
        """

    def end_transactions_of(self, claims: Collection[tuple[str, int]]) -> None:  # noqa: B027
        """End what `Database.lend` has opened for these claims, each a stream and a fence, in any process."""

    def hold_log(self) -> None:  # noqa: B027
        """Keep all others from appending until this transaction ends, so that it can choose positions."""

    def place(self, records: Sequence[Record]) -> None:
        """Add to the log at the records' own positions, after `hold_log`. Appends then go beyond them."""
        self.insert(PLACE, records)

    @abstractmethod
    def now_us(self) -> int:
        """The log's clock."""

    @abstractmethod
    def forget_clock(self) -> None:
        """It may have been moved since it was last read."""

    @abstractmethod
    def horizon(self) -> int:
        """No event will ever appear at or before this position, beyond those that a later query sees."""

    @abstractmethod
    def has_tables(self) -> bool: ...

    def confirm(self) -> None:  # noqa: B027
        """Make the commit wait until all that this transaction has read is as durable as a write would be.

        A repeated command writes nothing, and what it found may be a commit that no standby has yet.
        """

    def announce(self, topic: Topic) -> None:  # noqa: B027
        """Tell other processes, once this transaction has committed."""
