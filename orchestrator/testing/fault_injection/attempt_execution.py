"""This module executes one attempt of a user's function with the worker's own code, and injects a fault.

A sync function runs in a greenlet where a worker would give it a thread. So it can stay alive during a wait,
and still keep the calling thread and everything bound to that thread.
"""

import asyncio
import inspect
import sqlite3
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.events.types import Failure
from orchestrator.rules.claims import CompleteTask
from orchestrator.rules.failures import FailTask
from orchestrator.rules.state_machine import TaskReport
from orchestrator.rules.waits import BeginWait
from orchestrator.scheduling.claim import Claimant, ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, WorkerReport
from orchestrator.scheduling.worker_transactions import PollRequest, poll
from orchestrator.testing.fault_injection import impure_calls
from orchestrator.testing.fault_injection.faults import FaultKind
from orchestrator.testing.fault_injection.faulty_context import (
    FaultyContext,
    InjectedFault,
    InjectedRefusal,
    WorkerDeath,
)
from orchestrator.testing.fault_injection.sandbox import Sandbox
from orchestrator.testing.fault_injection.side_effects import reachable
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.config import AppConfig, WorkerServices
from orchestrator.worker.middleware_and_lifespan import Middleware

# A step may allow a million attempts, so a fault that lasts for every attempt becomes final after this many.
_MAX_FAILURES = 10
# How long the simulated clock stands still for a waiting function whose other asyncio tasks are at work.
_PATIENCE_S = 1.0
_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())


class ExecutionResult(NamedTuple):
    """An `ExecutionResult` says how one execution of a task ended in a fault-injection test.

    `report` is None if the worker died. `had_succeeded` means that the fault came after the function had
    succeeded, or, if `checkpoint` names one, after that checkpoint's function had succeeded. `sent` has the
    calls of steps and the concurrent waits that must be committed before the report.
    """

    report: TaskReport | None
    was_injected: bool = False
    had_succeeded: bool = False
    checkpoint: str | None = None
    sent: Sequence[Exchange] = ()


class Execution(RunningAttempt):
    """An `Execution` runs one pass of a task's function until it ends or waits, with or without a fault.

    `at_checkpoint` is called with the name of each checkpoint that is about to be stored, and returns the
    fault to inject there, if any. `should_pause_at` says whether the function stays alive during a wait.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        config: AppConfig,
        claimant: Claimant,
        claimed: ClaimedTask,
        at_checkpoint: Callable[[str], FaultKind | None],
        should_pause_at: Callable[["Execution", BeginWait], bool],
    ) -> None:
        services = WorkerServices(
            config,
            sandbox.loop,
            claimant.name,
            sandbox.deps,
            self._receive,
            lambda: None,
            interrupt=self._on_interrupt,
        )
        super().__init__(services, claimed)
        self.ctx = self.context = FaultyContext(self._state)
        self.context.sandbox, self.context.at_checkpoint = sandbox, at_checkpoint
        self.context.stays_alive, self.should_pause_at = self._stays_alive, should_pause_at
        if self._state.is_workflow:
            module = getattr(inspect.unwrap(self._function.call), "__module__", "")
            self.context.own_package, self.context.impure_calls = str(module).partition(".")[0], {}
        # The exchange whose reply the function is waiting for, while it stays alive.
        self.exchange: Exchange | None = None
        # How many calls the function had stored when this pass began.
        self.replayed_calls = len(claimed.task.calls or ())
        self._claimant = claimant
        self._fault: FaultKind | None = None
        self._reports: SimpleQueue[WorkerReport | KeyboardInterrupt] = SimpleQueue()
        self._sent: list[Exchange] = []
        # The exchanges that the function's own thread has committed, so that the test has not seen them.
        self._committed: set[Exchange] = set()
        self._commit_lock = threading.Lock()
        self._greenlet: greenlet | None = None
        # An async function is running, and the test's own thread is not blocked inside a sync part of it.
        self._is_on_loop = False
        self._has_ended, self._is_interrupted = threading.Event(), threading.Event()
        self._is_checkpointing = self._awaits_outside = False
        self._checkpointing_since, self._patience_s = 0.0, _PATIENCE_S

    @property
    def claim(self) -> ClaimedTask:
        return self._claim

    def perform(self, fault: FaultKind | None) -> ExecutionResult | Exchange:
        """Runs the function with the given fault, from its first line or from where it is waiting.

        Returns how the attempt ended. If the function waits while some of its asyncio tasks are at work, it
        keeps its claim, and this returns its exchange. Call this again once that has its reply.

        The real time that the function takes moves the simulated clock only if it exceeds the step's timeout.
        """
        self._fault, task, started_at = fault, self._claim.task, steady()
        self.exchange = None
        try:
            self._run_on()
            report = self._reports.get(timeout=task.action.timeout)
        except Empty:
            self.abandon()
            error = Failure(type="TimeoutError", message="The attempt did not finish within its timeout.")
            report = FailTask(task.id, self._claim.fence, error)
        if isinstance(report, KeyboardInterrupt):
            raise report
        if task.action.timeout is not None and (took_s := steady() - started_at) > task.action.timeout:
            self.context.sandbox.database.move_by(micros(took_s))
        sent, self._sent = self._sent, []
        if isinstance(report, Exchange):
            self.exchange = report
            commands = [*(command for each in sent for command in each.commands), *report.commands]
            if report.is_busy:
                report.commands = () if self.context.has_died else commands
                return report
            # The task gives up its claim, so that tasks run in the same order as they do with a replay.
            assert report.wait is not None
            sent, report = [Exchange(report.task, report.fence, commands)], report.wait
        return self._result_of(report, sent)

    def go_on_as(self, later: "Execution", exchange: Exchange) -> bool:
        """Gives this paused function its task's new claim, and returns whether the function can go on.

        `later` is the execution that was created for that claim.
        """
        self.context.at_checkpoint = later.context.at_checkpoint
        if later.context.cancelled:
            self.ask_to_stop()
        return self.resume(self._services, later.claim, exchange)

    def end_pass(self) -> None:
        """Makes a function that is alive at a wait exit, unless it has already, and waits until it has."""
        if (exchange := self.exchange) is not None:
            self.exchange, exchange.is_recorded = None, True
            self._services.config.paused.end(self._claim, exchange)
            if exchange.is_busy:
                self.abandon()
            exchange.reply(None)
            self._run_on()
            self._has_ended.wait()

    def finish_own_work(self) -> bool:
        """Gives the asyncio tasks of a function that waits with its claim some real time for their work.

        Returns False at once if they have none. Work outside a checkpoint may never end, so it has a limit.
        """
        if not (self._is_checkpointing or (self._awaits_outside and self._patience_s > 0)):
            return False
        started_at = steady()
        self._is_interrupted.wait(_PATIENCE_S)
        self._patience_s -= steady() - started_at
        return True

    def await_interrupt(self) -> None:
        """Blocks until a function that waits with its claim asks for its reply, as it does at intervals."""
        self._is_interrupted.wait(_PATIENCE_S)

    def may_hold_lock(self) -> bool:
        """Returns whether the function can reach a lock, a semaphore or a transaction that it may be holding.

        If the test kept such a function alive, the next step that needs the lock would block the test.
        """
        services = self._services
        roots = self._function.call, services.deps, *services.config.middleware
        return any(_may_be_held(value) for _, value in reachable(("", each) for each in roots))

    def _result_of(self, report: TaskReport, sent: list[Exchange]) -> ExecutionResult:
        context = self.context
        if self._fault == "dies" or context.has_died:
            return ExecutionResult(
                None, True, context.has_died or isinstance(report, CompleteTask), context.faulty_checkpoint
            )
        # The reported error cannot show whether it was injected, since the step or middleware may wrap it.
        if (kind := context.injected_fault) is None:
            return ExecutionResult(report, sent=sent)
        if isinstance(report, FailTask) and kind.startswith("keeps") and self._claim.attempt >= _MAX_FAILURES:
            report.retry_is_useless = True
        return ExecutionResult(report, True, kind.endswith("after"), context.faulty_checkpoint, sent)

    # Passing control between the test and the function

    def _run_on(self) -> None:
        """Starts the function, or switches to it if it is sync and waiting. An async one needs no switch."""
        if self._greenlet is None:
            self._greenlet = greenlet(self.start)
            self._greenlet.gr_context = copy_context()
        if not self._greenlet.dead:
            self._greenlet.switch()

    def _can_give_way(self) -> bool:
        """Returns whether the test's own thread can go on while the calling code waits."""
        return self._is_on_loop or (getcurrent() is self._greenlet and asyncio._get_running_loop() is None)

    def _stays_alive(self, wait: BeginWait) -> bool:
        context = self.context
        has_fault = self._fault or context.injected_fault or context.has_died or context.cancelled
        return not has_fault and self._can_give_way() and self.should_pause_at(self, wait)

    def _receive(self, _: ClaimedTask, report: WorkerReport) -> None:
        """Takes what the function sends to its worker, in the function's own thread."""
        if not isinstance(report, Exchange):
            self._reports.put(report)
        elif report.on_reply is None:
            self._sent.append(report)
        elif report.wait is None or not self._can_give_way() or self._holds_up_test(report):
            self._commit_now(report)
        else:
            self._reports.put(report)
            if not self._is_on_loop:
                with impure_calls.not_watching() if self._state.is_workflow else nullcontext():
                    getcurrent().parent.switch()

    def _holds_up_test(self, exchange: Exchange) -> bool:
        """Notes what else a waiting function is doing, and returns whether the test should wait for that.

        It does for checkpoints and writes, so that other tasks do not race with them. It gives up after a
        while, since a checkpoint's function may be waiting for one of those tasks.
        """
        self._is_checkpointing = exchange.is_busy and self.ctx._async._has_work_in_flight()
        self._awaits_outside = exchange.is_busy and self.ctx._activity.awaits_outside()
        self._is_interrupted.clear()
        self._checkpointing_since = (self._checkpointing_since or steady()) if self._is_checkpointing else 0.0
        return self._is_checkpointing and steady() - self._checkpointing_since < _PATIENCE_S

    def _on_interrupt(self, _: ClaimedTask, exchange: Exchange) -> None:
        if exchange in self._committed:
            self._commit_now(exchange)
        else:
            self._is_interrupted.set()

    def _commit_now(self, exchange: Exchange) -> None:
        """Commits an exchange in the calling thread, since the test's own may be blocked in the function."""
        if self.context.has_died:
            exchange.reply(None)
            return
        with self._commit_lock:
            sent, self._sent = [*self._sent, exchange], []
            self._committed.add(exchange)
            request = PollRequest(self._claimant, [(self._claim, each) for each in sent])
            result = self._services.config.engine.commit(partial(poll, request=request))
            exchange.commands = ()
        for _, replied, reply in result.replies:
            replied.reply(reply)

    # The worker's own code, with faults

    def _watching(self) -> AbstractContextManager[None]:
        return impure_calls.watching() if self._state.is_workflow else nullcontext()

    def _run_sync(self) -> None:
        with self._watching():
            super()._run_sync()

    async def _run_async(self, returned: Awaitable[Any] | None) -> None:
        self._is_on_loop = True
        await super()._run_async(returned)

    async def _await(self, returned: Awaitable[Any]) -> Any:
        with self._watching():
            return await super()._await(returned)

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
            self._has_ended.set()
        else:
            # Formatting a traceback is slow, and that of an injected error is of no use.
            is_injected = isinstance(error, InjectedFault | InjectedRefusal | WorkerDeath)
            super()._on_error(error.with_traceback(None) if is_injected else error)

    def _end_pass(self) -> None:
        super()._end_pass()
        self._has_ended.set()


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
