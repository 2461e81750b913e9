"""This module runs the PostgreSQL transactions that commit a user's writes along with the orchestrator's.

`CallerSessions` works inside a transaction that the caller has opened. `UserTransactionPool` opens a
transaction for the user's code: for a step's `ctx.transaction`, or for the event handlers of a `View`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import sqlalchemy
from sqlalchemy import Dialect, text
from sqlalchemy.exc import DBAPIError

from orchestrator.clock import steady
from orchestrator.store import orm_session
from orchestrator.store import schema as migrations
from orchestrator.store.connection import Connection, Row
from orchestrator.store.connection_pool import PrivatePool
from orchestrator.store.database import ENGINE_STATEMENTS_ONLY, Busy, InDoubt, Outdated, RolledBack
from orchestrator.store.postgres import backend_processes, errors, transaction_sql
from orchestrator.store.postgres.connect import ConnectionFactory, PostgresInfo
from orchestrator.store.postgres.connection import SqlAlchemyConnection
from orchestrator.store.postgres.watchdog import (
    AsyncpgControl,
    DriverControl,
    LibpqControl,
    WatchedTransaction,
)
from orchestrator.store.statement_builders import Statement

T = TypeVar("T")

_MAX_JOIN_TRIES = 3
_POOL_SIZE = 8
_PINGS_PER_IDLE_TIMEOUT = 4
# Keys in the `info` of a SQLAlchemy connection: whether we opened it, and the schema that has our tables.
_IS_OURS = "orchestrator.lent"
_SCHEMA = "orchestrator.schema"

# Tells one database from another, whatever address or driver each is reached by.
_IDENTITY = Statement(
    text("SELECT current_database(), CAST(extract(epoch FROM pg_postmaster_start_time()) AS text)")
)


class CallerSessions:
    """This class runs the orchestrator's statements inside callers' transactions, and changes no setting.

    It seldom uses a connection of our own, since behind a pooler the callers may hold every connection. When
    it must, it calls `read`, which also makes sure that the tables exist.
    """

    def __init__(
        self,
        factory: ConnectionFactory,
        name: str,
        read: Callable[[Callable[[Connection], list[Row]]], list[Row]],
    ) -> None:
        self._factory = factory
        self._name = name
        self._read = read
        self._identity: list[Row] | None = None

    def join(self, caller: sqlalchemy.Connection, work: Callable[[Connection], T]) -> T:
        """Runs `work` under a savepoint in the caller's transaction."""
        if caller.dialect.name != "postgresql":
            raise orm_session.wrong_database_error(self._name)
        tries = 0
        while True:
            try:
                with orm_session.savepoint(caller):
                    return work(SqlAlchemyConnection(caller, self._schema_for(caller)))
            except DBAPIError as error:
                cause, tries = error.orig or error, tries + 1
                code = errors.code_of(cause)
                if code == errors.NO_ACTIVE_TRANSACTION:
                    raise orm_session.autocommit_error() from None
                if code in (errors.UNIQUE_VIOLATION, errors.SERIALIZATION_FAILURE) and _has_snapshot(caller):
                    raise self._outdated_error(errors.cause(cause)) from error
                # Another transaction has just started the same run, and the next try sees it.
                if code != errors.UNIQUE_VIOLATION or tries == _MAX_JOIN_TRIES:
                    raise errors.explain(cause, self._name) from error
            except Busy as error:
                # This transaction would never see what the holder of the run's lock commits. It must
                # also release its own row locks, for which that holder may be waiting.
                if (_IS_OURS, self._name) in caller.info and _has_snapshot(caller):
                    raise self._outdated_error("another transaction holds the run") from error
                raise

    def mark_as_ours(self, caller: sqlalchemy.Connection, schema: str) -> None:
        """Records that we opened this connection, so that `join` need not check which database it is on."""
        caller.info[_SCHEMA, self._name] = schema
        caller.info[_IS_OURS, self._name] = True

    def _outdated_error(self, cause: str) -> Outdated:
        return Outdated(
            f"Your transaction's isolation level hides what another has done in the database {self._name}: "
            f"{cause}. Roll it back, and run it again."
        )

    def _schema_for(self, caller: sqlalchemy.Connection) -> str:
        """Returns the schema that has our tables, after checking that the caller is on our database.

        The check is made once for each of the caller's pooled connections.
        """
        key = _SCHEMA, self._name
        if key not in caller.info:
            caller.info[key] = self._find_by_address(caller) or self._find_by_identity(caller)
        return str(caller.info[key])

    def _find_by_address(self, caller: sqlalchemy.Connection) -> str | None:
        """Returns the schema that has our tables, if the caller's connection has our database's address.

        Returns None if the address differs, or the tables need a migration. This opens no connection.
        """
        if not self._factory.dialer.has_same_address(caller):
            return None
        if self._factory.info is not None:
            return self._factory.info.schema
        schema = SqlAlchemyConnection(caller, "").resolve_schema(self._factory.schema)
        needs_upgrade = migrations.is_behind(SqlAlchemyConnection(caller, schema), self._name, "create")
        return None if needs_upgrade else schema

    def _find_by_identity(self, caller: sqlalchemy.Connection) -> str:
        """Returns the schema that has our tables, or raises if the caller is connected to another database.

        It compares the database's name and the server's start time, as the two connections report them.
        """
        theirs = SqlAlchemyConnection(caller, "").rows(_IDENTITY)
        # The identity changes when PostgreSQL restarts, so a mismatch is checked again.
        if theirs != self._identity:
            self._identity = orm_session.run_off_event_loop(
                caller, partial(self._read, lambda own: own.rows(_IDENTITY))
            )
        if theirs != self._identity:
            raise orm_session.wrong_database_error(self._name)
        assert self._factory.info is not None
        return self._factory.info.schema


def _has_snapshot(caller: sqlalchemy.Connection) -> bool:
    """Returns whether the transaction's isolation level keeps one snapshot for all its statements."""
    return caller.exec_driver_sql("SHOW transaction_isolation").scalar() in (
        "repeatable read",
        "serializable",
    )


class TransactionSettings(NamedTuple):
    """These are the settings of one transaction that the orchestrator opens for a user's writes."""

    info: PostgresInfo
    idle_timeout_s: float | None
    # For a step, its stream and fencing token. A step's transaction is pinged while it is idle.
    claim: tuple[str, int] | None


class _PoolSlot:
    """A slot is one place in the pool for users' transactions. It keeps at most one connection open."""

    def __init__(self, pool: PrivatePool) -> None:
        self.pool = pool
        # The driver's connection that the last transaction used.
        self.raw: Any = None
        self.dialect: Dialect | None = None

    def control(self) -> DriverControl:
        if self.dialect is not None and self.dialect.driver == "asyncpg":
            return AsyncpgControl(self.raw, self.pool)
        if self.dialect is not None and self.dialect.driver.startswith("psycopg") and not self.raw.closed:
            return LibpqControl(self.raw, is_async=self.dialect.is_async)
        return DriverControl()


class UserTransactionPool:
    """This pool opens transactions for a user's writes, with the settings of the user's SQLAlchemy engine."""

    def __init__(self, factory: ConnectionFactory, name: str) -> None:
        self._factory = factory
        self._name = name
        self._free_slots = threading.Semaphore(_POOL_SIZE)
        # The most recently used slot is last.
        self._idle: list[_PoolSlot] = []
        self._lock = threading.Lock()
        self._emptied_at = 0.0

    @contextmanager
    def begin(self, settings: TransactionSettings) -> Iterator[sqlalchemy.Connection]:
        """Opens a transaction, and commits it when the block ends.

        Raises `RolledBack` after a conflict. For a step, raises `InDoubt` if the commit's outcome is unknown.
        """
        watched = WatchedTransaction()
        try:
            with self._take_slot() as slot, self._factory.watchdog.watching(watched):
                connection, has_standbys = self._begin(slot, watched, settings)
                # This also forgets the loss of any dead connection that the new one has replaced.
                watched.connection_state = "connected"
                with connection:
                    try:
                        with _tracking_activity(connection, watched):
                            yield connection
                        with errors.detecting_standby_warning(slot.raw) as warning:
                            connection.commit()
                    finally:
                        if connection.invalidated:
                            watched.connection_state = "lost"
        except Exception as error:
            if conflict := _conflict_behind(error):
                raise RolledBack(
                    f"A transaction in the database {self._name} was rolled back for a conflict: "
                    f"{errors.cause(conflict)}."
                ) from error
            # This includes a connection that was lost only during the rollback after some other error.
            if settings.claim and watched.has_lost_connection(error):
                cause = errors.cause(getattr(error, "orig", None) or error)
                raise InDoubt(
                    f"A transaction in the database {self._name} lost its connection: {cause}."
                ) from error
            raise
        if settings.claim and has_standbys and (warning is None or warning.was_received):
            raise InDoubt(f"No synchronous standby of {self._name} has confirmed a transaction.")

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for slot in idle:
            slot.pool.close()

    @contextmanager
    def _take_slot(self) -> Iterator[_PoolSlot]:
        """Waits for a free slot in the connection pool, and holds it for the block.

        If any connection has timed out meanwhile, the idle connections are closed first, as they may be dead.
        """
        with self._free_slots:
            if self._emptied_at < self._factory.watchdog.last_timeout_at:
                self._emptied_at = steady()
                self.close()
            with self._lock:
                slot = self._idle.pop() if self._idle else _PoolSlot(self._factory.dialer.new_pool())
            try:
                yield slot
            finally:
                with self._lock:
                    self._idle.append(slot)

    def _begin(
        self, slot: _PoolSlot, watched: WatchedTransaction, settings: TransactionSettings
    ) -> tuple[sqlalchemy.Connection, bool]:
        """Begins a transaction on a pool slot's connection, and reconnects once if that connection is dead.

        Returns the connection, and whether PostgreSQL has synchronous standbys.
        """
        try:
            return self._begin_once(slot, watched, settings)
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
        return self._begin_once(slot, watched, settings)

    def _begin_once(
        self, slot: _PoolSlot, watched: WatchedTransaction, settings: TransactionSettings
    ) -> tuple[sqlalchemy.Connection, bool]:
        # SQLAlchemy's pool may test the slot's connection before it hands it out, as with `pool_pre_ping`.
        watched.set_control(slot.control())
        connection = self._factory.dialer.connect_in(slot.pool)
        try:
            if (raw := connection.connection.driver_connection) is not slot.raw:
                slot.raw, slot.dialect = raw, connection.dialect
                watched.set_control(slot.control())
            return connection, _set_up(connection, watched, settings)
        except BaseException:
            connection.close()
            raise


def _set_up(
    connection: sqlalchemy.Connection, watched: WatchedTransaction, settings: TransactionSettings
) -> bool:
    """Applies our settings to a new transaction for a user's writes, and takes the locks that identify it.

    Returns whether PostgreSQL has synchronous standbys.
    """
    # The writes and their checkpoint need one transaction, even if the user's engine is in autocommit mode.
    if connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection):  # type: ignore[arg-type]
        connection.execution_options(isolation_level=connection.default_isolation_level)
    claim_keys = backend_processes.keys_of_claims(
        settings.info.schema, [settings.claim] if settings.claim else []
    )
    # A step that cannot be pinged gets no idle timeout, since it may rightly be idle for any time.
    idle_timeout_s = settings.idle_timeout_s if watched.control.can_ping or not settings.claim else None
    statement = transaction_sql.set_up_user_transaction(
        watched.key, claim_keys, settings.info.synchronous_commit, idle_timeout_s
    )
    standby_names = connection.execute(statement).scalar()
    # The checkpoint may hold any text. Of the drivers, only psycopg follows a change of encoding.
    raw: Any = connection.connection.driver_connection
    if connection.dialect.driver == "psycopg" and raw.info.encoding != "utf-8":
        connection.exec_driver_sql("SET LOCAL client_encoding = 'UTF8'")
    if settings.claim and idle_timeout_s:
        watched.ping_every(idle_timeout_s / _PINGS_PER_IDLE_TIMEOUT)
    return bool(standby_names)


@contextmanager
def _tracking_activity(connection: sqlalchemy.Connection, watched: WatchedTransaction) -> Iterator[None]:
    """Records, during the block, whether a SQL statement or the user's own code is running.

    The watchdog thread needs that to tell a lost connection from a transaction that is only idle.
    """

    def begin_statement(*_: object) -> None:
        is_brief = ENGINE_STATEMENTS_ONLY in connection.get_execution_options()
        watched.activity = "brief statement" if is_brief else "statement"

    def end_statement(*_: object) -> None:
        watched.activity = "user code"

    end_statement()
    sqlalchemy.event.listen(connection, "before_cursor_execute", begin_statement)
    sqlalchemy.event.listen(connection, "after_cursor_execute", end_statement)
    try:
        yield
    finally:
        # A commit checks the user's deferred constraints, which may take long.
        watched.activity = "statement"
        watched.ping_every(None)


def _conflict_behind(error: BaseException | None) -> BaseException | None:
    """Returns the deadlock, serialization failure or outdated snapshot that caused an error, if any.

    It searches the chain of causes, since the user's code may have wrapped the driver's error.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
        if isinstance(cause, Outdated) or errors.code_of(cause) in errors.ROLLBACK_CODES:
            return cause
        error = error.__cause__
    return None
