"""This module tracks an undo: which compensations are still needed, and in what order they may run.

A task is undone when its child runs are undone and it needs no further compensation. A step is undone when
its tasks are, and so are all the steps that follow it. A task's turn comes once the steps that follow it are
undone. Its children then go first, and after them its compensations, one at a time. A late report from a lost
claim can make an undone task need another compensation. That holds back the earlier steps whose
compensations are not enqueued yet.

A pivot step forbids an undo from the moment its task is claimed, until the task is known to have had no
effect. The functions here are called by the evolve functions of other modules, and produce no events.
"""

from typing import Literal

from orchestrator.rules.state import ChildState, PendingUndo, RunState, TaskState

# Pivots


def pivot_forbids_undo(state: RunState, failed: TaskState, *, whole_run: bool, had_no_effect: bool) -> bool:
    """Returns whether a pivot step, which cannot be undone, forbids the undo after a task's failure.

    `whole_run` says whether that undo would cover the whole run, or only the failed task. `had_no_effect`
    says whether the failed attempt is known to have had no effect.
    """
    is_pivot = failed.id in state.pivots
    if is_pivot and (failed.may_have_effect or not had_no_effect):
        return True
    if whole_run:
        return len(state.pivots) > is_pivot
    group = failed.child_group
    return group is not None and any(child.id in state.pivots for child in group.children)


def pass_pivot(state: RunState, task: TaskState) -> None:
    """Records that a pivot step may have had its irreversible effect, so the run cannot be undone."""
    if task.role == "do":
        state.pivots[task.id] = None


def pivot_claim_ended(state: RunState, task: TaskState, *, had_no_effect: bool) -> None:
    """Notes whether a task may have had an effect, now that one of its claims has ended.

    A pivot step cannot be undone, so claiming its task forbids undoing the run. That ban is removed if no
    claim of the task can have had an effect.
    """
    if had_no_effect and not task.may_have_effect:
        state.pivots.pop(task.id, None)
    else:
        task.may_have_effect = True


def child_pivot_lifted(state: RunState, child: ChildState) -> None:
    """Undoes a child run whose irreversible (pivot) step has turned out to have had no effect.

    This applies if the parent's undo had left the child out because of that step. It can happen even after
    the parent's undo has ended.
    """
    group = child.task.child_group
    if group is None or group.to_undo is None or child.status not in (None, "completed"):
        return
    # If the parent is compacted then the child may be too, and its snapshot has kept nothing for an undo.
    if state.abandoned or state.snapshot_version:
        return
    group.to_undo = dict(sorted({child.level: {}, **group.to_undo}.items()))
    group.to_undo[child.level][child] = None
    state.orders_to_send[child] = "undo" if child.level in group.levels_ordered else "stop"
    update_progress(state, child.task)


# Starting an undo


def begin(state: RunState) -> None:
    """Begins the undo of a whole run. Nothing new starts from now on, in this run or in its children."""
    state.steps_to_start.clear()
    state.steps_to_fill.clear()
    state.tasks_to_compensate.clear()
    state.tasks_to_bypass.clear()
    state.blocked_by_pivot.clear()
    for task in dict.fromkeys(child.task for child in state.children.values()):
        if task.role == "do":
            _stop_children(state, task)
    compensate_if_stopped(state)


def compensate_if_stopped(state: RunState) -> None:
    """Marks every step that the run has reached for undoing, once the undo has stopped all work on steps."""
    if not state.undoing or state.forward_stopped or state.open_forward or state.gated or state.abandoned:
        return
    state.forward_stopped = True
    for name, step in state.steps.items():
        step.followers_to_undo = sum(each in state.steps for each in state.graph.nodes[name].followers)
    for step in state.steps.values():
        for task in step.tasks:
            _mark_for_undo(state, task)
            _update_task(state, task)
    for name in reversed(state.steps):
        _update_steps(state, name)


def undo_failed_task(state: RunState, task: TaskState, then: Literal["skip", "fallback"]) -> None:
    """Undoes only the failed task. The run then goes on by skipping the task or by using its fallback."""
    if task.role == "fallback" and task.of is not None:
        task = task.of
    _mark_for_undo(state, task).then = then
    update_progress(state, task)


def _mark_for_undo(state: RunState, task: TaskState) -> PendingUndo:
    if task.pending_undo is None:
        task.pending_undo = pending = PendingUndo([], None)
        if task.role == "do" and "undo" in task.node.actions:
            if task.phase == "completed" or (task.starts and task.node.plan.undo_unfinished):
                pending.to_compensate.append(None)
            pending.to_compensate.extend({**(task.late_results or {}), **(task.late_checkpoints or {})})
        _stop_children(state, task)
    return task.pending_undo


def _stop_children(state: RunState, task: TaskState) -> None:
    """Orders the task's child runs to stop, and lists them for undoing.

    A child that has passed a pivot step cannot be undone, and is left out. That case arises only when an
    operator skips the task.
    """
    group = task.child_group
    if group is None or group.to_undo is not None:
        return
    group.to_undo = {}
    for child in sorted(group.children, key=lambda child: child.level):
        if child.detached or child.id in state.pivots:
            continue
        state.undo_incomplete |= child.status == "abandoned"
        if child.status in (None, "completed"):
            group.to_undo.setdefault(child.level, {})[child] = None
            state.orders_to_send[child] = "stop"


# Child runs in an undo


def is_undone_with_task(child: ChildState) -> bool:
    """Returns whether a child run is part of the undo of the task that started it, once that undo begins."""
    group = child.task.child_group
    return not child.detached and group is not None and group.to_undo is not None


def awaits_undo(child: ChildState) -> bool:
    """Returns whether a child run is listed for undoing, and has not reported the end of its undo."""
    to_undo = child.task.child_group.to_undo if child.task.child_group else None
    return to_undo is not None and child in to_undo.get(child.level, ())


def child_status_changed(state: RunState, child: ChildState) -> None:
    """Updates the progress of undoing a task, when one of the task's child runs has ended or restarted its
    undo.
    """
    to_undo = child.task.child_group.to_undo if child.task.child_group else None
    assert to_undo is not None
    if child.status is None:
        if child.id not in state.pivots:
            to_undo.setdefault(child.level, {})[child] = None
    elif awaits_undo(child):
        state.undo_incomplete |= child.status == "abandoned"
        del to_undo[child.level][child]
        if not to_undo[child.level]:
            del to_undo[child.level]
    update_progress(state, child.task)


# Finding what is undone next


def update_progress(state: RunState, task: TaskState) -> None:
    """Works out what can be undone next after a task's undo has changed, in this step and earlier ones."""
    _update_task(state, task)
    if state.forward_stopped:
        _update_steps(state, task.node.name)


def _update_task(state: RunState, task: TaskState) -> None:
    """Schedules the next part of a task's undo, and notes whether the task is now fully undone.

    Nothing is scheduled until the steps after the task are undone. The task's child runs then go first, and
    its compensations after them.
    """
    pending, group, name = task.pending_undo, task.child_group, task.node.name
    if pending is None or state.abandoned:
        return
    step, children = state.steps[name], group.to_undo if group else None
    # No compensation begins between the start of a run's undo and the end of its last forward task.
    has_turn = not step.followers_to_undo and state.undoing == state.forward_stopped
    if has_turn and group and children and (level := next(reversed(children))) not in group.levels_ordered:
        group.levels_ordered.add(level)
        state.orders_to_send.update(dict.fromkeys(children[level], "undo"))
    if has_turn and pending.to_compensate and pending.compensation is None and not children:
        state.tasks_to_compensate.setdefault(name, {})[task] = None
    elif name in state.tasks_to_compensate:
        state.tasks_to_compensate[name].pop(task, None)
        if not state.tasks_to_compensate[name]:
            del state.tasks_to_compensate[name]
    is_done = not (pending.to_compensate or pending.compensation or children)
    step.tasks_to_undo += pending.is_done - is_done
    pending.is_done = is_done
    if is_done and pending.then and not state.undoing:
        state.tasks_to_bypass[task] = None
    else:
        state.tasks_to_bypass.pop(task, None)


def _update_steps(state: RunState, changed_step: str) -> None:
    """Notes whether a step is fully undone, and so whether the steps before it may be undone in turn."""
    to_visit = [changed_step]
    while to_visit:
        name = to_visit.pop()
        step = state.steps[name]
        is_undone = not (step.followers_to_undo or step.tasks_to_undo)
        if is_undone == step.is_undone:
            continue
        step.is_undone = is_undone
        for earlier_name in state.graph.nodes[name].after:
            earlier = state.steps[earlier_name]
            earlier.followers_to_undo += -1 if is_undone else 1
            if earlier.followers_to_undo == (0 if is_undone else 1):
                for task in earlier.tasks:
                    _update_task(state, task)
                to_visit.append(earlier_name)
