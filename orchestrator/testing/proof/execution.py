"""An execution that stays at its wait and goes on from there, where a worker would enter it again.

A sync step waits in a greenlet, so it keeps the calling thread and all that is bound to that.

MERGED: One execution of a user's function, by the workers' own runner, with a fault put into it.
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

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Permanent
from orchestrator.events.types import Failure
from orchestrator.rules.commands import BeginWait, CompleteTask, FailTask, Report, StoreCheckpoint
from orchestrator.rules.state import Memo
from orchestrator.saga.codec import Codec
from orchestrator.scheduling.limits import RateReservation
from orchestrator.testing.proof.faults import Kind
from orchestrator.testing.proof.sandbox import Sandbox
from orchestrator.testing.proof.side_effects import reachable
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.config import Host, Runner
from orchestrator.worker.context import call_origin
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.outcomes import Suspended
from orchestrator.worker.middleware import Middleware

T = TypeVar("T")

WORKER = "prover"
# A step may have a million attempts. A fault that lasts them all uses them up after so many.
_MAX_FAILURES = 10


class InjectedFault(Exception):
    pass


class InjectedRefusal(Permanent):
    pass


class _Died(BaseException):
    """Not an `Exception`, so that the step does not handle its own death."""


class ExecutionResult(NamedTuple):
    """No `report` comes from a worker that has died.

    `was_robbed`: it had succeeded when its fault struck, or else its `checkpoint` of that name had.
    """

    report: Report | None
    was_injected: bool = False
    was_robbed: bool = False
    checkpoint: str | None = None


def injected(kind: Kind) -> Exception:
    if kind == "declines":
        return InjectedRefusal("before its effect")
    return InjectedFault("after its effect" if kind.endswith("after") else "before its effect")


class FaultyContext(AttemptContext):
    stage: Sandbox
    at_checkpoint: Callable[[str], Kind | None]
    has_died = False
    # It stalled just after it had found its claim to stand, on its way into a checkpoint's function.
    has_stalled = False
    injected: Kind | None = None
    # The name of the checkpoint that had a fault.
    struck_at: str | None = None

    def inject(self, fault: Kind) -> Exception:
        self.injected = fault
        return injected(fault)

    def _store(self, call: Call, command: StoreCheckpoint, codec: Codec) -> Any:
        fault = None if self.has_died else self.at_checkpoint(command.name)
        self.has_died |= fault == "dies"
        self.struck_at = command.name if fault else self.struck_at
        if fault not in (None, "dies"):
            raise self.inject(fault)
        return super()._store(call, command, codec)

    def _commit(self, work: Callable[[Transaction], T]) -> T:
        if self.has_died:
            raise _Died
        return super()._commit(work)

    def _require_leave(self) -> None:
        has_stalled, self.has_stalled = self.has_stalled, False
        if not has_stalled:
            super()._require_leave()

    def _book(self, name: str, rate: str | float, cost: float) -> RateReservation:
        """A throttle needs no claim, and its wait takes simulated time."""
        turn = super()._book(name, rate, cost)
        self.stage.scratch.move_by(micros(turn.wait_s))
        return turn._replace(wait_s=0)


class Execution(RunningAttempt):
    """`at_checkpoint` is told each name that is about to be stored, and gives the fault for that."""

    context_type = FaultyContext

    def __init__(
        self, stage: Sandbox, host: Host, grant: ClaimedTask, at_checkpoint: Callable[[str], Kind | None]
    ) -> None:
        self._reports: SimpleQueue[Report | KeyboardInterrupt] = SimpleQueue()
        runner = Runner(
            host, stage.loop, WORKER, stage.deps, lambda _, report: self._reports.put(report), lambda: None
        )
        super().__init__(runner, grant)
        self._context = self.context = self.context_type(runner, grant, self._program)
        self.context.stage, self.context.at_checkpoint = stage, at_checkpoint
        self._fault: Kind | None = None

    def perform(self, fault: Kind | None) -> ExecutionResult:
        """Its own work takes real time, which counts only where it passes the step's timeout."""
        self._fault, context, task, began = fault, self.context, self._grant.task, steady()
        # A sync step runs in this thread, which must not keep its context variables.
        copy_context().run(self.start)
        try:
            report = self._reports.get(timeout=task.action.timeout)
        except Empty:
            self.abandon()
            error = Failure(type="TimeoutError", message="The attempt did not finish within its timeout.")
            report = FailTask(task.id, self._grant.fence, error)
        if isinstance(report, KeyboardInterrupt):
            raise report
        if task.action.timeout is not None and (took_s := steady() - began) > task.action.timeout:
            context.stage.scratch.move_by(micros(took_s))
        if fault == "dies" or context.has_died:
            return ExecutionResult(
                None, True, context.has_died or isinstance(report, CompleteTask), context.struck_at
            )
        # Not told by the error that comes out, which the step or its middleware may have wrapped.
        if (kind := context.injected) is None:
            return ExecutionResult(report)
        if isinstance(report, FailTask) and kind.startswith("keeps") and self._grant.attempt >= _MAX_FAILURES:
            report.hopeless = True
        return ExecutionResult(report, True, kind.endswith("after"), context.struck_at)

    def _layers(self) -> Sequence[Middleware]:
        own = super()._layers()
        return own if self._fault in (None, "dies", "cancel") else [*own, self._failing]

    @contextmanager
    def _failing(self, ctx: object) -> Iterator[None]:
        assert self._fault is not None
        if self._fault.endswith("after"):
            yield
        raise self.context.inject(self._fault)

    def _failed(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._reports.put(error)
        else:
            # Ours has no traceback worth the time that it takes to write.
            is_ours = isinstance(error, InjectedFault | InjectedRefusal | _Died)
            super()._failed(error.with_traceback(None) if is_ours else error)


_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())


def _may_be_held(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, (_LOCK, asyncio.Lock)):
        return bool(value.locked())
    if kind is _REENTRANT_LOCK:
        return not repr(value).startswith("<unlocked")
    if issubclass(kind, sqlite3.Connection):
        # A closed one raises.
        with suppress(sqlite3.Error):
            return bool(value.in_transaction)
    return issubclass(kind, threading.Semaphore | asyncio.Semaphore)


def _in_own_thread(method: Callable[..., Any]) -> Any:
    """Any number of steps may wait at once, and the event loop's own pool has few threads."""

    async def twin(context: FaultyContext, *args: Any, **kwargs: Any) -> Any:
        def work() -> Awaitable[Any]:
            call = partial(copy_context().run, method, context, *args, **kwargs)
            return asyncio.get_running_loop().run_in_executor(pool, call)

        pool = ThreadPoolExecutor(1)
        try:
            return await context._see_through(work)
        finally:
            pool.shutdown(wait=False)

    return twin


class _StayingContext(FaultyContext):
    # Gives the next claim of its task, or None if the pass is to end as it would on a worker.
    stay: Callable[[BeginWait], ClaimedTask | None]
    # Something that runs beside the wait has made a call, and has been told that the pass is over.
    is_disturbed = False

    def _wait(self, name: str, *args: Any, **kwargs: Any) -> Memo:
        try:
            return super()._wait(name, *args, **kwargs)
        except Suspended:
            wait, record = self._waiting, self._record
            is_alone = call_origin.caller().flow is record.main.flow and len(self._in_flight) <= 1
            if wait is None or self.is_disturbed or not is_alone or (grant := self.stay(wait)) is None:
                raise
        self._grant, self._waiting = grant, None
        record.memos[name] = (grant.task.memos or {})[name]
        del record.used[name]
        record.latest = name
        return super()._wait(name, *args, **kwargs)

    def _require_going(self, name: str) -> None:
        self.is_disturbed |= self._waiting is not None
        super()._require_going(name)

    asleep = _in_own_thread(FaultyContext.sleep)
    await_for = _in_own_thread(FaultyContext.wait_for)
    agather = _in_own_thread(FaultyContext.gather)
    afirst = _in_own_thread(FaultyContext.first)
    acall = _in_own_thread(FaultyContext.call)
    await_for_fact = _in_own_thread(FaultyContext.wait_for_fact)
    adecision = _in_own_thread(FaultyContext.decision)


class Resumable(Execution):
    """`stays_at` says whether to stay at a wait. While it does, that is its `wait`."""

    context_type = _StayingContext
    context: _StayingContext
    stays_at: Callable[[BeginWait], bool]
    wait: BeginWait | None = None
    _greenlet: greenlet | None = None
    _is_on_loop = False
    _go_on: Callable[[ClaimedTask | None], object]

    def start(self) -> None:
        if self.wait is not None:
            self.wait = None
            self._go_on(self._grant)
            return
        self.context.stay = self._stay
        self._greenlet = greenlet(super().start)
        self._greenlet.gr_context = copy_context()
        self._greenlet.switch()

    def perform(self, fault: Kind | None) -> ExecutionResult:
        try:
            return super().perform(fault)
        except BaseException:
            # An interrupt. A thread that stayed now would keep the process from exiting.
            self.context.is_disturbed = True
            if self.wait is not None:
                self._go_on(None)
            raise

    def may_hold_lock(self) -> bool:
        """A wait on a worker releases it. If the step stayed, the next to want it would block the proof."""
        runner = self._runner
        roots = self._function.call, runner.deps, *runner.host.middleware
        return any(_may_be_held(value) for _, value in reachable(("", each) for each in roots))

    def take_over(self, later: Execution) -> bool:
        """Goes on in place of that execution of its task when it is next performed, if it can."""
        grant, context = later._grant, self.context
        if self.wait is None or self.wait.name not in (grant.task.memos or ()) or context.is_disturbed:
            return False
        self._grant, context.at_checkpoint = grant, later.context.at_checkpoint
        context.cancelled = later.context.cancelled
        return True

    def leave(self) -> None:
        """Ends the pass at its wait, which has been reported already."""
        self.wait, self.context.is_disturbed = None, True
        self._go_on(None)
        self._reports.get()

    async def _run_async(self, started: Awaitable[Any] | None) -> None:
        self._is_on_loop = True
        await super()._run_async(started)

    def _stay(self, wait: BeginWait) -> ClaimedTask | None:
        own = self._greenlet if getcurrent() is self._greenlet else None
        # Elsewhere, staying would block the event loop, or the thread that plays the scenario.
        can_stay = call_origin.current_task() is None and (own is not None or self._is_on_loop)
        is_sound = self._fault is None and not (self.context.injected or self.context.cancelled)
        if not (can_stay and is_sound and self.stays_at(wait)):
            return None
        grants: SimpleQueue[ClaimedTask | None] = SimpleQueue()
        self.wait, self._go_on = wait, grants.put if own is None else own.switch
        self._reports.put(wait)
        grant: ClaimedTask | None = own.parent.switch() if own is not None and own.parent else grants.get()
        return grant
