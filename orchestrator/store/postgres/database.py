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
from orchestrator.backoff import Backoff
from orchestrator.clock import now_us, steady
from orchestrator.errors import OrchestratorError
from orchestrator.store import schema
from orchestrator.store.assumptions import Stale
from orchestrator.store.connection import Connection, Topic
from orchestrator.store.database import BLOCKING_S, LOCK_WAIT_S, Blocker, Database, Finding
from orchestrator.store.postgres import backend_processes, errors, health, transaction_sql
from orchestrator.store.postgres.connect import ConnectionFactory, PostgresInfo
from orchestrator.store.postgres.connection import PipelinedConnection
from orchestrator.store.postgres.listener import Listener, channel
from orchestrator.store.postgres.pipeline import Pipeline
from orchestrator.store.postgres.pool import ConnectionPool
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
# A second commit can be prepared while the first is on its way. More would only make the batches smaller.
_MAX_WRITERS = 2
_MAX_READERS = 3
_LONGEST_REFRESH_INTERVAL_S = 0.25

_APPEND_NOTHING = Statement(
    insert(EVENTS).from_select(["stream"], select(constant("")).where(false())), once=True
)


class PostgresDatabase(Database):
    """This class keeps three connections to PostgreSQL: one writes, one reads, and one listens for `NOTIFY`.

    Under load it opens a second writer and two more readers. Another connection is open during each call of
    `write_separately`. Transactions for users' own writes share a small separate pool.
    """

    driver_error = psycopg.Error
    has_many_writers = True

    def __init__(self, source: URL | Engine, name: str, schema: str | None) -> None:
        self.name = name
        self._copy = partial(type(self), source, name, schema)
        self._factory = ConnectionFactory(source, name, schema, lambda: self.access)
        self._writers = ConnectionPool(self._factory, name, _MAX_WRITERS)
        self._spare_writer = ReconnectingConnection(self._factory, name, keep_open=False)
        self._readers = ConnectionPool(self._factory, name, _MAX_READERS)
        self._listener = Listener(self._connect_listener)
        self._caller_sessions = CallerSessions(self._factory, name, self.read)
        self._user_transactions = UserTransactionPool(self._factory, name)
        self._idle_timeout_s = _LONGEST_IDLE_TIMEOUT_S
        self._step_idle_timeout_s = _SHORTEST_STEP_IDLE_TIMEOUT_S
        self._is_notification_pending = False

    def write(self, work: Callable[[Connection], T]) -> T:
        began = steady()

        def attempt(writer: ReconnectingConnection, connection: PipelinedConnection) -> T:
            self.write_requested_at = min(began, writer.lost_at or began)
            return self._write(writer, work, connection)

        return self._writers.run(attempt)

    def has_spare_writer(self) -> bool:
        if self._writers.size == 1:
            self._writers.grow()
        return self._writers.size > 1

    def wait_for_open_writes(self) -> bool:
        writes, backoff = self.read(backend_processes.open_writes), Backoff(LOCK_WAIT_S)
        while writes and not backoff.has_expired:
            backoff.pause()
            writes &= self.read(backend_processes.open_writes)
        return not writes

    def write_separately(self, work: Callable[[Connection], T]) -> T:
        return self._spare_writer.run(partial(self._write, self._spare_writer, work))

    def read(self, work: Callable[[Connection], T], *, following: bool = False) -> T:
        def attempt(_: ReconnectingConnection, connection: PipelinedConnection) -> T:
            connection.begin(transaction_sql.begin_read(connection.key, following=following))
            try:
                result = work(connection)
                connection.commit()
            except BaseException:
                connection.rollback()
                raise
            return result

        return self._readers.run(attempt, read_timeouts.current.get())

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

    def epoch_of(self, topics: Iterable[Topic]) -> int:
        return self._listener.epoch_of(topics)

    def refresh_epoch(self) -> int:
        return self.epoch

    def refresh_interval_s(self) -> float:
        # A notification wakes the caller, so only the regular poll has to be timed.
        return min(self._listener.seconds_until_poll() + 0.001, _LONGEST_REFRESH_INTERVAL_S)

    def listening(self, topics: Iterable[Topic], wake: Callable[[], None]) -> AbstractContextManager[None]:
        return self._listener.listening(topics, wake)

    def notify_work(self) -> None:
        if not self._is_notification_pending:
            self._is_notification_pending = True
            threading.Thread(target=self._send_notification, name="orchestrator-notify", daemon=True).start()

    def now_us(self) -> int:
        return self._factory.clock.estimate_us() or now_us()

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
        self._writers.close()
        self._readers.close()

    def _write(
        self, writer: ReconnectingConnection, work: Callable[[Connection], T], connection: PipelinedConnection
    ) -> T:
        """Makes one try at running `work` in a write transaction, and committing it.

        If `connection` is lost during the commit, `writer` reconnects and checks whether the commit was
        stored. That check is possible only if `work` appended an event.
        """
        if self.generation != (generation := self._writers.connections_made):
            if self.generation and writer is not self._spare_writer:
                self._skip_lost_positions(writer, connection)
            self.generation = generation
        self._begin_write(writer, connection)
        try:
            result = work(connection)
        except BaseException:
            connection.rollback()
            raise
        try:
            connection.commit(self._listener.sender)
        except Stale:
            connection.rollback()
            raise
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
                is_group_commit=writer is not self._spare_writer,
            )
        )

    def _skip_lost_positions(self, writer: ReconnectingConnection, connection: PipelinedConnection) -> None:
        """After a crash or a failover, makes the log skip the positions whose events may have been lost.

        An empty insert fires the SQL trigger that checks for such a failure: see `store/log_gaps.py`. All
        other appends wait for the transaction that skips the positions, so it should be this short
        transaction, and not a user's.
        """
        self._begin_write(writer, connection)
        try:
            connection.send(_APPEND_NOTHING)
            connection.commit()
        except psycopg.Error:
            connection.rollback()
            if connection.pipeline.is_broken:
                raise

    def _send_notification(self) -> None:
        def notify(_: ReconnectingConnection, connection: PipelinedConnection) -> None:
            self._is_notification_pending = False
            channels = transaction_sql.channel_array([channel(connection.schema, "work")])
            connection.pipeline.execute(transaction_sql.NOTIFY, channels, "")

        try:
            self._readers.run(notify)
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
