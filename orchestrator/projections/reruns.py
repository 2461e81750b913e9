"""Finds the runs that have been rerun. Only a rerun's first event says so, and compaction keeps that."""

from collections.abc import Sequence

from sqlalchemy import bindparam, func, select

from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import RunStarted
from orchestrator.events.upcasting import decode
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among
from orchestrator.store.tables import EVENTS, RUNS

_PAGE = 1_000
_OLDEST = Statement(select(func.min(RUNS.c.origin)).where(among(RUNS.c.stream, "streams")))
_RERUNS = Statement(
    select(RUNS.c.status, EVENTS)
    .join_from(RUNS, EVENTS, EVENTS.c.position == RUNS.c.origin)
    .where(RUNS.c.origin > bindparam("after"), EVENTS.c.data.like(bindparam("pattern")))
    .order_by(RUNS.c.origin)
    .limit(_PAGE)
)


def done_or_under_way(connection: Connection, ids: Sequence[str]) -> set[str]:
    """The runs that have a rerun, and the reruns that are open or completed, from the oldest of these on."""
    [(oldest,)] = connection.rows(_OLDEST, streams=[RUN_PREFIX + run for run in ids])
    if oldest is None:
        return set()
    found, after = set[str](), oldest - 1
    while rows := connection.rows(_RERUNS, after=after, pattern='%"rerun_of"%'):
        for status, *columns in rows:
            event = decode(record := Record._make(columns))
            if isinstance(event, RunStarted) and event.rerun_of is not None:
                found.add(event.rerun_of)
                if status in (*OPEN_STATUSES, "completed"):
                    found.add(record.stream.removeprefix(RUN_PREFIX))
        after = record.position
    return found
