"""Works inside a caller's SQLite transaction. That may hold the one write lock, so all goes through it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy

from orchestrator.store import schema, sessions
from orchestrator.store.connection import Connection
from orchestrator.store.sqlite.connection import SqliteConnection
from orchestrator.store.tables import LEASES

T = TypeVar("T")


def join(
    caller: sqlalchemy.Connection, path: Path, prepare: Callable[[], None], work: Callable[[Connection], T]
) -> T:
    """`prepare` creates the tables on a connection of our own."""
    if caller.dialect.name != "sqlite" or not _is_on(caller, path):
        raise sessions.elsewhere(str(path))
    driver: Any = caller.connection.driver_connection
    # Python's driver begins a transaction only at the first write, and a savepoint outside one commits.
    if not driver.in_transaction:
        if driver.isolation_level is None or getattr(driver, "autocommit", None) is True:
            raise sessions.in_autocommit()
        sessions.aside(caller, prepare)
        caller.exec_driver_sql("BEGIN IMMEDIATE")
    connection = SqliteConnection(caller.exec_driver_sql)
    with sessions.savepoint(caller):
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
