"""What becomes of the auctions that a task has opened, and of its claims on markers."""

from typing import Literal

from orchestrator.events.types import Owned
from orchestrator.rules.state import RunState, Task

# `let_go`: a marker claim is an ordinary one from now on, which expires after its ttl.
Fate = Literal["keep", "let_go", "end"]


def fate(state: RunState, task: Task, owned: Owned) -> Fate:
    """An auction ends as an undo begins. A marker is kept until the work under it has been undone."""
    if state.abandoned and task.role != "hook":
        return "end"
    if task.role == "do" and (state.undoing or task.debt is not None):
        return "end" if owned.kind == "auction" or (task.debt is not None and task.debt.clear) else "keep"
    return "keep" if owned.kind == "auction" or task.id in state.open else "let_go"
