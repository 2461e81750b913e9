"""Questions and their answers, and the hooks that report a question or an escalated decision."""

import pytest

from orchestrator import Refused
from orchestrator.events.types import GivenAnswer, WaitEnded
from orchestrator.rules.escalations import ReportDecisionEscalation
from orchestrator.rules.questions import AnswerQuestion, QuestionClosed
from orchestrator.rules.snapshots import take_snapshot
from orchestrator.rules.state_machine import can_follow, evolve
from tests.rules.spec import Given, given_workflow, step

HOOK = step("hook").do


def answer(run, asked, by="ana", value=True):
    return run.send(AnswerQuestion(asked, GivenAnswer(value=value, by=by)))


def hook_subjects(run):
    return [(each.node.name, each.subject) for each in run.state.tasks.values() if each.role == "hook"]


def test_a_question_takes_one_answer():
    run = Given(step("a"))
    asked = run.ask("a")

    assert answer(run, asked) == ["WaitEnded a"]
    with pytest.raises(QuestionClosed):
        answer(run, asked, value=False)
    assert run.task("a").calls["question"].value.value is True


def test_a_question_stays_open_after_the_answer_of_someone_who_is_not_an_approver():
    run = Given(step("a"))
    asked = run.ask("a", approvers=["ana"])

    with pytest.raises(Refused, match=r"'eve' may not answer .* approvers are 'ana'"):
        answer(run, asked, by="eve")
    assert answer(run, asked) == ["WaitEnded a"]


@pytest.mark.parametrize(("by", "is_valid"), [("ana", True), ("eve", False)])
def test_an_imported_answer_must_come_from_an_approver(by, is_valid):
    run = Given(step("a"))
    run.ask("a", approvers=["ana"])
    given = GivenAnswer(value=True, by=by)
    event = WaitEnded(task=run.task("a").id, step="a", name="question", outcome="answered", answer=given)

    assert can_follow(run.state, event) == is_valid


def test_a_second_answer_does_not_reach_the_next_question():
    run = Given(step("a"))
    answer(run, first := run.ask("a", "first"))
    run.ask("a", "second")

    with pytest.raises(QuestionClosed):
        answer(run, first)


def test_an_answer_is_too_late_once_the_time_is_up_even_before_the_timer_fires():
    run = Given(step("a"))
    asked = run.ask("a", seconds=5)

    with pytest.raises(Refused, match="timed out"):
        answer(run.after(5), asked)
    assert run.wake("a") == ["WaitEnded a"]
    assert run.task("a").calls["question"].outcome == "timed_out"


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_a_cancel_closes_a_question(is_concurrent):
    run = given_workflow()
    asked = run.ask("main", is_concurrent=is_concurrent)
    run.cancel()
    if is_concurrent:
        run.fail(run.claims["main"])

    with pytest.raises(QuestionClosed):
        answer(run, asked)


def test_concurrent_questions_each_get_their_own_answer_and_their_own_hook_call():
    run = Given(step("main", undo=False), workflow=True, on_question=HOOK)
    function = run.task("main")
    claim = run.claim("main")
    first, second = (run.ask(claim, name, is_concurrent=True) for name in ("first", "second"))
    answer(run, second, value=2)
    answer(run, first, value=1)

    assert {name: each.value.value for name, each in function.outcomes.items()} == {"first": 1, "second": 2}
    assert hook_subjects(run) == [("on_question", first), ("on_question", second)]


def test_the_question_of_a_hook_calls_no_hook():
    run = Given(step("a"), on_question=HOOK)
    asked = run.ask("a")
    run.ask("on_question")

    assert hook_subjects(run) == [("on_question", asked)]


def test_each_escalation_of_a_decision_calls_the_hook_once():
    run = Given(step("a"), on_escalation=HOOK)
    first, second = (ReportDecisionEscalation("launch", version, "a", "Nobody voted.") for version in (2, 5))

    assert run.send(first) == ["DecisionEscalationReported", "TaskEnqueued on_escalation"]
    assert run.send(first) == []
    assert run.send(second) == ["DecisionEscalationReported", "TaskEnqueued on_escalation"]


@pytest.mark.parametrize("continues", [False, True])
def test_a_decision_is_not_reported_again_after_compaction_or_continuing_as_new(continues):
    run = Given(step("main", undo=False), workflow=True, on_escalation=HOOK)
    run.send(report := ReportDecisionEscalation("launch", 2, "main", "Nobody voted."))
    run.complete("on_escalation")
    assert ("RunContinued" if continues else "RunEnded") in run.complete("main", continues=continues)
    if not continues:
        evolve(run.state, take_snapshot(run.state, run.now_us, "0" * 64, "1" * 64), run.now_us)

    assert run.send(report) == []
