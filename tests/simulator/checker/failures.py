"""Rule 7: what follows from a failure."""

from tests.simulator.checker.events import first
from tests.simulator.checker.history import FORWARD
from tests.simulator.checker.queries import (
    attempts_used,
    binds,
    is_compensated,
    is_past_pivot,
)


def failures_follow_their_policy(history, expect):
    for task in history.tasks:
        run = task.run
        for event in task.all("TaskFailed"):
            if event.fence and not event.revoked:
                has_run = run.claims[event.fence].execution is not None
                expect(has_run, "an attempt fails only by its own code", event, event.error)
                if not has_run:
                    continue
            wanted = called_for(task, event)
            expect(event.then == wanted, "a failure leads to what its step's policy says", event, wanted)
            if event.then == "compensate":
                expect(run.undo.is_with(event), "a failure for good undoes the run at once", event)
        for event in task.all("LeaseExpired"):
            if attempts_used(task, event.pos) >= task.action["attempts"]:
                expect(
                    first(task.all("TaskFailed", "TaskCancelled"), after=event.pos).is_with(event),
                    "the last attempt's expiry is a failure",
                    event,
                )
        stand_ins = [each.enqueued for each in run.of_step[task.step, "fallback"] if each.of is task]
        for event in (*task.all("StepSkipped"), *stand_ins):
            has_reason = task.given_up.pos < event.pos or task.result.result is False
            expect(has_reason, "only a failure or `when` skips or replaces a step", event)
            expect(
                is_compensated(task, event.pos),
                "a failed step is compensated before it is passed over",
                event,
            )
        for claim in task.claims if task.role == "undo" else ():
            subject = getattr(claim.execution, "subject", None)
            expect("stand-in" not in str(subject), "a fallback's value reaches no compensation", claim.start)


def called_for(task, failure):
    """From what the code really raised, and not from the engine's word for it."""
    run, claim = task.run, task.run.claims.get(failure.fence)
    if claim is None:
        cause = failure.fault
    elif failure.revoked:
        cause = "error"
    else:
        cause = _why_refused(claim) if claim.execution.outcome == "returned" else claim.execution.outcome
    if task.role in FORWARD and run.undo.pos < failure.pos:
        return "stop"
    if cause == "error" and attempts_used(task, failure.pos) < task.action["attempts"]:
        return "retry"
    if cause in ("mismatch", "loop") or task.role not in FORWARD:
        return "escalate"
    policy = policy_of(task)
    is_bound = is_past_pivot(run, failure.pos) if policy == "compensate" else binds(task, failure.pos)
    return "escalate" if is_bound else policy


def _why_refused(claim):
    """Of a result. One that rests on an outdated fact is an error, unless a retry must read the same."""
    if claim.end.error["type"] == "StoredDataMismatch":
        return "mismatch"
    is_stored = any(
        read.is_of_fact
        and read.value == claim.execution.expected["count"]
        and first(each.stored, after=read.ended)
        for each in claim.task.claims
        if each.execution and each.start.pos <= claim.start.pos
        for read in each.execution.reads.values()
    )
    return "outdated" if is_stored else "error"


def policy_of(task):
    """Nothing stands in for a fallback, or for a list of items."""
    policy = task.spec["on_failure"]
    has_no_stand_in = task.role == "fallback" or (task.role == "prepare" and task.spec["each"])
    return "compensate" if policy == "fallback" and has_no_stand_in else policy
