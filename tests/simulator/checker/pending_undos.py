"""Rules 9 and 10: what is owed a compensation, late results too."""

from tests.simulator.checker.events import NEVER, first
from tests.simulator.checker.queries import (
    owes,
)

_READABLE = ("checkpoint", "transaction", "write", "way")


def what_started_is_compensated(history, expect):
    for run in history.runs:
        for task in run.with_role("do"):
            own = [undo for undo in task.undos if undo.enqueued.undoes is None]
            for undo in own:
                is_owed = None in owes(task, 0) and len(own) == 1
                expect(is_owed, "only a step that has started is compensated, and once", undo.enqueued)
                _check_what_it_is_given(undo, task.result.result, expect)
            for undo in task.undos:
                fence = undo.enqueued.undoes
                if fence is not None and not run.claims[fence].late:
                    is_owed = fence in owes(task, undo.enqueued.pos)
                    expect(is_owed, "a late ending is compensated only where it must be", undo.enqueued)
                    _check_what_it_is_given(undo, None, expect)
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
    stored = {each.name: each.value for each in task.all("Checkpointed") if each.call.kind in _READABLE}
    if late := task.run.claims.get(undo.enqueued.undoes):
        stored |= (late.late or late.ending).checkpoints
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
        # It rests on an old fact, or its pass has left out a call.
        is_refused = end.what == "TaskFailed" and end.error["type"] in ("Conflict", "StoredDataMismatch")
        is_kept = end.what == "TaskCompleted" or claim.late or is_refused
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
