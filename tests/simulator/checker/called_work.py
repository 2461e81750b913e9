"""What the rules about workflows ask of *work*, which is a call of a step or a child run that a task owns."""

from functools import wraps

from tests.simulator.checker.events import NEVER, first, last
from tests.simulator.checker.history import UNDONE, Run
from tests.simulator.checker.queries import is_compensated


def _remembered(query):
    @wraps(query)
    def remembering(work):
        if query not in work.known:
            work.known[query] = query(work)
        return work.known[query]

    return remembering


def is_child(work):
    return type(work) is Run


def starter_of(work):
    return work.parent if is_child(work) else work.caller


def beginning_of(work):
    return work.spawned if is_child(work) else work.enqueued


def work_of(task):
    return sorted([*task.calls, *task.owned], key=lambda work: beginning_of(work).pos)


def completion_of(work):
    """The event by which its starter's run knows that it has completed."""
    if not is_child(work):
        return work.result
    ends = [each for each in work.parent.all("ChildEnded") if each.child == work.id]
    return first([each for each in ends if each.status == "completed"])


def waits_of(task, *kinds):
    """Pairs of a start and an end, of the task's own waits and of those that are tasks."""
    return [
        (begun, first(each.all("WaitEnded", "TaskCancelled"), after=begun.pos))
        for each in (task, *task.waits)
        for begun in each.all("WaitStarted")
        if begun.kind in kinds
    ]


def is_named(work, event, names):
    """A name passes to a new call once a retry has forgotten the old one."""
    if is_child(work):
        return work.id in event.children
    namesakes = [each.enqueued for each in work.caller.calls if each.enqueued.name == work.enqueued.name]
    return work.enqueued.name in names and last(namesakes, event.pos) is work.enqueued


@_remembered
def causes_of(work):
    """The events, in order, that call for the undo of some work, or of a step of a graph."""
    found = [] if is_child(work) else [work.given_up]
    if (starter := starter_of(work)) is None:
        is_forgotten = first(work.run.of_kind["RunContinued"], after=work.enqueued.pos)
        found += [work.run.undo] if work.role == "do" and not is_forgotten else []
    else:
        found += [begun for begun, _ in waits_of(starter, "undo") if is_named(work, begun, begun.calls)]
        found += [
            each
            for each in starter.all("CallsCancelled", "ChildrenDropped")
            if is_named(work, each, each.names)
        ]
        found += causes_of(starter) if starter.role == "do" else []
    return sorted(filter(None, found), key=lambda event: event.pos)


def condemned_by(work):
    return first(causes_of(work))


@_remembered
def lost_at(work):
    """The end of a `first` that other work has won, or of a `gather` that this work has outlasted."""
    lost = NEVER
    for begun, ended in waits_of(starter_of(work), "first", "gather"):
        if ended.what == "WaitEnded" and is_named(work, begun, begun.calls):
            has_won = ended.child == work.id if is_child(work) else ended.call == work.enqueued.name
            # A retry may wait for it again, and then take its result.
            if ended.outcome == "completed" and (has_won or begun.kind == "gather"):
                return NEVER
            if begun.kind == "first" or completion_of(work).pos > ended.pos:
                lost = lost or ended
    return lost


def commits_of(run):
    """Continuing as new commits too."""
    return [*run.of_kind["WorkCommitted"], *(each for each in run.of_kind["TaskCompleted"] if each.continues)]


@_remembered
def is_committed(work):
    """Whether a commit came after it had completed, and before it was condemned or had lost a race."""
    run = (starter_of(work) or work).run
    until, each = condemned_by(work).pos, work
    while starter_of(each) is not None:
        until, each = min(until, lost_at(each).pos), starter_of(each)
    return any(completion_of(work).pos < each.pos < min(until, run.undo.pos) for each in commits_of(run))


@_remembered
def has_pivot(work):
    """Whether a pivot has been claimed in it, or below it."""
    if is_child(work):
        return any(map(has_pivot, work.with_role("do")))
    return bool(work.spec["pivot"] and (work.claims or work.result)) or any(map(has_pivot, work_of(work)))


@_remembered
def is_exempt(work):
    """Whether a pivot in it, or in a call that it belongs to, may keep it from being undone."""
    starter = starter_of(work)
    return has_pivot(work) or bool(starter and starter.caller and is_exempt(starter))


def is_undone(work, pos):
    """Leaves aside the compensations that late reports have added."""
    if is_exempt(work):
        return True
    if is_child(work):
        ends = [each for each in work.of_kind["RunEnded"] if each.status in (*UNDONE, "abandoned")]
        return is_committed(work) or first(ends).pos < pos
    is_own_undone = is_committed(work) or is_compensated(work, pos, late=False)
    return work.closed.pos < pos and is_own_undone and all(is_undone(each, pos) for each in work_of(work))


def undo_of(work):
    """The event with which its own compensation is queued."""
    if is_child(work):
        return first(
            [each for each in work.parent.all("ChildTold") if (each.child, each.order) == (work.id, "undo")]
        )
    return first([each.enqueued for each in work.undos if each.enqueued.undoes is None])


def passed_value(call):
    """What its caller is given, as the generated code notes it."""
    return "skipped" if call.passed.what == "StepSkipped" else call.passed.result
