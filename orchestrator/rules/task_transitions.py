"""The part of `evolve` that makes a task, and ticks off what had called for it.

MERGED: The part of `evolve` that several events share: a claim ends, a task closes, a step is done.
"""

from typing import Any

from orchestrator.durations import micros
from orchestrator.events import types
from orchestrator.events.snapshots import ClaimEnd
from orchestrator.rules import priority, undo
from orchestrator.rules.derived_keys import same_value
from orchestrator.rules.state import FORWARD, Phase, RunState, StepState, TaskState, WaitState


def end_claim(state: RunState, task: TaskState, end: ClaimEnd, *, harmless: bool = False) -> None:
    state.ended_claims[task.fence] = end
    task.phase, task.due_us, task.timeout_us = "ready", None, None
    if end != "released":
        task.paused_after_us = None
    if state.pivots:
        undo.claim_ended(state, task, harmless=harmless)


def pause(state: RunState, task: TaskState, at_us: int) -> None:
    """The attempt is not over, so the time that it has run counts towards its timeout."""
    timeout, timeout_us = task.action.timeout, task.timeout_us
    end_claim(state, task, "paused", harmless=True)
    task.paused_after_us = micros(timeout) - (timeout_us - at_us) if timeout and timeout_us else 0
    # It has got further than any attempt that died.
    task.owner, task.has_lost_lease = None, False


def delay(task: TaskState, until_us: float) -> None:
    """With 0, it is ready at once."""
    task.phase, task.due_us = ("delayed", int(until_us)) if until_us else ("ready", None)


def stop_waiting(state: RunState, task: TaskState) -> WaitState:
    wait, task.wait = task.wait, None
    if wait is None:
        raise LookupError(task.id)
    state.wakeable.pop(task, None)
    if wait.signal is not None:
        del state.listeners[wait.signal][task]
        if not state.listeners[wait.signal]:
            del state.listeners[wait.signal]
    return wait


def take_from_inbox(state: RunState, task: TaskState) -> None:
    del state.escalations[task.escalation or 0]
    task.escalation = None
    state.held_back.pop(task, None)
    if task.role == "hook":
        return
    state.escalated -= 1
    if state.error is task.error and not (state.undoing or state.abandoned):
        other = next((each for each, _ in state.escalations.values() if each.role != "hook"), None)
        state.error, state.error_step = (other.error, other.node.name or None) if other else (None, None)


def close(state: RunState, task: TaskState, phase: Phase) -> None:
    task.phase, task.due_us = phase, None
    del state.open[task.id]
    if task.role == "hook":
        state.open_hooks -= 1
        return
    if not task.fence:
        state.steps[task.node.name].fresh -= 1
    if task.role in FORWARD:
        state.open_forward -= 1
        if state.stop_us is not None:
            undo.unwind_if_stopped(state)
    elif task.of is not None and task.of.debt is not None:
        task.of.debt.task = None
        undo.review(state, task.of)


def finish(state: RunState, task: TaskState, result: Any) -> None:
    """The task has its result, from its holder or from a person."""
    task.result, task.error = result, None
    close(state, task, "completed")
    if task.role == "do":
        settle(state, task)
        for fence in task.late or ():
            compare_late(state, task, fence)
    elif task.role == "prepare":
        _prepared(state, task)
    elif task.role == "fallback" and task.of is not None:
        task.of.phase, task.of.result = "completed", result
        settle(state, task.of)


def settle(state: RunState, task: TaskState) -> None:
    """The run may go on past this task. After a step's last, it may go on past the step."""
    step = state.steps[task.node.name]
    step.unsettled -= 1
    if step.unsettled > 0 or state.stop_us is not None:
        return
    for name in task.node.followers:
        arrived = state.arrived.pop(name, 0) + 1
        if arrived == len(state.graph.nodes[name].after):
            state.startable[name] = None
        else:
            state.arrived[name] = arrived


def compare_late(state: RunState, task: TaskState, fence: int) -> None:
    if task.late and not same_value(task.late[fence], task.result):
        state.disputable[fence] = task


def _prepared(state: RunState, task: TaskState) -> None:
    step = state.steps[task.node.name]
    if state.undoing:
        return
    if task.result is False:
        state.replannable[task] = None
    elif task.node.plan.each and not step.items:
        step.items = []
        settle(state, task)
    else:
        step.unsettled = len(step.items or [None])
        state.fillable[task.node.name] = None


def on_enqueued(state: RunState, event: types.TaskEnqueued, at_us: int) -> TaskState:
    name, role = event.step, event.role
    node = state.graph.hooks[name] if role == "hook" else state.graph.nodes[name]
    task = TaskState(
        event.task, node, node.actions[role], role, state.priority + node.plan.priority, event.index
    )
    state.tasks[task.id] = state.open[task.id] = task
    state.last_task = task.id
    priority.line_up(task, state.aged_from_us)
    if event.delay:
        delay(task, at_us + micros(event.delay))
    if event.of is not None:
        task.of = state.tasks[event.of]
    if role == "hook":
        _hook_enqueued(state, task)
        return task
    if role == node.first:
        state.steps[name] = StepState([task]) if role == "do" else StepState([], preparation=task)
        del state.startable[name]
        task.key, task.backlog = state.key, state.assign
    elif task.of is None:
        _item_enqueued(state, task)
    else:
        _sequel_enqueued(state, task, task.of)
    state.steps[name].fresh += 1
    state.open_forward += role != "undo"
    return task


def _item_enqueued(state: RunState, task: TaskState) -> None:
    step = state.steps[task.node.name]
    if step.routes:
        task.key, task.affinity = step.routes[len(step.tasks)]
    step.tasks.append(task)
    if len(step.tasks) >= len(step.items or ()):
        del state.fillable[task.node.name]


def _sequel_enqueued(state: RunState, task: TaskState, of: TaskState) -> None:
    """A compensation, or a fallback."""
    if of.debt is None:
        raise LookupError(of.id)
    if task.role == "undo":
        of.debt.task, fence = task, of.debt.owed.pop(0)
        task.key, task.affinity = of.key, of.affinity
        task.subject, task.undoes = of.result if fence is None else (of.late or {}).get(fence), fence
        task.memos = dict(of.debt.writes) or None
    else:
        of.debt.then = None
    undo.review(state, of)


def _hook_enqueued(state: RunState, task: TaskState) -> None:
    step = None if task.of is None else task.of.node.name
    task.subject, task.of = state.untold.pop(step)[1], None
    state.open_hooks += 1
    if step is not None:
        state.hooks[step] = task
