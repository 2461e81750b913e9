"""This module counts runs by status.

Only open runs are counted row by row. For ended runs it reads running totals, which the projector keeps.
"""

from collections import Counter
from typing import get_args

from sqlalchemy import BigInteger, Select, bindparam, cast, func, select, union_all

from orchestrator.events.types import Outcome
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Statement, constant, indexed
from orchestrator.store.tables import RUN_COUNTS, RUNS

OUTCOMES: tuple[str, ...] = get_args(Outcome)
_SUMS = Statement(select(*(cast(func.sum(RUN_COUNTS.c[name]), BigInteger) for name in OUTCOMES)))


def _count_statement(statuses: tuple[str, ...]) -> Statement:
    def count_of(status: str) -> Select[str, int]:
        query = select(constant(status), func.count()).where(RUNS.c.status == bindparam(status, status))
        return indexed(query, RUNS, "by_status")

    return Statement(union_all(*map(count_of, statuses)))


_OPEN, _ENDED = _count_statement(OPEN_STATUSES), _count_statement(OUTCOMES)


def counts(connection: Connection) -> Counter[str]:
    """Returns the number of runs with each status. The cost grows only with the number of open runs."""
    return +Counter({**{status: count for status, count in connection.rows(_OPEN)}, **_sums(connection)})  # noqa: C416


def shortfall(connection: Connection) -> dict[str, int]:
    """Recounts the ended runs, and returns what to add to the stored total of each status to correct it."""
    sums = _sums(connection)
    return {
        status: count - sums[status] for status, count in connection.rows(_ENDED) if count != sums[status]
    }


def _sums(connection: Connection) -> dict[str, int]:
    return {name: total or 0 for name, total in zip(OUTCOMES, connection.rows(_SUMS)[0], strict=True)}
