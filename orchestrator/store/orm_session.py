"""This module lets the orchestrator write inside a transaction that a caller passes as `session=`.

It turns each supported kind of session or connection into a SQLAlchemy `Connection`. The caller commits.
"""

import asyncio
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast

import sqlalchemy
from sqlalchemy import Engine, ExceptionContext, NullPool
from sqlalchemy.exc import SQLAlchemyError, UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.util import await_
from sqlalchemy.util.concurrency import in_greenlet

from orchestrator.async_wrappers import is_async_session
from orchestrator.errors import InvalidInput
from orchestrator.store import django

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession


T = TypeVar("T")

# The key in `Session.info` of the callbacks that wait for the session's commit.
_ACTIONS = "orchestrator.after_commit"


class DriverConnection(Protocol):
    """This protocol matches a connection of Django, psycopg, psycopg2 or sqlite3."""

    def cursor(self) -> Any: ...


AnySession: TypeAlias = (
    "Session | scoped_session[Any] | sqlalchemy.Connection | AsyncSession | AsyncConnection"
    " | DriverConnection"
)


def connection_of(session: object) -> sqlalchemy.Connection:
    """Returns a SQLAlchemy connection that is inside the transaction of the caller's `session`."""
    if isinstance(session, sqlalchemy.Connection):
        if not session.in_transaction():
            session.begin()
        return session
    if isinstance(session, Session | scoped_session):
        try:
            return session.connection()
        except UnboundExecutionError:
            raise InvalidInput(
                "session has no default database. Pass session.connection(bind_arguments=...) instead."
            ) from None
    if is_async_session(session) and not in_greenlet():
        raise InvalidInput("session is async, so use the async counterpart, as in `await app.astart(...)`.")
    raw = _driver_connection_of_django(session) if django.is_connection(session) else session
    if (borrowed := _borrow(raw)) is None:
        raise InvalidInput(
            "session must be a SQLAlchemy Session or Connection, or a connection of Django, psycopg or "
            f"sqlite3, not {type(session).__name__}."
        )
    return borrowed


def after_commit(session: object, action: Callable[[set[str]], None], lanes: set[str]) -> None:
    """Calls `action(lanes)` to wake workers once the caller's session commits, or now if `session` is None.

    `lanes` names the groups of tasks that have new work. Only a SQLAlchemy `Session` and a Django connection
    have a commit hook. For any other connection the action is never called, and workers find the new runs by
    polling.
    """
    if session is None:
        action(lanes)
    unscoped = session() if isinstance(session, scoped_session) else session
    if isinstance(unscoped, Session):
        if _ACTIONS not in unscoped.info:
            sqlalchemy.event.listen(unscoped, "after_commit", _run_actions)
        unscoped.info.setdefault(_ACTIONS, {}).setdefault(action, set()).update(lanes)
    elif django.is_connection(unscoped):
        cast(Any, unscoped).on_commit(lambda: action(lanes), robust=True)


def run_off_event_loop(caller: sqlalchemy.Connection | None, blocking: Callable[[], T]) -> T:
    """Calls a blocking function. If the caller's session is async, a thread keeps its event loop free."""
    return await_(asyncio.to_thread(blocking)) if caller and in_greenlet() else blocking()


@contextmanager
def savepoint(caller: sqlalchemy.Connection) -> Iterator[None]:
    """Runs the block under a savepoint, so that a failure leaves the caller's transaction usable."""
    caller.exec_driver_sql("SAVEPOINT orchestrator")
    try:
        yield
    except BaseException:
        with suppress(SQLAlchemyError):
            caller.exec_driver_sql("ROLLBACK TO SAVEPOINT orchestrator")
            caller.exec_driver_sql("RELEASE SAVEPOINT orchestrator")
        raise
    caller.exec_driver_sql("RELEASE SAVEPOINT orchestrator")


def wrong_database_error(name: str) -> InvalidInput:
    return InvalidInput(
        f"session is not on this application's database, {name}, so no worker would see the run. "
        "Give both the same URL."
    )


def autocommit_error() -> InvalidInput:
    return InvalidInput(
        "session is in autocommit mode, so it has no transaction to join. Leave session= out."
    )


def _driver_connection_of_django(connection: Any) -> Any:
    """Returns the driver's connection beneath a Django connection, which must be in a transaction."""
    if not connection.in_atomic_block:
        raise InvalidInput(
            "session is a Django connection outside transaction.atomic(), so it has no transaction to join. "
            "Call this inside such a block, in sync code, or leave session= out."
        )
    connection.validate_thread_sharing()
    connection.validate_no_broken_transaction()
    return connection.connection


def _run_actions(session: Session) -> None:
    # The hook also fires when a savepoint is released.
    while session.info[_ACTIONS] and not session.in_nested_transaction():
        action, lanes = session.info[_ACTIONS].popitem()
        action(lanes)


def _borrow(raw: Any) -> sqlalchemy.Connection | None:
    """Wraps a caller's sqlite3, psycopg or psycopg2 connection as a SQLAlchemy connection.

    No setting of the connection is changed. Returns None for any other object.
    """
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


class _BorrowedConnection:
    """This proxy lets SQLAlchemy use a caller's DBAPI connection, but never commit, roll back or close it."""

    def __init__(self, raw: Any, cursor: Callable[[], Any]) -> None:
        self._raw = raw
        self.cursor = cursor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def commit(self) -> None:
        """Does nothing, since the transaction and the connection belong to the caller."""

    rollback = close = commit


class _AwaitingCursor:
    """This proxy makes psycopg's async cursor look like a DBAPI cursor to code under `greenlet_spawn`."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._cursor, name)
        return (lambda *given, **options: await_(value(*given, **options))) if callable(value) else value


def _wrap(driver: str, raw: Any, cursor: Callable[[], Any]) -> sqlalchemy.Connection:
    borrowed: Any = _BorrowedConnection(raw, cursor)
    connection = sqlalchemy.Connection(_engine_for(driver), NullPool(lambda: borrowed).connect())
    connection.begin()
    return connection


@cache
def _engine_for(driver: str) -> Engine:
    """Returns a SQLAlchemy engine that never connects, and only supplies a dialect and a statement cache."""
    engine = sqlalchemy.create_engine(f"{driver}://", poolclass=NullPool)
    sqlalchemy.event.listen(engine, "handle_error", _keep_connection)
    return engine


def _keep_connection(context: ExceptionContext) -> None:
    """Keeps SQLAlchemy from discarding a caller's connection after an error or an interrupt.

    The connection is still needed to roll back to our savepoint.
    """
    context.is_disconnect = False
