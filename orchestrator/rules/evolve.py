"""`evolve(state, event, at)`: the state after an event. It decides nothing and refuses nothing."""

from collections.abc import Callable
from typing import Any

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.events.types import Failure
from orchestrator.rules import undo
from orchestrator.rules.keys import same_value
from orchestrator.rules.state import ClaimEnd, Phase, RunState, Task


def evolve(state: RunState, event: events.Payload, at_us: int) -> RunState:
    state.version += 1
    task = _HANDLERS[type(event)](state, event, at_us)
    if task is not None:
        task.version = state.version
    return state


def _run_started(state: RunState, event: events.RunStarted, at_us: int) -> None:
    state.seed, state.input, state.labels = event.seed, event.input, event.labels
    state.priority, state.delay, state.created_us = event.priority, event.delay, at_us
    state.startable = dict.fromkeys(state.graph.roots)


def _undo_started(state: RunState, event: events.UndoStarted, at_us: int) -> None:
    state.outcome, state.stop_us = event.outcome, at_us + micros(state.graph.plan.grace)
    state.error_step = event.step
    if event.step is None:
        state.error = Failure(type="Cancelled", message=event.reason)
    else:
        state.error = state.forward[event.step].error
    undo.unwind_if_stopped(state)


def _run_ended(state: RunState, event: events.RunEnded, at_us: int) -> None:
    state.ended_us = at_us


def _run_reopened(state: RunState, event: events.RunReopened, at_us: int) -> None:
    state.ended_us = None


def _enqueued(state: RunState, event: events.TaskEnqueued, at_us: int) -> Task:
    step = event.step
    node = state.graph.nodes[step]
    action = node.undo if event.compensation and node.undo else node.do
    task = Task(event.task, node, action, event.compensation, state.priority + node.plan.priority)
    state.tasks[task.id] = state.open[task.id] = task
    if event.delay:
        task.phase, task.due_us = "delayed", at_us + micros(event.delay)
    if task.compensation:
        debt = state.debts[step]
        debt.task, fence = task, debt.owed.popleft()
        task.subject = state.forward[step].result if fence is None else state.late[step][fence]
        undo.review(state, step)
    else:
        state.forward[step] = task
        state.open_forward += 1
        del state.startable[step]
    return task


def _due(state: RunState, event: events.TaskDue, at_us: int) -> Task:
    task = state.tasks[event.task]
    task.phase, task.due_us = "ready", None
    return task


def _claimed(state: RunState, event: events.TaskClaimed, at_us: int) -> Task:
    task = state.tasks[event.task]
    task.phase, task.owner, task.attempts = "running", event.worker, event.attempt
    state.fences = task.fence = event.fence
    task.due_us = at_us + micros(event.lease)
    if task.action.timeout is not None:
        task.timeout_us = at_us + micros(task.action.timeout)
    return task


def _released(state: RunState, event: events.TaskReleased, at_us: int) -> Task:
    task = _end_claim(state, event.task, "released")
    task.owner = None
    task.attempts -= 1
    return task


def _expired(state: RunState, event: events.LeaseExpired, at_us: int) -> Task:
    task = _end_claim(state, event.task, "lost")
    task.owner = None
    return task


def _completed(state: RunState, event: events.TaskCompleted, at_us: int) -> Task:
    task = _end_claim(state, event.task, "completed")
    task.result, task.error = event.result, None
    _close(state, task, "completed")
    if task.compensation:
        state.debts[task.node.name].task = None
        undo.review(state, task.node.name)
        return task
    _unblock_followers(state, task)
    if state.late:
        for fence in state.late.get(task.node.name, ()):
            _compare_late(state, task, fence)
    return task


def _failed(state: RunState, event: events.TaskFailed, at_us: int) -> Task:
    task = _end_claim(state, event.task, "lost" if event.revoked else "failed")
    task.error = event.error
    if event.then == "retry":
        task.owner = None
        if event.retry_in:
            task.phase, task.due_us = "delayed", at_us + micros(event.retry_in)
    elif event.then == "escalate":
        task.phase = "failed"
    else:
        _close(state, task, "failed")
        if event.then == "skip":
            undo.condemn(state, task)
            undo.review(state, task.node.name)
    return task


def _escalated(state: RunState, event: events.TaskEscalated, at_us: int) -> Task:
    task = state.tasks[event.task]
    task.phase = "escalated"
    state.escalated += 1
    if state.error is None:
        state.error, state.error_step = task.error, task.node.name
    return task


def _cancelled(state: RunState, event: events.TaskCancelled, at_us: int) -> Task:
    task = state.tasks[event.task]
    if task.phase == "running":
        _end_claim(state, task.id, "lost")
    elif task.phase == "escalated":
        state.escalated -= 1
    _close(state, task, "cancelled")
    return task


def _skipped(state: RunState, event: events.StepSkipped, at_us: int) -> Task:
    task = state.tasks[event.task]
    task.phase = "skipped"
    del state.skippable[event.step]
    _unblock_followers(state, task)
    return task


def _late_result(state: RunState, event: events.LateResult, at_us: int) -> Task:
    task = state.tasks[event.task]
    state.ended_claims[event.fence] = "late"
    if task.compensation:
        return task
    state.late.setdefault(event.step, {})[event.fence] = event.result
    if task.phase == "completed":
        _compare_late(state, task, event.fence)
    if event.step in state.debts and task.node.undo is not None:
        state.debts[event.step].owed.append(event.fence)
        state.skippable.pop(event.step, None)
        undo.review(state, event.step)
    return task


def _disputed(state: RunState, event: events.ResultDisputed, at_us: int) -> Task:
    task = state.tasks[event.task]
    task.disputed = True
    del state.disputable[event.fence]
    return task


def _end_claim(state: RunState, task_id: int, end: ClaimEnd) -> Task:
    task = state.tasks[task_id]
    state.ended_claims[task.fence] = end
    task.phase, task.due_us, task.timeout_us = "ready", None, None
    return task


def _close(state: RunState, task: Task, phase: Phase) -> None:
    task.phase, task.due_us = phase, None
    del state.open[task.id]
    if not task.compensation:
        state.open_forward -= 1
        undo.unwind_if_stopped(state)


def _unblock_followers(state: RunState, task: Task) -> None:
    if state.undoing:
        return
    for name in task.node.followers:
        arrived = state.arrived.pop(name, 0) + 1
        if arrived == len(state.graph.nodes[name].after):
            state.startable[name] = None
        else:
            state.arrived[name] = arrived


def _compare_late(state: RunState, task: Task, fence: int) -> None:
    if not same_value(state.late[task.node.name][fence], task.result):
        state.disputable[fence] = task.node.name


_HANDLERS: dict[type, Callable[[RunState, Any, int], Task | None]] = {
    events.RunStarted: _run_started,
    events.UndoStarted: _undo_started,
    events.RunEnded: _run_ended,
    events.RunReopened: _run_reopened,
    events.TaskEnqueued: _enqueued,
    events.TaskDue: _due,
    events.TaskClaimed: _claimed,
    events.TaskReleased: _released,
    events.LeaseExpired: _expired,
    events.TaskCompleted: _completed,
    events.TaskFailed: _failed,
    events.TaskEscalated: _escalated,
    events.TaskCancelled: _cancelled,
    events.StepSkipped: _skipped,
    events.LateResult: _late_result,
    events.ResultDisputed: _disputed,
}
