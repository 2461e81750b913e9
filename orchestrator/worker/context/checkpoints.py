"""This module implements `ctx.checkpoint`, `ctx.transaction` and `ctx.emit`.

Emitted events belong here because a checkpoint stores the events that its function emits.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import CursorResult
from sqlmodel import Session

from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, LeaseLost, LimitExceeded
from orchestrator.events.decoding import EVENT_TYPES
from orchestrator.events.types import CheckpointKind, Emission, Overrun
from orchestrator.limits import MAX_EMITTED, check_name
from orchestrator.rules.checkpoints import StoreCheckpoint, checkpoints_in
from orchestrator.rules.state import RecordedCall
from orchestrator.saga import codec_metadata
from orchestrator.saga.codec import Codec, codec_of, encode_plain_json
from orchestrator.saga.user_functions import Function, is_async
from orchestrator.scheduling.spending import exceeded
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.async_outcomes import AsyncOutcomes
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calls import StepCalls, recorded_names
from orchestrator.worker.context.control_flow_exceptions import (
    decode_stored,
    is_invalid_data,
    misuse,
    unretryable,
    validating,
)
from orchestrator.worker.context.error_replay import CutShort
from orchestrator.worker.context.spending import StepSpending

T = TypeVar("T")


class StepCheckpoints:
    """A `StepCheckpoints` stores the values that a step computes, and returns them when the step reruns."""

    def __init__(
        self,
        calls: StepCalls,
        async_outcomes: Callable[[], AsyncOutcomes],
        spending: Callable[[], StepSpending],
    ) -> None:
        self._async_outcomes, self._spending = async_outcomes, spending
        self._calls, self._state, self._record = calls, calls.state, calls.record
        self._config = calls.state.services.config
        self._thread_turns: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    def stored_values(self) -> Mapping[str, Any]:
        """Returns the checkpoints as JSON. A compensation or a fallback gets those of its step."""
        task = self._state.claim.task
        found = checkpoints_in(task.of.calls.copy()) if task.of and task.of.calls else {}
        if task.role != "undo":
            # A step that has seen a checkpoint's value here may leave out the call.
            self._record.make_optional(own := checkpoints_in(self._record.stored_calls.copy()))
            found |= own
        elif task.of and task.of.late_checkpoints and task.undoes in task.of.late_checkpoints:
            found |= task.of.late_checkpoints[task.undoes]
        return {name: codec_metadata.remove(value) for name, value in found.items()}

    def checkpoint(
        self, name: str, fn: Callable[[], Any], value_type: Any, *, is_required: bool = False
    ) -> Any:
        """Returns the value stored under `name`, or else calls `fn` and stores its value."""
        with self._calls.open(name, "checkpoint") as call:
            codec, call.is_required = _codec_for(name, fn, (), value_type), is_required
            if call.stored is not None:
                return self._replay(name, call.stored, codec)
            self._calls.check_order(call)
            self._calls.require_not_cancelled()
            with self._cleaning_up(call):
                value = fn()
                if inspect.isawaitable(value):
                    # Closing a coroutine avoids the warning that it was never awaited.
                    if close := getattr(value, "close", None):
                        close()
                    raise misuse(
                        f"Checkpoint {name!r} has an async function. Use `await ctx.acheckpoint(...)`."
                    )
                return self._store(call, self._command(call, value, codec), codec)

    async def acheckpoint(
        self, name: str, fn: Callable[[], Any], value_type: Any, *, is_required: bool = False
    ) -> Any:
        """Returns the value stored under `name`, or else calls `fn` on the event loop and stores its value.

        The value of `fn` is awaited if it is awaitable.
        """
        was_stored, names = isinstance(name, str) and name in self._record.stored_calls, [name]
        is_in_side_task = self._is_in_side_task()

        async def run() -> Any:
            try:
                value = await self._calls.run_shielded(
                    partial(self._acheckpoint, name, fn, value_type, is_required)
                )
            except CutShort as error:
                if not self._record.is_main_flow():
                    # The code that cancelled this task in the earlier pass is about to cancel it again.
                    await asyncio.sleep(error.after_s + 1)
                raise
            # A new call that nothing else overlaps has no order to keep.
            may_be_alone = is_in_side_task and not (was_stored or self._calls.shielded)
            if may_be_alone and self._async_outcomes().is_caller_alone():
                names.clear()
            return value

        return await (self._in_turn(run, names) if is_in_side_task else run())

    async def run_in_order(self, work: Callable[[], Awaitable[T]]) -> T:
        """Awaits a blocking method that runs in a thread, such as `ctx.publish` or `app.start`.

        If the method stores a call or a read, it returns in the same order among concurrent calls and waits
        in every pass, as a checkpoint does.
        """
        names, is_workflow = list[str](), self._state.is_workflow
        if not self._is_in_side_task():
            return await self._run_in_thread(work) if is_workflow else await self._calls.run_shielded(work)

        async def noting_names() -> T:
            recorded_names.set(names)
            return await work()

        run = self._run_in_thread if is_workflow else self._calls.run_shielded
        return await self._in_turn(partial(run, noting_names), names)

    async def _in_turn(self, work: Callable[[], Awaitable[T]], names: list[str]) -> T:
        """Awaits `work`, and then the turn of the first of `names`, whether `work` returns or raises."""
        is_workflow = self._state.is_workflow
        await_turn = self._await_turn_despite_cancel if is_workflow else self._await_turn
        try:
            value = await work()
        except (Exception, asyncio.CancelledError) as error:
            is_ordered = isinstance(error, Exception) or (is_workflow and not self._state.cancelled)
            if names and is_ordered and self._state.fatal_error is None:
                await await_turn(names[0])
            raise
        if names:
            await await_turn(names[0])
        return value

    async def _await_turn_despite_cancel(self, name: str) -> None:
        """Raises a cancel only in the method's turn, since in another pass its thread may end after that."""
        state, cancel = self._state, None
        while cancel is None or not (state.fatal_error or state.cancelled):
            try:
                await self._await_turn(name)
                break
            except asyncio.CancelledError as error:
                cancel = error
        if cancel is not None:
            raise cancel

    async def _run_in_thread(self, work: Callable[[], Awaitable[T]]) -> T:
        """Awaits a workflow's blocking methods one at a time, so that each pass numbers them in one order."""

        async def in_turn() -> T:
            async with self._thread_turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                return await work()

        # A cancel stops neither the thread nor the wait for it. Otherwise the speed of the threads would
        # decide which methods run, and a replay could differ.
        return await self._calls.run_shielded(in_turn, always=True)

    def _is_in_side_task(self) -> bool:
        """Returns whether the caller is another asyncio task than an async function's own, on its loop."""
        main = self._state.main_flow
        is_on_own_loop = isinstance(main, asyncio.Task) and main.get_loop() is asyncio.get_running_loop()
        return is_on_own_loop and not self._record.is_main_flow()

    async def _await_turn(self, name: str) -> None:
        """Waits until it is the turn of a concurrent call, which has its outcome already, to return."""
        if self._state.wait is None and not self._state.has_reported:
            call = Call(self._record, name=name, kind="checkpoint", is_main=False)
            await self._async_outcomes().outcome(call)

    def transaction(self, name: str, fn: Callable[[Session], Any], value_type: Any) -> Any:
        """Calls `fn(session)` once, and commits its database writes together with a checkpoint of its value.

        If the checkpoint `name` is already stored, this returns the stored value without calling `fn`.
        """
        self._calls.require_effects_allowed("use ctx.transaction")
        if is_async(fn):
            raise misuse(
                f"Transaction {name!r} must have a plain function. `atransaction` runs it in a thread."
            )
        with self._calls.open(name, "checkpoint") as call:
            codec = _codec_for(name, fn, ("session",), value_type)
            if call.stored is not None:
                return self._replay(name, call.stored, codec)
            self._calls.check_order(call)
            self._calls.require_not_cancelled()
            call.in_transaction = True

            def work(session: Session) -> StoreCheckpoint:
                self._discard_emitted(call)
                value = fn(session)
                # The flush gives a new row its generated key.
                session.flush()
                only_wrote = isinstance(value, CursorResult) and not value.returns_rows
                return self._command(call, None if only_wrote else value, codec, "write")

            claim, worker = self._state.claim, self._state.services.worker_name
            try:
                with self._calls.cancel_on_lease_loss():
                    stored = self._config.engine.step_transactions.commit(claim, worker, call.name, work)
            except BaseException:
                self._discard_emitted(call)
                raise
            self._record.mark_stored(call, RecordedCall("checkpoint", stored, attempt=claim.attempt))
            return self._decode(name, stored, codec)

    def emit(self, event_type: str, data: Any) -> None:
        """Validates a user's event, and keeps it to be committed with the task's result."""
        with validating():
            if check_name(event_type, "An event's type") in EVENT_TYPES:
                raise InvalidInput(f"{event_type} is an event of the engine's own. Give yours another type.")
            what = f"The data of event {event_type!r}"
            stored = encode_plain_json({} if data is None else data, what, self._config.max_value_bytes)
            if not isinstance(stored, dict):
                raise InvalidInput(f"{what} must be a dict or a model, not {data.__class__.__name__}.")
            self._add_emitted([Emission(type=event_type, data=stored)])

    async def _acheckpoint(self, name: str, fn: Callable[[], Any], value_type: Any, is_required: bool) -> Any:
        with self._calls.open(name, "checkpoint") as call:
            codec, call.is_required = _codec_for(name, fn, (), value_type), is_required
            if call.stored is not None:
                return self._replay(name, call.stored, codec)
            if self._record.expected:
                await self._async_outcomes().catch_up(self._calls.catch_up_pauses(call))
            self._calls.require_pass_active(name)
            self._record.check_new_call(call)
            if not (is_required and self._calls.was_just_allowed()):
                await asyncio.to_thread(self._calls.require_not_cancelled)
            with self._cleaning_up(call):
                value = fn()
                value = await value if inspect.isawaitable(value) else value
                store = partial(self._store, call, self._command(call, value, codec), codec)
                return await calling_task.finish_in_thread(store)

    @contextmanager
    def _cleaning_up(self, call: Call) -> Iterator[None]:
        """Retracts the chunks of a checkpoint that fails in the block, and spends what it has used."""
        try:
            yield
        except (Exception, asyncio.CancelledError):
            if call.stored is None and (chunks := self._calls.suspension.chunks):
                chunks.retract(call.name)
            raise
        finally:
            if call.usage:
                self._spending().send_usage(call)

    def _command(
        self, call: Call, value: Any, codec: Codec, effect: CheckpointKind = "value"
    ) -> StoreCheckpoint:
        claim, what = self._state.claim, f"The value of checkpoint {call.name!r}"
        try:
            stored = codec.store(value, what, self._config.max_value_bytes)
        except (InvalidInput, LimitExceeded) as error:
            if not is_invalid_data(error):
                unretryable(error)
            raise
        return StoreCheckpoint(
            claim.task.id, claim.fence, call.name, stored, call.emitted, call.trace(), effect
        )

    def _store(self, call: Call, command: StoreCheckpoint, codec: Codec) -> Any:
        if chunks := self._calls.suspension.chunks:
            chunks.finish(call.name)
        try:
            stored = self._store_with_usage(call, command) if call.usage else self._calls.store(call, command)
            return self._decode(call.name, stored.value, codec)
        except LeaseLost:
            # The function has had its effect, so the step's compensation needs its value.
            self._state.refused_checkpoints[call.name] = command.value
            raise

    def _store_with_usage(self, call: Call, command: StoreCheckpoint) -> RecordedCall:
        """Spends a checkpoint's usage, and stores the checkpoint in the same commit if the budget allows."""
        spending = self._spending()
        spend = spending.usage_of(call)

        def write(transaction: Transaction) -> RecordedCall | Overrun:
            return spending.write(transaction, spend) or self._calls.write(transaction, command)

        try:
            stored = self._calls.commit(write)
        except Exception:
            # If the commit has happened after all, the run recognises the same command.
            self._calls.suspension.send_now([spend])
            raise
        if isinstance(stored, Overrun):
            raise exceeded(stored)
        self._record.mark_stored(call, stored)
        return stored

    def _replay(self, name: str, stored: RecordedCall, codec: Codec) -> Any:
        self._add_emitted(list(stored.emitted))
        return self._decode(name, stored.value, codec)

    def _decode(self, name: str, stored: Any, codec: Codec) -> Any:
        self._record.errors.on_named_call()
        return decode_stored(codec.decode, stored, f"The stored value of checkpoint {name!r}")

    def _add_emitted(self, emitted: list[Emission]) -> None:
        """Adds the user's events to the task's result, and to each checkpoint that they were emitted in.

        A rerun skips a stored checkpoint's function, so the checkpoint must supply the events again.
        """
        if len(self._state.emitted) + len(emitted) > MAX_EMITTED:
            raise unretryable(LimitExceeded(f"A task may emit at most {MAX_EMITTED:,} events."))
        self._state.emitted += emitted
        for call in self._record.current.outwards():
            call.emitted += emitted

    def _discard_emitted(self, call: Call) -> None:
        """Removes the events that a transaction emitted before it was rolled back."""
        if discarded := set(map(id, call.emitted)):
            for emitted in (self._state.emitted, *(each.emitted for each in self._record.current.outwards())):
                emitted[:] = [each for each in emitted if id(each) not in discarded]


def _codec_for(name: str, fn: Callable[..., Any], parameters: tuple[str, ...], value_type: Any) -> Codec:
    """Returns the codec for a checkpoint's value: that of `value_type`, or else of `fn`'s return type."""
    what = f"Checkpoint {name!r}"
    with validating():
        return Function(fn, parameters, what).codec() if value_type is None else codec_of(value_type, what)
