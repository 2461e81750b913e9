"""This module decides when a task's wait or delay ends.

A step can wait for a time, a signal, child runs, a shared fact (a versioned value) or a group decision (a
vote, consensus or auction). A waiting task has no claim, and each wait has exactly one outcome.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.events.types import Payload, WaitKind
from orchestrator.rules import checkpoints, claims, run, signals, tasks
from orchestrator.rules.checkpoints import NO_TRACE, CallTrace
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.state import DEADLINE_TASK, ChildState, RecordedCall, RunState, TaskState, WaitState
from orchestrator.rules.tasks import is_from_holder, task_event

_POSSIBLE_OUTCOMES = {
    "sleep": ("elapsed",),
    "signal": ("signalled", "timed_out"),
    "gather": ("completed", "failed", "timed_out"),
    "first": ("completed", "failed", "timed_out"),
    "fact": ("met", "timed_out"),
    "decision": ("met", "timed_out"),
}


@dataclass(slots=True)
class BeginWait(Command):
    """This command gives up a task's claim so that its step can wait. `WaitStarted` describes its fields."""

    task: int
    fence: int
    name: str
    kind: WaitKind
    seconds: float | None = None
    signal: str | None = None
    children: Sequence[str] = ()
    topic: str | None = None
    after_version: int = 0
    # The version of the fact or decision that already satisfies the wait, or 0.
    met_by_version: int = 0
    trace: CallTrace = NO_TRACE


@decides(BeginWait)
def _begin_wait(state: RunState, command: BeginWait, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    started = checkpoints.call_events(
        task,
        command,
        events.WaitStarted,
        kind=command.kind,
        seconds=command.seconds,
        signal=command.signal,
        children=list(command.children),
        topic=command.topic,
        after_version=command.after_version,
    )
    decided = claims.events_for_pause(state, task, command.fence, started, now_us)
    if command.met_by_version and decided == started:
        decided.append(_end_as_met(task, command.name, command.met_by_version))
    return decided


def _can_start_wait(state: RunState, event: events.WaitStarted) -> bool:
    """Returns whether an imported `WaitStarted` is from the task's current claim, and has the right fields.

    Which fields it needs depends on the kind of wait. For example, a sleep needs `seconds`.
    """
    needed = event.kind == "signal", event.kind in ("gather", "first"), event.kind in ("fact", "decision")
    given = event.signal is not None, bool(event.children), event.topic is not None
    has_fields = needed == given and (event.kind != "sleep" or event.seconds is not None)
    return is_from_holder(state, event) and has_fields


@evolves(events.WaitStarted, valid_if=_can_start_wait)
def _on_started(state: RunState, event: events.WaitStarted, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.may_have_effect = True
    tasks.pause_attempt(state, task, at_us)
    checkpoints.note_progress(task, event)
    children = [state.children[child] for child in event.children]
    task.wait = wait = WaitState(
        name=event.name,
        kind=event.kind,
        signal=event.signal,
        children=children,
        pending={child for child in children if child.status is None},
        topic=event.topic,
        after_version=event.after_version,
        required=event.required,
    )
    task.phase = "delayed" if event.kind == "sleep" else "waiting"
    if event.signal is not None:
        state.signal_waiters.setdefault(event.signal, {})[task] = None
    is_met = _is_met(state, wait)
    if is_met or event.seconds == 0:
        state.waits_to_end[task] = None
    if not is_met and event.seconds is not None:
        task.due_us = at_us + micros(event.seconds)
    return task


@dataclass(slots=True)
class WakeTask(Command):
    """This command ends a task's delay or wait, or times the run out, if the time for that has come."""

    task: int


@decides(WakeTask)
def _wake(state: RunState, command: WakeTask, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if task.phase not in ("delayed", "waiting") or task.due_us is None or task.due_us > now_us:
        return []
    if task.id == DEADLINE_TASK:
        return run.time_out(state)
    return [task_event(task, events.TaskDue) if task.wait is None else _end_by_time(task, task.wait)]


def _is_delayed(state: RunState, event: events.TaskDue) -> bool:
    task = state.tasks[event.task]
    return task.phase == "delayed" and task.wait is None


@evolves(events.TaskDue, valid_if=_is_delayed)
def _on_due(state: RunState, event: events.TaskDue, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.phase, task.due_us = "ready", None
    tasks.rank_after_wait(state, task, at_us)
    return task


@dataclass(slots=True)
class NotifyWaiter(Command):
    """This command tells a waiting task that the shared value or group decision it awaits has changed.

    `version` is the version that the value or decision reached, and `since_us` is when it did so.
    """

    task: int
    version: int
    since_us: int


@decides(NotifyWaiter)
def _notify_waiter(state: RunState, command: NotifyWaiter, now_us: int) -> list[Payload]:
    """Ends a task's wait for a shared value or a group decision, which has now changed.

    The wait succeeds if the change came before the wait's deadline, however late this command arrives.
    Otherwise the wait times out.
    """
    task = state.tasks[command.task]
    assert task.wait is not None
    if task.due_us is not None and task.due_us <= command.since_us:
        return [_end_by_time(task, task.wait)]
    return [_end_as_met(task, task.wait.name, command.version)]


def end_next_wait(state: RunState, now_us: int) -> Payload:
    """Returns the event that ends the next wait that is ready to end, such as one whose signal has come.

    A signal or a child's end that comes after the wait's deadline is too late, even if no timer has fired.
    """
    task = next(iter(state.waits_to_end))
    wait = task.wait
    assert wait is not None
    if not _is_met(state, wait) or (task.due_us is not None and task.due_us <= now_us):
        return _end_by_time(task, wait)
    if wait.kind == "signal":
        return task_event(task, events.WaitEnded, name=wait.name, outcome="signalled")
    is_first = wait.kind == "first"
    if deciders := [child for child in wait.children if _decides_wait(wait, child)]:
        outcome = "completed" if is_first else "failed"
        decider: str | None = min(deciders, key=lambda child: child.ended_version).id
    else:
        # Every child of a `first` has failed, or every child of a `gather` has completed.
        outcome = "failed" if is_first else "completed"
        decider = max(wait.children, key=lambda child: child.ended_version).id if is_first else None
    return task_event(task, events.WaitEnded, name=wait.name, outcome=outcome, child=decider)


def child_ended(state: RunState, child: ChildState) -> None:
    """Wakes the task that is waiting for a child run, if the child's end settles the task's wait."""
    wait = child.task.wait
    if wait is not None and child in wait.pending:
        wait.pending.remove(child)
        if not wait.pending or _decides_wait(wait, child):
            state.waits_to_end[child.task] = None


def _end_by_time(task: TaskState, wait: WaitState) -> Payload:
    outcome = "elapsed" if wait.kind == "sleep" else "timed_out"
    return task_event(task, events.WaitEnded, name=wait.name, outcome=outcome)


def _end_as_met(task: TaskState, name: str, version: int) -> Payload:
    return task_event(task, events.WaitEnded, name=name, outcome="met", version=version)


def _decides_wait(wait: WaitState, child: ChildState) -> bool:
    """Returns whether this child run's end decides a wait for several children, whatever the others do.

    A child does so by completing in a `ctx.first` race, or by failing in a `ctx.gather`.
    """
    return child.status is not None and (child.status == "completed") == (wait.kind == "first")


def _is_met(state: RunState, wait: WaitState) -> bool:
    if wait.children:
        return not wait.pending or any(_decides_wait(wait, child) for child in wait.children)
    return wait.signal in state.signals


def _can_end_wait(state: RunState, event: events.WaitEnded) -> bool:
    wait = state.tasks[event.task].wait
    return wait is not None and wait.name == event.name and event.outcome in _POSSIBLE_OUTCOMES[wait.kind]


@evolves(events.WaitEnded, valid_if=_can_end_wait)
def _on_ended(state: RunState, event: events.WaitEnded, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    wait = tasks.stop_waiting(state, task)
    value: Any = wait.children if event.child is None else [state.children[event.child]]
    if wait.signal is not None:
        value = signals.consume(state, wait.signal) if event.outcome == "signalled" else None
        signals.wake_first_waiter(state, wait.signal)
    elif wait.topic is not None:
        value = event.version
    if task.child_group is not None and wait.children:
        # The step may act on this outcome, so the children that it starts next are undone before these.
        task.child_group.min_level = task.child_group.max_level + 1
        for child in wait.pending:
            state.awaited_children.pop(child, None)
        for child in wait.children if wait.kind == "first" else wait.pending:
            child.passed_over = True
        for child in value if event.outcome == "completed" else ():
            child.result_taken = True
    call = RecordedCall(
        wait.kind, value, outcome=event.outcome, children=wait.children, required=wait.required
    )
    checkpoints.record_call(task, event.name, call)
    task.phase, task.due_us = "ready", None
    tasks.rank_after_wait(state, task, at_us)
    return task


def forget_failed_wait(task: TaskState) -> None:
    """Removes the stored outcome of the wait that made a task fail, so that an operator's retry waits again.

    The retry also starts again any awaited child runs that were undone. Nothing is removed if the step has
    stored another `ctx` call since the wait, because the step has then acted on the wait's outcome.
    """
    calls = task.calls
    if not calls or next(reversed(calls)) != task.failed_wait:
        return
    _, wait = calls.popitem()
    to_visit = list(wait.children)
    while to_visit:
        child = to_visit.pop()
        is_recorded = child.name in calls and calls[child.name].value is child
        if is_recorded and child.status in ("compensated", "cancelled"):
            checkpoints.make_optional(task, list(calls).index(child.name))
            del calls[child.name]
            to_visit += child.after
