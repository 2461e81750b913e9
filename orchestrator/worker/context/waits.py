"""This module suspends a step until something happens, and implements `ctx.sleep` and `ctx.wait_for`."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from orchestrator.durations import Duration, seconds, timeout_or_none
from orchestrator.errors import DefinitionError
from orchestrator.events.types import WaitKind
from orchestrator.limits import check_name
from orchestrator.rules.state import RecordedCall
from orchestrator.rules.waits import BeginWait
from orchestrator.saga.codec import ANY_JSON, codec_of
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import (
    Suspended,
    caused_by_wait,
    decode_stored,
    misuse,
    validating,
)


class StepWaits:
    """A `StepWaits` suspends a step that begins a wait, and gives it the wait's outcome when it reruns."""

    def __init__(self, calls: StepCalls) -> None:
        self._calls, self._state, self._record = calls, calls.state, calls.record
        # The asyncio task or thread that began the wait that ends this pass.
        self._waiting_flow: object = None
        self._lock = threading.Lock()

    def wait(
        self,
        name: str,
        kind: WaitKind,
        timeout: Duration | None,
        signal: str | None = None,
        children: Iterable[str] = (),
        topic: str | None = None,
        after_version: int = 0,
    ) -> RecordedCall:
        """Returns the stored outcome of the named wait. If it has none, begins it and raises `Suspended`."""
        state = self._state
        self.refuse_concurrent_wait(name)
        with self._calls.open(name, kind) as call, validating():
            self._record.errors.on_named_call()
            if call.stored is not None:
                return call.stored
            limit_s, flow = _timeout_s(name, kind, timeout), calling_task.caller().flow
            if limit_s is None and calling_task.is_under_asyncio_timeout(flow, state.main_flow):
                raise DefinitionError(
                    f"An asyncio timeout cannot end the wait {name!r}, since the step does not run while it "
                    "waits. Give the wait itself a timeout=."
                )
            self._record.check_new_call(call)
            task, fence, ids = state.claim.task.id, state.claim.fence, list(children)
            wait = BeginWait(
                task, fence, name, kind, limit_s, signal, ids, topic, after_version, 0, call.trace()
            )
            with self._lock:
                self.refuse_concurrent_wait(name)
                self._waiting_flow, state.wait = flow, state.wait or wait
            raise Suspended

    def wait_for_signal(
        self, signal: str, timeout: Duration | None, name: str | None, payload_type: Any
    ) -> Any:
        """Waits for a signal and returns its decoded payload. Raises `TimeoutError` if none comes in time."""
        with validating():
            signal = check_name(signal, "A signal's name")
            codec = ANY_JSON if payload_type is None else codec_of(payload_type, f"Signal {signal!r}")
        name = signal if name is None else name
        stored = self.wait(name, "signal", timeout, signal=signal)
        with caused_by_wait(name):
            if stored.outcome == "timed_out":
                raise TimeoutError(f"Signal {signal!r} did not come in time.")
            # If a later call is stored, an earlier pass has already accepted this payload.
            decode = partial(codec.decode_foreign, again=name != self._record.last_stored)
            return decode_stored(decode, stored.value, f"The payload of signal {signal!r}")

    def refuse_concurrent_wait(self, name: str) -> None:
        """Fails the attempt if another asyncio task or thread of the step has already begun a wait."""
        state, first = self._state, self._state.wait
        if first is None or state.fatal_error is not None or calling_task.caller().flow is self._waiting_flow:
            return
        # A wait that is over does not count. Nor does one in a `finally` block that runs as the pass ends.
        if name not in self._record.stored_calls and self._record.handled_error() is None:
            state.fatal_error = misuse(
                f"Step {state.claim.task.node.name!r} waits for {first.name!r} and {name!r} at once, but a "
                "step has one wait at a time. Wait for them in turn, send one signal with the answer as its "
                "payload, or spawn children and use ctx.gather or ctx.first."
            )
            raise state.fatal_error


def _timeout_s(name: str, kind: WaitKind, given: Duration | None) -> float | None:
    """Converts a wait's duration to seconds. A negative one counts as 0, as `due - now` may be negative."""
    with suppress(TypeError):
        if given is not None and given < (timedelta() if isinstance(given, timedelta) else 0):  # type: ignore[operator]
            return 0
    return seconds(given, f"The duration of sleep {name!r}") if kind == "sleep" else timeout_or_none(given)
