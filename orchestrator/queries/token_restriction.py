"""This module limits an access token to certain sagas and queues, and filters queries accordingly."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic_core import to_json
from sqlalchemy import ColumnElement, and_, bindparam, func, or_, select

from orchestrator.events.envelope import ENTITY_PREFIX, PLAN_PREFIX
from orchestrator.events.plan import Plan, StepPlan
from orchestrator.queries.ready_tasks import NOT_AVOIDED, ONLY_LANE, ORDER, TASK_ROWS, ReadyTask
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import (
    Query,
    Statement,
    among,
    bounds,
    has_text,
    in_phase,
    unindexed,
)
from orchestrator.store.tables import EVENTS, RUNS, TASKS

_saga = select(RUNS.c.saga).where(RUNS.c.stream == TASKS.c.stream).scalar_subquery()
_READY = Query(
    ReadyTask,
    in_phase(
        TASK_ROWS.where(*ONLY_LANE, NOT_AVOIDED, among(_saga, "sagas")), "ready", "ready_by_lane"
    ).order_by(TASKS.c.lane, *ORDER),
)


@dataclass(frozen=True, slots=True)
class TokenRestriction:
    """A `TokenRestriction` limits an access token to some sagas, some queues, or both.

    A field that is None allows everything. The name of a standalone task counts as the name of a saga.
    `entities` has the kinds of entity whose events the token may read. Only the application's code can say
    which those are, so a search of the event log fills it in.
    """

    sagas: tuple[str, ...] | None
    queues: tuple[str, ...] | None
    entities: tuple[str, ...] = ()

    def __str__(self) -> str:
        kinds = ("sagas", self.sagas), ("queues", self.queues)
        return " and ".join(f"the {kind} {', '.join(map(repr, names))}" for kind, names in kinds if names)

    def has_saga(self, name: str) -> bool:
        return self.sagas is None or name in self.sagas

    def has_queue(self, name: str) -> bool:
        return self.queues is None or name in self.queues

    def allows_reading(self, plan: Plan) -> bool:
        """Returns whether the access token may read the runs of a saga.

        The token must allow the saga, and at least one of the queues that the saga uses.
        """
        actions = (*(each for step in plan.steps for each in (step.do, step.undo)), *plan.hooks.values())
        queues = (each.queue for each in actions if each)
        return self.has_saga(plan.saga) and (self.queues is None or any(map(self.has_queue, queues)))

    def allows_changing(self, plan: Plan, called: Iterable[StepPlan] = ()) -> bool:
        """Returns whether the access token may start or change the runs of a saga.

        The token must allow the saga, and the queue of every step and compensation. `called` has the steps
        that the saga's functions call, which are not in its plan.
        """
        queues = (each.queue for step in (*plan.steps, *called) for each in (step.do, step.undo) if each)
        return self.has_saga(plan.saga) and all(map(self.has_queue, queues))

    def condition(self) -> ColumnElement[bool]:
        """Returns an SQL condition on the runs table that selects the runs which the access token may read.

        It is the SQL form of `allows_reading`. It can use no index, so adding it does not change a query's
        execution plan.
        """
        conditions: list[ColumnElement[bool]] = []
        if self.sagas is not None:
            conditions.append(unindexed(RUNS.c.saga).in_([bindparam(None, each) for each in self.sagas]))
        if self.queues is not None:
            plans, span = EVENTS.alias(), bounds(PLAN_PREFIX)
            # These cannot match inside a JSON string of the plan, where the quotes would be escaped.
            fragments = (f'"queue":{to_json(each).decode()}' for each in self.queues)
            digests = select(func.substr(plans.c.stream, len(PLAN_PREFIX) + 1)).where(
                plans.c.stream >= span["low"],
                plans.c.stream < span["high"],
                or_(*(has_text(plans.c.data, each) for each in fragments)),
            )
            conditions.append(RUNS.c.plan.in_(digests))
        return and_(*conditions)

    def condition_for_stream(self, stream: ColumnElement[str]) -> ColumnElement[bool]:
        """Returns an SQL condition that the token may read the run or entity in the column `stream`."""
        run = select(RUNS.c.origin).where(RUNS.c.stream == stream, self.condition()).correlate_except(RUNS)
        entities = (func.substr(stream, 1, len(each)) == each for each in self.entity_prefixes())
        return or_(run.scalar_subquery().is_not(None), *entities)

    def entity_prefixes(self) -> tuple[str, ...]:
        """Returns how the streams begin of the entities whose events the access token may read."""
        return tuple(f"{ENTITY_PREFIX}{each}:" for each in self.entities)


def readable_streams(connection: Connection, restriction: TokenRestriction, streams: list[str]) -> set[str]:
    """Returns the streams, among `streams`, of the runs and entities that a restricted token may read."""
    query = select(RUNS.c.stream).where(among(RUNS.c.stream, "streams"), restriction.condition())
    runs = {stream for (stream,) in connection.rows(Statement(query, once=True), streams=streams)}
    prefixes = restriction.entity_prefixes()
    return runs | {stream for stream in streams if stream.startswith(prefixes)}


def count_readable_runs(connection: Connection, restriction: TokenRestriction) -> Counter[str]:
    """Counts the runs that a restricted access token may read, by status."""
    query = select(RUNS.c.status, func.count()).where(restriction.condition()).group_by(RUNS.c.status)
    if restriction.sagas is not None:
        query = query.where(among(RUNS.c.saga, "sagas"))
    rows = connection.rows(Statement(query, once=True), sagas=list(restriction.sagas or ()))
    return Counter({status: count for status, count in rows})  # noqa: C416


def ready_tasks_of_sagas(
    connection: Connection, sagas: tuple[str, ...], lanes: list[str], limit: int, avoid: set[str]
) -> list[ReadyTask]:
    """Returns ready tasks of `sagas` in the order for claiming, up to `limit` from each lane.

    A lane is a group of tasks that the same workers can claim. For an external agent's tasks it does not name
    the saga, so the query looks up the run of each task until it has found enough. It skips the streams in
    `avoid`.
    """
    parameters = {"sagas": list(sagas), "avoid": list(avoid), "limit": limit}
    return sorted(row for lane in lanes for row in connection.fetch(_READY, lane=lane, **parameters))
