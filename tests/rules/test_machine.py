"""Any graph, under any order of commands. The checks read only events, and share no code with the rules."""

from collections import Counter
from contextlib import suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from orchestrator import LeaseLost, Refused
from orchestrator.engine.projector import status_of_state
from orchestrator.rules.claims import ClaimTask
from orchestrator.rules.state import RunState
from orchestrator.rules.state_machine import evolve
from orchestrator.rules.waits import WakeTask
from tests.rules.spec import LEASE_S, Given, step

picks = st.integers(0, 1_000)


@st.composite
def graphs(draw):
    names = "abcde"[: draw(st.integers(1, 5))]
    return [
        step(
            name,
            *(earlier for earlier in names[:index] if draw(st.booleans())),
            attempts=draw(st.integers(1, 3)),
            delay=draw(st.sampled_from([0, 1])),
            timeout=draw(st.sampled_from([None, None, 5])),
            undo=draw(st.sampled_from([True, True, False])),
            undo_unfinished=draw(st.sampled_from([True, True, False])),
            on_failure=draw(st.sampled_from(["compensate", "compensate", "skip", "escalate"])),
        )
        for index, name in enumerate(names)
    ]


class Audit:
    """Reads a history in order, and fails at the first event that breaks a rule."""

    def __init__(self, steps):
        self.steps = {each.name: each for each in steps}
        self.holder, self.attempts, self.fence = {}, Counter(), 0
        self.done, self.completed, self.given_up = set(), set(), set()
        self.started, self.late, self.enqueued, self.undone = Counter(), Counter(), Counter(), Counter()
        # By step: the claims on its latest compensation that were not handed back.
        self.undo_starts = Counter()
        self.running_forward, self.undoing, self.ended = set(), False, False

    def owed(self, name):
        plan = self.steps[name]
        if plan.undo is None or not (self.undoing or name in self.given_up):
            return 0
        return (
            int(name in self.completed or (self.started[name] > 0 and plan.undo_unfinished)) + self.late[name]
        )

    def later_than(self, name):
        direct = [each.name for each in self.steps.values() if name in each.after]
        return {*direct, *(far for near in direct for far in self.later_than(near))}

    def read(self, event):
        kind = type(event).__name__
        assert not self.ended or kind in ("LateResult", "LateEnding", "ResultDisputed", "RunReopened")
        if kind in ("TaskCompleted", "TaskReleased", "LeaseExpired"):
            assert self.holder.pop(event.task) == event.fence
        elif kind in ("TaskFailed", "TaskCancelled"):
            self.holder.pop(event.task, None)
        if event.of_task and event.task not in self.holder:
            self.running_forward.discard(event.task)
        getattr(self, kind, lambda event: None)(event)

    def TaskEnqueued(self, event):
        name = event.step
        if not event.compensation:
            assert not self.undoing
            assert self.done >= set(self.steps[name].after)
            return
        assert self.enqueued[name] == self.undone[name] < self.owed(name)
        self.enqueued[name] += 1
        self.undo_starts[name] = 0
        if self.undoing:
            assert not self.running_forward
            assert all(self.undone[later] == self.owed(later) for later in self.later_than(name))

    def TaskClaimed(self, event):
        plan = self.steps[event.step]
        self.attempts[event.task] += 1
        assert event.task not in self.holder
        assert event.fence > self.fence
        assert event.attempt == self.attempts[event.task]
        assert event.attempt <= (plan.undo if event.compensation else plan.do).retry.max_attempts
        self.holder[event.task] = self.fence = event.fence
        self.undo_starts[event.step] += event.compensation
        if not event.compensation:
            assert not self.undoing
            self.started[event.step] += 1
            self.running_forward.add(event.task)

    def TaskReleased(self, event):
        self.attempts[event.task] -= 1
        self.started[event.step] -= not event.compensation
        self.undo_starts[event.step] -= event.compensation

    def TaskCompleted(self, event):
        if event.compensation:
            self.undone[event.step] += 1
        else:
            assert event.step not in self.done
            self.done.add(event.step)
            self.completed.add(event.step)

    def TaskFailed(self, event):
        if event.then == "skip":
            self.given_up.add(event.step)

    def TaskCancelled(self, event):
        assert self.undoing
        assert not event.compensation

    def StepSkipped(self, event):
        assert self.undone[event.step] == self.owed(event.step)
        self.done.add(event.step)

    def LateResult(self, event):
        self.late[event.step] += not event.compensation

    def LateEnding(self, event):
        name = event.step
        all_have_begun = self.undo_starts[name] > 0 and self.enqueued[name] == self.owed(name)
        self.late[name] += not event.compensation and self.steps[name].undo_unfinished and all_have_begun

    def UndoStarted(self, event):
        assert not self.undoing
        self.undoing = True

    def RunReopened(self, event):
        self.ended = False

    def RunEnded(self, event):
        assert not self.holder
        assert (event.status == "completed") == (not self.undoing)
        assert self.undoing or self.done == set(self.steps)
        self.ended = True

    def check_settled(self):
        if self.ended:
            assert all(self.undone[name] == self.owed(name) for name in self.steps)


class Machine(RuleBasedStateMachine):
    run = None

    @initialize(steps=graphs())
    def start(self, steps):
        self.run, self.audit, self.audited, self.claims = Given(*steps), Audit(steps), 0, []

    def tasks(self, phase):
        return [task for task in self.run.state.open.values() if task.phase == phase]

    def take(self, task):
        self.run.send(ClaimTask(task.id, "worker", LEASE_S))
        self.claims.append((task.id, task.fence))
        return self.claims[-1]

    def sweep(self):
        for task in self.tasks("delayed"):
            self.run.send(WakeTask(task.id))
        for claim in self.claims:
            self.run.expire(claim)

    @precondition(lambda self: self.tasks("ready"))
    @rule(pick=picks, then=st.sampled_from(["hold", "complete", "complete", "fail"]))
    def claim(self, pick, then):
        ready = self.tasks("ready")
        claim = self.take(ready[pick % len(ready)])
        if then != "hold":
            getattr(self.run, then)(claim)

    @precondition(lambda self: self.claims)
    @rule(pick=picks, write=st.sampled_from(["one", "two", "fail", "permanent", "release"]))
    def write_with_any_claim_ever_made(self, pick, write):
        claim = self.claims[-1 - pick % len(self.claims)]
        with suppress(LeaseLost):
            if write == "release":
                self.run.release(claim)
            elif write in ("fail", "permanent"):
                self.run.fail(claim, permanent=write == "permanent")
            else:
                self.run.complete(claim, write)

    @rule(seconds=st.sampled_from([1, 5, 10, LEASE_S]), sweep=st.booleans())
    def wait(self, seconds, sweep):
        self.run.after(seconds)
        if sweep:
            self.sweep()

    @precondition(lambda self: len(self.claims) > 2)
    @rule()
    def cancel(self):
        with suppress(Refused):
            self.run.cancel()

    @invariant()
    def obeys_the_rules(self):
        for event, _ in self.run.history[self.audited :]:
            self.audit.read(event)
        self.audited = len(self.run.history)
        self.audit.check_settled()

    def teardown(self):
        """Once faults stop, the run ends or waits for a person, and its events alone give the same state."""
        if self.run is None:
            return
        while self.tasks("ready") or self.tasks("running") or self.tasks("delayed"):
            self.run.after(LEASE_S)
            self.sweep()
            while ready := self.tasks("ready"):
                self.run.complete(self.take(ready[0]))
        for claim in self.claims:
            with suppress(LeaseLost):
                self.run.complete(claim, "straggler")
            while ready := self.tasks("ready"):
                self.run.complete(self.take(ready[0]))
        self.obeys_the_rules()
        assert self.audit.ended or self.run.state.status == "escalated"
        replayed = RunState("run", self.run.state.graph)
        for event, at_us in self.run.history:
            evolve(replayed, type(event).model_validate_json(event.model_dump_json()), at_us)
        assert status_of_state(replayed) == status_of_state(self.run.state)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=300, stateful_step_count=40, derandomize=True, deadline=None)
