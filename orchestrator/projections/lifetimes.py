"""When each run began and ended."""

from typing import NamedTuple

from sqlalchemy import bindparam, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement
from orchestrator.store.tables import RUNS


class Lifetime(NamedTuple):
    origin: int
    stream: str
    plan: str
    status: str
    ended_us: int | None
    compacted: bool


_BEGUN = Statement(
    select(*(RUNS.c[name] for name in Lifetime._fields))
    .where(RUNS.c.origin > bindparam("after"), RUNS.c.created_us <= bindparam("at_us"))
    .order_by(RUNS.c.origin)
    .limit(5_000)
)


def begun_by(connection: Connection, at_us: int, after: int) -> list[Lifetime]:
    """A page of them, after this origin."""
    return list(map(Lifetime._make, connection.rows(_BEGUN, at_us=at_us, after=after)))
