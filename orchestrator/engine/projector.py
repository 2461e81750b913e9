"""The only writer of projections. A row is a function of its stream's state, so a replay gives the same."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

from pydantic_core import to_json
from sqlalchemy import bindparam, delete, true, update

from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.coordination.markers.rules import MarkerState
from orchestrator.events.envelope import DECISION_PREFIX, MARKER_PREFIX, RUN_PREFIX
from orchestrator.events.types import Payload, ScheduleFired, ScheduleSet
from orchestrator.queries import run_counts
from orchestrator.queries.waiting_tasks import awaits
from orchestrator.rules import cron, priority
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.tasks import revoke_at
from orchestrator.store import label_pairs
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Insert, Statement, among, columns_from
from orchestrator.store.tables import DECISIONS, LABELS, REGISTERS, RUNS, STAKES, TASKS

_RUNS = Insert(
    RUNS,
    replace=("status", "outcome", "ended_us", "error_step", "error", "awaits", "compacted", "unconsumed"),
)
_TASKS = Insert(TASKS, replace=columns_from(TASKS, "phase"))
_LABELS = Insert(LABELS)
_REGISTERS = Insert(REGISTERS, replace=("version", "due_us"))
_DECISIONS = Insert(DECISIONS, replace=columns_from(DECISIONS, "state"))
_STAKES = Insert(STAKES, replace=columns_from(STAKES, "until_us"))
_DROP_STAKE = Statement(
    delete(STAKES).where(STAKES.c.stream == bindparam("marker"), STAKES.c.sequence == bindparam("number"))
)
_COMPACTED = Statement(update(RUNS).where(among(RUNS.c.stream, "streams")).values(compacted=true()))


class RunChange(Protocol):
    """What new events did to one run. Only its last state is written, however many there were."""

    id: str
    state: RunState
    origin: int
    is_new: bool
    run_changed: bool
    # How it had ended before these events, if it had.
    ended_as: str | None
    changed_tasks: dict[int, TaskState]

    @property
    def place(self) -> int: ...


def project(connection: Connection, changes: Iterable[RunChange]) -> None:
    runs, tasks, labels, ended = [], [], [], defaultdict[str, int](int)
    for change in changes:
        stream, origin, state = change.id, change.origin, change.state
        if change.run_changed:
            runs.append(run_row(stream, origin, state, whole=change.is_new))
            if change.ended_as is not None:
                ended[change.ended_as] -= 1
            if state.ended_us is not None:
                ended[state.outcome] += 1
        if change.is_new:
            labels += label_rows(stream, origin, state)
        for task in change.changed_tasks.values():
            tasks.append(task_row(stream, change.place, state, task))
    for statement, rows in ((_RUNS, runs), (_TASKS, tasks), (_LABELS, labels)):
        if rows:
            connection.insert(statement, rows)
    if ended:
        run_counts.add(connection, ended)


def project_compaction(connection: Connection, streams: list[str]) -> None:
    """Each has only its first event and a snapshot left, which changes nothing else in its rows."""
    connection.send(_COMPACTED, streams=streams)


def project_register(connection: Connection, stream: str, version: int, event: Payload, at_us: int) -> None:
    connection.insert(_REGISTERS, [register_row(stream, version, event, at_us)])


def project_decision(connection: Connection, state: DecisionState) -> None:
    connection.insert(_DECISIONS, [decision_row(state)])


def project_marker(connection: Connection, before: MarkerState, after: MarkerState) -> None:
    stream, had = MARKER_PREFIX + after.key, set(before.stakes.values())
    for sequence in {each.sequence for each in had} - {each.sequence for each in after.stakes.values()}:
        connection.send(_DROP_STAKE, marker=stream, number=sequence)
    connection.insert(_STAKES, [(stream, *stake) for stake in after.stakes.values() if stake not in had])


def register_row(stream: str, version: int, event: Payload, at_us: int) -> Row:
    """A sweep looks at a schedule when it is next due."""
    if isinstance(event, ScheduleSet | ScheduleFired):
        return stream, version, cron.next_after(event.cron, event.timezone, at_us)
    return stream, version, None


def decision_row(state: DecisionState) -> Row:
    stream, run = DECISION_PREFIX + state.id, state.opening.run and RUN_PREFIX + state.opening.run
    standing = state.phase, state.since_us, state.due_us, state.escalation
    return stream, state.kind, run, state.opening.step, *standing


def label_rows(stream: str, origin: int, state: RunState) -> list[Row]:
    return [(key, value, origin, stream) for key, value in state.labels.items()]


def label_pair_rows(stream: str, origin: int, state: RunState) -> list[Row]:
    """The rows that the database's trigger adds to those of the labels."""
    return [
        (*pair, origin, stream) for pair in sorted(label_pairs.pairs(state.graph.plan.saga, state.labels))
    ]


def run_row(stream: str, origin: int, state: RunState, *, whole: bool = True) -> Row:
    """A row that exists keeps its input, so that need not be written out again."""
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
        _run_awaits(state) if state.gated or state.awaited else None,
        state.lineage and state.lineage.parent,
        int(state.cleared_at == state.version),
        _json(state.labels) if whole and state.labels else "{}",
        _json(state.input) if whole else "",
        _json(state.unconsumed) if state.unconsumed else None,
    )


def task_row(stream: str, origin: int, state: RunState, task: TaskState) -> Row:
    due_us, revoke_us, wait, is_open = task.due_us, None, task.wait, task.id in state.open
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
        priority.lane_of(task) if is_open else None,
        priority.key_of(task) if is_open else None,
        task.since_us if is_open else 0,
        due_us,
        revoke_us,
        task.attempts,
        task.fence,
        task.owner,
        int(task.disputed),
        wait and awaits(wait),
        task.escalation,
        task.error and _json(task.error),
        None if task.result is None else _json(task.result),
    )


def _run_awaits(state: RunState) -> str | None:
    if state.gated:
        return "turn:" if state.undoing else "siblings:"
    return "children:" if state.ended_us is None and len(state.open) == state.open_hooks else None


def _json(value: Any) -> str:
    return to_json(value).decode()
