"""This module implements `Database` for a SQLite file, and keeps its connections safe across a fork."""

import itertools
import os
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import sqlalchemy
from sqlalchemy.exc import DBAPIError

from orchestrator.clock import now_us, steady
from orchestrator.errors import NotFound
from orchestrator.store import file_permissions, log, schema
from orchestrator.store.connection import Connection
from orchestrator.store.database import Blocker, Database, Finding
from orchestrator.store.sqlite import health, user_transactions
from orchestrator.store.sqlite.connection import (
    WAL_BYTES,
    DirectConnection,
    LenientConnection,
    WriteConnection,
    checkpoint,
    connect,
    explain,
    prepare_writer,
    retry_while_busy,
)

T = TypeVar("T")

# The range of the time between two checks for other processes' commits. The last limit applies once the
# file has been unchanged for a few seconds.
_SHORTEST_REFRESH_INTERVAL_S = 0.001
_LONG_REFRESH_INTERVAL_S = 0.015
_IDLE_REFRESH_INTERVAL_S = 0.08
_MAX_READERS = 4
# A health check does not write again within this time of the last check that wrote.
_HEALTHY_S = 1.0


class _Reader:
    """A `_Reader` holds a connection for reading, and the lock that a thread takes to use it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: DirectConnection | None = None


class SqliteDatabase(Database):
    """This class keeps one connection that writes to a SQLite file, and up to four that read from it.

    With no path, it uses a temporary file. `engine` is the user's SQLAlchemy engine, which is used only for
    transactions that hold the user's own writes.
    """

    driver_error = sqlite3.Error

    def __init__(self, path: Path | None, engine: sqlalchemy.Engine | None = None) -> None:
        if path is None:
            # Connections cannot share an in-memory database in WAL mode, so a temporary file stands in.
            self._folder = tempfile.TemporaryDirectory(prefix="orchestrator-", ignore_cleanup_errors=True)
            path = Path(self._folder.name, "throwaway.db")
        self.path = path
        self.name = str(path)
        self._engine = engine
        self._parent: SqliteDatabase | None = None
        self._epoch = self._clock_offset_us = 0
        # When, by the steady clock, another connection's commit was last noticed.
        self._changed_at = 0.0
        # When other connections' commits were last looked for.
        self._checked_at = 0.0
        self._write_lock = threading.Lock()
        self._user_transaction_lock = threading.Lock()
        # Held while a connection of `health.py` is open.
        self._probe_lock = threading.Lock()
        self._probed_at = -_HEALTHY_S
        self._writer: WriteConnection | None = None
        self._readers = [_Reader() for _ in range(_MAX_READERS)]
        self._reader_turns = itertools.cycle(self._readers)
        self._connection_class = DirectConnection
        self._commits = 0
        self._data_version: int | None = None
        _open_databases.add(self)

    @property
    def epoch(self) -> int:
        return self._epoch

    def write(self, work: Callable[[Connection], T]) -> T:
        with self._write_lock:
            try:
                writer = self._writer = self._writer or self._open_writer()
                self.write_requested_at = steady()
                if self.write_requested_at - self._checked_at > _LONG_REFRESH_INTERVAL_S:
                    # An optimistic transaction relies on the epoch to tell which cached runs are current.
                    retry_while_busy(self._detect_other_commits, writer)
                writer.begin()
                try:
                    result = work(writer)
                    writer.commit()
                except BaseException:
                    writer.raw.rollback()
                    raise
            except sqlite3.Error as error:
                raise explain(error, self.path) from error
            self._commits += 1
            # Only a slow commit can have written much.
            if self._commits % 16 == 0 or steady() - self.write_requested_at > 0.002:
                self._checkpoint_if_large(writer.raw)
            return result

    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        slot = next((each for each in self._readers if each.lock.acquire(blocking=False)), None)
        if slot is None:
            (slot := next(self._reader_turns)).lock.acquire()
        try:
            reader = slot.connection = slot.connection or self._open()
            try:
                reader.raw.execute("BEGIN")
                reader.forget_clock()
                return work(reader)
            finally:
                reader.raw.rollback()
        except sqlite3.Error as error:
            raise explain(error, self.path) from error
        finally:
            slot.lock.release()

    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        try:
            return user_transactions.join(caller, self.path, lambda: self.read(lambda _: None), work)
        except DBAPIError as error:
            raise explain(error.orig or error, self.path, wait="too long") from error

    @contextmanager
    def user_transaction(
        self, idle_timeout_s: float | None = None, claim: tuple[str, int] | None = None
    ) -> Iterator[sqlalchemy.Connection]:
        if self._writer is None:
            # A user's engine would neither refuse a missing file nor turn WAL mode on.
            try:
                with self._write_lock:
                    self._writer = self._writer or self._open_writer()
            except sqlite3.Error as error:
                raise explain(error, self.path) from error
        # User transactions take turns, so that they do not all compete with this process's worker.
        with self._user_transaction_lock:
            with user_transactions.begin(self._user_engine, self.path) as connection:
                yield connection
            self._checkpoint_on_new_connection_if_large()

    def now_us(self) -> int:
        if (writer := self._writer) and (offset_us := writer.clock_offset_us) is not None:
            self._clock_offset_us = offset_us
        return now_us() + self._clock_offset_us

    def refresh_epoch(self) -> int:
        # A transaction that is under way brings the epoch up to date itself.
        if self._write_lock.acquire(blocking=False):
            try:
                self._writer = self._writer or self._open_writer()
                self._detect_other_commits(self._writer)
            except sqlite3.Error:
                # Make the caller query the database, and so meet the error where it can be reported.
                self._epoch += 1
            finally:
                self._write_lock.release()
        return self._epoch

    def refresh_interval_s(self) -> float:
        # The interval is shortest just after another process has committed, when more is likely to follow.
        quiet_s = steady() - self._changed_at
        longest_s = min(max(quiet_s / 50, _LONG_REFRESH_INTERVAL_S), _IDLE_REFRESH_INTERVAL_S)
        return min(_SHORTEST_REFRESH_INTERVAL_S + quiet_s / 10, longest_s)

    def after_fork(self) -> Database:
        # The child needs new locks: a thread of the parent may hold one, and gevent may have patched them.
        child = SqliteDatabase(self.path, self._engine)
        child.access, child._connection_class = self.access, self._connection_class
        # A temporary folder is removed once nothing refers to its database.
        child._parent = self
        return child

    def clone(self) -> Database:
        clone = SqliteDatabase(self.path, self._engine)
        clone.access, clone._connection_class = self.access, LenientConnection
        return clone

    def default_folder(self, kind: str) -> str:
        return f"{self.path}-{kind}"

    def recreate_tables(self, tables: Sequence[sqlalchemy.Table]) -> None:
        try:
            with self.user_transaction() as connection:
                schema.recreate_tables(connection, tables)
        except DBAPIError as error:
            raise explain(error.orig or error, self.path) from error

    def diagnose(self) -> list[Finding]:
        return [health.check_version(sqlite3.sqlite_version_info)]

    def blockers(self, streams: list[str] | None = None) -> list[Blocker]:
        with self._probe_lock:
            return health.find_blockers(self.path)

    def check_health(self) -> None:
        self.read(log.last_position)
        # Anyone may request a health check, and each write costs a flush to disk.
        if steady() - self._probed_at > _HEALTHY_S:
            try:
                with self._probe_lock:
                    health.try_write(self.path)
                    self._checkpoint_on_new_connection_if_large()
            except sqlite3.Error as error:
                raise explain(error, self.path) from error
            self._probed_at = steady()

    def close(self) -> None:
        self._lock_and_close()
        self._unlock()

    @cached_property
    def _wal(self) -> Path:
        return Path(f"{self.path.resolve()}-wal")

    @cached_property
    def _user_engine(self) -> sqlalchemy.Engine:
        return self._engine or user_transactions.engine_for(self.path)

    def _lock_and_close(self) -> None:
        """Closes the connections, and keeps other threads from opening them until `_unlock`."""
        self._write_lock.acquire()
        for reader in self._readers:
            reader.lock.acquire()
        self._probe_lock.acquire()
        for connection in (*(reader.connection for reader in self._readers), self._writer):
            if connection is not None:
                connection.raw.close()
        self._writer = self._data_version = None

    def _unlock(self) -> None:
        self._probe_lock.release()
        for reader in self._readers:
            reader.connection = None
            reader.lock.release()
        self._write_lock.release()

    def _checkpoint_if_large(self, writer: sqlite3.Connection) -> None:
        # The commits are safe in the WAL whatever happens here, and a later commit tries again.
        with suppress(OSError, sqlite3.Error):
            if self._wal.stat().st_size > WAL_BYTES:
                checkpoint(writer, self.path)

    def _checkpoint_on_new_connection_if_large(self) -> None:
        with suppress(OSError, sqlite3.Error):
            if self._wal.stat().st_size > WAL_BYTES:
                with closing(connect(self.path, create=False)) as writer:
                    prepare_writer(writer)
                    checkpoint(writer, self.path)

    def _begin_with(self, writer: WriteConnection, statement: str) -> int:
        """Begins a transaction with this statement, and returns the change counter `epoch`."""
        retry_while_busy(writer.raw.execute, statement)
        retry_while_busy(self._detect_other_commits, writer)
        return self._epoch

    def _detect_other_commits(self, writer: DirectConnection) -> None:
        """Increments the change counter `epoch` if another connection has committed since the last check.

        It reads SQLite's `data_version`, which the commits of `writer` itself do not change.
        """
        [(version,)] = writer.raw.execute("PRAGMA data_version").fetchall()
        self._checked_at = steady()
        if version != self._data_version:
            self._data_version, self._changed_at = version, steady()
            self._epoch += 1
            writer.forget_clock()

    def _open_writer(self) -> WriteConnection:
        writer = self._open()
        try:
            prepare_writer(writer.raw)
        except BaseException:
            writer.raw.close()
            raise
        self._checked_at = 0.0
        return WriteConnection(writer.raw, self._begin_with)

    def _open(self) -> DirectConnection:
        create = self.access == "create"
        if not create and not os.path.exists(self.path):  # noqa: PTH110
            raise NotFound(
                f"There is no database at {self.path}. "
                "Give its path with --db or ORCHESTRATOR_DB; nothing was created."
            )
        connection = self._connection_class(connect(self.path, create=create))
        try:
            if schema.is_behind(connection, self.name, self.access):
                self._upgrade(connection)
            file_permissions.align_side_files(self.path)
        except BaseException:
            connection.raw.close()
            raise
        return connection

    def _upgrade(self, connection: DirectConnection) -> None:
        """Creates or upgrades the tables in one transaction. Several processes can safely do so at once."""
        raw = connection.raw
        retry_while_busy(raw.execute, "PRAGMA journal_mode = WAL").fetchall()
        engine = sqlalchemy.create_engine("sqlite://", creator=lambda: raw, poolclass=sqlalchemy.StaticPool)
        try:
            with engine.begin() as wrapped:
                retry_while_busy(raw.execute, "BEGIN IMMEDIATE")
                if schema.is_behind(connection, self.name, self.access):
                    schema.upgrade(wrapped)
        except DBAPIError as error:
            raise explain(error.orig or error, self.path) from error


# A child that inherits an open SQLite connection believes that it holds the parent's file locks, and its
# commits can then be lost. So every connection is closed for a fork, and opens again on its next use.
_open_databases: weakref.WeakSet[SqliteDatabase] = weakref.WeakSet()
# The databases that are closed for a fork, by the id of the thread that is forking.
_held_for_fork: dict[int, list[SqliteDatabase]] = {}


def _before_fork() -> None:
    held = _held_for_fork[threading.get_ident()] = []
    # They are locked in a fixed order, since two threads may fork at once.
    for database in sorted(_open_databases, key=id):
        database._lock_and_close()
        held.append(database)


def _after_fork() -> None:
    for database in _held_for_fork.pop(threading.get_ident()):
        database._unlock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
