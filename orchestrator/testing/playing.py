"""Plays one scenario as the only worker: a task at a time, with jumps of the clock when none is ready."""

from collections import deque
from contextlib import suppress
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

from orchestrator.engine.engine import Rider
from orchestrator.engine.exchange import Request, exchange
from orchestrator.engine.taking import Claimant, Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Refused
from orchestrator.projections import timers
from orchestrator.rules.basics import must_stop
from orchestrator.rules.commands import Await, Cancel, Command, Complete, Report
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.naming import task_name
from orchestrator.rules.state import RunState
from orchestrator.saga.saga import Saga
from orchestrator.store import leases
from orchestrator.testing.blaming import Blame
from orchestrator.testing.comparing import Wait
from orchestrator.testing.executing import WORKER, Execution
from orchestrator.testing.faults import Kind, Scenario, without_ids
from orchestrator.testing.injecting import Injector, Site
from orchestrator.testing.outsiders import Outsiders, Script, sending
from orchestrator.testing.resuming import Resumable
from orchestrator.testing.stage import Stage
from orchestrator.workers.host import Host
from orchestrator.workers.settings import DEFAULT_CONCURRENCY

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


class _Held(NamedTuple):
    grant: Grant
    site: Site | None
    execution: Execution | None


class _States(Rider):
    """Each run as its latest commit left it."""

    def __init__(self) -> None:
        self.latest: dict[str, RunState] = {}

    def arrive(self, transaction: Transaction) -> None:
        for stream in transaction.loaded():
            self.latest[stream.state.id] = stream.state


class Play:
    """Only the waits in `entered_again` end their step's pass, or all of them if that is None."""

    def __init__(
        self, stage: Stage, host: Host, subject: Subject, scenario: Scenario, entered_again: set[Wait] | None
    ) -> None:
        host.engine.attach(watcher := _States())
        self.run = stage.app.start(subject.saga, subject.input)
        self.injector = Injector(scenario, self.run.id)
        self.outsiders = Outsiders(subject.script)
        self.states = watcher.latest
        self.blame = Blame()
        # The sagas and steps that have run.
        self.reached: set[tuple[str, str]] = set()
        # The waits that a step has come back from, in order, and those of them that it never left.
        self.waits: dict[Wait, None] = {}
        self.stayed: set[Wait] = set()
        # Of each step and item, by its label.
        self.results: dict[str, Any] = {}
        self.keys: set[str] = set()
        self.is_endless = False
        self._stage, self._host, self._subject = stage, host, subject
        self._claimant = Claimant(WORKER, _LEASE_S, self._wants)
        self._ready: deque[_Held] = deque()
        self._last: deque[_Held] = deque()
        self._stalled: deque[tuple[_Held, Kind]] = deque()
        self._entered_again = entered_again
        self._can_stay: dict[Wait, bool] = {}
        # By run and task.
        self._waiting: dict[tuple[str, int], Wait] = {}
        self._staying: dict[tuple[str, int], Resumable] = {}
        self._reports: list[tuple[Grant, Report]] = []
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

    def _outlasts(self, held: _Held) -> bool:
        """A slow compensation may still be running when another has used up its attempts."""
        task = held.grant.task
        return task.role == "undo" and task.action.timeout is None and self.blame.has_struggling_undo()

    def _renew(self, held: _Held, for_us: int) -> None:
        now_us, grant = self._stage.scratch.now_us(), held.grant
        renewal = grant.stream, grant.fence, now_us + for_us, None
        self._stage.scratch.write(partial(leases.renew, renewals=[renewal], now_us=now_us))

    def _begin(self, held: _Held) -> None:
        grant, site, execution = held
        fault = self.injector.fault_at(site) if site else None
        is_late = fault in ("late", "late-fails")
        if fault == "cancel" or (is_late and grant.task.role == "do"):
            with suppress(Refused):
                self._send(self.run.id, Cancel("an injected fault"))
        if fault and is_late:
            self._stalled.append((held, fault))
            return
        # A step that the cancel strikes is already under way, and so has not seen it.
        if execution and fault != "cancel" and must_stop(grant.state, grant.task):
            execution.ask_to_stop()
        report = self._perform(self._after_wait(held, fault), fault)
        if site and not site.has_fault:
            self.injector.passed(site, completed=type(report) is Complete)

    def _after_wait(self, held: _Held, fault: Kind | None) -> _Held:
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

    def _wait_of(self, grant: Grant, wait: Await) -> Wait:
        """A wait for children is named by their ids, which say nothing."""
        task = task_name(grant.task.node.name, grant.task.role, None) + self.injector.within(grant.state)
        if wait.children:
            return Wait(task, f"the wait for children ({wait.kind})")
        return Wait(task, f"the wait {without_ids(wait.name)!r}")

    def _perform(self, held: _Held, fault: Kind | None, *, is_held: bool = True) -> Report | None:
        grant, site, execution = held
        state, task = grant.state, grant.task
        if site and task.role == "do":
            self.reached.add((state.graph.plan.saga, task.node.name))
        outcome = execution.perform(fault) if execution else self.outsiders.agent(grant, fault)
        self.blame.note(grant, outcome, is_held=is_held)
        self.is_endless |= self.blame.executions[state.id, task.id] > MAX_EXECUTIONS
        self.injector.adopt_children(state, task)
        self.keys |= {grant.idempotency_key, grant.forward_key}
        if is_held and isinstance(outcome.report, Await):
            self._waiting[state.id, task.id] = self._wait_of(grant, outcome.report)
        if isinstance(execution, Resumable) and execution.wait:
            self._staying[state.id, task.id] = execution
        if site and is_held and task.role == "do" and isinstance(outcome.report, Complete):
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
        request, self._reports = Request(self._claimant, self._reports, slots, sweep=sweep), []
        for grant in self._host.engine.commit(partial(self._exchange, request)):
            site = self.injector.site_of(grant)
            execution = self._execution(grant, site) if grant.task.action.code else None
            self._ready.append(_Held(grant, site, execution))

    def _execution(self, grant: Grant, site: Site | None) -> Execution:
        asks = partial(self.injector.fault_at_checkpoint, site) if site else lambda name: None
        if self._entered_again is None:
            return Execution(self._stage, self._host, grant, asks)
        execution = Resumable(self._stage, self._host, grant, asks)
        execution.stays_at = partial(self._stays, execution, grant)
        return execution

    def _stays(self, execution: Resumable, grant: Grant, command: Await) -> bool:
        wait = self._wait_of(grant, command)
        if wait not in self._can_stay:
            self._can_stay[wait] = wait not in (self._entered_again or ()) and not execution.may_hold_lock()
        return self._can_stay[wait]

    def _exchange(self, request: Request, transaction: Transaction) -> list[Grant]:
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
