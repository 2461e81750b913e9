"""This module opens SQLite connections, runs statements on them, and explains their errors."""

import re
import sqlite3
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from math import nan
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import FromClause, LargeBinary, text
from sqlalchemy.dialects import sqlite
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler

from orchestrator.backoff import Backoff
from orchestrator.clock import now_us, steady
from orchestrator.durations import micros
from orchestrator.errors import StoreError
from orchestrator.events.envelope import NewRecord, Record
from orchestrator.limits import MAX_POSITION
from orchestrator.store import file_permissions, test_clock
from orchestrator.store.assumptions import MAX_CLOCK_LAG_US, Assumptions, Stale
from orchestrator.store.connection import Connection, QueryResult, Row, encode_collections
from orchestrator.store.database import LOCK_WAIT_S, REBUILD_ADVICE
from orchestrator.store.statement_builders import APPEND, Insert, Statement
from orchestrator.store.tables import EVENTS, RUNS, VERSION_TABLE

T = TypeVar("T")

# A WAL that is larger than this is checkpointed.
WAL_BYTES = 4 * 1024 * 1024
DURABILITY_PRAGMAS = (
    "PRAGMA synchronous = FULL",
    # On macOS, a plain fsync leaves the data in the drive's cache. Elsewhere this does nothing.
    "PRAGMA fullfsync = ON",
    # See `checkpoint`.
    "PRAGMA wal_autocheckpoint = 0",
    f"PRAGMA journal_size_limit = {WAL_BYTES}",
)
# SQLite's own wait backs off to 100 ms, and so starves beside a busy writer. `retry_while_busy` waits
# instead.
NO_BUSY_TIMEOUT = "PRAGMA busy_timeout = 0"

# One INSERT takes many rows, since `executemany` releases the GIL at each row, and a busy step then keeps it.
# The row counts come from this short list, so that few statements are prepared. All stay under SQLite's limit
# on parameters.
_BATCH_SIZES = (*range(1, 21), 32, 64, 96, 256)

# Reads the events of several streams, each after a given version. CROSS JOIN makes SQLite keep this join
# order, which is one index search for each stream. See `Connection.lock_and_read` for version 0.
_NEW_EVENTS = Statement(
    text(
        f"SELECT {', '.join(f'e.{name}' for name in Record._fields)} "
        f"FROM json_each(:heads) AS head CROSS JOIN {EVENTS.name} AS e "
        "ON e.stream = head.key AND e.version > CASE WHEN head.value > 0 THEN head.value ELSE coalesce(("
        f"SELECT continued - 1 FROM {RUNS.name} WHERE stream = head.key), 0) END ORDER BY e.position"
    )
)
_CHANGED_HEADS = Statement(
    text(
        "SELECT 1 FROM json_each(:heads) AS head WHERE head.value != coalesce((SELECT lower(hex(hash)) "
        f"FROM {EVENTS.name} WHERE stream = head.key ORDER BY version DESC LIMIT 1), '') LIMIT 1"
    )
)
_HAS_TABLES = Statement(text(f"SELECT 1 FROM sqlite_master WHERE name = '{VERSION_TABLE}'"))

_ADVICE = {
    sqlite3.SQLITE_NOTADB: "is not a SQLite database. Check the path",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup",
    sqlite3.SQLITE_FULL: "cannot grow, because the disk is full. Free some space and try again",
    sqlite3.SQLITE_READONLY: "is read-only, or its folder is. Both must be writable",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Its folder must exist, and not be read-only or full",
    sqlite3.SQLITE_IOERR: "could not be read or written. The disk may be full, read-only or failing",
    sqlite3.SQLITE_BUSY: "has been locked by another connection for {wait}. Its process may be stopped",
}


class _CompilerWithHints(SQLiteCompiler):
    """This compiler writes `INDEXED BY` hints into the SQL, which SQLAlchemy's own would leave out."""

    def get_from_hint_text(self, table: FromClause, text: str | None) -> str | None:
        return text


_DIALECT = sqlite.dialect(paramstyle="named")
_DIALECT.statement_compiler = _CompilerWithHints


class SqliteConnection(Connection):
    """This class runs a transaction's statements on SQLite, through a function that executes SQL text.

    That function is sqlite3's `execute`, or `exec_driver_sql` of a caller's SQLAlchemy connection.
    """

    _new_events = _NEW_EVENTS

    def __init__(self, execute: Any) -> None:
        self._execute = execute
        self._last_row_id = 0
        # How far a test has moved the clock, or None if that must be read again.
        self.clock_offset_us: int | None = None

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        if "sqlite" not in statement.compiled:
            compiled = statement.clause.compile(dialect=_DIALECT)
            statement.compiled["sqlite"] = str(compiled), dict(compiled.params or {})
        sql, defaults = statement.compiled["sqlite"]
        result = self._execute(sql, defaults | encode_collections(parameters))
        # On a user's connection, SQLAlchemy refuses to fetch from a statement that gives no rows.
        return result.fetchall() if getattr(result, "returns_rows", True) else []

    def insert(self, statement: Insert, rows: Sequence[Row]) -> None:
        done, width = 0, len(statement.columns)
        while done < len(rows):
            size = _BATCH_SIZES[bisect_right(_BATCH_SIZES, len(rows) - done) - 1]
            # For None and bytes the driver looks for an adapter, which is slow. SQLite stores NaN as NULL.
            values: list[Any] = [
                nan if value is None else value for row in rows[done : done + size] for value in row
            ]
            for column in _blob_columns(statement):
                values[column::width] = map(bytearray, values[column::width])
            self._last_row_id = self._execute(_insert_sql(statement, size), tuple(values)).lastrowid
            done += size

    def append(self, events: Sequence[NewRecord]) -> Callable[[], dict[str, int]]:
        # The positions are consecutive, because the writer has the file to itself.
        self.insert(APPEND, events)
        numbered = enumerate(events, self._last_row_id - len(events) + 1)
        return lambda: {event.stream: position for position, event in numbered if event.version == 1}

    def lock_and_read(
        self, heads: dict[str, int], *, lock: Collection[str]
    ) -> tuple[list[Row], Collection[str]]:
        return self.rows(_NEW_EVENTS, heads=heads) if heads else [], lock

    def holds(self, assumptions: Assumptions) -> bool:
        """Returns whether these assumptions are true, apart from their locks."""
        heads = {stream: head.hex() for stream, head in assumptions.heads.items()}
        return not (heads and self.rows(_CHANGED_HEADS, heads=heads)) and not any(
            self.rows(query, **assumptions.parameters) for query in assumptions.empty_queries
        )

    def now_us(self) -> int:
        if self.clock_offset_us is None:
            self.clock_offset_us = test_clock.ahead_us(self)
        return now_us() + self.clock_offset_us

    def forget_clock(self) -> None:
        self.clock_offset_us = None

    def horizon(self) -> int:
        return MAX_POSITION

    def has_tables(self) -> bool:
        return bool(self.rows(_HAS_TABLES))


class DirectConnection(SqliteConnection):
    """A direct connection runs statements on a sqlite3 connection that the orchestrator itself has opened."""

    def __init__(self, raw: sqlite3.Connection) -> None:
        super().__init__(raw.execute)
        self.raw = raw


class WriteConnection(DirectConnection):
    """A write connection runs one transaction after another, and locks the file only when it must.

    An optimistic transaction therefore decides before it has the lock, and takes none if it writes nothing.
    `begin_with` must run the given `BEGIN` statement, and return the database's change counter.
    """

    can_check_assumptions = True

    def __init__(self, raw: sqlite3.Connection, begin_with: Callable[["WriteConnection", str], int]) -> None:
        super().__init__(raw)
        self._begin_with = begin_with
        self._epoch = 0
        # The clock's offset as last read. Unlike `clock_offset_us`, it outlasts other processes' commits.
        self._last_offset_us: int | None = None
        self.begin()

    def begin(self) -> None:
        self.is_optimistic = self.has_begun = self._has_unchecked_estimate = False
        self._assumptions = None
        self._reads_after_commit: list[tuple[Statement, dict[str, Any], QueryResult]] = []

    def commit(self) -> None:
        """Commits, and then runs the queries of `read_after_commit`, which need no lock."""
        if self._assumptions:
            self._check_assumptions("BEGIN")
        if self.has_begun:
            self.raw.execute("COMMIT")
        if self._reads_after_commit:
            with suppress(sqlite3.Error):
                for statement, parameters, result in self._reads_after_commit:
                    result += super().rows(statement, **parameters)
                    result.done = True
                if self.clock_offset_us is None:
                    [(self.clock_offset_us,)] = super().rows(test_clock.READ_OFFSET)

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        if self._assumptions or not self.has_begun:
            self.check_assumptions()
        return super().rows(statement, **parameters)

    def insert(self, statement: Insert, rows: Sequence[Row]) -> None:
        if self._assumptions or not self.has_begun:
            self.check_assumptions()
        super().insert(statement, rows)

    def lock_and_read(
        self, heads: dict[str, int], *, lock: Collection[str]
    ) -> tuple[list[Row], Collection[str]]:
        self.check_assumptions()
        return super().lock_and_read(heads, lock=lock)

    def try_lock(self, name: str) -> bool:
        self.check_assumptions()
        return True

    def read_after_commit(self, statement: Statement, **parameters: Any) -> QueryResult:
        self._reads_after_commit.append((statement, parameters, result := QueryResult()))
        return result

    def now_us(self) -> int:
        if not self.has_begun:
            if self.is_optimistic and self._last_offset_us is not None:
                self._has_unchecked_estimate = True
                return now_us() + self._last_offset_us
            self.check_assumptions()
        time_us, self._last_offset_us = super().now_us(), self.clock_offset_us
        return time_us

    def check_assumptions(self) -> None:
        self._check_assumptions("BEGIN IMMEDIATE")

    def _check_assumptions(self, begin: str) -> None:
        assumptions, self._assumptions = self._assumptions, None
        if not self.has_begun:
            began = steady()
            self._epoch, self.has_begun = self._begin_with(self, begin), True
            if self._has_unchecked_estimate:
                assumed_us, waited_us = self._last_offset_us, micros(steady() - began)
                if self.clock_offset_us != assumed_us:
                    self.now_us()
                if self._last_offset_us != assumed_us or waited_us > MAX_CLOCK_LAG_US:
                    raise Stale
        if assumptions and assumptions.epoch != self._epoch and not self.holds(assumptions):
            raise Stale


class LenientConnection(DirectConnection):
    """This connection reads invalid UTF-8 as U+FFFD, so that `orchestrator verify` can report the damage."""

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        try:
            return super().rows(statement, **parameters)
        except sqlite3.OperationalError as error:
            if "Could not decode" not in str(error):
                raise
        self.raw.text_factory = lambda text: text.decode(errors="replace")
        return super().rows(statement, **parameters)


@cache
def _blob_columns(statement: Insert) -> list[int]:
    columns = enumerate(statement.columns)
    return [index for index, each in columns if isinstance(each.type, LargeBinary) and not each.nullable]


@cache
def _insert_sql(statement: Insert, rows: int) -> str:
    quote = _DIALECT.identifier_preparer.quote
    columns = ", ".join(quote(column.name) for column in statement.columns)
    values = ", ".join([f"({', '.join('?' * len(statement.columns))})"] * rows)
    # After any error we roll back all that we wrote. OR FAIL tells SQLite not to journal each statement.
    sql = f"INSERT OR FAIL INTO {statement.table.name} ({columns}) VALUES {values}"
    if not (statement.replace or statement.add):
        return sql
    key = ", ".join(quote(column.name) for column in statement.table.primary_key)
    changes = [f"{name} = excluded.{name}" for name in map(quote, statement.replace)]
    changes += [f"{name} = {name} + excluded.{name}" for name in map(quote, statement.add)]
    return f"{sql} ON CONFLICT ({key}) DO UPDATE SET {', '.join(changes)}"


def connect(path: Path, *, create: bool) -> sqlite3.Connection:
    """Opens a SQLite file with the settings that make each commit durable."""
    if create:
        file_permissions.create_database(path)
    raw = sqlite3.connect(
        f"{path.as_uri()}?mode={'rwc' if create else 'rw'}",
        uri=True,
        timeout=LOCK_WAIT_S,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
    )
    try:
        for pragma in DURABILITY_PRAGMAS:
            retry_while_busy(raw.execute, pragma)
        # This affects only a new file. Each commit writes a few whole pages, so smaller pages make it
        # quicker.
        raw.execute("PRAGMA page_size = 2048")
        raw.execute("PRAGMA temp_store = MEMORY")
    except BaseException:
        raw.close()
        raise
    return raw


def prepare_writer(raw: sqlite3.Connection) -> None:
    """Puts the file in WAL mode, and turns off SQLite's own wait for locks on this connection."""
    (mode,) = retry_while_busy(raw.execute, "PRAGMA journal_mode = WAL").fetchone()
    if mode != "wal":
        raise sqlite3.OperationalError("its file system does not support WAL mode")
    raw.execute(NO_BUSY_TIMEOUT)


def checkpoint(writer: sqlite3.Connection, path: Path) -> None:
    """Copies the WAL into the database file, while `writer` holds the write lock.

    Before SQLite 3.51.3, a checkpoint that races another connection's commit can lose that commit. So
    automatic checkpoints are off, and this checkpoint runs while no commit can.
    """
    helper = connect(path, create=False)
    try:
        retry_while_busy(writer.execute, "BEGIN IMMEDIATE")
        helper.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    finally:
        writer.rollback()
        helper.close()


def retry_while_busy(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function again for as long as another connection has the file locked, up to `LOCK_WAIT_S`."""
    backoff = None
    while True:
        try:
            return function(*arguments)
        except sqlite3.OperationalError as error:
            # The pauses grow quickly, since a long wait means many competing writers, whose tries would
            # otherwise take the CPU from the lock's holder.
            backoff = backoff or Backoff(LOCK_WAIT_S, shortest_s=0.000_5, longest_s=0.04)
            if not is_busy(error) or backoff.has_expired:
                raise
        backoff.pause()


def is_busy(error: BaseException) -> bool:
    """Returns whether an error says that another connection has the file locked."""
    return _primary_code(error) == sqlite3.SQLITE_BUSY


def explain(error: BaseException, path: Path | str, wait: str = f"{LOCK_WAIT_S} s") -> StoreError:
    """Turns a SQLite error into a `StoreError` with advice. `wait` says how long a lock was waited for."""
    advice = _ADVICE.get(_primary_code(error), "").format(wait=wait)
    if re.match("no such (table|index): orchestrator_", str(error)):
        advice = f"failed: {error}. {REBUILD_ADVICE}"
    return StoreError(f"The database {path} {advice or f'failed: {error}'}.")


def _primary_code(error: Any) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
