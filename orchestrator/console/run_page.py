"""This module builds the JSON behind the console's page for one run, now or as of an earlier event."""

from itertools import groupby
from typing import Any

from orchestrator.app import server_operations
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.app.server_operations import RunAtVersion
from orchestrator.console.timeline import timeline_data
from orchestrator.durations import to_datetime
from orchestrator.events.decoding import decode
from orchestrator.events.descriptions import (
    ESCALATION_REASONS,
    EventDetails,
    describe,
    describe_event,
    task_name,
)
from orchestrator.events.envelope import RUN_PREFIX, Record, to_event
from orchestrator.limits import storable
from orchestrator.queries.escalations import format_id
from orchestrator.queries.run_status import ErrorInfo, StepPhase, StepStatus
from orchestrator.rules.escalations import allowed_resolutions
from orchestrator.rules.graph import Node
from orchestrator.rules.state import RunState
from orchestrator.rules.state_machine import allowed_actions
from orchestrator.text import json_text

_MAX_VALUE_CHARS = 4_000
# The results and errors of all the steps share this many characters.
_TOTAL_VALUE_CHARS = 300_000
_MAX_EVENT_DATA_CHARS = 600
_EVENTS_BEFORE, _EVENTS_AFTER = 24, 8
_MAX_MARKS = 80
_MAX_LISTED = 20
_MAX_DECISIONS = 5
_MAX_ITEM_GROUPS = 2_000
_MAX_CHANGES = 8
# Events of these types get a mark under the history slider, with this CSS class.
_MARK_TONES = {
    "TaskFailed": "failed",
    "LeaseExpired": "failed",
    "UndoStarted": "compensating",
    "TaskEscalated": "escalated",
    "EscalationResolved": "escalated",
}
_RUN_FIELDS = (
    *("id", "saga", "saga_version", "status", "version", "labels"),
    *("parent", "created_at", "ended_at", "waiting_for"),
)
_STEP_FIELDS = "status", "attempts", "owner", "via", "items", "progress", "disputed"
# An event's description already names its task, and the hash in `proof` means nothing to a reader.
_HIDDEN_EVENT_FIELDS = {"task", "step", "compensation", "role", "index", "proof"}


def run_page_data(app: Orchestrator, run_id: str, version: int | None) -> dict[str, Any]:
    """Returns everything that the web console shows of a run, as of `version` or else of the latest event."""
    run = server_operations.run_at_version(app, run_id, version)
    state, records = run.state, run.records
    nearby = records[max(state.version - _EVENTS_BEFORE, 0) : state.version + _EVENTS_AFTER]
    return {
        **{name: getattr(run.status, name) for name in _RUN_FIELDS},
        "latest": len(records),
        "now": to_datetime(run.now_us),
        "input": json_text(run.status.input, _MAX_VALUE_CHARS),
        "allowed_actions": allowed_actions(state),
        "signals": list(state.signal_waiters)[:_MAX_LISTED],
        "decisions": _awaited_decisions(state),
        "children": len(state.children),
        "steps": _steps(run),
        "escalations": [_escalation(state, each) for each in list(state.escalations)[:_MAX_LISTED]],
        "more_escalations": max(len(state.escalations) - _MAX_LISTED, 0),
        "causes": run.explanation.causes,
        "waiting": run.explanation.waiting,
        "seconds": run.explanation.seconds,
        "timeline": timeline_data(run.attempts, state, run.now_us),
        "events": list(map(_event, nearby)),
        "marks": _marks(records),
    }


def changes_since(run: Run, version: int) -> list[dict[str, Any]]:
    """Describes what has happened to a run after `version`, apart from the progress of its tasks."""
    events = server_operations.changes_besides_progress(run, version, _MAX_CHANGES)
    return [{"at": event.at, "description": str(describe_event(event))} for event in events]


def _marks(records: list[Record]) -> list[tuple[int, str]]:
    """Returns the marks for failures and other notable events, to draw under the slider of a run's history.

    Each mark is an event's version and a CSS class. If there are too many marks, they are thinned out.
    """
    marks = [(each.version, _MARK_TONES[each.type]) for each in records if each.type in _MARK_TONES]
    return marks[:: -(-len(marks) // _MAX_MARKS) or 1]


def _awaited_decisions(state: RunState) -> list[str]:
    waits = (task.wait for task in state.tasks.values() if task.phase == "waiting")
    return sorted({wait.topic or "" for wait in waits if wait and wait.kind == "decision"})[:_MAX_DECISIONS]


def _steps(run: RunAtVersion) -> list[dict[str, Any]]:
    nodes = run.state.graph.nodes
    max_chars = min(max(_TOTAL_VALUE_CHARS // len(nodes), 100), _MAX_VALUE_CHARS)
    return [
        {
            **_step(node, run.status.steps[name], max_chars),
            "after": [nodes[each].index for each in node.after],
            "item_groups": _item_groups(run.item_statuses.get(name, [])),
        }
        for name, node in nodes.items()
    ]


def _step(node: Node, step: StepStatus, max_chars: int) -> dict[str, Any]:
    return {
        **{name: getattr(step, name) for name in _STEP_FIELDS},
        "name": node.name,
        "queue": node.plan.do.queue,
        "pivot": node.plan.pivot,
        "remote": node.plan.remote,
        "has_undo": node.plan.undo is not None,
        "result": None if step.result is None else json_text(step.result, max_chars),
        "error": step.error and _truncated(step.error, max_chars),
    }


def _truncated(error: ErrorInfo, max_chars: int) -> ErrorInfo:
    traceback = error.traceback and storable(error.traceback, max_chars)
    return ErrorInfo(error.type, storable(error.message, max_chars), error.step, traceback)


def _item_groups(statuses: list[StepPhase]) -> list[tuple[StepPhase, int]]:
    """Run-length encodes the statuses of a fan-out step's items, as pairs of a status and a count.

    If there are too many pairs to draw, the result is empty, and the console draws the totals instead.
    """
    groups = [(status, len(list(group))) for status, group in groupby(statuses)]
    return groups if len(groups) <= _MAX_ITEM_GROUPS else []


def _escalation(state: RunState, version: int) -> dict[str, Any]:
    task, why = state.escalations[version]
    return {
        "id": format_id((RUN_PREFIX + state.id, version)),
        "what": task_name(task.node.name, task.role, task.index),
        "why": ESCALATION_REASONS[why],
        "error": task.error and str(task.error),
        "actions": allowed_resolutions(state, task),
    }


def _event(record: Record) -> dict[str, Any]:
    payload = decode(record)
    event = to_event(record, payload)
    data = (
        event.data
        if event.emitted
        else payload.model_dump(exclude_defaults=True, exclude=_HIDDEN_EVENT_FIELDS)
    )
    return {
        **{name: getattr(event, name) for name in ("version", "at", "type", "actor")},
        "description": str(describe(payload, EventDetails(record.stream, record.actor))),
        "data": json_text(data, _MAX_EVENT_DATA_CHARS, indent=None) if data else "",
    }
