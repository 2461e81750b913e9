"""Finds the open escalations, oldest first."""

from dataclasses import dataclass

from pydantic_core import to_json
from sqlalchemy import BigInteger, bindparam, func, select, tuple_

from orchestrator.errors import NotFound
from orchestrator.projections.runs import with_labels
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, in_phase
from orchestrator.store.tables import EVENTS, RUNS, TASKS

# A run's stream, and the version of the TaskEscalated in it.
Place = tuple[str, int]

_ORDER = TASKS.c.due_us, TASKS.c.stream, TASKS.c.escalation
_TIME = Statement(
    select(EVENTS.c.at_us).where(
        EVENTS.c.stream == bindparam("stream"), EVENTS.c.version == bindparam("version")
    )
)


@dataclass(frozen=True, slots=True)
class InboxFilter:
    saga: str | None = None
    step: str | None = None
    labels: dict[str, str] | None = None
    error_type: str | None = None
    stream: str | None = None
    version: int | None = None
    after: Place | None = None
    limit: int = 100


def search(connection: Connection, wanted: InboxFilter) -> list[Place]:
    query = in_phase(select(*_ORDER[1:]), "escalated")
    if wanted.saga is not None or wanted.labels:
        query = with_labels(query.where(RUNS.c.stream == TASKS.c.stream), wanted.labels or {})[0]
    for column, value in (
        (RUNS.c.saga, wanted.saga),
        (TASKS.c.step, wanted.step),
        (TASKS.c.stream, wanted.stream),
        (TASKS.c.escalation, wanted.version),
    ):
        if value is not None:
            query = query.where(column == value)
    if wanted.error_type is not None:
        # As text, since PostgreSQL's JSON operators fail on a message that holds a NUL.
        start = f'{{"type":{to_json(wanted.error_type).decode()},'
        query = query.where(func.substr(TASKS.c.error, 1, len(start)) == start)
    if wanted.after is not None:
        stream, version = wanted.after
        found = connection.rows(_TIME, stream=stream, version=version)
        if not found:
            raise NotFound("after= names no escalation. Give the last id of the page before.")
        query = query.where(
            tuple_(*_ORDER) > tuple_(bindparam(None, found[0][0], BigInteger), stream, version)
        )
    rows = connection.rows(Statement(query.order_by(*_ORDER).limit(wanted.limit), once=True))
    return [(stream, version) for stream, version in rows]
