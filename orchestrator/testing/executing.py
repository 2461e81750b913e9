"""One execution of a user's function, by the workers' own runner, with a fault put into it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.engine.taking import Grant
from orchestrator.engine.throttling import Turn
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Permanent
from orchestrator.events.types import Failure
from orchestrator.rules.commands import Checkpoint, Complete, Fail, Report
from orchestrator.saga.codec import Codec
from orchestrator.testing.faults import Kind
from orchestrator.testing.stage import Stage
from orchestrator.workers.context.coordinating import AttemptContext
from orchestrator.workers.context.record import Call
from orchestrator.workers.host import Host, Runner
from orchestrator.workers.middleware import Middleware
from orchestrator.workers.runner import Attempt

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


class Outcome(NamedTuple):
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
    stage: Stage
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

    def _store(self, call: Call, command: Checkpoint, codec: Codec) -> Any:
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

    def _book(self, name: str, rate: str | float, cost: float) -> Turn:
        """A throttle needs no claim, and its wait takes simulated time."""
        turn = super()._book(name, rate, cost)
        self.stage.scratch.move_by(micros(turn.wait_s))
        return turn._replace(wait_s=0)


class Execution(Attempt):
    """`at_checkpoint` is told each name that is about to be stored, and gives the fault for that."""

    context_type = FaultyContext

    def __init__(
        self, stage: Stage, host: Host, grant: Grant, at_checkpoint: Callable[[str], Kind | None]
    ) -> None:
        self._reports: SimpleQueue[Report | KeyboardInterrupt] = SimpleQueue()
        runner = Runner(
            host, stage.loop, WORKER, stage.deps, lambda _, report: self._reports.put(report), lambda: None
        )
        super().__init__(runner, grant)
        self._context = self.context = self.context_type(runner, grant, self._program)
        self.context.stage, self.context.at_checkpoint = stage, at_checkpoint
        self._fault: Kind | None = None

    def perform(self, fault: Kind | None) -> Outcome:
        """Its own work takes real time, which counts only where it passes the step's timeout."""
        self._fault, context, task, began = fault, self.context, self._grant.task, steady()
        # A sync step runs in this thread, which must not keep its context variables.
        copy_context().run(self.start)
        try:
            report = self._reports.get(timeout=task.action.timeout)
        except Empty:
            self.abandon()
            error = Failure(type="TimeoutError", message="The attempt did not finish within its timeout.")
            report = Fail(task.id, self._grant.fence, error)
        if isinstance(report, KeyboardInterrupt):
            raise report
        if task.action.timeout is not None and (took_s := steady() - began) > task.action.timeout:
            context.stage.scratch.move_by(micros(took_s))
        if fault == "dies" or context.has_died:
            return Outcome(None, True, context.has_died or isinstance(report, Complete), context.struck_at)
        # Not told by the error that comes out, which the step or its middleware may have wrapped.
        if (kind := context.injected) is None:
            return Outcome(report)
        if isinstance(report, Fail) and kind.startswith("keeps") and self._grant.attempt >= _MAX_FAILURES:
            report.hopeless = True
        return Outcome(report, True, kind.endswith("after"), context.struck_at)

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
