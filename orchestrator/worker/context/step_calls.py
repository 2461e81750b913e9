"""This module implements a function's calls of steps: it starts each, and returns or raises its outcome."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from orchestrator.async_wrappers import current_task
from orchestrator.current_attempt import CallArguments
from orchestrator.errors import InvalidInput, LeaseLost, StepFailed
from orchestrator.events.types import Failure
from orchestrator.limits import check_key_or_affinity
from orchestrator.observability import tracing
from orchestrator.queries.run_status import ErrorInfo
from orchestrator.rules.calls import CallStep
from orchestrator.rules.lanes import shorten
from orchestrator.saga import called_step
from orchestrator.saga.called_step import ROUTING_OPTIONS, CalledStep
from orchestrator.saga.called_step_lookup import AnyStep
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.async_outcomes import AsyncOutcomes
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calling_task import CallOrigin
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import blame_wait, decode_stored, misuse, validating
from orchestrator.worker.context.results import load_artifacts
from orchestrator.worker.failure_conversion import STORED_FAILURE

T = TypeVar("T")

_UNDONE = Failure(type="Cancelled", message="The call was cancelled, or its scope was undone.")


class StepCaller:
    """A `StepCaller` makes the calls of steps for one pass of a function.

    `async_outcomes` returns the helper for the calls that the function awaits.
    """

    def __init__(self, ctx: object, calls: StepCalls, async_outcomes: Callable[[], AsyncOutcomes]) -> None:
        self._ctx = ctx
        self._calls, self._state, self._record = calls, calls.state, calls.record
        self._async_outcomes = async_outcomes
        # The handles that `start` has returned, by name, and those that no wait has reported on.
        self.handles: dict[str, called_step.Call[Any]] = {}
        self.unobserved: dict[str, called_step.Call[Any]] = {}

    def call(self, step: AnyStep, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls a step and returns its result. On the event loop, an async step gives an awaitable."""
        if current_task() is not None:
            if step._is_async:
                return self.acall(step, args, kwargs)
            if calling_task.use_of_result() == "GET_AWAITABLE":
                raise misuse(f"Step {step.name!r} is not async. Write `await {step.name}.acall(ctx, ...)`.")
        return self._call_blocking(step, args, kwargs)

    def _call_blocking(self, step: AnyStep, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = self._begin(step, args, kwargs, is_checked_later=False)
        self._calls.suspension.outcome(call.name)
        return self.result_of(step, call.name)

    def acall(
        self, step: CalledStep[..., T], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Coroutine[Any, Any, T]:
        line = calling_task.user_line() if self._record.expected else ""
        return self._calls.unawaited.track(self._acall(step, args, kwargs, line), f"step {step.name!r}")

    def start(
        self, step: CalledStep[..., T], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> called_step.Call[T]:
        is_on_loop = current_task() is not None and self._async_outcomes().use_running_loop()
        call = self._begin(step, args, kwargs, is_checked_later=is_on_loop)
        if call.stored is None and not is_on_loop:
            self._calls.suspension.send()
        handle = called_step.Call(step.name, call.name, step)
        self.handles[call.name] = self.unobserved[call.name] = handle
        return handle

    def result_of(self, step: AnyStep, name: str) -> Any:
        """Returns the result of a call that has ended, or raises `StepFailed`."""
        ended = self._record.outcomes[name]
        if ended.outcome != "completed":
            raise self.failure_of(step, name, caused_by=name)
        # A skipped call has no result, and a fallback may return None whatever the step's result type is.
        if ended.value is None and step._plan.on_failure in ("skip", "fallback"):
            return None
        stored, what = load_artifacts(self._state, ended.value), f"The stored result of step {step.name!r}"
        return decode_stored(step._result_codec().decode, stored, what)

    def failure_of(self, step: AnyStep, name: str, *, caused_by: str) -> StepFailed:
        """Returns the error for a call that has failed or been undone. `caused_by` has found that."""
        ended = self._record.outcomes[name]
        failure = ended.value if isinstance(ended.value, Failure) else _UNDONE
        info = ErrorInfo(failure.type, failure.message, step.name, failure.traceback)
        error = StepFailed(f"Step {step.name!r} failed: {info}", info)
        setattr(error, STORED_FAILURE, failure)
        return blame_wait(error, caused_by)

    def finish(self) -> None:
        """Waits for the started calls that the function never waited for, so that no failure is lost."""
        for name, handle in list(self.unobserved.items()):
            self._calls.suspension.outcome(name)
            self._raise_if_failed(handle)

    async def afinish(self) -> None:
        """Does what `finish` does, for an async function."""
        for name, handle in list(self.unobserved.items()):
            await self._async_outcomes().outcome(Call(self._record, name=name, kind="step"))
            self._raise_if_failed(handle)

    def _raise_if_failed(self, handle: called_step.Call[Any]) -> None:
        # A call that a scope has undone has not failed.
        if isinstance(self._record.outcomes[handle.name].value, Failure):
            self.result_of(handle._step, handle.name)

    async def _acall(
        self,
        step: CalledStep[..., T],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        line: str,
    ) -> T:
        if not self._async_outcomes().use_running_loop():
            return self._call_blocking(step, args, kwargs)  # type: ignore[no-any-return]
        if line:
            flow, handling, _ = calling_task.caller()
            with calling_task.on_behalf_of(CallOrigin(flow, handling, line)):
                call = self._begin(step, args, kwargs, is_checked_later=True)
        else:
            call = self._begin(step, args, kwargs, is_checked_later=True)
        await self._async_outcomes().outcome(call)
        result: T = self.result_of(step, call.name)
        return result

    def _begin(
        self, step: AnyStep, args: Sequence[Any], kwargs: Mapping[str, Any], *, is_checked_later: bool
    ) -> Call:
        """Finds a call in the record, or else queues the command that starts it."""
        calls, state, record, parameters = self._calls, self._state, self._record, step._parameters
        calls.require_pass_active(step.name)
        calls.require_effects_allowed(f"call step {step.name!r}")
        if state.has_reported:
            raise LeaseLost(f"Step {step.name!r} is called with the ctx of an attempt that has ended.")
        refusal: InvalidInput | None = None
        with validating():
            assert state.program.called is not None
            state.program.called.admit(step)
            given = parameters.bind(args, kwargs)
            try:
                arguments = parameters.encode(given, state.services.config.max_result_bytes)
            except InvalidInput as error:
                # A validator that depends on the time may refuse what it accepted in an earlier pass.
                if not record.expected:
                    raise
                refusal, arguments = error, {name: repr(value) for name, value in given.items()}
        stem = f"call {shorten(step.name)}"
        if record.expected and (call := calls.names.repeat_in_sequence(stem, "step", arguments)):
            return self._note_begun(call)
        with calls.names.numbered_by_arguments(stem, arguments) as (name, must_match, asked):
            if refusal is not None and name not in record.stored_calls:
                with validating():
                    raise refusal
            with record.open_call(name, "step") as call:
                call.step, call.arguments_digest = (step.name, arguments), asked
                if call.stored is None:
                    self._queue(call, step, arguments, is_checked_later=is_checked_later)
                elif call.stored.asked != asked:
                    earlier = partial(self._load_arguments, call.stored.value.arguments)
                    compared = CallArguments(arguments, earlier, partial(parameters.are_same, given))
                    record.check_arguments(call, compared, must_match=must_match)
        return self._note_begun(call)

    def _note_begun(self, call: Call) -> Call:
        self._record.errors.on_named_call()
        for scope in self._record.scopes.around_caller():
            scope.calls.append(call.name)
        return call

    def _queue(self, call: Call, step: AnyStep, arguments: dict[str, Any], *, is_checked_later: bool) -> None:
        state, config = self._state, self._state.services.config
        if not is_checked_later:
            self._calls.check_order(call)
        claim, artifacts = state.claim, config.storage.artifacts
        plan = config.registry.call_plan(claim.state.graph.plan.saga, step, claim.task.action.queue)
        stored = {name: artifacts.offload(value) for name, value in arguments.items()}
        command = CallStep(
            claim.task.id, claim.fence, call.name, plan, stored, call.trace()._replace(answers={})
        )
        if spans := tracing.spans():
            command.traceparent = spans.current()
        if step._routers:
            decoded = step._parameters.decode(arguments)
            with validating():
                command.key, command.affinity, command.pin = (
                    check_key_or_affinity(
                        step._route(part, self._ctx, decoded), f"The {part} of step {step.name!r}"
                    )
                    for part in ROUTING_OPTIONS
                )
        self._calls.suspension.add(call, command)
        if is_checked_later:
            self._async_outcomes().on_new(call)

    def _load_arguments(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {name: load_artifacts(self._state, value) for name, value in stored.items()}
