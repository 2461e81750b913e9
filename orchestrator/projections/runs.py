"""Queries on runs."""

from collections import defaultdict
from dataclasses import dataclass

from sqlalchemy import bindparam, func, select

from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.projections.plans import Plans
from orchestrator.projections.status import RunFields, RunStatus, TaskFields, status_of
from orchestrator.projections.workers import Coverage
from orchestrator.rules.state import Status
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Statement, among, indexed
from orchestrator.store.tables import EVENTS, LABELS, RUNS, TASKS

# The version is read from the log's index, which spares a write to the run's row at every step.
_RUNS = select(
    RUNS, select(func.max(EVENTS.c.version)).where(EVENTS.c.stream == RUNS.c.stream).scalar_subquery()
)
_BY_STREAM = Statement(indexed(_RUNS, RUNS, "by_stream").where(among(RUNS.c.stream, "streams")))
_TASKS = Statement(
    select(TASKS).where(among(TASKS.c.stream, "streams")).order_by(TASKS.c.stream, TASKS.c.task)
)
_STANDINGS = Statement(
    indexed(select(RUNS.c.stream, RUNS.c.status, RUNS.c.outcome), RUNS, "by_stream").where(
        among(RUNS.c.stream, "streams")
    )
)
_ORIGIN = Statement(select(RUNS.c.origin).where(RUNS.c.stream == bindparam("stream")))
_COUNTS = Statement(select(RUNS.c.status, func.count()).group_by(RUNS.c.status))


@dataclass(frozen=True, slots=True)
class RunFilter:
    statuses: list[str] | None
    saga: str | None
    labels: dict[str, str]
    since_us: int | None
    age_us: int | None
    after: str | None
    limit: int


def no_such_run(stream: str) -> NotFound:
    return NotFound(f"There is no run with the id {stream.removeprefix(RUN_PREFIX)!r} in this database.")


def one(connection: Connection, plans: Plans, stream: str) -> RunStatus:
    found = of_streams(connection, plans, [stream])
    if not found:
        raise no_such_run(stream)
    return found[0]


def of_streams(connection: Connection, plans: Plans, streams: list[str]) -> list[RunStatus]:
    """Those that exist, in no order."""
    return _statuses(connection, plans, connection.rows(_BY_STREAM, streams=streams))


def standings(connection: Connection, streams: list[str]) -> dict[str, tuple[Status, str]]:
    """Each run's status, and the outcome that it is heading for."""
    rows = connection.rows(_STANDINGS, streams=streams)
    return {stream: (status, outcome) for stream, status, outcome in rows}


def counts(connection: Connection) -> dict[str, int]:
    return {status: count for status, count in connection.rows(_COUNTS)}  # noqa: C416


def search(connection: Connection, plans: Plans, wanted: RunFilter) -> list[RunStatus]:
    """Newest first."""
    query, origin = _RUNS, RUNS.c.origin
    for key, value in wanted.labels.items():
        label = LABELS.alias()
        query = query.where(label.c.origin == RUNS.c.origin, label.c.key == key, label.c.value == value)
        # In this table's own order, a page of a common label needs no sort.
        origin = label.c.origin
    if wanted.statuses is not None:
        query = query.where(RUNS.c.status.in_([bindparam(None, status) for status in wanted.statuses]))
    if wanted.saga is not None:
        query = query.where(RUNS.c.saga == wanted.saga)
    if wanted.since_us is not None:
        query = query.where(RUNS.c.created_us >= wanted.since_us)
    if wanted.age_us is not None:
        query = query.where(RUNS.c.created_us >= connection.now_us() - wanted.age_us)
    if wanted.after is not None:
        found = connection.rows(_ORIGIN, stream=RUN_PREFIX + wanted.after)
        if not found:
            raise no_such_run(RUN_PREFIX + wanted.after)
        query = query.where(origin < found[0][0])
    rows = connection.rows(Statement(query.order_by(origin.desc()).limit(wanted.limit), once=True))
    return _statuses(connection, plans, rows)


def _statuses(connection: Connection, plans: Plans, rows: list[Row]) -> list[RunStatus]:
    runs = list(map(RunFields._make, rows))
    tasks: dict[str, list[TaskFields]] = defaultdict(list)
    for task in map(TaskFields._make, connection.rows(_TASKS, streams=[run.stream for run in runs])):
        tasks[task.stream].append(task)
    coverage = Coverage(connection)
    return [
        status_of(
            run,
            tasks[run.stream],
            plans.graph(connection, run.plan),
            coverage.lacking(task.lane for task in tasks[run.stream] if task.phase == "ready"),
        )
        for run in runs
    ]
