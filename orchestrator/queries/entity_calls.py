"""This module lists the calls that one entity has accepted, each with the status of its run."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import bindparam, select

from orchestrator.durations import to_datetime
from orchestrator.events.decoding import decode
from orchestrator.events.entities import EntityCalled
from orchestrator.events.envelope import ENTITY_PREFIX, RUN_PREFIX, Record
from orchestrator.limits import MAX_COUNT
from orchestrator.queries.run_status import ErrorInfo, error_of
from orchestrator.rules.state import Status
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, Statement, among, constant, indexed
from orchestrator.store.tables import EVENTS, RUNS

_accepted = (
    select(EVENTS)
    .where(EVENTS.c.stream == bindparam("stream"), EVENTS.c.type == constant(EntityCalled.__name__))
    .limit(bindparam("limit"))
)
_FROM = Query(Record, _accepted.where(EVENTS.c.version >= bindparam("version")).order_by(EVENTS.c.version))
_BEFORE = Query(
    Record, _accepted.where(EVENTS.c.version < bindparam("version")).order_by(EVENTS.c.version.desc())
)
_RUNS = Statement(
    indexed(
        select(RUNS.c.stream, RUNS.c.saga, RUNS.c.status, RUNS.c.ended_us, RUNS.c.error, RUNS.c.error_step),
        RUNS,
        "by_stream",
    ).where(among(RUNS.c.stream, "streams"))
)


@dataclass(frozen=True, slots=True)
class EntityCall:
    """An `EntityCall` describes one call of an entity's handler. `id` is the id of the call's run.

    `version` is that of the entity's event which accepted the call, and so gives the order of the calls.
    """

    id: str
    handler: str
    status: Status
    version: int
    accepted_at: datetime
    ended_at: datetime | None
    error: ErrorInfo | None


def from_version(connection: Connection, stream: str, version: int, limit: int) -> list[EntityCall]:
    """Returns the calls that an entity accepted at this version or later, oldest first."""
    return _with_runs(connection, connection.fetch(_FROM, stream=stream, version=version, limit=limit))


def before_version(connection: Connection, stream: str, version: int | None, limit: int) -> list[EntityCall]:
    """Returns the calls that an entity accepted before this version, or else all its calls, newest first."""
    version = MAX_COUNT if version is None else version
    return _with_runs(connection, connection.fetch(_BEFORE, stream=stream, version=version, limit=limit))


def _with_runs(connection: Connection, records: list[Record]) -> list[EntityCall]:
    accepted = {
        RUN_PREFIX + event.run: record
        for record in records
        if isinstance(event := decode(record, whole=True), EntityCalled)
    }
    calls = {}
    for stream, saga, status, ended_us, error, step in connection.rows(_RUNS, streams=list(accepted)):
        record = accepted[stream]
        entity = record.stream.removeprefix(ENTITY_PREFIX).partition(":")[0]
        calls[stream] = EntityCall(
            id=stream.removeprefix(RUN_PREFIX),
            handler=saga.removeprefix(f"{entity}."),
            status=status,
            version=record.version,
            accepted_at=to_datetime(record.at_us),
            ended_at=None if ended_us is None else to_datetime(ended_us),
            error=error_of(error, step),
        )
    return [calls[stream] for stream in accepted if stream in calls]
