"""Any calls of steps, under any order of commands. The checks read only events."""

from collections import Counter
from contextlib import suppress
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from orchestrator import LeaseLost, Refused
from orchestrator.engine.projector import status_of_state
from orchestrator.rules.calls import CallStep, CancelCalls
from orchestrator.rules.checkpoints import NO_TRACE
from orchestrator.rules.claims import ClaimTask
from orchestrator.rules.progress import CommitWork, PublishValue, SetLabels
from orchestrator.rules.signals import SignalRun
from orchestrator.rules.state import CallState, RunState
from orchestrator.rules.state_machine import can_follow, evolve
from orchestrator.rules.waits import BeginWait, InterruptWait, WakeTask
from tests.rules.spec import LEASE_S, given_workflow, step

picks = st.integers(0, 1_000)
PLANS = [step("a", attempts=1), step("b", delay=0), step("c", on_failure="skip"), step("d", undo=False)]


class Audit:
    """Reads a history in order, and fails at the first event that breaks a rule. Tasks go by their ids."""

    def __init__(self):
        self.callers, self.has_undo, self.undone_by = {}, set(), {}
        self.started, self.completed, self.committed, self.undone = Counter(), set(), set(), set()
        self.raced, self.unwanted, self.names = set(), set(), {}
        self.is_undoing = self.has_ended = False

    def read(self, event):
        getattr(self, type(event).__name__, lambda event: None)(event)

    def is_owed(self, call):
        return call in self.has_undo and self.started[call] > 0 and call not in self.committed | self.undone

    def is_under(self, calls, call):
        return call in calls or (call in self.callers and self.is_under(calls, self.callers[call]))

    def is_forward(self, task):
        return self.is_forward(self.callers[task]) if task in self.callers else task not in self.undone_by

    def StepCalled(self, event):
        assert not (self.is_undoing and self.is_forward(event.of))
        assert self.names.setdefault((event.of, event.name), event.task) == event.task
        self.callers[event.task] = event.of
        if not event.step.startswith("d"):
            self.has_undo.add(event.task)

    def WaitStarted(self, event):
        if event.kind in ("first", "gather"):
            self.raced |= {self.names[event.task, name] for name in event.calls}
        elif event.kind == "undo":
            self.unwanted |= {self.names[event.task, name] for name in event.calls}

    def CallsCancelled(self, event):
        self.unwanted |= {self.names.get((event.task, name)) for name in event.names}

    def TaskFailed(self, event):
        if event.then in ("raise", "skip"):
            self.unwanted.add(event.task)

    def TaskEnqueued(self, event):
        if event.role != "undo":
            return
        self.undone_by[event.task] = call = event.of
        assert self.started[call] > 0 or event.undoes is not None
        assert call not in self.committed or self.is_under(self.raced, call)
        if event.undoes is None:
            assert call not in self.undone
            assert not any(self.is_owed(each) for each, caller in self.callers.items() if caller == call)

    def TaskClaimed(self, event):
        assert event.task not in self.completed
        self.started[event.task] += 1

    def TaskReleased(self, event):
        self.started[event.task] -= 1

    def TaskCompleted(self, event):
        self.completed.add(event.task)
        if event.task in self.undone_by:
            self.undone.add(self.undone_by[event.task])
        if event.continues and not self.is_undoing:
            self.WorkCommitted(event)

    def WorkCommitted(self, event):
        self.committed |= {each for each in self.completed if not self.is_under(self.unwanted, each)}

    def UndoStarted(self, event):
        self.is_undoing = True

    def RunContinued(self, event):
        self.has_undo.clear()

    def RunEnded(self, event):
        self.has_ended = True
        if self.is_undoing:
            assert not any(self.is_owed(call) and self.is_forward(call) for call in self.callers)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.run, self.audit, self.audited = given_workflow(), Audit(), 0
        self.claims, self.serials = [], count()
        self.replayed = RunState("run", self.run.state.graph)

    def tasks(self, phase):
        return [task for task in self.run.state.open.values() if task.phase == phase]

    def take(self, task):
        self.run.send(ClaimTask(task.id, "worker", LEASE_S))
        self.claims.append((task.id, task.fence))
        return self.claims[-1]

    def active(self, pick):
        """A task that runs, claimed now if need be."""
        found = self.tasks("running") + self.tasks("ready")
        if (task := found[pick % len(found)]).phase == "ready":
            self.take(task)
        return task

    def can_act(self):
        return self.tasks("running") or self.tasks("ready")

    def send(self, kind, task, *fields, **options):
        with suppress(LeaseLost):
            self.run.send(kind(task.id, task.fence, f"name {next(self.serials)}", *fields, **options))

    def calls_of(self, task, how_many):
        return [name for name, each in (task.calls or {}).items() if type(each.value) is CallState][
            -how_many:
        ]

    @precondition(can_act)
    @rule(pick=picks, plans=st.lists(st.sampled_from(PLANS), min_size=1, max_size=3), finishes=st.booleans())
    def call(self, pick, plans, finishes):
        task = self.active(pick)
        for plan in plans:
            self.send(CallStep, task, plan, {}, NO_TRACE)
            if finishes and (latest := self.run.state.tasks[self.run.state.last_task]).phase == "ready":
                self.run.complete(self.take(latest))

    @precondition(can_act)
    @rule(
        pick=picks,
        kind=st.sampled_from(["gather", "first", "select", "undo", "outcomes"]),
        size=st.integers(1, 3),
    )
    def wait_for_calls(self, pick, kind, size):
        task = self.active(pick)
        if calls := self.calls_of(task, size):
            self.send(BeginWait, task, kind, calls=calls, signals=["go"] * (kind == "select"))

    @precondition(can_act)
    @rule(pick=picks, seconds=st.sampled_from([0, 5]), is_concurrent=st.booleans())
    def wait_for_a_signal(self, pick, seconds, is_concurrent):
        self.send(BeginWait, self.active(pick), "signal", seconds, "go", is_concurrent=is_concurrent)

    @precondition(can_act)
    @rule(pick=picks, size=st.integers(1, 3))
    def cancel_calls(self, pick, size):
        task = self.active(pick)
        self.run.send(CancelCalls(task.id, task.fence, [*(task.calls or ())][-size:], {}))

    @precondition(can_act)
    @rule(pick=picks, what=st.sampled_from(["commit", "commit", "labels", "publish"]))
    def update_the_run(self, pick, what):
        task = self.active(pick)
        if what == "labels":
            self.send(SetLabels, task, NO_TRACE, {"stage": str(pick)})
        elif what == "publish":
            self.send(PublishValue, task, NO_TRACE, "stage", pick)
        elif task.purpose == "forward":
            self.send(CommitWork, task, NO_TRACE)

    @precondition(can_act)
    @rule(pick=picks, how=st.sampled_from(["complete", "complete", "continue", "fail", "release"]))
    def end_a_claim(self, pick, how):
        task = self.active(pick)
        if how in ("complete", "continue"):
            self.run.complete((task.id, task.fence), continues=how == "continue" and task.node.name == "main")
        elif how == "release" and not task.calls:
            self.run.release((task.id, task.fence))
        else:
            self.run.fail((task.id, task.fence), permanent=task.role == "do")

    @rule(what=st.sampled_from(["signal", "signal", "interrupt", "expire", "cancel"]))
    def act_from_outside(self, what):
        with suppress(Refused):
            if what == "signal":
                self.run.send(SignalRun("go", next(self.serials)))
            elif what == "interrupt":
                for claim in self.claims:
                    self.run.send(InterruptWait(*claim))
            elif what == "expire":
                self.sweep()
            elif len(self.claims) > 3:
                self.run.cancel()

    def sweep(self):
        self.run.after(LEASE_S)
        for task in self.tasks("delayed") + self.tasks("waiting"):
            self.run.send(WakeTask(task.id))
        for task in self.tasks("running"):
            self.run.expire((task.id, task.fence))

    @invariant()
    def obeys_the_rules_and_can_be_imported(self):
        for event, at_us in self.run.history[self.audited :]:
            self.audit.read(event)
            stored = type(event).model_validate_json(event.model_dump_json())
            assert not self.replayed.version or can_follow(self.replayed, stored), stored
            evolve(self.replayed, stored, at_us)
        self.audited = len(self.run.history)

    def teardown(self):
        """Once faults stop, the run ends or waits for a person, and its events alone give the same state."""
        while self.can_act() or self.tasks("delayed") or any(each.due_us for each in self.tasks("waiting")):
            self.sweep()
            while ready := self.tasks("ready"):
                self.run.complete(self.take(ready[0]))
        self.obeys_the_rules_and_can_be_imported()
        assert self.audit.has_ended or self.run.state.status == "escalated"
        assert status_of_state(self.replayed) == status_of_state(self.run.state)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=150, stateful_step_count=30, derandomize=True, deadline=None)
