"""This module runs a workflow's function against its stored record, and stops it where that record ends.

It uses a worker's own attempt and `ctx`, so it finds what a worker would find. It replaces only the parts
that write, or that call a checkpoint's or a transaction's function. No task is created, so no step runs.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeVar

from orchestrator.current_attempt import ArgumentsOf, NestedRequest, refuse_writes
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.rules.calls import CancelCalls
from orchestrator.rules.chunks import WriteChunks
from orchestrator.rules.failures import FailTask
from orchestrator.rules.state import RecordedCall, RunState, TaskState
from orchestrator.rules.waits import BeginWait
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, RecordSize, Reply, WorkerReport, reply_for
from orchestrator.store.artifacts import Artifacts
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.config import AppConfig, WorkerServices
from orchestrator.worker.context import calling_task
from orchestrator.worker.context.call_record import CallRecord
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import StoredDataMismatch, Suspended
from orchestrator.worker.context.spending import StepSpending
from orchestrator.worker.context.state import AttemptState
from orchestrator.worker.event_loop import EventLoop, Loop
from orchestrator.worker.middleware_and_lifespan import Middleware

T = TypeVar("T")

_WORKER = "doctor"


class Difference(NamedTuple):
    """A `Difference` says that a run's record has `recorded` where the code does `instead`, at `line`."""

    recorded: str
    instead: str
    line: str


class Verdict(NamedTuple):
    """A `Verdict` says how a replay ended. If all its fields are empty, the code has followed the record."""

    difference: Difference | None = None
    # Any other reason why a worker would escalate the run, such as a checkpoint that no longer fits its type.
    mismatch: str = ""
    # Why the replay could not go through the whole record.
    obstacle: str = ""
    has_timed_out: bool = False


class PrivateLoop(EventLoop):
    """A `PrivateLoop` is an event loop that no worker uses, so a function that blocks it delays no step."""

    def __init__(self) -> None:
        self.is_used, self._is_private, self.current = False, True, Loop()


class DryAttempt(RunningAttempt):
    """A `DryAttempt` replays the function of one workflow. It changes `run`, which must be a private copy."""

    def __init__(self, config: AppConfig, loop: EventLoop, run: RunState, task: TaskState) -> None:
        _record_open_wait(task)
        storage = copy(config.storage)
        storage.artifacts = _ReadOnlyArtifacts(storage.database, storage.folders.artifacts)
        services = WorkerServices(
            replace(config, storage=storage),
            loop,
            _WORKER,
            config.deps,
            self._receive,
            lambda: None,
            interrupt=lambda _, exchange: exchange.reply(_nothing_new(exchange)),
        )
        # This covers the function's writes that bypass `ctx`, such as `run.cancel()`.
        services.variables.run(refuse_writes.set, lambda: self.ctx._calls.require_not_cancelled())
        is_resumed = task.phase == "running" or task.paused_after_us is not None
        claim = ClaimedTask(RUN_PREFIX + run.id, run, task, task.fence, task.attempts + (not is_resumed))
        super().__init__(services, claim)
        self.ctx = self._context = _DryContext(self._state)
        self._has_ended = threading.Event()
        self._mismatch = self._error_line = ""

    def replay(self, timeout_s: float) -> Verdict:
        """Runs the function until it reaches the end of its record or departs from it, or the time is up."""
        self.start()
        has_ended, record = self._has_ended.wait(timeout_s), self._context.record
        if not has_ended:
            _stop(self._state)
            self.abandon()
        if self._context.lacked_deps:
            return Verdict(obstacle="it reads ctx.deps, which only a worker's lifespan provides")
        if record.difference or self._mismatch:
            return Verdict(record.difference, self._mismatch)
        if not has_ended:
            return Verdict(has_timed_out=True)
        if record.expected:
            return Verdict(
                obstacle="it has to wait, or to have an effect, before it has repeated its record, "
                f"which has {record.next_expected()}"
            )
        return Verdict()

    def _middleware(self) -> Sequence[Middleware]:
        return ()

    def _on_error(self, error: BaseException) -> None:
        self._error_line = calling_task.last_user_line(self._state.fatal_error or error)
        super()._on_error(error)

    def _report_failure(self, fail: FailTask) -> None:
        if fail.escalate:
            self._mismatch = fail.error.message + (f" ({self._error_line})" if self._error_line else "")
        self._report(fail)

    def _receive(self, _: ClaimedTask, report: WorkerReport) -> None:
        """Answers the function in a worker's place. The first new command or wait ends the replay.

        Chunks are dropped, since a worker accepts any chunks from a replay.
        """
        if not isinstance(report, Exchange):
            self._has_ended.set()
            return
        is_new = any(type(each) not in (CancelCalls, WriteChunks) for each in report.commands)
        if report.wait is None:
            if is_new:
                _stop(self._state)
            report.reply(_nothing_new(report))
        # An asyncio task that is busy outside the engine may yet reach a call that is in the record.
        elif not (report.is_busy and self._context.record.expected):
            report.reply(None)


class _DryRecord(CallRecord):
    """A `_DryRecord` also keeps the two sides of the first difference, apart from the error's message."""

    difference: Difference | None = None

    def fail_differs(self, recorded: str, instead: str, line: str = "") -> NoReturn:
        line = line or calling_task.user_line()
        self.difference = self.difference or Difference(recorded, instead, line)
        super().fail_differs(recorded, instead, line)

    def next_expected(self) -> str:
        """Describes the first recorded call that the function has not repeated."""
        with suppress(StoredDataMismatch):
            self.check_all_repeated("waits", "")
        return self.difference.recorded if self.difference else "more calls"


class _DryCalls(StepCalls):
    """`_DryCalls` ends the pass at the checks and commits that come before every new effect."""

    def require_not_cancelled(self) -> NoReturn:
        _stop(self.state)
        raise Suspended

    def commit(self, work: Callable[[Transaction], T]) -> NoReturn:
        self.require_not_cancelled()

    @contextmanager
    def nested_request(
        self, stem: str, arguments: Any, arguments_of: ArgumentsOf, *, in_session: bool
    ) -> Iterator[NestedRequest | None]:
        # A worker makes these two kinds of request without looking at the record.
        if in_session or self.state.has_reported:
            self.require_not_cancelled()
        with super().nested_request(stem, arguments, arguments_of, in_session=False) as request:
            yield request


class _UncountedCalls(StepCalls):
    """`_UncountedCalls` lets a replay go on past new spending, which is in no record, without counting it."""

    def commit(self, work: Callable[[Transaction], T]) -> Any:
        return None


class _DryContext(AttemptContext):
    """A `_DryContext` is the `ctx` of a replay with no effects."""

    lacked_deps = False

    def __init__(self, state: AttemptState) -> None:
        super().__init__(state)
        vars(self)["_record"] = self.record = _DryRecord(state, reply_for(state.claim.task, RecordSize()))
        self._earlier_passes = self.record
        vars(self)["_calls"] = _DryCalls(state, self.record)
        vars(self)["_spending"] = StepSpending(_UncountedCalls(state, self.record), self._earlier_spendings)

    @property
    def deps(self) -> Any:
        # The lifespan is not entered, because it may have effects.
        if self._state.services.config.lifespan is not None:
            self.lacked_deps = True
            self._calls.require_not_cancelled()
        return super().deps

    def throttle(self, name: str, rate: str | float, cost: float = 1) -> None:
        """Takes no turn. A throttle is in no record, so the replay can go on past it."""

    async def athrottle(self, name: str, rate: str | float, cost: float = 1) -> None:
        """Takes no turn."""


class _ReadOnlyArtifacts(Artifacts):
    """`_ReadOnlyArtifacts` reads the files of large values, and writes none."""

    def needs_offloading(self, result: Any) -> bool:
        return False


def _record_open_wait(task: TaskState) -> None:
    """Adds the wait that a task is in to its record, as the end of that wait will before the next pass."""
    if (wait := task.wait) is not None and wait.kind != "outcomes":
        recorded = RecordedCall(wait.kind, None, required=wait.required, asked=wait.asked)
        task.calls = {**(task.calls or {}), wait.name: recorded}


def _stop(state: AttemptState) -> None:
    """Makes the function's next `ctx` call end its pass, as if the function had begun to wait."""
    state.wait = state.wait or BeginWait(state.claim.task.id, state.claim.fence, "any", "outcomes")


def _nothing_new(exchange: Exchange) -> Reply:
    return Reply({}, {}, {}, exchange.known)
