"""This module stores how far a test has moved the clock forward, so that all processes see the same time."""

from sqlalchemy import bindparam, delete, func, literal_column, select

from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Insert, Statement
from orchestrator.store.tables import TEST_CLOCK

CLOCK_OFFSET = select(func.coalesce(func.max(TEST_CLOCK.c.ahead_us), literal_column("0")))

READ_OFFSET = Statement(CLOCK_OFFSET)
_SET = Insert(TEST_CLOCK, replace=("ahead_us",))
_DELETE_EARLIER = Statement(delete(TEST_CLOCK).where(TEST_CLOCK.c.ahead_us < bindparam("ahead_us")))


def ahead_us(connection: Connection) -> int:
    """Returns how far the database's time is ahead of the real time. Outside tests that is 0."""
    [(offset_us,)] = connection.rows(READ_OFFSET)
    return int(offset_us)


def move(connection: Connection, by_us: int) -> None:
    """Moves the database's time forward, and notifies the workers, since timers may now be due."""
    total_us = ahead_us(connection) + by_us
    connection.insert(_SET, [(total_us,)])
    connection.send(_DELETE_EARLIER, ahead_us=total_us)
    connection.forget_clock()
    connection.notify("work")
