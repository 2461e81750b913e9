"""The part of `evolve` that makes a task, and ticks off what had called for it."""

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.rules import moves, order, undo
from orchestrator.rules.state import RunState, StepState, Task


def on_enqueued(state: RunState, event: events.TaskEnqueued, at_us: int) -> Task:
    name, role = event.step, event.role
    node = state.graph.hooks[name] if role == "hook" else state.graph.nodes[name]
    task = Task(event.task, node, node.actions[role], role, state.priority + node.plan.priority, event.index)
    state.tasks[task.id] = state.open[task.id] = task
    state.last_task = task.id
    order.line_up(task, state.aged_from_us)
    if event.delay:
        moves.delay(task, at_us + micros(event.delay))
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


def _item_enqueued(state: RunState, task: Task) -> None:
    step = state.steps[task.node.name]
    if step.routes:
        task.key, task.affinity = step.routes[len(step.tasks)]
    step.tasks.append(task)
    if len(step.tasks) >= len(step.items or ()):
        del state.fillable[task.node.name]


def _sequel_enqueued(state: RunState, task: Task, of: Task) -> None:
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


def _hook_enqueued(state: RunState, task: Task) -> None:
    step = None if task.of is None else task.of.node.name
    task.subject, task.of = state.untold.pop(step)[1], None
    state.open_hooks += 1
    if step is not None:
        state.hooks[step] = task
