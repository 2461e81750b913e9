"""This module decides when the auctions that a task has opened, and its claims on markers, must end.

An auction awards work to the best bidder. A marker is a key that agents compete for, like a lock.
"""

from dataclasses import dataclass
from typing import Literal

from orchestrator.events.types import Owned, OwnershipTaken, Payload, RunEnded, UndoStarted
from orchestrator.rules import undo
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.tasks import task_event

# With `let_go`, a marker claim no longer belongs to the task, and expires after its ttl like any other.
Disposition = Literal["keep", "let_go", "end"]


@dataclass(slots=True)
class RecordOwnership(Command):
    """This command records that a task has opened an auction or claimed a marker (a lock-like key).

    The transaction that opens the auction or claims the marker sends this command. That transaction has
    already checked that the worker still holds the task.
    """

    task: int
    owned: Owned


@decides(RecordOwnership)
def _record_ownership(state: RunState, command: RecordOwnership, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if command.owned.kind != "entity call" and command.owned in (task.owned or ()):
        return []
    return [task_event(task, OwnershipTaken, owned=command.owned)]


@evolves(OwnershipTaken, valid_if=lambda state, event: state.tasks[event.task].phase == "running")
def _on_taken(state: RunState, event: OwnershipTaken, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.owned, state.has_owned = task.owned or [], True
    task.owned.append(event.owned)
    return task


def affected_owners(state: RunState, event: Payload, task: TaskState | None) -> list[TaskState]:
    """Returns the tasks that, after an event, may have to end an auction or release a lock-like marker."""
    if type(event) in (UndoStarted, RunEnded):
        return [each for each in state.tasks.values() if each.owned]
    if task is None or (task.id in state.open and task.role != "fallback"):
        return []
    return [each for each in (task, task.of) if each and each.owned]


def disposition_of(state: RunState, task: TaskState, owned: Owned) -> Disposition:
    """Returns whether a task's auction, or its claim on a marker (a lock-like key), must now end.

    The answer is `keep`, `end`, or `let_go` for a claim that is left to expire. An auction, or a call of an
    entity, ends as soon as an undo begins. A marker stays claimed until the work under it has been undone.
    """
    if state.abandoned and task.purpose != "hook":
        return "end"
    pending = task.pending_undo
    is_undone = (state.undoing and task.purpose == "forward") or pending is not None
    is_final = pending.is_final if pending else undo.is_final(state, task)
    if task.role == "do" and is_undone and not is_final:
        return "end" if owned.kind != "marker" or (pending is not None and pending.is_done) else "keep"
    return "keep" if owned.kind != "marker" or task.id in state.open else "let_go"
