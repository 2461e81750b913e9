"""A quick look at whether a claim's holder may begin something new.

MERGED: Finds the runs that have been rerun. Only a rerun's first event says so, and compaction keeps that.

MERGED: When each run began and ended.

MERGED: Finds the ended runs that have not been compacted, oldest first.

MERGED: Queries on runs.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic_core import from_json
from sqlalchemy import BigInteger, bindparam, func, literal_column, select, text, tuple_, union_all

from orchestrator.events.catalog import decode
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import RunStarted
from orchestrator.queries import delegation, run_search
from orchestrator.queries.blockers import ExternalBlockers
from orchestrator.queries.plans import Plans
from orchestrator.queries.rows import RunFields, TaskFields
from orchestrator.queries.run_search import RunFilter, no_such_run, with_labels
from orchestrator.queries.run_status import Progress, RunStatus, in_words, status_of
from orchestrator.rules.state import OPEN_PHASES, OPEN_STATUSES, Status
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Statement, among, constant, in_phase, indexed
from orchestrator.store.tables import EVENTS, LEASES, RUNS, TASKS, UNCOMPACTED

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
    return _statuses(connection, plans, run_search.page(connection, _RUNS, wanted))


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
    hindrances = ExternalBlockers(connection)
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
    for stream, claims in delegation.claims_for_others(connection, list(with_agents)).items():
        delegation.note_claims(with_agents[stream], {task.step: task.fence for task in tasks[stream]}, claims)
    return found


def _held_up_by(
    connection: Connection, hindrances: ExternalBlockers, run: RunFields, tasks: list[TaskFields]
) -> list[str]:
    found = list(hindrances.of(tasks))
    if "children:" in (run.awaits, *(task.awaits for task in tasks)):
        for (child,) in connection.rows(_ESCALATED_CHILD, parent=run.stream.removeprefix(RUN_PREFIX)):
            found.append(f"a person to resolve child run {child.removeprefix(RUN_PREFIX)!r}")
    return found


_ENDED_PAGE = 500
_parent = RUNS.alias("above")
_has_compacted_parent = (
    select(literal_column("1"))
    .where(_parent.c.stream == constant(RUN_PREFIX).concat(RUNS.c.parent), _parent.c.compacted)
    .exists()
)
_ORDER = RUNS.c.ended_us, RUNS.c.origin
_after = bindparam("ended_us", type_=BigInteger), bindparam("origin", type_=BigInteger)
_NEXT = Statement(
    indexed(
        select(*_ORDER, RUNS.c.stream, RUNS.c.status, RUNS.c.parent.is_(None) | _has_compacted_parent),
        RUNS,
        "uncompacted",
    )
    .where(text(UNCOMPACTED), tuple_(*_ORDER) > tuple_(*_after), RUNS.c.ended_us <= bindparam("until_us"))
    .order_by(*_ORDER)
    .limit(_ENDED_PAGE)
)


class Ended(NamedTuple):
    """`is_free`: it has no parent, or one that is compacted, and so can never undo it."""

    ended_us: int
    origin: int
    stream: str
    status: str
    is_free: bool


def ended_after(connection: Connection, last: Ended | None, until_us: int) -> list[Ended]:
    ended_us, origin = (-1, 0) if last is None else last[:2]
    return list(map(Ended._make, connection.rows(_NEXT, ended_us=ended_us, origin=origin, until_us=until_us)))


class Lifetime(NamedTuple):
    origin: int
    stream: str
    plan: str
    status: str
    ended_us: int | None
    compacted: bool


_BEGUN = Statement(
    select(*(RUNS.c[name] for name in Lifetime._fields))
    .where(RUNS.c.origin > bindparam("after"), RUNS.c.created_us <= bindparam("at_us"))
    .order_by(RUNS.c.origin)
    .limit(5_000)
)


def begun_by(connection: Connection, at_us: int, after: int) -> list[Lifetime]:
    """A page of them, after this origin."""
    return list(map(Lifetime._make, connection.rows(_BEGUN, at_us=at_us, after=after)))


_PAGE = 1_000
_OLDEST = Statement(select(func.min(RUNS.c.origin)).where(among(RUNS.c.stream, "streams")))
_RERUNS = Statement(
    select(RUNS.c.status, EVENTS)
    .join_from(RUNS, EVENTS, EVENTS.c.position == RUNS.c.origin)
    .where(RUNS.c.origin > bindparam("after"), EVENTS.c.data.like(bindparam("pattern")))
    .order_by(RUNS.c.origin)
    .limit(_PAGE)
)


def already_rerun(connection: Connection, ids: Sequence[str]) -> set[str]:
    """The runs that have a rerun, and the reruns that are open or completed, from the oldest of these on."""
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


_CLAIM = Statement(
    select(TASKS.c.phase, TASKS.c.fence, TASKS.c.revoke_us, RUNS.c.outcome)
    .join_from(TASKS, RUNS, RUNS.c.stream == TASKS.c.stream)
    .where(TASKS.c.stream == bindparam("stream"), TASKS.c.task == bindparam("task"))
)


def claim_is_current(connection: Connection, stream: str, task: int, fence: int, *, stops: bool) -> bool:
    """If not, the run's own state must tell. `stops`: an undo of the run stops this task."""
    for phase, holder, revoke_us, outcome in connection.rows(_CLAIM, stream=stream, task=task):
        is_held = (phase, holder) == ("running", fence) and (not revoke_us or connection.now_us() < revoke_us)
        return is_held and (outcome == "completed" or not stops)
    return False
