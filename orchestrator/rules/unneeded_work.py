"""This module undoes the called steps and child runs whose results a completed task has not used.

They are those that lost a race in `ctx.first`, and those that were still running when a wait for them ended.
Such children are called *dropped*.
"""

from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.rules.handler_registry import evolves
from orchestrator.rules.state import CallState, ChildState, RunState, TaskState
from orchestrator.rules.tasks import task_event
from orchestrator.rules.undo import is_final


def drop(state: RunState, task: TaskState) -> list[Payload]:
    """Returns the events that start undoing the calls and children whose results a task did not use.

    A child is kept if it is detached or committed, if it has passed a pivot step (which cannot be undone), or
    if a child that is kept depends on it.
    """
    if task.started is None or task.started.batch is not None:
        return []
    calls, children, needed = [], [], set[ChildState]()
    for work in reversed(task.started.members):
        if work.status not in (None, "completed") or work.batch is not None:
            continue
        if type(work) is ChildState:
            is_kept = work.detached or work in needed or work.id in state.pivots or is_final(state, work)
            if work.is_unused and not is_kept:
                children.append(work.id)
            else:
                needed.update(work.after)
        elif work.is_unused and type(work) is CallState:
            calls.append(work.name)
    return [
        *([task_event(task, events.CallsCancelled, names=calls[::-1])] if calls else []),
        *([task_event(task, events.ChildrenDropped, children=children[::-1])] if children else []),
    ]


@evolves(events.ChildrenDropped, valid_if=lambda state, event: event in drop(state, state.tasks[event.task]))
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
    return not state.abandoned or child.task.purpose == "hook"


def child_undone(state: RunState, child: ChildState) -> None:
    """Goes on undoing a task's unused child runs, now that this child's undo has ended.

    Each unused child that this child depended on is undone next, unless another dependent is not undone yet.
    """
    state.undo_incomplete |= child.status == "abandoned" and child.task.purpose != "hook"
    after, child.after = child.after, []
    for earlier in after:
        earlier.followers_to_undo -= 1
        if earlier.dropped and not earlier.followers_to_undo and still_takes_orders(state, earlier):
            state.orders_to_send[earlier] = "undo"
