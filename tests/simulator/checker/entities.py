"""Rules 26 and 27: an entity runs one handler at a time, in order, and a call that fails changes no state."""

from itertools import permutations

from tests.simulator.checker.events import first, micros


def _queue_of(history, key):
    """Pairs of the event that accepted a call, and its run."""
    events = history.streams.get(f"entity:till:{key}", ())
    return [(each, history.by_id[each.run]) for each in events if each.what == "EntityCalled"]


def _keys(history):
    return sorted({run.entity for run in history.runs if run.entity})


def handlers_run_one_at_a_time(history, expect):
    for key in _keys(history):
        queue = _queue_of(history, key)
        accepted = {run: event for event, run in queue}
        expect(len(accepted) == len(queue), "a call is queued once", first([each for each, _ in queue]))
        for number, (event, run) in enumerate(queue):
            if began := first(run.of_kind["TaskClaimed"]):
                is_alone = all(first(each.turns).pos < began.pos for _, each in queue[:number])
                expect(
                    is_alone and event.pos < began.pos,
                    "a handler begins once all earlier calls have ended",
                    began,
                )
            if run.start.delay and not run.undo.pos < event.pos:
                due = first(run.of_kind["TaskDue"])
                is_due = due.pos < event.pos and due.at >= run.start.at + micros(run.start.delay)
                expect(is_due, "a delayed call waits its time", event)
            elif not run.start.delay:
                expect(event.commit is run.start.commit, "a call is queued as it is accepted", run.start)
        calls = [each for each in history.calls("call entity") if each.key == key and each.outcome == "ok"]
        for call in calls:
            run = history.by_id.get(call.run)
            expect(run and run.start.pos <= call.ended, "an accepted call is in the log", None, call)
        for one, other in permutations([each for each in calls if not each.delay], 2):
            earlier, later = history.by_id[one.run], history.by_id[other.run]
            if one.ended < later.start.pos:
                expect(
                    accepted[earlier].pos < accepted[later].pos,
                    "calls are queued in the order of their acceptance",
                    later.start,
                )


def a_failed_handler_changes_no_state(history, expect):
    for key in _keys(history):
        # The runs that have changed the state, in the order of the queue, with the events that ended them.
        changes = [
            (run.id, first(run.turns)) for _, run in _queue_of(history, key) if _has_changed_state(run)
        ]
        for _, run in _queue_of(history, key):
            _check_handler(run, changes, expect)
        stored = [
            each for each in history.streams.get(f"entity:till:{key}", ()) if each.what == "EntityCallEnded"
        ]
        for call in history.calls("read state"):
            if call.key == key and call.outcome == "ok":
                least = [
                    run
                    for run, _ in changes
                    if any(each.run == run and each.pos <= call.began for each in stored)
                ]
                most = [run for run, end in changes if end.pos <= call.ended]
                is_true = len(call.answer) >= len(least) and call.answer == most[: len(call.answer)]
                expect(
                    is_true, "a reader sees the state that the completed calls have left", None, (call, most)
                )
        final = next(each for each in reversed(history.calls("read state")) if each.key == key)
        expect(
            final.answer == [run for run, _ in changes],
            "the last state holds each completed call once",
            None,
            final,
        )
    for call in history.calls("call entity"):
        if call.answer is not None:
            run = history.by_id[call.run]
            result = run.with_role("do")[0].passed.result
            expect(
                run.turns[0].status == "completed" and call.answer == result,
                "a caller gets its handler's result",
                run.start,
            )


def _has_changed_state(run):
    """A person who completes or skips a handler gives it no state."""
    end = first(run.turns)
    return end and end.status == "completed" and run.with_role("do")[0].result.what == "TaskCompleted"


def _check_handler(run, changes, expect):
    before = [each for each, end in changes if end.pos < first(run.of_kind["TaskClaimed"]).pos]
    for task in run.with_role("do")[:1]:
        for execution in task.passes:
            # One that has lost its claim may read a later state, but can store nothing.
            if execution.began < (claim := run.claims[execution.fence]).end.pos:
                detail = execution.state, before
                expect(
                    execution.state == before,
                    "a handler gets the state that the completed calls have left",
                    claim.start,
                    detail,
                )
