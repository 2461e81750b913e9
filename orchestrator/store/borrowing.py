"""Wraps a driver's own connection in a SQLAlchemy `Connection` that never ends its transaction."""

import sqlite3
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import sqlalchemy
from sqlalchemy import Engine, ExceptionContext, NullPool
from sqlalchemy.util import await_


def borrow(raw: Any) -> sqlalchemy.Connection | None:
    """Gives None unless it is a connection of sqlite3, psycopg or psycopg2. None of its settings changes."""
    psycopg, psycopg2 = sys.modules.get("psycopg"), sys.modules.get("psycopg2.extensions")
    if isinstance(raw, sqlite3.Connection):
        return _wrap("sqlite+pysqlite", raw, partial(sqlite3.Cursor, raw))
    if psycopg and isinstance(raw, psycopg.Connection):
        cursor = partial(psycopg.Cursor, raw, row_factory=psycopg.rows.tuple_row)
        return _wrap("postgresql+psycopg", raw, cursor)
    if psycopg and isinstance(raw, psycopg.AsyncConnection):
        cursor = partial(psycopg.AsyncCursor, raw, row_factory=psycopg.rows.tuple_row)
        return _wrap("postgresql+psycopg", raw, lambda: _AwaitingCursor(cursor()))
    if psycopg2 and isinstance(raw, psycopg2.connection):
        return _wrap("postgresql+psycopg2", raw, partial(raw.cursor, cursor_factory=psycopg2.cursor))
    return None


class _Borrowed:
    def __init__(self, raw: Any, cursor: Callable[[], Any]) -> None:
        self._raw = raw
        self.cursor = cursor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def commit(self) -> None:
        """Does nothing, since the transaction and the connection are their owner's."""

    rollback = close = commit


class _AwaitingCursor:
    """Makes psycopg's async cursor look like a DBAPI cursor, to code that runs under `greenlet_spawn`."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._cursor, name)
        return (lambda *given, **options: await_(value(*given, **options))) if callable(value) else value


def _wrap(driver: str, raw: Any, cursor: Callable[[], Any]) -> sqlalchemy.Connection:
    borrowed: Any = _Borrowed(raw, cursor)
    connection = sqlalchemy.Connection(_engine_for(driver), NullPool(lambda: borrowed).connect())
    connection.begin()
    return connection


@cache
def _engine_for(driver: str) -> Engine:
    """It never connects. It holds the dialect, and the statements that were compiled for that."""
    engine = sqlalchemy.create_engine(f"{driver}://", poolclass=NullPool)
    sqlalchemy.event.listen(engine, "handle_error", _keep_connection)
    return engine


def _keep_connection(context: ExceptionContext) -> None:
    """After an interrupt SQLAlchemy would drop it, and our savepoint could then not be rolled back."""
    context.is_disconnect = False
