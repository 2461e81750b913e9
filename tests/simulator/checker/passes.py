"""Rules 15, 16 and 17: a later pass sees what the first saw, repeats nothing, and stops if it differs."""

from tests.simulator.checker.events import first


def a_later_pass_sees_the_same(history, expect):
    for task in history.tasks:
        reads, errors = {}, {}
        for claim in task.claims:
            if (execution := claim.execution) is None:
                continue
            for name, read in execution.reads.items():
                seen = name, read.value
                if name in reads:
                    expect(read.value == reads[name], "a read is replayed after a call", claim.start, seen)
                    continue
                if read.truth is not None:
                    expect(
                        read.value in read.truth, "a read is fresh until a call follows", claim.start, seen
                    )
                if first(claim.stored, after=read.ended):
                    reads[name] = read.value
            _check_errors(claim, errors, expect)


def _check_errors(claim, errors, expect):
    """`errors` has each caught error that a call has followed, with that call's event."""
    execution = claim.execution
    for name, (text, stored) in list(errors.items()):
        if _may_be_forgotten(claim.task, stored, claim.start):
            del errors[name]
        elif name in execution.caught or name in execution.made:
            is_same = name in execution.caught and execution.caught[name].text == text
            expect(is_same, "a caught error is replayed after a call", claim.start, text)
    for name, error in execution.caught.items():
        if stored := first(claim.stored, after=error.ended):
            errors.setdefault(name, (error.text, stored))


def _may_be_forgotten(task, stored, start):
    """A step that fails by itself may have failed for that error, unless it has waited since."""
    since = [event for event in task.events if stored.pos <= event.pos < start.pos]
    failed = first(
        [each for each in since if each.what in ("TaskFailed", "TaskDeferred") and not each.revoked]
    )
    return failed and (failed.pos < first(since, "WaitEnded").pos or first(since, "EscalationResolved"))


def a_later_pass_repeats_nothing(history, expect):
    for task in history.tasks:
        stored, made = set(), {"start": [], "send": []}
        for claim in task.claims:
            for event in claim.stored:
                call = event.call
                if call.kind not in ("wait", "spawn"):
                    expect((call.act, call.kind) not in stored, "each call is stored once", event, call)
                    stored.add((call.act, call.kind))
            for call in claim.execution.calls if claim.execution else ():
                if call.kind in made:
                    made[call.kind].append(call)
        if made["start"] or made["send"]:
            _check_requests(history, task, made, expect)


def _check_requests(history, task, made, expect):
    started, sent = history.requested(task, "start"), history.requested(task, "send")
    for call in made["start"]:
        ids = [event.stream.removeprefix("run:") for event in started]
        is_once = ids == [call.run] if call.is_through else len(ids) <= 1
        expect(is_once, "a step starts a run once", task.enqueued, ids)
    for call in made["send"]:
        expect(call.is_through <= len(sent) <= 1, "a step sends a signal once", task.enqueued, call)


def a_pass_that_differs_stops(history, expect):
    for task in history.tasks:
        recorded, ways = None, set()
        for claim in task.claims:
            if (execution := claim.execution) is None:
                continue
            if execution.way is not None:
                ways.add(execution.way)
                if recorded not in (None, execution.way):
                    _check_stopped(history, claim, recorded, expect)
                elif any(event.call.kind == "way" for event in claim.stored):
                    recorded = execution.way
            if claim.end.what == "TaskFailed" and claim.end.error["type"] == "StoredDataMismatch":
                is_unfit = "The payload of signal" in claim.end.error["message"]
                expect(
                    is_unfit or len(ways) > 1,
                    "only a pass that differs is stopped",
                    claim.end,
                    claim.end.error,
                )


def _check_stopped(history, claim, recorded, expect):
    execution, end = claim.execution, claim.end
    effects = claim.stored + [call for call in execution.calls if call.ran] + history.markers_claimed(claim)
    expect(not effects, "a pass that differs has no new effect", claim.start, execution)
    expect(
        end.what != "TaskCompleted" or claim.task.run.undo.pos < end.pos,
        "a pass that differs does not complete its step",
        end,
    )
    if (
        end.what == "TaskFailed"
        and execution.outcome == "mismatch"
        and not end.revoked
        and end.then != "stop"
    ):
        message, asked = end.error["message"], first(claim.task.events, "TaskEscalated", end.pos)
        is_shown = f"way {recorded}" in message and "but this pass" in message
        expect(
            asked.is_with(end) and asked.why == "mismatch" and (is_shown or "The payload" in message),
            "a pass that differs escalates with both sides shown",
            end,
            message,
        )
