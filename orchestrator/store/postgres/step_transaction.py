"""Lends transactions for a user's own writes, on connections that have the settings of the user's engine."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import sqlalchemy
from sqlalchemy import Dialect
from sqlalchemy.exc import DBAPIError

from orchestrator.clock import steady
from orchestrator.store.database import OWN_STATEMENTS, InDoubt, Outdated, RolledBack
from orchestrator.store.postgres import backends, begin, errors, standbys
from orchestrator.store.postgres.server_check import ServerCheck, ServerInfo
from orchestrator.store.postgres.watchdog import Asyncpg, Driver, Libpq, WatchedTransaction
from orchestrator.store.private_pool import PrivatePool

_MAX_LENT = 8
# So many pings are sent within the silence that the server allows.
_PINGS = 4


class TransactionSettings(NamedTuple):
    """The settings of one lent transaction. A step's has its `claim`, and is pinged while it idles."""

    facts: ServerInfo
    silence_s: float | None
    claim: tuple[str, int] | None


class _Slot:
    """Keeps at most one connection. `raw` is the driver's own, as it was last lent."""

    def __init__(self, pool: PrivatePool) -> None:
        self.pool = pool
        self.raw: Any = None
        self.dialect: Dialect | None = None

    def driver(self) -> Driver:
        if self.dialect is not None and self.dialect.driver == "asyncpg":
            return Asyncpg(self.raw, self.pool)
        if self.dialect is not None and self.dialect.driver.startswith("psycopg") and not self.raw.closed:
            return Libpq(self.raw, is_async=self.dialect.is_async)
        return Driver()


class Lender:
    def __init__(self, server: ServerCheck, name: str) -> None:
        self._server = server
        self._name = name
        self._room = threading.Semaphore(_MAX_LENT)
        # The last was used most recently.
        self._idle: list[_Slot] = []
        self._lock = threading.Lock()
        self._emptied_at = 0.0

    @contextmanager
    def lend(self, terms: TransactionSettings) -> Iterator[sqlalchemy.Connection]:
        """Opens a transaction, and commits it. It may raise `RolledBack`, or for a step `InDoubt`."""
        connection, watch, is_lost = None, None, False
        try:
            with self._slot() as slot, self._server.watchdog.watching() as watch:
                connection, has_standbys = self._begin(slot, watch, terms)
                # Only a cut of this connection counts, and not one of the dead connection that it replaced.
                watch.was_cut = False
                with connection:
                    try:
                        with _given_to_user(connection, watch):
                            yield connection
                        with standbys.listening(slot.raw) as confirmation:
                            connection.commit()
                    finally:
                        is_lost = connection.invalidated
        except Exception as error:
            if conflict := _conflict_behind(error):
                raise RolledBack(
                    f"A transaction in the database {self._name} was rolled back for a conflict: "
                    f"{errors.cause(conflict)}."
                ) from error
            # The rollback after another error may be what got no answer.
            is_lost |= watch is not None and watch.was_cut
            if terms.claim and (is_lost or (connection is None and errors.is_outage(error))):
                cause = errors.cause(getattr(error, "orig", None) or error)
                raise InDoubt(
                    f"A transaction in the database {self._name} lost its connection: {cause}."
                ) from error
            raise
        if terms.claim and has_standbys and (confirmation is None or confirmation.was_cancelled):
            raise InDoubt(f"No synchronous standby of {self._name} has confirmed a transaction.")

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for slot in idle:
            slot.pool.close()

    @contextmanager
    def _slot(self) -> Iterator[_Slot]:
        with self._room:
            if self._emptied_at < self._server.watchdog.silent_at:
                self._emptied_at = steady()
                self.close()
            with self._lock:
                slot = self._idle.pop() if self._idle else _Slot(self._server.dialer.new_pool())
            try:
                yield slot
            finally:
                with self._lock:
                    self._idle.append(slot)

    def _begin(
        self, slot: _Slot, watch: WatchedTransaction, terms: TransactionSettings
    ) -> tuple[sqlalchemy.Connection, bool]:
        """Begins on a live connection. Gives that, and whether the server has synchronous standbys."""
        try:
            return self._begin_once(slot, watch, terms)
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
        return self._begin_once(slot, watch, terms)

    def _begin_once(
        self, slot: _Slot, watch: WatchedTransaction, terms: TransactionSettings
    ) -> tuple[sqlalchemy.Connection, bool]:
        # The engine's pool may use the kept connection before it hands it out, as for `pool_pre_ping`.
        watch.use(slot.driver())
        connection = self._server.dialer.connect_in(slot.pool)
        try:
            if (raw := connection.connection.driver_connection) is not slot.raw:
                slot.raw, slot.dialect = raw, connection.dialect
                watch.use(slot.driver())
            return connection, _open(connection, watch, terms)
        except BaseException:
            connection.close()
            raise


def _open(connection: sqlalchemy.Connection, watch: WatchedTransaction, terms: TransactionSettings) -> bool:
    # The writes and their checkpoint need one transaction, even if the engine has none.
    if connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection):  # type: ignore[arg-type]
        connection.execution_options(isolation_level=connection.default_isolation_level)
    claim_keys = backends.keys_of_claims(terms.facts.schema, [terms.claim] if terms.claim else [])
    silence_s = terms.silence_s if watch.driver.can_ping or not terms.claim else None
    statement = begin.to_lend(watch.key, claim_keys, terms.facts.synchronous_commit, silence_s)
    standby_names = connection.execute(statement).scalar()
    # The checkpoint may hold any text. Of the drivers, only psycopg follows a change of encoding.
    raw: Any = connection.connection.driver_connection
    if connection.dialect.driver == "psycopg" and raw.info.encoding != "utf-8":
        connection.exec_driver_sql("SET LOCAL client_encoding = 'UTF8'")
    if terms.claim and silence_s:
        watch.ping_every(silence_s / _PINGS)
    return bool(standby_names)


@contextmanager
def _given_to_user(connection: sqlalchemy.Connection, watch: WatchedTransaction) -> Iterator[None]:
    """Tells the watchdog when the user's code is within a statement."""

    def begin_statement(*_: object) -> None:
        watch.is_in_call, watch.is_brief = True, OWN_STATEMENTS in connection.get_execution_options()

    def end_statement(*_: object) -> None:
        watch.is_in_call = False

    end_statement()
    sqlalchemy.event.listen(connection, "before_cursor_execute", begin_statement)
    sqlalchemy.event.listen(connection, "after_cursor_execute", end_statement)
    try:
        yield
    finally:
        # A commit checks the user's deferred constraints, which may take long.
        watch.is_in_call, watch.is_brief = True, False
        watch.ping_every(None)


def _conflict_behind(error: BaseException | None) -> BaseException | None:
    """Finds a conflict among the error's causes, since the user's code may have wrapped the driver's."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
        if isinstance(cause, Outdated) or errors.code_of(cause) in errors.TRY_AGAIN:
            return cause
        error = error.__cause__
    return None
