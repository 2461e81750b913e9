"""How many runs have ended in each way, kept as a sum so that nobody has to count them.

On a server, each transaction adds to one of many rows, so writers seldom meet.
"""

from collections import Counter
from collections.abc import Mapping
from typing import get_args

from sqlalchemy import BigInteger, Select, bindparam, cast, func, select, union_all

from orchestrator.events.types import Outcome
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Insert, Statement, constant, indexed
from orchestrator.store.tables import RUNS, TALLIES

_OUTCOMES: tuple[str, ...] = get_args(Outcome)
_ADD = Insert(TALLIES, add=_OUTCOMES)
_SUMS = Statement(select(*(cast(func.sum(TALLIES.c[name]), BigInteger) for name in _OUTCOMES)))


def _counting(statuses: tuple[str, ...]) -> Statement:
    def one(status: str) -> Select[str, int]:
        query = select(constant(status), func.count()).where(RUNS.c.status == bindparam(status, status))
        return indexed(query, RUNS, "by_status")

    return Statement(union_all(*map(one, statuses)))


_OPEN, _ENDED = _counting(OPEN_STATUSES), _counting(_OUTCOMES)


def add(connection: Connection, changes: Mapping[str, int]) -> None:
    if any(changes.values()):
        connection.insert(_ADD, [(connection.shard, *(changes.get(name, 0) for name in _OUTCOMES))])


def counts(connection: Connection) -> Counter[str]:
    """Of runs by status. It costs as much as there are open ones."""
    return +Counter({**{status: count for status, count in connection.rows(_OPEN)}, **_sums(connection)})  # noqa: C416


def shortfall(connection: Connection) -> dict[str, int]:
    """What must be added for the sums to agree with the runs' rows, which are all counted."""
    sums = _sums(connection)
    return {
        status: count - sums[status] for status, count in connection.rows(_ENDED) if count != sums[status]
    }


def _sums(connection: Connection) -> dict[str, int]:
    return {name: total or 0 for name, total in zip(_OUTCOMES, connection.rows(_SUMS)[0], strict=True)}
