"""All that the console shows of one run at one point, from one pass through its events."""

from collections import defaultdict
from itertools import groupby
from typing import Any

from orchestrator.app.answers import id_of
from orchestrator.durations import to_datetime
from orchestrator.events.envelope import RUN_PREFIX, Record, present
from orchestrator.events.upcasting import decode
from orchestrator.forensics.explaining.explanation import Reading
from orchestrator.forensics.replaying import Point
from orchestrator.forensics.sources import Sources
from orchestrator.limits import storable
from orchestrator.projections import agency, runs
from orchestrator.projections.projector import task_row
from orchestrator.projections.rows import TaskFields
from orchestrator.projections.status import RunStatus, status_of_state
from orchestrator.projections.steps import ErrorInfo, StepStatus, item_phases
from orchestrator.rules.graph import Node
from orchestrator.rules.naming import task_name
from orchestrator.rules.people import WHY, open_actions
from orchestrator.rules.state import RunState
from orchestrator.serving import lanes
from orchestrator.serving.cutting import shown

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
    reading = Reading(sources, stream := RUN_PREFIX + run_id, Point(version))
    state, history, explanation = reading.state, reading.history, reading.explanation()
    status, at = status_of_state(state), state.version
    if at == len(history) and state.open and len(state.tasks) <= _FEW_TASKS:
        stored = sources.database.read(lambda connection: runs.one(connection, sources.plans, stream))
        status = stored if stored.version == at else status
    agency.note_claims(status, agency.fences_of(state), history[:at])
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
        "timeline": lanes.by_worker(reading.timeline.attempts(reading.now_us), state, reading.now_us),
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
