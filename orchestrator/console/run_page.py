"""This module builds the JSON behind the console's page for one run, now or as of an earlier event."""

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import groupby, islice
from typing import Any

from orchestrator.app import server_operations
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.app.server_operations import RunAtVersion
from orchestrator.console.call_list import CallPage, CallQuery, call_list
from orchestrator.console.run_history import history_data
from orchestrator.console.spending import spending_data
from orchestrator.console.timeline import timeline_data
from orchestrator.durations import to_datetime
from orchestrator.events.decoding import decode
from orchestrator.events.descriptions import (
    ESCALATION_REASONS,
    describe_event,
)
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.types import TaskFailed
from orchestrator.history.task_names import name_of, workflow_of
from orchestrator.history.time_breakdown import TaskInterval
from orchestrator.limits import storable
from orchestrator.queries.escalations import format_id
from orchestrator.queries.run_status import ErrorInfo, StepPhase, StepStatus
from orchestrator.rules.escalations import allowed_resolutions
from orchestrator.rules.graph import Node
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.state_machine import allowed_actions
from orchestrator.rules.undo import is_final
from orchestrator.saga import codec_metadata
from orchestrator.text import json_text, name_with_actor

_MAX_VALUE_CHARS = 4_000
# The results and errors of all the steps share this many characters.
_TOTAL_VALUE_CHARS = 300_000
_MAX_PUBLISHED_CHARS = 600
_MAX_MARKS = 80
_MAX_LISTED = 20
_MAX_DECISIONS = 5
_MAX_ITEM_GROUPS = 2_000
_MAX_CHANGES = 8
_MAX_PUBLISHED = 50
_MAX_ATTEMPTS = 10
_MAX_ERROR_CHARS = 200
# Events of these types get a mark under the history slider, with this CSS class.
_MARK_TONES = {
    "TaskFailed": "failed",
    "LeaseExpired": "failed",
    "UndoStarted": "compensating",
    "TaskEscalated": "escalated",
    "EscalationResolved": "escalated",
    "WorkCommitted": "completed",
    "RunContinued": "running",
}
_RUN_FIELDS = (
    *("id", "saga", "saga_version", "status", "version", "labels"),
    *("parent", "created_at", "ended_at", "waiting_for"),
)
_STEP_FIELDS = "status", "attempts", "owner", "via", "items", "progress", "disputed"


def run_page_data(app: Orchestrator, run_id: str, version: int | None, query: CallQuery) -> dict[str, Any]:
    """Returns everything that the web console shows of a run, as of `version` or else of the latest event."""
    run = server_operations.run_at_version(app, run_id, version)
    state, records = run.state, run.records
    continued = [each.version for each in records if each.type == "RunContinued"]
    round_start = max((each for each in continued if each <= state.version), default=0)
    began_us = records[round_start - 1].at_us if round_start else state.created_us
    calls, source, plan = call_list(run, round_start, query), state.source, state.graph.plan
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
        "error_step": state.error_step,
        "is_workflow": plan.workflow,
        "calls": calls and calls.data | _calls(run, calls, query.chosen),
        "rounds": _rounds(continued, state),
        "published": _published(state),
        "more_published": max(len(state.published) - _MAX_PUBLISHED, 0),
        "entity": source and source.entity and {"entity": source.entity, "key": source.key},
        "caller": source and source.caller,
        "escalations": [_escalation(state, each) for each in list(state.escalations)[:_MAX_LISTED]],
        "more_escalations": max(len(state.escalations) - _MAX_LISTED, 0),
        "causes": run.explanation.causes,
        "waiting": run.explanation.waiting,
        "seconds": run.explanation.seconds,
        "timeline": timeline_data(run.attempts, state, began_us, run.now_us),
        **history_data(records, state.version, workflow_of(plan)),
        "has_output": any(each.type == "ChunksWritten" for each in records),
        "spending": spending_data(run),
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


def _calls(run: RunAtVersion, page: CallPage, chosen: str | None) -> dict[str, Any]:
    """Returns the statuses of all of a run's calls, and the details of those listed and the one chosen."""
    state = run.state
    own = {task.node.name: task for task in state.tasks.values() if task.call is not None}
    listed = [each["name"] for each in page.data["entries"] if each["kind"] == "call"]
    names = dict.fromkeys(name for name in (*listed, chosen, state.error_step) if name in own)
    attempts: dict[str, list[TaskInterval]] = {name: [] for name in names}
    for each in run.attempts:
        if each.task.node.name in attempts:
            attempts[each.task.node.name].append(each)
    max_chars = min(_TOTAL_VALUE_CHARS // max(len(names), 1), _MAX_VALUE_CHARS)
    statuses = [run.status.steps[name].status for name in own]
    return {
        "count": len(own),
        "items": Counter(statuses),
        "item_groups": _item_groups(statuses),
        "details": [_call(run, own[name], page.arguments[name], attempts[name], max_chars) for name in names],
    }


def _call(
    run: RunAtVersion, task: TaskState, arguments: dict[str, Any], periods: list[TaskInterval], max_chars: int
) -> dict[str, Any]:
    # A step that calls steps or waits is claimed several times in one attempt.
    attempts: dict[tuple[int, int], list[TaskInterval]] = defaultdict(list)
    for each in periods:
        attempts[each.task.id, each.attempt].append(each)
    return {
        **_step(task.node, run.status.steps[task.node.name], max_chars),
        "arguments": json_text(codec_metadata.remove(arguments), max_chars) if arguments else None,
        "is_final": is_final(run.state, task),
        "history": [_attempt(run, each) for each in list(attempts.values())[-_MAX_ATTEMPTS:]],
    }


def _attempt(run: RunAtVersion, periods: list[TaskInterval]) -> dict[str, Any]:
    """Describes one attempt of a call, or of its compensation or fallback, given the periods that it ran."""
    first, last = periods[0], periods[-1]
    ending = decode(run.records[last.end_version - 1]) if last.has_failed else None
    return {
        "role": first.task.role,
        "attempt": first.attempt,
        "worker": last.worker and name_with_actor(last.worker, last.via),
        "outcome": last.outcome,
        "seconds": (last.end_us - first.start_us) / 1e6,
        "version": first.version,
        "error": storable(str(ending.error), _MAX_ERROR_CHARS) if isinstance(ending, TaskFailed) else None,
    }


def _rounds(continued: list[int], state: RunState) -> dict[str, Any] | None:
    """Says which round is shown of a run that has continued as new. `continued` has those events' versions.

    `before` is the last version of the round before, and `after` that of the round after, unless it is open.
    """
    if not continued:
        return None
    ended = bisect_right(continued, state.version)
    return {
        "number": ended + 1,
        "count": len(continued) + 1,
        "before": continued[ended - 1] - 1 if ended else None,
        "after": continued[ended + 1] - 1 if ended + 1 < len(continued) else None,
    }


def _published(state: RunState) -> list[tuple[str, str]]:
    return [
        (name, json_text(codec_metadata.remove(value), _MAX_PUBLISHED_CHARS, indent=None))
        for name, value in islice(state.published.items(), _MAX_PUBLISHED)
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
        "what": name_of(state.graph.plan, task),
        "why": ESCALATION_REASONS[why],
        "error": task.error and str(task.error),
        "actions": allowed_resolutions(state, task),
    }
