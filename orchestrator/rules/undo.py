"""The part of `evolve` that keeps the books of an undo: what is owed, and whose turn it is.

A task is *clear* when its children are undone and it owes no compensation. A step is clear when its tasks
are, and all the steps that follow it. A task's children go first, and then its compensations one at a time,
once all the steps that follow it are clear. A late ending makes a clear task owe again, which holds back
the earlier steps whose compensations are not yet enqueued.

MERGED: The point of no return. It holds from a pivot task's claim, until that is known to have done nothing.
"""

from typing import Literal

from orchestrator.rules.state import ChildState, PendingUndo, RunState, TaskState


def forbids_undo(state: RunState, failing: TaskState, *, whole_run: bool, declined: bool) -> bool:
    """Whether a pivot stands in the way of undoing the run, or else this task alone, once it has failed."""
    own = failing.id in state.pivots
    if own and (failing.uncertain or not declined):
        return True
    if whole_run:
        return len(state.pivots) > own
    return failing.brood is not None and any(child.id in state.pivots for child in failing.brood.children)


def claimed(state: RunState, task: TaskState) -> None:
    if task.role == "do":
        state.pivots[task.id] = None


def claim_ended(state: RunState, task: TaskState, *, harmless: bool) -> None:
    if harmless and not task.uncertain:
        state.pivots.pop(task.id, None)
    else:
        task.uncertain = True


def give_up(state: RunState, task: TaskState, then: Literal["skip", "fallback"]) -> None:
    """The failed task is undone alone, and then the run goes on."""
    if task.role == "fallback" and task.of is not None:
        task = task.of
    _condemn(state, task).then = then
    review(state, task)


def begin(state: RunState) -> None:
    """Nothing new starts, here or in any child."""
    for pending in (state.startable, state.fillable, state.undoable, state.replannable, state.held_back):
        pending.clear()
    for task in dict.fromkeys(child.task for child in state.children.values()):
        if task.role == "do":
            _recall(state, task)
    unwind_if_stopped(state)


def unwind_if_stopped(state: RunState) -> None:
    """Once an undone run has no forward task left, every task that it reached is condemned."""
    if not state.undoing or state.unwinding or state.open_forward or state.gated or state.abandoned:
        return
    state.unwinding = True
    for name, step in state.steps.items():
        step.waits = sum(follower in state.steps for follower in state.graph.nodes[name].followers)
    for step in state.steps.values():
        for task in step.tasks:
            _condemn(state, task)
            _review_task(state, task)
    for name in reversed(state.steps):
        _review_step(state, name)


def review(state: RunState, task: TaskState) -> None:
    """Bring a task's standing up to date, and that of each earlier step that it changes."""
    _review_task(state, task)
    if state.unwinding:
        _review_step(state, task.node.name)


def is_recalled(child: ChildState) -> bool:
    return not child.detached and child.task.brood is not None and child.task.brood.left is not None


def awaits_undo(child: ChildState) -> bool:
    left = child.task.brood.left if child.task.brood else None
    return left is not None and child in left.get(child.level, ())


def child_moved(state: RunState, child: ChildState) -> None:
    """A recalled child has ended, or has reopened."""
    left = child.task.brood.left if child.task.brood else None
    assert left is not None
    if child.status is None:
        if child.id not in state.pivots:
            left.setdefault(child.level, {})[child] = None
    elif awaits_undo(child):
        state.left_undone |= child.status == "abandoned"
        del left[child.level][child]
        if not left[child.level]:
            del left[child.level]
    review(state, child.task)


def pivot_lifted(state: RunState, child: ChildState) -> None:
    """A child that was left alone for its pivot is undone after all. It could outlast its parent's undo."""
    brood = child.task.brood
    if brood is None or brood.left is None or child.status not in (None, "completed"):
        return
    # The child may be compacted too, and its snapshot has kept nothing for an undo.
    if state.abandoned or state.summed_at:
        return
    brood.left = dict(sorted({child.level: {}, **brood.left}.items()))
    brood.left[child.level][child] = None
    state.orders[child] = "undo" if child.level in brood.told else "stop"
    review(state, child.task)


def _condemn(state: RunState, task: TaskState) -> PendingUndo:
    if task.debt is None:
        task.debt = PendingUndo([], None)
        if task.role == "do" and "undo" in task.node.actions:
            if task.phase == "completed" or (task.starts and task.node.plan.undo_unfinished):
                task.debt.owed.append(None)
            task.debt.owed.extend({**(task.late or {}), **(task.refused or {})})
        _recall(state, task)
    return task.debt


def _recall(state: RunState, task: TaskState) -> None:
    """A child that is past its pivot is left alone. Only a person's skip can come to that."""
    brood = task.brood
    if brood is None or brood.left is not None:
        return
    brood.left = {}
    for child in sorted(brood.children, key=lambda child: child.level):
        if child.detached or child.id in state.pivots:
            continue
        state.left_undone |= child.status == "abandoned"
        if child.status in (None, "completed"):
            brood.left.setdefault(child.level, {})[child] = None
            state.orders[child] = "stop"


def _review_task(state: RunState, task: TaskState) -> None:
    debt, brood, name = task.debt, task.brood, task.node.name
    if debt is None or state.abandoned:
        return
    step, children = state.steps[name], brood.left if brood else None
    # Between the start of an undo and the last running step's end, no compensation begins.
    its_turn = not step.waits and state.undoing == state.unwinding
    if its_turn and brood and children and (level := next(reversed(children))) not in brood.told:
        brood.told.add(level)
        state.orders.update(dict.fromkeys(children[level], "undo"))
    if its_turn and debt.owed and debt.task is None and not children:
        state.undoable.setdefault(name, {})[task] = None
    elif name in state.undoable:
        state.undoable[name].pop(task, None)
        if not state.undoable[name]:
            del state.undoable[name]
    clear = not (debt.owed or debt.task or children)
    step.unclear += debt.clear - clear
    debt.clear = clear
    if clear and debt.then and not state.undoing:
        state.replannable[task] = None
    else:
        state.replannable.pop(task, None)


def _review_step(state: RunState, name: str) -> None:
    pending = [name]
    while pending:
        name = pending.pop()
        step = state.steps[name]
        clear = not (step.waits or step.unclear)
        if clear == step.clear:
            continue
        step.clear = clear
        for earlier in state.graph.nodes[name].after:
            before = state.steps[earlier]
            before.waits += -1 if clear else 1
            if before.waits == (0 if clear else 1):
                for task in before.tasks:
                    _review_task(state, task)
                pending.append(earlier)
