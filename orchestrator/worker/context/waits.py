"""This module suspends a step until something happens, and implements `ctx.sleep` and `ctx.wait_for`."""

import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from sqlalchemy.util import await_

from orchestrator.async_wrappers import is_on_event_loop
from orchestrator.durations import Duration, seconds, timeout_or_none, to_datetime
from orchestrator.errors import InvalidInput, short_repr
from orchestrator.events.types import WaitKind
from orchestrator.limits import check_name
from orchestrator.rules.state import RecordedCall
from orchestrator.rules.waits import BeginWait
from orchestrator.saga.codec import ANY_JSON, Codec, codec_of
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.async_outcomes import AsyncOutcomes
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import (
    caused_by_wait,
    decode_stored,
    misuse,
    validating,
)

# This begins the name of an answer which says that a wait's value has passed its validators.
_ACCEPTED_PREFIX = "accepted "


class StepWaits:
    """A `StepWaits` suspends a step that begins a wait, and gives it the wait's outcome.

    `async_outcomes` returns the helper for the waits that the step awaits.
    """

    def __init__(self, calls: StepCalls, async_outcomes: Callable[[], AsyncOutcomes]) -> None:
        self._calls, self._state, self._record = calls, calls.state, calls.record
        self._async_outcomes = async_outcomes
        # The asyncio task or thread that began the blocking wait that ends this pass.
        self._blocked_flow: object = None
        self._lock = threading.Lock()

    def wait(self, name: str, kind: WaitKind, timeout: Duration | None, **fields: Any) -> RecordedCall:
        """Returns the outcome of the named wait, which it begins if need be. `fields` are `BeginWait`'s.

        `fields` may also have `arguments`, the `CallArguments` that must be the same in every pass.
        """
        state, record, suspension = self._state, self._record, self._calls.suspension
        is_awaited, wait = is_on_event_loop(), None
        self.refuse_concurrent_wait(name)
        with self._calls.open(name, kind) as call, validating():
            record.errors.on_named_call()
            if (arguments := fields.pop("arguments", None)) is not None:
                record.check_arguments(call, arguments)
            if call.stored is None:
                task, fence, trace = state.claim.task.id, state.claim.fence, call.trace()._replace(answers={})
                wait = BeginWait(
                    task, fence, name, kind, _timeout_s(name, kind, timeout), trace=trace, **fields
                )
                if not is_awaited:
                    record.check_new_call(call)
        if is_awaited:
            outcomes = self._async_outcomes()
            if wait is not None:
                wait.is_concurrent = True
                suspension.add(call, wait)
                outcomes.on_new(call)
            await_(outcomes.outcome_within_run(call))
        elif record.outcome_of(name) is None:
            with self._lock:
                self.refuse_concurrent_wait(name)
                self._blocked_flow = calling_task.caller().flow
            if wait is None:
                return suspension.outcome(name)
            suspension.keep_answers(call)
            suspension.block(wait)
        outcome = record.outcome_of(name)
        assert outcome is not None
        return outcome

    def sleep(self, name: str | Duration | None, duration: Duration | None) -> None:
        """Waits for a duration. The first argument is the sleep's name, unless it is the only one."""
        if duration is None:
            name, duration = None, name
        self.wait(self._sleep_name(name), "sleep", duration)

    def sleep_until(self, when: datetime, name: str | None) -> None:
        """Waits until a time."""
        with validating():
            if not isinstance(when, datetime) or when.utcoffset() is None:
                raise InvalidInput(f"sleep_until takes a datetime with a time zone, not {short_repr(when)}.")
        now_us = self._state.services.config.engine.database.now_us()
        left = when - to_datetime(now_us)
        self.wait(self._sleep_name(name), "sleep", left, until_us=now_us + left // timedelta(microseconds=1))

    def wait_for_signal(
        self, signal: str, timeout: Duration | None, name: str | None, payload_type: Any
    ) -> Any:
        """Waits for a signal and returns its decoded payload. Raises `TimeoutError` if none comes in time."""
        with validating():
            signal, codec = check_name(signal, "A signal's name"), payload_codec(signal, payload_type)
        name = self.name_for(signal if name is None else name)
        stored = self.wait(name, "signal", timeout, signal=signal)
        if stored.outcome == "timed_out":
            with caused_by_wait(name):
                raise TimeoutError(f"Signal {signal!r} did not come in time.")
        return self.decode_payload(name, signal, stored.value, codec)

    def decode_payload(self, name: str, signal: str, payload: Any, codec: Codec) -> Any:
        """Decodes the payload of a signal that the named wait has consumed."""
        with caused_by_wait(name):
            decode = partial(codec.decode_foreign, again=self.was_accepted(name))
            value = decode_stored(decode, payload, f"The payload of signal {signal!r}")
        self.note_accepted(name, codec)
        return value

    def was_accepted(self, name: str) -> bool:
        """Returns whether an earlier pass has validated what the named wait brought, and has gone on."""
        record = self._record
        if name in record.outcomes:
            return _ACCEPTED_PREFIX + name in record.answers
        return name != record.last_stored

    def note_accepted(self, name: str, codec: Codec) -> None:
        """Notes that what a wait brought is valid. Later calls show that, unless the wait is concurrent."""
        if (
            name in self._record.outcomes
            and codec.annotation not in (Any, bool)
            and not self.was_accepted(name)
        ):
            self._record.add_answer(_ACCEPTED_PREFIX + name, True)

    def name_for(self, name: object) -> str:
        """Returns the name under which to store a wait that the step has named."""
        with validating():
            return self._calls.names.for_wait(check_name(name, "The name of a checkpoint, child or wait"))

    def refuse_concurrent_wait(self, name: str) -> None:
        """Fails the attempt if another asyncio task or thread of the step has begun a blocking wait."""
        state, first, blocked = self._state, self._state.wait, self._blocked_flow
        if first is None or state.fatal_error is not None or blocked in (None, calling_task.caller().flow):
            return
        # A wait that is over does not count. Nor does one in a `finally` block that runs as the pass ends.
        if self._record.outcome_of(name) is None and calling_task.caller().handling is None:
            state.fatal_error = misuse(
                f"Step {state.claim.task.node.name!r} waits for {first.name!r} and {name!r} at once, in "
                "threads or with blocking methods. Use ctx.select, or await the async methods, such as "
                "ctx.await_for, in an async function."
            )
            raise state.fatal_error

    def _sleep_name(self, name: object) -> str:
        names = self._calls.names
        return names.next_name(f"sleep{names.handler_suffix()}") if name is None else self.name_for(name)


def payload_codec(signal: str, payload_type: Any) -> Codec:
    """Returns the codec for a signal's payload, which is plain JSON unless the step gives a type."""
    return ANY_JSON if payload_type is None else codec_of(payload_type, f"Signal {signal!r}")


def _timeout_s(name: str, kind: WaitKind, given: Duration | None) -> float | None:
    """Converts a wait's duration to seconds. A negative one counts as 0, as `due - now` may be negative."""
    with suppress(TypeError):
        if given is not None and given < (timedelta() if isinstance(given, timedelta) else 0):  # type: ignore[operator]
            return 0
    return seconds(given, f"The duration of sleep {name!r}") if kind == "sleep" else timeout_or_none(given)
