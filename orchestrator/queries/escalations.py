"""This module finds open escalations (problems that wait for an operator), and handles their ids.

An escalation belongs to a run or to a group decision (a vote, consensus or auction).
"""

import re
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from sqlalchemy import BigInteger, ColumnElement, Select, Tuple, bindparam, func, select, tuple_

from orchestrator.errors import NotFound, short_repr
from orchestrator.events.envelope import DECISION_PREFIX, RUN_PREFIX
from orchestrator.limits import MAX_COUNT, check_name
from orchestrator.queries.run_search import with_labels
from orchestrator.queries.token_restriction import TokenRestriction
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import Statement, in_phase, indexed
from orchestrator.store.tables import DECISIONS, EVENTS, RUNS, TASKS

# An escalation is identified by the stream of its run or decision, and the version of its event there.
EscalationKey = tuple[str, int]

# An escalated decision has no error, so filters and reports use this as its error type.
UNDECIDED = "Undecided"

_ID = re.compile(r"(.+)@(d?)([0-9]{1,10})", re.DOTALL)
_OF_TASKS = TASKS.c.due_us, TASKS.c.stream, TASKS.c.escalation
_OF_DECISIONS = DECISIONS.c.since_us, DECISIONS.c.stream, DECISIONS.c.escalation
_EVENT_TIME = Statement(
    select(EVENTS.c.at_us).where(
        EVENTS.c.stream == bindparam("stream"), EVENTS.c.version == bindparam("version")
    )
)


@dataclass(frozen=True, slots=True)
class EscalationFilter:
    """An `EscalationFilter` holds the conditions of a search for open escalations to an operator.

    `stream` alone selects a run's escalations, and together with `version` it selects one escalation.
    `restriction` limits the search to what a restricted access token may see.
    """

    saga: str | None = None
    step: str | None = None
    labels: dict[str, str] | None = None
    error_type: str | None = None
    stream: str | None = None
    version: int | None = None
    after: EscalationKey | None = None
    limit: int = 100
    restriction: TokenRestriction | None = None


def format_id(key: EscalationKey) -> str:
    """Returns the id that users see for an escalation to an operator, such as `order-7@12`.

    A vote, consensus or auction may have the same id as a run, so the number of its escalation has a `d` in
    front.
    """
    stream, version = key
    kind, _, name = stream.partition(":")
    return f"{name}@{'' if kind == 'run' else 'd'}{version}"


def parse_id(escalation_id: object) -> EscalationKey:
    """Returns the stream and version in an escalation's id. Raises `NotFound` for a malformed id."""
    match = _ID.fullmatch(escalation_id) if isinstance(escalation_id, str) else None
    if match is None or int(match[3]) > MAX_COUNT:
        raise NotFound(
            f"{short_repr(escalation_id)} is not an escalation's id, which is a run's id, an @ and a number."
        )
    name = check_name(match[1], "The run in an escalation's id")
    return (DECISION_PREFIX if match[2] else RUN_PREFIX) + name, int(match[3])


def search(connection: Connection, wanted: EscalationFilter) -> list[EscalationKey]:
    """Returns the stream and version of each unresolved escalation that matches the filter, oldest first."""
    after = None if wanted.after is None else _sort_key_of(connection, wanted.after)
    tasks = in_phase(select(*_OF_TASKS), "escalated")
    if wanted.error_type is not None:
        # The error is compared as text, because PostgreSQL's JSON operators fail on a NUL in a message.
        start = f'{{"type":{to_json(wanted.error_type).decode()},'
        tasks = tasks.where(func.substr(TASKS.c.error, 1, len(start)) == start)
    rows = _page(connection, tasks, TASKS.c.stream, TASKS.c.step, wanted, after)
    if wanted.error_type in (None, UNDECIDED):
        decisions = indexed(select(*_OF_DECISIONS), DECISIONS, "escalated")
        decisions = decisions.where(DECISIONS.c.escalation.is_not(None))
        rows = [*rows, *_page(connection, decisions, DECISIONS.c.run, DECISIONS.c.step, wanted, after)]
    return [(stream, version) for _, stream, version in sorted(rows)[: wanted.limit]]


def _sort_key_of(connection: Connection, key: EscalationKey) -> Tuple:
    stream, version = key
    for (at_us,) in connection.rows(_EVENT_TIME, stream=stream, version=version):
        return tuple_(bindparam(None, at_us, BigInteger), stream, version)
    raise NotFound("after= names no escalation. Give the last id of the page before.")


def _page(
    connection: Connection,
    query: Select[*tuple[Any, ...]],
    run: ColumnElement[Any],
    step: ColumnElement[Any],
    wanted: EscalationFilter,
    after: Tuple | None,
) -> list[Row]:
    """Adds the filter's conditions to a query for escalations to an operator, and runs the query.

    A vote, consensus or auction counts as part of the run that opened it, unless one escalation is asked for
    by its id.
    """
    order = _, stream, version = tuple(query.selected_columns)
    if wanted.saga is not None or wanted.labels:
        query = with_labels(query.where(RUNS.c.stream == run), wanted.labels or {})
    for column, value in (
        (RUNS.c.saga, wanted.saga),
        (run if wanted.version is None else stream, wanted.stream),
        (version, wanted.version),
    ):
        if value is not None:
            query = query.where(column == value)
    if wanted.step is not None:
        # A step's name also stands for its later calls, such as "charge#2".
        later_call = f"{wanted.step}#"
        query = query.where((step == wanted.step) | (func.substr(step, 1, len(later_call)) == later_call))
    if wanted.restriction is not None:
        query = query.where(wanted.restriction.condition_for_stream(run))
    if after is not None:
        query = query.where(tuple_(*order) > after)
    return connection.rows(Statement(query.order_by(*order).limit(wanted.limit), once=True))
