"""Queries on runs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic_core import from_json
from sqlalchemy import ColumnElement, bindparam, func, select, union_all

from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.projections.hindrances import Hindrances
from orchestrator.projections.plans import Plans
from orchestrator.projections.rows import RunFields, TaskFields
from orchestrator.projections.status import RunStatus, status_of
from orchestrator.projections.steps import Progress
from orchestrator.projections.waiting import in_words
from orchestrator.rules.state import OPEN_PHASES, Status
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import S, Statement, among, constant, in_phase, indexed
from orchestrator.store.tables import EVENTS, LABELS, LEASES, RUNS, TASKS

# The version is read from the log's index, which spares a write to the run's row at every step.
_RUNS = select(
    RUNS, select(func.max(EVENTS.c.version)).where(EVENTS.c.stream == RUNS.c.stream).scalar_subquery()
)
_BY_STREAM = Statement(indexed(_RUNS, RUNS, "by_stream").where(among(RUNS.c.stream, "streams")))
_TASKS = Statement(
    select(TASKS).where(among(TASKS.c.stream, "streams")).order_by(TASKS.c.stream, TASKS.c.task)
)
_TROUBLED = Statement(
    select(TASKS)
    .where(TASKS.c.stream == bindparam("stream"), TASKS.c.error.is_not(None) | TASKS.c.lane.is_not(None))
    .order_by(TASKS.c.task)
)
_STANDINGS = Statement(
    indexed(select(RUNS.c.stream, RUNS.c.status, RUNS.c.outcome), RUNS, "by_stream").where(
        among(RUNS.c.stream, "streams")
    )
)
_ORIGIN = Statement(select(RUNS.c.origin).where(RUNS.c.stream == bindparam("stream")))
_PROGRESS = Statement(
    select(LEASES.c.stream, LEASES.c.fence, LEASES.c.progress).where(
        among(LEASES.c.stream, "streams"), LEASES.c.progress.is_not(None)
    )
)
_ESCALATED_CHILD = Statement(
    indexed(select(RUNS.c.stream), RUNS, "by_parent")
    .where(RUNS.c.parent == bindparam("parent"), RUNS.c.status == constant("escalated"))
    .limit(1)
)
_child = RUNS.alias()
_has_child = select(1).where(_child.c.parent == func.substr(RUNS.c.stream, len(RUN_PREFIX) + 1)).exists()
_KIN = Statement(select(RUNS.c.stream, RUNS.c.plan, _has_child).where(among(RUNS.c.stream, "streams")))
_CHILDREN = Statement(
    indexed(select(RUNS.c.stream), RUNS, "by_parent").where(
        RUNS.c.parent.is_not(None), among(RUNS.c.parent, "parents")
    )
)
_hooks = select(TASKS.c.stream, TASKS.c.lane).where(TASKS.c.role == constant("hook"))
_HOOKS = Statement(union_all(*(in_phase(_hooks, phase) for phase in OPEN_PHASES)))


@dataclass(frozen=True, slots=True)
class RunFilter:
    statuses: list[str] | None
    saga: str | None
    labels: dict[str, str]
    since_us: int | None
    age_us: int | None
    after: str | None
    limit: int
    signal: str | None = None
    parent: str | None = None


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


def troubled_or_open(connection: Connection, stream: str) -> list[TaskFields]:
    """The run's tasks that have an error, or are open."""
    return list(map(TaskFields._make, connection.rows(_TROUBLED, stream=stream)))


def standings(connection: Connection, streams: list[str]) -> dict[str, tuple[Status, str]]:
    """Each run's status, and the outcome that it is heading for."""
    rows = connection.rows(_STANDINGS, streams=streams)
    return {stream: (status, outcome) for stream, status, outcome in rows}


def plans_and_children(connection: Connection, streams: list[str]) -> dict[str, tuple[str, bool]]:
    """Each run's plan, and whether it has children."""
    return {
        stream: (plan, bool(any_child)) for stream, plan, any_child in connection.rows(_KIN, streams=streams)
    }


def family(connection: Connection, root: str) -> dict[str, str]:
    """The streams of a run and of all its descendants, each with its plan."""
    found: dict[str, str] = {}
    streams = [RUN_PREFIX + root]
    while streams:
        kin = plans_and_children(connection, streams)
        found |= {stream: plan for stream, (plan, _) in kin.items()}
        parents = [
            stream.removeprefix(RUN_PREFIX) for stream, (_, has_children) in kin.items() if has_children
        ]
        streams = [child for (child,) in connection.rows(_CHILDREN, parents=parents)]
    return found


def open_hooks(connection: Connection) -> list[Row]:
    """The stream and the lane of each. Its run may have ended."""
    return connection.rows(_HOOKS)


def with_labels(query: S, labels: Mapping[str, str]) -> tuple[S, ColumnElement[int]]:
    """Also gives the column to order by: in a label's own order, a page of a common one needs no sort."""
    origin = RUNS.c.origin
    for key, value in labels.items():
        label = LABELS.alias()
        query = query.where(label.c.origin == RUNS.c.origin, label.c.key == key, label.c.value == value)
        origin = label.c.origin
    return query, origin


def labelled(connection: Connection, streams: list[str], labels: Mapping[str, str]) -> set[str]:
    """Those of these runs that have all these labels."""
    query = with_labels(select(RUNS.c.stream).where(among(RUNS.c.stream, "streams")), labels)[0]
    return {stream for (stream,) in connection.rows(Statement(query, once=True), streams=streams)}


def search(connection: Connection, plans: Plans, wanted: RunFilter) -> list[RunStatus]:
    """Newest first."""
    query, origin = with_labels(_RUNS, wanted.labels)
    if wanted.signal is not None:
        waiting = select(TASKS.c.stream).where(TASKS.c.awaits == f"signal:{wanted.signal}")
        query = query.where(RUNS.c.stream.in_(in_phase(waiting, "waiting", "waiting_for")))
    if wanted.parent is not None:
        query = query.where(RUNS.c.parent == wanted.parent)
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
    progress: dict[str, dict[int, Progress]] = defaultdict(dict)
    if busy := [run.stream for run in runs if any(task.phase == "running" for task in tasks[run.stream])]:
        for stream, fence, figures in connection.rows(_PROGRESS, streams=busy):
            done, total = from_json(figures)
            progress[stream][fence] = done, total
    hindrances = Hindrances(connection)
    return [
        status_of(
            run,
            tasks[run.stream],
            plans.graph(connection, run.plan),
            in_words(run, tasks[run.stream], _held_up_by(connection, hindrances, run, tasks[run.stream])),
            progress.get(run.stream),
        )
        for run in runs
    ]


def _held_up_by(
    connection: Connection, hindrances: Hindrances, run: RunFields, tasks: list[TaskFields]
) -> list[str]:
    found = list(hindrances.of(tasks))
    if "children:" in (run.awaits, *(task.awaits for task in tasks)):
        for (child,) in connection.rows(_ESCALATED_CHILD, parent=run.stream.removeprefix(RUN_PREFIX)):
            found.append(f"a person to resolve child run {child.removeprefix(RUN_PREFIX)!r}")
    return found
