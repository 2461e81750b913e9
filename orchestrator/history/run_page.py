"""All that the console shows of one run at one point, from one pass through its events.

MERGED: A run's attempts by worker, for drawing: each of a few, and the density of many.
"""

from collections import defaultdict
from itertools import accumulate, groupby
from typing import Any

from orchestrator.app.escalations import id_of
from orchestrator.durations import to_datetime
from orchestrator.engine.projector import task_row
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import RUN_PREFIX, Record, present
from orchestrator.history.explain import RunHistory
from orchestrator.history.replay import Point
from orchestrator.history.sources import Sources
from orchestrator.history.timeline import Interval
from orchestrator.limits import storable
from orchestrator.queries import delegation, runs
from orchestrator.queries.rows import TaskFields
from orchestrator.queries.run_status import ErrorInfo, RunStatus, StepStatus, item_phases, status_of_state
from orchestrator.rules.common import task_name
from orchestrator.rules.escalations import WHY, open_actions
from orchestrator.rules.graph import Node
from orchestrator.rules.state import RunState
from orchestrator.text import shown, signed

_MAX_WORKERS = 16
_MAX_ATTEMPTS = 100
_MAX_ROWS = 8
_BANDS = 120


def by_worker(attempts: list[Interval], state: RunState, now_us: int) -> dict[str, Any]:
    """Places and widths are shares of `seconds`, which run from the first claim."""
    first_us = min((each.start_us for each in attempts), default=state.created_us)
    last_us = max((each.end_us for each in attempts), default=first_us)
    length_us = max(max(last_us, now_us if state.ended_us is None else state.ended_us) - first_us, 1)
    lanes: dict[str | None, list[Interval]] = defaultdict(list)
    for each in attempts:
        worker = each.worker and signed(each.worker, each.via)
        has_room = worker in lanes or len(lanes) < _MAX_WORKERS
        lanes[worker if has_room else None].append(each)
    return {
        "waited": (first_us - state.created_us) / 1e6,
        "seconds": length_us / 1e6,
        "lanes": [_lane(worker, own, first_us, length_us) for worker, own in lanes.items()],
    }


def _lane(worker: str | None, attempts: list[Interval], start_us: int, length_us: int) -> dict[str, Any]:
    """`worker` is None for all those who have no lane of their own."""
    shares = [
        (min(max((each.start_us - start_us) / length_us, 0), 1), each.length_us / length_us)
        for each in attempts
    ]
    lane = {
        "worker": worker,
        "count": len(attempts),
        "failed": sum(each.has_failed for each in attempts),
    }
    if len(attempts) <= _MAX_ATTEMPTS and (rows := _rows(attempts)):
        return lane | {"attempts": list(map(_attempt, attempts, shares, rows))}
    return lane | {"bands": _bands(attempts, shares)}


def _rows(attempts: list[Interval]) -> list[int] | None:
    """A row for each, so that none overlap. None if that would take too many."""
    ends: list[int] = []
    rows = []
    for each in attempts:
        rows.append(
            row := next((row for row, end_us in enumerate(ends) if end_us <= each.start_us), len(ends))
        )
        ends[row : row + 1] = [each.end_us]
    return rows if len(ends) <= _MAX_ROWS else None


def _attempt(each: Interval, share: tuple[float, float], row: int) -> dict[str, Any]:
    task = each.task
    return {
        "step": task.node.name,
        "what": task_name(task.node.name, task.role, task.index),
        "attempt": each.attempt,
        "outcome": each.outcome,
        "look": _look(each),
        "seconds": each.length_us / 1e6,
        "left": share[0],
        "width": share[1],
        "row": row,
    }


def _look(each: Interval) -> str:
    if each.has_failed:
        return "failed"
    if each.task.role == "undo":
        return "compensated" if each.outcome else "compensating"
    return {None: "running", "completed": "completed"}.get(each.outcome, "waiting")


def _bands(attempts: list[Interval], shares: list[tuple[float, float]]) -> dict[str, list[int]]:
    """By look: how many attempts touch each band of the time."""
    changes: dict[str, list[int]] = defaultdict(lambda: [0] * (_BANDS + 1))
    for each, (left, width) in zip(attempts, shares, strict=True):
        own = changes[_look(each)]
        own[min(int(left * _BANDS), _BANDS - 1)] += 1
        own[min(int((left + width) * _BANDS) + 1, _BANDS)] -= 1
    return {look: list(accumulate(own))[:-1] for look, own in changes.items()}


_VALUE_CHARS = 4_000
# Shared among the steps' results and errors.
_ALL_VALUE_CHARS = 300_000
_EVENTS_BEFORE, _EVENTS_AFTER = 24, 8
_MAX_MARKS = 80
_MAX_LISTED = 20
_MAX_DECISIONS = 5
_MAX_STRETCHES = 2_000
# The stored status is read too, for the progress of a run with no more tasks than this.
_FEW_TASKS = 2_000
_MARKED = {
    "TaskFailed": "failed",
    "LeaseExpired": "failed",
    "UndoStarted": "compensating",
    "TaskEscalated": "escalated",
    "EscalationResolved": "escalated",
}
_IN_COLUMNS = "task", "step", "compensation", "role", "index"


def picture(sources: Sources, run_id: str, version: int | None) -> dict[str, Any]:
    reading = RunHistory(sources, stream := RUN_PREFIX + run_id, Point(version))
    state, history, explanation = reading.state, reading.history, reading.explanation()
    status, at = status_of_state(state), state.version
    if at == len(history) and state.open and len(state.tasks) <= _FEW_TASKS:
        stored = sources.database.read(lambda connection: runs.one(connection, sources.plans, stream))
        status = stored if stored.version == at else status
    delegation.note_claims(status, delegation.fences_of(state), history[:at])
    marked = [(each.version, _MARKED[each.type]) for each in history if each.type in _MARKED]
    return {
        **{
            name: getattr(status, name)
            for name in ("id", "saga", "saga_version", "status", "version", "labels")
        },
        **{name: getattr(status, name) for name in ("parent", "created_at", "ended_at", "waiting_for")},
        "latest": len(history),
        "now": to_datetime(reading.now_us),
        "input": shown(status.input, _VALUE_CHARS),
        "can_cancel": state.ended_us is None and not (state.undoing or state.pivots),
        "signals": list(state.listeners)[:_MAX_LISTED],
        "decisions": _awaited_decisions(state),
        "children": len(state.children),
        "steps": _steps(state, status),
        "escalations": [_escalation(state, each) for each in list(state.escalations)[:_MAX_LISTED]],
        "more_escalations": max(len(state.escalations) - _MAX_LISTED, 0),
        "causes": explanation.causes,
        "waiting": explanation.waiting,
        "seconds": explanation.seconds,
        "timeline": by_worker(reading.timeline.attempts(reading.now_us), state, reading.now_us),
        "events": list(map(_event, history[max(at - _EVENTS_BEFORE, 0) : at + _EVENTS_AFTER])),
        "marks": marked[:: -(-len(marked) // _MAX_MARKS) or 1],
    }


def _awaited_decisions(state: RunState) -> list[str]:
    waits = (task.wait for task in state.tasks.values() if task.phase == "waiting")
    return sorted({wait.topic or "" for wait in waits if wait and wait.kind == "decision"})[:_MAX_DECISIONS]


def _steps(state: RunState, status: RunStatus) -> list[dict[str, Any]]:
    nodes, items = state.graph.nodes, defaultdict[str, list[TaskFields]](list)
    most = min(max(_ALL_VALUE_CHARS // len(nodes), 100), _VALUE_CHARS)
    for task in state.tasks.values():
        if task.index is not None:
            items[task.node.name].append(TaskFields._make(task_row("", 0, state, task)))
    return [
        _step(node, status.steps[name], most)
        | {"after": [nodes[each].index for each in node.after], "strip": _strip(items.get(name, []))}
        for name, node in nodes.items()
    ]


def _step(node: Node, step: StepStatus, most: int) -> dict[str, Any]:
    return {
        **{
            name: getattr(step, name)
            for name in ("status", "attempts", "owner", "via", "items", "progress", "disputed")
        },
        "name": node.name,
        "queue": node.plan.do.queue,
        "pivot": node.plan.pivot,
        "remote": node.plan.remote,
        "has_undo": node.plan.undo is not None,
        "result": None if step.result is None else shown(step.result, most),
        "error": step.error and _cut(step.error, most),
    }


def _cut(error: ErrorInfo, most: int) -> ErrorInfo:
    traceback = error.traceback and storable(error.traceback, most)
    return ErrorInfo(error.type, storable(error.message, most), error.step, traceback)


def _strip(tasks: list[TaskFields]) -> list[tuple[str, int]]:
    """The items' statuses in order, as stretches. Where they are too mixed to draw so, the counts serve."""
    stretches: list[tuple[str, int]] = [
        (phase, len(list(alike))) for phase, alike in groupby(item_phases(tasks))
    ]
    return stretches if len(stretches) <= _MAX_STRETCHES else []


def _escalation(state: RunState, version: int) -> dict[str, Any]:
    task, why = state.escalations[version]
    return {
        "id": id_of((RUN_PREFIX + state.id, version)),
        "what": task_name(task.node.name, task.role, task.index),
        "why": WHY[why],
        "error": task.error and str(task.error),
        "actions": open_actions(state, task),
    }


def _event(record: Record) -> dict[str, Any]:
    payload = decode(record)
    event = present(record, payload)
    rest = (
        event.data
        if event.emitted
        else payload.model_dump(exclude_defaults=True, exclude={*_IN_COLUMNS, "proof"})
    )
    return {
        **{name: getattr(event, name) for name in ("version", "at", "type", "actor")},
        **{name: getattr(payload, name, None) for name in ("step", "role", "index")},
        "data": shown(rest, 600, indent=None) if rest else "",
    }
