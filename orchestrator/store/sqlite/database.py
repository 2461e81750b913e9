"""A SQLite file, with one connection that writes and one that reads. Both open on first use."""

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
from orchestrator.store.sqlite import caller_session, driver, write_lock
from orchestrator.store.sqlite.connection import DirectConnection, LenientConnection

T = TypeVar("T")

_SLOWEST_POLL_S = 0.015
_HEALTHY_S = 1.0


class SqliteDatabase(Database):
    failures = sqlite3.Error

    def __init__(self, path: Path | None, engine: sqlalchemy.Engine | None = None) -> None:
        if path is None:
            # Connections cannot share an in-memory database in WAL mode, so a temporary file stands in.
            self._folder = tempfile.TemporaryDirectory(prefix="orchestrator-", ignore_cleanup_errors=True)
            path = Path(self._folder.name, "throwaway.db")
        self.path = path
        self.name = str(path)
        self._engine = engine
        self._parent: SqliteDatabase | None = None
        self._epoch = self._ahead_us = 0
        self._changed_at = 0.0
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock()
        self._lend_lock = threading.Lock()
        # Held while a connection of `write_lock.py` is open.
        self._probe_lock = threading.Lock()
        self._written_at = -_HEALTHY_S
        self._writer: DirectConnection | None = None
        self._reader: DirectConnection | None = None
        self._kind = DirectConnection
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
                self.asked_at = steady()
                try:
                    driver.patiently(writer.raw, "BEGIN IMMEDIATE")
                    self._note_changes(writer)
                    result = work(writer)
                    writer.raw.execute("COMMIT")
                except BaseException:
                    writer.raw.rollback()
                    raise
            except sqlite3.Error as error:
                raise driver.explain(error, self.path) from error
            self._commits += 1
            # Only a slow commit can have written much.
            if self._commits % 16 == 0 or steady() - self.asked_at > 0.002:
                self._keep_wal_small(writer.raw)
            return result

    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        with self._read_lock:
            try:
                reader = self._reader = self._reader or self._open()
                try:
                    reader.raw.execute("BEGIN")
                    reader.forget_clock()
                    return work(reader)
                finally:
                    reader.raw.rollback()
            except sqlite3.Error as error:
                raise driver.explain(error, self.path) from error

    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        try:
            return caller_session.join(caller, self.path, lambda: self.read(lambda _: None), work)
        except DBAPIError as error:
            raise driver.explain(error.orig or error, self.path, wait="too long") from error

    @contextmanager
    def lend(
        self, silence_s: float | None = None, claim: tuple[str, int] | None = None
    ) -> Iterator[sqlalchemy.Connection]:
        if self._writer is None:
            # A user's engine would neither refuse a missing file nor turn WAL mode on.
            try:
                with self._write_lock:
                    self._writer = self._writer or self._open_writer()
            except sqlite3.Error as error:
                raise driver.explain(error, self.path) from error
        # One at a time, so that this process's threads do not all compete with its worker for the file.
        with self._lend_lock:
            with caller_session.lend(self._lender, self.path) as connection:
                yield connection
            self._keep_wal_small_apart()

    def now_us(self) -> int:
        if (writer := self._writer) and (ahead_us := writer.ahead_us) is not None:
            self._ahead_us = ahead_us
        return now_us() + self._ahead_us

    def poll(self) -> int:
        # A transaction that is under way brings the epoch up to date itself.
        if self._write_lock.acquire(blocking=False):
            try:
                self._writer = self._writer or self._open_writer()
                self._note_changes(self._writer)
            except sqlite3.Error:
                # Let the caller look for itself, and so meet the error where it can be reported.
                self._epoch += 1
            finally:
                self._write_lock.release()
        return self._epoch

    def poll_pause(self) -> float:
        # Brief, if another process has committed just now.
        return min(0.001 + (steady() - self._changed_at) / 10, _SLOWEST_POLL_S)

    def after_fork(self) -> Database:
        # With new locks: a thread of the parent's may hold one, and gevent may have changed their kind.
        child = SqliteDatabase(self.path, self._engine)
        child.access, child._kind = self.access, self._kind
        # A temporary folder is removed once nothing refers to its database.
        child._parent = self
        return child

    def twin(self) -> Database:
        twin = SqliteDatabase(self.path, self._engine)
        twin.access, twin._kind = self.access, LenientConnection
        return twin

    def folder_for(self, kind: str) -> str:
        return f"{self.path}-{kind}"

    def restore(self, tables: Sequence[sqlalchemy.Table]) -> None:
        try:
            with self.lend() as connection:
                schema.restore(connection, tables)
        except DBAPIError as error:
            raise driver.explain(error.orig or error, self.path) from error

    def examine(self) -> list[Finding]:
        return [driver.judge_library(sqlite3.sqlite_version_info)]

    def blockers(self, streams: list[str] | None = None) -> list[Blocker]:
        with self._probe_lock:
            return write_lock.blockers(self.path)

    def check_health(self) -> None:
        self.read(log.last_position)
        # Anyone may ask, and each write costs a flush.
        if steady() - self._written_at > _HEALTHY_S:
            try:
                with self._probe_lock:
                    write_lock.try_write(self.path)
                    self._keep_wal_small_apart()
            except sqlite3.Error as error:
                raise driver.explain(error, self.path) from error
            self._written_at = steady()

    def close(self) -> None:
        self._hold_closed()
        self._release()

    @cached_property
    def _wal(self) -> Path:
        return Path(f"{self.path.resolve()}-wal")

    @cached_property
    def _lender(self) -> sqlalchemy.Engine:
        return self._engine or caller_session.engine_for(self.path)

    def _hold_closed(self) -> None:
        self._write_lock.acquire()
        self._read_lock.acquire()
        self._probe_lock.acquire()
        for connection in (self._reader, self._writer):
            if connection is not None:
                connection.raw.close()
        self._reader = self._writer = self._data_version = None

    def _release(self) -> None:
        self._probe_lock.release()
        self._read_lock.release()
        self._write_lock.release()

    def _keep_wal_small(self, writer: sqlite3.Connection) -> None:
        # The commits are safe in the WAL whatever happens here, and a later one tries again.
        with suppress(OSError, sqlite3.Error):
            if self._wal.stat().st_size > driver.WAL_BYTES:
                driver.checkpoint(writer, self.path)

    def _keep_wal_small_apart(self) -> None:
        with suppress(OSError, sqlite3.Error):
            if self._wal.stat().st_size > driver.WAL_BYTES:
                with closing(driver.connect(self.path, create=False)) as writer:
                    driver.prepare_writer(writer)
                    driver.checkpoint(writer, self.path)

    def _note_changes(self, writer: DirectConnection) -> None:
        [(version,)] = writer.raw.execute("PRAGMA data_version").fetchall()
        if version != self._data_version:
            self._data_version, self._changed_at = version, steady()
            self._epoch += 1
            writer.forget_clock()

    def _open_writer(self) -> DirectConnection:
        writer = self._open()
        try:
            driver.prepare_writer(writer.raw)
        except BaseException:
            writer.raw.close()
            raise
        return writer

    def _open(self) -> DirectConnection:
        create = self.access == "create"
        if not create and not os.path.exists(self.path):  # noqa: PTH110
            raise NotFound(f"There is no database at {self.path}. Check the path; nothing was created.")
        connection = self._kind(driver.connect(self.path, create=create))
        try:
            if schema.is_behind(connection, self.name, self.access):
                self._upgrade(connection)
            file_permissions.align_side_files(self.path)
        except BaseException:
            connection.raw.close()
            raise
        return connection

    def _upgrade(self, connection: DirectConnection) -> None:
        """All or nothing, and safe beside other processes that do the same."""
        raw = connection.raw
        driver.patiently(raw, "PRAGMA journal_mode = WAL").fetchall()
        engine = sqlalchemy.create_engine("sqlite://", creator=lambda: raw, poolclass=sqlalchemy.StaticPool)
        try:
            with engine.begin() as wrapped:
                driver.patiently(raw, "BEGIN IMMEDIATE")
                if schema.is_behind(connection, self.name, self.access):
                    schema.upgrade(wrapped)
        except DBAPIError as error:
            raise driver.explain(error.orig or error, self.path) from error


# A child that inherits an open SQLite connection believes that it holds the parent's file locks, and its
# commits can then be lost. So every connection is closed for a fork, and opens again on its next use.
_open_databases: weakref.WeakSet[SqliteDatabase] = weakref.WeakSet()
# By the thread that is forking.
_held_for_fork: dict[int, list[SqliteDatabase]] = {}


def _before_fork() -> None:
    held = _held_for_fork[threading.get_ident()] = []
    # In one order, since two threads may fork at once.
    for database in sorted(_open_databases, key=id):
        database._hold_closed()
        held.append(database)


def _after_fork() -> None:
    for database in _held_for_fork.pop(threading.get_ident()):
        database._release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
