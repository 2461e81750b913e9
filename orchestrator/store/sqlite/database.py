"""A SQLite file, with one connection that writes and one that reads. Both open on first use."""

import os
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy
from sqlalchemy.exc import DBAPIError

from orchestrator.clock import now_us, steady
from orchestrator.errors import NotFound
from orchestrator.store import permissions, schema
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database, Finding
from orchestrator.store.sqlite import driver, joining
from orchestrator.store.sqlite.connection import LenientConnection, OwnConnection

T = TypeVar("T")

_SLOWEST_POLL_S = 0.015


class SqliteDatabase(Database):
    failures = sqlite3.Error

    def __init__(self, path: Path | None) -> None:
        if path is None:
            # Connections cannot share an in-memory database in WAL mode, so a temporary file stands in.
            self._folder = tempfile.TemporaryDirectory(prefix="orchestrator-", ignore_cleanup_errors=True)
            path = Path(self._folder.name, "throwaway.db")
        self.path = path
        self.name = str(path)
        self._epoch = self._ahead_us = 0
        self._changed_at = 0.0
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock()
        self._lend_lock = threading.Lock()
        self._writer: OwnConnection | None = None
        self._reader: OwnConnection | None = None
        self._kind = OwnConnection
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
            return joining.join(caller, self.path, lambda: self.read(lambda _: None), work)
        except DBAPIError as error:
            raise driver.explain(error.orig or error, self.path, wait="too long") from error

    @contextmanager
    def lend(self, silence_s: float | None = None) -> Iterator[sqlalchemy.Connection]:
        with ExitStack() as stack:
            # One at a time, so that this process's threads do not all compete with its worker for the file.
            stack.enter_context(self._lend_lock)
            try:
                connection = stack.enter_context(self._lender.connect())
                transaction = connection.begin()
                raw: Any = connection.connection.driver_connection
                driver.patiently(raw, "BEGIN IMMEDIATE")
            except (sqlite3.Error, DBAPIError) as error:
                raise driver.explain(getattr(error, "orig", error), self.path) from error
            yield connection
            transaction.commit()
            self._keep_wal_small(raw)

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
        self._lend_lock = threading.Lock()
        return self

    def twin(self) -> Database:
        twin = SqliteDatabase(self.path)
        twin.access, twin._kind = self.access, LenientConnection
        return twin

    def folder_for(self, kind: str) -> str:
        return f"{self.path}-{kind}"

    def restore(self, tables: Sequence[sqlalchemy.Table]) -> None:
        self.read(lambda _: None)
        try:
            with self.lend() as connection:
                schema.restore(connection, tables)
        except DBAPIError as error:
            raise driver.explain(error.orig or error, self.path) from error

    def examine(self) -> list[Finding]:
        return [driver.judge_library(sqlite3.sqlite_version_info)]

    def close(self) -> None:
        self._hold_closed()
        self._release()

    @cached_property
    def _wal(self) -> Path:
        return Path(f"{self.path.resolve()}-wal")

    @cached_property
    def _lender(self) -> sqlalchemy.Engine:
        """It keeps no connection, which a fork would have to close."""
        path = self.path

        def connect() -> sqlite3.Connection:
            raw = driver.connect(path, create=False)
            driver.prepare_writer(raw)
            return raw

        return sqlalchemy.create_engine("sqlite://", creator=connect, poolclass=sqlalchemy.NullPool)

    def _hold_closed(self) -> None:
        self._write_lock.acquire()
        self._read_lock.acquire()
        for connection in (self._reader, self._writer):
            if connection is not None:
                connection.raw.close()
        self._reader = self._writer = self._data_version = None

    def _release(self) -> None:
        self._read_lock.release()
        self._write_lock.release()

    def _keep_wal_small(self, writer: sqlite3.Connection) -> None:
        # The commits are safe in the WAL whatever happens here, and a later one tries again.
        with suppress(OSError, sqlite3.Error):
            if self._wal.stat().st_size > driver.WAL_BYTES:
                driver.checkpoint(writer, self.path)

    def _note_changes(self, writer: OwnConnection) -> None:
        [(version,)] = writer.raw.execute("PRAGMA data_version").fetchall()
        if version != self._data_version:
            self._data_version, self._changed_at = version, steady()
            self._epoch += 1
            writer.forget_clock()

    def _open_writer(self) -> OwnConnection:
        writer = self._open()
        try:
            driver.prepare_writer(writer.raw)
        except BaseException:
            writer.raw.close()
            raise
        return writer

    def _open(self) -> OwnConnection:
        create = self.access == "create"
        if not create and not os.path.exists(self.path):  # noqa: PTH110
            raise NotFound(f"There is no database at {self.path}. Check the path; nothing was created.")
        connection = self._kind(driver.connect(self.path, create=create))
        try:
            if schema.is_behind(connection, self.name, self.access):
                self._upgrade(connection)
            permissions.align_side_files(self.path)
        except BaseException:
            connection.raw.close()
            raise
        return connection

    def _upgrade(self, connection: OwnConnection) -> None:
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
_held_for_fork: list[SqliteDatabase] = []
_fork_lock = threading.Lock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for database in list(_open_databases):
        database._hold_closed()
        _held_for_fork.append(database)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._release()
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
