"""This module runs a saga under one scenario of injected faults, playing the worker and all outside parties.

Tasks execute one at a time, and the clock jumps to the next timer when no task is ready.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

from orchestrator.engine.group_commit import CommitHook
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, Refused, short_repr
from orchestrator.events.descriptions import task_name
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import bounded, check_name
from orchestrator.observability.error_text import Redactor
from orchestrator.queries import timers
from orchestrator.rules.claims import CompleteTask
from orchestrator.rules.escalations import ResolveEscalation
from orchestrator.rules.failures import FailTask
from orchestrator.rules.handler_registry import Command
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.run import CancelRun
from orchestrator.rules.signals import SignalRun
from orchestrator.rules.state import RunState
from orchestrator.rules.state_machine import TaskReport
from orchestrator.rules.tasks import must_stop
from orchestrator.rules.waits import BeginWait
from orchestrator.saga.codec import encode_untyped
from orchestrator.saga.saga import Saga
from orchestrator.scheduling.claim import Claimant, ClaimedTask
from orchestrator.scheduling.worker_transactions import PollRequest, poll
from orchestrator.store import heartbeats
from orchestrator.testing.fault_injection.attempt_execution import (
    WORKER,
    Execution,
    ExecutionResult,
    ResumableExecution,
    error_for,
)
from orchestrator.testing.fault_injection.failure_classifier import FailureClassifier
from orchestrator.testing.fault_injection.faults import (
    FaultInjector,
    FaultKind,
    FaultSite,
    Scenario,
    without_ids,
)
from orchestrator.testing.fault_injection.replay_comparison import ObservedWait
from orchestrator.testing.fault_injection.sandbox import Sandbox
from orchestrator.worker.config import AppConfig
from orchestrator.worker.failure_conversion import failure_of
from orchestrator.worker.settings import DEFAULT_CONCURRENCY

Signals = Mapping[str, Any] | Iterable[tuple[str, Any]]

_MAX_RETRIES = 3
# The actor of the signals, cancels and retries that a scenario sends.
_OPERATOR = "an operator"
# The clock moves only when nothing can run. So a short lease harms no live claim, and a death costs no time.
_LEASE_S = 0.001
_FOREVER_US = 2**60
# A run counts as endless after this many executions of one task, or this many jumps of the clock.
MAX_EXECUTIONS = 2_000
_MAX_JUMPS = 20_000


class ExternalInputs(NamedTuple):
    """`ExternalInputs` holds what a saga under test gets from outside: signals, and results of remote steps.

    The caller of `prove` supplies both. With `signals_every_task`, each task that waits for a signal gets it.
    Otherwise each signal is sent once.
    """

    signals: list[tuple[str, Any]]
    signals_every_task: bool
    results: dict[str, Any]


def external_inputs_of(
    signals: Signals | None, remote: Mapping[str, Any] | None, max_bytes: int
) -> ExternalInputs:
    """Validates the signals and remote steps' results that a test supplies, and converts them to JSON."""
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
            result = self._inputs.results.get(task.node.name) if task.role == "do" else None
            return ExecutionResult(CompleteTask(task.id, claimed.fence, result))
        error = failure_of(error_for(fault), Redactor(), trace=False)
        return ExecutionResult(
            FailTask(task.id, claimed.fence, error, retry_is_useless=True), was_injected=True
        )

    def next_signal(self, state: RunState) -> SignalRun | None:
        """Returns the next supplied signal that a task of the run is waiting for, if any."""
        for name, payload in self._unsent:
            for task in state.signal_waiters.get(name, ()):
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
                return ResolveEscalation(version, "retry", _OPERATOR, "the fault has passed", delay=delay)
        return None


class ProofSubject(NamedTuple):
    """A `ProofSubject` is what a fault-injection test runs: a saga and all the inputs that it receives."""

    saga: Saga | str
    input: Any
    external_inputs: ExternalInputs


class _HeldTask(NamedTuple):
    """A `_HeldTask` is a task that the test's simulated worker has claimed.

    `execution` runs the task's function. It is None for a task that an external program would execute.
    """

    claimed: ClaimedTask
    site: FaultSite | None
    execution: Execution | None


class _StateRecorder(CommitHook):
    """A `_StateRecorder` keeps the state of each run as its latest commit left it."""

    def __init__(self) -> None:
        self.latest: dict[str, RunState] = {}

    def after_commit(self, transaction: Transaction) -> None:
        for stream in transaction.loaded():
            self.latest[stream.state.id] = stream.state


class ScenarioRunner:
    """A `ScenarioRunner` starts the saga under test and drives it to its end under one scenario's faults.

    `entered_again` has the waits after which the step reruns from its first line, as on a real worker, and
    None means all waits. After any other wait, the step resumes where it waited, if that is possible.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        config: AppConfig,
        subject: ProofSubject,
        scenario: Scenario,
        entered_again: set[ObservedWait] | None,
    ) -> None:
        config.engine.attach(recorder := _StateRecorder())
        self.run = sandbox.app.start(subject.saga, subject.input)
        self.injector = FaultInjector(scenario, self.run.id)
        self.external_parties = ExternalParties(subject.external_inputs)
        self.states = recorder.latest
        self.classifier = FailureClassifier()
        # The sagas and steps that have run.
        self.reached: set[tuple[str, str]] = set()
        # The waits that have ended, in order, and those of them that were resumed in place.
        self.waits: dict[ObservedWait, None] = {}
        self.resumed: set[ObservedWait] = set()
        # The result of each step and item, by its label.
        self.results: dict[str, Any] = {}
        # The idempotency keys of the tasks that have run.
        self.keys: set[str] = set()
        self.is_endless = False
        self._sandbox, self._config, self._subject = sandbox, config, subject
        self._claimant = Claimant(WORKER, _LEASE_S, self._can_claim)
        self._ready: deque[_HeldTask] = deque()
        self._postponed: deque[_HeldTask] = deque()
        self._stalled: deque[tuple[_HeldTask, FaultKind]] = deque()
        self._entered_again = entered_again
        self._can_pause: dict[ObservedWait, bool] = {}
        # The tasks that wait, and those of them that are paused in place, by run id and task number.
        self._waiting: dict[tuple[str, int], ObservedWait] = {}
        self._paused: dict[tuple[str, int], ResumableExecution] = {}
        self._reports: list[tuple[ClaimedTask, TaskReport]] = []
        self._next_us: int | None = None
        self._jumps = 0

    def run_to_end(self) -> None:
        """Executes tasks until nothing more can happen, or until a limit suggests that the run never ends."""
        try:
            self._poll()
            while not self.is_endless and self._advance():
                pass
        finally:
            for execution in self._paused.values():
                execution.end_pass()

    def _advance(self) -> bool:
        """Does the next thing in the test run, such as executing a task. Returns False if nothing is left.

        It moves the simulated clock only when nothing else can happen.
        """
        fire_timers = False
        if self._ready:
            held = self._ready.popleft()
            if (
                held.site
                and (self._ready or self._waits_for_retries(held))
                and self.injector.goes_last(held.site)
            ):
                self._postponed.append(held)
                self._renew(held, _FOREVER_US)
            else:
                self._begin(held)
        elif self._send_signal():
            pass
        elif self._postponed and not all(map(self._waits_for_retries, self._postponed)):
            self._renew(held := next(filterfalse(self._waits_for_retries, self._postponed)), 0)
            self._postponed.remove(held)
            self._begin(held)
        elif self._retry_escalation() or self._wake_stalled():
            pass
        elif self._next_us is not None:
            self._sandbox.database.move_by(self._next_us - self._sandbox.database.now_us())
            self._jumps += 1
            self.is_endless, fire_timers = self._jumps > _MAX_JUMPS, True
        else:
            return False
        self._poll(fire_timers=fire_timers)
        return True

    def _waits_for_retries(self, held: _HeldTask) -> bool:
        """Returns whether a compensation that the test delays should stay delayed while another one retries.

        This simulates a slow compensation, which may still be running when another has used up its attempts.
        """
        task = held.claimed.task
        return (
            task.role == "undo"
            and task.action.timeout is None
            and self.classifier.has_retrying_compensation()
        )

    def _renew(self, held: _HeldTask, for_us: int) -> None:
        now_us, claimed = self._sandbox.database.now_us(), held.claimed
        renewal = claimed.stream, claimed.fence, now_us + for_us, None
        self._sandbox.database.write(partial(heartbeats.renew_leases, renewals=[renewal], now_us=now_us))

    def _begin(self, held: _HeldTask) -> None:
        claimed, site, execution = held
        fault = self.injector.fault_at(site) if site else None
        is_late = fault in ("late", "late-fails")
        if fault == "cancel" or (is_late and claimed.task.role == "do"):
            with suppress(Refused):
                self._send(self.run.id, CancelRun("an injected fault"))
        if fault and is_late:
            self._stalled.append((held, fault))
            return
        # A step that the fault `cancel` is injected into is already running, so it has not seen the cancel.
        if execution and fault != "cancel" and must_stop(claimed.state, claimed.task):
            execution.ask_to_stop()
        report = self._perform(self._after_wait(held, fault), fault)
        if site and not site.has_fault:
            self.injector.note_no_fault(site, completed=type(report) is CompleteTask)

    def _after_wait(self, held: _HeldTask, fault: FaultKind | None) -> _HeldTask:
        """Returns the claimed task, set to continue its paused function if that can resume from its wait.

        Otherwise the task is returned unchanged, and its function runs from the first line.
        """
        state, task = held.claimed.state, held.claimed.task
        if task.of and (undone := self._paused.pop((state.id, task.of.id), None)):
            undone.end_pass()
        if (wait := self._waiting.pop((state.id, task.id), None)) is None:
            return held
        self.waits[wait] = None
        if paused := self._paused.pop((state.id, task.id), None):
            if fault is None and held.execution and paused.resume_as(held.execution):
                self.resumed.add(wait)
                return held._replace(execution=paused)
            paused.end_pass()
        return held

    def _wait_of(self, claimed: ClaimedTask, wait: BeginWait) -> ObservedWait:
        """Returns a name for a step's wait that is the same in every test run, and so has no ids in it."""
        task = task_name(claimed.task.node.name, claimed.task.role, None) + self.injector.child_suffix(
            claimed.state
        )
        if wait.children:
            return ObservedWait(task, f"the wait for children ({wait.kind})")
        return ObservedWait(task, f"the wait {without_ids(wait.name)!r}")

    def _perform(
        self, held: _HeldTask, fault: FaultKind | None, *, holds_claim: bool = True
    ) -> TaskReport | None:
        claimed, site, execution = held
        state, task = claimed.state, claimed.task
        if site and task.role == "do":
            self.reached.add((state.graph.plan.saga, task.node.name))
        outcome = (
            execution.perform(fault) if execution else self.external_parties.run_as_agent(claimed, fault)
        )
        self.classifier.record(claimed, outcome, holds_claim=holds_claim)
        self.is_endless |= self.classifier.executions[state.id, task.id] > MAX_EXECUTIONS
        self.injector.name_children(state, task)
        self.keys |= {claimed.idempotency_key, claimed.forward_key}
        if holds_claim and isinstance(outcome.report, BeginWait):
            self._waiting[state.id, task.id] = self._wait_of(claimed, outcome.report)
        if isinstance(execution, ResumableExecution) and execution.wait:
            self._paused[state.id, task.id] = execution
        if site and holds_claim and task.role == "do" and isinstance(outcome.report, CompleteTask):
            self.results[site.label] = outcome.report.result
        if outcome.report is not None:
            self._reports.append((claimed, outcome.report))
        return outcome.report

    def _send_signal(self) -> bool:
        for state in self._open_runs() if self._subject.external_inputs.signals else ():
            if signal := self.external_parties.next_signal(state):
                self._send(state.id, signal)
                return True
        return False

    def _retry_escalation(self) -> bool:
        for state in self._open_runs() if self.injector.injected else ():
            if retry := self.external_parties.next_retry(state, self.classifier):
                self.injector.clear_lasting_faults()
                self._send(state.id, retry)
                return True
        return False

    def _wake_stalled(self) -> bool:
        """Executes one task that an injected fault has stalled until after the run's end, if there is one.

        Returns whether there was one. A stalled step is dropped if its run was not undone, as when a step
        that cannot be undone made the run refuse the cancel.
        """
        if not self._stalled or (root := self.states[self.run.id]).ended_us is None:
            return False
        held, fault = self._stalled.popleft()
        if root.undoing or held.claimed.task.role == "undo":
            if held.execution:
                held.execution.context.has_stalled = True
            if isinstance(held.execution, ResumableExecution):
                held.execution.should_pause_at = lambda wait: False
            self._perform(held, "fails-after" if fault == "late-fails" else None, holds_claim=False)
        return True

    def _poll(self, *, fire_timers: bool = False) -> None:
        """Commits the outcomes of the tasks that have been executed, and claims the tasks that are ready."""
        slots = DEFAULT_CONCURRENCY - len(self._ready)
        request, self._reports = (
            PollRequest(self._claimant, self._reports, slots, fire_timers=fire_timers),
            [],
        )
        for claimed in self._config.engine.commit(partial(self._claim_tasks, request)):
            site = self.injector.site_of(claimed)
            execution = self._execution(claimed, site) if claimed.task.action.code else None
            self._ready.append(_HeldTask(claimed, site, execution))

    def _execution(self, claimed: ClaimedTask, site: FaultSite | None) -> Execution:
        at_checkpoint = partial(self.injector.fault_at_checkpoint, site) if site else lambda name: None
        if self._entered_again is None:
            return Execution(self._sandbox, self._config, claimed, at_checkpoint)
        execution = ResumableExecution(self._sandbox, self._config, claimed, at_checkpoint)
        execution.should_pause_at = partial(self._should_pause, execution, claimed)
        return execution

    def _should_pause(self, execution: ResumableExecution, claimed: ClaimedTask, command: BeginWait) -> bool:
        wait = self._wait_of(claimed, command)
        if wait not in self._can_pause:
            self._can_pause[wait] = wait not in (self._entered_again or ()) and not execution.may_hold_lock()
        return self._can_pause[wait]

    def _claim_tasks(self, request: PollRequest, transaction: Transaction) -> list[ClaimedTask]:
        claimed_tasks, now_us = poll(transaction, request).claimed, transaction.now_us
        if not (claimed_tasks or self._ready):
            transaction.flush()
            due = timers.due(transaction.connection, now_us, set())
            times = now_us if due.commands or due.deferred_work else due.next_us, transaction.next_poll_us
            self._next_us = min(filter(None, times), default=None)
        return claimed_tasks

    def _open_runs(self) -> list[RunState]:
        return [state for state in self.states.values() if state.ended_us is None or state.open]

    def _send(self, run_id: str, command: Command) -> None:
        def execute(transaction: Transaction) -> None:
            transaction.execute(transaction.get(RUN_PREFIX + run_id), command, _OPERATOR)

        self._config.engine.commit(execute)

    def _can_claim(self, lane: str) -> bool:
        """Returns whether the test can execute the tasks of a lane (tasks that the same workers can claim).

        It needs their code, unless they are remote. The lane's queue, tags and assigned worker are ignored.
        """
        code = read_lane(lane).code
        return code is None or self._config.registry.has(code)
