"""Rule 21: `compensated` and `cancelled` are true, judged by when the user's code really ran."""

from tests.simulator.checker.events import NEVER, first
from tests.simulator.checker.history import UNDONE


def what_ran_late_is_undone_again(history, expect):
    for task in history.tasks:
        if task.role != "do" or not task.spec["undo"]:
            continue
        writes = [each for undo in task.undos for claim in undo.claims for each in claim.stored]
        acts = [each.call.act for each in writes if each.call.kind in ("transaction", "write")]
        if acts and len(task.undos) > 1:
            expect(len(acts) == len({*acts}), "a step's compensations make each write once", task.enqueued)
        if task.run.status_before(NEVER.pos) in UNDONE and task.spec["undo"]["unfinished"]:
            for claim in task.claims:
                if _is_known(history, claim):
                    _check_undone(claim, expect)


def _is_known(history, claim):
    """Whether the end of its code has reached the engine, or should have."""
    if (execution := claim.execution) is None or execution.outcome is None:
        return False
    if claim.start.outside:
        return any(call.outcome in ("ok", "LeaseLost") for call in execution.reports)
    process = history.evidence.processes[execution.process]
    return not (process.crashed or process.has_given_up_results)


def _check_undone(claim, expect):
    execution, undos = claim.execution, claim.task.undos
    begun = [first([each.start for each in undo.claims if each.end.what != "TaskReleased"]) for undo in undos]
    expect(
        any(start and start.pos > execution.ended for start in begun),
        "a compensation begins after the last of its step's code",
        claim.start,
        execution,
    )
    stored = {event.name for event in claim.stored}
    refused = {
        name: value for name, value in execution.made.items() if name == "checkpoint" and name not in stored
    }
    if refused and execution.error == "LeaseLost":
        shown = [each.execution.checkpoints for undo in undos for each in undo.claims if each.execution]
        is_run = all(any(each.execution for each in undo.claims) for undo in undos)
        expect(
            any(refused.items() <= each.items() for each in shown) or not is_run,
            "a compensation is shown a checkpoint that came too late",
            claim.start,
            refused,
        )
