"""This module writes the projections: the tables of runs, tasks, labels and so on that queries read.

Each row is a function of its stream's state alone, so rebuilding a table from the log gives the same rows.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic_core import to_json
from sqlalchemy import bindparam, delete, null, true, update

from orchestrator.events.envelope import DECISION_PREFIX, FACT_PREFIX, RUN_PREFIX
from orchestrator.events.types import Payload, ScheduleFired, ScheduleSet
from orchestrator.queries.projection_rows import RunFields, TaskFields
from orchestrator.queries.run_counts import OUTCOMES
from orchestrator.queries.run_status import (
    RunStatus,
    describe_waits,
    question_entry,
    selected_signals,
    status_of,
)
from orchestrator.rules import cron
from orchestrator.rules.lanes import shorten
from orchestrator.rules.state import ChildState, RunState, TaskState, WaitState
from orchestrator.rules.tasks import lane_and_key_of, revoke_at
from orchestrator.rules.waits import BeginWait
from orchestrator.store import label_pair_index
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import Insert, Statement, among, columns_from
from orchestrator.store.tables import LABEL_PAIRS, LABELS, PUBLISHED, REGISTERS, RUN_COUNTS, RUNS, TASKS

_RUNS = Insert(
    RUNS,
    replace=(
        "status",
        "outcome",
        "ended_us",
        "error_step",
        "error",
        "awaits",
        "compacted",
        "unconsumed",
        "spent",
    ),
)
_TASKS = Insert(TASKS, replace=columns_from(TASKS, "phase"))
_LABELS = Insert(LABELS)
_RUN_COUNTS = Insert(RUN_COUNTS, add=OUTCOMES)
_REGISTERS = Insert(REGISTERS, replace=("version", "due_us"))
_PUBLISHED = Insert(PUBLISHED, replace=("value",))
_COMPACTED = Statement(
    update(RUNS).where(among(RUNS.c.stream, "streams")).values(compacted=true(), continued=null())
)
_REPLACE_IN_RUN = Statement(
    update(RUNS)
    .where(RUNS.c.stream == bindparam("of"))
    .values(input=bindparam("new_input"), labels=bindparam("new_labels"), continued=bindparam("version"))
)
_DELETE = {
    table: Statement(delete(table).where(table.c.stream == bindparam("of")))
    for table in (TASKS, LABELS, LABEL_PAIRS)
}
_STREAM_PREFIXES = {"fact": FACT_PREFIX, "decision": DECISION_PREFIX, "entity": RUN_PREFIX}


@dataclass(slots=True)
class Replaced:
    """`Replaced` says which of a run's seldom changing parts its new events have replaced."""

    input: bool = False
    labels: bool = False
    # The run has continued as new, so the rows of its earlier tasks must go.
    tasks: bool = False
    published: dict[str, Any] = field(default_factory=dict)


class RunChange(Protocol):
    """A `RunChange` says which rows of one run its new events have changed. Each row is written only once."""

    id: str
    state: RunState
    origin: int
    is_new: bool
    # Whether the run's own row has changed, and not only the rows of its tasks.
    run_changed: bool
    # The run's outcome before the new events, if it had already ended.
    ended_as: str | None
    changed_tasks: dict[int, TaskState]
    replaced: Replaced | None

    @property
    def tree_origin(self) -> int: ...


def project(connection: Connection, changes: Iterable[RunChange]) -> None:
    """Writes the changed rows of these runs, and updates the counts of ended runs."""
    runs, tasks, labels, ended = [], [], [], defaultdict[str, int](int)
    for change in changes:
        stream, origin, state = change.id, change.origin, change.state
        if change.run_changed:
            runs.append(run_row(stream, origin, state, whole=change.is_new))
            if change.ended_as is not None:
                ended[change.ended_as] -= 1
            if state.ended_us is not None:
                ended[state.outcome] += 1
        if change.replaced is not None:
            _project_replaced(connection, change, change.replaced)
        if change.is_new or (change.replaced is not None and change.replaced.labels):
            labels += label_rows(stream, origin, state)
        tree_origin = change.tree_origin
        for task in change.changed_tasks.values():
            tasks.append(task_row(stream, tree_origin, state, task))
    for statement, rows in ((_RUNS, runs), (_TASKS, tasks), (_LABELS, labels)):
        if rows:
            connection.insert(statement, rows)
    if ended:
        add_run_counts(connection, ended)


def _project_replaced(connection: Connection, change: RunChange, replaced: Replaced) -> None:
    stream, state = change.id, change.state
    if replaced.input or replaced.labels:
        new = {"new_input": _json(state.input), "new_labels": _json(state.labels)}
        connection.send(_REPLACE_IN_RUN, of=stream, version=state.readable_from or None, **new)
    for table, is_replaced in (
        (TASKS, replaced.tasks),
        (LABELS, replaced.labels),
        (LABEL_PAIRS, replaced.labels),
    ):
        if is_replaced:
            connection.send(_DELETE[table], of=stream)
    if replaced.published:
        connection.insert(_PUBLISHED, published_rows(stream, replaced.published))


def published_rows(stream: str, published: Mapping[str, Any]) -> list[Row]:
    """Returns one row for each value that a run has published."""
    return [(stream, shorten(name), _json(value)) for name, value in published.items()]


def add_run_counts(connection: Connection, changes: Mapping[str, int]) -> None:
    """Adds to the stored number of ended runs for each outcome. A change may be negative.

    On PostgreSQL each transaction adds to one of many rows, so that writers seldom wait for each other.
    """
    if any(changes.values()):
        connection.insert(_RUN_COUNTS, [(connection.shard, *(changes.get(name, 0) for name in OUTCOMES))])


def project_compaction(connection: Connection, streams: list[str]) -> None:
    """Marks these runs as compacted (moved to the archive). Workers then read them from their snapshots."""
    connection.send(_COMPACTED, streams=streams)


def project_register(connection: Connection, stream: str, version: int, event: Payload, at_us: int) -> None:
    """Writes the row of a stream, such as a schedule, whose whole state is its latest event, `event`."""
    connection.insert(_REGISTERS, [register_row(stream, version, event, at_us)])


def register_row(stream: str, version: int, event: Payload, at_us: int) -> Row:
    """Returns the row of a stream whose latest event holds its whole state.

    The row of a schedule includes the time at which it next fires.
    """
    if isinstance(event, ScheduleSet | ScheduleFired):
        return stream, version, cron.next_after(event.cron, event.timezone, at_us)
    return stream, version, None


def label_rows(stream: str, origin: int, state: RunState) -> list[Row]:
    """Returns one row for each of a run's labels."""
    return [(key, value, origin, stream) for key, value in state.labels.items()]


def label_pair_rows(stream: str, origin: int, state: RunState) -> list[Row]:
    """Returns the index rows for pairs of a run's labels, which speed up a search by two labels.

    A database trigger derives the same rows from those of `label_rows`.
    """
    return [
        (*pair, origin, stream)
        for pair in sorted(label_pair_index.pairs(state.graph.plan.saga, state.labels))
    ]


def run_row(stream: str, origin: int, state: RunState, *, whole: bool = True) -> Row:
    """Returns a run's row in the `runs` table.

    Unless `whole` is true, it omits the input and labels, which an existing row keeps.
    """
    return (
        origin,
        stream,
        state.graph.plan.saga,
        state.graph.digest,
        state.status,
        state.outcome,
        state.created_us,
        state.ended_us,
        state.error_step,
        state.error and _json(state.error),
        _run_awaits(state) if state.gated or state.awaited_children else None,
        state.lineage and state.lineage.parent,
        int(state.compacted_version == state.version),
        _json(state.labels) if whole and state.labels else "{}",
        _json(state.input) if whole else "",
        _json(state.unconsumed) if state.unconsumed else None,
        state.readable_from or None,
        _json(state.budget) if state.budget else None,
        _json(state.spent) if state.spent else None,
    )


def task_row(stream: str, origin: int, state: RunState, task: TaskState) -> Row:
    """Returns a task's row. `origin` is the position of the first event of the task's root run."""
    due_us, revoke_us, wait, is_open = task.due_us, None, task.wait, task.id in state.open
    lane, key = lane_and_key_of(task) if is_open else (None, None)
    if task.phase == "running" and due_us is not None:
        revoke_us = revoke_at(state, task)
        due_us = min(due_us, revoke_us or due_us)
    return (
        stream,
        task.id,
        task.node.name,
        task.role,
        task.index,
        task.urgency,
        origin,
        task.phase,
        task.rank if is_open else 0,
        lane,
        key,
        task.since_us if is_open else 0,
        due_us,
        revoke_us,
        task.attempts,
        task.fence,
        task.owner,
        int(task.disputed),
        wait and _task_awaits(wait),
        task.escalation,
        task.error and _json(task.error),
        None if task.result is None else _json(task.result),
    )


def status_of_state(state: RunState) -> RunStatus:
    """Returns the status of a run in memory, built from its rows just as a query would build it."""
    stream = RUN_PREFIX + state.id
    run = RunFields._make((*run_row(stream, 0, state), state.version))
    tasks = [TaskFields._make(task_row(stream, 0, state, task)) for task in state.tasks.values()]
    return status_of(run, tasks, state.graph, describe_waits(run, tasks))


def awaited_stream(wait: WaitState | BeginWait) -> str:
    """Returns the stream of the shared fact, group decision or entity's run that a task waits for."""
    return f"{_STREAM_PREFIXES[wait.kind]}{wait.topic}"


def awaits_entry(stream: str, after_version: int) -> str:
    """Returns the indexed `awaits` column of a task that waits for `stream` to pass `after_version`.

    The entries for one stream form one range of the index, in order of version. Each includes the length of
    the stream's name, which keeps two streams apart when one name begins with the other.
    """
    kind, _, name = stream.partition(":")
    return f"{kind}:{len(name)}:{name}:{after_version:010}"


def _task_awaits(wait: WaitState) -> str:
    if wait.topic is not None:
        return awaits_entry(awaited_stream(wait), wait.after_version)
    if wait.question is not None:
        return question_entry(wait.since_us, wait.version)
    if wait.signals:
        return f"signal:{wait.signals[0]}" if len(wait.signals) == 1 else selected_signals(wait.signals)
    if wait.kind == "sleep":
        return f"sleep:{wait.name}"
    return "children:" if any(type(each) is ChildState for each in wait.members) else "calls:"


def _run_awaits(state: RunState) -> str | None:
    if state.gated and state.source is not None and state.source.entity is not None:
        return None if state.open else "entity:"
    if state.gated:
        return "turn:" if state.undoing else "siblings:"
    return "children:" if state.ended_us is None and len(state.open) == state.open_hooks else None


def _json(value: Any) -> str:
    return to_json(value).decode()
