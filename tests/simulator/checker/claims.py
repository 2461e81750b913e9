"""Rules 2, 3 and 4: fences, leases, attempts and keys."""

from collections import Counter
from math import inf

from tests.simulator.checker.events import first, last, micros
from tests.simulator.checker.queries import (
    attempts_used,
    is_overdue,
    is_undisturbed,
    timeout_at,
    timeout_moves,
)

_WRITES = ("TaskCompleted", "Checkpointed", "ChildSpawned", "WaitStarted", "TaskDeferred", "TaskReleased")
_OF_FUNCTIONS = (*_WRITES, "AnswersStored", "WorkCommitted", "LabelsSet", "ValuePublished")


def _check_claims(history, expect):
    for run in history.runs:
        fence = 0
        for event in run.of_kind["TaskClaimed"]:
            expect(event.fence > fence, "fences rise", event)
            fence = event.fence
    for task in history.tasks:
        for number, claim in enumerate(task.claims):
            is_final = all(each.end.pos < claim.start.pos for each in task.claims[:number])
            expect(
                is_final and claim.start.pos < task.closed.pos,
                "one claim at a time holds an open task",
                claim.start,
            )
    for execution in history.evidence.executions:
        expect(history.claim_of(execution), "user code runs only under a claim in the log", None, execution)


def calls_are_fenced(history, expect):
    _check_claims(history, expect)
    for task in history.tasks:
        for event in (*task.all(*_OF_FUNCTIONS), *(each.enqueued for each in task.calls)):
            holder = task.of if task.role == "wait" else task
            expect(_is_under_claim(holder, event.fence, event), "a function writes under its claim", event)
        for claim in task.claims:
            is_once = len(claim.executions) <= (claim.end.what != "TaskReleased")
            expect(is_once, "a claim begins at most one pass", claim.start)


def calls_count_their_attempts(history, expect):
    """A step that calls no other makes no progress, so all its attempts count."""
    for task in history.tasks:
        if task.caller is not None and not task.spec["body"]:
            _check_attempts(task, expect)


def writes_are_fenced(history, expect):
    _check_claims(history, expect)
    for task in history.tasks:
        for claim in task.claims:
            _check_execution(claim, expect)
        for event in task.events:
            if event.what in _WRITES or (event.what == "TaskFailed" and event.fence and not event.revoked):
                expect(_is_under_claim(task, event.fence, event), "a write is made under its claim", event)
        names = [event.name for event in task.all("Checkpointed")]
        if names:
            expect(len(names) == len(set(names)), "a checkpoint is stored once", task.enqueued)
    for events in history.named("fact:").values():
        for event in events:
            if event.run is not None and "fence" in event.value:
                task = history.by_id[event.run].tasks[event.task]
                expect(
                    _is_under_claim(task, event.value["fence"], event), "a lost claim writes no fact", event
                )
    for task, events in history.stakes.items():
        for event in events:
            # When a task ends, the engine renews its claim in a worker's name.
            if event.what == "MarkerClaimed" and event.actor == event.agent:
                is_asked = any(
                    event in history.markers_claimed(claim)
                    and call.kind == "claim"
                    and call.began < event.pos
                    for claim in task.claims
                    for call in (claim.execution.calls if claim.execution else ())
                )
                expect(is_asked, "a lost claim claims no marker", event)


def _is_under_claim(task, fence, event):
    claim = task.run.claims.get(fence)
    return claim is not None and claim.task is task and claim.start.pos < event.pos <= claim.end.pos


def _check_execution(claim, expect):
    task, execution, start = claim.task, claim.execution, claim.start
    if execution is None:
        return
    seen = execution.step, execution.role, execution.worker, execution.attempt or start.attempt
    expect(seen == (task.step, task.role, start.worker, start.attempt), "a claim is its owner's", start, seen)
    expect(
        len(claim.executions) == 1 and claim.end.what != "TaskReleased", "a claim is run at most once", start
    )
    for event in task.all("Checkpointed"):
        if event.name in execution.got:
            expect(
                execution.got[event.name] == event.value,
                "every attempt gets the stored checkpoint",
                event,
                execution,
            )
        if event.name in execution.made:
            expect(start.pos < event.pos, "a stored checkpoint is not made again", start)
    if claim.end.what == "TaskCompleted":
        expect(
            execution.value == claim.end.result,
            "the recorded result is the one that was given",
            claim.end,
            execution,
        )
    if claim.end.what in ("TaskCompleted", "TaskFailed") and not claim.end.revoked:
        for call in execution.reports:
            if call.began >= claim.end.pos:
                expect(call.outcome != "LeaseLost", "repeating an accepted report succeeds", claim.end, call)


def leases_last_as_long_as_their_holders(history, expect):
    processes = history.evidence.processes
    for claim in history.claims:
        start, end, holder = claim.start, claim.end, claim.start.commit.process
        if end.what == "LeaseExpired":
            expect(end.at >= start.at + micros(start.lease), "no lease expires early", end)
        if not start.outside and end.commit.at > start.commit.at + start.lease:
            until = min(end.commit.at, history.evidence.ended_at)
            if is_undisturbed(history, holder, start.commit.began_at, until, by_locks=False):
                expect(end.what != "LeaseExpired", "a slow step on a live worker keeps its lease", end)
        if processes[holder].crashed and end.commit.at > processes[holder].ended:
            silent_s = processes[holder].ended - start.commit.at + start.lease
            expect(
                not is_overdue(history, start, silent_s, end),
                "a dead worker's claim ends within a lease",
                start,
            )
        # A stalled event loop pauses a timeout, and a function that waits may outlive its claim.
        is_moved = history.scenario["called"] and claim.task.all("TimeoutMoved")
        if not is_moved and (limit := timeout_at(claim)) is not None:
            _check_timeout(history, claim, limit, expect)


def _check_timeout(history, claim, limit, expect):
    start, end = claim.start, claim.end
    expect(
        not is_overdue(history, start, (limit - start.at) / 1e6, end), "a timeout revokes the claim", start
    )
    if end.what == "TaskFailed" and end.revoked:
        expect(end.at >= limit, "no attempt times out early", end)
    # A clock that goes back gives every attempt more time.
    has_jumped = any(kind == "clock" for *_, kind in history.evidence.disturbances)
    for moved in timeout_moves(claim):
        allowed_us, taken_s = limit - start.at, getattr(claim.execution, "ended_at", inf) - start.commit.at
        # Chunks and usage that were sent in time must not be refused either, if their commit has had to wait.
        has_sent = claim.execution.chunks or any(each.is_usage for each in claim.execution.spendings)
        expect(
            (has_sent or taken_s * 1e6 < allowed_us) and (has_jumped or micros(moved.left) <= allowed_us),
            "only a step that ended in time gets back the time that it had left",
            moved,
        )
        limit = moved.at + micros(moved.left)
    for event in claim.task.all("TaskCompleted", "Checkpointed", "ChildSpawned", "WaitStarted"):
        if event.fence == start.fence:
            expect(event.commit.earliest_us < limit, "nothing is accepted after the timeout", event)


def attempts_are_counted_and_keys_kept(history, expect):
    owners, ledger = {}, Counter(history.evidence.ledger)
    for task in history.tasks:
        _check_attempts(task, expect)
        keys = {claim.execution.key for claim in task.claims if claim.execution}
        for key in keys:
            expect(len(keys) == 1, "a task has one key", task.enqueued)
            expect(owners.setdefault(key, task) is task, "no two tasks share a key", task.enqueued)
        for event in task.all("TaskCompleted"):
            execution = task.run.claims[event.fence].execution
            expect(event is task.result, "a result is recorded once", event)
            expect(execution and execution.outcome == "returned", "a completed task has run", event)
            if (
                execution.version
                and task.role == "do"
                and any(act["act"] == "emit" for act in task.spec["acts"])
            ):
                emitted = [each.data for each in task.all("Emitted") if each.commit is event.commit]
                expect(
                    emitted == [{"by": event.fence}], "an emitted event comes once, with the result", event
                )
        for event in task.all("Checkpointed"):
            if event.name.endswith("transaction"):
                rows = ledger.pop((task.run.id, event.name, event.fence), 0)
                expect(rows == 1, "a transaction's rows are written exactly once", event)
    expect(not ledger, "no transaction's rows stand without its checkpoint", None, ledger)
    for events in (history.streams.get(f"fact:{key}", []) for key in ("count", "alarm")):
        writers = [(event.run, event.task) for event in events if event.run]
        for event in events:
            once = event.run is None or writers.count((event.run, event.task)) == 1
            expect(once and event.value["count"] == event.seq, "a fact's update happens exactly once", event)


def _check_attempts(task, expect):
    attempt, is_over = 0, True
    for claim in task.claims:
        start = claim.start
        before = last(task.all("TaskFailed", "TaskDeferred", "EscalationResolved"), start.pos)
        previous = last([each.start for each in task.claims if each.end.what != "TaskReleased"], start.pos)
        is_fresh = is_over or (before.what == "EscalationResolved" and before.pos > previous.pos)
        expect(start.attempt == attempt + is_fresh, "only a failure or an expiry uses an attempt", start)
        expect(
            attempts_used(task, start.pos) < task.action["attempts"], "no task outruns its attempts", start
        )
        if claim.end.what != "TaskReleased":
            attempt, is_over = start.attempt, claim.end.what in ("TaskFailed", "LeaseExpired")
        if before and (delay := before.retry_in or before.delay):
            due = first(task.events, "TaskDue", before.pos)
            expect(
                due.pos < start.pos and due.at >= before.at + micros(delay),
                "a retry waits out its delay",
                start,
            )
