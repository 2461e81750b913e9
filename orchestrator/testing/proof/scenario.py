"""Plays one scenario as the only worker: a task at a time, with jumps of the clock when none is ready.

MERGED: Plays those whom a run may wait for: the senders of signals, outside agents, and the person on call.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

from orchestrator.engine.claimed_task import Claimant, ClaimedTask
from orchestrator.engine.group_commit import CommitHook
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, Refused, shown
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import bounded, check_name
from orchestrator.observability.error_text import Redactor
from orchestrator.queries import timers
from orchestrator.rules.commands import (
    BeginWait,
    CancelRun,
    Command,
    CompleteTask,
    FailTask,
    Report,
    ResolveEscalation,
    SignalRun,
)
from orchestrator.rules.common import must_stop, task_name
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import RunState
from orchestrator.saga.codec import plain
from orchestrator.saga.saga import Saga
from orchestrator.scheduling.poll import PollRequest, exchange
from orchestrator.store import leases
from orchestrator.testing.proof.execution import WORKER, Execution, ExecutionResult, Resumable, injected
from orchestrator.testing.proof.failure_classifier import FailureClassifier
from orchestrator.testing.proof.faults import FaultSite, Injector, Kind, Scenario, without_ids
from orchestrator.testing.proof.sandbox import Sandbox
from orchestrator.testing.proof.wait_comparison import ObservedWait
from orchestrator.worker.attempt import failure_of
from orchestrator.worker.config import Host
from orchestrator.worker.settings import DEFAULT_CONCURRENCY

Signals = Mapping[str, Any] | Iterable[tuple[str, Any]]

_MAX_RETRIES = 3
_PERSON = "a person"


class Script(NamedTuple):
    """What outsiders say. With `to_each`, every task that waits for a signal gets it; else each goes once."""

    signals: list[tuple[str, Any]]
    to_each: bool
    results: dict[str, Any]


def script_of(signals: Signals | None, remote: Mapping[str, Any] | None, max_bytes: int) -> Script:
    given: Any = signals.items() if isinstance(signals, Mapping) else signals or ()
    pairs: list[Any] = list(bounded(given, "signals")) if isinstance(given, Iterable) else [None]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InvalidInput(
            f"signals must map names to payloads, or list (name, payload) pairs, not {shown(signals)}."
        )
    if not isinstance(remote, Mapping | None):
        raise InvalidInput(
            f"remote must map the names of remote steps to their results, not {shown(remote)}."
        )
    return Script(
        [
            (
                check_name(name, "A signal's name"),
                plain(payload, f"The payload of signal {name!r}", max_bytes),
            )
            for name, payload in pairs
        ],
        isinstance(signals, Mapping),
        {
            name: plain(result, f"The result of step {name!r}", max_bytes)
            for name, result in (remote or {}).items()
        },
    )


class ExternalParties:
    def __init__(self, script: Script) -> None:
        self.signalled: set[str] = set()
        self.has_retried = False
        self._script = script
        self._unsent = list(script.signals)
        self._told: set[tuple[str, int, str]] = set()
        self._retries: dict[tuple[str, int], int] = {}

    def agent(self, grant: ClaimedTask, fault: Kind | None) -> ExecutionResult:
        task = grant.task
        if fault in (None, "cancel"):
            result = self._script.results.get(task.node.name) if task.role == "do" else None
            return ExecutionResult(CompleteTask(task.id, grant.fence, result))
        error = failure_of(injected(fault), Redactor(), trace=False)
        return ExecutionResult(FailTask(task.id, grant.fence, error, hopeless=True), was_injected=True)

    def signal(self, state: RunState) -> SignalRun | None:
        for name, payload in self._unsent:
            for task in state.listeners.get(name, ()):
                if not self._script.to_each:
                    self._unsent.remove((name, payload))
                elif (state.id, task.id, name) in self._told:
                    continue
                self._told.add((state.id, task.id, name))
                self.signalled.add(name)
                return SignalRun(name, payload)
        return None

    def retry(self, state: RunState, blame: FailureClassifier) -> ResolveEscalation | None:
        """Only what an injected fault has sent to a person. Other escalations are the saga's own."""
        for version, (task, _) in state.escalations.items():
            tries = self._retries.get((state.id, task.id), 0)
            if tries < _MAX_RETRIES and not blame.is_own(state, task):
                self._retries[state.id, task.id], self.has_retried = tries + 1, True
                delay = task.action.breaker.recovery_timeout if task.action.breaker else 0
                return ResolveEscalation(version, "retry", _PERSON, "the fault has passed", delay=delay)
        return None


def sending(run_id: str, command: Command) -> partial[None]:
    return partial(_send, RUN_PREFIX + run_id, command)


def _send(stream_id: str, command: Command, transaction: Transaction) -> None:
    transaction.execute(transaction.get(stream_id), command, _PERSON)


# Leases end only when nothing else can run. So a short one harms no live claim, and a death takes no time.
_LEASE_S = 0.001
_LONG_US = 2**60
# Of one task, and of the clock.
MAX_EXECUTIONS = 2_000
_MAX_JUMPS = 20_000


class Subject(NamedTuple):
    saga: Saga | str
    input: Any
    script: Script


class _PausedTask(NamedTuple):
    grant: ClaimedTask
    site: FaultSite | None
    execution: Execution | None


class _States(CommitHook):
    """Each run as its latest commit left it."""

    def __init__(self) -> None:
        self.latest: dict[str, RunState] = {}

    def arrive(self, transaction: Transaction) -> None:
        for stream in transaction.loaded():
            self.latest[stream.state.id] = stream.state


class ScenarioRunner:
    """Only the waits in `entered_again` end their step's pass, or all of them if that is None."""

    def __init__(
        self,
        stage: Sandbox,
        host: Host,
        subject: Subject,
        scenario: Scenario,
        entered_again: set[ObservedWait] | None,
    ) -> None:
        host.engine.attach(watcher := _States())
        self.run = stage.app.start(subject.saga, subject.input)
        self.injector = Injector(scenario, self.run.id)
        self.outsiders = ExternalParties(subject.script)
        self.states = watcher.latest
        self.blame = FailureClassifier()
        # The sagas and steps that have run.
        self.reached: set[tuple[str, str]] = set()
        # The waits that a step has come back from, in order, and those of them that it never left.
        self.waits: dict[ObservedWait, None] = {}
        self.stayed: set[ObservedWait] = set()
        # Of each step and item, by its label.
        self.results: dict[str, Any] = {}
        self.keys: set[str] = set()
        self.is_endless = False
        self._stage, self._host, self._subject = stage, host, subject
        self._claimant = Claimant(WORKER, _LEASE_S, self._wants)
        self._ready: deque[_PausedTask] = deque()
        self._last: deque[_PausedTask] = deque()
        self._stalled: deque[tuple[_PausedTask, Kind]] = deque()
        self._entered_again = entered_again
        self._can_stay: dict[ObservedWait, bool] = {}
        # By run and task.
        self._waiting: dict[tuple[str, int], ObservedWait] = {}
        self._staying: dict[tuple[str, int], Resumable] = {}
        self._reports: list[tuple[ClaimedTask, Report]] = []
        self._next_us: int | None = None
        self._jumps = 0

    def to_its_end(self) -> None:
        try:
            self._turn()
            while not self.is_endless and self._move():
                pass
        finally:
            for execution in self._staying.values():
                execution.leave()

    def _move(self) -> bool:
        """The next thing that can happen, in the order of how little time it needs."""
        sweep = False
        if self._ready:
            held = self._ready.popleft()
            if held.site and (self._ready or self._outlasts(held)) and self.injector.goes_last(held.site):
                self._last.append(held)
                self._renew(held, _LONG_US)
            else:
                self._begin(held)
        elif self._signal():
            pass
        elif self._last and not all(map(self._outlasts, self._last)):
            self._renew(held := next(filterfalse(self._outlasts, self._last)), 0)
            self._last.remove(held)
            self._begin(held)
        elif self._retry() or self._thaw():
            pass
        elif self._next_us is not None:
            self._stage.scratch.move_by(self._next_us - self._stage.scratch.now_us())
            self._jumps += 1
            self.is_endless, sweep = self._jumps > _MAX_JUMPS, True
        else:
            return False
        self._turn(sweep=sweep)
        return True

    def _outlasts(self, held: _PausedTask) -> bool:
        """A slow compensation may still be running when another has used up its attempts."""
        task = held.grant.task
        return task.role == "undo" and task.action.timeout is None and self.blame.has_struggling_undo()

    def _renew(self, held: _PausedTask, for_us: int) -> None:
        now_us, grant = self._stage.scratch.now_us(), held.grant
        renewal = grant.stream, grant.fence, now_us + for_us, None
        self._stage.scratch.write(partial(leases.renew, renewals=[renewal], now_us=now_us))

    def _begin(self, held: _PausedTask) -> None:
        grant, site, execution = held
        fault = self.injector.fault_at(site) if site else None
        is_late = fault in ("late", "late-fails")
        if fault == "cancel" or (is_late and grant.task.role == "do"):
            with suppress(Refused):
                self._send(self.run.id, CancelRun("an injected fault"))
        if fault and is_late:
            self._stalled.append((held, fault))
            return
        # A step that the cancel strikes is already under way, and so has not seen it.
        if execution and fault != "cancel" and must_stop(grant.state, grant.task):
            execution.ask_to_stop()
        report = self._perform(self._after_wait(held, fault), fault)
        if site and not site.has_fault:
            self.injector.passed(site, completed=type(report) is CompleteTask)

    def _after_wait(self, held: _PausedTask, fault: Kind | None) -> _PausedTask:
        """With the execution that has stayed at this task's wait, if that can go on."""
        state, task = held.grant.state, held.grant.task
        if task.of and (undone := self._staying.pop((state.id, task.of.id), None)):
            undone.leave()
        if (wait := self._waiting.pop((state.id, task.id), None)) is None:
            return held
        self.waits[wait] = None
        if staying := self._staying.pop((state.id, task.id), None):
            if fault is None and held.execution and staying.take_over(held.execution):
                self.stayed.add(wait)
                return held._replace(execution=staying)
            staying.leave()
        return held

    def _wait_of(self, grant: ClaimedTask, wait: BeginWait) -> ObservedWait:
        """A wait for children is named by their ids, which say nothing."""
        task = task_name(grant.task.node.name, grant.task.role, None) + self.injector.within(grant.state)
        if wait.children:
            return ObservedWait(task, f"the wait for children ({wait.kind})")
        return ObservedWait(task, f"the wait {without_ids(wait.name)!r}")

    def _perform(self, held: _PausedTask, fault: Kind | None, *, is_held: bool = True) -> Report | None:
        grant, site, execution = held
        state, task = grant.state, grant.task
        if site and task.role == "do":
            self.reached.add((state.graph.plan.saga, task.node.name))
        outcome = execution.perform(fault) if execution else self.outsiders.agent(grant, fault)
        self.blame.note(grant, outcome, is_held=is_held)
        self.is_endless |= self.blame.executions[state.id, task.id] > MAX_EXECUTIONS
        self.injector.adopt_children(state, task)
        self.keys |= {grant.idempotency_key, grant.forward_key}
        if is_held and isinstance(outcome.report, BeginWait):
            self._waiting[state.id, task.id] = self._wait_of(grant, outcome.report)
        if isinstance(execution, Resumable) and execution.wait:
            self._staying[state.id, task.id] = execution
        if site and is_held and task.role == "do" and isinstance(outcome.report, CompleteTask):
            self.results[site.label] = outcome.report.result
        if outcome.report is not None:
            self._reports.append((grant, outcome.report))
        return outcome.report

    def _signal(self) -> bool:
        for state in self._open_runs() if self._subject.script.signals else ():
            if signal := self.outsiders.signal(state):
                self._send(state.id, signal)
                return True
        return False

    def _retry(self) -> bool:
        for state in self._open_runs() if self.injector.struck else ():
            if retry := self.outsiders.retry(state, self.blame):
                self.injector.lift()
                self._send(state.id, retry)
                return True
        return False

    def _thaw(self) -> bool:
        """A stalled step never wakes in a run that completes, as when a pivot has refused the cancel."""
        if not self._stalled or (root := self.states[self.run.id]).ended_us is None:
            return False
        held, fault = self._stalled.popleft()
        if root.undoing or held.grant.task.role == "undo":
            if held.execution:
                held.execution.context.has_stalled = True
            if isinstance(held.execution, Resumable):
                held.execution.stays_at = lambda wait: False
            self._perform(held, "fails-after" if fault == "late-fails" else None, is_held=False)
        return True

    def _turn(self, *, sweep: bool = False) -> None:
        slots = DEFAULT_CONCURRENCY - len(self._ready)
        request, self._reports = PollRequest(self._claimant, self._reports, slots, sweep=sweep), []
        for grant in self._host.engine.commit(partial(self._exchange, request)):
            site = self.injector.site_of(grant)
            execution = self._execution(grant, site) if grant.task.action.code else None
            self._ready.append(_PausedTask(grant, site, execution))

    def _execution(self, grant: ClaimedTask, site: FaultSite | None) -> Execution:
        asks = partial(self.injector.fault_at_checkpoint, site) if site else lambda name: None
        if self._entered_again is None:
            return Execution(self._stage, self._host, grant, asks)
        execution = Resumable(self._stage, self._host, grant, asks)
        execution.stays_at = partial(self._stays, execution, grant)
        return execution

    def _stays(self, execution: Resumable, grant: ClaimedTask, command: BeginWait) -> bool:
        wait = self._wait_of(grant, command)
        if wait not in self._can_stay:
            self._can_stay[wait] = wait not in (self._entered_again or ()) and not execution.may_hold_lock()
        return self._can_stay[wait]

    def _exchange(self, request: PollRequest, transaction: Transaction) -> list[ClaimedTask]:
        grants, now_us = exchange(transaction, request).grants, transaction.now_us
        if not (grants or self._ready):
            transaction.flush()
            due = timers.due(transaction.connection, now_us, set())
            times = now_us if due.commands or due.topics else due.next_us, transaction.look_again_us
            self._next_us = min(filter(None, times), default=None)
        return grants

    def _open_runs(self) -> list[RunState]:
        return [state for state in self.states.values() if state.ended_us is None or state.open]

    def _send(self, run_id: str, command: Command) -> None:
        self._host.engine.commit(sending(run_id, command))

    def _wants(self, lane: str) -> bool:
        """Whatever its queue, tags or pin."""
        code = read_lane(lane).code
        return code is None or self._host.registry.has(code)
