"""Lends transactions for a user's own writes, on connections that have the settings of the user's engine.

MERGED: Works inside a caller's SQLite transaction. That may hold the one write lock, so all goes through it.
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

from orchestrator.store import caller_session, schema
from orchestrator.store.connection import Connection
from orchestrator.store.private_pool import PrivatePool
from orchestrator.store.sqlite import driver
from orchestrator.store.sqlite.connection import SqliteConnection
from orchestrator.store.tables import FORMAT, LEASES

T = TypeVar("T")


def join(
    caller: sqlalchemy.Connection, path: Path, prepare: Callable[[], None], work: Callable[[Connection], T]
) -> T:
    """`prepare` creates the tables on a connection of our own."""
    if caller.dialect.name != "sqlite" or not _is_on(caller, path):
        raise caller_session.elsewhere(str(path))
    driver: Any = caller.connection.driver_connection
    # Python's driver begins a transaction only at the first write, and a savepoint outside one commits.
    if not driver.in_transaction:
        if driver.isolation_level is None or getattr(driver, "autocommit", None) is True:
            raise caller_session.in_autocommit()
        caller_session.aside(caller, prepare)
        caller.exec_driver_sql("BEGIN IMMEDIATE")
    connection = SqliteConnection(caller.exec_driver_sql)
    with caller_session.savepoint(caller):
        _take_write_lock(caller)
        if schema.is_behind(connection, str(path), "create"):
            schema.upgrade(caller)
        return work(connection)


def _is_on(caller: sqlalchemy.Connection, path: Path) -> bool:
    file = caller.exec_driver_sql("PRAGMA database_list").fetchall()[0].file
    return bool(file) and path.exists() and os.path.samefile(file, path)  # noqa: PTH121


def _take_write_lock(caller: sqlalchemy.Connection) -> None:
    """Before we read: SQLite does not wait for the lock on behalf of a transaction that has read."""
    try:
        caller.exec_driver_sql(f"DELETE FROM {LEASES.name} WHERE 0")
    except sqlalchemy.exc.OperationalError as error:
        if "no such table" not in str(error):
            raise


def engine_for(path: Path) -> sqlalchemy.Engine:
    """Makes the engine that is used where the user has given none."""
    connect = partial(driver.connect, path, create=False)
    return sqlalchemy.create_engine("sqlite://", creator=connect, poolclass=sqlalchemy.NullPool)


@contextmanager
def lend(engine: sqlalchemy.Engine, path: Path) -> Iterator[sqlalchemy.Connection]:
    """Holds the write lock from the start. It keeps no connection, which a fork would have to close."""
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(stack.enter_context(closing(PrivatePool(engine))).connect())
            raw: Any = connection.connection.driver_connection
            cursor = connection.connection.cursor()
            _prepare(raw, cursor)
            driver.when_free(partial(_begin, connection, raw, cursor))
        except (sqlite3.Error, DBAPIError) as error:
            raise driver.explain(getattr(error, "orig", error), path) from error
        yield connection
        connection.commit()
        # With the driver's `autocommit=True`, its `commit()` does nothing.
        if raw.in_transaction:
            cursor.execute("COMMIT")


def _prepare(raw: Any, cursor: Any) -> None:
    """Makes the commit as durable as ours. These settings cannot be changed within a transaction."""
    if was_begun := raw.in_transaction:
        cursor.execute("COMMIT")
    for pragma in (*driver.DURABILITY, driver.IMPATIENCE):
        driver.when_free(partial(cursor.execute, pragma))
        cursor.fetchall()
    if was_begun:
        cursor.execute("BEGIN")


def _begin(connection: sqlalchemy.Connection, raw: Any, cursor: Any) -> None:
    try:
        connection.begin()
        # A listener of the engine's may have begun the transaction, and a write then takes the lock.
        cursor.execute(f"DELETE FROM {FORMAT.name} WHERE 0" if raw.in_transaction else "BEGIN IMMEDIATE")
    except (sqlite3.Error, DBAPIError) as error:
        connection.rollback()
        connection.connection.rollback()
        raise getattr(error, "orig", error) from None
