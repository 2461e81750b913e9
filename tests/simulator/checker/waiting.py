"""Rule 14: waits, signals and decisions."""

from collections import defaultdict

from tests.simulator.checker.events import NEVER, first, last, micros
from tests.simulator.checker.queries import is_overdue, is_undisturbed

_CLOSES = ("DecisionMade", "DecisionEscalated", "DecisionOverridden", "DecisionResolved", "DecisionWithdrawn")


def a_wait_has_one_outcome(history, expect):
    for run in history.runs:
        payloads = _check_signals(run, expect)
        for task in run.tasks.values():
            for begun in task.all("WaitStarted"):
                _check_wait(history, task, begun, payloads, expect)
            for ended in task.all("WaitEnded"):
                before = last(task.all("WaitStarted", "WaitEnded", "TaskCancelled"), ended.pos)
                expect(
                    before.what == "WaitStarted" and before.name == ended.name,
                    "a wait has one outcome",
                    ended,
                )
    for call in history.calls("signal"):
        if call.outcome == "ok":
            run = history.by_id[call.run]
            is_kept = any(
                each.actor == call.mark
                or (call.id and (each.name, each.id, each.payload) == (call.name, call.id, call.payload))
                for each in run.of_kind["SignalReceived"]
            )
            expect(is_kept, "an accepted signal is in the log", run.start, call)
    for name, events in history.named("decision:").items():
        _check_decision(history, name, events, expect)


def _check_signals(run, expect):
    """Gives the payload that each signalled wait is due, by the position of its end."""
    buffered, waiting, ids, payloads = defaultdict(list), {}, set(), {}
    events = run.events if run.of_kind["SignalReceived"] or run.of_kind["WaitStarted"] else []
    for event, following in zip(events, [*events[1:], NEVER], strict=False):
        if event.what == "SignalReceived":
            buffered[event.name].append(event.payload)
            if run.undo.pos < event.pos:
                expect(
                    event.name in waiting.values(), "an undone run takes only a signal that it awaits", event
                )
            if event.id is not None:
                expect((event.name, event.id) not in ids, "a signal is counted once by its id", event)
                ids.add((event.name, event.id))
        elif event.what == "WaitStarted" and event.signal:
            waiting[event.task] = event.signal
        elif event.what in ("WaitEnded", "TaskCancelled") and event.task in waiting:
            queue = buffered[waiting.pop(event.task)]
            if event.what == "WaitEnded" and event.outcome == "signalled":
                expect(queue, "a signal is consumed once", event)
                payloads[event.pos] = queue.pop(0) if queue else None
        elif event.what == "RunSnapshot":
            buffered.clear()
        if waiting and following.commit is not event.commit:
            expect(
                not any(buffered[name] for name in waiting.values()),
                "no wait misses a buffered signal",
                event,
            )
    return payloads


def _check_wait(history, task, begun, payloads, expect):
    ended = first(task.all("WaitEnded", "TaskCancelled"), after=begun.pos)
    held = first(task.all("TaskClaimed", "LeaseExpired"), after=begun.pos)
    expect(not held or ended.pos < held.pos, "a wait holds no claim", begun)
    earlier = last([each for each in task.all("WaitEnded") if each.name == begun.name], begun.pos)
    if earlier:
        retry = first(task.all("EscalationResolved"), after=earlier.pos)
        expect(retry.pos < begun.pos, "only a person's retry makes a wait anew", begun)
    due = NEVER.at if begun.seconds is None else begun.at + micros(begun.seconds)
    if begun.seconds is not None:
        expect(not is_overdue(history, begun, begun.seconds, ended), "a wait ends when its time is up", begun)
    if ended.what != "WaitEnded":
        return
    if ended.outcome in ("elapsed", "timed_out"):
        expect(ended.at >= due, "no wait runs out early", ended)
    wanted = _outcome_of(history, begun, ended, due, payloads, expect)
    until = first([each for each in task.all("WaitStarted") if each.name == begun.name], after=ended.pos).pos
    name = ("own " if task.role != "do" else "") + "children" if begun.children else begun.name
    for claim in task.claims:
        if ended.pos < claim.start.pos < until and name in getattr(claim.execution, "got", ()):
            got = claim.execution.got[name]
            # Children that are spawned again are waited for under another name.
            if not (
                begun.children
                and first(task.all("EscalationResolved"), after=ended.pos).pos < claim.start.pos
            ):
                expect(got == wanted, "every pass gets the wait's outcome", claim.start, (got, wanted))


def _outcome_of(history, begun, ended, due, payloads, expect):
    """What the step must be given for it."""
    if begun.kind == "fact":
        written = history.streams.get(f"fact:{begun.topic}", [])[begun.after_version :]
        if ended.outcome == "met":
            is_there = any(each.seq == ended.version and each.pos < ended.pos for each in written)
            expect(is_there, "a wait for a fact is met by a later version", ended)
            return ended.version
        came = first(written)
        expect(came.pos > ended.pos or came.at >= due, "no wait misses a fact that came in time", ended)
    elif begun.kind == "decision" and ended.outcome == "met":
        closed = [each for each in history.streams[f"decision:{begun.topic}"] if each.what in _CLOSES]
        expect(
            any(each.pos < ended.pos and each.what != "DecisionEscalated" for each in closed),
            "a wait for a decision is met by its outcome",
            ended,
        )
        return "Refused"
    elif begun.children and ended.outcome != "timed_out":
        children = [history.by_id[each] for each in begun.children]
        completed = [
            each
            for each in children
            if first(each.turns).pos < ended.pos and each.turns[0].status == "completed"
        ]
        if ended.outcome == "failed":
            failed = [
                each
                for each in children
                if any(end.status != "completed" and end.pos < ended.pos for end in each.of_kind["RunEnded"])
            ]
            expect(
                failed if begun.kind == "gather" else failed == children,
                "a wait fails only with its children",
                ended,
            )
            return "RunFailed"
        chosen = children if begun.kind == "gather" else [history.by_id[ended.child]]
        expect(
            all(each in completed for each in chosen),
            "a wait for children ends when they have completed",
            ended,
        )
        return [each.step_passed(each.spec["steps"][-1]["name"])[1] for each in chosen]
    return payloads.get(ended.pos, "TimeoutError")


def _check_decision(history, name, events, expect):
    opened, closes = events[0], [each for each in events if each.what in _CLOSES]
    due = opened.at + micros(opened.timeout)
    closed = first([each for each in events if each.what in (*_CLOSES, "TermBegan")])
    expect(
        closed and not is_overdue(history, opened, opened.timeout, closed),
        "a decision closes by an event",
        opened,
    )
    for event in events:
        if event.what in ("BallotCast", "BidEntered") and event.pos < closed.pos:
            expect(event.commit.earliest_us < due, "nothing counts that comes after the time is up", event)
        if event.what == "DecisionOverridden":
            expect(
                event.pos < first(events, "OutcomeRead").pos,
                "an outcome that was read is not overridden",
                event,
            )
    if opened.what != "AuctionOpened":
        made = [each for each in closes if each.what == "DecisionMade"]
        expect(len(made) <= 1, "a decision is made once", opened)
        for execution in history.evidence.executions:
            if getattr(execution, "read", (None,))[0] == name:
                expect(
                    execution.read[1] == closes[-1].choice,
                    "all steps read one outcome",
                    closes[-1],
                    execution,
                )
    for call in history.calls("read decision"):
        is_late = call.decision == name and call.answer and call.began_us >= due
        if is_late and is_undisturbed(history, None, call.began_at, call.ended_at, by_locks=False):
            expect(closed.pos <= call.ended, "a reader closes an overdue decision", opened, call)
