"""Children that a task ends without: the losers of `first`, and those that outlasted a wait."""

from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.rules.common import task_event
from orchestrator.rules.state import ChildState, RunState, TaskState


def drop(state: RunState, task: TaskState) -> list[Payload]:
    """A child stays if it is past its pivot, or if one that stays comes after it."""
    if task.brood is None or task.brood.left is not None:
        return []
    dropped, needed = [], set[ChildState]()
    for child in reversed(task.brood.children):
        if child.status not in (None, "completed"):
            continue
        is_kept = child.taken or child.detached or child in needed or child.id in state.pivots
        if child.passed_over and not is_kept:
            dropped.append(child.id)
        else:
            needed.update(child.after)
    return [task_event(task, events.ChildrenDropped, children=dropped[::-1])] if dropped else []


def on_dropped(state: RunState, event: events.ChildrenDropped, at_us: int) -> TaskState:
    """All stop at once. One that came after another is undone first."""
    children = [state.children[each] for each in event.children]
    for child in children:
        child.dropped = True
        for earlier in child.after:
            earlier.undone_after += 1
    for child in children:
        state.orders[child] = "stop" if child.undone_after else "undo"
    return state.tasks[event.task]


def is_looked_after(state: RunState, child: ChildState) -> bool:
    """Abandoning a run ends the children that it has dropped, but not those of its hooks."""
    return not state.abandoned or child.task.role == "hook"


def child_undone(state: RunState, child: ChildState) -> None:
    state.left_undone |= child.status == "abandoned" and child.task.role != "hook"
    after, child.after = child.after, []
    for earlier in after:
        earlier.undone_after -= 1
        if earlier.dropped and not earlier.undone_after and is_looked_after(state, earlier):
            state.orders[earlier] = "undo"
