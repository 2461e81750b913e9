"""Runs one attempt's user code, away from the worker's own thread, and reports how it ended.

MERGED: Runs a step's `when`, `each`, `key` and `affinity`.

MERGED: Gives each piece of user code context variables of its own.

MERGED: Turns any exception into the plain data that the log keeps.
"""

import asyncio
import decimal
import inspect
import logging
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
from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.engine.runs import status_at
from orchestrator.engine.step_transaction import HeldByFrozen
from orchestrator.errors import DefinitionError, Permanent
from orchestrator.events.plan import StepPlan
from orchestrator.events.types import Failure, Scope
from orchestrator.limits import MAX_TRACEBACK_CHARS, check_route, storable
from orchestrator.observability import logs, tracing
from orchestrator.observability.error_text import PROCESS, Redactor
from orchestrator.rules.commands import CompleteTask, DeferTask, FailTask, ReleaseTask, Report
from orchestrator.rules.state import FORWARD, Route
from orchestrator.saga.fan_out import Pages
from orchestrator.saga.function import Function, Preparation
from orchestrator.saga.program import Program
from orchestrator.saga.retry import RetryAfter
from orchestrator.store import django
from orchestrator.worker import middleware, threads
from orchestrator.worker.config import Runner
from orchestrator.worker.context import call_origin
from orchestrator.worker.context.context import AttemptContext, ContextValues, decode
from orchestrator.worker.context.outcomes import (
    StoredDataMismatch,
    Suspended,
    checking,
    is_hopeless,
    wait_behind,
)
from orchestrator.worker.event_loop import Loop
from orchestrator.worker.loop_stalls import BLOCKED_S, Timing


def failure_of(error: BaseException, redactor: Redactor = PROCESS, *, trace: bool = True) -> Failure:
    """Texts are redacted before they are cut, since half of a URL would no longer be recognised."""
    # The first frame is the runner's own.
    frames = error.__traceback__ and error.__traceback__.tb_next
    return Failure(
        type=storable(type(error).__name__),
        message=storable(redactor.message(error)),
        traceback=storable(redactor.traceback(error, frames), MAX_TRACEBACK_CHARS) if trace else None,
    )


def copy_of(variables: Context) -> Context:
    """Returns a copy, in which `decimal` has its own settings too: those are changed in place."""
    copy = variables.copy()
    copy.run(_copy_decimal_settings)
    return copy


def _copy_decimal_settings() -> None:
    decimal.setcontext(decimal.getcontext().copy())


# Waits for a value, if it is awaitable.
Settle = Callable[[Any], Any]


@dataclass(slots=True)
class PreparationResult:
    """`result` says whether to run the step, or how many items it has."""

    result: bool | int
    pages: list[list[Any]] = field(default_factory=list)
    model: str | None = None
    routes: list[Route] = field(default_factory=list)


def prepare(
    function: Preparation,
    plan: StepPlan,
    context: ContextValues,
    program: Program,
    max_bytes: int,
    settle: Settle,
) -> PreparationResult:
    if plan.each != (function.each is not None):
        raise StoredDataMismatch(f"Step {plan.name!r} has gained or lost its each= since this run started.")
    if function.when is not None and not settle(function.when.call(context)):
        return PreparationResult(False)
    routers = function.key, function.affinity

    def route() -> Route:
        key, affinity = (_name(each, settle(each.call(context))) if each else None for each in routers)
        return key, affinity

    if function.each is None:
        return PreparationResult(True, routes=[route()] if any(routers) else [])
    pages, items = Pages(plan.name, program, max_bytes), settle(function.each.call(context))
    with checking():
        if isinstance(items, AsyncIterable):
            settle(pages.aread(items))
        else:
            pages.read(items)
    prepared = PreparationResult(pages.count, pages.pages, pages.model)
    if any(routers):
        decoder = program.item_codec(plan.name, pages.model).decode
        for stored in chain.from_iterable(pages.pages):
            context.item = decode(decoder, stored, "An item")
            prepared.routes.append(route())
    return prepared


def _name(function: Function, value: object) -> str | None:
    with checking():
        return check_route(value, f"The result of {function.what}")


logger = logging.getLogger("orchestrator")

# A timeout of a step's own that passed while the loop was blocked is raised within this long afterwards.
_AFTERMATH_S = 1.0
_MAX_CAUSES = 32


class RunningAttempt:
    def __init__(self, runner: Runner, grant: ClaimedTask) -> None:
        code = grant.task.action.code
        program = code and runner.host.registry.program(code.saga, code.version)
        assert code and program, "a worker claims only what it has code for"
        self._runner = runner
        self._grant = grant
        self._program = program
        self._function = program.functions[code]
        self._context = AttemptContext(runner, grant, program)
        self._future: Future[Any] | None = None
        self._probe: Future[Any] | None = None
        self._began = 0.0
        self._threads: list[threads.StartedThread] = []
        # Holds one item until its coroutine begins or is withdrawn. Of two threads, only one can pop it.
        self._unstarted: list[None] = []
        # The event loop that it cannot go on without, if there is one.
        self.loop: Loop | None = None
        self.timing = Timing(grant.task)
        # Its claim is lost, or has been handed back.
        self.is_given_up = False

    @property
    def ctx(self) -> AttemptContext:
        return self._context

    @property
    def is_ending(self) -> bool:
        """Whether its coroutine has begun and has yet to report."""
        return self.is_on_loop and bool(self._began) and not self._context._is_over

    def start(self) -> None:
        own = copy_of(self._runner.variables)
        if self._function.is_async and self._grant.task.role != "prepare":
            self._unstarted.append(None)
            own.run(self._submit, self._run_async(None)).add_done_callback(self._release_if_unstarted)
        else:
            self._runner.host.threads.submit(partial(own.run, self._run_sync))

    def withdraw(self) -> bool:
        """Keep its coroutine from beginning. Returns False if it is too late for that."""
        if not self._take_start():
            return False
        self.is_given_up = True
        return True

    def ask_to_stop(self) -> None:
        self._context.cancelled = True

    def abandon(self) -> None:
        """The claim is lost. A coroutine is cancelled; a thread can only be left to finish."""
        self._context.cancelled = self.is_given_up = True
        if self.timing.held_up_s:
            self.withdraw()
        if self._future is not None:
            self._future.cancel()

    def lingers(self) -> bool:
        """Of one that is abandoned and has not reported. A coroutine that never began will not report."""
        return self.finds_loop_blocked() or bool(self._began) or self._future is None

    def finds_loop_blocked(self) -> bool:
        """Whether the event loop has had no turn since this was first asked."""
        if self._future is None or self.loop is None:
            return False
        self._probe = self._probe or self.loop.probe()
        return not self._probe.done()

    @property
    def is_on_loop(self) -> bool:
        return self._future is not None

    def _submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        self.loop = self._runner.loop.current
        self._future = self._runner.loop.submit(coroutine, self.loop)
        return self._future

    def _take_start(self) -> bool:
        try:
            self._unstarted.pop()
        except IndexError:
            return False
        return True

    def _release_if_unstarted(self, _: Future[Any]) -> None:
        """A neighbour that cancels every task on the loop would otherwise leave this claim held for ever."""
        if not self.is_given_up and self.withdraw():
            self._runner.deliver(self._grant, ReleaseTask(self._grant.task.id, self._grant.fence))

    def _run_sync(self) -> None:
        try:
            self._begin()
            arguments = self._arguments()
            if layers := self._layers():
                with middleware.around(layers, self._context, self._runner.loop, self._wait_for):
                    value = self._to_its_end(arguments)
            elif type(self._function) is Preparation:
                value = self._to_its_end(arguments)
            else:
                value = self._function.call(*arguments)
                if isinstance(value, Awaitable):
                    # A plain function that returns a coroutine, as a lambda or a decorator may.
                    self._submit(self._run_async(value))
                    return
        except BaseException as error:
            self._failed(error)
        else:
            self._returned(value)

    def _wait_for(self, loop: Loop | None) -> None:
        self.loop = loop

    async def _run_async(self, started: Awaitable[Any] | None) -> None:
        if started is None and not self._take_start():
            return
        try:
            if started is not None:
                self._context._record.main = call_origin.caller_here()
                value = await started
            else:
                self._begin()
                is_hook = self._grant.task.role == "hook"
                arguments = await asyncio.to_thread(self._arguments) if is_hook else self._arguments()
                if layers := self._layers():
                    async with middleware.around_async(layers, self._context):
                        value = await self._function.call(*arguments)
                else:
                    value = await self._function.call(*arguments)
        except BaseException as error:
            await self._finish_calls()
            self._failed(error)
        else:
            if self._context._waiting is not None:
                await self._finish_calls()
            self._returned(value)

    async def _finish_calls(self) -> None:
        """Those beside the one that ended the pass still need the claim, or they would be made again."""
        calls = self._context._in_flight
        while calls:
            if self._future is not None and self._future.cancelled():
                for call in list(calls):
                    call.cancel()
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.005)

    def _begin(self) -> None:
        self._began = time.monotonic()
        current_attempt.current.set(self._context)
        threads.started.set(self._threads)
        self._context._record.main = call_origin.caller_here()
        if logger.isEnabledFor(logging.DEBUG):
            grant = self._grant
            logger.debug(
                "%s of run %r begins attempt %d.", self._function.what, grant.state.id, grant.attempt
            )

    def _layers(self) -> Sequence[middleware.Middleware]:
        grant, own = self._grant, self._runner.host.middleware
        if django.is_in_use():
            is_async = self._function.is_async and grant.task.role != "prepare"
            own = [django.own_thread if is_async else django.fresh_connections, *own]
        if (spans := tracing.spans()) is None:
            return own
        worker, redactor = self._runner.worker_name, self._runner.host.redactor
        return [lambda _: spans.attempt(grant.state, grant.task, grant.attempt, worker, redactor), *own]

    def _deliver(self, report: Report) -> None:
        # This thread may go on to commit for others.
        current_attempt.current.set(None)
        threads.started.set(None)
        self._context._is_over = True
        if self._threads and self._runner.leaks is not None:
            context = self._context
            self._runner.leaks.add(context.saga, self._function.what, context.run_id, self._threads)
        self._runner.deliver(self._grant, report)

    def _arguments(self) -> tuple[Any, ...]:
        arguments, grant = self._context._arguments(), self._grant
        if grant.task.role != "hook":
            return arguments
        then = partial(status_at, stream_id=grant.stream, version=grant.task.subject)
        return *arguments, self._runner.host.engine.read(then)

    def _to_its_end(self, arguments: tuple[Any, ...]) -> Any:
        """In this thread, which waits for any part that needs the event loop."""
        function, plan, limit = self._function, self._grant.task.node.plan, self._runner.host.max_value_bytes
        if isinstance(function, Preparation):
            return prepare(function, plan, self._context, self._program, limit, self._settled)
        return self._settled(function.call(*arguments))

    def _settled(self, value: Any) -> Any:
        if not inspect.isawaitable(value):
            return value

        async def settle() -> Any:
            self._context._record.main = call_origin.caller_here()
            async with django.own_thread() if django.is_in_use() else nullcontext():
                return await value

        result = self._submit(settle()).result()
        self.loop = None
        return result

    def _returned(self, value: Any) -> None:
        grant, context, task = self._grant, self._context, self._grant.task
        if context._record.unmet and not (context._waiting or context.cancelled):
            with suppress(StoredDataMismatch):
                context._record.check_end()
        if context._waiting is not None or context._record.fault is not None:
            # The step may have swallowed the exception, so what it returns is not its result.
            self._failed(Suspended())
            return
        complete = CompleteTask(
            task.id, grant.fence, None, context._emitted, took_us=micros(time.monotonic() - self._began)
        )
        complete.expect, complete.refused = context._expected, context._refused
        try:
            if task.role not in FORWARD and isinstance(value, GeneratorType | AsyncGeneratorType):
                raise DefinitionError(f"{self._function.what} gave a generator, so its code has not run.")
            if type(value) is PreparationResult:
                complete.result, complete.pages = value.result, value.pages
                complete.model, complete.routes = value.model, value.routes
            # Nothing reads what a compensation or a hook returns, so it is not kept and cannot fail one.
            elif task.role in FORWARD:
                what, limit = f"The result of step {task.node.name!r}", self._runner.host.max_result_bytes
                if value is not None or task.role == "do":
                    complete.result = self._program.results[task.node.name].encode(
                        value, what, limit, "max_result_bytes"
                    )
        except BaseException as error:
            # The effect has happened, and another attempt would only give the same result.
            self._report(
                FailTask(
                    task.id,
                    grant.fence,
                    failure_of(error, self._runner.host.redactor, trace=False),
                    hopeless=True,
                )
            )
        else:
            if self._runner.host.storage.artifacts.is_needed(complete.result):
                # Not here, which may be the event loop.
                self._runner.host.threads.submit(partial(self._stow, complete))
            else:
                self._deliver(complete)

    def _stow(self, complete: CompleteTask) -> None:
        try:
            complete.result = self._runner.host.storage.artifacts.stow(complete.result)
        except Exception as error:
            self._report(
                FailTask(
                    complete.task, complete.fence, failure_of(error, self._runner.host.redactor, trace=False)
                )
            )
        else:
            self._deliver(complete)

    def _failed(self, error: BaseException) -> None:
        task, fence = self._grant.task.id, self._grant.fence
        context, record = self._context, self._context._record
        causes = [*map(record.explains, _leaves(error := record.fault or error))]
        report: Report | None = None if record.fault else context._waiting
        asked = [cause for cause in causes if isinstance(cause, RetryAfter)]
        if report is None and len(asked) == len(causes):
            widest = max((each.scope for each in asked), key=get_args(Scope).index)
            report = DeferTask(
                task, fence, max(each.duration for each in asked), widest, record.forgets(error)
            )
        is_held = all(isinstance(cause, HeldByFrozen) for cause in causes)
        if report is None and (is_held or (len(causes) == 1 and self._was_timed_out_by_another(causes[0]))):
            report = DeferTask(task, fence, 0, forgets=record.forgets(error), interrupted=True)
        if report is not None and not context._refused:
            self._deliver(report)
            return
        # Only a lone Permanent says that the attempt did nothing.
        permanent = [isinstance(cause, Permanent) for cause in causes]
        self._report(
            FailTask(
                task,
                fence,
                failure_of(causes[0] if len(causes) == 1 else error, self._runner.host.redactor),
                permanent=all(permanent),
                hopeless=any(permanent) or any(map(is_hopeless, causes)),
                escalate=any(isinstance(cause, StoredDataMismatch) for cause in causes),
                wait=next(filter(None, map(wait_behind, causes)), None),
                forgets=() if record.fault else record.forgets(error),
            )
        )

    def _was_timed_out_by_another(self, error: BaseException) -> bool:
        """Whether a timeout of its own, such as an HTTP client's, passed as other code blocked the loop."""
        timing = self.timing
        if timing.held_up_s < BLOCKED_S or steady() - timing.held_up_at > _AFTERMATH_S or timing.has_blocked:
            return False
        is_final = isinstance(error, Permanent) or is_hopeless(error) or wait_behind(error)
        if is_final or self.is_given_up or self._context._record.fault or not self._grant.may_run_again:
            return False
        cause: BaseException | None = error
        for _ in range(_MAX_CAUSES):
            if cause is None or isinstance(cause, TimeoutError):
                break
            cause = cause.__cause__ or cause.__context__
        return isinstance(cause, TimeoutError)

    def _report(self, fail: FailTask) -> None:
        fail.refused = self._context._refused
        grant, how = self._grant, f"{fail.error.type}: {fail.error.message!r}"
        if self._future is not None and self._future.cancelled():
            how = "it was cancelled, having lost its claim to a timeout, a lease expiry or an undo"
        logger.info(
            "%s of run %r failed on attempt %d: %s",
            *(self._function.what, grant.state.id, grant.attempt, how),
            extra=logs.fields_of(self._context),
        )
        self._deliver(fail)


def _leaves(error: BaseException) -> list[BaseException]:
    """A task group wraps what its tasks raise."""
    leaves, pending, seen = [], [error], set()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            if isinstance(each, BaseExceptionGroup):
                pending += reversed(each.exceptions)
            else:
                leaves.append(each)
    return leaves
