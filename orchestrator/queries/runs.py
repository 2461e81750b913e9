"""This module reads runs from the projection tables: their statuses, their child runs, and pages of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json
from sqlalchemy import BigInteger, bindparam, func, literal_column, select, text, tuple_, union_all

from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import RunStarted
from orchestrator.queries import delegated_claims, run_search
from orchestrator.queries.claim_blockers import ExternalBlockers
from orchestrator.queries.projection_rows import RunFields, TaskFields
from orchestrator.queries.run_search import RunFilter, no_such_run, with_labels
from orchestrator.queries.run_status import Progress, RunStatus, describe_waits, status_of
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.lanes import shorten
from orchestrator.rules.state import OPEN_PHASES, OPEN_STATUSES, Status
from orchestrator.saga import codec_metadata
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import Query, Statement, among, constant, in_phase, indexed
from orchestrator.store.tables import EVENTS, LEASES, PUBLISHED, RUNS, TASKS, UNCOMPACTED

_ENDED_PAGE = 500
_RERUN_PAGE = 1_000
_STARTED_PAGE = 5_000


class BriefStatus(NamedTuple):
    """A `BriefStatus` is a run's status, and the outcome that the run is heading for."""

    status: Status
    outcome: str


class EndedRun(NamedTuple):
    """An `EndedRun` is a run that has ended and has not been compacted (moved to the archive).

    `is_final` is true if no parent can undo the run any more, because it has no parent or the parent is
    compacted.
    """

    ended_us: int
    origin: int
    stream: str
    status: str
    is_final: bool


class RunLifetime(NamedTuple):
    """A `RunLifetime` says where in the log a run began (`origin`), and when and how the run ended."""

    origin: int
    stream: str
    plan: str
    status: str
    ended_us: int | None
    compacted: bool


# The version is read from the log's index, which saves a write to the run's row at every step.
_version = select(func.max(EVENTS.c.version)).where(EVENTS.c.stream == RUNS.c.stream).scalar_subquery()
_RUNS = select(RUNS, _version)
_BY_STREAM = Statement(indexed(_RUNS, RUNS, "by_stream").where(among(RUNS.c.stream, "streams")))
_TASKS = Query(
    TaskFields, select(TASKS).where(among(TASKS.c.stream, "streams")).order_by(TASKS.c.stream, TASKS.c.task)
)
_FAILED_OR_OPEN = Query(
    TaskFields,
    select(TASKS)
    .where(TASKS.c.stream == bindparam("stream"), TASKS.c.error.is_not(None) | TASKS.c.lane.is_not(None))
    .order_by(TASKS.c.task),
)
_BRIEF_STATUSES = Statement(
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
_PLANS_AND_CHILDREN = Statement(
    select(RUNS.c.stream, RUNS.c.plan, _has_child).where(among(RUNS.c.stream, "streams"))
)
_CHILDREN = Statement(
    indexed(select(RUNS.c.stream), RUNS, "by_parent").where(
        RUNS.c.parent.is_not(None), among(RUNS.c.parent, "parents")
    )
)
_hooks = select(TASKS.c.stream, TASKS.c.lane).where(TASKS.c.role == constant("hook"))
_HOOKS = Statement(union_all(*(in_phase(_hooks, phase) for phase in OPEN_PHASES)))
_parent = RUNS.alias("above")
_has_compacted_parent = (
    select(literal_column("1"))
    .where(_parent.c.stream == constant(RUN_PREFIX).concat(RUNS.c.parent), _parent.c.compacted)
    .exists()
)
_end_order = RUNS.c.ended_us, RUNS.c.origin
_after = bindparam("ended_us", type_=BigInteger), bindparam("origin", type_=BigInteger)
_NEXT_ENDED = Query(
    EndedRun,
    indexed(
        select(*_end_order, RUNS.c.stream, RUNS.c.status, RUNS.c.parent.is_(None) | _has_compacted_parent),
        RUNS,
        "uncompacted",
    )
    .where(text(UNCOMPACTED), tuple_(*_end_order) > tuple_(*_after), RUNS.c.ended_us <= bindparam("until_us"))
    .order_by(*_end_order)
    .limit(_ENDED_PAGE),
)
_STARTED_BY = Query(
    RunLifetime,
    select(*(RUNS.c[name] for name in RunLifetime._fields))
    .where(RUNS.c.origin > bindparam("after"), RUNS.c.created_us <= bindparam("at_us"))
    .order_by(RUNS.c.origin)
    .limit(_STARTED_PAGE),
)
_OLDEST = Statement(select(func.min(RUNS.c.origin)).where(among(RUNS.c.stream, "streams")))
_RERUNS = Statement(
    select(RUNS.c.status, EVENTS)
    .join_from(RUNS, EVENTS, EVENTS.c.position == RUNS.c.origin)
    .where(RUNS.c.origin > bindparam("after"), EVENTS.c.data.like(bindparam("pattern")))
    .order_by(RUNS.c.origin)
    .limit(_RERUN_PAGE)
)
_PUBLISHED = Statement(
    select(PUBLISHED.c.value).where(
        PUBLISHED.c.stream == bindparam("stream"), PUBLISHED.c.name == bindparam("name")
    )
)
_ALL_PUBLISHED = Statement(
    select(PUBLISHED.c.name, PUBLISHED.c.value)
    .where(PUBLISHED.c.stream == bindparam("stream"))
    .order_by(PUBLISHED.c.name)
)
_CLAIM = Statement(
    select(TASKS.c.phase, TASKS.c.fence, TASKS.c.revoke_us, RUNS.c.outcome)
    .join_from(TASKS, RUNS, RUNS.c.stream == TASKS.c.stream)
    .where(TASKS.c.stream == bindparam("stream"), TASKS.c.task == bindparam("task"))
)


def status(connection: Connection, plans: Plans, stream: str) -> RunStatus:
    """Returns one run's status. Raises `NotFound` if the run does not exist."""
    found = of_streams(connection, plans, [stream])
    if not found:
        raise no_such_run(stream)
    return found[0]


def of_streams(connection: Connection, plans: Plans, streams: list[str]) -> list[RunStatus]:
    """Returns the statuses of those of the runs that exist, in no particular order."""
    return _statuses(connection, plans, connection.rows(_BY_STREAM, streams=streams))


def failed_or_open_tasks(connection: Connection, stream: str) -> list[TaskFields]:
    """Returns the run's tasks that have an error or are open."""
    return connection.fetch(_FAILED_OR_OPEN, stream=stream)


def brief_statuses(connection: Connection, streams: list[str]) -> dict[str, BriefStatus]:
    """Returns the status and outcome of each run that exists, by stream, without reading its tasks."""
    rows = connection.rows(_BRIEF_STATUSES, streams=streams)
    return {stream: BriefStatus(status, outcome) for stream, status, outcome in rows}


def plans_and_children(connection: Connection, streams: list[str]) -> dict[str, tuple[str, bool]]:
    """Returns the hash of each run's saga plan, and whether the run has child runs, by stream."""
    return {
        stream: (plan, bool(any_child))
        for stream, plan, any_child in connection.rows(_PLANS_AND_CHILDREN, streams=streams)
    }


def run_tree(connection: Connection, root: str) -> dict[str, str]:
    """Returns the streams of a run and of all its descendants, each with the hash of its saga plan."""
    found: dict[str, str] = {}
    streams = [RUN_PREFIX + root]
    while streams:
        level = plans_and_children(connection, streams)
        found |= {stream: plan for stream, (plan, _) in level.items()}
        parents = [
            stream.removeprefix(RUN_PREFIX) for stream, (_, has_children) in level.items() if has_children
        ]
        streams = [child for (child,) in connection.rows(_CHILDREN, parents=parents)]
    return found


def open_hooks(connection: Connection) -> list[Row]:
    """Returns the stream and lane (part of a queue) of each unfinished task that runs a saga's hook.

    A hook is called when a run ends or escalates, so the task's run may already have ended.
    """
    return connection.rows(_HOOKS)


def labelled(connection: Connection, streams: list[str], labels: Mapping[str, str]) -> set[str]:
    """Returns those of the streams whose runs have all the given labels."""
    query = with_labels(select(RUNS.c.stream).where(among(RUNS.c.stream, "streams")), labels)
    return {stream for (stream,) in connection.rows(Statement(query, once=True), streams=streams)}


def search(connection: Connection, plans: Plans, wanted: RunFilter) -> list[RunStatus]:
    """Returns the statuses of one page of the runs that match the filter, newest first."""
    return _statuses(connection, plans, run_search.page(connection, _RUNS, wanted))


def _statuses(connection: Connection, plans: Plans, rows: list[Row]) -> list[RunStatus]:
    runs = list(map(RunFields._make, rows))
    tasks: dict[str, list[TaskFields]] = defaultdict(list)
    for task in connection.fetch(_TASKS, streams=[run.stream for run in runs]):
        tasks[task.stream].append(task)
    progress: dict[str, dict[int, Progress]] = defaultdict(dict)
    if running := [run.stream for run in runs if any(task.phase == "running" for task in tasks[run.stream])]:
        for stream, fence, reported in connection.rows(_PROGRESS, streams=running):
            done, total = from_json(reported)
            progress[stream][fence] = done, total
    blockers = ExternalBlockers(connection)
    found = [
        status_of(
            run,
            tasks[run.stream],
            plans.graph(connection, run.plan),
            describe_waits(
                run, tasks[run.stream], _external_blockers(connection, blockers, run, tasks[run.stream])
            ),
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
    for stream, claims in delegated_claims.delegation_events(connection, list(with_agents)).items():
        delegated_claims.fill_via(
            with_agents[stream], {task.step: task.fence for task in tasks[stream]}, claims
        )
    return found


def _external_blockers(
    connection: Connection, blockers: ExternalBlockers, run: RunFields, tasks: list[TaskFields]
) -> list[str]:
    """Describes what delays a run but is not in its own events, such as an escalated child run."""
    found = list(blockers.of(tasks))
    if "children:" in (run.awaits, *(task.awaits for task in tasks)):
        for (child,) in connection.rows(_ESCALATED_CHILD, parent=run.stream.removeprefix(RUN_PREFIX)):
            found.append(f"an operator to resolve child run {child.removeprefix(RUN_PREFIX)!r}")
    return found


def ended_after(connection: Connection, last: EndedRun | None, until_us: int) -> list[EndedRun]:
    """Returns the page after `last` of the unarchived runs that ended by `until_us`, oldest first."""
    ended_us, origin = (-1, 0) if last is None else (last.ended_us, last.origin)
    return connection.fetch(_NEXT_ENDED, ended_us=ended_us, origin=origin, until_us=until_us)


def started_by(connection: Connection, at_us: int, after: int) -> list[RunLifetime]:
    """Returns a page of the runs that started by `at_us`, beginning after the log position `after`."""
    return connection.fetch(_STARTED_BY, at_us=at_us, after=after)


def already_rerun(connection: Connection, ids: Sequence[str]) -> set[str]:
    """Returns the ids of the runs that have been rerun, and of the reruns that are open or completed.

    A rerun is a new run that repeats an earlier one. The search begins at the oldest run among `ids`. It
    reads each run's first event, which alone marks a rerun, and which stays in the log when a run is
    archived.
    """
    [(oldest,)] = connection.rows(_OLDEST, streams=[RUN_PREFIX + run for run in ids])
    if oldest is None:
        return set()
    found, after = set[str](), oldest - 1
    while rows := connection.rows(_RERUNS, after=after, pattern='%"rerun_of"%'):
        for status, *columns in rows:
            event = decode(record := Record._make(columns))
            if isinstance(event, RunStarted) and event.rerun_of is not None:
                found.add(event.rerun_of)
                if status in (*OPEN_STATUSES, "completed"):
                    found.add(record.stream.removeprefix(RUN_PREFIX))
        after = record.position
    return found


def published(connection: Connection, stream: str, name: str) -> list[Any]:
    """Returns a list of the one value that the run has last published under this name, or an empty list."""
    return [from_json(value) for (value,) in connection.rows(_PUBLISHED, stream=stream, name=shorten(name))]


def all_published(connection: Connection, stream: str) -> dict[str, Any]:
    """Returns the latest value that the run has published under each name, as plain JSON."""
    rows = connection.rows(_ALL_PUBLISHED, stream=stream)
    return {name: codec_metadata.remove(from_json(value)) for name, value in rows}


def claim_is_current(
    connection: Connection, stream: str, task: int, fence: int, *, stops: bool, has_timeout: bool
) -> bool:
    """Checks cheaply that the worker which claimed a task may still begin new work for it.

    False is not final: the caller must then consult the run's full state. `stops` says whether this task must
    stop when its run is being undone. `has_timeout` says that only a timeout can set its time to stop.
    """
    for phase, current_fence, revoke_us, outcome in connection.rows(_CLAIM, stream=stream, task=task):
        is_held = (phase, current_fence) == ("running", fence) and (
            not revoke_us or (has_timeout and connection.now_us() < revoke_us)
        )
        return is_held and (outcome == "completed" or not stops)
    return False
