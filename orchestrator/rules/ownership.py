"""What becomes of the auctions that a task has opened, and of its claims on markers."""

from typing import Literal

from orchestrator.events.types import Owned, OwnershipTaken, Payload, RunEnded, UndoStarted
from orchestrator.rules.commands import RecordOwnership
from orchestrator.rules.common import task_event
from orchestrator.rules.state import RunState, TaskState

# `let_go`: a marker claim is an ordinary one from now on, which expires after its ttl.
Fate = Literal["keep", "let_go", "end"]


def own(state: RunState, command: RecordOwnership, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    return (
        [] if command.owned in (task.owned or ()) else [task_event(task, OwnershipTaken, owned=command.owned)]
    )


def on_taken(state: RunState, event: OwnershipTaken, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.owned, state.has_owned = task.owned or [], True
    task.owned.append(event.owned)
    return task


def concerned(state: RunState, event: Payload, task: TaskState | None) -> list[TaskState]:
    """The owners for which the event may have changed a fate."""
    if type(event) in (UndoStarted, RunEnded):
        return [each for each in state.tasks.values() if each.owned]
    if task is None or (task.id in state.open and task.role != "fallback"):
        return []
    return [each for each in (task, task.of) if each and each.owned]


def fate(state: RunState, task: TaskState, owned: Owned) -> Fate:
    """An auction ends as an undo begins. A marker is kept until the work under it has been undone."""
    if state.abandoned and task.role != "hook":
        return "end"
    if task.role == "do" and (state.undoing or task.debt is not None):
        return "end" if owned.kind == "auction" or (task.debt is not None and task.debt.clear) else "keep"
    return "keep" if owned.kind == "auction" or task.id in state.open else "let_go"
