"""This module decides when a task's wait or delay ends.

A step can wait for a time, signals, called steps, child runs, the undo of a scope, an entity, a shared fact
(a versioned value) or a group decision (a vote, consensus or auction). A waiting task has no claim, and each
wait has exactly one outcome.

A function can also have several waits at once. Each of those is a task with the role `wait`. The function's
own task goes on running, or waits for the next of their outcomes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.events.types import AskedQuestion, Failure, Payload, WaitKind
from orchestrator.rules import checkpoints, claims, failures, outcomes, run, signals, tasks, undo
from orchestrator.rules.checkpoints import NO_TRACE, CallTrace
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.state import (
    DEADLINE_TASK,
    CallState,
    ChildState,
    RecordedCall,
    RunState,
    StartedWork,
    TaskState,
    WaitState,
)
from orchestrator.rules.tasks import holds_claim, task_event

_POSSIBLE_OUTCOMES = {
    "sleep": ("elapsed",),
    "signal": ("signalled", "timed_out"),
    "question": ("answered", "timed_out"),
    "gather": ("completed", "failed", "timed_out"),
    "first": ("completed", "failed", "timed_out"),
    "select": ("signalled", "completed", "failed", "timed_out"),
    "fact": ("met", "timed_out"),
    "decision": ("met", "timed_out"),
    "entity": ("met", "timed_out"),
    "undo": ("met",),
    "outcomes": ("met",),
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
    # The version of the fact, decision or entity's run that already satisfies the wait, or 0.
    met_by_version: int = 0
    trace: CallTrace = NO_TRACE
    signals: Sequence[str] = ()
    calls: Sequence[str] = ()
    # The wait becomes a task of its own, and this task keeps its claim.
    is_concurrent: bool = False
    # For the undo of a scope: the error that is leaving the scope, and the call or wait that caused it.
    error: Failure | None = None
    caused_by: str | None = None
    # For a sleep until a time: that time. `seconds` is then only the worker's estimate.
    until_us: int | None = None
    question: AskedQuestion | None = None


@decides(BeginWait)
def _begin_wait(state: RunState, command: BeginWait, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if command.kind != "outcomes" and not all(name in (task.calls or ()) for name in command.calls):
        # A function does not wait for the commit of a call that it starts, so it may not know of a refusal.
        deferred = task_event(task, events.TaskDeferred, fence=command.fence, delay=0)
        return (
            []
            if command.is_concurrent
            else claims.events_for_pause(state, task, command.fence, [deferred], now_us)
        )
    if command.is_concurrent:
        if not checkpoints.is_new_call(state, task, command, now_us):
            return []
        tasks.require_may_begin_work(state, task, command.fence, now_us)
    error = command.error if holds_claim(task, command.fence) else None
    if error and not undo.past_pivot(state).isdisjoint(_members(state, task, command)):
        return failures.fail_attempt(state, task, error, "other", escalate="pivot", wait=command.caused_by)
    *answers, started = checkpoints.call_events(
        task,
        command,
        events.WaitStarted,
        kind=command.kind,
        seconds=command.seconds if command.until_us is None else max(command.until_us - now_us, 0) / 1e6,
        signal=command.signal,
        signals=list(command.signals),
        children=list(command.children),
        calls=list(command.calls),
        topic=command.topic,
        after_version=command.after_version,
        question=command.question,
    )
    own: dict[str, Any] = {}
    if command.is_concurrent:
        own = {"task": state.last_task + 1, "role": "wait", "compensation": False}
        enqueued = events.TaskEnqueued(step=task.node.name, index=task.index, of=task.id, **own)
        decided = [*answers, enqueued, started := started.model_copy(update=own)]
    else:
        decided = claims.events_for_pause(state, task, command.fence, [*answers, started], now_us)
    if command.met_by_version and decided and decided[-1] is started:
        decided.append(_end_as_met(task, command.name, command.met_by_version).model_copy(update=own))
    return decided


def _members(state: RunState, caller: TaskState, wait: BeginWait | events.WaitStarted) -> list[StartedWork]:
    calls = caller.calls or {}
    return [*(calls[name].value for name in wait.calls), *(state.children[each] for each in wait.children)]


def caller_of(task: TaskState) -> TaskState:
    """Returns the task whose function waits: the task itself, unless that is only a concurrent wait."""
    return task.of if task.role == "wait" and task.of is not None else task


def _can_start_wait(state: RunState, event: events.WaitStarted) -> bool:
    """Returns whether an imported `WaitStarted` is from the task's current claim, and has the right fields.

    Which fields it needs depends on the kind of wait. For example, a sleep needs `seconds`.
    """
    task, kind, has_members = state.tasks[event.task], event.kind, bool(event.children or event.calls)
    needed = kind == "signal", kind in ("fact", "decision", "entity"), kind == "question"
    has_fields = needed == (event.signal is not None, event.topic is not None, event.question is not None)
    if kind == "select":
        has_fields &= (has_members or bool(event.signals)) and len({*event.signals}) == len(event.signals)
    else:
        has_fields &= not event.signals and (kind != "sleep" or event.seconds is not None)
        has_fields &= kind == "outcomes" or has_members == (kind in ("gather", "first", "undo"))
    caller = caller_of(task)
    are_own = kind == "outcomes" or all(
        isinstance(each, StartedWork) and each.task is caller for each in _members(state, caller, event)
    )
    is_idle = task is caller or (task.phase == "ready" and kind != "outcomes")
    return holds_claim(caller, event.fence) and has_fields and are_own and is_idle


@evolves(events.WaitStarted, valid_if=_can_start_wait)
def _on_started(state: RunState, event: events.WaitStarted, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if (caller := caller_of(task)) is task:
        task.may_have_effect = True
        tasks.pause_attempt(state, task, at_us)
        checkpoints.note_progress(task, event)
    else:
        checkpoints.record_subtask(caller, task, event, event.kind, task)
    members = [] if event.kind == "outcomes" else _members(state, caller, event)
    task.wait = wait = WaitState(
        name=event.name,
        kind=event.kind,
        signals=event.signals if event.signal is None else (event.signal,),
        members=members,
        pending={each for each in members if each.status is None and event.kind != "undo"},
        topic=event.topic,
        after_version=event.after_version,
        needs=event.calls,
        required=event.required,
        asked=event.asked,
        question=event.question,
        version=state.version,
        since_us=at_us,
    )
    # A hook that asks a question is not told of it, or `on_question` could call itself without end.
    if event.question is not None and "on_question" in state.graph.hooks and caller.purpose != "hook":
        state.hooks_to_call["on_question", state.version] = None, state.version
    task.phase = "delayed" if event.kind == "sleep" else "waiting"
    for name in wait.signals:
        state.signal_waiters.setdefault(name, {})[task] = None
    for each in wait.pending:
        each.waiters.append(task)
    if event.kind == "undo":
        wait.batch = undo.undo_some(state, members)
        wait.batch.waiter = task
    is_met = outcomes.is_met(state, task, wait)
    if is_met or event.seconds == 0:
        state.waits_to_end[task] = None
    if not is_met and event.seconds is not None:
        task.due_us = at_us + micros(event.seconds)
    return task


@dataclass(slots=True)
class InterruptWait(Command):
    """This command ends a task's wait for its next outcome early, because its function has more to do.

    `fence` is the fencing token of the claim that began the wait.
    """

    task: int
    fence: int


@decides(InterruptWait)
def _interrupt(state: RunState, command: InterruptWait, now_us: int) -> list[Payload]:
    task = state.tasks.get(command.task)
    if task is None or task.wait is None or (task.wait.kind, task.fence) != ("outcomes", command.fence):
        return []
    return [_end_as_met(task, task.wait.name, 0)]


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
    if task.role == "wait":
        tasks.close(state, task, "completed")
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
    if not outcomes.is_met(state, task, wait) or (task.due_us is not None and task.due_us <= now_us):
        return _end_by_time(task, wait)
    if wait.kind == "signal":
        return task_event(task, events.WaitEnded, name=wait.name, outcome="signalled")
    if wait.kind in ("outcomes", "undo"):
        return _end_as_met(task, wait.name, 0)
    deciders = [each for each in wait.members if outcomes.decides_wait(wait, each)]
    decider = min(deciders, key=lambda each: each.ended_version, default=None)
    if arrivals := [(state.signals[name][0][0], name) for name in wait.signals if name in state.signals]:
        version, name = min(arrivals)
        if decider is None or version < decider.ended_version:
            return task_event(task, events.WaitEnded, name=wait.name, outcome="signalled", signal=name)
    if decider is None and wait.kind == "first":
        # Every one of them has failed.
        decider = max(wait.members, key=lambda each: each.ended_version)
    return task_event(
        task,
        events.WaitEnded,
        name=wait.name,
        outcome="completed" if decider is None or decider.status == "completed" else "failed",
        child=decider.id if type(decider) is ChildState else None,
        call=decider.name if type(decider) is CallState else None,
    )


def _end_by_time(task: TaskState, wait: WaitState) -> Payload:
    outcome = "elapsed" if wait.kind == "sleep" else "timed_out"
    return task_event(task, events.WaitEnded, name=wait.name, outcome=outcome)


def _end_as_met(task: TaskState, name: str, version: int) -> Payload:
    return task_event(task, events.WaitEnded, name=name, outcome="met", version=version)


def _can_end_wait(state: RunState, event: events.WaitEnded) -> bool:
    wait = state.tasks[event.task].wait
    if wait is None or (event.outcome == "answered") != (event.answer is not None):
        return False
    approvers = wait.question.approvers if wait.question else None
    if event.answer and approvers is not None and event.answer.by not in approvers:
        return False
    return wait.name == event.name and event.outcome in _POSSIBLE_OUTCOMES[wait.kind]


@evolves(events.WaitEnded, valid_if=_can_end_wait)
def _on_ended(state: RunState, event: events.WaitEnded, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    caller, wait = caller_of(task), tasks.stop_waiting(state, task)
    ended = RecordedCall(wait.kind, None, 0, event.outcome, members=wait.members, required=wait.required)
    if wait.question is not None:
        ended = ended._replace(value=event.answer, asked=wait.asked)
    elif event.outcome == "signalled":
        name = event.signal or wait.signals[0]
        version, payload = signals.consume(state, name)
        ended = ended._replace(value=payload, signal=(name, version))
        _keep_waiting_if_consumed(state, name)
    elif wait.topic is not None:
        ended = ended._replace(value=event.version)
    elif wait.members and wait.kind != "undo":
        ended = ended._replace(value=_take_results(state, caller, wait, event))
    for name in wait.signals:
        signals.wake_first_waiter(state, name)
    if task is not caller:
        tasks.close(state, task, "completed")
        outcomes.record(state, caller, task, event.name, ended)
        return task
    if wait.kind != "outcomes":
        checkpoints.record_call(task, event.name, ended)
    task.phase, task.due_us = "ready", None
    tasks.rank_after_wait(state, task, at_us)
    return task


def _keep_waiting_if_consumed(state: RunState, signal: str) -> None:
    """Keeps a task waiting that was about to get a signal, which a `select` has consumed before it."""
    for waiter in state.signal_waiters.get(signal, ()):
        if waiter in state.waits_to_end and waiter.wait and not outcomes.is_met(state, waiter, waiter.wait):
            del state.waits_to_end[waiter]
        break


def _take_results(
    state: RunState, caller: TaskState, wait: WaitState, event: events.WaitEnded
) -> list[StartedWork]:
    """Notes what an ended wait means for its called steps and children, and returns those that it reports."""
    reported = wait.members
    if event.child is not None:
        reported = [state.children[event.child]]
    elif event.call is not None:
        reported = [(caller.calls or {})[event.call].value]
    if event.outcome == "completed":
        for each in reported:
            each.result_taken = True
    group = caller.started
    assert group is not None
    # The step may act on this outcome, so what it starts next is undone before these.
    if wait.kind == "select":
        if event.outcome != "timed_out":
            group.min_level = max(group.min_level, reported[0].level + 1)
        return reported
    if any(type(each) is ChildState for each in wait.members):
        group.min_level = group.max_level + 1
    for each in wait.pending:
        if type(each) is ChildState:
            state.awaited_children.pop(each, None)
    for each in wait.members if wait.kind == "first" else wait.pending:
        if not (each.passed_over or undo.is_final(state, each)):
            each.passed_over, each.committed_version = True, state.committed_version
    return reported


def forget_failed_wait(task: TaskState) -> None:
    """Removes the stored outcome of the call or wait that made a task fail, so that a retry repeats it.

    The retry also starts again the awaited steps and child runs that were undone. A wait is not removed if
    the step has stored another `ctx` call since, because the step has then acted on the wait's outcome.
    """
    calls, name = task.calls, task.failed_wait
    if not calls or name not in calls:
        return
    ended = checkpoints.outcome_of(task, name)
    if type(call := calls[name].value) is CallState:
        checkpoints.forget_undone(task, [call])
    elif ended.outcome is not None and (name in (task.outcomes or ()) or next(reversed(calls)) == name):
        undone, to_visit = set[StartedWork](), list(ended.members)
        while to_visit:
            if (work := to_visit.pop()).status in ("compensated", "cancelled") and work not in undone:
                undone.add(work)
                to_visit += work.after if type(work) is ChildState else ()
        checkpoints.forget_undone(task, undone, [name])
