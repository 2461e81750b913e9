"""What several rules ask of a history, each as of one position in the log."""

from tests.simulator.checker.events import micros
from tests.simulator.checker.history import UNDONE

# How late a timer may fire with nothing in the way: a lost wake-up, a server's safety net, and a few polls.
SLACK_S = 1.8


def has_started(task):
    """A claim that was handed back has not. A person who gives a result has done the step's work."""
    return bool(task.result) or any(claim.end.what != "TaskReleased" for claim in task.claims)


def owes(task, pos):
    """What must be compensated: None for the task itself, and the fence of each claim that ended late."""
    undo = task.spec.get("undo")
    if task.role != "do" or undo is None:
        return []
    itself = [None] if task.result or (undo["unfinished"] and has_started(task)) else []
    late = (
        claim
        for claim in task.claims
        if claim.late.pos < pos or (undo["unfinished"] and claim.ending.pos < pos and not _is_covered(claim))
    )
    return itself + [claim.start.fence for claim in late]


def _is_covered(claim):
    """A late ending needs no compensation of its own if it brings no checkpoint, and one has yet to begin."""
    task, pos = claim.task, claim.ending.pos
    begun = [
        undo.enqueued.undoes
        for undo in task.undos
        for each in undo.claims
        if each.start.pos < pos and not (each.end.what == "TaskReleased" and each.end.pos < pos)
    ]
    return not claim.ending.checkpoints and any(debt not in begun for debt in owes(task, pos))


def undone_from(task):
    """The event that condemns it: its run's undo, or its own failure."""
    return min(task.run.undo, task.given_up, key=lambda event: event.pos)


def is_compensated(task, pos, *, late=True):
    done = [undo.enqueued.undoes for undo in task.undos if undo.closed.pos < pos]
    return all(debt in done for debt in owes(task, pos if late else 0))


def children_are_undone(task, pos):
    """One that is past its pivot cannot be, and only a person's skip leaves it behind."""
    return all(
        child.status_before(pos) in (*UNDONE, "abandoned") or is_past_pivot(child, pos)
        for child in task.owned
    )


def is_undone(task, pos):
    return is_compensated(task, pos) and children_are_undone(task, pos)


def is_past_pivot(run, pos):
    """With the event at `pos`."""
    return any(binds(task, pos) for task in run.tasks.values())


def binds(task, pos):
    """Whether this task, or a descendant, may have passed the point of no return."""
    if task.role != "do":
        return False
    if any(is_past_pivot(child, pos) for child in task.owned):
        return True
    if not task.spec["pivot"]:
        return False
    stored = task.all("Checkpointed", "WaitStarted", "ChildSpawned")
    return any(event.pos <= pos for event in (task.result, *stored)) or any(
        claim.start.pos <= pos and not (claim.end.pos <= pos and _did_nothing(claim)) for claim in task.claims
    )


def _did_nothing(claim):
    if claim.end.what == "TaskFailed":
        return not claim.end.revoked and claim.execution.outcome == "permanent"
    return claim.end.what in ("TaskReleased", "TaskDeferred")


def attempts_used(task, pos):
    """Since its last progress, or since a person gave it a fresh set, up to and with the event at `pos`."""
    renewals = (*task.progress, *task.all("EscalationResolved"))
    since = max((each.pos for each in renewals if each.pos < pos), default=0)
    return sum(
        claim.end.what in ("TaskFailed", "LeaseExpired") and since < claim.end.pos <= pos
        for claim in task.claims
    )


def timeout_moves(claim):
    """Returns the claim's `TimeoutMoved` events, in order."""
    return [moved for moved in claim.task.all("TimeoutMoved") if moved.fence == claim.start.fence]


def timeout_at(claim):
    """When its attempt's time is up. Waits do not count, and a RetryAfter begins the call anew."""
    task = claim.task
    if task.role in ("prepare", "fallback") or task.action["timeout"] is None:
        return None
    whole = left = micros(task.action["timeout"])
    for earlier in task.claims[: task.claims.index(claim)]:
        if earlier.start.attempt == claim.start.attempt and earlier.end.what != "TaskReleased":
            moves = timeout_moves(earlier)
            limit = moves[-1].at + micros(moves[-1].left) if moves else earlier.start.at + left
            left = limit - earlier.end.at if earlier.end.what == "WaitStarted" else whole
    return claim.start.at + left


def may_have_timed_out(run, call):
    """An overdue timeout takes effect before a command. If that is refused, it is rolled back with it."""
    timeout = run.spec["timeout"]
    return timeout is not None and max(call.began_us, call.ended_us) >= run.start.at + micros(timeout)


def is_undisturbed(history, process, since, until, *, by_locks=True):
    """Times are by the steady clock."""
    return not any(
        victim in (None, process) and began <= until and ended >= since and (by_locks or kind != "lock")
        for victim, began, ended, kind in history.evidence.disturbances
    )


def is_watched(history, since, until):
    """Whether some worker was there to fire timers all that while, with nothing in its way."""
    return until < history.evidence.ended_at and any(
        process.kind == "worker" and process.began < since and is_undisturbed(history, number, since, until)
        for number, process in enumerate(history.evidence.processes)
    )


def is_overdue(history, cause, after_s, effect):
    """Whether `effect` came too long after the time that `cause` had set for it."""
    limit = cause.commit.at + max(after_s, 0) + SLACK_S
    return effect.commit.at > limit and is_watched(history, cause.commit.began_at, limit)
