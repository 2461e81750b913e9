"""`prove` answers questions, lets them time out, and works on functions that stream and spend."""

import asyncio
import threading
from datetime import timedelta

import pytest
from pydantic import BaseModel

from orchestrator import Answer, Entity, InvalidInput, Orchestrator, Permanent, Saga, step, workflow
from orchestrator.testing import history, prove
from tests.testing.fake_services import World, faults_in, scenario_in

DAY = timedelta(days=1)


class Limit(BaseModel):
    dollars: int


def order_in(world, on_no=Permanent, is_async=False, **asked):
    hold = step(world.take, name="hold")
    hold.compensate(world.give_back)

    def order(ctx):
        hold(ctx)
        if not ctx.ask("Ship order 7?", **asked) and on_no:
            raise on_no("Not approved.")

    async def awaited(ctx):
        _, answer = await asyncio.gather(hold.acall(ctx), ctx.aask("Ship order 7?", **asked))
        if not answer and on_no:
            raise on_no("Not approved.")

    return workflow(awaited if is_async else order, name="order")


def results_of(saga, **options):
    statuses = []
    prove(saga, check=statuses.append, **{"scenarios": 1} | options)
    return [each.steps[each.saga].result for each in statuses]


@pytest.mark.parametrize("is_async", [False, True])
def test_an_approval_is_tried_with_a_yes_a_no_and_its_timeout(is_async):
    world = World(["hold"])

    proof = world.prove(order_in(world, is_async=is_async, timeout=DAY, approvers=["ana"]), scenarios=6)

    assert world.statuses[0].status == "completed" and "ran both ways" in str(proof)
    assert {"Permanent", "TimeoutError"} <= {each.error.type for each in world.statuses if each.error}


def test_a_workflow_that_ignores_a_no_fails():
    world = World(["hold"])

    def shipped_only_if_approved(status):
        answers = [each for each in app.get(status.id).events() if each.data.get("outcome") == "answered"]
        assert status.status != "completed" or answers[0].data["answer"]["value"]

    with Orchestrator(":memory:") as app:
        message = world.failure(order_in(world, on_no=None), app=app, check=shipped_only_if_approved)

    assert faults_in(message) == ["The question 'Ship order 7?' is answered with no."]
    assert scenario_in(message) == "order: denied question"


def test_a_timeout_that_leaves_an_effect_behind_is_found():
    world = World(["hold"])
    hold = step(world.take, name="hold")
    hold.compensate(world.give_back)

    @workflow
    def order(ctx):
        ctx.ask("Is it in stock?")
        try:
            ctx.ask("Ship it?", timeout=DAY)
        except TimeoutError:
            return
        hold(ctx)

    message = world.failure(order)

    assert faults_in(message) == ["The question 'Ship it?' gets no answer before its timeout."]
    assert scenario_in(message) == "order: unanswered question(2)"


@workflow
def interview(ctx):
    limit = ctx.ask(
        "What is the limit for order 7?", type=Limit, subject={"wanted": 30}, approvers=["bo", "cy"]
    )
    sure = [ctx.ask("Are you sure?").value for _ in range(2)]
    return [limit.value.dollars, limit.by, limit.reason, *sure]


@pytest.mark.parametrize(
    ("answers", "result"),
    [
        ({"limit": Limit(dollars=5)}, [5, "bo", "", True, True]),
        (
            {"": False, "the limit": Answer({"dollars": 6}, "cy", "why not")},
            [6, "cy", "why not", False, False],
        ),
        ([("sure", False), ("limit", {"dollars": 7}), ("sure", True)], [7, "bo", "", False, True]),
        (
            lambda asked: {"dollars": asked.subject["wanted"]} if asked.subject else True,
            [30, "bo", "", True, True],
        ),
    ],
)
def test_answers_are_given_by_some_words_of_their_questions(answers, result):
    assert results_of(interview, answers=answers)[0] == result


def test_a_given_answer_is_not_replaced_by_a_no():
    saga = workflow(lambda ctx: ctx.ask("Ship it?").value, name="order")

    assert False in results_of(saga, scenarios=None)
    assert False not in results_of(saga, scenarios=None, answers={"Ship": True})
    assert "no question had: 'Shop'" in str(prove(saga, answers={"Shop": True}, scenarios=1))


def test_an_answer_can_be_withheld():
    world = World([])

    world.prove(order_in(world, timeout=DAY), answers={"Ship": TimeoutError}, scenarios=1)

    assert world.statuses[0].error.type == "TimeoutError"
    assert "nobody answers 'Ship order 7?'" in world.failure(order_in(world), answers={"": TimeoutError})


def test_a_question_with_no_answer_says_how_to_give_one():
    with pytest.raises(AssertionError, match=r"Give answers=\{'What is the limit for order 7\?': \.\.\.\}"):
        prove(interview)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"limit": "plenty"}, "to 'What is the limit for order 7.' is refused.*does not fit its type"),
        ({"limit": Answer({"dollars": 1}, "eve")}, "'eve' may not answer"),
        (True, "answers must map some words"),
        ({7: True}, "answers must map some words"),
    ],
)
def test_a_bad_answer_is_refused(answers, message):
    with pytest.raises(InvalidInput, match=message):
        prove(interview, answers=answers)


def test_a_hook_hears_of_each_question_and_a_child_is_answered_too():
    heard, child, parent = [], Saga("child"), Saga("parent")
    child.step(lambda ctx: ctx.ask("Go?").value, name="ask")
    child.on_question(lambda ctx, question: heard.append(question.question))
    parent.step(lambda ctx: ctx.gather([ctx.spawn("one", child)]), name="parent")

    assert results_of(parent, replay="parent: denied question")[0] == [False]
    assert set(heard) == {"Go?"}


def talker(is_async):
    def turn(ctx, words):
        for word in words:
            ctx.stream().write(word)
        ctx.spend("tokens", len(words))

    @step
    def conclude(ctx):
        turn(ctx, ["so", "yes"])

    def talk(ctx):
        ctx.stream().write("well")
        ctx.checkpoint("first", lambda: turn(ctx, ["let", "me", "see"]))
        ctx.ask("Go on?")
        conclude(ctx)
        turn(ctx, ["bye"])

    async def awaited(ctx):
        ctx.stream().write("well")
        await ctx.acheckpoint("first", lambda: asyncio.to_thread(turn, ctx, ["let", "me", "see"]))
        await ctx.aask("Go on?")
        await conclude.acall(ctx)
        ctx.stream().write("bye")
        await ctx.aspend("tokens", 1)

    return workflow(awaited if is_async else talk, name="talk")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stream_is_whole_and_failed_attempts_are_paid_for_in_every_scenario(is_async, monkeypatch):
    spent, started = set(), []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(self.name) or start(self))

    def check(status):
        if status.status == "completed":
            words = [each.value for each in app.get(status.id).stream()]
            assert " ".join(words) == "well let me see so yes bye"
            spent.add(status.spent["tokens"])

    with Orchestrator(":memory:") as app:
        prove(talker(is_async), app=app, check=check, scenarios=25)

    assert min(spent) == 6 < max(spent) and "orchestrator-chunks" not in started


def test_the_run_gets_the_budget():
    statuses = []

    prove(talker(False), budget={"tokens": 6}, check=statuses.append, scenarios=30)

    assert statuses[0].status == "completed" and statuses[0].budget == {"tokens": 6}
    assert "BudgetExceeded" in {each.error.type for each in statuses if each.error}
    assert prove(talker(False), budget=2).scenarios == 2
    cart = Entity("cart", state=dict)
    with pytest.raises(InvalidInput, match="A call of an entity has no budget"):
        prove(cart.handler(lambda ctx, state: None, name="add"), budget={"tokens": 1})


def test_a_failed_call_beside_a_failing_checkpoint_is_no_failed_repeat():
    fetch = step(lambda ctx: 1, name="fetch")

    @workflow
    def both(ctx):
        handle = fetch.start(ctx)
        if ctx.attempt > 1:
            ctx.gather([handle])
        ctx.checkpoint("look", lambda: 2)

    replay = "both: keeps-failing-after both@1, keeps-failing fetch"

    assert prove(both, replay=replay).outcomes == {"compensated": 1}


def test_a_workflow_is_retried_without_jitter():
    with pytest.raises(AssertionError, match="of workflow 'talk' failed, and is retried in 1s:"):
        prove(
            talker(False),
            check=lambda status: False,
            replay="talk: keeps-failing-after talk@1",
            in_place=False,
        )


def test_a_history_has_one_line_for_many_chunks(saga_app):
    @workflow
    def count(ctx):
        for number in range(50):
            ctx.stream().write(number)
            ctx.spend("tokens", 2)
        ctx.checkpoint("done", lambda: None)

    lines = history(saga_app.run(count)).splitlines()

    assert len(lines) == 6
    assert "wrote 50 chunks to stream 'output': [0,1,2," in lines[1] and "spent 100 tokens" in lines[2]
