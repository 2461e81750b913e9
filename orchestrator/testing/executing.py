"""One execution of a user's function, by the workers' own runner, with a fault put into it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

from orchestrator.durations import micros
from orchestrator.engine.taking import Grant
from orchestrator.engine.throttling import Turn
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Permanent
from orchestrator.rules.commands import Checkpoint, Report
from orchestrator.saga.codec import Codec
from orchestrator.testing.faults import Kind
from orchestrator.testing.stage import Stage
from orchestrator.workers.context.coordinating import AttemptContext
from orchestrator.workers.context.outcomes import hopeless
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


def injected(kind: Kind, attempt: int) -> Exception:
    if kind == "declines":
        return InjectedRefusal("before its effect")
    error = InjectedFault("after its effect" if kind.endswith("after") else "before its effect")
    return hopeless(error) if kind.startswith("keeps") and attempt >= _MAX_FAILURES else error


class Execution(Attempt):
    """`at_checkpoint` is told each name that is about to be stored, and gives the fault for that."""

    def __init__(
        self, stage: Stage, host: Host, grant: Grant, at_checkpoint: Callable[[str], Kind | None]
    ) -> None:
        self._reports: SimpleQueue[Report | KeyboardInterrupt] = SimpleQueue()
        runner = Runner(
            host, stage.loop, WORKER, stage.deps, lambda _, report: self._reports.put(report), lambda: None
        )
        super().__init__(runner, grant)
        self._context = self.context = _Context(runner, grant, self._program)
        self.context.stage, self.context.at_checkpoint = stage, at_checkpoint
        self._fault: Kind | None = None

    def perform(self, fault: Kind | None) -> Report | None:
        """None if its worker has died."""
        self._fault = fault
        self.start()
        if isinstance(report := self._reports.get(), KeyboardInterrupt):
            raise report
        return None if fault == "dies" or self.context.has_died else report

    def _layers(self) -> Sequence[Middleware]:
        own = super()._layers()
        return own if self._fault in (None, "dies", "cancel") else [*own, self._failing]

    @contextmanager
    def _failing(self, ctx: object) -> Iterator[None]:
        assert self._fault is not None
        if self._fault.endswith("after"):
            yield
        raise injected(self._fault, self._grant.attempt)

    def _failed(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._reports.put(error)
        else:
            # Ours has no traceback worth the time that it takes to write.
            is_ours = isinstance(error, InjectedFault | InjectedRefusal | _Died)
            super()._failed(error.with_traceback(None) if is_ours else error)


class _Context(AttemptContext):
    stage: Stage
    at_checkpoint: Callable[[str], Kind | None]
    has_died = False
    # It has written what a lost claim could not.
    has_written = False

    def _store(self, command: Checkpoint, codec: Codec) -> Any:
        fault = None if self.has_died else self.at_checkpoint(command.name)
        self.has_died |= fault == "dies"
        if fault not in (None, "dies"):
            raise injected(fault, self.attempt)
        return super()._store(command, codec)

    def _commit(self, work: Callable[[Transaction], T]) -> T:
        if self.has_died:
            raise _Died
        return super()._commit(work)

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        self.has_written = True
        with super()._noting_loss():
            yield

    def _book(self, name: str, rate: str | float, cost: float) -> Turn:
        """A throttle needs no claim, and its wait takes simulated time."""
        has_written, turn = self.has_written, super()._book(name, rate, cost)
        self.has_written = has_written
        self.stage.scratch.move_to(self.stage.scratch.now_us() + micros(turn.wait_s))
        return turn._replace(wait_s=0)
