"""This module defines the `ctx` that a user's function gets in a fault-injection test."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from orchestrator.durations import micros
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Permanent
from orchestrator.rules.calls import CallStep
from orchestrator.rules.checkpoints import StoreCheckpoint
from orchestrator.rules.state import CallState
from orchestrator.rules.waits import BeginWait
from orchestrator.saga.codec import Codec
from orchestrator.scheduling.limits import RateReservation
from orchestrator.testing.fault_injection.faults import FaultKind, without_ids
from orchestrator.testing.fault_injection.impure_calls import ImpureCall
from orchestrator.testing.fault_injection.sandbox import Sandbox
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.checkpoints import StepCheckpoints
from orchestrator.worker.context.context import AttemptContext, LazyPart
from orchestrator.worker.context.suspension import Suspension
from orchestrator.worker.context.throttles import StepThrottles

T = TypeVar("T")

# The name of such a wait has a hash of its members, and a child's id differs in each test run.
_WAIT_FOR_HANDLES = re.compile(r"(gather|first) [0-9a-f]{12}\b")
# The name of a concurrent question has a hash of its subject, which may differ too.
_CONCURRENT_QUESTION = re.compile(r"\bquestion [0-9a-f]{12}\b")


class InjectedFault(Exception):
    """An `InjectedFault` is the retryable error that a fault-injection test raises in a step."""


class InjectedRefusal(Permanent):
    """An `InjectedRefusal` is the permanent error that a test injects into a step that cannot be undone."""


class WorkerDeath(BaseException):
    """A `WorkerDeath` ends a step to simulate its worker's death. `except Exception` does not catch it."""


def error_for(kind: FaultKind) -> Exception:
    """Returns the exception that a fault of this kind raises."""
    if kind == "declines":
        return InjectedRefusal("before its effect")
    return InjectedFault("after its effect" if kind.endswith("after") else "before its effect")


class FaultyContext(AttemptContext):
    """A `FaultyContext` is a `ctx` that injects faults at checkpoints, and lets a test decide on replays."""

    sandbox: Sandbox
    at_checkpoint: Callable[[str], FaultKind | None]
    # Returns whether the function stays alive during a wait. If it does not, it is replayed afterwards.
    stays_alive: Callable[[BeginWait], bool]
    # For a workflow's function: its top-level package, and the impure calls that it has made.
    own_package: str | None = None
    impure_calls: dict[ImpureCall, None] | None = None
    has_died = False
    # The step stalled just after its claim was checked, on its way into a checkpoint's function.
    has_stalled = False
    injected_fault: FaultKind | None = None
    faulty_checkpoint: str | None = None

    def inject(self, fault: FaultKind) -> Exception:
        """Notes that the fault was injected, and returns the exception to raise."""
        self.injected_fault = fault
        return error_for(fault)

    def note_impure_call(self, call: ImpureCall) -> None:
        """Keeps an impure call if a workflow's function is making it, outside any checkpoint.

        It refuses a sleep, since the test has failed anyway, and the sleep may be for days.
        """
        if self.impure_calls is not None and self._record.current.outer is None:
            self.impure_calls[call] = None
            if call.kind == "sleep" and call.is_certain:
                raise Permanent("A workflow's function may not call time.sleep.")

    def describe_wait(self, wait: BeginWait) -> str:
        """Returns a name for one of the function's waits that has no ids in it, and so is always the same."""
        name = wait.name
        if wait.kind == "outcomes":
            name = next(iter(wait.calls or self._calls.suspension.open), name)
        stored = self._record.stored_calls.get(name)
        if stored is not None and type(stored.value) is CallState:
            return f"the call {stored.value.own.node.plan.name!r}"
        if name in self._new_calls:
            return f"the call {self._new_calls[name]!r}"
        if of_handles := _WAIT_FOR_HANDLES.match(name):
            return f"the wait for {'children' if wait.children else 'handles'} ({of_handles[1]})"
        return f"the wait {without_ids(_CONCURRENT_QUESTION.sub('question', name))!r}"

    @LazyPart
    def _new_calls(self) -> dict[str, str]:
        """The steps that this pass is the first to call, by the names of the calls."""
        return {}

    @LazyPart
    def _calls(self) -> StepCalls:
        return _FaultyCalls(self)

    @LazyPart
    def _checkpoints(self) -> StepCheckpoints:
        return _FaultyCheckpoints(self)

    @LazyPart
    def _throttles(self) -> StepThrottles:
        return _SimulatedThrottles(self)


class _DirectedSuspension(Suspension):
    """This helper of a test's `ctx` keeps the function alive during just the waits that the test chooses."""

    def __init__(self, context: FaultyContext) -> None:
        super().__init__(context._state, context._record)
        self._context = context

    def add(self, call: Call, command: CallStep | BeginWait) -> None:
        if isinstance(command, CallStep):
            self._context._new_calls[call.name] = command.plan.name
        super().add(call, command)

    def may_stay_alive(self, wait: BeginWait) -> bool:
        return self._context.stays_alive(wait)


class _FaultyCalls(StepCalls):
    """This helper of a fault-injecting `ctx` commits nothing once the simulated worker has died."""

    def __init__(self, context: FaultyContext) -> None:
        super().__init__(context._state, context._record)
        self.suspension = _DirectedSuspension(context)
        self._context = context

    def commit(self, work: Callable[[Transaction], T]) -> T:
        if self._context.has_died:
            raise WorkerDeath
        return super().commit(work)

    def require_not_cancelled(self) -> None:
        has_stalled, self._context.has_stalled = self._context.has_stalled, False
        if not has_stalled:
            super().require_not_cancelled()


class _FaultyCheckpoints(StepCheckpoints):
    """This helper of a test's `ctx` injects a fault between a checkpoint's function and its commit."""

    def __init__(self, context: FaultyContext) -> None:
        super().__init__(context._calls, context._async_outcomes, lambda: context._spending)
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
