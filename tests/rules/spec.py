"""Given these commands, when this one, then those events. No database is involved."""

from orchestrator.durations import micros
from orchestrator.events.plan import ActionPlan, Plan, RetryPlan, StepPlan
from orchestrator.events.types import AskedQuestion, Failure
from orchestrator.rules.calls import CallStep
from orchestrator.rules.checkpoints import NO_TRACE, StoreCheckpoint
from orchestrator.rules.claims import ClaimTask, CompleteTask, ExpireClaim, ReleaseTask
from orchestrator.rules.failures import FailTask
from orchestrator.rules.graph import Graph
from orchestrator.rules.progress import CommitWork
from orchestrator.rules.run import CancelRun, StartRun
from orchestrator.rules.state import RunState
from orchestrator.rules.state_machine import decide, evolve, follow_up
from orchestrator.rules.waits import BeginWait, WakeTask

LEASE_S = 30
GRACE_S = 10
BOOM = Failure(type="Boom", message="boom")


def step(name, *after, attempts=3, delay=1, timeout=None, undo=True, undo_attempts=2, **fields):
    def action(max_attempts, timeout=None):
        retry = RetryPlan(
            max_attempts=max_attempts, initial_delay=delay, max_delay=3, backoff="exponential", jitter=False
        )
        return ActionPlan(queue="default", retry=retry, timeout=timeout)

    undo = action(undo_attempts) if undo else None
    return StepPlan(name=name, after=after, do=action(attempts, timeout), undo=undo, **fields)


class Given:
    """A started run. A method sends a command, and returns its events as "Type step" or "Type undo:step"."""

    def __init__(self, *steps, start=None, **plan):
        self.state = RunState(
            "run", Graph(Plan(saga="saga", version=1, grace=GRACE_S, steps=steps, **plan), "digest")
        )
        self.now_us = 1
        self.history = []
        self.claims = {}
        self.started = self.send(StartRun("saga", "seed", {"n": 1}, {}, **start or {}))

    def send(self, command):
        before = len(self.history)
        events = decide(self.state, command, self.now_us)
        while events:
            for event in events:
                evolve(self.state, event, self.now_us)
                self.history.append((event, self.now_us))
            events = follow_up(self.state, self.now_us)
        return [describe(event) for event, _ in self.history[before:]]

    def after(self, seconds):
        self.now_us += micros(seconds)
        return self

    def task(self, name):
        compensation, step = name.startswith("undo:"), name.removeprefix("undo:")
        tasks = self.state.tasks.values()
        return [task for task in tasks if (task.node.name, task.role == "undo") == (step, compensation)][-1]

    def claim(self, name):
        """Returns the claim, as (task, fence)."""
        task = self.task(name)
        self.send(ClaimTask(task.id, "worker", LEASE_S))
        self.claims[name] = task.id, task.fence
        return self.claims[name]

    def held(self, claim):
        """A claim, or by its task's name the current one, which is made if need be."""
        if not isinstance(claim, str):
            return claim
        return self.claims[claim] if self.task(claim).phase == "running" else self.claim(claim)

    def complete(self, claim, result=None, **how):
        return self.send(CompleteTask(*self.held(claim), result, **how))

    def call(self, claim, plan):
        """The call is recorded under its step's name."""
        return self.send(CallStep(*self.held(claim), plan.name, plan, {}, NO_TRACE))

    def wait(self, claim, kind, *calls):
        """The wait is recorded under its kind."""
        return self.send(BeginWait(*self.held(claim), kind, kind, calls=calls))

    def checkpoint(self, claim, name):
        return self.send(StoreCheckpoint(*self.held(claim), name, None))

    def ask(self, claim, name="question", approvers=None, **fields):
        """Returns the version of the event that has asked."""
        question = AskedQuestion(text="Go on?", answer_schema={}, approvers=approvers)
        self.send(BeginWait(*self.held(claim), name, "question", question=question, **fields))
        return max(each.wait.version for each in self.state.open.values() if each.wait)

    def commit(self, claim):
        return self.send(CommitWork(*self.held(claim), "commit 1", NO_TRACE))

    def fail(self, claim, **how):
        return self.send(FailTask(*self.held(claim), BOOM, **how))

    def release(self, claim):
        return self.send(ReleaseTask(*self.held(claim)))

    def expire(self, claim, renewed_us=None):
        return self.send(ExpireClaim(*self.held(claim), renewed_us))

    def lose(self, name):
        """Claim the task, and let its lease run out."""
        claim = self.claim(name)
        self.after(LEASE_S).expire(claim)
        return claim

    def wake(self, name):
        return self.send(WakeTask(self.task(name).id))

    def cancel(self, **fields):
        return self.send(CancelRun(**fields))


def given_workflow():
    return Given(step("main", undo=False), workflow=True)


def describe(event):
    name = type(event).__name__
    return f"{name} {'undo:' * event.compensation}{event.step}" if event.of_task else name
