"""Queries on runs."""

from collections import defaultdict
from collections.abc import Mapping

from pydantic_core import from_json
from sqlalchemy import bindparam, func, select, union_all

from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.projections import agency, finding
from orchestrator.projections.finding import RunFilter, no_such_run, with_labels
from orchestrator.projections.hindrances import Hindrances
from orchestrator.projections.plans import Plans
from orchestrator.projections.rows import RunFields, TaskFields
from orchestrator.projections.status import RunStatus, status_of
from orchestrator.projections.steps import Progress
from orchestrator.projections.waiting import in_words
from orchestrator.rules.state import OPEN_PHASES, Status
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Statement, among, constant, in_phase, indexed
from orchestrator.store.tables import EVENTS, LEASES, RUNS, TASKS

# The version is read from the log's index, which spares a write to the run's row at every step.
_version = select(func.max(EVENTS.c.version)).where(EVENTS.c.stream == RUNS.c.stream).scalar_subquery()
_RUNS = select(RUNS, _version)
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


def labelled(connection: Connection, streams: list[str], labels: Mapping[str, str]) -> set[str]:
    """Those of these runs that have all these labels."""
    query = with_labels(select(RUNS.c.stream).where(among(RUNS.c.stream, "streams")), labels)
    return {stream for (stream,) in connection.rows(Statement(query, once=True), streams=streams)}


def search(connection: Connection, plans: Plans, wanted: RunFilter) -> list[RunStatus]:
    return _statuses(connection, plans, finding.page(connection, _RUNS, wanted))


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
    found = [
        status_of(
            run,
            tasks[run.stream],
            plans.graph(connection, run.plan),
            in_words(run, tasks[run.stream], _held_up_by(connection, hindrances, run, tasks[run.stream])),
            progress.get(run.stream),
        )
        for run in runs
    ]
    with_agents = {
        run.stream: status
        for run, status in zip(runs, found, strict=True)
        if any(
            step.remote and status.steps[step.name].owner
            for step in plans.graph(connection, run.plan).plan.steps
        )
    }
    for stream, claims in agency.claims_for_others(connection, list(with_agents)).items():
        agency.note_claims(with_agents[stream], {task.step: task.fence for task in tasks[stream]}, claims)
    return found


def _held_up_by(
    connection: Connection, hindrances: Hindrances, run: RunFields, tasks: list[TaskFields]
) -> list[str]:
    found = list(hindrances.of(tasks))
    if "children:" in (run.awaits, *(task.awaits for task in tasks)):
        for (child,) in connection.rows(_ESCALATED_CHILD, parent=run.stream.removeprefix(RUN_PREFIX)):
            found.append(f"a person to resolve child run {child.removeprefix(RUN_PREFIX)!r}")
    return found
