"""Waits and signals. A wait holds no claim, and has exactly one outcome."""

from collections import deque
from typing import Any

from orchestrator.durations import micros
from orchestrator.errors import Conflict, LimitExceeded, Refused
from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_BUFFERED_SIGNALS
from orchestrator.rules import checkpoints, commands, priority, task_transitions
from orchestrator.rules.common import check_version, task_event
from orchestrator.rules.derived_keys import digest
from orchestrator.rules.dispatch import operator_action
from orchestrator.rules.state import ChildState, Memo, RunState, TaskState, WaitState
from orchestrator.rules.tasks import pause


def begin(state: RunState, command: commands.BeginWait, now_us: int) -> list[Payload]:
    started = checkpoints.call(
        state.tasks[command.task],
        command,
        events.WaitStarted,
        kind=command.kind,
        seconds=command.seconds,
        signal=command.signal,
        children=list(command.children),
        topic=command.topic,
        after_version=command.after_version,
    )
    found = pause(state, command, started, now_us)
    if command.found and found == started:
        found.append(_met(state.tasks[command.task], command.name, command.found))
    return found


def notice(state: RunState, command: commands.NotifyWaiter, now_us: int) -> list[Payload]:
    """What came in time counts, however late the run hears of it."""
    task = state.tasks[command.task]
    assert task.wait is not None
    if task.due_us is not None and task.due_us <= command.since_us:
        return [run_out(task, task.wait)]
    return [_met(task, task.wait.name, command.version)]


def signal(state: RunState, command: commands.SignalRun, now_us: int) -> list[Payload]:
    if command.id is not None and (command.name, command.id) in state.signal_ids:
        if state.signal_ids[command.name, command.id] not in ("", digest(command.payload)):
            raise Conflict(
                f"Run {state.id!r} has had signal {command.name!r} with the id {command.id!r} and another "
                "payload. Use another id."
            )
        return []
    check_version(state, command.expected_version, "signal it")
    if refusal := _signal_refusal(state, command.name):
        raise refusal
    return [events.SignalReceived(name=command.name, payload=command.payload, id=command.id)]


@operator_action("signal")
def _allows_signal(state: RunState) -> bool:
    """Returns whether the run accepts a signal of some name."""
    return _signal_refusal(state, next(iter(state.listeners), "")) is None


def _signal_refusal(state: RunState, name: str) -> Refused | LimitExceeded | None:
    if name in state.listeners:
        return None
    if state.ended_us is not None:
        return Refused(f"Run {state.id!r} has ended as {state.status}, so it takes no signal.")
    if state.undoing:
        return Refused(f"Run {state.id!r} is being undone, and no compensation waits for signal {name!r}.")
    if state.buffered >= MAX_BUFFERED_SIGNALS:
        return LimitExceeded(
            f"Run {state.id!r} has {MAX_BUFFERED_SIGNALS:,} signals that no step has consumed, which is the "
            "limit. Check the signal's name, or send it once the run has caught up."
        )
    return None


def run_out(task: TaskState, wait: WaitState) -> Payload:
    outcome = "elapsed" if wait.kind == "sleep" else "timed_out"
    return task_event(task, events.WaitEnded, name=wait.name, outcome=outcome)


def end_next(state: RunState, now_us: int) -> Payload:
    """What comes after a wait's time is too late, even if no sweep has seen that yet."""
    task = next(iter(state.wakeable))
    wait = task.wait
    assert wait is not None
    if not _is_met(state, wait) or (task.due_us is not None and task.due_us <= now_us):
        return run_out(task, wait)
    if wait.kind == "signal":
        return task_event(task, events.WaitEnded, name=wait.name, outcome="signalled")
    completes = wait.kind == "first"
    deciders = [child for child in wait.children if _decides(wait, child)]
    if not deciders:
        last = max(wait.children, key=lambda child: child.ended_version).id if completes else None
        outcome = "failed" if completes else "completed"
        return task_event(task, events.WaitEnded, name=wait.name, outcome=outcome, child=last)
    first = min(deciders, key=lambda child: child.ended_version).id
    return task_event(
        task, events.WaitEnded, name=wait.name, outcome="completed" if completes else "failed", child=first
    )


def on_started(state: RunState, event: events.WaitStarted, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.uncertain = True
    task_transitions.pause(state, task, at_us)
    checkpoints.note_place(task, event)
    children = [state.children[child] for child in event.children]
    pending = {child for child in children if child.status is None}
    task.wait = wait = WaitState(
        event.name,
        event.kind,
        event.signal,
        children,
        pending,
        event.topic,
        event.after_version,
        event.required,
    )
    task.phase = "delayed" if event.kind == "sleep" else "waiting"
    if event.signal is not None:
        state.listeners.setdefault(event.signal, {})[task] = None
    met = _is_met(state, wait)
    if met or event.seconds == 0:
        state.wakeable[task] = None
    if not met and event.seconds is not None:
        task.due_us = at_us + micros(event.seconds)
    return task


def on_ended(state: RunState, event: events.WaitEnded, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    wait = task_transitions.stop_waiting(state, task)
    value: Any = wait.children if event.child is None else [state.children[event.child]]
    if wait.signal is not None:
        value = _consume(state, wait.signal) if event.outcome == "signalled" else None
        _offer(state, wait.signal)
    elif wait.topic is not None:
        value = event.version
    if task.brood is not None and wait.children:
        # The step may act on what it has learnt, so its next children are undone before these.
        task.brood.floor = task.brood.top + 1
        for child in wait.pending:
            state.awaited.pop(child, None)
        _note_children(wait, value if event.outcome == "completed" else [])
    memo = Memo(wait.kind, value, outcome=event.outcome, children=wait.children, required=wait.required)
    checkpoints.remember(task, event.name, memo)
    task.phase, task.due_us = "ready", None
    priority.woke(state, task, at_us)
    return task


def on_signal(state: RunState, event: events.SignalReceived, at_us: int) -> None:
    state.signals.setdefault(event.name, deque()).append(event.payload)
    state.buffered += 1
    if event.id is not None:
        state.signal_ids[event.name, event.id] = digest(event.payload)
    _offer(state, event.name)


def forget_failed(task: TaskState) -> None:
    """So that the step waits anew, and spawns again those children that it waited for and that are undone.

    If it has stored anything since, it has acted on the wait's outcome, which must then stand.
    """
    memos = task.memos
    if not memos or next(reversed(memos)) != task.failed_wait:
        return
    pending = list(memos.popitem()[1].children)
    while pending:
        child = pending.pop()
        if (
            child.status in ("compensated", "cancelled")
            and child.name in memos
            and memos[child.name].value is child
        ):
            checkpoints.loosen(task, list(memos).index(child.name))
            del memos[child.name]
            pending += child.after


def child_ended(state: RunState, child: ChildState) -> None:
    wait = child.task.wait
    if wait is not None and child in wait.pending:
        wait.pending.remove(child)
        if not wait.pending or _decides(wait, child):
            state.wakeable[child.task] = None


def _note_children(wait: WaitState, taken: list[ChildState]) -> None:
    for child in wait.children if wait.kind == "first" else wait.pending:
        child.passed_over = True
    for child in taken:
        child.taken = True


def _met(task: TaskState, name: str, version: int) -> Payload:
    return task_event(task, events.WaitEnded, name=name, outcome="met", version=version)


def _decides(wait: WaitState, child: ChildState) -> bool:
    """One child that completes ends a `first`, and one that does not ends a `gather`."""
    return child.status is not None and (child.status == "completed") == (wait.kind == "first")


def _is_met(state: RunState, wait: WaitState) -> bool:
    if wait.children:
        return not wait.pending or any(_decides(wait, child) for child in wait.children)
    return wait.signal in state.signals


def _consume(state: RunState, name: str) -> Any:
    payload = state.signals[name].popleft()
    state.buffered -= 1
    if not state.signals[name]:
        del state.signals[name]
    return payload


def _offer(state: RunState, name: str) -> None:
    """To the task that has waited longest."""
    if name in state.signals and name in state.listeners:
        state.wakeable[next(iter(state.listeners[name]))] = None
