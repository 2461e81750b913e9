"""Rules 12 and 13: pivots, and children."""

from tests.simulator.checker.events import NEVER, first
from tests.simulator.checker.failures import policy_of
from tests.simulator.checker.history import FORWARD, UNDONE
from tests.simulator.checker.queries import binds, children_are_undone, is_past_pivot, may_have_timed_out


def a_pivot_forbids_an_undo(history, expect):
    for run in history.runs:
        if run.undo:
            expect(not is_past_pivot(run, run.undo.pos), "no run is undone past its pivot", run.undo)
        for task in run.with_role("do"):
            if task.given_up.what == "TaskFailed":
                expect(not binds(task, task.given_up.pos), "only a person passes over a pivot", task.given_up)
        for event in run.of_kind["TaskEscalated"]:
            if event.why == "pivot":
                _check_held_back(run, event, expect)
    for call in history.calls("cancel"):
        run = history.by_id[call.run]
        if call.outcome == "Refused":
            moments = range(call.began, call.ended + 1)
            has_reason = first(run.turns).pos <= call.ended or any(is_past_pivot(run, pos) for pos in moments)
            expect(
                has_reason or may_have_timed_out(run, call),
                "a cancel is refused only past a pivot or the end",
                run.start,
                call,
            )
        elif call.outcome == "ok":
            expect(run.undo.pos <= call.ended, "a cancel that is accepted undoes the run", run.start, call)


def _check_held_back(run, escalated, expect):
    # A child's pivot may be lifted earlier in the same commit than its parent hears of that.
    was_bound = any(is_past_pivot(run, pos) for pos in range(escalated.commit.first - 1, escalated.pos + 1))
    expect(was_bound, "a pivot that has done nothing holds nothing back", escalated)
    if escalated.task != 0 and policy_of(run.tasks[escalated.task]) != "compensate":
        return
    answered = first(
        [each for each in run.of_kind["EscalationResolved"] if each.task == escalated.task],
        after=escalated.pos,
    )
    until = min(answered.pos, run.abandoned.pos, first(run.turns, after=escalated.pos).pos)
    for claim in (claim for each in run.family() for claim in each.claims.values()):
        end = claim.end
        if escalated.pos < end.pos and end.commit.last < until and not is_past_pivot(run, end.commit.last):
            expect(
                run.undo.is_with(end),
                "a failure that was held back undoes the run once the pivot is lifted",
                end,
            )


def children_are_undone_first(history, expect):
    for task in history.tasks:
        for event in task.all("ChildSpawned"):
            child = history.by_id.get(event.child)
            expect(
                child and child.start.commit is event.commit,
                "a child starts in the commit that spawns it",
                event,
            )
        if task.children:
            _check_spawning(history, task, expect)
            if task.role == "do":
                _check_undoing(history, task, expect)
    for run in history.runs:
        if run.start.lineage:
            expect(
                run.parent and run.parent.run.id == run.start.lineage["parent"],
                "a child has its parent",
                run.start,
            )


def _check_spawning(history, task, expect):
    run, retries = task.run, [each for each in task.all("EscalationResolved") if each.action == "retry"]
    for number, child in enumerate(task.children):
        for twin in task.children[:number]:
            if twin.spawned.name == child.spawned.name:
                is_retried = any(twin.spawned.pos < each.pos < child.spawned.pos for each in retries)
                is_undone = any(
                    end.status in UNDONE and end.pos < child.spawned.pos for end in twin.of_kind["RunEnded"]
                )
                expect(
                    is_retried and is_undone,
                    "a child is spawned again only if undone, and for a person",
                    child.spawned,
                )
        begun = first([each.enqueued for each in child.with_role(*FORWARD)])
        for earlier in map(history.by_id.get, child.spawned.after if begun else ()):
            expect(
                earlier.status_before(begun.pos) == "completed",
                "a child waits for those that it comes after",
                begun,
            )
        end = first(run.turns, "RunEnded", child.spawned.pos)
        if (
            task.role != "hook"
            and child in task.owned
            and end.pos < run.abandoned.pos
            and first(child.turns).pos > end.pos
        ):
            waited = any(child.id in each.children for each in task.all("WaitStarted"))
            expect(waited, "a run outlasts its children, but for those that a wait has left behind", end)


def _check_undoing(history, task, expect):
    run = task.run
    passed_over = [
        *task.all("StepSkipped"),
        *(each.enqueued for each in run.of_step[task.step, "fallback"] if each.of is task),
    ]
    ends = [end for end in run.of_kind["RunEnded"] if run.undo.pos < end.pos < run.abandoned.pos]
    for event in (*(undo.enqueued for undo in task.undos), *passed_over, *ends):
        expect(
            children_are_undone(task, event.pos), "a child is undone before the step that started it", event
        )
    stop = min(run.undo, task.given_up, key=lambda event: event.pos)
    for child in task.owned:
        if stop.pos < run.abandoned.pos and not is_past_pivot(child, stop.pos):
            _check_stopped(child, stop, expect)
        if child.undo.gated:
            began = first([each.enqueued for each in child.with_role("undo")], after=child.undo.pos)
            for later in task.owned if began else ():
                if child.id in later.spawned.after and not is_past_pivot(later, began.pos):
                    ended = first([end for end in later.of_kind["RunEnded"] if end.status != "completed"])
                    expect(ended.pos < began.pos, "children are undone in reverse order", began)


def _check_stopped(child, stop, expect):
    """What has been abandoned is left as it stands, and its descendants with it."""
    if child.status_before(stop.commit.last + 1) == "abandoned" and child.undo.pos > stop.commit.last:
        return
    expect(child.undo.is_with(stop), "an undo stops every descendant in its own commit", stop, child.id)
    for task in child.with_role("do"):
        claimed = task.claims[-1].start if task.claims else NEVER
        if task.spec["pivot"] and claimed:
            expect(claimed.pos < stop.pos, "no pivot is claimed once an ancestor is undoing", claimed)
        for grandchild in task.owned:
            _check_stopped(grandchild, stop, expect)
