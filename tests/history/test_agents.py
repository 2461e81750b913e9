"""What the accounts of a run say of its questions and its spending, however many chunks it has written."""

from datetime import timedelta

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from orchestrator import Permanent, Saga, step, workflow
from orchestrator.testing import advance
from tests.helpers import drained
from tests.maintenance import sample_agents
from tests.maintenance.sample_agents import answer

HOUR = 3_600


@step(on_failure="escalate")
def pay(ctx):
    raise Permanent("the bank is closed")


def refund_in(is_async):
    options = {"subject": {"order": 7}, "approvers": ["ana", "ben"], "timeout": 2 * HOUR}

    def refund(ctx):
        ctx.spend("tokens", 40)
        if ctx.ask("Refund it?", **options):
            pay(ctx)

    async def awaited(ctx):
        await ctx.aspend("tokens", 40)
        if await ctx.aask("Refund it?", **options):
            await pay.acall(ctx)

    return workflow(awaited if is_async else refund, name="refund")


@pytest.fixture(params=["sync", "async"])
def asking(app, request):
    run = app.start(refund_in(request.param == "async"), id="r", budget={"tokens": 100})
    advance(app, HOUR)
    return run


def test_an_open_question_is_a_wait_for_a_person(app, asking):
    [question], explanation = app.questions(), asking.explain()

    [waiting] = explanation.waiting
    assert waiting.startswith(
        f"Workflow 'refund' waits for one of 'ana', 'ben' to answer the question 'Refund it?' "
        f"({question.id}), until"
    )
    assert explanation.causes[1].text == "It has spent 40 of 100 tokens."
    assert (explanation.spent, explanation.budget) == ({"tokens": 40}, {"tokens": 100})
    lines = asking.brief().splitlines()
    assert f"""QUESTION 'Refund it?' ({question.id}, for one of 'ana', 'ben'), about {{"order":7}}""" in lines
    assert "spent: 40 of 100 tokens" in lines
    changes = {each.field: each.after for each in asking.diff(1)}
    assert (changes["spent"], changes["question"]) == ({"tokens": 40}, "Refund it?")
    then = app.replay(question.asked_at + timedelta(minutes=1))
    assert [each.question for each in then.queued if each.question] == ["Refund it?"]


def test_an_answer_is_told_with_its_question_and_who_gave_it(app, asking):
    answer(app, "r", True, by="ben", reason="a good customer")

    said = " answered the question 'Refund it?' with yes: a good customer."
    explanation, [escalation] = asking.explain(), app.escalations()
    assert any(each.text.startswith("ben") and each.text.endswith(said) for each in explanation.causes)
    assert said in asking.brief()
    [span] = [each for each in explanation.critical_path if each.kind == "asking"]
    assert (span.question, span.answered_by, span.outcome) == ("Refund it?", "ben", "answered")
    assert HOUR <= explanation.seconds["asking"] < 2 * HOUR
    report = escalation.report
    assert (report["decided"][0]["by"], report["decided"][0]["reason"]) == ("ben", "a good customer")
    assert (report["spent"], report["budget"]) == ({"tokens": 40}, {"tokens": 100})


def test_a_question_that_nobody_answers_explains_the_undo(app, asking):
    advance(app, 2 * HOUR)

    assert asking.status().status == "compensated"
    for account in (str(asking.explain()), asking.brief()):
        assert "Nobody answered the question 'Refund it?' in time." in account


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_trees_spending_is_one_sentence_and_an_overrun_is_a_cause(make_app):
    sample_agents.populate(app := make_app(*sample_agents.SAGAS))
    run = app.get("published")

    causes = [each.text for each in run.explain().causes]

    sums = "60 of 100 tokens, 5,000,000,000 of 10,000,000,000 bytes, 0.2 dollars"
    assert "ended as completed" in causes[0] and causes[1] == f"It and its descendants have spent {sums}."
    assert [each for each in causes[2:] if "spen" in each] == [
        "Workflow 'editor' was not allowed to spend 1,000 tokens, past the budget of 100 tokens "
        "of run 'published'."
    ]
    assert "answered the question 'What is the fee?'." in "".join(causes)
    assert """answered the question 'What is the fee?' with {"dollars":5}""" in run.brief()
    assert "descendant" not in run.brief()


@pytest.mark.parametrize("backend", ["sqlite"])
def test_many_questions_are_cut_short(app):
    saga = Saga("survey")
    saga.step(lambda ctx: ctx.ask(f"Keep {ctx.item % 2}?").value, name="ask", each=lambda ctx: range(8))
    run = drained(app, saga)

    assert [each.count("3 more of its items") for each in run.explain().waiting] == [1, 1]
    assert run.brief().count("QUESTION") == 5 and "(3 more open questions)" in run.brief()
    for question in app.questions():
        question.answer(False, by="ana")
    causes = [each.text for each in run.explain().causes]
    assert [each.endswith("with no.") for each in causes[1:6]] == [True] * 5
    assert causes[6] == "Before that, 3 more questions had an answer."


@pytest.mark.parametrize("backend", ["sqlite"])
def test_chunks_and_spending_do_not_crowd_out_the_rest(app):
    @workflow
    def chatter(ctx):
        ctx.checkpoint("plan", lambda: "talk a lot")
        # Chunks that alternate between streams get an event each.
        for number in range(2_000):
            ctx.stream("ab"[number % 2]).write(number)
        for _ in range(210):
            ctx.spend("tokens", 1)
        ctx.wait_for("more")

    run = drained(app, chatter)

    assert run.status().version > 2_200
    assert "talk a lot" in run.brief() and len(run.brief().splitlines()) < 8
    assert len(run.explain().causes) == 3 and run.explain().spans < 5
    assert [each.event.type for each in run.frames()].count("ChunksWritten") == 1


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_question_has_a_span_and_a_runs_span_has_its_spending(app, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    app.start(refund_in(False), id="r", budget={"tokens": 100})
    advance(app, HOUR)

    answer(app, "r", False, by="ben")

    spans = {each.name: each for each in exporter.get_finished_spans()}
    ended, asked = spans["run refund"], spans["question refund"]
    assert [ended.attributes[f"orchestrator.{each}.tokens"] for each in ("spent", "budget")] == [40, 100]
    told = [asked.attributes[f"orchestrator.{each}"] for each in ("question", "outcome", "answered_by")]
    assert told == ["Refund it?", "answered", "ben"]
    assert (
        asked.end_time - asked.start_time >= HOUR * 10**9 and asked.context.trace_id == ended.context.trace_id
    )
