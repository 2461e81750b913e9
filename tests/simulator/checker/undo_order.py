"""Rules 22 and 23: the order in which calls are undone, and the work that is never undone."""

from itertools import combinations

from tests.simulator.checker.called_work import (
    beginning_of,
    causes_of,
    commits_of,
    completion_of,
    condemned_by,
    has_pivot,
    is_child,
    is_committed,
    is_undone,
    undo_of,
    waits_of,
    work_of,
)
from tests.simulator.checker.events import NEVER, first


def calls_are_undone_in_reverse_order(history, expect):
    for task in history.tasks:
        started = work_of(task)
        if started and task.role == "do" and (undo := undo_of(task)):
            is_last = all(is_undone(each, undo.pos) for each in started)
            expect(is_last, "a step is compensated after all that it has started", undo)
        for earlier, later in combinations(started, 2):
            if (cause := condemned_by(earlier)) and cause in causes_of(later):
                _check_pair(task, earlier, later, cause, expect)
        if started and task.role == "do" and task.caller is None:
            _check_graph(task, started, expect)


def _check_pair(task, earlier, later, cause, expect):
    undo, began = undo_of(earlier), beginning_of(later)
    if undo and _seen_to_end(task, earlier).pos < began.pos:
        expect(is_undone(later, undo.pos), "a call is undone after those that began once it had ended", undo)
    if is_child(earlier) or is_child(later) or not (undo and undo_of(later)):
        return
    ends = [event for each in task.calls for event in (each.closed, each.passed, *causes_of(each))]
    ends += [undo.closed for each in task.calls for undo in each.undos]
    ends += [ended for _, ended in waits_of(task, "gather", "first", "select", "undo")]
    have_overlapped = not any(earlier.enqueued.pos < each.pos < began.pos for each in ends)
    are_simple = all(
        each.result.pos < cause.pos and not work_of(each) and causes_of(each) == [cause]
        for each in (earlier, later)
    )
    if have_overlapped and are_simple and not task.children:
        expect(undo.commit is undo_of(later).commit, "calls that overlapped are undone side by side", undo)


def _seen_to_end(task, work):
    """A child is seen to end only by a wait for it."""
    if not is_child(work):
        return work.passed
    waits = [ended for begun, ended in waits_of(task, "gather") if work.id in begun.children]
    return first([each for each in waits if each.what == "WaitEnded" and each.outcome == "completed"])


def _check_graph(task, started, expect):
    run = task.run
    later = [each for name in run.followers(task.step) for each in run.of_step[name, "do"]]
    for work in started if later else ():
        if condemned_by(work) is run.undo and (undo := undo_of(work)):
            is_in_turn = all(is_undone(each, undo.pos) for each in later)
            expect(is_in_turn, "the calls of a graph's step are undone after the steps that follow it", undo)


def committed_work_is_never_undone(history, expect):
    for task in history.tasks:
        for work in [*work_of(task), *[task] * (task.role == "do" and task.caller is None)]:
            if is_committed(work) and condemned_by(work):
                has_undo = undo_of(work) if is_child(work) else work.undos
                expect(not has_undo, "what had completed before a commit is not undone", completion_of(work))
        for execution in task.passes:
            _check_commits(task, execution, expect)
        if task.role == "do" and task.spec["pivot"] and task.is_forward and task.result:
            expect(not task.undos, "a pivot that has completed is not compensated", task.result)
            if task.run.undo:
                is_final = any(
                    task.result.pos < each.pos < task.run.undo.pos for each in commits_of(task.run)
                )
                expect(is_final, "only a commit lets a run be undone after its pivot", task.run.undo)
    for run in history.runs:
        for event in run.of_kind["TaskEscalated"]:
            if event.why == "pivot":
                expect(has_pivot(run), "only a pivot holds an undo back", event)


def _check_commits(task, execution, expect):
    """By the function's own notes, so that a commit which a retry has skipped is noticed."""
    returned = []
    for note in execution.operations:
        if note.operation["op"] == "call" and note.error is None and not note.is_started:
            returned.append(note)
        elif note.operation["op"] == "commit" and execution.may_commit and note.ended < NEVER.pos:
            for name in (each.operation["name"] for each in returned if each.ended <= note.began):
                calls = [
                    each for each in task.calls if each.operation == name and each.enqueued.pos <= note.ended
                ]
                if calls and calls[-1].result and task.run.claims[note.last_fence].end.pos > note.ended:
                    commit = first(task.run.of_kind["WorkCommitted"], after=calls[-1].result.pos)
                    expect(
                        commit.pos <= note.ended,
                        "`commit` covers the calls that have returned",
                        calls[-1].result,
                    )
