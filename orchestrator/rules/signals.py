"""This module decides whether a run accepts a signal, and buffers each signal until a wait consumes it."""

from bisect import insort
from collections import deque
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import Conflict, LimitExceeded, Refused
from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_BUFFERED_SIGNALS
from orchestrator.rules.handler_registry import Command, always, decides, evolves, operator_action
from orchestrator.rules.run import check_version
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.rules.state import RunState


@dataclass(slots=True)
class SignalRun(Command):
    """This command sends a signal to a run. A signal with an `id` counts once, however often it is sent."""

    name: str
    payload: Any = None
    id: str | None = None
    expected_version: int | None = None


@decides(SignalRun)
def _signal(state: RunState, command: SignalRun, now_us: int) -> list[Payload]:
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
    """Returns whether there is any signal that the run would accept now."""
    return _signal_refusal(state, next(iter(state.signal_waiters), "")) is None


def _signal_refusal(state: RunState, name: str) -> Refused | LimitExceeded | None:
    if name in state.signal_waiters:
        return None
    if state.ended_us is not None:
        return Refused(f"Run {state.id!r} has ended as {state.status}, so it takes no signal.")
    if state.undoing:
        return Refused(f"Run {state.id!r} is being undone, and no compensation waits for signal {name!r}.")
    if state.buffered_signals >= MAX_BUFFERED_SIGNALS:
        return LimitExceeded(
            f"Run {state.id!r} has {MAX_BUFFERED_SIGNALS:,} signals that no step has consumed, which is the "
            "limit. Check the signal's name, or send it once the run has caught up."
        )
    return None


@evolves(events.SignalReceived, valid_if=always)
def _on_received(state: RunState, event: events.SignalReceived, at_us: int) -> None:
    if event.id is not None:
        state.signal_ids[event.name, event.id] = digest(event.payload)
    _buffer(state, event)


@evolves(events.SignalKept, valid_if=always)
def _on_kept(state: RunState, event: events.SignalKept, at_us: int) -> None:
    _buffer(state, event)


def _buffer(state: RunState, event: events.SignalKept | events.SignalReceived) -> None:
    state.signals.setdefault(event.name, deque()).append((state.version, event.payload))
    state.buffered_signals += 1
    wake_first_waiter(state, event.name)


def consume(state: RunState, name: str) -> tuple[int, Any]:
    """Removes the oldest buffered signal with this name, and returns its event's version and its payload."""
    oldest = state.signals[name].popleft()
    state.buffered_signals -= 1
    if not state.signals[name]:
        del state.signals[name]
    return oldest


def put_back(state: RunState, name: str, version: int, payload: Any) -> None:
    """Buffers a consumed signal again, at its place among the others."""
    insort(state.signals.setdefault(name, deque()), (version, payload), key=lambda each: each[0])
    state.buffered_signals += 1
    wake_first_waiter(state, name)


def wake_first_waiter(state: RunState, name: str) -> None:
    """If a signal with this name is buffered, wakes the task that has waited longest for one."""
    if name in state.signals and name in state.signal_waiters:
        state.waits_to_end[next(iter(state.signal_waiters[name]))] = None
