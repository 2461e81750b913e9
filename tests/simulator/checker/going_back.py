"""Rules 7 to 10: failures, the undo, what is owed a compensation, and late results."""

from tests.simulator.checker.events import NEVER, first, last, micros
from tests.simulator.checker.history import FORWARD
from tests.simulator.checker.questions import (
    attempts_used,
    binds,
    is_compensated,
    is_overdue,
    is_past_pivot,
    is_undisturbed,
    is_undone,
    owes,
)


def failures_follow_their_policy(history, expect):
    for task in history.tasks:
        run = task.run
        for event in task.all("TaskFailed"):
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
    else:
        # A result that rests on an outdated fact fails as an error does.
        cause = "error" if failure.revoked else claim.execution.outcome.replace("returned", "error")
    if task.role in FORWARD and run.undo.pos < failure.pos:
        return "stop"
    if cause == "error" and attempts_used(task, failure.pos) < task.action["attempts"]:
        return "retry"
    if cause in ("mismatch", "loop") or task.role not in FORWARD:
        return "escalate"
    policy = policy_of(task)
    is_bound = is_past_pivot(run, failure.pos) if policy == "compensate" else binds(task, failure.pos)
    return "escalate" if is_bound else policy


def policy_of(task):
    """Nothing stands in for a fallback, or for a list of items."""
    policy = task.spec["on_failure"]
    has_no_stand_in = task.role == "fallback" or (task.role == "prepare" and task.spec["each"])
    return "compensate" if policy == "fallback" and has_no_stand_in else policy


def an_undo_stops_and_then_unwinds(history, expect):
    for run in history.runs:
        if run.spec["timeout"] is not None:
            _check_run_timeout(run, expect)
        if not run.undo:
            continue
        forward = run.with_role(*FORWARD)
        expect(
            len(run.of_kind["UndoStarted"]) == 1 and _has_cause(history, run), "an undo has a cause", run.undo
        )
        for task in forward:
            _check_stop(history, task, expect)
        for task in run.with_role("undo"):
            if (event := task.enqueued).pos > run.undo.pos:
                later = [each for name in run.followers(task.step) for each in run.of_step[name, "do"]]
                expect(
                    all(each.closed.pos < event.pos for each in forward),
                    "compensations wait for all steps to stop",
                    event,
                )
                if later:
                    expect(
                        all(is_undone(each, event.pos) for each in later),
                        "compensations go in reverse graph order",
                        event,
                    )
                expect(
                    _was_prompt(task, forward, later), "independent branches are undone side by side", event
                )
    for task in history.tasks:
        if task.role == "undo":
            is_cut_short = task.closed.what == "TaskCancelled" and not task.run.abandoned.is_with(task.closed)
            expect(not is_cut_short, "nothing interrupts a compensation", task.enqueued)


def _check_run_timeout(run, expect):
    since = first(run.of_kind["RunReleased"]) if run.start.gated else run.start
    timeout = micros(run.spec["timeout"])
    # None while it has passed and gone to a person, or has been taken away.
    deadline = since.at + micros(run.start.delay) + timeout
    for event in run.events:
        if event.pos > run.undo.pos:
            break
        if event.task == 0 and event.what == "EscalationResolved":
            deadline = event.at + timeout if event.action == "retry" else None
        elif deadline is not None and event.task == 0:
            expect(event.at >= deadline, "no run times out early", event)
            deadline = None
        elif (
            deadline is not None and event.what in ("TaskClaimed", "TaskCompleted") and event.role in FORWARD
        ):
            expect(event.commit.earliest_us < deadline, "a run's timeout comes before any later step", event)


def _has_cause(history, run):
    undo = run.undo
    if undo.task == 0:
        return run.spec["timeout"] is not None
    if undo.task is not None:
        failure = last(run.tasks[undo.task].all("TaskFailed"), undo.pos)
        return failure and failure.then in ("compensate", "escalate")
    asked = any(call.mark == undo.reason and call.run == run.id for call in history.calls("cancel"))
    told = run.parent and any(
        each.child == run.id and each.commit is undo.commit for each in run.parent.all("ChildTold")
    )
    return asked or told or (run.start.source or {}).get("auction")


def _check_stop(history, task, expect):
    run, undo = task.run, task.run.undo
    starts = [task.enqueued, *task.all("TaskClaimed", "ChildSpawned")]
    expect(last(starts).pos < undo.pos, "nothing new starts once a run is undone", last(starts))
    running = next((claim for claim in task.claims if claim.start.pos < undo.pos < claim.end.pos), None)
    if running is None:
        expect(task.closed.is_with(undo), "an undo ends waits and pending retries", task.enqueued)
        return
    end, grace = running.end, run.spec["grace"]
    expect(end and task.closed.is_with(end), "a step that has stopped is not tried again", running.start)
    # A worker looks at its claims with each heartbeat, three times in a lease.
    execution, told_by = running.execution, undo.commit.at + running.start.lease / 2 + 0.3
    if getattr(execution, "ended_at", 0) > told_by and is_undisturbed(
        history, execution.process, running.start.commit.began_at, told_by
    ):
        expect(execution.was_asked_to_stop, "a running step is asked to stop", running.start)
    if grace is not None:
        expect(
            not is_overdue(history, undo, grace, end),
            "a running step loses its claim after the grace",
            running.start,
        )
        if end.what == "TaskCancelled" and not run.abandoned.is_with(end):
            expect(end.at >= undo.at + micros(grace), "a running step has its whole grace period", end)


def _was_prompt(task, forward, later):
    """Whether its commit has something that it had to wait for. If not, it could have begun before."""
    run, undone = task.run, [*later, task.of]
    awaited = [
        *(run.undo, *run.of_kind["RunReleased"], *(each.closed for each in forward)),
        *(undo.closed for each in undone for undo in each.undos),
        *(claim.late for claim in task.of.claims),
        *(turn for each in undone for child in each.children for turn in child.turns),
    ]
    return any(event.commit is task.enqueued.commit for event in awaited)


def what_started_is_compensated(history, expect):
    for run in history.runs:
        for task in run.with_role("do"):
            own = [undo for undo in task.undos if undo.enqueued.undoes is None]
            for undo in own:
                is_owed = None in owes(task, 0) and len(own) == 1
                expect(is_owed, "only a step that has started is compensated, and once", undo.enqueued)
                _check_what_it_is_given(undo, task.result.result, expect)
            for undo in task.undos:
                has_reason = min(run.undo.pos, task.given_up.pos) < undo.enqueued.pos
                expect(has_reason, "a step that stands is not compensated", undo.enqueued)
            for end in run.of_kind["RunEnded"]:
                if None in owes(task, 0) and run.undo.pos < end.pos < run.abandoned.pos:
                    expect(
                        own and own[0].closed.pos < end.pos,
                        "every step that has started is compensated",
                        task.enqueued,
                    )


def _check_what_it_is_given(undo, subject, expect):
    task = undo.of
    keys = [claim.execution.key for claim in task.claims if claim.execution]
    stored = {event.name: event.value for event in task.all("Checkpointed")}
    for claim in undo.claims:
        if (execution := claim.execution) is None:
            continue
        expect(
            execution.subject == subject, "a compensation gets its result, or None", claim.start, execution
        )
        expect(execution.forward_key in keys or not keys, "a compensation gets its step's key", claim.start)
        if task.index is not None:
            expect(
                execution.item == task.run.items_of(task.step)[task.index],
                "a compensation gets its item",
                claim.start,
            )
        if stored:
            sees_all = all(execution.checkpoints.get(name) == value for name, value in stored.items())
            expect(sees_all, "a compensation can read its step's checkpoints", claim.start, execution)


def late_results_are_kept_and_undone(history, expect):
    for claim in history.claims:
        task, late, execution = claim.task, claim.late, claim.execution
        if execution is not None and execution.outcome == "returned":
            _check_it_is_kept(history, claim, expect)
        if not late:
            continue
        copies = [event for event in task.all("LateResult") if event.fence == late.fence]
        is_late = claim.end.pos < late.pos and claim.end.what != "TaskCompleted"
        expect(is_late and copies == [late], "a late result is from a lost claim, and is kept once", late)
        expect(execution and late.result == execution.value, "a late result is kept as it was given", late)
        if task.role == "do":
            _check_late_step(claim, expect)
    for run in history.runs:
        for event in run.of_kind["ResultDisputed"]:
            claim = run.claims[event.fence]
            expect(
                claim.late and claim.late.result != claim.task.result.result,
                "only a differing result is flagged",
                event,
            )


def _check_it_is_kept(history, claim, expect):
    execution, end = claim.execution, claim.end
    process = history.evidence.processes[execution.process]
    for call in execution.reports:
        if call.outcome in ("ok", "LeaseLost"):
            said = end.what == "TaskCompleted" if call.outcome == "ok" else claim.late.pos <= call.ended
            expect(said, "an agent is told whether its result was accepted", claim.start, call)
    if not (claim.start.outside or process.crashed or process.has_given_up_results):
        rests_on_old_fact = end.what == "TaskFailed" and end.error["type"] == "Conflict"
        is_kept = end.what == "TaskCompleted" or claim.late or rests_on_old_fact
        expect(is_kept, "a live worker's result is in the log", claim.start, execution)


def _check_late_step(claim, expect):
    task, run, late = claim.task, claim.task.run, claim.late
    undos = [undo for undo in task.undos if undo.enqueued.undoes == late.fence]
    for undo in undos:
        _check_what_it_is_given(undo, late.result, expect)
    is_undone_for_good = task.given_up or run.undo
    if task.spec["undo"] and is_undone_for_good and not run.abandoned:
        undone_at = min(task.given_up.pos, run.undo.pos)
        if undone_at < late.pos and run.status_before(late.pos):
            expect(
                first(run.turns, "RunReopened", late.pos).is_with(late),
                "a late result reopens an undone run",
                late,
            )
        end = first(run.turns, "RunEnded", max(late.pos, undone_at))
        if end:
            expect(
                len(undos) == 1 and undos[0].closed.pos < end.pos,
                "a late result gets a compensation of its own",
                late,
            )
    if task.result and not is_undone_for_good and run.status_before(NEVER.pos) == "completed":
        flagged = any(event.fence == late.fence for event in task.all("ResultDisputed"))
        expect(
            flagged == (late.result != task.result.result),
            "a completed run flags a late result that differs",
            late,
        )
