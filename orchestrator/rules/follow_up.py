"""`follow_up(state, now)`: what a state calls for by itself, with no command."""

from itertools import islice

from orchestrator.events import types as events
from orchestrator.events.types import Payload, Role
from orchestrator.rules import waits
from orchestrator.rules.common import task_event, turn_back, undo_for
from orchestrator.rules.state import RunState, StepState, TaskState

# A step has at most this many tasks that nobody has claimed yet, and gets more a batch at a time.
# So no transaction, a cancel's included, grows with the number of items.
WINDOW = 10_000
_BATCH = 1_000


def follow_up(state: RunState, now_us: int) -> list[Payload]:
    """Apply these and ask again, until there is nothing."""
    if state.startable and not state.gated:
        return _begin_steps(state)
    if state.orders:
        orders = state.orders.items()
        return [
            task_event(child.task, events.ChildTold, child=child.id, order=order) for child, order in orders
        ]
    if state.wakeable:
        return [waits.end_next(state, now_us)]
    if state.untold and (found := _call_hook(state)):
        return found
    if state.abandoned:
        return _wind_up(state)
    if state.held_back and not state.pivots:
        return turn_back(state, undo_for(next(iter(state.held_back))))
    if state.fillable and (found := _enqueue_items(state)):
        return found
    if state.ended_us is not None and (state.undoable or state.awaited):
        return [events.RunReopened()]
    if state.undoable and (found := _enqueue_undos(state)):
        return found
    if state.replannable:
        return [_replan(state, next(iter(state.replannable)))]
    if len(state.open) > state.open_hooks or state.awaited or state.gated:
        return []
    if state.disputable and not state.undoing:
        return [
            task_event(task, events.ResultDisputed, fence=fence) for fence, task in state.disputable.items()
        ]
    return [_end(state)] if state.ended_us is None else []


def _end(state: RunState) -> Payload:
    if not (state.signals or state.unconsumed):
        return events.RunEnded(status=state.outcome)
    # A snapshot has kept the counts alone.
    counts = {name: len(payloads) for name, payloads in state.signals.items()}
    return events.RunEnded(status=state.outcome, unconsumed=counts or state.unconsumed)


def _begin_steps(state: RunState) -> list[Payload]:
    delay, nodes = 0 if state.last_task else state.delay, state.graph.nodes
    return [
        events.TaskEnqueued(task=task, step=step, compensation=False, role=nodes[step].first, delay=delay)
        for task, step in enumerate(state.startable, state.last_task + 1)
    ]


def _room(step: StepState) -> int:
    return WINDOW - step.fresh if step.fresh <= WINDOW - _BATCH else 0


def _enqueue_items(state: RunState) -> list[Payload]:
    for name in state.fillable:
        step = state.steps[name]
        if room := _room(step):
            indexes = [None] if step.items is None else range(len(step.tasks), len(step.items))[:room]
            return [
                events.TaskEnqueued(task=task, step=name, compensation=False, index=index)
                for task, index in enumerate(indexes, state.last_task + 1)
            ]
    return []


def _enqueue_undos(state: RunState) -> list[Payload]:
    due = [task for name, tasks in state.undoable.items() for task in islice(tasks, _room(state.steps[name]))]
    return [_enqueue_for(task, "undo", number) for number, task in enumerate(due, state.last_task + 1)]


def _enqueue_for(task: TaskState, role: Role, number: int) -> Payload:
    return events.TaskEnqueued(
        task=number,
        step=task.node.name,
        compensation=role == "undo",
        role=role,
        index=task.index,
        of=task.id,
        undoes=task.debt.owed[0] if role == "undo" and task.debt else None,
    )


def _replan(state: RunState, task: TaskState) -> Payload:
    if task.debt is not None and task.debt.then == "fallback":
        return _enqueue_for(task, "fallback", state.last_task + 1)
    return task_event(task, events.StepSkipped)


def _call_hook(state: RunState) -> list[Payload]:
    """One call at a time for a step, so that the escalations of its many items are told together."""
    for step, (task, _) in state.untold.items():
        earlier = None if step is None else state.hooks.get(step)
        if earlier is None or earlier.id not in state.open or earlier.phase == "escalated":
            name, of = ("on_end", None) if task is None else ("on_escalation", task.id)
            return [
                events.TaskEnqueued(
                    task=state.last_task + 1, step=name, compensation=False, role="hook", of=of
                )
            ]
    return []


def _wind_up(state: RunState) -> list[Payload]:
    if state.ended_us is not None:
        return []
    cancelled = [
        task_event(task, events.TaskCancelled) for task in state.open.values() if task.role != "hook"
    ]
    return [*cancelled, _end(state)]
