"""A log in memory, with a clock of its own, that is emptied between scenarios."""

import sqlite3
import threading
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy

from orchestrator.clock import now_us
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.store.sqlite.connection import OwnConnection
from orchestrator.store.sqlite.database import SqliteDatabase
from orchestrator.store.tables import Base

T = TypeVar("T")

_MINUTE_US = 60_000_000


class _Timed(OwnConnection):
    time_us = 0

    def now_us(self) -> int:
        return self.time_us


class Scratch(SqliteDatabase):
    """It is all one transaction. Rolling that back keeps the prepared statements, as a new file would not."""

    def __init__(self) -> None:
        super().__init__(None)
        self._lock = threading.RLock()
        raw = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=256
        )
        raw.execute("PRAGMA temp_store = MEMORY")
        self._connection = _Timed(raw)
        # Not by the migrations, which give the same tables and take as long as a hundred scenarios.
        Base.metadata.create_all(
            sqlalchemy.create_engine("sqlite://", creator=lambda: raw, poolclass=sqlalchemy.StaticPool),
            checkfirst=False,
        )
        # Tasks are ranked by their run's start, in steps. So every scenario begins at the start of one.
        self._start_us = now_us() // _MINUTE_US * _MINUTE_US
        self.on_move: Callable[[int], object] = int
        self.empty()

    def empty(self) -> None:
        with self._lock:
            self._connection.raw.rollback()
            self._connection.raw.execute("BEGIN")
            self._connection.time_us = self._start_us

    def move_by(self, span_us: int) -> None:
        if span_us > 0:
            self._connection.time_us += span_us
            self.on_move(span_us)

    def discard(self) -> None:
        self._connection.raw.close()
        self._folder.cleanup()

    def write(self, work: Callable[[Connection], T]) -> T:
        with self._lock:
            (raw := self._connection.raw).execute("SAVEPOINT write")
            try:
                return work(self._connection)
            except BaseException:
                raw.execute("ROLLBACK TO write")
                raise
            finally:
                raw.execute("RELEASE write")

    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        with self._lock:
            return work(self._connection)

    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        return self.write(work)

    def now_us(self) -> int:
        return self._connection.time_us

    def poll(self) -> int:
        return self.epoch

    def twin(self) -> Database:
        return self
