"""This module runs a saga under one scenario of injected faults, playing the worker and all outside parties.

Tasks execute one at a time, and the clock jumps to the next timer when no task is ready.
"""

from collections import deque
from contextlib import suppress
from functools import partial
from itertools import filterfalse, islice
from typing import Any, NamedTuple

from orchestrator.clock import steady
from orchestrator.engine.group_commit import CommitHook
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Refused
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries import timers
from orchestrator.rules.claims import CompleteTask, ReleaseTask
from orchestrator.rules.handler_registry import Command
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.run import CancelRun
from orchestrator.rules.state import RunState
from orchestrator.rules.tasks import must_stop
from orchestrator.rules.waits import BeginWait
from orchestrator.scheduling.claim import Claimant, ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, WorkerReport
from orchestrator.scheduling.worker_transactions import PollRequest, PollResult, poll
from orchestrator.store import heartbeats
from orchestrator.testing.fault_injection.approvers import Approvers
from orchestrator.testing.fault_injection.attempt_execution import Execution, ExecutionResult
from orchestrator.testing.fault_injection.external_parties import OPERATOR, ExternalParties
from orchestrator.testing.fault_injection.failure_classifier import FailureClassifier
from orchestrator.testing.fault_injection.faults import FaultInjector, FaultKind, FaultSite, Scenario
from orchestrator.testing.fault_injection.impure_calls import ImpureCall
from orchestrator.testing.fault_injection.replay_comparison import THE_END, ObservedWait
from orchestrator.testing.fault_injection.runs_under_test import RunsUnderTest, is_workflow_function
from orchestrator.testing.fault_injection.sandbox import Sandbox
from orchestrator.testing.fault_injection.subject import ProofSubject
from orchestrator.worker.config import AppConfig
from orchestrator.worker.paused_passes import LONG_RECORD
from orchestrator.worker.settings import DEFAULT_CONCURRENCY

_WORKER = "prover"
# The clock moves only when nothing can run. So a short lease harms no live claim, and a death costs no time.
_LEASE_S = 0.001
_FOREVER_US = 2**60
# A run counts as endless after this many executions of one task, or this many jumps of the clock. A function
# gets one more execution for each step that its run has called, up to a limit.
MAX_EXECUTIONS = 2_000
_MAX_JUMPS = 20_000
_MAX_COUNTED_CALLS = 10_000
# It also does after this much real time in which only the asyncio tasks of waiting functions could go on.
_MAX_STILL_S = 10.0
# A function with a long record is replayed only when the record has grown by this factor. Otherwise the time
# for a scenario would grow with the square of its calls.
_REPLAY_GROWTH = 1.5

_TaskKey = tuple[str, int]


class _HeldTask(NamedTuple):
    """A `_HeldTask` is a task that the test's simulated worker has claimed, with the fault that it gets.

    `execution` runs the task's function. It is None until the task begins, and for a task that an external
    program would execute.
    """

    claimed: ClaimedTask
    site: FaultSite | None
    execution: Execution | None = None
    fault: FaultKind | None = None
    holds_claim: bool = True

    @property
    def key(self) -> _TaskKey:
        return self.claimed.state.id, self.claimed.task.id


class _StateRecorder(CommitHook):
    """A `_StateRecorder` keeps the state of each run as its latest commit left it."""

    def __init__(self) -> None:
        self.latest: dict[str, RunState] = {}

    def after_commit(self, transaction: Transaction) -> None:
        for stream in transaction.loaded():
            self.latest[stream.state.id] = stream.state


class ScenarioRunner:
    """A `ScenarioRunner` starts the saga under test and drives it to its end under one scenario's faults.

    `entered_again` has the waits after which a function is replayed from its first line, and None means all
    waits. During any other wait, the function stays alive, if that is possible. A run that is about to begin
    more than `max_rounds` rounds is cancelled.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        config: AppConfig,
        subject: ProofSubject,
        scenario: Scenario,
        entered_again: set[ObservedWait] | None,
        max_rounds: int,
    ) -> None:
        config.engine.attach(recorder := _StateRecorder())
        self.run = subject.start(sandbox.app)
        self.runs = RunsUnderTest(self.run.id)
        self.injector = FaultInjector(scenario, self.runs)
        self.external_parties = ExternalParties(subject.external_inputs)
        self.approvers = Approvers(sandbox, subject.external_inputs.answers, self.injector)
        self.states = recorder.latest
        self.classifier = FailureClassifier()
        # The sagas and steps that have run.
        self.reached: set[tuple[str, str]] = set()
        # The waits that have ended, in order, and those of them that were resumed in place.
        self.waits: dict[ObservedWait, None] = {}
        self.resumed: set[ObservedWait] = set()
        # The impure calls of workflows' functions, each with the workflow that made it.
        self.impure_calls: dict[ImpureCall, str] = {}
        # The result of each step and item, by its label.
        self.results: dict[str, Any] = {}
        # The idempotency keys of the tasks that have run.
        self.keys: set[str] = set()
        # The sagas whose runs were cancelled because they had had all their rounds.
        self.cut_short: set[str] = set()
        self.is_endless = False
        self._sandbox, self._config, self._subject = sandbox, config, subject
        self._claimant = Claimant(_WORKER, _LEASE_S, self._can_claim)
        self._ready: deque[_HeldTask] = deque()
        self._postponed: deque[_HeldTask] = deque()
        self._stalled: deque[_HeldTask] = deque()
        # The functions that wait with their claims, because some of their asyncio tasks are at work.
        self._busy: dict[Execution, _HeldTask] = {}
        self._entered_again, self._max_rounds = entered_again, max_rounds
        self._can_pause: dict[ObservedWait, bool] = {}
        # The tasks that wait without a claim, and the functions of those that stay alive.
        self._waiting: dict[_TaskKey, ObservedWait] = {}
        self._paused: dict[_TaskKey, Execution] = {}
        self._replayed_at_end: set[_TaskKey] = set()
        self._reports: list[tuple[ClaimedTask, WorkerReport]] = []
        self._next_us: int | None = None
        self._jumps = 0
        self._still_s = 0.0

    def run_to_end(self) -> None:
        """Executes tasks until nothing more can happen, or until a limit suggests that the run never ends."""
        try:
            self._poll()
            while not (self.is_endless or self.approvers.problem) and self._advance():
                pass
        finally:
            for execution in (*self._paused.values(), *self._busy):
                execution.end_pass()

    def _advance(self) -> bool:
        """Does the next thing in the test run, such as executing a task. Returns False if nothing is left.

        It moves the simulated clock only when nothing else can happen.
        """
        fire_timers = False
        if woken := next(filter(_has_reply, self._busy), None):
            self._renew(held := self._busy.pop(woken), 0)
            self._perform(held)
        elif self._ready:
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
        elif self._send_signal() or self.approvers.answer_next(self._open_runs()):
            pass
        elif self._postponed and not all(map(self._waits_for_retries, self._postponed)):
            self._renew(held := next(filterfalse(self._waits_for_retries, self._postponed)), 0)
            self._postponed.remove(held)
            self._begin(held)
        elif (
            self._retry_escalation()
            or self._wake_stalled()
            or any(map(Execution.finish_own_work, self._busy))
        ):
            pass
        elif self._next_us is not None and self._next_us < _FOREVER_US:
            self._sandbox.database.move_by(self._next_us - self._sandbox.database.now_us())
            self._jumps += 1
            self.is_endless, fire_timers = self._jumps > _MAX_JUMPS, True
        elif self._busy:
            started_at = steady()
            next(iter(self._busy)).await_interrupt()
            self._still_s += steady() - started_at
            self.is_endless = self._still_s > _MAX_STILL_S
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
        claimed, site = held.claimed, held.site
        # A replay reads its record here, as a paused function does. If it read the record at its claim, it
        # would miss the outcomes that have come since, and concurrent branches could end in another order.
        execution = self._execution(claimed, site) if claimed.task.action.code else None
        fault = self.injector.fault_at(site) if site else None
        held = held._replace(execution=execution, fault=fault)
        if fault in ("late", "late-fails"):
            if claimed.task.role == "do":
                self._cancel(self.runs.undone_with(claimed.state.id), "an injected fault")
            self._stalled.append(held)
            return
        if fault == "cancel":
            self._cancel(self.run.id, "an injected fault")
        # A step that the fault `cancel` is injected into is already running, so it has not seen the cancel.
        elif execution and must_stop(claimed.state, claimed.task):
            execution.ask_to_stop()
        self._perform(self._after_wait(held))

    def _after_wait(self, held: _HeldTask) -> _HeldTask:
        """Returns the claimed task, set to continue its paused function if that can resume from its wait.

        Otherwise the task is returned unchanged, and its function runs from the first line.
        """
        if (wait := self._waiting.pop(held.key, None)) is None:
            return held
        self.waits[wait] = None
        if paused := self._paused.pop(held.key, None):
            kept = self._config.paused.take(held.claimed)
            if (
                kept
                and held.fault is None
                and held.execution
                and paused.go_on_as(held.execution, kept.exchange)
            ):
                self.resumed.add(wait)
                return held._replace(execution=paused)
            paused.end_pass()
        return held

    def _observed(self, claimed: ClaimedTask, wait: str) -> ObservedWait:
        return ObservedWait(self.runs.describe_code(claimed), wait, is_workflow_function(claimed))

    def _perform(self, held: _HeldTask) -> None:
        """Runs a task's function until it ends or waits, and keeps its reports for the next poll."""
        claimed, _, execution, fault, _ = held
        known = len(self.states)
        outcome = (
            execution.perform(fault) if execution else self.external_parties.run_as_agent(claimed, fault)
        )
        self.runs.add_started(claimed, islice(list(self.states.values()), known, None))
        if execution and execution.context.impure_calls:
            workflow = self.runs.describe_code(claimed)
            self.impure_calls |= dict.fromkeys(execution.context.impure_calls.copy(), workflow)
        if isinstance(outcome, Exchange):
            assert execution is not None
            self._busy[execution] = held
            self._renew(held, _FOREVER_US)
        elif self._is_replayed_at_end(held, outcome):
            self._perform(held._replace(execution=self._execution(claimed, held.site)))
        else:
            self._record(held, outcome)

    def _is_replayed_at_end(self, held: _HeldTask, outcome: ExecutionResult) -> bool:
        """Returns whether to discard a workflow's result and replay it, as after a crash at its last line.

        Otherwise the code after its last call would never run twice.
        """
        has_returned = type(outcome.report) is CompleteTask and not (held.fault or outcome.was_injected)
        if not (has_returned and is_workflow_function(held.claimed)) or held.key in self._replayed_at_end:
            return False
        self.waits[end := self._observed(held.claimed, THE_END)] = None
        if self._entered_again is None or end in self._entered_again:
            self._replayed_at_end.add(held.key)
            return True
        self.resumed.add(end)
        return False

    def _record(self, held: _HeldTask, outcome: ExecutionResult) -> None:
        claimed, site, execution, _, holds_claim = held
        state, task, report = claimed.state, claimed.task, outcome.report
        if site and task.role == "do":
            self.reached.add((state.graph.plan.saga, task.node.plan.name))
        self.classifier.record(claimed, outcome, holds_claim=holds_claim)
        allowed = MAX_EXECUTIONS + min(state.calls, _MAX_COUNTED_CALLS)
        self.is_endless |= self.classifier.executions[held.key] > allowed
        self.keys |= {claimed.idempotency_key, claimed.forward_key}
        if execution and holds_claim and isinstance(report, BeginWait):
            self._waiting[held.key] = self._observed(claimed, execution.context.describe_wait(report))
        if execution and (exchange := execution.exchange):
            self._paused[held.key], exchange.is_recorded = execution, True
            execution.pause(exchange)
        if site and holds_claim and task.role == "do" and isinstance(report, CompleteTask):
            self.results[site.label] = report.result
        if site and not site.has_fault:
            self.injector.note_no_fault(site, completed=type(report) is CompleteTask)
        if report is not None:
            self._reports += [(claimed, each) for each in (*outcome.sent, report)]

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
        if not self._stalled:
            return False
        held = self._stalled[0]
        undone_with = self.states[self.runs.undone_with(held.claimed.state.id)]
        if undone_with.ended_us is None:
            return False
        self._stalled.popleft()
        if undone_with.undoing or held.claimed.task.role == "undo":
            if held.execution:
                held.execution.context.has_stalled = True
                held.execution.should_pause_at = lambda execution, wait: False
            fault: FaultKind | None = "fails-after" if held.fault == "late-fails" else None
            self._perform(held._replace(fault=fault, holds_claim=False))
        return True

    def _poll(self, *, fire_timers: bool = False) -> None:
        """Commits the outcomes of the tasks that have been executed, and claims the tasks that are ready."""
        busy = [(each.claim, each.exchange) for each in self._busy if each.exchange and not _has_reply(each)]
        slots, reports, self._reports = DEFAULT_CONCURRENCY - len(self._ready), [*self._reports, *busy], []
        request = PollRequest(self._claimant, reports, slots, fire_timers=fire_timers)
        result = self._config.engine.commit(partial(self._claim_tasks, request))
        for _, exchange in result.kept:
            exchange.commands = ()
        for _, exchange, reply in result.replies:
            exchange.reply(reply)
        # A paused function whose task has been closed must have exited before its compensation runs.
        for key in [key for key, execution in self._paused.items() if _has_reply(execution)]:
            self._paused.pop(key).end_pass()
        for claimed in result.claimed:
            if self.runs.round_of(claimed) > self._max_rounds and self._cut_short(claimed):
                continue
            self._ready.append(_HeldTask(claimed, self.injector.site_of(claimed)))
        if self._reports:
            self._poll()

    def _cut_short(self, claimed: ClaimedTask) -> bool:
        """Cancels a run that has had all its rounds, and returns whether its claimed task is not to run."""
        state, task = claimed.state, claimed.task
        if task.purpose != "forward":
            return False
        self.cut_short.add(state.graph.plan.saga)
        self._cancel(state.id, "the test has run all its rounds")
        if is_stopped := must_stop(state, task):
            self._reports.append((claimed, ReleaseTask(task.id, claimed.fence)))
        return is_stopped

    def _execution(self, claimed: ClaimedTask, site: FaultSite | None) -> Execution:
        at_checkpoint = partial(self.injector.fault_at_checkpoint, site) if site else lambda name: None
        return Execution(
            self._sandbox, self._config, self._claimant, claimed, at_checkpoint, self._should_pause
        )

    def _should_pause(self, execution: Execution, command: BeginWait) -> bool:
        is_long = LONG_RECORD <= execution.record_size < _REPLAY_GROWTH * execution.replayed_calls
        if self._entered_again is None and not is_long:
            return False
        wait = self._observed(execution.claim, execution.context.describe_wait(command))
        # A function is always replayed after the first wait of its kind.
        if (self._entered_again is None or wait in self._entered_again) and not (
            is_long and wait in self.waits
        ):
            return False
        if wait not in self._can_pause:
            self._can_pause[wait] = not execution.may_hold_lock()
        return self._can_pause[wait]

    def _claim_tasks(self, request: PollRequest, transaction: Transaction) -> PollResult:
        result, now_us = poll(transaction, request), transaction.now_us
        if not (result.claimed or self._ready):
            transaction.flush()
            due = timers.due(transaction.connection, now_us, set())
            times = now_us if due.commands or due.deferred_work else due.next_us, transaction.next_poll_us
            self._next_us = min(filter(None, times), default=None)
        return result

    def _open_runs(self) -> list[RunState]:
        return [state for state in self.states.values() if state.ended_us is None or state.open]

    def _cancel(self, run_id: str, reason: str) -> None:
        with suppress(Refused):
            self._send(run_id, CancelRun(reason))

    def _send(self, run_id: str, command: Command) -> None:
        def execute(transaction: Transaction) -> None:
            transaction.execute(transaction.get(RUN_PREFIX + run_id), command, OPERATOR)

        self._config.engine.commit(execute)

    def _can_claim(self, lane: str) -> bool:
        """Returns whether the test can execute the tasks of a lane (tasks that the same workers can claim).

        It needs their code, unless they are remote. The lane's queue, tags and assigned worker are ignored.
        """
        code = read_lane(lane).code
        return code is None or self._config.registry.has(code)


def _has_reply(execution: Execution) -> bool:
    """Returns whether a function that was kept alive has been told to go on, or to end its pass."""
    return execution.exchange is None or execution.exchange.on_reply is None
