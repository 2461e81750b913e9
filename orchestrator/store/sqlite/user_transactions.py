"""This module runs the SQLite transactions that commit a user's writes along with the orchestrator's.

`join` works inside a transaction that the caller has opened. `begin` opens a transaction for the user's code:
for a step's `ctx.transaction`, or for the event handlers of a `View`.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy
from sqlalchemy.exc import DBAPIError

from orchestrator.store import orm_session, schema
from orchestrator.store.connection import Connection
from orchestrator.store.connection_pool import PrivatePool
from orchestrator.store.sqlite.connection import (
    DURABILITY_PRAGMAS,
    NO_BUSY_TIMEOUT,
    SqliteConnection,
    connect,
    explain,
    retry_while_busy,
)
from orchestrator.store.tables import FORMAT, LEASES

T = TypeVar("T")


def join(
    caller: sqlalchemy.Connection,
    path: Path,
    create_tables: Callable[[], None],
    work: Callable[[Connection], T],
) -> T:
    """Runs `work` under a savepoint in the caller's SQLite transaction.

    That transaction may already hold the file's only write lock, so every statement goes through it. If the
    transaction has not begun yet, `create_tables` first prepares the file on a connection of our own.
    """
    if caller.dialect.name != "sqlite" or not _is_connected_to(caller, path):
        raise orm_session.wrong_database_error(str(path))
    raw: Any = caller.connection.driver_connection
    # Python's driver begins a transaction only at the first write, and a savepoint outside one commits.
    if not raw.in_transaction:
        if raw.isolation_level is None or getattr(raw, "autocommit", None) is True:
            raise orm_session.autocommit_error()
        orm_session.run_off_event_loop(caller, create_tables)
        caller.exec_driver_sql("BEGIN IMMEDIATE")
    connection = SqliteConnection(caller.exec_driver_sql)
    with orm_session.savepoint(caller):
        _take_write_lock(caller)
        if schema.is_behind(connection, str(path), "create"):
            schema.upgrade(caller)
        return work(connection)


def _is_connected_to(caller: sqlalchemy.Connection, path: Path) -> bool:
    file = caller.exec_driver_sql("PRAGMA database_list").fetchall()[0].file
    return bool(file) and path.exists() and os.path.samefile(file, path)  # noqa: PTH121


def _take_write_lock(caller: sqlalchemy.Connection) -> None:
    """Takes SQLite's write lock before any read. After a read, SQLite fails instead of waiting for it."""
    try:
        caller.exec_driver_sql(f"DELETE FROM {LEASES.name} WHERE 0")
    except sqlalchemy.exc.OperationalError as error:
        if "no such table" not in str(error):
            raise


def engine_for(path: Path) -> sqlalchemy.Engine:
    """Creates a SQLAlchemy engine for a user's own writes, if the user has not supplied such an engine."""
    creator = partial(connect, path, create=False)
    return sqlalchemy.create_engine("sqlite://", creator=creator, poolclass=sqlalchemy.NullPool)


@contextmanager
def begin(engine: sqlalchemy.Engine, path: Path) -> Iterator[sqlalchemy.Connection]:
    """Opens a transaction that holds the write lock from its start, and commits it when the block ends.

    The connection has the settings of the user's SQLAlchemy engine. It is closed afterwards, since an open
    SQLite connection is not safe across a fork.
    """
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(stack.enter_context(closing(PrivatePool(engine))).connect())
            raw: Any = connection.connection.driver_connection
            cursor = connection.connection.cursor()
            _set_pragmas(raw, cursor)
            retry_while_busy(_begin_with_write_lock, connection, raw, cursor)
        except (sqlite3.Error, DBAPIError) as error:
            raise explain(getattr(error, "orig", error), path) from error
        yield connection
        connection.commit()
        # With the driver's `autocommit=True`, its `commit()` does nothing.
        if raw.in_transaction:
            cursor.execute("COMMIT")


def _set_pragmas(raw: Any, cursor: Any) -> None:
    """Sets the pragmas that make a user's SQLite commit as durable as the orchestrator's own commits.

    Pragmas cannot be changed within a transaction, so an open transaction is committed and begun again.
    """
    if was_begun := raw.in_transaction:
        cursor.execute("COMMIT")
    for pragma in (*DURABILITY_PRAGMAS, NO_BUSY_TIMEOUT):
        retry_while_busy(cursor.execute, pragma)
        cursor.fetchall()
    if was_begun:
        cursor.execute("BEGIN")


def _begin_with_write_lock(connection: sqlalchemy.Connection, raw: Any, cursor: Any) -> None:
    try:
        connection.begin()
        # A listener on the user's engine may have begun the transaction, and a write then takes the lock.
        cursor.execute(f"DELETE FROM {FORMAT.name} WHERE 0" if raw.in_transaction else "BEGIN IMMEDIATE")
    except (sqlite3.Error, DBAPIError) as error:
        connection.rollback()
        connection.connection.rollback()
        raise getattr(error, "orig", error) from None
