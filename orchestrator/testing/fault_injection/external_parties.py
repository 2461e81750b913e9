"""This module plays the outside world in a fault-injection test: senders of signals, agents, an operator."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from orchestrator.errors import InvalidInput, short_repr
from orchestrator.limits import bounded, check_name
from orchestrator.observability.error_text import Redactor
from orchestrator.rules.claims import CompleteTask
from orchestrator.rules.escalations import ResolveEscalation
from orchestrator.rules.failures import FailTask
from orchestrator.rules.signals import SignalRun
from orchestrator.rules.state import RunState
from orchestrator.saga.codec import encode_untyped
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.testing.fault_injection.approvers import Answers, GivenAnswers, answers_of
from orchestrator.testing.fault_injection.attempt_execution import ExecutionResult
from orchestrator.testing.fault_injection.failure_classifier import FailureClassifier
from orchestrator.testing.fault_injection.faults import FaultKind
from orchestrator.testing.fault_injection.faulty_context import error_for
from orchestrator.worker.failure_conversion import failure_of

Signals = Mapping[str, Any] | Iterable[tuple[str, Any]]

# The actor of the signals, cancels and retries that a scenario sends.
OPERATOR = "an operator"
_MAX_RETRIES = 3


class ExternalInputs(NamedTuple):
    """`ExternalInputs` holds what a saga under test gets from outside: signals, answers and remote results.

    The caller of `prove` supplies them. With `signals_every_task`, each task that waits for a signal gets it.
    Otherwise each signal is sent once.
    """

    signals: list[tuple[str, Any]]
    signals_every_task: bool
    results: dict[str, Any]
    answers: GivenAnswers


def external_inputs_of(
    signals: Signals | None, answers: Answers | None, remote: Mapping[str, Any] | None, max_bytes: int
) -> ExternalInputs:
    """Validates the signals, answers and remote steps' results that a test supplies."""
    given: Any = signals.items() if isinstance(signals, Mapping) else signals or ()
    pairs: list[Any] = list(bounded(given, "signals")) if isinstance(given, Iterable) else [None]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InvalidInput(
            f"signals must map names to payloads, or list (name, payload) pairs, not {short_repr(signals)}."
        )
    if not isinstance(remote, Mapping | None):
        raise InvalidInput(
            f"remote must map the names of remote steps to their results, not {short_repr(remote)}."
        )
    return ExternalInputs(
        [
            (
                check_name(name, "A signal's name"),
                encode_untyped(payload, f"The payload of signal {name!r}", max_bytes),
            )
            for name, payload in pairs
        ],
        isinstance(signals, Mapping),
        {
            name: encode_untyped(result, f"The result of step {name!r}", max_bytes)
            for name, result in (remote or {}).items()
        },
        answers_of(answers),
    )


class ExternalParties:
    """`ExternalParties` plays the outside world in a test: signal senders, remote programs, an operator."""

    def __init__(self, external_inputs: ExternalInputs) -> None:
        self.signalled: set[str] = set()
        self.has_retried = False
        self._inputs = external_inputs
        self._unsent = list(external_inputs.signals)
        self._delivered: set[tuple[str, int, str]] = set()
        self._retries: dict[tuple[str, int], int] = {}

    def run_as_agent(self, claimed: ClaimedTask, fault: FaultKind | None) -> ExecutionResult:
        """Plays the external program that executes a remote task, using the result that the test supplied.

        The task fails instead if a fault other than `cancel` is given.
        """
        task = claimed.task
        if fault in (None, "cancel"):
            result = self._inputs.results.get(task.node.plan.name) if task.role == "do" else None
            return ExecutionResult(CompleteTask(task.id, claimed.fence, result))
        error = failure_of(error_for(fault), Redactor(), trace=False)
        return ExecutionResult(
            FailTask(task.id, claimed.fence, error, retry_is_useless=True), was_injected=True
        )

    def next_signal(self, state: RunState) -> SignalRun | None:
        """Returns the next supplied signal that a task of the run is waiting for, if any."""
        for name, payload in self._unsent:
            for waiter in state.signal_waiters.get(name, ()):
                # A wait that runs beside others is a task of its own.
                task = waiter.of if waiter.role == "wait" and waiter.of else waiter
                if not self._inputs.signals_every_task:
                    self._unsent.remove((name, payload))
                elif (state.id, task.id, name) in self._delivered:
                    continue
                self._delivered.add((state.id, task.id, name))
                self.signalled.add(name)
                return SignalRun(name, payload)
        return None

    def next_retry(self, state: RunState, classifier: FailureClassifier) -> ResolveEscalation | None:
        """Plays the operator: returns a command to retry a task that an injected fault made escalate.

        Escalations with other causes stay open.
        """
        for version, (task, _) in state.escalations.items():
            tries = self._retries.get((state.id, task.id), 0)
            if tries < _MAX_RETRIES and not classifier.failed_by_itself(state, task):
                self._retries[state.id, task.id], self.has_retried = tries + 1, True
                delay = task.action.breaker.recovery_timeout if task.action.breaker else 0
                return ResolveEscalation(version, "retry", OPERATOR, "the fault has passed", delay=delay)
        return None
