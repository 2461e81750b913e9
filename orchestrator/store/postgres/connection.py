"""This module implements `Connection` for PostgreSQL, on a libpq pipeline or a SQLAlchemy connection."""

import os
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
from orchestrator.store.connection import Connection, Row, Topic, encode_collections
from orchestrator.store.postgres import backend_processes, transaction_sql
from orchestrator.store.postgres.errors import StandbyWarning, UnconfirmedCommit
from orchestrator.store.postgres.listener import channel
from orchestrator.store.postgres.pipeline import Pipeline, QueryResult
from orchestrator.store.statement_builders import APPEND, Insert, Query, Statement, constant
from orchestrator.store.tables import EVENTS, FORMAT, VERSION_TABLE

# A reading of PostgreSQL's clock is reused for this long.
_FRESH_S = 0.005
_SHARDS = 1_024
_SEQUENCE = f"{EVENTS.name}_position_seq"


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

    is_only_writer = False

    def __init__(self, schema: str) -> None:
        self.schema = schema
        self.shard = _random_shard()
        # This transaction's latest reading of PostgreSQL's clock.
        self.clock: ClockReading | None = None
        # The latest event that this transaction has appended. Finding it in the log proves the commit.
        self.last_event: NewRecord | Record | None = None

    def insert(self, statement: Insert, rows: Sequence[Row]) -> None:
        for arrays in transaction_sql.batches(statement, rows):
            self.send(transaction_sql.bulk_insert(statement), **arrays)

    def append(self, events: Sequence[NewRecord], *, return_positions: bool) -> Sequence[int]:
        if not return_positions:
            self.insert(APPEND, events)
            return ()
        statement = transaction_sql.bulk_insert(APPEND, returning=True)
        return [
            position
            for arrays in transaction_sql.batches(APPEND, events)
            for (position,) in self.rows(statement, **arrays)
        ]

    def lock_and_read(
        self, heads: dict[str, int], *, lock: Collection[str]
    ) -> tuple[list[Row], Collection[str]]:
        # These are two statements, since a single one would read from a snapshot that is older than its
        # locks.
        locked = self.send(transaction_sql.LOCK_STREAMS, streams=list(lock)) if lock else []
        events = self.send(transaction_sql.NEW_EVENTS, heads=heads)
        self._read_clock()
        return events, {stream for (stream,) in locked}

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

    def index_entries_read(self, index: str) -> list[Row]:
        return self.send(_INDEX_ENTRIES_READ, index=self._qualified(index))

    def end_transactions_of(self, claims: Collection[tuple[str, int]]) -> None:
        backend_processes.terminate_for_claims(self, self.schema, claims)

    def resolve_schema(self, configured: str | None) -> str:
        """Returns the name of the PostgreSQL schema to use for the orchestrator's tables.

        That is the configured schema, or else the schema on the search path that already has the tables, or
        else the connection's default schema.
        """
        [(schema,)] = self.rows(_RESOLVE_SCHEMA, schema=configured)
        return str(schema)

    def _read_clock(self) -> int:
        """Reads PostgreSQL's clock. The round trip also brings the results of all queued statements."""
        [(now_us,)] = self.rows(transaction_sql.CLOCK)
        self.clock = ClockReading(now_us, steady())
        return int(now_us)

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

    It sends `BEGIN` together with the first query, and the final writes together with `COMMIT`.
    """

    def __init__(self, pipeline: Pipeline, schema: str) -> None:
        super().__init__(schema)
        self.pipeline = pipeline
        # The key by which another connection can find this connection's transactions. See
        # `backend_processes.py`.
        self.key = backend_processes.new_key()
        self.may_be_in_transaction = False
        self._standby_warning = StandbyWarning()
        pipeline.raw.add_notice_handler(self._standby_warning.on_notice)
        # The statements that begin the current transaction, until they are sent.
        self._unsent_begin: list[transaction_sql.RawStatement] = []
        self._topics_to_notify: set[Topic] = set()
        # The statements given to `prefetch`, each with its result once it has been sent.
        self._prefetched: dict[Statement, QueryResult | None] = {}

    def begin(self, statements: list[transaction_sql.RawStatement]) -> None:
        """Starts a transaction. Its opening statements, such as `BEGIN`, are sent with the first query."""
        self._unsent_begin, self._topics_to_notify, self._prefetched = statements, set(), {}
        self.last_event = self.clock = None
        # An update walks all the versions of its row that some open transaction keeps alive. Picking a new
        # row of the run counters for each transaction spreads those versions over many rows.
        self.shard = _random_shard()

    def commit(self, sender: bytes = b"") -> None:
        """Commits, and then sends the transaction's `NOTIFY` messages.

        Their payload is `sender`, by which this process recognises and ignores its own messages.
        """
        if self._unsent_begin:
            return
        committed = self.pipeline.send(b"COMMIT")
        # These follow the commit, since a commit that notifies holds a cluster-wide lock while it flushes.
        for topic in self._topics_to_notify:
            self.pipeline.send(transaction_sql.NOTIFY, [channel(self.schema, topic).encode(), sender])
        try:
            self.pipeline.sync()
        except psycopg.Error:
            if not committed.done:
                raise
        if self._standby_warning.was_received:
            # With the connection closed, the caller looks the commit up, as if its answer had been lost.
            self.pipeline.close()
            raise UnconfirmedCommit
        self.may_be_in_transaction = False

    def rollback(self) -> None:
        self.pipeline.discard()
        if not (self.pipeline.is_broken or self.pipeline.is_idle):
            with suppress(psycopg.Error):
                self.pipeline.execute(b"ROLLBACK")
        self.may_be_in_transaction &= self.pipeline.is_broken

    def send(self, statement: Statement, **parameters: Any) -> QueryResult:
        if self._unsent_begin:
            self.may_be_in_transaction = True
            for raw_statement in self._unsent_begin:
                self.pipeline.send(*raw_statement)
            self._unsent_begin = []
            self._prefetched = {each: self.send(each) for each in self._prefetched}
        sql_text, defaults = transaction_sql.compiled(statement, self.schema)
        values = [_encode(parameters.get(name, default)) for name, default in defaults.items()]
        return self.pipeline.send(sql_text, values, once=statement.once)

    def prefetch(self, statement: Statement) -> Callable[[], list[Row]]:
        def rows() -> list[Row]:
            result = self._prefetched[statement]
            return result if result is not None and result.done else self.rows(statement)

        self._prefetched[statement] = None
        return rows

    def wait(self) -> None:
        self.pipeline.sync()

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        result = self.send(statement, **parameters)
        self.pipeline.sync()
        return result

    def append(self, events: Sequence[NewRecord], *, return_positions: bool) -> Sequence[int]:
        self.last_event = events[-1]
        return super().append(events, return_positions=return_positions)

    def make_reads_durable(self) -> None:
        self.send(_WAIT_FOR_STANDBYS)

    def notify(self, topic: Topic) -> None:
        self._topics_to_notify.add(topic)


def open_appends(connection: Connection, schema: str) -> list[OpenAppend]:
    """Returns the uncommitted transactions that have appended to the log, which its readers must wait for."""
    return connection.fetch(_OPEN_APPENDS, log=f"{transaction_sql.quote(schema)}.{EVENTS.name}")


def _random_shard() -> int:
    return int.from_bytes(os.urandom(2)) % _SHARDS


def _encode(value: Any) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    return value.encode() if isinstance(value, str) else to_json(value)
