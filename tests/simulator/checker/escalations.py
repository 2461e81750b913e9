"""Rule 11, and the table of what a person may do."""

from tests.simulator.checker.events import first, last
from tests.simulator.checker.history import UNDONE
from tests.simulator.checker.queries import is_past_pivot


def escalations_wait_for_a_person(history, expect):
    for task in history.tasks:
        for event in task.all("TaskFailed"):
            if event.then == "escalate":
                expect(
                    first(task.events, "TaskEscalated", event.pos).is_with(event),
                    "a failure reaches the inbox",
                    event,
                )
        for event in task.all("TaskEscalated"):
            after = first(
                task.all("TaskClaimed", "TaskDue", "TaskCompleted", "EscalationResolved"), after=event.pos
            )
            expect(
                after.what in (None, "EscalationResolved"), "an escalated task waits for its answer", event
            )
    for run in history.runs:
        for event in run.of_kind["EscalationResolved"]:
            _check_answer(run, event, expect)
        for end in run.of_kind["RunEnded"]:
            _check_end(run, end, expect)
    for call in history.calls("resolve"):
        run = history.by_id[call.run]
        if call.outcome == "ok":
            expect(
                any(e.reason == call.mark for e in run.of_kind["EscalationResolved"]),
                "an answer is kept",
                run.start,
                call,
            )
        elif call.outcome == "Refused":
            expect(_may_be_refused(run, call), "an action that is open is not refused", run.start, call)


def _check_answer(run, answer, expect):
    asked, action = run.events[answer.escalation - 1], answer.action
    is_open = asked.what == "TaskEscalated" and asked.task == answer.task and _closing(run, asked) is answer
    expect(is_open, "an escalation is answered once", answer)
    if action == "compensate":
        expect(
            answer.role != "undo" and run.undo.is_with(answer),
            "`compensate` undoes the run, from a step only",
            answer,
        )
    elif action == "abandon":
        expect(run.status_before(answer.commit.last + 1) == "abandoned", "`abandon` ends the run", answer)


def _closing(run, asked):
    """The event that takes an escalation out of the inbox."""
    own = [
        each
        for each in run.events
        if each.task == asked.task and each.what in ("EscalationResolved", "TaskCancelled")
    ]
    if asked.task == 0:
        own = sorted([*own, *run.of_kind["UndoStarted"], *run.of_kind["RunEnded"]], key=lambda each: each.pos)
    return first(own, after=asked.pos)


def _may_be_refused(run, call):
    asked = run.events[call.escalation - 1]
    closing = _closing(run, asked)
    if closing.pos <= call.ended:
        return True
    if call.action == "compensate":
        moments = range(call.began, call.ended + 1)
        return asked.role in ("undo", "hook") or any(is_past_pivot(run, pos) for pos in moments)
    return (call.action, asked.role) in (("abandon", "hook"), ("complete", "deadline"))


def _check_end(run, end, expect):
    tasks = [task for task in run.tasks.values() if task.role != "hook" and task.enqueued.pos < end.pos]
    expect(all(task.closed.pos < end.pos for task in tasks), "a run ends only when its tasks have", end)
    expect(last(run.turns, end.pos).what != "RunEnded", "a run ends once, unless it is reopened", end)
    undos = [task for task in tasks if task.role == "undo"]
    if end.status in UNDONE:
        expect(all(task.result for task in undos), "an undone run has every undo done or attested", end)
    left_behind = (
        run.abandoned.pos < end.pos
        or not all(task.result for task in undos)
        or any(
            each.status == "abandoned" and each.pos < end.pos and _was_to_be_undone(task, child, end)
            for task in tasks
            for child in task.owned
            # One that is past its pivot was never to be undone, unless a compensation has dropped it.
            if not is_past_pivot(child, end.pos) or (task.role == "undo" and _was_dropped(task, child, end))
            for each in child.of_kind["RunEnded"]
        )
    )
    wanted = "abandoned" if left_behind else run.undo.outcome if run.undo.pos < end.pos else "completed"
    expect(end.status == wanted, "a run's status says what became of it", end, wanted)


def _was_dropped(task, child, end):
    return any(child.id in each.children and each.pos < end.pos for each in task.all("ChildrenDropped"))


def _was_to_be_undone(task, child, end):
    if _was_dropped(task, child, end):
        return True
    return task.role == "do" and min(task.run.undo.pos, task.given_up.pos) < end.pos
