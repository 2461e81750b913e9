"""Rules 18 and 19: attempts count since the last progress, and nothing new begins after a cancel."""

from tests.simulator.checker.events import NEVER, first, last
from tests.simulator.checker.history import FORWARD
from tests.simulator.checker.queries import attempts_used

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
    for task in history.tasks:
        undo, in_time = task.run.undo if task.role in FORWARD else NEVER, []
        kinds = set()
        for claim in task.claims:
            for call in claim.execution.calls if claim.execution else ():
                kinds.add(call.kind)
                if call.began < min(undo.pos, claim.end.pos):
                    in_time.append(call)
                    continue
                effects = [each for each in claim.stored if each.call is call and each.what != "WaitStarted"]
                expect(not (call.ran or effects), "no call begins once its step must stop", claim.start, call)
        for kind in sorted(kinds & {"start", "send"}):
            for event in history.requested(task, kind):
                is_begun = any(call.kind == kind and call.began < event.pos <= call.ended for call in in_time)
                expect(is_begun, "a start or a signal was begun before its step had to stop", event)
        for event in _writes_of(history, task) if undo else ():
            expect(event.pos < undo.pos, "the engine makes no write for a step that must stop", event)


def _writes_of(history, task):
    facts = (event for events in history.named("fact:").values() for event in events)
    return [
        *(event for event in facts if (event.run, event.task) == (task.run.id, task.id)),
        *(event for claim in task.claims for event in history.markers_claimed(claim)),
        *task.all("ChildSpawned"),
    ]
