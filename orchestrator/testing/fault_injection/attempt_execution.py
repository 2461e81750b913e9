"""This module executes one attempt of a user's function with the worker's own code, and injects a fault.

An execution can also pause at a wait and later resume from there, whereas a worker runs the function again
from its top. A sync step pauses in a greenlet, so it keeps the calling thread and everything bound to that
thread.
"""

import asyncio
import sqlite3
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from greenlet import getcurrent, greenlet

from orchestrator.async_wrappers import current_task
from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Permanent
from orchestrator.events.types import Failure
from orchestrator.rules.checkpoints import StoreCheckpoint
from orchestrator.rules.claims import CompleteTask
from orchestrator.rules.failures import FailTask
from orchestrator.rules.state import RecordedCall
from orchestrator.rules.state_machine import TaskReport
from orchestrator.rules.waits import BeginWait
from orchestrator.saga.codec import Codec
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.scheduling.limits import RateReservation
from orchestrator.testing.fault_injection.faults import FaultKind
from orchestrator.testing.fault_injection.sandbox import Sandbox
from orchestrator.testing.fault_injection.side_effects import reachable
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.config import AppConfig, WorkerServices
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.checkpoints import StepCheckpoints
from orchestrator.worker.context.context import AttemptContext, LazyPart
from orchestrator.worker.context.control_flow_exceptions import Suspended
from orchestrator.worker.context.throttles import StepThrottles
from orchestrator.worker.context.waits import StepWaits
from orchestrator.worker.middleware_and_lifespan import Middleware

T = TypeVar("T")

WORKER = "prover"
# A step may allow a million attempts, so a fault that lasts for every attempt becomes final after this many.
_MAX_FAILURES = 10
_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())


class InjectedFault(Exception):
    """An `InjectedFault` is the retryable error that a fault-injection test raises in a step."""


class InjectedRefusal(Permanent):
    """An `InjectedRefusal` is the permanent error that a test injects into a step that cannot be undone."""


class _WorkerDeath(BaseException):
    """A `_WorkerDeath` ends a step to simulate its worker's death. `except Exception` does not catch it."""


class ExecutionResult(NamedTuple):
    """An `ExecutionResult` says how one execution of a task ended in a fault-injection test.

    `report` is None if the worker died. `had_succeeded` means that the fault came after the function had
    succeeded, or, if `checkpoint` names one, after that checkpoint's function had succeeded.
    """

    report: TaskReport | None
    was_injected: bool = False
    had_succeeded: bool = False
    checkpoint: str | None = None


def error_for(kind: FaultKind) -> Exception:
    """Returns the exception that a fault of this kind raises."""
    if kind == "declines":
        return InjectedRefusal("before its effect")
    return InjectedFault("after its effect" if kind.endswith("after") else "before its effect")


class FaultyContext(AttemptContext):
    """A `FaultyContext` is a step's `ctx` that injects faults at checkpoints, including a worker's death."""

    sandbox: Sandbox
    at_checkpoint: Callable[[str], FaultKind | None]
    has_died = False
    # The step stalled just after its claim was checked, on its way into a checkpoint's function.
    has_stalled = False
    injected_fault: FaultKind | None = None
    faulty_checkpoint: str | None = None
    # Code that runs concurrently with a wait has called `ctx`, and has been told that the pass is over.
    cannot_resume = False

    def inject(self, fault: FaultKind) -> Exception:
        """Notes that the fault was injected, and returns the exception to raise."""
        self.injected_fault = fault
        return error_for(fault)

    @LazyPart
    def _calls(self) -> StepCalls:
        return _FaultyCalls(self)

    @LazyPart
    def _checkpoints(self) -> StepCheckpoints:
        return _FaultyCheckpoints(self)

    @LazyPart
    def _throttles(self) -> StepThrottles:
        return _SimulatedThrottles(self)


class _FaultyCalls(StepCalls):
    """This helper of a fault-injecting `ctx` commits nothing once the simulated worker has died."""

    def __init__(self, context: FaultyContext) -> None:
        super().__init__(context._state, context._record)
        self._context = context

    def commit(self, work: Callable[[Transaction], T]) -> T:
        if self._context.has_died:
            raise _WorkerDeath
        return super().commit(work)

    def require_not_cancelled(self) -> None:
        has_stalled, self._context.has_stalled = self._context.has_stalled, False
        if not has_stalled:
            super().require_not_cancelled()

    def require_pass_active(self, name: str) -> None:
        self._context.cannot_resume |= self.state.wait is not None
        super().require_pass_active(name)


class _FaultyCheckpoints(StepCheckpoints):
    """This helper of a test's `ctx` injects a fault between a checkpoint's function and its commit."""

    def __init__(self, context: FaultyContext) -> None:
        super().__init__(context._calls)
        self._context = context

    def _store(self, call: Call, command: StoreCheckpoint, codec: Codec) -> Any:
        context = self._context
        fault = None if context.has_died else context.at_checkpoint(command.name)
        context.has_died |= fault == "dies"
        context.faulty_checkpoint = command.name if fault else context.faulty_checkpoint
        if fault not in (None, "dies"):
            raise context.inject(fault)
        return super()._store(call, command, codec)


class _SimulatedThrottles(StepThrottles):
    """This helper of a test's `ctx` moves the simulated clock forward where a rate limit would sleep."""

    def __init__(self, context: FaultyContext) -> None:
        super().__init__(context._calls)
        self._sandbox = context.sandbox

    def _reserve(self, name: str, rate: str | float, cost: float) -> RateReservation:
        reservation = super()._reserve(name, rate, cost)
        self._sandbox.database.move_by(micros(reservation.wait_s))
        return reservation._replace(wait_s=0)


class Execution(RunningAttempt):
    """An `Execution` runs one attempt of a task synchronously, with or without a fault.

    `at_checkpoint` is called with the name of each checkpoint that is about to be stored, and returns the
    fault to inject there, if any.
    """

    context_type = FaultyContext

    def __init__(
        self,
        sandbox: Sandbox,
        config: AppConfig,
        claimed: ClaimedTask,
        at_checkpoint: Callable[[str], FaultKind | None],
    ) -> None:
        self._reports: SimpleQueue[TaskReport | KeyboardInterrupt] = SimpleQueue()
        services = WorkerServices(
            config,
            sandbox.loop,
            WORKER,
            sandbox.deps,
            lambda _, report: self._reports.put(report),
            lambda: None,
        )
        super().__init__(services, claimed)
        self.ctx = self.context = self.context_type(self._state)
        self.context.sandbox, self.context.at_checkpoint = sandbox, at_checkpoint
        self._fault: FaultKind | None = None

    def perform(self, fault: FaultKind | None) -> ExecutionResult:
        """Runs the attempt with the given fault, and returns how it ended.

        The real time that the function takes moves the simulated clock only if it exceeds the step's timeout.
        """
        self._fault, context, task, started_at = fault, self.context, self._claim.task, steady()
        # A sync step runs in this thread, which must not keep its context variables.
        copy_context().run(self.start)
        try:
            report = self._reports.get(timeout=task.action.timeout)
        except Empty:
            self.abandon()
            error = Failure(type="TimeoutError", message="The attempt did not finish within its timeout.")
            report = FailTask(task.id, self._claim.fence, error)
        if isinstance(report, KeyboardInterrupt):
            raise report
        if task.action.timeout is not None and (took_s := steady() - started_at) > task.action.timeout:
            context.sandbox.database.move_by(micros(took_s))
        if fault == "dies" or context.has_died:
            return ExecutionResult(
                None, True, context.has_died or isinstance(report, CompleteTask), context.faulty_checkpoint
            )
        # The reported error cannot show whether it was injected, since the step or middleware may wrap it.
        if (kind := context.injected_fault) is None:
            return ExecutionResult(report)
        if isinstance(report, FailTask) and kind.startswith("keeps") and self._claim.attempt >= _MAX_FAILURES:
            report.retry_is_useless = True
        return ExecutionResult(report, True, kind.endswith("after"), context.faulty_checkpoint)

    def _middleware(self) -> Sequence[Middleware]:
        own = super()._middleware()
        return own if self._fault in (None, "dies", "cancel") else [*own, self._raise_fault]

    @contextmanager
    def _raise_fault(self, ctx: object) -> Iterator[None]:
        """Raises the fault before or after the function, as the innermost middleware."""
        assert self._fault is not None
        if self._fault.endswith("after"):
            yield
        raise self.context.inject(self._fault)

    def _on_error(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._reports.put(error)
        else:
            # Formatting a traceback is slow, and that of an injected error is of no use.
            is_injected = isinstance(error, InjectedFault | InjectedRefusal | _WorkerDeath)
            super()._on_error(error.with_traceback(None) if is_injected else error)


def _may_be_held(value: Any) -> bool:
    """Returns whether the value is a held lock, any semaphore, or a SQLite connection in a transaction."""
    kind = type(value)
    if issubclass(kind, (_LOCK, asyncio.Lock)):
        return bool(value.locked())
    if kind is _REENTRANT_LOCK:
        return not repr(value).startswith("<unlocked")
    if issubclass(kind, sqlite3.Connection):
        # A closed connection raises.
        with suppress(sqlite3.Error):
            return bool(value.in_transaction)
    return issubclass(kind, threading.Semaphore | asyncio.Semaphore)


def _in_own_thread(method: Callable[..., Any]) -> Any:
    """Returns an async version of a wait method, which runs the method in a new thread.

    Any number of steps may be paused at once, and the event loop's own pool has too few threads for that.
    """

    async def call_in_thread(context: FaultyContext, *args: Any, **kwargs: Any) -> Any:
        def work() -> Awaitable[Any]:
            call = partial(copy_context().run, method, context, *args, **kwargs)
            return asyncio.get_running_loop().run_in_executor(pool, call)

        pool = ThreadPoolExecutor(1)
        try:
            return await context._run_shielded(work)
        finally:
            pool.shutdown(wait=False)

    return call_in_thread


class _ResumableContext(FaultyContext):
    """A `_ResumableContext` is a test's `ctx` whose waits can pause the step's function where it is.

    On a real worker, a wait exits the function, which later runs again from its first line.
    """

    # Pauses at a wait. Returns the task's next claim, or None if the pass is to end as it would on a worker.
    pause: Callable[[BeginWait], ClaimedTask | None]

    @LazyPart
    def _waits(self) -> StepWaits:
        return _PausingWaits(self)

    asleep = _in_own_thread(FaultyContext.sleep)
    await_for = _in_own_thread(FaultyContext.wait_for)
    agather = _in_own_thread(FaultyContext.gather)
    afirst = _in_own_thread(FaultyContext.first)
    acall = _in_own_thread(FaultyContext.call)
    await_for_fact = _in_own_thread(FaultyContext.wait_for_fact)
    adecision = _in_own_thread(FaultyContext.decision)


class _PausingWaits(StepWaits):
    """This helper of a test's `ctx` pauses a step at a wait, and resumes it when its task is next claimed."""

    def __init__(self, context: _ResumableContext) -> None:
        super().__init__(context._calls)
        self._context = context

    def wait(self, name: str, *args: Any, **kwargs: Any) -> RecordedCall:
        context, state, record = self._context, self._state, self._record
        try:
            return super().wait(name, *args, **kwargs)
        except Suspended:
            wait, is_alone = state.wait, record.is_main_flow() and len(state.in_flight) <= 1
            if (
                wait is None
                or context.cannot_resume
                or not is_alone
                or (claimed := context.pause(wait)) is None
            ):
                raise
        state.claim, state.wait = claimed, None
        record.stored_calls[name] = (claimed.task.calls or {})[name]
        del record.used[name]
        record.last_stored = name
        return super().wait(name, *args, **kwargs)


class ResumableExecution(Execution):
    """A `ResumableExecution` runs a step in a test so that it can pause at a wait and later resume there.

    It resumes when the task is claimed again. `should_pause_at` decides for each wait whether to pause. While
    the step is paused, `wait` is that wait.
    """

    context_type = _ResumableContext
    context: _ResumableContext
    should_pause_at: Callable[[BeginWait], bool]
    wait: BeginWait | None = None
    _greenlet: greenlet | None = None
    _is_on_loop = False
    _resume: Callable[[ClaimedTask | None], object]

    def start(self) -> None:
        if self.wait is not None:
            self.wait = None
            self._resume(self._claim)
            return
        self.context.pause = self._pause
        self._greenlet = greenlet(super().start)
        self._greenlet.gr_context = copy_context()
        self._greenlet.switch()

    def perform(self, fault: FaultKind | None) -> ExecutionResult:
        try:
            return super().perform(fault)
        except BaseException:
            # On an interrupt, a thread that stayed paused would keep the process from exiting.
            self.context.cannot_resume = True
            if self.wait is not None:
                self._resume(None)
            raise

    def may_hold_lock(self) -> bool:
        """Returns whether the step can reach a lock, a semaphore or a transaction that it may be holding.

        On a worker, a wait exits the function and so releases the lock. If the test paused the step instead,
        the next step that needs the lock would block the test.
        """
        services = self._services
        roots = self._function.call, services.deps, *services.config.middleware
        return any(_may_be_held(value) for _, value in reachable(("", each) for each in roots))

    def resume_as(self, later: Execution) -> bool:
        """Gives this paused step the new claim on its task, and returns whether the step can resume.

        `later` is the execution that was created for that claim. The next call of `perform` then resumes the
        step's function at its wait.
        """
        claimed, context = later._claim, self.context
        if self.wait is None or self.wait.name not in (claimed.task.calls or ()) or context.cannot_resume:
            return False
        self._claim, context.at_checkpoint = claimed, later.context.at_checkpoint
        self._state.cancelled = later.context.cancelled
        return True

    def end_pass(self) -> None:
        """Makes a step that is paused at a wait exit its function, as it would on a real worker.

        The wait was reported when the step paused, so the second report of it is discarded.
        """
        self.wait, self.context.cannot_resume = None, True
        self._resume(None)
        self._reports.get()

    async def _run_async(self, returned: Awaitable[Any] | None) -> None:
        self._is_on_loop = True
        await super()._run_async(returned)

    def _pause(self, wait: BeginWait) -> ClaimedTask | None:
        own = self._greenlet if getcurrent() is self._greenlet else None
        # Anywhere else, pausing would block the event loop or the thread that runs the scenario.
        can_pause = current_task() is None and (own is not None or self._is_on_loop)
        is_fault_free = self._fault is None and not (self.context.injected_fault or self.context.cancelled)
        if not (can_pause and is_fault_free and self.should_pause_at(wait)):
            return None
        next_claims: SimpleQueue[ClaimedTask | None] = SimpleQueue()
        self.wait, self._resume = wait, next_claims.put if own is None else own.switch
        self._reports.put(wait)
        claimed: ClaimedTask | None = (
            own.parent.switch() if own is not None and own.parent else next_claims.get()
        )
        return claimed
