"""Runs without their inputs and steps, so that a page costs the same however large they are."""

from dataclasses import dataclass
from datetime import datetime

from pydantic_core import from_json
from sqlalchemy import select

from orchestrator.durations import to_datetime
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import storable
from orchestrator.projections import finding
from orchestrator.projections.finding import RunFilter
from orchestrator.projections.steps import error_of
from orchestrator.store.connection import Connection
from orchestrator.store.tables import RUNS

_COLUMNS = select(
    *RUNS.c["stream", "saga", "status", "parent", "labels", "created_us", "ended_us", "error_step", "error"]
)
_ERROR_CHARS = 200


@dataclass(frozen=True, slots=True)
class Summary:
    id: str
    saga: str
    status: str
    parent: str | None
    labels: dict[str, str]
    created_at: datetime
    ended_at: datetime | None
    error_step: str | None
    error: str | None


def page(connection: Connection, wanted: RunFilter) -> list[Summary]:
    return [
        Summary(
            *(stream.removeprefix(RUN_PREFIX), saga, status, parent, from_json(labels)),
            *(to_datetime(created_us), None if ended_us is None else to_datetime(ended_us)),
            *(step, error and storable(str(error_of(error, step)), _ERROR_CHARS)),
        )
        for stream, saga, status, parent, labels, created_us, ended_us, step, error in finding.page(
            connection, _COLUMNS, wanted
        )
    ]
