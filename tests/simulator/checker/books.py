"""Rule 28: the books balance. All that was to be undone has been, and nothing else."""

from tests.simulator.checker.called_work import (
    beginning_of,
    completion_of,
    condemned_by,
    is_child,
    is_committed,
    is_exempt,
    is_undone,
    lost_at,
    undo_of,
    work_of,
)
from tests.simulator.checker.events import NEVER, first, last
from tests.simulator.checker.history import UNDONE
from tests.simulator.checker.queries import owes

_TOLD_TO_END = ("suspended", "cancelled")


def the_books_balance(history, expect):
    owners = {}
    for task in history.tasks:
        for key in {each.key for each in task.passes}:
            expect(
                owners.setdefault(key, task) is task and task.passes[0].key == key,
                "each call has a key of its own",
                task.enqueued,
            )
        if task.role == "do":
            _check_step(history, task, expect)
        for work in work_of(task):
            _check_work(task, work, expect)
        for execution in task.passes:
            _check_what_code_saw(task, execution, expect)
        for child in task.children:
            if child not in task.owned:
                told = [each for each in task.all("ChildTold") if each.child == child.id]
                expect(not told, "a detached child is never stopped or undone", child.spawned)
    for run in history.runs:
        for end in run.of_kind["RunEnded"]:
            tasks = [
                each for each in run.tasks.values() if each.enqueued.pos < end.pos and not each.is_of_hook
            ]
            expect(
                all(each.closed.pos < end.pos for each in tasks), "a run ends only when its calls have", end
            )
            if end.status in UNDONE:
                since = max((each.pos for each in run.of_kind["RunContinued"]), default=0)
                undos = [each for each in tasks if each.role == "undo" and each.enqueued.pos > since]
                expect(
                    all(each.result for each in undos),
                    "an undone run has compensated all that it had to",
                    end,
                )


def _check_step(history, task, expect):
    run, cause = task.run, condemned_by(task)
    own = [each for each in task.undos if each.enqueued.undoes is None]
    for undo in task.undos:
        expect(cause.pos < undo.enqueued.pos, "a call that stands is not compensated", undo.enqueued)
        expect(
            len(own) <= 1 and undo.enqueued.undoes in owes(task, NEVER.pos),
            "a call is compensated once, and only if it began",
            undo.enqueued,
        )
        late = run.claims.get(undo.enqueued.undoes)
        wanted = (late.late if late else task.result).result, task.enqueued.arguments
        for execution in undo.passes:
            given = execution.subject, getattr(execution, "arguments", None)
            has_key = all(each.key == execution.forward_key for each in task.passes)
            expect(
                given == wanted and has_key,
                "a compensation gets its call's result, arguments and key",
                undo.enqueued,
                (given, wanted),
            )
    is_due = cause and not (is_committed(task) or is_exempt(task) or run.abandoned)
    if not (is_due and task.spec["undo"] and _is_at_rest(run)):
        return
    begun = [
        first([each.start for each in undo.claims if each.end.what != "TaskReleased"]) for undo in task.undos
    ]
    for execution in task.passes:
        if _is_known(history, task, execution) and (
            task.spec["undo"]["unfinished"] or _has_given_result(run, execution)
        ):
            # A function that waits is told only afterwards that its pass has ended.
            was_waiting = execution.outcome in _TOLD_TO_END and execution.operations
            ended = execution.operations[-1].began if was_waiting else execution.ended
            is_after = any(each and each.pos > ended for each in begun)
            expect(
                is_after,
                "each effect of an undone call is followed by a compensation",
                task.enqueued,
                execution.fence,
            )


def _has_given_result(run, execution):
    claim = run.claims[execution.last_fence]
    return claim.late or claim.end.what == "TaskCompleted"


def _is_at_rest(run):
    return run.status_before(NEVER.pos) and all(each.closed for each in run.tasks.values())


def _is_known(history, task, execution):
    """Whether the end of its code has reached the engine, or should have."""
    process = history.evidence.processes[execution.process]
    if execution.outcome is None or process.crashed or process.has_given_up_results:
        return False
    claim = task.run.claims[execution.last_fence]
    if execution.outcome in _TOLD_TO_END and claim.end.what == "WaitStarted":
        return False
    return not (execution.outcome == "returned" and claim.end.what == "TaskFailed" and not claim.end.revoked)


def _check_work(task, work, expect):
    run, cause = task.run, condemned_by(work)
    if is_child(work) and (undo := undo_of(work)):
        expect(cause.pos < undo.pos, "a child that stands is not undone", undo)
    end = first([each for each in run.events if each.what in ("RunEnded", "RunContinued")], after=cause.pos)
    if end.pos < run.abandoned.pos and not task.is_of_hook:
        expect(
            is_undone(work, end.pos),
            "all that was to be undone is, before the run ends or continues",
            end,
            beginning_of(work).seq,
        )
    if lost_at(work).pos < task.result.pos < NEVER.pos and not (is_committed(work) or is_exempt(work)):
        has_failed = not completion_of(work) and (work.turns if is_child(work) else work.given_up)
        expect(
            cause.pos < task.result.pos or has_failed,
            "a call that has lost a race is undone",
            task.result,
            beginning_of(work).seq,
        )
    if not is_child(work) and cause and not is_exempt(work):
        late = last([each.start for each in work.claims])
        expect(not late or late.pos < cause.pos, "a call does not begin once it is to be undone", late)


def _check_what_code_saw(task, execution, expect):
    """By the function's own notes, so that a call which the engine has left out of a scope is noticed."""
    for note in execution.operations:
        name, kind = note.operation["name"], note.operation["op"]
        if (
            note.error is None
            or note.was_cancelled
            or condemned_by(task).pos <= note.ended
            or task.closed.pos <= note.ended
        ):
            continue
        if kind == "scope":
            inside = {each.operation["name"] for each in execution.operations if name in each.scopes}
            for work in work_of(task):
                begun = beginning_of(work)
                if begun.pos <= note.ended and (begun.name if is_child(work) else work.operation) in inside:
                    is_held = task.run.claims[note.last_fence].end.pos > note.ended
                    expect(
                        is_undone(work, note.ended + 1) or not is_held,
                        "an error leaves a scope only once its block is undone",
                        begun,
                        name,
                    )
        elif kind == "call" and note.error == "StepFailed":
            calls = [
                each for each in task.calls if each.operation == name and each.enqueued.pos <= note.ended
            ]
            is_over = any(is_undone(each, note.ended + 1) for each in calls)
            expect(is_over, "a failed call is undone before its caller hears of it", task.enqueued, name)
