"""How many runs began and ended in each slice of recent time."""

from collections import Counter, defaultdict

from sqlalchemy import BigInteger, Integer, bindparam, func, literal_column, select, text, union_all

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, constant, indexed
from orchestrator.store.tables import RUNS, UNCOMPACTED

SLICE_US = 5_000_000

_since = bindparam("since_us", type_=BigInteger)
_began, _ended = (
    column // literal_column(str(SLICE_US), Integer) for column in (RUNS.c.created_us, RUNS.c.ended_us)
)
_FLOW = Statement(
    union_all(
        indexed(select(_began, constant("started"), func.count()), RUNS, "by_time")
        .where(RUNS.c.created_us >= _since)
        .group_by(_began),
        indexed(select(_ended, RUNS.c.status, func.count()), RUNS, "uncompacted")
        .where(text(UNCOMPACTED), RUNS.c.ended_us >= _since)
        .group_by(_ended, RUNS.c.status),
    )
)


def since(connection: Connection, first_slice: int) -> dict[int, Counter[str]]:
    """By slice: the runs that `started`, and that ended in each way. Compacted ones' ends are left out."""
    found: dict[int, Counter[str]] = defaultdict(Counter)
    for number, kind, count in connection.rows(_FLOW, since_us=first_slice * SLICE_US):
        found[int(number)][kind] = count
    return found
