"""Rules 24 and 25: a function that runs again repeats no call, and gets the answers that it got before."""

from collections import Counter, defaultdict
from itertools import combinations, pairwise

from tests.simulator.checker.called_work import (
    causes_of,
    condemned_by,
    is_committed,
    is_exempt,
    is_undone,
    passed_value,
    waits_of,
)
from tests.simulator.checker.events import first, last


def no_finished_call_is_repeated(history, expect):
    for task in history.tasks:
        for earlier, later in combinations(task.calls, 2):
            if earlier.operation == later.operation:
                _check_repeat(task, earlier, later, expect)
        for earlier, later in combinations(task.children, 2):
            if earlier.spawned.name == later.spawned.name:
                is_over = earlier.undo.pos < later.spawned.pos and _failed_between(
                    task, earlier.spawned, later.spawned
                )
                expect(is_over, "a child is started again only by a retry, once it is undone", later.spawned)
        updates = [each.labels["stage"] for each in task.all("LabelsSet")]
        updates += [each.value["at"] for each in task.all("ValuePublished")]
        if updates and not _own_failures(task):
            expect(len(updates) == len({*updates}), "a label or a value is set once", task.enqueued, updates)
        if task.caller is not None and task.result:
            is_over = all(claim.start.pos < task.result.pos for claim in task.claims)
            expect(is_over, "a call that has completed does not run again", task.result)
    marks = Counter(run.start.input for run in history.runs if run.entity)
    for run in history.runs:
        if run.entity:
            expect(marks[run.start.input] == 1, "a function calls an entity once", run.start)


def _check_repeat(task, earlier, later, expect):
    again = later.enqueued
    expect(_failed_between(task, earlier.enqueued, again), "only a retry makes a call again", again)
    if earlier.enqueued.arguments == again.arguments:
        is_gone = condemned_by(earlier).pos < again.pos and not is_committed(earlier)
        expect(is_gone, "a call that stands is not made again", again)
        expect(
            not is_gone or is_undone(earlier, again.pos), "a call is undone before it is made again", again
        )


def _own_failures(task):
    """After one of these, the function may take another path."""
    failures = [each for each in task.all("TaskFailed") if not each.revoked]
    return [each for each in failures if each.error["type"] != "StoredDataMismatch"] + task.all(
        "TaskDeferred"
    )


def _failed_between(task, earlier, later):
    return any(earlier.pos < each.pos < later.pos for each in _own_failures(task))


def each_pass_gets_the_same_answers(history, expect):
    for task in history.tasks:
        shown = [(call.enqueued, call.enqueued.arguments["seen"]) for call in task.calls]
        shown += [(each, each.value["seen"]) for each in task.all("ValuePublished")]
        if task.result.what == "TaskCompleted" and not task.run.undo.pos < task.result.pos:
            shown += [(task.result, each.seen) for each in task.passes if _has_completed(task, each)]
        by_operation = defaultdict(list)
        for event, seen in sorted(shown, key=lambda each: each[0].pos):
            for operation, answer in seen.items():
                by_operation[operation].append((event, answer))
        for operation, answers in by_operation.items():
            for (earlier, before), (later, answer) in pairwise(answers):
                if not _failed_between(task, earlier, later):
                    detail = operation, before, answer
                    expect(
                        answer == before,
                        "a function never acts on two answers to one question",
                        later,
                        detail,
                    )
            _check_answer(task, operation, *answers[-1], expect)
        for failure in _own_failures(task):
            _check_redone(task, failure, expect)
        ways = {way for each in task.passes for way in each.ways}
        for event in task.all("TaskFailed"):
            if event.error["type"] == "StoredDataMismatch":
                has_differed = len(ways) > len(dict(ways))
                expect(has_differed, "only a function that differs is stopped", event, event.error["message"])
                asked = first(task.events, "TaskEscalated", event.pos)
                expect(
                    event.then == "stop" or asked.is_with(event), "a function that differs escalates", event
                )


def _check_redone(task, failure, expect):
    """An error that leaves a scope undoes its calls, so the retry must not get their results."""
    scopes = [begun for begun, _ in waits_of(task, "undo")]
    left = [last([each for each in scopes if each.name == name], failure.pos) for name in failure.forgets]
    for call in task.calls:
        if any(each in causes_of(call) for each in left) and not (is_committed(call) or is_exempt(call)):
            later = [each.enqueued for each in task.calls if each.enqueued.pos > failure.pos]
            for event in later:
                answer = event.arguments["seen"].get(call.operation)
                is_fresh = not call.result or answer != call.result.result
                expect(is_fresh, "a retry does not get the result of a call that its scope has undone", event)


def _has_completed(task, execution):
    return execution.outcome == "returned" and execution.last_fence == task.result.fence


def _check_answer(task, operation, event, answer, expect):
    calls = [each for each in task.calls if each.operation == operation]
    if calls and answer == "StepFailed":
        has_failed = any(condemned_by(each).pos < event.pos for each in calls)
        expect(has_failed, "a call raises only if it has failed or been undone", event, operation)
    elif calls:
        is_stored = any(each.passed.pos < event.pos and passed_value(each) == answer for each in calls)
        expect(is_stored, "a call returns its recorded result", event, (operation, answer))
    elif operation.startswith("start") and isinstance(answer, dict) and "winner" in answer:
        _check_winner(task, operation, event, answer, expect)


def _check_winner(task, operation, event, answer, expect):
    [members] = {
        tuple(each["name"] for each in note.operation["members"])
        for execution in task.passes
        for note in execution.operations
        if note.operation["name"] == operation
    }
    calls = {each.operation: each for each in task.calls if each.operation in members}
    if (winner := calls.get(answer["winner"])) and answer["value"] != "failed" and not _own_failures(task):
        is_first = all(each.passed.pos >= winner.passed.pos for each in calls.values())
        expect(is_first and passed_value(winner) == answer["value"], "`select` names the first to end", event)
