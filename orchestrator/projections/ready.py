"""Finds the best ready tasks, at a cost that does not grow with how many wait."""

from collections.abc import Callable

from sqlalchemy import bindparam, func, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, in_phase
from orchestrator.store.tables import TASKS

Wants = Callable[[str], bool]
# (rank, origin, task, stream, lane), so the best sorts first.
Candidate = tuple[int, int, int, str, str]

_BEST = (
    select(TASKS.c.rank, TASKS.c.origin, TASKS.c.task, TASKS.c.stream, TASKS.c.lane)
    .order_by(TASKS.c.rank, TASKS.c.origin, TASKS.c.task)
    .limit(bindparam("limit"))
)
_ALLOWED = ~among(TASKS.c.stream, "avoid")
_OVERALL = Statement(in_phase(_BEST, "ready"))
_IN_LANE = Statement(
    in_phase(_BEST.where(TASKS.c.lane == bindparam("lane"), _ALLOWED), "ready", "ready_by_lane")
)
# A loose index scan: one search for each lane, not one row for each task.
_least = in_phase(select(func.min(TASKS.c.lane).label("lane")), "ready", "ready_by_lane")
_first = _least.cte("lanes", recursive=True)
_next = _least.where(TASKS.c.lane > _first.c.lane).scalar_subquery()
_lanes = _first.union_all(select(_next).where(_first.c.lane.is_not(None)))
_LANES = Statement(select(_lanes.c.lane).where(_lanes.c.lane.is_not(None)))
_UNDER_WAY = [
    Statement(in_phase(select(TASKS.c.lane).where(_ALLOWED), phase)) for phase in ("running", "delayed")
]


def best(connection: Connection, wants: Wants, limit: int, avoid: set[str]) -> list[Candidate]:
    """At least the `limit` best tasks in the wanted lanes, in no order, apart from the streams to `avoid`."""
    head = connection.rows(_OVERALL, limit=limit)
    found = [row for row in head if wants(row[4]) and row[3] not in avoid]
    if len(head) < limit or len(found) == limit:
        return found
    # Others' work stands at the front, and there may be any amount of it.
    return [
        row
        for (lane,) in connection.rows(_LANES)
        if wants(lane)
        for row in connection.rows(_IN_LANE, lane=lane, limit=limit, avoid=list(avoid))
    ]


def any_under_way(connection: Connection, wants: Wants, avoid: set[str]) -> bool:
    """Whether a task in the wanted lanes is running or delayed, and so may yet become ready."""
    return any(
        connection.any_row(statement, lambda row: wants(row[0]), avoid=list(avoid))
        for statement in _UNDER_WAY
    )
