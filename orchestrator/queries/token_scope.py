"""The sagas and queues that a token is narrowed to, and the queries that find what lies within them."""

from collections import Counter
from dataclasses import dataclass

from pydantic_core import to_json
from sqlalchemy import ColumnElement, and_, bindparam, func, or_, select

from orchestrator.events.envelope import PLAN_PREFIX
from orchestrator.events.plan import Plan
from orchestrator.queries.ready_tasks import ALLOWED, ONLY_LANE, ORDER, TASK_ROWS, Candidate
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, bounds, has_text, in_phase, unindexed
from orchestrator.store.tables import EVENTS, RUNS, TASKS

_saga = select(RUNS.c.saga).where(RUNS.c.stream == TASKS.c.stream).scalar_subquery()
_READY = Statement(
    in_phase(TASK_ROWS.where(*ONLY_LANE, ALLOWED, among(_saga, "sagas")), "ready", "ready_by_lane").order_by(
        TASKS.c.lane, *ORDER
    )
)


@dataclass(frozen=True, slots=True)
class TokenScope:
    """Some sagas, some queues, or both. None stands for all. A lone task's name counts as its saga's."""

    sagas: tuple[str, ...] | None
    queues: tuple[str, ...] | None

    def __str__(self) -> str:
        kinds = ("sagas", self.sagas), ("queues", self.queues)
        return " and ".join(f"the {kind} {', '.join(map(repr, names))}" for kind, names in kinds if names)

    def has_saga(self, name: str) -> bool:
        return self.sagas is None or name in self.sagas

    def has_queue(self, name: str) -> bool:
        return self.queues is None or name in self.queues

    def shows(self, plan: Plan) -> bool:
        """Whether runs of this plan may be read, for which one of its queues is enough."""
        actions = (*(each for step in plan.steps for each in (step.do, step.undo)), plan.on_end)
        queues = (each.queue for each in (*actions, plan.on_escalation) if each)
        return self.has_saga(plan.saga) and (self.queues is None or any(map(self.has_queue, queues)))

    def covers(self, plan: Plan) -> bool:
        """Whether runs of this plan may be started and steered, which needs the queues of all its steps."""
        queues = (each.queue for step in plan.steps for each in (step.do, step.undo) if each)
        return self.has_saga(plan.saga) and all(map(self.has_queue, queues))

    def condition(self) -> ColumnElement[bool]:
        """Gives `shows` as a condition on the table of runs, in a form that no planner will search by."""
        conditions: list[ColumnElement[bool]] = []
        if self.sagas is not None:
            conditions.append(unindexed(RUNS.c.saga).in_([bindparam(None, each) for each in self.sagas]))
        if self.queues is not None:
            plans, span = EVENTS.alias(), bounds(PLAN_PREFIX)
            # Within a JSON string, these quotes would be escaped.
            needles = (f'"queue":{to_json(each).decode()}' for each in self.queues)
            digests = select(func.substr(plans.c.stream, len(PLAN_PREFIX) + 1)).where(
                plans.c.stream >= span["low"],
                plans.c.stream < span["high"],
                or_(*(has_text(plans.c.data, each) for each in needles)),
            )
            conditions.append(RUNS.c.plan.in_(digests))
        return and_(*conditions)

    def of_run(self, stream: ColumnElement[str]) -> ColumnElement[bool]:
        """Gives the same condition for another table's column that names a run's stream."""
        run = select(RUNS.c.origin).where(RUNS.c.stream == stream, self.condition()).correlate_except(RUNS)
        return run.scalar_subquery().is_not(None)


def within(connection: Connection, reach: TokenScope, streams: list[str]) -> set[str]:
    """Gives those of these streams that are of runs which may be read."""
    query = select(RUNS.c.stream).where(among(RUNS.c.stream, "streams"), reach.condition())
    return {stream for (stream,) in connection.rows(Statement(query, once=True), streams=streams)}


def run_counts(connection: Connection, reach: TokenScope) -> Counter[str]:
    """Counts the runs that may be read, by status."""
    query = select(RUNS.c.status, func.count()).where(reach.condition()).group_by(RUNS.c.status)
    if reach.sagas is not None:
        query = query.where(among(RUNS.c.saga, "sagas"))
    rows = connection.rows(Statement(query, once=True), sagas=list(reach.sagas or ()))
    return Counter({status: count for status, count in rows})  # noqa: C416


def best_ready(
    connection: Connection, sagas: tuple[str, ...], lanes: list[str], limit: int, avoid: set[str]
) -> list[Candidate]:
    """Gives the best ready tasks of these sagas, up to `limit` from each lane.

    An agent's lane does not name the saga, so this looks up the run of each task that stands before them.
    """
    given = {"sagas": list(sagas), "avoid": list(avoid), "limit": limit}
    return sorted(row for lane in lanes for row in connection.rows(_READY, lane=lane, **given))
