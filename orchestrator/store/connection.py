"""This module defines `Connection`, through which the orchestrator runs the SQL of one transaction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from hashlib import sha256
from typing import Any, Literal, NewType

from pydantic_core import to_json

from orchestrator.events.envelope import NewRecord, Record
from orchestrator.store.assumptions import Assumptions
from orchestrator.store.statement_builders import INSERT_AT_POSITIONS, Insert, Query, R, Statement

Row = tuple[Any, ...]
# The topic that announces the ready tasks of one queue. See `queue_topic`.
QueueTopic = NewType("QueueTopic", str)
# What a notification tells other processes. "ready": a task in some queue can be claimed. "work": anything
# else needs a worker's attention, such as a timer or a cancel. "settled": a run has ended or been escalated,
# or one of its steps has begun a wait with no deadline. "chunks": a run's output stream has changed.
Topic = Literal["ready", "work", "settled", "chunks"] | QueueTopic


class QueryResult(list[Row]):
    """This list receives a statement's rows when its result arrives."""

    # Whether the statement, and all the statements before it in its round trip, have succeeded.
    done = False


class Connection(ABC):
    """A connection runs the statements of one open transaction. `Database` begins and commits it.

    The default methods suit SQLite, which has one writer at a time and no network round trips.
    """

    # Whether the transaction may decide on cached state, and leave the connection to check that state. The
    # group commit sets this before the first statement, if the connection `can_check_assumptions`.
    is_optimistic = False
    can_check_assumptions = False
    # Whether the transaction has sent a statement, and whether it has waited for the result of one.
    has_begun = True
    has_waited = True
    # If this is set, it is called once the commit has been sent, and before its answer is awaited.
    on_commit_sent: Callable[[], None] | None = None
    # The query for the events of several streams, each after a version that its parameter `heads` gives.
    _new_events: Statement
    # The assumptions that have not been sent to the database yet.
    _assumptions: Assumptions | None = None
    # A small random number. A counter that is spread over many rows uses it to pick the row to update, so
    # that concurrent transactions seldom pick the same row.
    shard = 0

    @abstractmethod
    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        """Runs a statement and returns its rows. A parameter that is a list or a dict is passed as JSON."""

    def send(self, statement: Statement, **parameters: Any) -> list[Row]:
        """Queues a statement for the next round trip, and returns a list that will then hold its rows.

        The next call of `rows` or `wait` makes that round trip. On SQLite the statement runs at once.
        """
        return self.rows(statement, **parameters)

    def wait(self) -> None:  # noqa: B027
        """Waits for the results of all the statements that `send` has queued."""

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

    def prefetch(self, statement: Statement) -> Callable[[], list[Row]]:
        """Returns a function that gives the rows of a statement whose result may be needed later.

        On PostgreSQL the statement joins the transaction's first round trip, unless that is the commit.
        Otherwise the statement runs only if the function is called.
        """
        return partial(self.rows, statement)

    def lock_rows(self, query: Query[R], /, **parameters: Any) -> Callable[[], list[R]] | None:
        """Queues a query that locks the rows which it finds, as `fetch_later` does.

        SQLite has no row locks, so there this does nothing and returns None.
        """
        return None

    def read_after_commit(self, statement: Statement, **parameters: Any) -> QueryResult:
        """Queues a query to run after the transaction's writes, at the cost of no further round trip.

        Read the result once the transaction has committed, and only if it is `done`. A commit can succeed
        although its answer is lost.
        """
        return QueryResult()

    def read_events_after_commit(self, heads: dict[str, int]) -> QueryResult:
        """Reads the events that follow each stream's version in `heads`, as `read_after_commit` reads."""
        if heads:
            return self.read_after_commit(self._new_events, heads=heads)
        (nothing := QueryResult()).done = True
        return nothing

    def assume(self, epoch: int) -> Assumptions:
        """Returns the assumptions that are checked before the next statement, for the caller to add to.

        `epoch` is the database's change counter at which the caller knew its assumption to be true. If the
        check fails, the next wait for a result, or else the commit, raises `Stale`.
        """
        if (assumptions := self._assumptions) is None:
            assumptions = self._assumptions = Assumptions(epoch)
        elif epoch < assumptions.epoch:
            assumptions.epoch = epoch
        return assumptions

    def check_assumptions(self) -> None:  # noqa: B027
        """Checks the transaction's assumptions now, and raises `Stale` if one is false."""

    @abstractmethod
    def insert(self, statement: Insert, rows: Sequence[Row]) -> None:
        """Inserts rows, each of which has its values in the order of the table's columns."""

    @abstractmethod
    def append(self, events: Sequence[NewRecord]) -> Callable[[], dict[str, int]]:
        """Appends events to the log.

        Returns a function that gives the position of each event that is the first of its stream, by stream.
        On PostgreSQL the function gives nothing until after the next round trip.
        """

    @abstractmethod
    def lock_and_read(
        self, heads: dict[str, int], *, lock: Collection[str]
    ) -> tuple[list[Row], Collection[str]]:
        """Tries to lock the streams in `lock`, and then reads the new events of the streams in `heads`.

        `heads` maps each stream to the last version that the caller already has. Returns the later events,
        and the streams that were locked. This never waits for a lock, and it also reads the streams that
        another transaction has locked. If the caller has version 0 of a run that has continued as new, the
        events begin with the run's latest `RunContinued` that stands alone.
        """

    def lock_and_query(
        self, lock: Collection[str], statement: Statement, **parameters: Any
    ) -> tuple[list[Row], Collection[str]]:
        """Does what `lock_and_read` does, but runs `statement` in place of reading new events."""
        _, locked = self.lock_and_read({}, lock=lock)
        return self.rows(statement, **parameters), locked

    def try_lock(self, name: str) -> bool:
        """Takes a named lock until the transaction ends. Returns False if another transaction holds it."""
        return True

    def lock_log(self) -> None:  # noqa: B027
        """Blocks other appends to the event log until this transaction ends.

        This transaction can then insert events at log positions of its own choice.
        """

    def insert_at_positions(self, records: Sequence[Record]) -> None:
        """Inserts events at the log positions that they already have, as an import does.

        Call `lock_log` first. Later appends get higher positions.
        """
        self.insert(INSERT_AT_POSITIONS, records)

    @abstractmethod
    def horizon(self) -> int:
        """Returns the log's horizon: the highest position at or below which no new event can appear.

        A reader that stops there misses no event. On PostgreSQL, an open transaction may yet commit an event
        below the highest visible position.
        """

    @abstractmethod
    def now_us(self) -> int:
        """Returns the database's time, which all processes share, in microseconds since 1970.

        An optimistic transaction that has not waited for the database yet gets an estimate, which becomes one
        of its assumptions.
        """

    @abstractmethod
    def forget_clock(self) -> None:
        """Discards the cached reading of the database's time, which a test may have moved forward."""

    @abstractmethod
    def has_tables(self) -> bool:
        """Returns whether the orchestrator's tables have been created in this database."""

    def index_entries_read(self, index: str) -> QueryResult | None:
        """Counts the entries that this transaction has read from an index, as `read_after_commit` reads.

        The count includes the entries of dead rows, which PostgreSQL has not yet vacuumed. SQLite has no such
        entries, and gives None.
        """
        return None

    def end_transactions_of(self, claims: Collection[tuple[str, int]]) -> None:  # noqa: B027
        """Terminates any transaction that a step has open (`ctx.transaction`) under one of these claims.

        Each task claim is given as its run's stream and its fencing token. The step may be in any process.
        """

    def make_reads_durable(self) -> None:  # noqa: B027
        """Makes the commit wait until the synchronous standbys have all that this transaction has read.

        A repeated command finds its earlier result and writes nothing, so its commit would not wait. It could
        then report success for data that a failover would lose.
        """

    def notify(self, topic: Topic) -> None:  # noqa: B027
        """Notifies the other processes that listen to this topic, once this transaction has committed."""


@lru_cache(maxsize=1_024)
def queue_topic(queue: str) -> QueueTopic:
    """Returns the topic of the notifications which say that a task in this queue can be claimed."""
    return QueueTopic("ready_" + sha256(queue.encode()).hexdigest()[:12])


def encode_collections(parameters: dict[str, Any]) -> dict[str, Any]:
    """Replaces each list and dict in a statement's parameters by JSON text, and returns the parameters."""
    for name, value in parameters.items():
        if type(value) in (list, dict):
            parameters[name] = to_json(value).decode()
    return parameters
