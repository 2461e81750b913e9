"""What comes from a claim that was lost. Its code ran on, so its task may have to be undone again."""

from typing import Any

from orchestrator.events import types as events
from orchestrator.events.types import Failure, Payload
from orchestrator.rules import task_transitions, undo
from orchestrator.rules.common import LOST, lease_lost, task_event
from orchestrator.rules.state import RunState, TaskState


def ending(
    state: RunState,
    task: TaskState,
    fence: int,
    error: Failure | None = None,
    refused: dict[str, Any] | None = None,
) -> list[Payload]:
    """Of a claim that is no longer held, and has given no result."""
    end = state.ended_claims.get(fence)
    if end not in LOST:
        raise lease_lost(state, task, fence)
    ended = task_event(task, events.LateEnding, fence=fence, error=error, checkpoints=refused or {})
    return [ended] if end == "lost" else []


def on_result(state: RunState, event: events.LateResult, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    state.ended_claims[event.fence] = "late"
    if task.role != "do":
        return task
    task.late = {**(task.late or {}), event.fence: event.result}
    _keep_checkpoints(task, event)
    if task.debt is not None:
        _owe(state, task, event.fence)
    elif task.phase == "completed":
        task_transitions.compare_late(state, task, event.fence)
    return task


def on_ending(state: RunState, event: events.LateEnding, at_us: int) -> TaskState:
    """A compensation that has yet to begin covers it, unless it has checkpoints that only it can show."""
    task = state.tasks[event.task]
    state.ended_claims[event.fence] = "ended_late"
    if task.role != "do" or not task.node.plan.undo_unfinished:
        return task
    _keep_checkpoints(task, event)
    if (debt := task.debt) is not None:
        is_covered = bool(debt.owed) or (debt.task is not None and not debt.task.starts)
        if event.checkpoints or not is_covered:
            _owe(state, task, event.fence)
    return task


def _keep_checkpoints(task: TaskState, event: events.LateResult | events.LateEnding) -> None:
    if event.checkpoints:
        task.refused = {**(task.refused or {}), event.fence: event.checkpoints}


def _owe(state: RunState, task: TaskState, fence: int) -> None:
    if task.debt is not None and "undo" in task.node.actions:
        task.debt.owed.append(fence)
        undo.review(state, task)
