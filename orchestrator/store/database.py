"""A SQLite file, with one connection that writes and one that reads. Both open on first use."""

import os
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from orchestrator.clock import steady
from orchestrator.errors import NotFound
from orchestrator.store import schema, sqlite
from orchestrator.store.connection import Connection

T = TypeVar("T")

_SLOWEST_POLL_S = 0.015


class Database:
    failures = sqlite3.Error

    def __init__(self, path: Path | None, *, create: bool) -> None:
        if path is None:
            # Connections cannot share an in-memory database in WAL mode, so a temporary file stands in.
            self._folder = tempfile.TemporaryDirectory(prefix="orchestrator-", ignore_cleanup_errors=True)
            path = Path(self._folder.name, "throwaway.db")
        self.path = path
        # Rises whenever another connection may have committed. Our own commits leave it alone.
        self.epoch = 0
        # When, by the steady clock, the latest write asked for the lock.
        self.asked_at = 0.0
        self._changed_at = 0.0
        self._create = create
        self._write_lock = threading.Lock()
        self._read_lock = threading.Lock()
        self._writer: Connection | None = None
        self._reader: Connection | None = None
        self._wal = path
        self._commits = 0
        self._data_version: int | None = None
        _open_databases.add(self)

    def write(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in one transaction that holds the write lock. When this returns, it is on disk."""
        with self._write_lock:
            try:
                writer = self._writer = self._writer or self._open_writer()
                self.asked_at = steady()
                try:
                    sqlite.patiently(writer.raw, "BEGIN IMMEDIATE")
                    self._note_changes(writer)
                    result = work(writer)
                    writer.raw.execute("COMMIT")
                except BaseException:
                    writer.raw.rollback()
                    raise
            except sqlite3.Error as error:
                raise sqlite.explain(error, self.path) from error
            self._commits += 1
            # Only a slow commit can have written much.
            if self._commits % 16 == 0 or steady() - self.asked_at > 0.002:
                self._keep_wal_small(writer)
            return result

    def read(self, work: Callable[[Connection], T]) -> T:
        """Run `work` on one consistent view of the database."""
        with self._read_lock:
            try:
                reader = self._reader = self._reader or Connection(self._open())
                try:
                    reader.raw.execute("BEGIN")
                    return work(reader)
                finally:
                    reader.raw.rollback()
            except sqlite3.Error as error:
                raise sqlite.explain(error, self.path) from error

    def poll(self) -> int:
        """The epoch, brought up to date unless a transaction is under way, which does that itself."""
        if self._write_lock.acquire(blocking=False):
            try:
                self._writer = self._writer or self._open_writer()
                self._note_changes(self._writer)
            except sqlite3.Error:
                # Let the caller look for itself, and so meet the error where it can be reported.
                self.epoch += 1
            finally:
                self._write_lock.release()
        return self.epoch

    def poll_pause(self) -> float:
        """How long to wait before the next `poll`: briefly, if another process has committed just now."""
        return min(0.001 + (steady() - self._changed_at) / 10, _SLOWEST_POLL_S)

    def close(self) -> None:
        """A later use opens the file again."""
        self._hold_closed()
        self._release()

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

    def _keep_wal_small(self, writer: Connection) -> None:
        # The commits are safe in the WAL whatever happens here, and a later one tries again.
        with suppress(OSError, sqlite3.Error):
            if self._wal.stat().st_size > sqlite.WAL_BYTES:
                sqlite.checkpoint(writer.raw, self.path)

    def _note_changes(self, writer: Connection) -> None:
        [(version,)] = writer.raw.execute("PRAGMA data_version").fetchall()
        if version != self._data_version:
            self._data_version, self._changed_at = version, steady()
            self.epoch += 1

    def _open_writer(self) -> Connection:
        raw = self._open()
        try:
            sqlite.prepare_writer(raw)
        except BaseException:
            raw.close()
            raise
        self._wal = Path(f"{self.path.resolve()}-wal")
        return Connection(raw)

    def _open(self) -> sqlite3.Connection:
        if not self._create and not os.path.exists(self.path):  # noqa: PTH110
            raise NotFound(f"There is no database at {self.path}. Check the path; nothing was created.")
        raw = sqlite.connect(self.path, create=self._create)
        try:
            revision = schema.revision_of(raw, self.path)
            if revision is None and not self._create:
                raise NotFound(f"The database {self.path} has no orchestrator tables. Check the path.")
            if revision != schema.REVISIONS[-1]:
                sqlite.patiently(raw, "PRAGMA journal_mode = WAL").fetchall()
                schema.upgrade(raw, self.path)
        except BaseException:
            raw.close()
            raise
        return raw


# A child that inherits an open SQLite connection believes that it holds the parent's file locks, and its
# commits can then be lost. So every connection is closed for a fork, and opens again on its next use.
_open_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_held_for_fork: list[Database] = []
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
