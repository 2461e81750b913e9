"""The point of no return. It holds from a pivot task's claim, until that is known to have done nothing."""

from orchestrator.rules.state import RunState, Task


def forbids_undo(state: RunState, failing: Task, *, whole_run: bool, declined: bool) -> bool:
    """Whether a pivot stands in the way of undoing the run, or else this task alone, once it has failed."""
    own = failing.id in state.pivots
    if own and (failing.uncertain or not declined):
        return True
    if whole_run:
        return len(state.pivots) > own
    return failing.brood is not None and any(child.id in state.pivots for child in failing.brood.children)


def claimed(state: RunState, task: Task) -> None:
    if task.role == "do":
        state.pivots[task.id] = None


def claim_ended(state: RunState, task: Task, *, harmless: bool) -> None:
    if harmless and not task.uncertain:
        state.pivots.pop(task.id, None)
    else:
        task.uncertain = True
