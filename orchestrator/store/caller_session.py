"""What is common to working inside a caller's own transaction.

MERGED: Wraps a driver's own connection in a SQLAlchemy `Connection` that never ends its transaction.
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

from orchestrator.aio import is_async_session
from orchestrator.errors import InvalidInput
from orchestrator.store import django

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession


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


T = TypeVar("T")


class DriversConnection(Protocol):
    """A connection of Django, psycopg, psycopg2 or sqlite3."""

    def cursor(self) -> Any: ...


AnySession: TypeAlias = (
    "Session | scoped_session[Any] | sqlalchemy.Connection | AsyncSession | AsyncConnection"
    " | DriversConnection"
)


def connection_of(session: object) -> sqlalchemy.Connection:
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
        raise InvalidInput("session is async, so use the awaitable twin, as in `await app.astart(...)`.")
    if (borrowed := borrow(_within(session) if django.is_connection(session) else session)) is None:
        raise InvalidInput(
            "session must be a SQLAlchemy Session or Connection, or a connection of Django, psycopg or "
            f"sqlite3, not {type(session).__name__}."
        )
    return borrowed


def after_commit(session: object, action: Callable[[set[str]], None], lanes: set[str]) -> None:
    """Calls the action with the lanes once the session has committed, and at once if there is no session.

    A connection that is not Django's has no such hook, so its runs are found by polling.
    """
    if session is None:
        action(lanes)
    own = session() if isinstance(session, scoped_session) else session
    if isinstance(own, Session):
        if _ACTIONS not in own.info:
            sqlalchemy.event.listen(own, "after_commit", _act)
        own.info.setdefault(_ACTIONS, {}).setdefault(action, set()).update(lanes)
    elif django.is_connection(own):
        cast(Any, own).on_commit(lambda: action(lanes), robust=True)


def aside(caller: sqlalchemy.Connection | None, blocking: Callable[[], T]) -> T:
    """Under an async session we are on the caller's event loop, which our own I/O must not hold up."""
    return await_(asyncio.to_thread(blocking)) if caller and in_greenlet() else blocking()


@contextmanager
def savepoint(caller: sqlalchemy.Connection) -> Iterator[None]:
    """So that our failure leaves the caller's transaction as it was, and usable."""
    caller.exec_driver_sql("SAVEPOINT orchestrator")
    try:
        yield
    except BaseException:
        with suppress(SQLAlchemyError):
            caller.exec_driver_sql("ROLLBACK TO SAVEPOINT orchestrator")
            caller.exec_driver_sql("RELEASE SAVEPOINT orchestrator")
        raise
    caller.exec_driver_sql("RELEASE SAVEPOINT orchestrator")


def elsewhere(name: str) -> InvalidInput:
    return InvalidInput(
        f"session is not on this application's database, {name}, so no worker would see the run. "
        "Give both the same URL."
    )


def in_autocommit() -> InvalidInput:
    return InvalidInput(
        "session is in autocommit mode, so it has no transaction to join. Leave session= out."
    )


_ACTIONS = "orchestrator.after_commit"


def _within(connection: Any) -> Any:
    """Gives the driver's connection beneath one of Django's, which must be in a transaction."""
    if not connection.in_atomic_block:
        raise InvalidInput(
            "session is a Django connection outside transaction.atomic(), so it has no transaction to join. "
            "Call this inside such a block, in sync code, or leave session= out."
        )
    connection.validate_thread_sharing()
    connection.validate_no_broken_transaction()
    return connection.connection


def _act(session: Session) -> None:
    # The hook also fires when a savepoint is released.
    while session.info[_ACTIONS] and not session.in_nested_transaction():
        action, lanes = session.info[_ACTIONS].popitem()
        action(lanes)
