"""This module tracks an undo: which compensations are still needed, and in what order they may run.

A task is undone when the steps that it has called and its child runs are undone, and it needs no further
compensation. A step of a graph is undone when its tasks are, and so are all the steps that follow it. A
task's turn comes once the steps that follow it are undone. What it has started then goes first, one level at
a time, and after that its compensations, one at a time. A late report from a lost claim can make an undone
task need another compensation. That holds back the earlier steps whose compensations are not enqueued yet.

A pivot step forbids an undo from the moment its task is claimed, until the task is known to have had no
effect. The functions here are called by the evolve functions of other modules, and produce no events.
"""

from collections.abc import Iterable
from typing import Literal

from orchestrator.rules import outcomes
from orchestrator.rules.state import (
    CallState,
    ChildState,
    PendingUndo,
    RunState,
    StartedWork,
    TaskState,
    UndoBatch,
)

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
    return any(each.task is failed for each in past_pivot(state))


def past_pivot(state: RunState) -> set[StartedWork]:
    """Returns the called steps and child runs that are pivots, or that have started work which is."""
    found: set[StartedWork] = set()
    for pivot in state.pivots:
        work: StartedWork | None = (
            state.tasks[pivot].call if isinstance(pivot, int) else state.children[pivot]
        )
        while work is not None and work not in found:
            found.add(work)
            work = work.task.call
    return found


def pass_pivot(state: RunState, task: TaskState) -> None:
    """Records that a pivot step may have had its irreversible effect, so the run cannot be undone."""
    if task.role == "do" and task.purpose == "forward":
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
    if child.batch is None or child.status not in (None, "completed"):
        return
    # If the parent is compacted then the child may be too, and its snapshot has kept nothing for an undo.
    if state.abandoned or state.snapshot_version:
        return
    _list(child.batch, child)
    state.orders_to_send[child] = "undo" if child.level in child.batch.levels_begun else "stop"
    _update_starter(state, child)


# Commits


def commit(state: RunState) -> None:
    """Makes final what has completed. A final pivot no longer forbids an undo, which will leave it out."""
    state.committed_version = state.version
    for pivot in list(state.pivots):
        if is_final(state, state.tasks[pivot] if isinstance(pivot, int) else state.children[pivot]):
            del state.pivots[pivot]


def leave_out_of_commits(state: RunState, task: TaskState, members: list[StartedWork]) -> None:
    """Keeps these calls and children of a task from becoming final, until the task next commits."""
    if (group := task.started) is not None:
        for work in members:
            if not (work.is_unused or work in group.uncommitted):
                work.committed_version = state.committed_version
        group.uncommitted = frozenset(members)


def is_final(state: RunState, work: StartedWork | TaskState) -> bool:
    """Returns whether a task, a called step or a child run had completed when the run last committed.

    Once work has lost a race, later commits leave it out while its result is unused, so that it is undone.
    """
    started: StartedWork | None
    if isinstance(work, TaskState):
        started, version = work.call, work.completed_version
    elif type(work) is CallState:
        started, version = work, work.own.completed_version
    else:
        started, version = work, work.ended_version if work.status == "completed" else 0
    if not 0 < version <= state.committed_version:
        return False
    while started is not None:
        group = started.task.started
        is_left_out = started.is_unused or (group is not None and started in group.uncommitted)
        if is_left_out and started.committed_version < version:
            return False
        started = started.task.step_call
    return True


# Starting an undo


def begin(state: RunState) -> None:
    """Begins the undo of a whole run. Nothing new starts from now on, in this run or in its children."""
    state.steps_to_start.clear()
    state.steps_to_fill.clear()
    state.tasks_to_compensate.clear()
    state.tasks_to_bypass.clear()
    state.blocked_by_pivot.clear()
    if state.children or state.calls:
        for task in state.tasks.values():
            if task.started is not None and task.role == "do" and task.call is None:
                _stop_started(state, task)
    compensate_if_stopped(state)


def compensate_if_stopped(state: RunState) -> None:
    """Marks every step that the run has reached for undoing, once the undo has stopped all work on steps."""
    if not state.undoing or state.forward_stopped or state.open_forward or state.gated or state.abandoned:
        return
    state.forward_stopped, nodes = True, state.graph.nodes
    steps = {name: step for name, step in state.steps.items() if name in nodes}
    for name, step in steps.items():
        step.followers_to_undo = sum(each in steps for each in nodes[name].followers)
    for step in steps.values():
        for task in step.tasks:
            _mark_for_undo(state, task)
            _update_task(state, task)
    for name in reversed(steps):
        _update_steps(state, name)


def undo_failed_task(state: RunState, task: TaskState, then: Literal["skip", "fallback", "raise"]) -> None:
    """Undoes only the failed task. It is then skipped or replaced by its fallback, or its caller is told."""
    if task.role == "fallback" and task.of is not None:
        task = task.of
    _mark_for_undo(state, task).then = then
    if task.call is not None:
        task.call.has_turn = True
    update_progress(state, task)


def undo_some(state: RunState, members: Iterable[StartedWork]) -> UndoBatch:
    """Begins to undo some of what a task has started, while the task itself goes on."""
    # Once the whole task is being undone, that undo keeps all the members, and so their order.
    own = [each for each in members if each.task.started and each.task.started.batch is None]
    _cover(state, batch := UndoBatch(), own)
    _begin_next_level(state, batch)
    return batch


def on_call_closed(state: RunState, call: CallState) -> None:
    """Goes on with the undo of a call that was asked to stop, now that its task has ended."""
    if call.batch is not None:
        _mark_for_undo(state, call.own)
        update_progress(state, call.own)


def _mark_for_undo(state: RunState, task: TaskState) -> PendingUndo:
    if task.pending_undo is None:
        task.pending_undo = pending = PendingUndo([], None)
        pending.is_final = is_final(state, task)
        if task.role == "do" and "undo" in task.node.actions and not pending.is_final:
            if task.phase == "completed" or (task.starts and task.node.plan.undo_unfinished):
                pending.to_compensate.append(None)
            pending.to_compensate.extend({**(task.late_results or {}), **(task.late_checkpoints or {})})
        _stop_started(state, task)
    return task.pending_undo


def _stop_started(state: RunState, task: TaskState) -> None:
    """Stops the steps that the task has called and its child runs, and lists them for undoing."""
    if (group := task.started) is not None and group.batch is None:
        group.batch = UndoBatch()
        _cover(state, group.batch, group.members)


def _cover(state: RunState, batch: UndoBatch, members: Iterable[StartedWork]) -> None:
    """Stops called steps and child runs, and adds them to an undo.

    Work that has passed a pivot step cannot be undone, and is left out. That case arises only when an
    operator skips a task, or when a function cancels a call.
    """
    pivots = past_pivot(state)
    for work in sorted(members, key=lambda each: each.level):
        if work.detached or (type(work) is ChildState and is_final(state, work)):
            continue
        if type(work) is CallState and work in pivots:
            continue
        earlier, work.batch = work.batch, batch
        if earlier is not None:
            _unlist(earlier, work)
        if type(work) is CallState:
            _stop_call(state, work)
        elif type(work) is ChildState and work not in pivots:
            state.undo_incomplete |= work.status == "abandoned" and work.task.purpose != "hook"
            if work.status in (None, "completed"):
                _list(batch, work)
                state.orders_to_send[work] = "stop"
        # An undo of the whole task takes over from the partial ones, whose order no longer matters.
        if earlier is not None and not (work.task.started and work.task.started.batch):
            _begin_next_level(state, earlier)


def _stop_call(state: RunState, call: CallState) -> None:
    task = call.own
    outcomes.settle_call(state, call, "cancelled", None)
    if task.id in state.open:
        assert call.batch is not None
        _list(call.batch, call)
        _stop_started(state, task)
        # The undo of a whole run stops its forward tasks by itself.
        if task.stop_us is None and not (state.undoing and task.purpose == "forward"):
            state.tasks_to_stop[task] = None
        return
    pending = _mark_for_undo(state, task)
    pending.then = None
    if call.status == "completed" and not pending.is_final:
        call.status = "compensated"
    _update_task(state, task)


# The members of an undo


def is_being_undone(child: ChildState) -> bool:
    """Returns whether the undo of the task that started a child run, or of a scope in it, covers it."""
    return child.batch is not None


def awaits_undo(work: StartedWork) -> bool:
    """Returns whether a called step or a child run is listed for undoing, and is not undone yet."""
    return work.batch is not None and work in work.batch.to_undo.get(work.level, ())


def child_status_changed(state: RunState, child: ChildState) -> None:
    """Updates the progress of an undo, when a child that it covers has ended or restarted its own undo."""
    assert child.batch is not None
    if child.status is None:
        if child.id not in state.pivots:
            _list(child.batch, child)
    elif awaits_undo(child):
        state.undo_incomplete |= child.status == "abandoned" and child.task.purpose != "hook"
        _unlist(child.batch, child)
    _update_starter(state, child)


def _list(batch: UndoBatch, work: StartedWork) -> None:
    levels = batch.to_undo
    if work.level not in levels:
        # A level that has begun stays last, and so holds back the others until it is undone again.
        is_out_of_order = levels and work.level < next(reversed(levels))
        levels[work.level] = {}
        if is_out_of_order and work.level not in batch.levels_begun:
            levels = batch.to_undo = dict(sorted(levels.items()))
    levels[work.level][work] = None


def _unlist(batch: UndoBatch, work: StartedWork) -> None:
    if (level := batch.to_undo.get(work.level)) is not None:
        level.pop(work, None)
        if not level:
            del batch.to_undo[work.level]


# Finding what is undone next


def update_progress(state: RunState, task: TaskState) -> None:
    """Works out what can be undone next after a task's undo has changed, in its callers and earlier steps."""
    _update_task(state, task)
    if task.call is not None:
        _update_starter(state, task.call)
    elif state.forward_stopped and task.node.index >= 0:
        _update_steps(state, task.node.name)


def _update_starter(state: RunState, work: StartedWork) -> None:
    group = work.task.started
    if work.batch is not None and group is not None and work.batch is not group.batch:
        _begin_next_level(state, work.batch)
    update_progress(state, work.task)


def _begin_next_level(state: RunState, batch: UndoBatch) -> None:
    """Lets the latest level of an undo begin, unless it has begun. Wakes its waiter if none is left."""
    if not batch.to_undo:
        if (waiter := batch.waiter) is not None and waiter.wait is not None and waiter.wait.batch is batch:
            state.waits_to_end[waiter] = None
    elif (level := next(reversed(batch.to_undo))) not in batch.levels_begun:
        batch.levels_begun.add(level)
        for work in list(batch.to_undo[level]):
            if type(work) is CallState:
                _update_task(state, work.own)
            elif type(work) is ChildState:
                state.orders_to_send[work] = "undo"


def _has_turn(state: RunState, task: TaskState) -> bool:
    if (call := task.call) is not None:
        return call.has_turn or (call.batch is not None and call.level in call.batch.levels_begun)
    # No compensation begins between the start of a run's undo and the end of its last forward task.
    return not state.steps[task.node.name].followers_to_undo and state.undoing == state.forward_stopped


def _update_task(state: RunState, task: TaskState) -> None:
    """Schedules the next part of a task's undo, and notes whether the task is now fully undone.

    Nothing is scheduled until all that came after the task is undone. What the task has started then goes
    first, and its compensations after that.
    """
    pending, call, name = task.pending_undo, task.call, task.node.name
    if pending is None or (state.abandoned and task.purpose != "hook"):
        return
    batch, has_turn = task.started and task.started.batch, _has_turn(state, task)
    if has_turn and batch:
        _begin_next_level(state, batch)
    has_members = bool(batch and batch.to_undo)
    if has_turn and pending.to_compensate and pending.compensation is None and not has_members:
        state.tasks_to_compensate.setdefault(name, {})[task] = None
    elif name in state.tasks_to_compensate:
        state.tasks_to_compensate[name].pop(task, None)
        if not state.tasks_to_compensate[name]:
            del state.tasks_to_compensate[name]
    is_done = not (pending.to_compensate or pending.compensation or has_members)
    state.steps[name].tasks_to_undo += pending.is_done - is_done
    pending.is_done = is_done
    if call is not None and call.batch is not None:
        (_unlist if is_done else _list)(call.batch, call)
    state.tasks_to_bypass.pop(task, None)
    if is_done and pending.then and not (state.undoing and task.purpose == "forward"):
        if call is not None and pending.then == "raise":
            outcomes.settle_call(state, call, "compensated", task.error)
        else:
            state.tasks_to_bypass[task] = None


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
