"""This module finds out which kinds of entity a database has calls of. It needs no entity's code."""

from collections.abc import Iterator

from sqlalchemy import select

from orchestrator.events.envelope import ENTITY_PREFIX
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Statement, begins_with, bounds
from orchestrator.store.tables import REGISTERS, RUNS

_FIRST_STREAM = Statement(
    select(REGISTERS.c.stream).where(begins_with(REGISTERS.c.stream)).order_by(REGISTERS.c.stream).limit(1)
)
_FIRST_SAGA = Statement(select(RUNS.c.saga).where(begins_with(RUNS.c.saga)).order_by(RUNS.c.saga).limit(1))


def is_stored(connection: Connection, entity: str) -> bool:
    """Returns whether the database has a call of this kind of entity. A delayed call has only its run."""
    return bool(
        connection.rows(_FIRST_STREAM, **bounds(ENTITY_PREFIX, f"{entity}:"))
        or connection.rows(_FIRST_SAGA, **bounds("", f"{entity}."))
    )


def names(connection: Connection) -> Iterator[str]:
    """Yields the kinds of entity that have accepted a call. It reads one row for each kind."""
    within = bounds(ENTITY_PREFIX)
    while rows := connection.rows(_FIRST_STREAM, **within):
        yield (name := rows[0][0].removeprefix(ENTITY_PREFIX).partition(":")[0])
        # A semicolon is the character after the colon, so this skips all the keys of that kind.
        within["low"] = f"{ENTITY_PREFIX}{name};"
