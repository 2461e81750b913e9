"""Budgets: all that a tree of runs really spends is counted once, and each budget in it is enforced."""

from collections import defaultdict

from tests.simulator.checker.events import NEVER, first

_ATTEMPT_ENDS = ("TaskFailed", "LeaseExpired", "TaskDeferred")


def spending_is_counted_once(history, expect):
    for run in history.runs:
        unmatched = _own_events(run)
        for task in run.tasks.values():
            _check_task(history, task, unmatched, expect)
        expect(not unmatched, "nothing is counted twice, or without being spent", first(unmatched) or None)
    for call in history.calls("read sums"):
        run = history.by_id[call.run]
        wanted = _spent_by(run, NEVER.pos)
        is_right = call.outcome == "ok" and round(call.answer.get("tokens", 0), 6) == wanted
        expect(is_right, "a run's sum is what it and its descendants have spent", run.start, (call, wanted))


def _own_events(run):
    """A run that has continued as new counts a forgotten task's spending as if that were a descendant's."""
    late = [each for each in run.of_kind["DescendantSpent"] if each.run == run.id]
    return sorted(run.of_kind["Spent"] + late, key=lambda event: event.pos)


def _spent_by(run, before):
    events = (event for each in run.family() for event in _own_events(each))
    return round(sum(each.amounts["tokens"] for each in events if each.pos < before and not each.refused), 6)


def _check_task(history, task, unmatched, expect):
    """Each event must belong to one note of the code's, and each note that is no replay to one event."""
    earlier = defaultdict(list)
    notes = [(execution, note) for execution in task.executions() for note in execution.spendings]
    for execution, note in sorted(notes, key=lambda each: each[1].began):
        event = first([each for each in unmatched if _is_of(each, task, note)])
        place, claimed = (note.work["name"], note.number), task.run.claims[note.fence].start
        standing = first([each for each in earlier[place] if _stands(task, each, claimed)])
        if standing and not note.is_usage:
            expect(not event, "a replay spends nothing", event, note)
            if note.outcome:
                is_same = (note.outcome == "exceeded") == bool(standing.overrun)
                expect(is_same, "a replay is told what the first pass was", claimed, note)
        elif _must_count(history, task, execution, note):
            expect(event, "all that is really spent is counted", claimed, note)
        if event:
            unmatched.remove(event)
        if event.what == "Spent":
            earlier[place].append(event)
            _check_budgets(task, note, event, expect)
    for events in earlier.values():
        if task.is_workflow and events and not events[0].within:
            expect(len(events) == 1, "a workflow's own function spends once at each place", events[-1])


def _is_of(event, task, note):
    if event.what == "Spent":
        is_own = event.task == task.id and event.fence in (note.fence, note.last_fence)
    else:
        is_own = first(task.run.of_kind["RunContinued"], after=task.enqueued.pos).pos < event.pos
    return is_own and note.began < event.pos <= note.ended and event.amounts["tokens"] == note.amount


def _stands(task, event, claimed):
    """Whether a pass under this claim only replays that spending, without doing its work again."""
    if not event.pos < min(claimed.pos, task.run.claims[event.fence].end.pos):
        return False
    if task.is_workflow and not event.within:
        return True
    failed = first(task.all(*_ATTEMPT_ENDS), after=event.pos)
    return claimed.pos < failed.pos or (
        not event.within and first(task.stored_calls(), after=event.pos).pos < failed.pos
    )


def _must_count(history, task, execution, note):
    """Work that has been done must be counted even without a claim, unless its process cannot report it."""
    if note.outcome is not None:
        return True
    process = history.evidence.processes[execution.process]
    if note.upfront or (task.is_workflow and not note.within) or execution.outcome is None:
        return False
    if note.is_usage:
        return not (process.crashed or process.has_given_up_results or process.ended)
    return note.is_refused


def _check_budgets(task, note, event, expect):
    run, passed = task.run, []
    while run is not None:
        if (
            run.start.budget
            and round(_spent_by(run, event.pos) + note.amount, 6) > run.start.budget["tokens"]
        ):
            passed.append(run.id)
        run = run.parent and run.parent.run
    if not task.is_forward:
        is_free = not (event.overrun or event.refused) and note.outcome != "exceeded"
        expect(is_free, "no budget stops a compensation or a hook", event)
        return
    if note.upfront:
        expect(event.refused == bool(passed), "nothing that is paid upfront passes a budget", event, passed)
    else:
        expect(not event.refused, "work that is done counts even past a budget", event)
    if note.is_usage and not event.overrun:
        # A checkpoint that fails has its own error to raise.
        is_stored = any(
            each.name == note.within and each.fence == event.fence for each in task.all("Checkpointed")
        )
        expect(not (passed and is_stored), "a checkpoint whose usage passes a budget is not stored", event)
        return
    is_told = note.outcome in (None, "exceeded" if passed else "paid") and bool(event.overrun) == bool(passed)
    expect(is_told, "code is stopped by the budgets of its run and of those above it", event, (note, passed))
