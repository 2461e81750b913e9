"""Finds the open escalations, oldest first."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from sqlalchemy import BigInteger, ColumnElement, Select, Tuple, bindparam, func, select, tuple_

from orchestrator.errors import NotFound
from orchestrator.queries.run_search import with_labels
from orchestrator.queries.token_scope import TokenScope
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Statement, in_phase, indexed
from orchestrator.store.tables import DECISIONS, EVENTS, RUNS, TASKS

# The stream of a run or of a decision, and the version of the escalation in it.
Place = tuple[str, int]

# What stands as the type of an escalated decision's error.
UNDECIDED = "Undecided"

_OF_TASKS = TASKS.c.due_us, TASKS.c.stream, TASKS.c.escalation
_OF_DECISIONS = DECISIONS.c.since_us, DECISIONS.c.stream, DECISIONS.c.escalation
_TIME = Statement(
    select(EVENTS.c.at_us).where(
        EVENTS.c.stream == bindparam("stream"), EVENTS.c.version == bindparam("version")
    )
)


@dataclass(frozen=True, slots=True)
class EscalationFilter:
    saga: str | None = None
    step: str | None = None
    labels: dict[str, str] | None = None
    error_type: str | None = None
    stream: str | None = None
    version: int | None = None
    after: Place | None = None
    limit: int = 100
    reach: TokenScope | None = None


def search(connection: Connection, wanted: EscalationFilter) -> list[Place]:
    after = None if wanted.after is None else _place_in_line(connection, wanted.after)
    tasks = in_phase(select(*_OF_TASKS), "escalated")
    if wanted.error_type is not None:
        # As text, since PostgreSQL's JSON operators fail on a message that holds a NUL.
        start = f'{{"type":{to_json(wanted.error_type).decode()},'
        tasks = tasks.where(func.substr(TASKS.c.error, 1, len(start)) == start)
    rows = _page(connection, tasks, TASKS.c.stream, TASKS.c.step, wanted, after)
    if wanted.error_type in (None, UNDECIDED):
        decisions = indexed(select(*_OF_DECISIONS), DECISIONS, "escalated")
        decisions = decisions.where(DECISIONS.c.escalation.is_not(None))
        rows = [*rows, *_page(connection, decisions, DECISIONS.c.run, DECISIONS.c.step, wanted, after)]
    return [(stream, version) for _, stream, version in sorted(rows)[: wanted.limit]]


def _place_in_line(connection: Connection, place: Place) -> Tuple:
    stream, version = place
    found = connection.rows(_TIME, stream=stream, version=version)
    if not found:
        raise NotFound("after= names no escalation. Give the last id of the page before.")
    return tuple_(bindparam(None, found[0][0], BigInteger), stream, version)


def _page(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    run: ColumnElement[Any],
    step: ColumnElement[Any],
    wanted: EscalationFilter,
    after: Tuple | None,
) -> list[Row]:
    """A decision counts as of the run that opened it, unless one escalation is asked for by its id."""
    order = _, stream, version = tuple(query.selected_columns)
    if wanted.saga is not None or wanted.labels:
        query = with_labels(query.where(RUNS.c.stream == run), wanted.labels or {})
    for column, value in (
        (RUNS.c.saga, wanted.saga),
        (step, wanted.step),
        (run if wanted.version is None else stream, wanted.stream),
        (version, wanted.version),
    ):
        if value is not None:
            query = query.where(column == value)
    if wanted.reach is not None:
        query = query.where(wanted.reach.of_run(run))
    if after is not None:
        query = query.where(tuple_(*order) > after)
    return connection.rows(Statement(query.order_by(*order).limit(wanted.limit), once=True))
