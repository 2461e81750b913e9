"""How far tests have moved the log's clock. It is stored, so that every process has the same time."""

from sqlalchemy import bindparam, delete, func, literal_column, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Insert, Statement
from orchestrator.store.tables import CLOCK

AHEAD = select(func.coalesce(func.max(CLOCK.c.ahead_us), literal_column("0")))

_AHEAD = Statement(AHEAD)
_SET = Insert(CLOCK, replace=("ahead_us",))
_TIDY = Statement(delete(CLOCK).where(CLOCK.c.ahead_us < bindparam("ahead_us")))


def ahead_us(connection: Connection) -> int:
    return int(connection.rows(_AHEAD)[0][0])


def move(connection: Connection, by_us: int) -> None:
    total_us = ahead_us(connection) + by_us
    connection.insert(_SET, [(total_us,)])
    connection.send(_TIDY, ahead_us=total_us)
    connection.forget_clock()
    connection.announce("work")
