"""The part of `evolve` that keeps the books of an undo: what is owed, and whose turn it is.

A step is *clear* when nothing of it, or of any step that follows it, is left to undo. A step's
compensations run one at a time, once all that follow it are clear. A late result makes a clear step owe
again, which holds back the earlier steps whose compensations are not yet enqueued.
"""

from collections import deque

from orchestrator.rules.state import Debt, RunState, Task


def condemn(state: RunState, task: Task) -> None:
    """The step of this forward task is to be undone, alone or with its run."""
    node = task.node
    if node.name not in state.debts:
        owed: deque[int | None] = deque()
        if node.undo is not None:
            if task.phase == "completed" or (task.attempts and node.plan.undo_unfinished):
                owed.append(None)
            owed.extend(state.late.get(node.name, ()))
        state.debts[node.name] = Debt(owed)


def unwind_if_stopped(state: RunState) -> None:
    """Once an undone run has no forward task left, every step that it reached is condemned."""
    if not state.undoing or state.unwinding or state.open_forward:
        return
    state.unwinding = True
    for name, task in state.forward.items():
        condemn(state, task)
        state.debts[name].clear = False
        state.debts[name].waits = sum(follower in state.forward for follower in task.node.followers)
    for name in reversed(state.forward):
        review(state, name)


def review(state: RunState, step: str) -> None:
    """Bring a step's standing up to date, and that of each earlier step that it changes."""
    pending = [step]
    while pending:
        name = pending.pop()
        debt = state.debts[name]
        # Between the start of an undo and the last running step's end, no compensation begins.
        its_turn = not debt.waits and debt.task is None and state.undoing == state.unwinding
        if its_turn and debt.owed:
            state.undoable[name] = None
        else:
            state.undoable.pop(name, None)
        clear = its_turn and not debt.owed
        if clear == debt.clear:
            continue
        debt.clear = clear
        if state.unwinding:
            for earlier in state.graph.nodes[name].after:
                state.debts[earlier].waits += -1 if clear else 1
                pending.append(earlier)
        elif clear and state.forward[name].phase == "failed":
            state.skippable[name] = None
