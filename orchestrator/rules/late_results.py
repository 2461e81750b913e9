"""This module handles reports from a worker that has already lost its claim on the task.

The worker's code kept running after the claim was lost, so the task may have to be undone again.
"""

from typing import Any

from orchestrator.events import types as events
from orchestrator.events.types import Failure, Payload
from orchestrator.rules import tasks, undo
from orchestrator.rules.handler_registry import always, evolves
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.tasks import LOST_CLAIM_ENDS, lease_lost, task_event


def end_without_result(
    state: RunState,
    task: TaskState,
    fence: int,
    error: Failure | None = None,
    checkpoints: dict[str, Any] | None = None,
) -> list[Payload]:
    """Returns the event that records that a step failed or began to wait after it had lost its claim.

    A repeated report gives no event. Raises `LeaseLost` if the claim was not lost, but was ended by its
    holder.
    """
    end = state.ended_claims.get(fence)
    if end not in LOST_CLAIM_ENDS:
        raise lease_lost(state, task, fence)
    ended = task_event(task, events.LateEnding, fence=fence, error=error, checkpoints=checkpoints or {})
    return [ended] if end == "lost" else []


def _has_claim_ended(state: RunState, event: events.LateResult | events.LateEnding) -> bool:
    return event.fence in state.ended_claims


@evolves(events.LateResult, valid_if=_has_claim_ended)
def _on_late_result(state: RunState, event: events.LateResult, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    state.ended_claims[event.fence] = "late"
    if task.role != "do":
        return task
    task.late_results = {**(task.late_results or {}), event.fence: event.result}
    _keep_checkpoints(task, event)
    if task.pending_undo is not None:
        _compensate_again(state, task, event.fence)
    elif task.phase == "completed":
        tasks.compare_late_result(state, task, event.fence)
    return task


@evolves(events.LateEnding, valid_if=_has_claim_ended)
def _on_late_ending(state: RunState, event: events.LateEnding, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    state.ended_claims[event.fence] = "ended_late"
    if task.role != "do" or not task.node.plan.undo_unfinished:
        return task
    _keep_checkpoints(task, event)
    if (pending := task.pending_undo) is not None:
        # A compensation that has not started will undo this work too, but it would not see these checkpoints.
        has_unstarted = pending.to_compensate or (pending.compensation and not pending.compensation.starts)
        if event.checkpoints or not has_unstarted:
            _compensate_again(state, task, event.fence)
    return task


def _keep_checkpoints(task: TaskState, event: events.LateResult | events.LateEnding) -> None:
    if event.checkpoints:
        task.late_checkpoints = {**(task.late_checkpoints or {}), event.fence: event.checkpoints}


def _compensate_again(state: RunState, task: TaskState, fence: int) -> None:
    if task.pending_undo is not None and "undo" in task.node.actions and not task.pending_undo.is_final:
        task.pending_undo.to_compensate.append(fence)
        undo.update_progress(state, task)


def dispute(state: RunState) -> list[Payload]:
    """Returns a `ResultDisputed` event for each late result that differs from its task's recorded result.

    A late result is one that a worker reported after it had lost its claim.
    """
    disputed = state.results_to_dispute.items()
    return [task_event(task, events.ResultDisputed, fence=fence) for fence, task in disputed]


@evolves(events.ResultDisputed, valid_if=always)
def _on_disputed(state: RunState, event: events.ResultDisputed, at_us: int) -> TaskState:
    task = state.results_to_dispute.pop(event.fence)
    task.disputed = True
    return task
