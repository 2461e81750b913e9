"""Rule 8: an undo stops all forward work, and then unwinds in order."""

from tests.simulator.checker.events import first, last, micros
from tests.simulator.checker.history import FORWARD
from tests.simulator.checker.queries import (
    is_overdue,
    is_undisturbed,
    is_undone,
)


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
        *(event for claim in task.of.claims for event in (claim.late, claim.ending)),
        *(turn for each in undone for child in each.children for turn in child.turns),
    ]
    return any(event.commit is task.enqueued.commit for event in awaited)
