"""Finds the ended runs that have not been compacted, oldest first."""

from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, literal_column, select, text, tuple_

from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, constant, indexed
from orchestrator.store.tables import RUNS, UNCOMPACTED

_PAGE = 500
_parent = RUNS.alias("above")
_has_compacted_parent = (
    select(literal_column("1"))
    .where(_parent.c.stream == constant(RUN_PREFIX).concat(RUNS.c.parent), _parent.c.compacted)
    .exists()
)
_ORDER = RUNS.c.ended_us, RUNS.c.origin
_after = bindparam("ended_us", type_=BigInteger), bindparam("origin", type_=BigInteger)
_NEXT = Statement(
    indexed(
        select(*_ORDER, RUNS.c.stream, RUNS.c.status, RUNS.c.parent.is_(None) | _has_compacted_parent),
        RUNS,
        "uncompacted",
    )
    .where(text(UNCOMPACTED), tuple_(*_ORDER) > tuple_(*_after), RUNS.c.ended_us <= bindparam("until_us"))
    .order_by(*_ORDER)
    .limit(_PAGE)
)


class Ended(NamedTuple):
    """`is_free`: it has no parent, or one that is compacted, and so can never undo it."""

    ended_us: int
    origin: int
    stream: str
    status: str
    is_free: bool


def after(connection: Connection, last: Ended | None, until_us: int) -> list[Ended]:
    ended_us, origin = (-1, 0) if last is None else last[:2]
    return list(map(Ended._make, connection.rows(_NEXT, ended_us=ended_us, origin=origin, until_us=until_us)))
