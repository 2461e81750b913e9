"""Rule 20: a task's children, auctions and marker claims end with it, unless it has detached them."""

from tests.simulator.checker.events import NEVER, first
from tests.simulator.checker.history import UNDONE
from tests.simulator.checker.queries import is_past_pivot, is_undone, undone_from


def a_task_owns_what_it_starts(history, expect):
    for task in history.tasks:
        if task.children:
            _check_dropping(task, expect)
        for child in task.children:
            if child not in task.owned:
                told = {each.order for each in task.all("ChildTold") if each.child == child.id}
                allowed = {"start", "undo"} if child.spawned.after else set()
                expect(told <= allowed, "a detached child is left alone", child.spawned, told)
    for run in history.runs:
        if run.abandoned:
            for below in _owned_below(run, run.abandoned):
                is_over = below.status_before(run.abandoned.commit.last + 1)
                expect(is_over, "`abandon` ends every descendant", run.abandoned, below.id)
    for name, events in history.named("decision:").items():
        if events[0].what == "AuctionOpened":
            _check_auction(history, name, events, expect)
    for task, events in history.stakes.items():
        _check_marker(history, task, events, expect)


def _owned_below(run, event):
    for task in run.tasks.values():
        for child in task.owned if task.role != "hook" else ():
            if child.start.pos < event.pos:
                yield child
                yield from _owned_below(child, event)


def _check_dropping(task, expect):
    run, result = task.run, task.result
    dropped = {child for event in task.all("ChildrenDropped") for child in event.children}
    if not result or (task.role == "do" and run.undo.pos < result.pos):
        expect(not dropped, "only a step that goes on drops children", task.enqueued)
        return
    passed_over, taken = _sorted_by_waits(task)
    wanted, needed = set(), set()
    for child in reversed(task.children):
        if child.status_before(result.pos) not in (None, "completed"):
            continue
        is_bound = task.role == "do" and is_past_pivot(child, result.pos)
        if child in passed_over - taken and child in task.owned and not (child.id in needed or is_bound):
            wanted.add(child.id)
        else:
            needed.update(child.spawned.after)
    expect(dropped == wanted, "a step drops the children that its waits passed over", result, wanted)
    end = first(run.turns, "RunEnded", result.pos)
    for child in task.children:
        if child.id in wanted and not is_past_pivot(child, result.pos):
            expect(child.undo.is_with(result), "a dropped child stops at once", result, child.id)
            if task.role != "hook" and end.pos < run.abandoned.pos:
                is_over = any(
                    each.status != "completed" and each.pos < end.pos for each in child.of_kind["RunEnded"]
                )
                expect(is_over, "a run ends only when its dropped children are undone", end, child.id)


def _sorted_by_waits(task):
    """The children that lost a race or outlasted a wait, and those whose results the step was given."""
    passed_over, taken = set(), set()
    for begun in task.all("WaitStarted"):
        if begun.children and (ended := first(task.all("WaitEnded"), after=begun.pos)):
            for child in (each for each in task.children if each.id in begun.children):
                if begun.kind == "first" or not task.has_heard_of(child, begun, ended):
                    passed_over.add(child)
                if ended.outcome == "completed" and ended.child in (None, child.id):
                    taken.add(child)
    return passed_over, taken


def _check_auction(history, name, events, expect):
    opened, withdrawn = events[0], first(events, "DecisionWithdrawn")
    run = history.by_id[opened.run]
    task = run.tasks[first(run.of_kind["Checkpointed"], after=opened.pos).task]
    stop = NEVER if name.endswith("detached") else min(undone_from(task), run.abandoned, key=lambda e: e.pos)
    if withdrawn:
        expect(stop.pos < withdrawn.pos, "an auction is withdrawn only with its owner", withdrawn)
    awards = [each for each in history.runs if (each.start.source or {}).get("auction") == name]
    # On a server another transaction may hold the auction, which is then withdrawn a little later.
    until = NEVER.pos if history.scenario["server"] else stop.commit.last + 1
    if stop and not any(each.status_before(until) == "completed" for each in awards):
        expect(withdrawn.pos < until, "an auction ends with its owner", stop, name)


def _was_undone(task, event):
    """At some time before. On a server the release may come later, when the task owes again."""
    moments = (each.pos + 1 for each in task.run.events if undone_from(task).pos <= each.pos < event.pos)
    return any(task.closed.pos < pos and is_undone(task, pos) for pos in moments)


def _has_lost(history, release):
    """Whether another claim stood before it in line."""
    line = {}
    for event in history.streams[release.stream][: release.seq - 1]:
        if event.what == "MarkerClaimed":
            line[event.agent] = event.sequence
        else:
            del line[event.agent]
    return min(line, key=line.get) != release.agent


def _check_marker(history, task, events, expect):
    """`events` are those of the task's own claim."""
    run, is_detached = task.run, any(act.get("detach") for act in task.spec["acts"] if act["act"] == "marker")
    for event in events:
        if event.what == "MarkerExpired" and not is_detached:
            expect(task.closed.pos < event.pos, "a step's marker claim lasts while it is open", event)
        elif event.what == "MarkerReleased":
            is_over = _was_undone(task, event) or (task.closed.pos < event.pos and _has_lost(history, event))
            expect(
                not is_detached and (is_over or run.abandoned.pos < event.pos),
                "a marker claim is released only once its step is undone, or is over and has lost",
                event,
            )
    status, latest = run.status_before(NEVER.pos), events[-1]
    if (
        status in (*UNDONE, "abandoned")
        and not is_detached
        and min(run.undo.pos, run.abandoned.pos) < NEVER.pos
    ):
        expect(latest.what != "MarkerClaimed", "an undone step leaves no marker claim", latest)
    elif status:
        expect(latest.what != "MarkerClaimed" or latest.run is None, "an ended run holds no marker", latest)
