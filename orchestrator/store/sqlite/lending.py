"""Lends transactions for a user's own writes, on connections that have the settings of the user's engine."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy
from sqlalchemy.exc import DBAPIError

from orchestrator.store.private_pool import PrivatePool
from orchestrator.store.sqlite import driver
from orchestrator.store.tables import FORMAT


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
