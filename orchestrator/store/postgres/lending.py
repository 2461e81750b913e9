"""Lends transactions for a user's own writes, on connections that have the settings of the user's engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import sqlalchemy
from sqlalchemy import Dialect
from sqlalchemy.exc import DBAPIError

from orchestrator.store.database import Disconnected, Outdated, RolledBack
from orchestrator.store.postgres import failures, opening, transactions
from orchestrator.store.postgres.server import Facts, Server
from orchestrator.store.postgres.watchdog import Asyncpg, Driver, Libpq
from orchestrator.store.private_pool import PrivatePool

_MAX_LENT = 8
# So many pings are sent within the silence that the server allows.
_PINGS = 4


class Terms(NamedTuple):
    """With a `claim`, the transaction is kept from falling silent for as long as its process runs."""

    facts: Facts
    silence_s: float | None
    claim: tuple[str, int] | None


class Lender:
    def __init__(self, server: Server, name: str) -> None:
        self._server = server
        self._name = name
        self._room = threading.Semaphore(_MAX_LENT)
        # Each keeps at most one connection. The last was used most recently.
        self._idle: list[PrivatePool] = []
        self._lock = threading.Lock()
        self._silences = 0

    @contextmanager
    def lend(self, terms: Terms) -> Iterator[sqlalchemy.Connection]:
        """Raises `RolledBack` after a conflict. A step's transaction may also raise `Disconnected`."""
        connection, is_lost = None, False
        try:
            with self._pool() as pool, ExitStack() as stack:
                connection, stop_pings = self._begin(stack, pool, terms)
                try:
                    yield connection
                    stop_pings()
                    connection.commit()
                finally:
                    stop_pings()
                    is_lost = connection.invalidated
        except Exception as error:
            if conflict := _conflict_behind(error):
                raise RolledBack(
                    f"A transaction in the database {self._name} was rolled back for a conflict: "
                    f"{failures.cause(conflict)}."
                ) from error
            if terms.claim and (is_lost or (connection is None and failures.is_outage(error))):
                cause = failures.cause(getattr(error, "orig", None) or error)
                raise Disconnected(
                    f"A transaction in the database {self._name} lost its connection: {cause}."
                ) from error
            raise

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for pool in idle:
            pool.close()

    @contextmanager
    def _pool(self) -> Iterator[PrivatePool]:
        with self._room:
            if self._silences != self._server.silences:
                self._silences = self._server.silences
                self.close()
            with self._lock:
                pool = self._idle.pop() if self._idle else self._server.dialer.new_pool()
            try:
                yield pool
            finally:
                with self._lock:
                    self._idle.append(pool)

    def _begin(
        self, stack: ExitStack, pool: PrivatePool, terms: Terms
    ) -> tuple[sqlalchemy.Connection, Callable[[], None]]:
        """A connection that was lost while it idled is replaced."""
        try:
            return self._begun(stack, pool, terms)
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
        stack.close()
        return self._begun(stack, pool, terms)

    def _begun(
        self, stack: ExitStack, pool: PrivatePool, terms: Terms
    ) -> tuple[sqlalchemy.Connection, Callable[[], None]]:
        # The watchdog outlasts the connection, whose rollback too waits for the server.
        watching = stack.enter_context(ExitStack())
        connection = stack.enter_context(self._server.dialer.connect_in(pool))
        raw: Any = connection.connection.driver_connection
        driver, key = _driver_of(connection.dialect, raw, pool), transactions.new_key()
        claims, silence_s, ping_s = [terms.claim] if terms.claim else [], terms.silence_s, None
        if claims:
            silence_s = silence_s if driver.can_ping else None
            ping_s = silence_s and silence_s / _PINGS
        stop_pings = watching.enter_context(self._server.watchdog.watching(driver, key, ping_s))
        # The writes and their checkpoint need one transaction, even if the engine has none.
        if connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection):  # type: ignore[arg-type]
            connection.execution_options(isolation_level=connection.default_isolation_level)
        claim_keys = transactions.keys_of_claims(terms.facts.schema, claims)
        connection.execute(
            opening.to_lend(key, claim_keys, terms.facts.synchronous_commit, silence_s)
        ).close()
        # The checkpoint may hold any text. Of the drivers, only psycopg follows a change of encoding.
        if connection.dialect.driver == "psycopg" and raw.info.encoding != "utf-8":
            connection.exec_driver_sql("SET LOCAL client_encoding = 'UTF8'")
        return connection, stop_pings


def _driver_of(dialect: Dialect, raw: Any, pool: PrivatePool) -> Driver:
    if dialect.driver.startswith("psycopg"):
        return Libpq(raw, is_async=dialect.is_async)
    return Asyncpg(raw, pool) if dialect.driver == "asyncpg" else Driver()


def _conflict_behind(error: BaseException | None) -> BaseException | None:
    """The user's code may have raised an error of its own from the driver's."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        cause = error.orig if isinstance(error, DBAPIError) and error.orig else error
        if isinstance(cause, Outdated) or failures.code_of(cause) in failures.TRY_AGAIN:
            return cause
        error = error.__cause__
    return None
