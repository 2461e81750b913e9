"""This module undoes the child runs whose results a completed task has not used.

Such children are called *dropped*. They are those that lost a race in `ctx.first`, and those that were still
running when a wait for them ended.
"""

from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.rules.handler_registry import evolves
from orchestrator.rules.state import ChildState, RunState, TaskState
from orchestrator.rules.tasks import task_event


def drop(state: RunState, task: TaskState) -> list[Payload]:
    """Returns the event that starts undoing the child runs whose results a completing task did not use.

    There is no event if there are no such children. A child is kept if it is detached, if it has passed a
    pivot step (which cannot be undone), or if a child that is kept depends on it.
    """
    if task.child_group is None or task.child_group.to_undo is not None:
        return []
    dropped, needed = [], set[ChildState]()
    for child in reversed(task.child_group.children):
        if child.status not in (None, "completed"):
            continue
        is_kept = child.result_taken or child.detached or child in needed or child.id in state.pivots
        if child.passed_over and not is_kept:
            dropped.append(child.id)
        else:
            needed.update(child.after)
    return [task_event(task, events.ChildrenDropped, children=dropped[::-1])] if dropped else []


@evolves(
    events.ChildrenDropped, valid_if=lambda state, event: [event] == drop(state, state.tasks[event.task])
)
def _on_dropped(state: RunState, event: events.ChildrenDropped, at_us: int) -> TaskState:
    """Stops all the child runs whose results a task did not use, and begins to undo them.

    A child is undone only after the children that depend on it.
    """
    children = [state.children[each] for each in event.children]
    for child in children:
        child.dropped = True
        for earlier in child.after:
            earlier.followers_to_undo += 1
    for child in children:
        state.orders_to_send[child] = "stop" if child.followers_to_undo else "undo"
    return state.tasks[event.task]


def still_takes_orders(state: RunState, child: ChildState) -> bool:
    """Returns whether a parent run still sends orders, such as to start or to undo, to this child run.

    An abandoned parent sends no more, except to the children that its hooks have started.
    """
    return not state.abandoned or child.task.role == "hook"


def child_undone(state: RunState, child: ChildState) -> None:
    """Goes on undoing a task's unused child runs, now that this child's undo has ended.

    Each unused child that this child depended on is undone next, unless another dependent is not undone yet.
    """
    state.undo_incomplete |= child.status == "abandoned" and child.task.role != "hook"
    after, child.after = child.after, []
    for earlier in after:
        earlier.followers_to_undo -= 1
        if earlier.dropped and not earlier.followers_to_undo and still_takes_orders(state, earlier):
            state.orders_to_send[earlier] = "undo"
