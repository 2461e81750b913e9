"""Lends transactions for a user's own writes, on connections that have the settings of the user's engine."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy
from sqlalchemy import Executable
from sqlalchemy.exc import DBAPIError

from orchestrator.store.database import Outdated, RolledBack
from orchestrator.store.postgres import failures
from orchestrator.store.postgres.dialing import Dialer
from orchestrator.store.private_pool import PrivatePool

_MAX_LENT = 8


class Lender:
    def __init__(self, dialer: Dialer, name: str) -> None:
        self._dialer = dialer
        self._name = name
        self._room = threading.Semaphore(_MAX_LENT)
        # Each keeps at most one connection. The last was used most recently.
        self._idle: list[PrivatePool] = []
        self._lock = threading.Lock()

    @contextmanager
    def lend(self, opening: Executable) -> Iterator[sqlalchemy.Connection]:
        """Begins with `opening`, and raises `RolledBack` where the server asks for the transaction again."""
        try:
            with self._pool() as pool, self._begin(pool, opening) as connection:
                yield connection
                connection.commit()
        except Exception as error:
            if conflict := _conflict_behind(error):
                raise RolledBack(
                    f"A transaction in the database {self._name} was rolled back for a conflict: "
                    f"{failures.cause(conflict)}."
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
            with self._lock:
                pool = self._idle.pop() if self._idle else self._dialer.new_pool()
            try:
                yield pool
            finally:
                with self._lock:
                    self._idle.append(pool)

    def _begin(self, pool: PrivatePool, opening: Executable) -> sqlalchemy.Connection:
        """A connection that was lost while it idled is replaced."""
        try:
            return _begun(self._dialer.connect_in(pool), opening)
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
        return _begun(self._dialer.connect_in(pool), opening)


def _begun(connection: sqlalchemy.Connection, opening: Executable) -> sqlalchemy.Connection:
    try:
        # The writes and their checkpoint need one transaction, even if the engine has none.
        if connection.dialect.detect_autocommit_setting(connection.connection.dbapi_connection):  # type: ignore[arg-type]
            connection.execution_options(isolation_level=connection.default_isolation_level)
        connection.execute(opening).close()
        # The checkpoint may hold any text. Of the drivers, only psycopg follows a change of encoding.
        raw: Any = connection.connection.driver_connection
        if connection.dialect.driver == "psycopg" and raw.info.encoding != "utf-8":
            connection.exec_driver_sql("SET LOCAL client_encoding = 'UTF8'")
    except BaseException:
        connection.close()
        raise
    return connection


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
