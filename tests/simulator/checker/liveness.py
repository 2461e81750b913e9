"""Liveness: once the faults have stopped, every run ends or waits for a person. And nothing has crashed."""

from tests.simulator.checker.events import NEVER, last

_FORESEEN = ("ok", None, "Conflict", "Refused", "InvalidInput", "LeaseLost", "StoreError", "Unreachable")


def all_functions_come_to_rest(history, expect):
    """Runs wait for each other through entities, so any open escalation may excuse an open run."""
    _check_no_mishap(history.evidence, expect)
    still_open = [task for task in history.tasks if not task.closed]
    is_with_person = any(
        last(task.all("TaskEscalated", "EscalationResolved")).what == "TaskEscalated" for task in still_open
    ) or bool(_undecided(history))
    if history.scenario["answers_all"] or not is_with_person:
        for run in history.runs:
            is_over = run.status_before(NEVER.pos) and all(task.closed for task in run.tasks.values())
            expect(is_over, "unless a person is awaited, every workflow and handler ends", run.events[-1])
    for task in still_open:
        latest = last(task.all("TaskEscalated", "EscalationResolved", "WaitStarted", "WaitEnded"))
        is_waiting = (
            latest.what == "WaitStarted"
            and latest.seconds is None
            and latest.kind not in ("signal", "question")
        )
        expect(
            is_waiting or latest.what == "TaskEscalated",
            "an open call waits for a person, or for other work",
            task.enqueued,
        )


def _check_no_mishap(evidence, expect):
    expect(not evidence.mishaps, "no thread dies, spins or logs an error", None, "\n".join(evidence.mishaps))
    strange = [each for each in evidence.executions if (each.outcome or "").startswith("unforeseen")]
    strange += [call for call in evidence.calls if call.outcome not in _FORESEEN]
    expect(not strange, "user code meets only the errors that it should", None, strange)


def _undecided(history):
    decisions = history.named("decision:")
    return {name for name, events in decisions.items() if events[-1].what == "DecisionEscalated"}


def all_comes_to_rest(history, expect):
    _check_no_mishap(history.evidence, expect)
    undecided = _undecided(history)
    for run in history.runs:
        if run.parent is None:
            _check_family(history, run.family(), undecided, expect)


def _check_family(history, family, undecided, expect):
    waits_for_person = False
    for task in (task for run in family for task in run.tasks.values() if not task.closed):
        latest = last(task.all("TaskEscalated", "EscalationResolved", "WaitStarted", "WaitEnded"))
        is_waiting = latest.what == "WaitStarted" and latest.seconds is None
        is_with_person = latest.what == "TaskEscalated" or (is_waiting and latest.topic in undecided)
        is_behind_child = is_waiting and any(
            history.by_id[child].status_before(NEVER.pos) is None for child in latest.children
        )
        expect(
            is_with_person or is_behind_child,
            "an open task waits for a person, or for a child",
            task.enqueued,
        )
        waits_for_person |= is_with_person
    for run in family:
        if history.scenario["answers_all"]:
            is_over = run.status_before(NEVER.pos) and all(task.closed for task in run.tasks.values())
            expect(is_over, "once people have answered, every run ends", run.events[-1])
        else:
            expect(
                run.status_before(NEVER.pos) or waits_for_person,
                "every run ends or waits for a person",
                run.events[-1],
            )
