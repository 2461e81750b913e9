"""This module implements `Database` for PostgreSQL."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import psycopg
import sqlalchemy
from sqlalchemy import URL, Engine, false, insert, select

from orchestrator import read_timeouts
from orchestrator.clock import now_us, steady
from orchestrator.errors import OrchestratorError
from orchestrator.store import schema
from orchestrator.store.connection import Connection, Topic
from orchestrator.store.database import BLOCKING_S, Blocker, Database, Finding
from orchestrator.store.postgres import errors, health, transaction_sql
from orchestrator.store.postgres.connect import ConnectionFactory, PostgresInfo
from orchestrator.store.postgres.connection import ClockReading, PipelinedConnection
from orchestrator.store.postgres.listener import Listener, channel
from orchestrator.store.postgres.pipeline import Pipeline
from orchestrator.store.postgres.reconnect import ReconnectingConnection
from orchestrator.store.postgres.user_transactions import (
    CallerSessions,
    TransactionSettings,
    UserTransactionPool,
)
from orchestrator.store.statement_builders import Statement, constant
from orchestrator.store.tables import EVENTS

T = TypeVar("T")

# PostgreSQL ends a write of ours that has been idle for this process's shortest lease, within these bounds.
_SHORTEST_IDLE_TIMEOUT_S = 1.0
_LONGEST_IDLE_TIMEOUT_S = 10.0
# A step's `ctx.transaction` may be idle for this process's longest lease, and at least for this long.
_SHORTEST_STEP_IDLE_TIMEOUT_S = 3.0
# A check for changes (`refresh_epoch`) is cheap: it makes no query, since notifications report the changes.
_REFRESH_INTERVAL_S = 0.015

_APPEND_NOTHING = Statement(
    insert(EVENTS).from_select(["stream"], select(constant("")).where(false())), once=True
)


class PostgresDatabase(Database):
    """This class keeps three connections to PostgreSQL: one writes, one reads, and one listens for `NOTIFY`.

    A fourth is open during each call of `write_separately`. Transactions for users' own writes share a small
    separate pool.
    """

    driver_error = psycopg.Error
    has_many_writers = True

    def __init__(self, source: URL | Engine, name: str, schema: str | None) -> None:
        self.name = name
        self._copy = partial(type(self), source, name, schema)
        self._factory = ConnectionFactory(source, name, schema, lambda: self.access)
        self._writer = ReconnectingConnection(self._factory, name)
        self._spare_writer = ReconnectingConnection(self._factory, name, keep_open=False)
        self._reader = ReconnectingConnection(self._factory, name)
        self._listener = Listener(self._connect_listener)
        self._caller_sessions = CallerSessions(self._factory, name, self.read)
        self._user_transactions = UserTransactionPool(self._factory, name)
        self._idle_timeout_s = _LONGEST_IDLE_TIMEOUT_S
        self._step_idle_timeout_s = _SHORTEST_STEP_IDLE_TIMEOUT_S
        self._clock: ClockReading | None = None
        self._is_notification_pending = False

    def write(self, work: Callable[[Connection], T]) -> T:
        began = steady()

        def attempt(connection: PipelinedConnection) -> T:
            self.write_requested_at = min(began, self._writer.lost_at or began)
            return self._write(self._writer, work, connection)

        return self._writer.run(attempt)

    def write_separately(self, work: Callable[[Connection], T]) -> T:
        return self._spare_writer.run(partial(self._write, self._spare_writer, work))

    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        def attempt(connection: PipelinedConnection) -> T:
            connection.begin(transaction_sql.begin_read(connection.key, following=following))
            try:
                result = work(connection)
                connection.commit()
            except BaseException:
                connection.rollback()
                raise
            return result

        return self._reader.run(attempt, read_timeouts.current.get())

    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        return self._caller_sessions.join(caller, work)

    @contextmanager
    def user_transaction(
        self, idle_timeout_s: float | None = None, claim: tuple[str, int] | None = None
    ) -> Iterator[sqlalchemy.Connection]:
        self._connect_once()
        settings = TransactionSettings(
            self._info(), self._step_idle_timeout_s if claim else idle_timeout_s, claim
        )
        with self._user_transactions.begin(settings) as connection:
            self._caller_sessions.mark_as_ours(connection, self._info().schema)
            yield connection

    @property
    def epoch(self) -> int:
        return self._listener.epoch

    def refresh_epoch(self) -> int:
        return self.epoch

    def refresh_interval_s(self) -> float:
        return _REFRESH_INTERVAL_S

    def listening(self, topics: Iterable[Topic], wake: Callable[[], None]) -> AbstractContextManager[None]:
        return self._listener.listening(topics, wake)

    def notify_work(self) -> None:
        if not self._is_notification_pending:
            self._is_notification_pending = True
            threading.Thread(target=self._send_notification, name="orchestrator-notify", daemon=True).start()

    def now_us(self) -> int:
        if (clock := self._clock) is None:
            return now_us()
        return clock.database_us + int((steady() - clock.read_at) * 1_000_000)

    @property
    def last_timeout_at(self) -> float:
        return self._factory.watchdog.last_timeout_at

    def expect_lease(self, lease_s: float) -> None:
        self._idle_timeout_s = min(self._idle_timeout_s, max(lease_s, _SHORTEST_IDLE_TIMEOUT_S))
        self._step_idle_timeout_s = max(self._step_idle_timeout_s, lease_s)

    def after_fork(self) -> Database:
        # The old connections belong to the parent. psycopg knows that, and does not close them in the child.
        return self._copy()

    def clone(self) -> Database:
        clone = self._copy()
        clone.access = self.access
        return clone

    def default_folder(self, kind: str) -> str:
        return str(Path(f"orchestrator-{kind}").absolute())

    def recreate_tables(self, tables: Sequence[sqlalchemy.Table]) -> None:
        self.read(lambda _: None)
        try:
            self._factory.alter_schema(self._info().schema, partial(schema.recreate_tables, tables=tables))
        except psycopg.Error as error:
            raise errors.explain(error, self.name) from error

    def diagnose(self) -> list[Finding]:
        return self.read(lambda connection: health.diagnose(connection, self._info()), following=True)

    def blockers(self, streams: list[str] | None = None) -> list[Blocker]:
        def find(connection: Connection) -> list[Blocker]:
            return health.find_blockers(connection, self._info().schema, streams)

        found = self.read(find, following=True)
        if all(each.seconds is not None for each in found):
            return found
        # The age of another role's transaction is hidden, so it counts only if it is still there after a
        # wait.
        time.sleep(BLOCKING_S)
        earlier = {each.id for each in found}
        return [each for each in self.read(find, following=True) if each.id in earlier]

    def check_health(self) -> None:
        self.read(partial(health.check, name=self.name))

    def close(self) -> None:
        self._listener.close()
        self._user_transactions.close()
        self._writer.close()
        self._reader.close()

    def _write(
        self, writer: ReconnectingConnection, work: Callable[[Connection], T], connection: PipelinedConnection
    ) -> T:
        """Makes one try at running `work` in a write transaction, and committing it.

        If `connection` is lost during the commit, `writer` reconnects and checks whether the commit was
        stored. That check is possible only if `work` appended an event.
        """
        if self.generation not in (0, self._writer.connections_made) and writer is self._writer:
            self._skip_lost_positions(connection)
        self.generation = self._writer.connections_made
        self._begin_write(writer, connection)
        try:
            result = work(connection)
        except BaseException:
            connection.rollback()
            raise
        self._clock = connection.clock or self._clock
        try:
            connection.commit(self._listener.sender)
        except psycopg.Error as error:
            connection.rollback()
            event, begin = connection.last_event, partial(self._begin_write, writer)
            if not (event and connection.pipeline.is_broken and writer.was_committed(event, error, begin)):
                raise
        return result

    def _begin_write(self, writer: ReconnectingConnection, connection: PipelinedConnection) -> None:
        # A transaction that was ended for being idle may only have been slow, so the next gets more time.
        idle_timeout_s = self._idle_timeout_s * 2 ** min(writer.losses, 6)
        connection.begin(
            transaction_sql.begin_write(
                connection.key,
                idle_timeout_s,
                self._info().synchronous_commit,
                is_group_commit=writer is self._writer,
            )
        )

    def _skip_lost_positions(self, connection: PipelinedConnection) -> None:
        """After a crash or a failover, makes the log skip the positions whose events may have been lost.

        An empty insert fires the SQL trigger that checks for such a failure: see `store/log_gaps.py`. All
        other appends wait for the transaction that skips the positions, so it should be this short
        transaction, and not a user's.
        """
        self._begin_write(self._writer, connection)
        try:
            connection.send(_APPEND_NOTHING)
            connection.commit()
        except psycopg.Error:
            connection.rollback()
            if connection.pipeline.is_broken:
                raise

    def _send_notification(self) -> None:
        def notify(connection: PipelinedConnection) -> None:
            self._is_notification_pending = False
            connection.pipeline.execute(transaction_sql.NOTIFY, channel(connection.schema, "work"), "")

        try:
            self._reader.run(notify)
        except OrchestratorError:
            self._is_notification_pending = False

    def _connect_listener(self) -> tuple[Pipeline, str] | None:
        self._connect_once()
        info = self._info()
        return None if info.is_behind_pooler else (self._factory.open_pipeline(), info.schema)

    def _connect_once(self) -> None:
        """Connects if this is the first use, which creates or upgrades the tables and finds their schema."""
        if self._factory.info is None:
            self.read(lambda _: None)

    def _info(self) -> PostgresInfo:
        assert self._factory.info is not None, "known only after the first connection"
        return self._factory.info
