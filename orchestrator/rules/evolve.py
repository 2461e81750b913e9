"""`evolve(state, event, at)`: the state after an event. It decides nothing and refuses nothing."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.rules import (
    checkpoints,
    children,
    dropped_children,
    escalations,
    late_results,
    ownership,
    priority,
    run,
    snapshots,
    task_transitions,
    undo,
    waits,
)
from orchestrator.rules.state import RunState, TaskState


def evolve(state: RunState, event: events.Payload, at_us: int) -> RunState:
    state.version += 1
    task = _HANDLERS[type(event)](state, event, at_us)
    if task is not None:
        task.version, task.since_us = state.version, at_us
    return state


def _due(state: RunState, event: events.TaskDue, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.phase, task.due_us = "ready", None
    priority.woke(state, task, at_us)
    return task


def _assigned(state: RunState, event: events.TaskAssigned, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.backlog = event.worker
    return task


def _stolen(state: RunState, event: events.TaskStolen, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.backlog = None
    return task


def _claimed(state: RunState, event: events.TaskClaimed, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if not task.fence and task.role != "hook":
        state.steps[event.step].fresh -= 1
    task.phase, task.owner, task.attempts = "running", event.worker, event.attempt
    state.fences = task.fence = event.fence
    task.starts += 1
    task.due_us = at_us + micros(event.lease)
    if (policy := event.policy) is not None:
        task.policy, task.action = policy, replace(task.action, retry=policy.retry, timeout=policy.timeout)
    if task.action.timeout is not None:
        task.timeout_us = at_us + micros(task.action.timeout) - (task.paused_after_us or 0)
    if task.node.plan.pivot:
        undo.claimed(state, task)
    return task


def _released(state: RunState, event: events.TaskReleased, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task_transitions.end_claim(state, task, "released", harmless=True)
    task.owner = task.backlog = None
    task.starts -= 1
    task.attempts -= task.paused_after_us is None
    return task


def _deferred(state: RunState, event: events.TaskDeferred, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if event.interrupted:
        # Its code may have had an effect, and may yet report.
        task_transitions.end_claim(state, task, "lost")
        task.owner = task.backlog = None
    else:
        task_transitions.pause(state, task, at_us)
    # The call is made anew, so it has its whole timeout again.
    task.paused_after_us = 0
    task.deferrals += 1
    checkpoints.forget(task, event.forgets, defers=True)
    task_transitions.delay(task, event.delay and at_us + micros(event.delay))
    return task


def _timeout_moved(state: RunState, event: events.TimeoutMoved, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.timeout_us = None if event.left is None else at_us + micros(event.left)
    return task


def _expired(state: RunState, event: events.LeaseExpired, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task_transitions.end_claim(state, task, "lost")
    task.owner = task.backlog = None
    task.has_lost_lease = True
    return task


def _items_listed(state: RunState, event: events.ItemsListed, at_us: int) -> TaskState:
    step = state.steps[event.step]
    step.items, step.model = step.items or [], event.model
    step.items += event.items
    return state.tasks[event.task]


def _routes_listed(state: RunState, event: events.RoutesListed, at_us: int) -> TaskState:
    step = state.steps[event.step]
    step.routes = step.routes or []
    step.routes += event.routes
    return state.tasks[event.task]


def _completed(state: RunState, event: events.TaskCompleted, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task_transitions.end_claim(state, task, "completed")
    task_transitions.finish(state, task, event.result)
    return task


def _failed(state: RunState, event: events.TaskFailed, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if event.fence:
        task_transitions.end_claim(
            state, task, "lost" if event.revoked else "failed", harmless=event.fault == "permanent"
        )
    task.error, task.failed_wait = event.error, event.wait
    checkpoints.forget(task, event.forgets)
    if event.then == "retry":
        task.owner = None
        task_transitions.delay(task, event.retry_in and at_us + micros(event.retry_in))
    elif event.then == "escalate":
        task.phase = "failed"
    else:
        task_transitions.close(state, task, "failed")
        if event.then in ("skip", "fallback"):
            undo.give_up(state, task, event.then)
    return task


def _cancelled(state: RunState, event: events.TaskCancelled, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if task.phase == "running":
        task_transitions.end_claim(state, task, "lost")
    elif task.phase == "escalated":
        task_transitions.take_from_inbox(state, task)
    elif task.wait is not None:
        task_transitions.stop_waiting(state, task)
    task_transitions.close(state, task, "cancelled")
    return task


def _skipped(state: RunState, event: events.StepSkipped, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.phase, task.result = "skipped", None
    if task.debt is not None:
        task.debt.then = None
    del state.replannable[task]
    task_transitions.settle(state, task)
    return task


def _disputed(state: RunState, event: events.ResultDisputed, at_us: int) -> TaskState:
    task = state.disputable.pop(event.fence)
    task.disputed = True
    return task


_HANDLERS: dict[type, Callable[[RunState, Any, int], TaskState | None]] = {
    events.RunStarted: run.on_started,
    events.RunReleased: run.on_released,
    events.UndoStarted: run.on_undo_started,
    events.RunEnded: run.on_ended,
    events.RunReopened: run.on_reopened,
    RunSnapshot: snapshots.on_snapshot,
    events.TaskEnqueued: task_transitions.on_enqueued,
    events.TaskDue: _due,
    events.TaskAssigned: _assigned,
    events.TaskStolen: _stolen,
    events.TaskClaimed: _claimed,
    events.TaskReleased: _released,
    events.TaskDeferred: _deferred,
    events.TimeoutMoved: _timeout_moved,
    events.LeaseExpired: _expired,
    events.AnswersStored: checkpoints.on_answers,
    events.Checkpointed: checkpoints.on_checkpointed,
    events.OwnershipTaken: ownership.on_taken,
    events.ItemsListed: _items_listed,
    events.RoutesListed: _routes_listed,
    events.Emitted: lambda state, event, at_us: None,
    events.TaskCompleted: _completed,
    events.TaskFailed: _failed,
    events.TaskCancelled: _cancelled,
    events.StepSkipped: _skipped,
    events.LateResult: late_results.on_result,
    events.LateEnding: late_results.on_ending,
    events.ResultDisputed: _disputed,
    events.WaitStarted: waits.on_started,
    events.WaitEnded: waits.on_ended,
    events.SignalReceived: waits.on_signal,
    events.ChildSpawned: children.on_spawned,
    events.ChildrenDropped: dropped_children.on_dropped,
    events.ChildTold: children.on_told,
    events.ChildEnded: children.on_ended,
    events.ChildReopened: children.on_reopened,
    events.ChildPivoted: children.on_pivoted,
    events.TaskEscalated: escalations.on_escalated,
    events.EscalationResolved: escalations.on_resolved,
    events.RunAbandoned: escalations.on_abandoned,
}
