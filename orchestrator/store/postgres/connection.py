"""This module implements `Connection` for PostgreSQL, on a libpq pipeline or a SQLAlchemy connection."""

import random
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
import sqlalchemy
from psycopg.errors import InsufficientPrivilege
from pydantic_core import to_json
from sqlalchemy import func, select, text

from orchestrator.clock import steady
from orchestrator.events.envelope import NewRecord, Record
from orchestrator.limits import MAX_POSITION
from orchestrator.store.assumptions import MAX_CLOCK_LAG_US, Stale
from orchestrator.store.connection import Connection, QueryResult, Row, Topic, encode_collections
from orchestrator.store.postgres import backend_processes, transaction_sql
from orchestrator.store.postgres.errors import StandbyWarning, UnconfirmedCommit
from orchestrator.store.postgres.listener import channel
from orchestrator.store.postgres.pipeline import Pipeline
from orchestrator.store.postgres.server_clock import ServerClock
from orchestrator.store.statement_builders import APPEND, Insert, Query, R, Statement, constant
from orchestrator.store.tables import EVENTS, FORMAT, VERSION_TABLE

# A reading of PostgreSQL's clock is reused for this long.
_FRESH_S = 0.005
_SHARDS = 1_024
_SEQUENCE = f"{EVENTS.name}_position_seq"
_random = random.SystemRandom()


class ClockReading(NamedTuple):
    """A clock reading pairs PostgreSQL's time with the local monotonic time at which it was received."""

    database_us: int
    read_at: float


class OpenAppend(NamedTuple):
    """An open append is an uncommitted transaction that has appended to the log."""

    # All the transaction's events have higher positions than this.
    after_position: int
    # The id of the transaction's backend process.
    pid: int | None


# A trigger takes a shared advisory lock before a transaction's first append. The lock's key holds a tag for
# the table, and the last position that the sequence had issued.
_OPEN_APPENDS = Query(
    OpenAppend,
    text(
        "SELECT (CAST(classid AS bigint) % 65536 << 32) + CAST(objid AS bigint), pid FROM pg_locks "
        "WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ShareLock' "
        "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) "
        "AND CAST(classid AS bigint) / 65536 = 16384 + CAST(CAST(:log AS regclass) AS bigint) % 16384"
    ),
)
# To a role without rights on the sequence, PostgreSQL 18 gives NULL, as it does for an unused sequence.
_LAST_ISSUED = Statement(
    text(
        "SELECT coalesce(pg_sequence_last_value(CAST(:sequence AS regclass)), 0), "
        "has_sequence_privilege(CAST(:sequence AS regclass), 'SELECT, USAGE')"
    )
)
_ADVANCE_SEQUENCE = Statement(
    text(
        "SELECT setval(CAST(:sequence AS regclass), "
        "greatest(pg_sequence_last_value(CAST(:sequence AS regclass)), CAST(:last AS bigint)))"
    )
)
# This row lock blocks nobody, but is written to the WAL. So the commit waits until the synchronous standbys
# have that WAL record, and with it all that came before.
_WAIT_FOR_STANDBYS = Statement(
    select(FORMAT.c.revision)
    .where(func.current_setting(constant("synchronous_standby_names")) != constant(""))
    .limit(1)
    .with_for_update(read=True, key_share=True)
)
_INDEX_ENTRIES_READ = Statement(
    text("SELECT coalesce(pg_stat_get_xact_tuples_returned(to_regclass(:index)), 0)")
)
_HAS_TABLES = Statement(
    text(f"SELECT 1 FROM pg_tables WHERE schemaname = :schema AND tablename = '{VERSION_TABLE}'")
)
_RESOLVE_SCHEMA = Statement(
    text(
        "SELECT coalesce(CAST(:schema AS text), (SELECT CAST(nspname AS text) FROM pg_class c "
        f"JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass('{VERSION_TABLE}')), "
        "current_schema(), 'public')"
    ),
    once=True,
)


class PostgresConnection(Connection):
    """This base class has the operations on PostgreSQL that do not depend on how statements are sent."""

    _new_events = transaction_sql.NEW_EVENTS

    def __init__(self, schema: str) -> None:
        self.schema = schema
        self.shard = _random.randrange(_SHARDS)
        # This transaction's latest reading of PostgreSQL's clock.
        self.clock: ClockReading | None = None
        # The latest event that this transaction has appended. Finding it in the log proves the commit.
        self.last_event: NewRecord | Record | None = None

    def insert(self, statement: Insert, rows: Sequence[Row]) -> None:
        self._insert(statement, rows)

    def append(self, events: Sequence[NewRecord]) -> Callable[[], dict[str, int]]:
        self.last_event, results = events[-1], self._insert(APPEND, events)
        return lambda: {stream: position for rows in results for stream, position in rows}

    def lock_rows(self, query: Query[R], /, **parameters: Any) -> Callable[[], list[R]]:
        return self.fetch_later(query, **parameters)

    def lock_and_read(
        self, heads: dict[str, int], *, lock: Collection[str]
    ) -> tuple[list[Row], Collection[str]]:
        return self.lock_and_query(lock, transaction_sql.NEW_EVENTS, heads=heads)

    def lock_and_query(
        self, lock: Collection[str], statement: Statement, **parameters: Any
    ) -> tuple[list[Row], Collection[str]]:
        # These are two statements, since a single one would read from a snapshot that is older than its
        # locks.
        locked = self.send(transaction_sql.LOCK_STREAMS, streams=list(lock)) if lock else []
        rows = self.send(statement, **parameters)
        self._read_clock()
        return rows, {stream for (stream,) in locked}

    def try_lock(self, name: str) -> bool:
        result = self.send(transaction_sql.TRY_LOCK, name=f"{self.schema}.{name}")
        self._read_clock()
        [(is_locked,)] = result
        return bool(is_locked)

    def lock_log(self) -> None:
        # SQLAlchemy would take a colon in the schema's name for a parameter.
        table = self._qualified(EVENTS.name).replace(":", "\\:")
        self.rows(Statement(text(f"LOCK TABLE {table} IN SHARE ROW EXCLUSIVE MODE"), once=True))

    def insert_at_positions(self, records: Sequence[Record]) -> None:
        super().insert_at_positions(records)
        self.send(_ADVANCE_SEQUENCE, sequence=self._qualified(_SEQUENCE), last=max(records).position)
        self.last_event = records[-1]
        self.wait()

    def horizon(self) -> int:
        """Returns the highest position up to which the log is final, though commits arrive out of order.

        This reads the last position that the sequence has issued. It then reads, for each open transaction
        that has appended, the last position issued before its first append. Each position up to the lowest of
        those numbers is either committed or abandoned, so a later query of the events skips nothing. That
        holds only while the sequence keeps `CACHE 1`.
        """
        result = self.send(_LAST_ISSUED, sequence=self._qualified(_SEQUENCE))
        limits = [each.after_position for each in open_appends(self, self.schema)]
        [(last_issued, may_read)] = result
        if not may_read:
            raise InsufficientPrivilege(f"permission denied for sequence {_SEQUENCE}")
        return min([*limits, int(last_issued)])

    def now_us(self) -> int:
        if self.clock is None or steady() - self.clock.read_at > _FRESH_S:
            return self._read_clock()
        return self.clock.database_us

    def forget_clock(self) -> None:
        self.clock = None

    def has_tables(self) -> bool:
        return bool(self.rows(_HAS_TABLES, schema=self.schema))

    def end_transactions_of(self, claims: Collection[tuple[str, int]]) -> None:
        backend_processes.terminate_for_claims(self, self.schema, claims)

    def resolve_schema(self, configured: str | None) -> str:
        """Returns the name of the PostgreSQL schema to use for the orchestrator's tables.

        That is the configured schema, or else the schema on the search path that already has the tables, or
        else the connection's default schema.
        """
        [(schema,)] = self.rows(_RESOLVE_SCHEMA, schema=configured)
        return str(schema)

    def _insert(self, insert: Insert, rows: Sequence[Row]) -> list[list[Row]]:
        statement = transaction_sql.bulk_insert(insert)
        return [self.send(statement, rows=batch) for batch in transaction_sql.batches(rows)]

    def _read_clock(self) -> int:
        """Reads PostgreSQL's clock. The round trip also brings the results of all queued statements."""
        [(server_us, moved_us)] = self.rows(transaction_sql.CLOCK)
        self.clock = ClockReading(server_us + moved_us, steady())
        return self.clock.database_us

    def _qualified(self, name: str) -> str:
        return f"{transaction_sql.quote(self.schema)}.{name}"


class SqlAlchemyConnection(PostgresConnection):
    """This class runs the orchestrator's statements on a SQLAlchemy connection, which may use any driver."""

    def __init__(self, caller: sqlalchemy.Connection, schema: str) -> None:
        super().__init__(schema)
        self._caller = caller

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        values = {
            name: value.decode() if type(value) is bytes else value for name, value in parameters.items()
        }
        options = {"schema_translate_map": {None: self.schema}}
        result = self._caller.execute(statement.clause, encode_collections(values), execution_options=options)
        return list(map(tuple, result)) if result.returns_rows else []


class PipelinedConnection(PostgresConnection):
    """A pipelined connection runs one transaction after another, with as few round trips as possible.

    It sends `BEGIN` together with the first query, and the final writes together with `COMMIT`. So an
    optimistic transaction, which has no query to wait for, takes one round trip.
    """

    can_check_assumptions = True

    def __init__(self, pipeline: Pipeline, schema: str, server_clock: ServerClock) -> None:
        super().__init__(schema)
        self.pipeline = pipeline
        self._server_clock = server_clock
        # The key by which another connection can find this connection's transactions. See
        # `backend_processes.py`.
        self.key = backend_processes.new_key()
        self.may_be_in_transaction = False
        self._standby_warning = StandbyWarning()
        pipeline.raw.add_notice_handler(self._standby_warning.on_notice)
        # The statements that begin the current transaction.
        self._unsent_begin: list[transaction_sql.RawStatement] = []
        self._topics_to_notify: set[Topic] = set()
        # The statements given to `prefetch`, each with its result once it has been sent.
        self._prefetched: dict[Statement, QueryResult | None] = {}
        self._reads_after_commit: list[tuple[Statement, dict[str, Any], QueryResult]] = []
        # The readings of the clock that have been sent and not yet received, each with the time of sending.
        # A check of assumptions is such a reading too.
        self._awaited_readings: list[tuple[QueryResult, float]] = []
        # The latest estimate of the time that the transaction has used, until it is sent to be checked.
        self._unchecked_time_us: int | None = None
        # A failed check stops only the inserts that follow it. If there is any other write, the commit must
        # wait for the check's result.
        self._has_written = self._must_check_before_commit = self._is_stale = False

    def begin(self, statements: list[transaction_sql.RawStatement]) -> None:
        """Starts a transaction. Its opening statements, such as `BEGIN`, are sent with the first query."""
        self._unsent_begin, self._topics_to_notify, self._prefetched = statements, set(), {}
        self._reads_after_commit, self._awaited_readings = [], []
        self.last_event = self.clock = self._assumptions = self.on_commit_sent = self._unchecked_time_us = (
            None
        )
        self.is_optimistic = self.has_begun = self.has_waited = False
        self._has_written = self._must_check_before_commit = self._is_stale = False
        # An update walks all the versions of its row that some open transaction keeps alive. Moving on to
        # another row of the run counters for each transaction spreads those versions over many rows.
        self.shard = (self.shard + (self.key | 1)) % _SHARDS

    def commit(self, sender: bytes = b"") -> None:
        """Commits, and sends the transaction's `NOTIFY` messages. Raises `Stale` if an assumption is false.

        The messages' payload is `sender`, by which this process recognises and ignores its own.
        """
        if not (self.has_begun or self._assumptions or self._reads_after_commit):
            return
        self._send_opening()
        if self._must_check_before_commit or self._is_stale:
            self.wait()
        for statement, parameters, result in self._reads_after_commit:
            self._queue(statement, parameters, result)
        if self._reads_after_commit and not self._awaited_readings:
            self._send_reading(transaction_sql.CLOCK, {})
        committed = self.pipeline.send(b"COMMIT")
        # These follow the commit, since a commit that notifies holds a cluster-wide lock while it flushes.
        if self._topics_to_notify:
            channels = (channel(self.schema, topic) for topic in self._topics_to_notify)
            self.pipeline.send(
                transaction_sql.NOTIFY, [transaction_sql.channel_array(channels).encode(), sender]
            )
        try:
            self.pipeline.sync(meanwhile=self.on_commit_sent)
        except psycopg.Error:
            if not committed.done:
                raise
        if self._standby_warning.was_received:
            # With the connection closed, the caller looks the commit up, as if its answer had been lost.
            self.pipeline.close()
            raise UnconfirmedCommit
        self.may_be_in_transaction = False
        self._receive_readings()

    def rollback(self) -> None:
        self.pipeline.discard()
        if not (self.pipeline.is_broken or self.pipeline.is_idle):
            with suppress(psycopg.Error):
                self.pipeline.execute(b"ROLLBACK")
        self.may_be_in_transaction &= self.pipeline.is_broken

    def send(self, statement: Statement, **parameters: Any) -> QueryResult:
        self._send_opening()
        if statement.clause.is_dml:
            self._has_written = True
            self._must_check_before_commit |= bool(self._awaited_readings)
        return self._queue(statement, parameters)

    def read_after_commit(self, statement: Statement, **parameters: Any) -> QueryResult:
        # The query is sent just before `COMMIT`, so that the transaction's planner settings apply to it.
        self._reads_after_commit.append((statement, parameters, result := QueryResult()))
        return result

    def index_entries_read(self, index: str) -> QueryResult:
        return self.read_after_commit(_INDEX_ENTRIES_READ, index=self._qualified(index))

    def check_assumptions(self) -> None:
        if self._assumptions or self._awaited_readings or self._unchecked_time_us:
            self._send_opening()
            self.wait()

    def now_us(self) -> int:
        if self.is_optimistic and not self.has_waited and (estimate_us := self._server_clock.estimate_us()):
            self._unchecked_time_us = estimate_us
            return estimate_us
        return super().now_us()

    def prefetch(self, statement: Statement) -> Callable[[], list[Row]]:
        def rows() -> list[Row]:
            if not self.has_waited:
                self._read_clock()
            result = self._prefetched[statement]
            return result if result is not None and result.done else self.rows(statement)

        self._prefetched[statement] = None
        return rows

    def wait(self) -> None:
        if not self.has_begun:
            return
        if self._prefetched and not self.has_waited:
            self._prefetched = {each: self.send(each) for each in self._prefetched}
            if not self._awaited_readings:
                self._send_reading(transaction_sql.CLOCK, {})
        self.has_waited = True
        self.pipeline.sync()
        self._must_check_before_commit = False
        self._receive_readings()

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        result = self.send(statement, **parameters)
        self.wait()
        return result

    def make_reads_durable(self) -> None:
        self.send(_WAIT_FOR_STANDBYS)

    def notify(self, topic: Topic) -> None:
        self._topics_to_notify.add(topic)

    def _insert(self, insert: Insert, rows: Sequence[Row]) -> list[list[Row]]:
        self._send_opening()
        self._has_written, statement = True, transaction_sql.bulk_insert(insert)
        return [self._queue(statement, {"rows": batch}) for batch in transaction_sql.batches(rows)]

    def _read_clock(self) -> int:
        self._send_opening()
        self._send_reading(transaction_sql.CLOCK, {})
        self.wait()
        assert self.clock is not None
        return self.clock.database_us

    def _send_opening(self) -> None:
        """Queues what must precede the next statement: `BEGIN`, and the check of any new assumptions."""
        if not self.has_begun:
            self.has_begun, self.may_be_in_transaction = True, bool(self._unsent_begin)
            for raw_statement in self._unsent_begin:
                self.pipeline.send(*raw_statement)
        if self._assumptions or self._unchecked_time_us:
            self._send_check()

    def _send_check(self) -> None:
        queries: list[Statement] = []
        parameters: dict[str, Any] = {}
        if assumptions := self._assumptions:
            queries, parameters = assumptions.empty_queries, assumptions.parameters
            if assumptions.heads:
                queries.append(transaction_sql.CHANGED_HEADS)
                parameters["heads"] = {stream: head.hex() for stream, head in assumptions.heads.items()}
            # The check is a second statement, so that it sees what the locks' last holders wrote.
            if locks := list(assumptions.locks):
                self._queue(transaction_sql.REQUIRE_LOCKS, {"streams": locks, "count": len(locks)})
        clock, earliest_us, latest_us = self._server_clock, 0, MAX_POSITION
        if self._unchecked_time_us:
            # No event may have a time at which it had not reached PostgreSQL, or later events would seem
            # older.
            earliest_us = self._unchecked_time_us - clock.moved_us
            latest_us = (clock.estimate_us() or 0) - clock.moved_us + MAX_CLOCK_LAG_US + clock.round_trip_us
        parameters |= {
            "clock_earliest_us": earliest_us,
            "clock_latest_us": latest_us,
            "clock_moved_us": clock.moved_us,
        }
        self._assumptions = self._unchecked_time_us = None
        self._must_check_before_commit |= self._has_written
        self._send_reading(transaction_sql.assumption_check(tuple(queries)), parameters)

    def _send_reading(self, statement: Statement, parameters: dict[str, Any]) -> None:
        sent_at = steady()
        self._awaited_readings.append((self._queue(statement, parameters), sent_at))

    def _receive_readings(self) -> None:
        """Takes in the readings of the clock that have arrived, and raises `Stale` if a check has failed."""
        readings, self._awaited_readings = self._awaited_readings, []
        for [(server_us, moved_us, *stale_mark)], sent_at in readings:
            self._server_clock.record(server_us, moved_us, sent_at)
            self.clock = ClockReading(server_us + moved_us, steady())
            self._is_stale |= any(stale_mark)
        if self._is_stale:
            raise Stale

    def _queue(
        self, statement: Statement, parameters: dict[str, Any], result: QueryResult | None = None
    ) -> QueryResult:
        sql_text, defaults = transaction_sql.compiled(statement, self.schema)
        values = [_encode(parameters.get(name, default)) for name, default in defaults.items()]
        return self.pipeline.send(sql_text, values, once=statement.once, answer=result)


def open_appends(connection: Connection, schema: str) -> list[OpenAppend]:
    """Returns the uncommitted transactions that have appended to the log, which its readers must wait for."""
    return connection.fetch(_OPEN_APPENDS, log=f"{transaction_sql.quote(schema)}.{EVENTS.name}")


def _encode(value: Any) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    return value.encode() if isinstance(value, str) else to_json(value)
