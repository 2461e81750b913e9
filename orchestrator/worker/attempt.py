"""This module runs the user's code for one attempt at a task, and reports how the attempt ends."""

import asyncio
import decimal
import inspect
import logging
import math
import sys
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import AsyncGeneratorType, GeneratorType
from typing import Any, get_args

from orchestrator import current_attempt
from orchestrator.async_wrappers import task_or_thread
from orchestrator.clock import steady
from orchestrator.coordination.entities.queries import stored_state
from orchestrator.coordination.entities.writes import entity_of
from orchestrator.durations import micros
from orchestrator.engine.step_transaction import HeldByFrozen
from orchestrator.errors import DefinitionError, LeaseLost, Permanent, StoreError
from orchestrator.events.types import DeferralScope
from orchestrator.limits import check_key_or_affinity
from orchestrator.observability import log_filters, tracing
from orchestrator.queries.run_status import ErrorInfo
from orchestrator.rules.checkpoints import CAUGHT_ERROR_PREFIX
from orchestrator.rules.claims import CompleteTask, DeferTask, ReleaseTask
from orchestrator.rules.failures import FailTask
from orchestrator.rules.state import FORWARD_ROLES, Route, TaskState
from orchestrator.rules.state_machine import TaskReport
from orchestrator.saga.fan_out import Pages
from orchestrator.saga.parameters import Arguments
from orchestrator.saga.retry import RetryAfter
from orchestrator.saga.user_functions import Function, Preparation
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, reply_for
from orchestrator.store import django
from orchestrator.worker import hook_arguments, middleware_and_lifespan, thread_leaks
from orchestrator.worker.config import WorkerServices
from orchestrator.worker.context import calling_task, results
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import (
    Continued,
    StoredDataMismatch,
    Suspended,
    causing_wait,
    decode_stored,
    is_invalid_data,
    is_unretryable,
    validating,
)
from orchestrator.worker.context.entities import HandlerState
from orchestrator.worker.context.state import AttemptState
from orchestrator.worker.event_loop import BLOCKED_S, Loop, assign_task
from orchestrator.worker.failure_conversion import failure_of, ungrouped
from orchestrator.worker.task_activity import TrackedCoroutine

logger = logging.getLogger("orchestrator")

# A step's own timeout that expired while the event loop was blocked is raised within this long afterwards.
_LATE_TIMEOUT_S = 1.0
_MAX_CAUSES = 32
_IN_FLIGHT_POLL_S = 0.005
# These errors say nothing about a workflow's own code, so another attempt may succeed.
_PASSING_ERRORS = StoreError, LeaseLost, RetryAfter, MemoryError, asyncio.CancelledError


class TimeoutClock:
    """A `TimeoutClock` tracks an attempt's timeout, excluding time when other code blocks the event loop."""

    __slots__ = ("_due_at", "_is_paused", "_recorded_delay_s", "delay_s", "delayed_at", "has_blocked_loop")

    def __init__(self, task: TaskState) -> None:
        # How long other code has kept the attempt off the event loop, and when that last happened.
        self.delay_s = self.delayed_at = 0.0
        # The attempt's own code has blocked the event loop.
        self.has_blocked_loop = False
        timeout_s, used_s = task.action.timeout, (task.paused_after_us or 0) / 1e6
        self._due_at = math.inf if timeout_s is None else steady() + timeout_s - used_s
        # What the event log says: how much of `delay_s` it allows for, and whether the timeout is paused.
        self._recorded_delay_s = 0.0
        self._is_paused = False

    @property
    def left_s(self) -> float | None:
        """The time that the attempt has left, or None while its timeout is paused."""
        return None if self._is_paused else max(self._due_at + self.delay_s - steady(), 0)

    def update(self, margin_s: float, *, is_delayed: bool) -> bool:
        """Pauses, resumes or extends the timeout, to allow for time that a blocked event loop has cost.

        Returns whether the caller must now write the time left (`left_s`) to the event log. A running timeout
        is changed only when the deadline in the log is less than `margin_s` away.
        """
        if self._is_paused:
            has_changed = not is_delayed
        else:
            is_near = self._due_at + self._recorded_delay_s - steady() < margin_s
            has_changed = is_near and self.delay_s > self._recorded_delay_s
        if has_changed:
            self._is_paused, self._recorded_delay_s = is_delayed, self.delay_s
        return has_changed


@dataclass(slots=True)
class PreparationResult:
    """A `PreparationResult` says whether a step is to run, over which items, and how its tasks are routed.

    These are the values that the step's `when`, `each`, `key` and `affinity` functions returned.
    """

    # Whether to run the step, or how many items it has.
    result: bool | int
    pages: list[list[Any]] = field(default_factory=list)
    model: str | None = None
    routes: list[Route] = field(default_factory=list)
    pins: list[str | None] = field(default_factory=list)


class RunningAttempt:
    """A `RunningAttempt` runs the function of one claimed task, and delivers the outcome to its worker.

    A sync function runs in a pool thread and an async function on the event loop, never in the worker's
    own thread.
    """

    def __init__(self, services: WorkerServices, claim: ClaimedTask) -> None:
        code = claim.task.action.code
        program = code and services.config.registry.program(code.saga, code.version)
        function = code and program and program.function(code)
        assert program and function, "a worker claims only what it has code for"
        self._services = services
        self._claim = claim
        self._function = function
        is_workflow = claim.state.is_workflow(claim.task)
        self._state = AttemptState(services, claim, program, is_workflow)
        self._interruptions, self._starts = claim.task.interruptions, claim.task.starts
        self._entity_state: HandlerState | None = None
        self.ctx = AttemptContext(self._state)
        # The event loop that the attempt needs in order to continue, if any.
        self.loop: Loop | None = None
        self.timeout = TimeoutClock(claim.task)
        # The claim is lost, or the worker has released it.
        self.is_given_up = False
        self._future: Future[Any] | None = None
        self._probe: Future[Any] | None = None
        self._began_at = 0.0
        # Holds one item until the coroutine begins or is withdrawn. Only one of two threads can pop it.
        self._start_token: list[None] = []

    @property
    def is_on_loop(self) -> bool:
        return self._future is not None

    @property
    def has_unreported_coroutine(self) -> bool:
        """Whether the attempt's coroutine has begun, and the attempt has not yet reported."""
        return self.is_on_loop and bool(self._began_at) and not self._state.has_reported

    def start(self) -> None:
        """Hands the attempt to a thread or to the event loop, with its own copy of the context variables."""
        variables = isolated_copy(self._services.variables)
        if self._function.is_async and self._claim.task.role != "prepare":
            self._start_token.append(None)
            variables.run(self._submit, self._run_async(None)).add_done_callback(self._release_if_unstarted)
        else:
            self._services.config.threads.submit(partial(variables.run, self._run_sync))

    @property
    def record_size(self) -> int:
        """The number of calls that the function has made in this pass."""
        return len(self.ctx._record.used)

    def is_of(self, services: WorkerServices | None) -> bool:
        """Returns whether the attempt last ran on the worker that has these services."""
        return self._services is services

    def pause(self, exchange: Exchange) -> None:
        """Keeps the function alive now that its wait has been committed, if its task can go on later."""
        self._services.config.paused.add(self, self._claim, exchange, self._interruptions)

    def resume(self, services: WorkerServices, claim: ClaimedTask, exchange: Exchange) -> bool:
        """Lets a paused function go on under a new claim. Ends its pass and returns False if it cannot."""
        wait, task = exchange.wait, claim.task
        is_over = wait is not None and (wait.kind == "outcomes" or wait.name in (task.calls or ()))
        is_at_home = services.deps is self._services.deps and self.loop in (None, services.loop.current)
        if not (is_over and is_at_home) or self._state.has_reported or self._is_overtaken(claim):
            exchange.reply(None)
            return False
        self._starts = task.starts
        self._services = self._state.services = services
        self._claim = self._state.claim = claim
        self.timeout, self._began_at = TimeoutClock(task), time.monotonic()
        services.loop.is_used |= self.loop is not None
        exchange.reply(reply_for(task, exchange.known))
        return True

    def _is_overtaken(self, claim: ClaimedTask) -> bool:
        """Returns whether another pass has run meanwhile, and may have finished what this one was doing.

        That pass may have ended a checkpoint in whose function this one waits, or have replaced its chunks.
        """
        task, record = claim.task, self.ctx._record
        if task.starts <= self._starts + 1:
            return False
        new_answers = (task.answers or {}).keys() - record.answers.keys()
        if self.ctx._calls.suspension.chunks or any(
            each.startswith(CAUGHT_ERROR_PREFIX) for each in new_answers
        ):
            return True
        return any(
            call.kind == "checkpoint" and name in record.used and name not in record.stored_calls
            for name, call in (task.calls or {}).copy().items()
        )

    def withdraw(self) -> bool:
        """Prevents the attempt's coroutine from beginning. Returns False if it is too late for that."""
        if not self._take_start_token():
            return False
        self.is_given_up = True
        return True

    def ask_to_stop(self) -> None:
        """Asks the step to stop early, by setting the flag that it reads as `ctx.cancelled`."""
        self._state.cancelled = True

    def abandon(self) -> None:
        """Gives up an attempt whose claim is lost. A coroutine is cancelled, and a thread left to finish."""
        self._state.cancelled = self.is_given_up = True
        if self.timeout.delay_s:
            self.withdraw()
        if self._future is not None:
            self._future.cancel()

    def may_still_report(self) -> bool:
        """Returns whether an attempt that has lost its claim may still deliver an outcome.

        An attempt whose coroutine never began will deliver none.
        """
        return self.is_loop_blocked() or bool(self._began_at) or self._future is None

    def is_loop_blocked(self) -> bool:
        """Returns whether the attempt's event loop has run no callback since this method was first called."""
        if self._future is None or self.loop is None:
            return False
        self._probe = self._probe or self.loop.probe()
        return not self._probe.done()

    # Running the function

    def _run_sync(self) -> None:
        try:
            self._begin()
            arguments = self._arguments()
            if layers := self._middleware():
                with middleware_and_lifespan.around(layers, self.ctx, self._services.loop, self._set_loop):
                    value = self._call_blocking(arguments)
            elif type(self._function) is Preparation:
                value = self._call_blocking(arguments)
            else:
                value = self._call(arguments)
                if hasattr(type(value), "__await__"):
                    # A plain function has returned a coroutine, as a lambda or a decorator may.
                    self._submit(self._run_async(value))
                    return
        except BaseException as error:
            self._on_error(error)
        else:
            self._on_return(value)

    def _call(self, arguments: Arguments) -> Any:
        """Calls a sync function, and then waits for the steps that it has started and not waited for."""
        try:
            value = self._function.call(*arguments[0], **arguments[1])
        except Continued:
            value = None
        if "_calls" in vars(self.ctx) and not hasattr(type(value), "__await__"):
            self.ctx._calls.unawaited.refuse_any()
            if "_step_calls" in vars(self.ctx):
                self.ctx._calls.require_pass_active("return")
                self.ctx._step_calls.finish()
        return value

    async def _await(self, returned: Awaitable[Any]) -> Any:
        """Awaits a function's coroutine, and then settles the calls and waits that its tasks have left."""
        ctx, has_returned, value = self.ctx, False, None
        try:
            try:
                value = await returned
            except BaseException as error:
                if not (self._state.next_input and all(type(each) is Continued for each in ungrouped(error))):
                    raise
            if self._state.is_workflow or "_step_calls" in vars(ctx):
                # A task that was cancelled just before the return has yet to undo what it was waiting for.
                await ctx._activity.wait_for_cancelled()
            if "_calls" in vars(ctx) and (ctx._calls.unawaited.unstarted() or ctx._calls.unawaited.unread):
                # A task that the function has only just created has not begun its call yet.
                await asyncio.sleep(0)
                ctx._calls.unawaited.refuse_any()
            if "_step_calls" in vars(ctx):
                ctx._calls.require_pass_active("return")
                await ctx._step_calls.afinish()
            has_returned = True
        finally:
            if "_async" in vars(ctx):
                await ctx._async.close(has_returned=has_returned)
        return value

    async def _run_async(self, returned: Awaitable[Any] | None) -> None:
        """Runs the step's async function, or awaits `returned`, a coroutine that a sync step returned."""
        if returned is None and not self._take_start_token():
            return
        try:
            if returned is not None:
                self._become_main_flow()
                value = await self._await(returned)
            else:
                self._begin()
                assign_task(asyncio.current_task(), self.ctx)
                # These arguments are read from the database, which must not block the event loop.
                lacks_state = self._claim.entity_state is None and self._entity_stream() is not None
                is_read = self._claim.task.role == "hook" or lacks_state
                args, kwargs = await asyncio.to_thread(self._arguments) if is_read else self._arguments()
                if layers := self._middleware():
                    async with middleware_and_lifespan.around_async(layers, self.ctx):
                        value = await self._await(self._function.call(*args, **kwargs))
                else:
                    value = await self._await(self._function.call(*args, **kwargs))
        except BaseException as error:
            await self._finish_calls_in_flight()
            self._on_error(error)
        else:
            if self._state.wait is not None:
                await self._finish_calls_in_flight()
            self._on_return(value)

    def _begin(self) -> None:
        self._began_at = time.monotonic()
        current_attempt.current.set(self.ctx)
        thread_leaks.started.set(self._state.threads)
        self._become_main_flow()
        if logger.isEnabledFor(logging.DEBUG):
            claim = self._claim
            logger.debug(
                "%s of run %r begins attempt %d.", self._function.what, claim.state.id, claim.attempt
            )

    def _become_main_flow(self) -> None:
        """Marks the current asyncio task or thread as the one that runs the step's function."""
        self._state.main_flow, self._state.outer_error = task_or_thread(), sys.exception()

    def _arguments(self) -> Arguments:
        """Decodes the function's arguments and input, so that a mismatch is found before any effect."""
        state, task = self._state, self._claim.task
        if (call := task.step_call) is not None:
            if task.role != "fallback":
                return self._arguments_of_call(call.arguments)
        elif task.index is None:
            _ = self.ctx.input
        else:
            # The input may be as large as all the items together, so an item's task decodes it only on use.
            state.item = results.decode_item(state)
        if task.role == "fallback" and task.of is not None and (error := task.of.error):
            return (self.ctx, ErrorInfo(error.type, error.message, task.node.plan.name, error.traceback)), {}
        if task.role == "undo":
            return (self.ctx, self._result_to_undo()), {}
        if task.role == "hook":
            return (self.ctx, hook_arguments.subject_of(state)), {}
        return self._arguments_of_workflow() if state.is_workflow else ((self.ctx,), {})

    def _arguments_of_call(self, stored: dict[str, Any]) -> Arguments:
        task, called = self._claim.task, self._state.program.called
        step = called and called.find(task.node.plan.name)
        assert step, "a worker claims only what it has code for"
        first = (self.ctx, self._result_to_undo()) if task.role == "undo" else (self.ctx,)
        if task.role == "undo" and not step._undo_gets_arguments:
            return first, {}
        args, kwargs = results.decode_arguments(self._state, step, stored)
        return (*first, *args), kwargs

    def _arguments_of_workflow(self) -> Arguments:
        signature, config, args = self._state.program.workflow, self._services.config, list[Any]([self.ctx])
        if signature is None:
            raise StoredDataMismatch(
                f"Saga {self.ctx.saga!r} was a workflow when this run started, and is not now."
            )
        if signature.state is not None and (entity := self._entity_stream()) is not None:
            if (stored := self._claim.entity_state) is None:
                stored = config.engine.read(lambda connection, _: stored_state(connection, entity))
            self._entity_state = HandlerState(
                lambda: self.ctx._calls, entity, stored, signature.state, config.max_value_bytes
            )
            args.append(self._entity_state.value)
        if signature.takes_input and not (signature.has_default and self._claim.state.input is None):
            args.append(self.ctx.input)
        return args, {}

    def _entity_stream(self) -> str | None:
        return entity_of(self._claim.state) if self._state.is_workflow else None

    def _result_to_undo(self) -> Any:
        task = self._claim.task
        return None if task.subject is None else results.decode_result(self._state, task, task.subject)

    def _middleware(self) -> Sequence[middleware_and_lifespan.Middleware]:
        """Returns the middleware for the attempt, outermost first: tracing, Django's, the application's."""
        # A workflow's function lasts as long as its steps, so it must not hold what middleware gives those.
        claim, layers = self._claim, () if self._state.is_workflow else self._services.config.middleware
        if django.is_in_use():
            is_async = self._function.is_async and claim.task.role != "prepare"
            layers = [django.own_thread if is_async else django.fresh_connections, *layers]
        if (spans := tracing.spans()) is None:
            return layers
        worker, redactor = self._services.worker_name, self._services.config.redactor
        return [lambda _: spans.attempt(claim.state, claim.task, claim.attempt, worker, redactor), *layers]

    def _call_blocking(self, arguments: Arguments) -> Any:
        """Calls the function in this thread, and blocks while any part of it runs on the event loop."""
        if isinstance(self._function, Preparation):
            return _prepare(self._function, self.ctx, self._resolve)
        return self._resolve(self._call(arguments))

    def _resolve(self, value: Any) -> Any:
        """Returns `value`, after awaiting it on the event loop if it is awaitable."""
        if not inspect.isawaitable(value):
            return value

        async def await_value() -> Any:
            self._become_main_flow()
            async with django.own_thread() if django.is_in_use() else nullcontext():
                return await self._await(value)

        result = self._submit(await_value()).result()
        self.loop = None
        return result

    def _submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        self.loop = self._services.loop.current
        self._future = self._services.loop.submit(TrackedCoroutine(coroutine, self.ctx._activity), self.loop)
        return self._future

    def _set_loop(self, loop: Loop | None) -> None:
        self.loop = loop

    def _take_start_token(self) -> bool:
        try:
            self._start_token.pop()
        except IndexError:
            return False
        return True

    def _release_if_unstarted(self, _: Future[Any]) -> None:
        """Releases the claim if the coroutine never began, as when a step cancels every task on the loop."""
        if not self.is_given_up and self.withdraw():
            self._services.deliver(self._claim, ReleaseTask(self._claim.task.id, self._claim.fence))

    async def _finish_calls_in_flight(self) -> None:
        """Waits for the step's unfinished `ctx` calls, which can be stored only while its claim is held."""
        calls = self._state.in_flight
        while calls:
            if self._future is not None and self._future.cancelled():
                for call in list(calls):
                    call.cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(_IN_FLIGHT_POLL_S)

    # Reporting the outcome

    def _on_return(self, value: Any) -> None:
        state, claim, task, config = self._state, self._claim, self._claim.task, self._services.config
        self._check_all_repeated("continues as new without it" if state.next_input else "returns without it")
        if state.wait is not None or state.fatal_error is not None:
            # The step has swallowed the exception that ended its pass, so `value` is not its result.
            self._on_error(Suspended())
            return
        took_us = micros(time.monotonic() - self._began_at)
        complete = CompleteTask(task.id, claim.fence, None, state.emitted, took_us=took_us)
        complete.expect = state.expected_versions
        complete.late_checkpoints = state.refused_checkpoints or None
        try:
            if task.role not in FORWARD_ROLES and isinstance(value, GeneratorType | AsyncGeneratorType):
                raise DefinitionError(f"{self._function.what} gave a generator, so its code has not run.")
            if type(value) is PreparationResult:
                complete.result, complete.pages = value.result, value.pages
                complete.model, complete.routes, complete.pins = value.model, value.routes, value.pins
            elif state.next_input:
                complete.result, complete.continues = state.next_input[0], True
            # Nothing reads what a compensation or a hook returns, so that value is not encoded or stored.
            elif task.role in FORWARD_ROLES and (value is not None or task.role == "do"):
                what, codec = f"The result of step {task.node.plan.name!r}", state.program.result_codec(task)
                assert codec is not None
                # A dict, such as a model's parsed answer, is validated as the class that the step declares.
                is_data = type(value) is dict and codec.declares_class
                encode = codec.store if is_data else codec.encode
                complete.result = encode(value, what, config.max_result_bytes, "max_result_bytes")
            if self._entity_state is not None:
                complete.new_state = self._entity_state.changes()
        except BaseException as error:
            # Another attempt would return a value that is just as unfit to store, unless its data was wrong.
            failure = failure_of(error, config.redactor, trace=False)
            is_useless = state.is_workflow or not (isinstance(value, dict | list) and is_invalid_data(error))
            self._report_failure(FailTask(task.id, claim.fence, failure, retry_is_useless=is_useless))
        else:
            if not complete.continues and config.storage.artifacts.needs_offloading(complete.result):
                # Another thread writes the file, since this one may be the event loop's.
                config.threads.submit(partial(self._store_artifact, complete))
            else:
                self._report(complete)

    def _check_all_repeated(self, instead: str, line: str = "") -> None:
        """Notes a fatal error if the function has ended before it reached the end of its record."""
        state, record = self._state, vars(self.ctx).get("_record") or self.ctx._earlier_passes
        if record and record.expected and not (state.wait or state.fatal_error or state.cancelled):
            with suppress(StoredDataMismatch):
                record.check_all_repeated(instead, line or calling_task.first_line_of(self._function.call))

    def _store_artifact(self, complete: CompleteTask) -> None:
        """Moves a large result to a file, and then reports the attempt's outcome."""
        config = self._services.config
        try:
            complete.result = config.storage.artifacts.offload(complete.result)
        except Exception as error:
            failure = failure_of(error, config.redactor, trace=False)
            self._report_failure(FailTask(complete.task, complete.fence, failure))
        else:
            self._report(complete)

    def _on_error(self, error: BaseException) -> None:
        """Reports the outcome of a step that has raised: it began a wait, asked to run later, or failed."""
        state, record = self._state, self.ctx._record
        task, fence = self._claim.task.id, self._claim.fence
        if state.is_wait_recorded and not state.refused_checkpoints:
            self._end_pass()
            return
        # A workflow's own error would come again in a retry. One that comes while the function is being
        # replayed did not come before, so the code has changed.
        is_own = state.is_workflow and not (
            record.errors.is_from_call(error) or isinstance(error, _PASSING_ERRORS)
        )
        if is_own and isinstance(error, Exception):
            text = failure_of(error, self._services.config.redactor, trace=False)
            self._check_all_repeated(f"raises {text}", calling_task.last_user_line(error))
        error = state.fatal_error or error
        causes = [record.errors.explain(each) for each in ungrouped(error)]
        report = None if state.fatal_error else state.wait
        # Refused checkpoints can only be recorded with a failure or a result.
        if not state.refused_checkpoints and (instead := report or self._deferral(error, causes)):
            self._report(instead)
            return
        # The attempt is known to have had no effect only if all its errors are `Permanent`.
        permanent = [isinstance(cause, Permanent) for cause in causes]
        self._report_failure(
            FailTask(
                task,
                fence,
                failure_of(causes[0] if len(causes) == 1 else error, self._services.config.redactor),
                permanent=all(permanent),
                retry_is_useless=is_own or any(permanent) or any(map(is_unretryable, causes)),
                escalate=any(isinstance(cause, StoredDataMismatch) for cause in causes),
                wait=next(filter(None, map(causing_wait, causes)), None),
                forgets=() if state.fatal_error else record.to_forget(error),
            )
        )

    def _deferral(self, error: BaseException, causes: list[BaseException]) -> DeferTask | None:
        """Returns a command to run the task again without using up an attempt, or None if it has failed.

        The task is deferred if the step raised `RetryAfter`, if an unresponsive database connection held the
        run's lock, or if the step timed out because other code blocked the event loop.
        """
        task, fence, record = self._claim.task.id, self._claim.fence, self.ctx._record
        requests = [cause for cause in causes if isinstance(cause, RetryAfter)]
        if len(requests) == len(causes):
            delay_s = max(each.duration for each in requests)
            widest = max((each.scope for each in requests), key=get_args(DeferralScope).index)
            return DeferTask(task, fence, delay_s, widest, record.to_forget(error))
        is_locked_out = all(isinstance(cause, HeldByFrozen) for cause in causes)
        if is_locked_out or (len(causes) == 1 and self._is_timeout_from_blocked_loop(causes[0])):
            return DeferTask(task, fence, 0, forgets=record.to_forget(error), interrupted=True)
        return None

    def _is_timeout_from_blocked_loop(self, error: BaseException) -> bool:
        """Returns whether `error` is a timeout (of an HTTP client, say) due to a blocked event loop.

        It counts only if other code did the blocking, and not this attempt.
        """
        clock = self.timeout
        if (
            clock.delay_s < BLOCKED_S
            or steady() - clock.delayed_at > _LATE_TIMEOUT_S
            or clock.has_blocked_loop
        ):
            return False
        is_final = isinstance(error, Permanent) or is_unretryable(error) or causing_wait(error)
        if is_final or self.is_given_up or self._state.fatal_error or not self._claim.may_run_again:
            return False
        cause: BaseException | None = error
        for _ in range(_MAX_CAUSES):
            if cause is None or isinstance(cause, TimeoutError):
                break
            cause = cause.__cause__ or cause.__context__
        return isinstance(cause, TimeoutError)

    def _report_failure(self, fail: FailTask) -> None:
        fail.late_checkpoints = self._state.refused_checkpoints or None
        claim, how = self._claim, f"{fail.error.type}: {fail.error.message!r}"
        if self._future is not None and self._future.cancelled():
            how = "it was cancelled, having lost its claim to a timeout, a lease expiry or an undo"
        logger.info(
            "%s of run %r failed on attempt %d: %s",
            *(self._function.what, claim.state.id, claim.attempt, how),
            extra=log_filters.fields_of(self.ctx),
        )
        self._report(fail)

    def _report(self, report: TaskReport) -> None:
        if "_calls" in vars(self.ctx) and (chunks := self.ctx._calls.suspension.chunks):
            if type(report) is CompleteTask:
                chunks.finish("")
            chunks.send()
        self._end_pass()
        self._services.deliver(self._claim, report)

    def _end_pass(self) -> None:
        # This thread may go on to commit for other callers, and is no longer part of the step.
        current_attempt.current.set(None)
        thread_leaks.started.set(None)
        self._state.has_reported = True
        if self._state.threads and self._services.leaks is not None:
            self._services.leaks.add(self.ctx.saga, self._function.what, self.ctx.run_id, self._state.threads)


def isolated_copy(variables: Context) -> Context:
    """Copies a set of context variables, and also `decimal`'s settings, which code changes in place."""
    copy = variables.copy()
    copy.run(_copy_decimal_settings)
    return copy


def _copy_decimal_settings() -> None:
    decimal.setcontext(decimal.getcontext().copy())


def _prepare(function: Preparation, ctx: AttemptContext, resolve: Callable[[Any], Any]) -> PreparationResult:
    """Calls the user's functions that decide whether a step runs, over which items, and with which routing.

    They are the step's `when`, `each`, `key` and `affinity`. `resolve` awaits a value that is awaitable.
    """
    state = ctx._state
    plan = state.claim.task.node.plan
    if plan.each != (function.each is not None):
        raise StoredDataMismatch(f"Step {plan.name!r} has gained or lost its each= since this run started.")
    if function.when is not None and not resolve(function.when.call(ctx)):
        return PreparationResult(False)
    is_routed = bool(function.key or function.affinity or function.pin)

    def call_router(router: Function | None) -> str | None:
        if router is None:
            return None
        value = resolve(router.call(ctx))
        with validating():
            return check_key_or_affinity(value, f"The result of {router.what}")

    def route(prepared: PreparationResult) -> None:
        prepared.routes.append((call_router(function.key), call_router(function.affinity)))
        if function.pin is not None:
            prepared.pins.append(call_router(function.pin))

    if function.each is None:
        prepared = PreparationResult(True)
        if is_routed:
            route(prepared)
        return prepared
    pages = Pages(plan.name, state.program, state.services.config.max_value_bytes)
    items = resolve(function.each.call(ctx))
    with validating():
        if isinstance(items, AsyncIterable):
            resolve(pages.aread(items))
        else:
            pages.read(items)
    prepared = PreparationResult(pages.count, pages.pages, pages.model)
    if is_routed:
        decoder = state.program.item_codec(plan.name, pages.model).decode
        for stored in chain.from_iterable(pages.pages):
            state.item = decode_stored(decoder, stored, "An item")
            route(prepared)
    return prepared
