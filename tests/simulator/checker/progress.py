"""Rules 18 and 19: attempts count since the last progress, and nothing new begins after a cancel."""

from tests.simulator.checker.events import NEVER, first, last
from tests.simulator.checker.history import FORWARD
from tests.simulator.checker.questions import attempts_used

_FREE_DEFERRALS = 3


def attempts_count_since_progress(history, expect):
    for task in history.tasks:
        allowed, deferred = task.action["attempts"], []
        for claim in task.claims:
            end = claim.end
            if end.what == "TaskDeferred":
                since = last(task.progress, end.pos)
                if sum(not since or since.pos < each.pos for each in deferred) >= _FREE_DEFERRALS:
                    expect(end.delay > 0, "a step that keeps deferring without progress is slowed", end)
                deferred.append(end)
            if end.what not in ("TaskFailed", "LeaseExpired"):
                continue
            sequel = first(task.all("TaskFailed", "TaskClaimed", "EscalationResolved"), after=end.pos - 1)
            is_retried = sequel.what == "TaskClaimed" or (
                sequel.what == "TaskFailed" and sequel.then == "retry"
            )
            if allowed == 1:
                expect(not is_retried, "one attempt means at most once", end)
            elif attempts_used(task, end.pos) >= allowed:
                expect(not is_retried, "attempts without progress run out", end)
            elif last(task.progress, end.pos) and sequel.what == "TaskFailed" and sequel.is_with(end):
                is_final = sequel.fault != "error" or sequel.then == "stop" or _is_unfit(sequel)
                expect(is_retried or is_final, "progress gives a task its attempts again", end)


def _is_unfit(failure):
    return failure.error["type"] == "StoredDataMismatch"


def nothing_begins_after_a_cancel(history, expect):
    for claim in history.claims:
        task, execution = claim.task, claim.execution
        undo = task.run.undo if task.role in FORWARD else NEVER
        stop = min(undo.pos, claim.end.pos)
        for call in execution.calls if execution else ():
            if call.began < stop:
                continue
            effects = [each for each in claim.stored if each.call is call and each.what != "WaitStarted"]
            if call.kind in ("start", "send"):
                effects += history.requested(task, call.kind, claim.start.fence)
            expect(not (call.ran or effects), "no call begins once its step must stop", claim.start, call)
        for event in (*claim.stored, *history.markers_claimed(claim)) if undo else ():
            if event.what in ("ChildSpawned", "MarkerClaimed") or event.call.kind in ("write", "open"):
                expect(event.pos < undo.pos, "the engine makes no write for a step that must stop", event)
