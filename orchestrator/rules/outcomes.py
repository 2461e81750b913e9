"""This module records how a task's called steps and concurrent waits end, and finds the waits that this ends.

The functions here are called by the evolve functions of other modules, and produce no events.
"""

from typing import Any

from orchestrator.events.types import Outcome, WaitOutcome
from orchestrator.rules.state import CallState, RecordedCall, RunState, StartedWork, TaskState, WaitState

_OUTCOMES: dict[Outcome, WaitOutcome] = {
    "completed": "completed",
    "compensated": "failed",
    "cancelled": "failed",
}


def add_subtask(caller: TaskState, subtask: TaskState) -> None:
    """Notes that a task has begun a call of a step, or a concurrent wait, that has no outcome yet."""
    if caller.subtasks is None:
        caller.subtasks = {}
    caller.subtasks[subtask] = None


def record(state: RunState, caller: TaskState, subtask: TaskState, name: str, outcome: RecordedCall) -> None:
    """Stores the outcome of a called step or a concurrent wait, and wakes the caller if it waits for that."""
    if caller.outcomes is None:
        caller.outcomes = {}
    caller.outcomes[name] = outcome
    if caller.subtasks:
        caller.subtasks.pop(subtask, None)
    if caller.wait is not None and caller.wait.kind == "outcomes" and is_met(state, caller, caller.wait):
        state.waits_to_end[caller] = None


def settle_call(state: RunState, call: CallState, status: Outcome, value: Any) -> None:
    """Gives the caller of a step the call's result or failure, unless the call has an outcome already."""
    if call.status is not None:
        return
    call.status, call.ended_version, group = status, state.version, call.task.started
    # The caller may act on this outcome, so what it starts from now on is undone before this call.
    if group is not None and group.min_level <= call.level:
        group.min_level = call.level + 1
    record(state, call.task, call.own, call.name, RecordedCall("step", value, 0, _OUTCOMES[status]))
    if call.waiters:
        wake_waiters(state, call)


def wake_waiters(state: RunState, work: StartedWork) -> None:
    """Wakes each task whose wait is settled now that a called step or a child run has ended."""
    waiters, work.waiters = work.waiters, []
    for task in waiters:
        if (wait := task.wait) is not None and work in wait.pending:
            wait.pending.remove(work)
            if not wait.pending or decides_wait(wait, work):
                state.waits_to_end[task] = None


def decides_wait(wait: WaitState, work: StartedWork) -> bool:
    """Returns whether the end of one called step or child decides a wait for several, whatever the rest do.

    It does so by completing in a `ctx.first`, by failing in a `ctx.gather`, and always in a `ctx.select`.
    """
    if work.status is None or wait.kind == "select":
        return work.status is not None
    return (work.status == "completed") == (wait.kind == "first")


def is_met(state: RunState, task: TaskState, wait: WaitState) -> bool:
    """Returns whether a task's wait can end now, as far as the run's own state can show."""
    if wait.kind == "outcomes":
        outcomes = task.outcomes or ()
        return len(outcomes) > wait.after_version and all(name in outcomes for name in wait.needs)
    if wait.batch is not None:
        return not wait.batch.to_undo
    if any(name in state.signals for name in wait.signals):
        return True
    return bool(wait.members) and (not wait.pending or any(decides_wait(wait, each) for each in wait.members))
