"""Questions to people: who may answer, with what, and the hooks that tell them."""

import asyncio
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, field_validator

from orchestrator import InvalidInput, NotFound, Refused, Retry, Saga, step, workflow
from tests.conformance.booking import drain_elsewhere
from tests.helpers import agrees_with_its_log, drained, one_step


class Refund(BaseModel):
    cents: int
    how: Literal["card", "voucher"] = "card"
    on: date | None = None

    @field_validator("cents")
    @classmethod
    def is_round(cls, cents):
        assert cents % 100 == 0, "whole dollars only"
        return cents


def test_an_answer_is_typed_belongs_to_one_question_and_comes_from_an_approver(make_app):
    @workflow
    def refunds(ctx) -> list[tuple[Refund, str, str]]:
        asked = [
            ctx.ask("How much?", subject={"order": 7}, type=Refund, approvers=["ana", "ben"]) for _ in "12"
        ]
        return [(each.value, each.by, each.reason) for each in asked]

    app = make_app()
    run = app.run(refunds)
    [first] = make_app().questions()
    assert (first.run_id, first.question, first.subject) == (run.id, "How much?", {"order": 7})
    assert (first.approvers, first.schema["required"]) == (["ana", "ben"], ["cents"])
    assert run.status().waiting_for == f"an answer to question {first.id!r}"
    for error, words, value, by in [
        (Refused, "'cy' may not answer.*'ana', 'ben'", {"cents": 100}, "cy"),
        (InvalidInput, "cents: 'all' is not of type 'integer'", {"cents": "all"}, "ana"),
        (InvalidInput, "'cash' is not one of", {"cents": 100, "how": "cash"}, "ana"),
        (InvalidInput, "on: 'soon'", {"cents": 100, "on": "soon"}, "ana"),
        (InvalidInput, "whole dollars only", {"cents": 150}, "ana"),
        (InvalidInput, "by is empty", {"cents": 100}, ""),
    ]:
        with pytest.raises(error, match=words):
            first.answer(value, by=by)
    assert app.questions() == [first]

    first.answer(Refund(cents=100), by="ana", reason="lost parcel")
    drain_elsewhere(make_app, refunds)
    with pytest.raises(Refused, match="already been answered by 'ana'"):
        first.answer({"cents": 900}, by="ben")
    [second] = app.questions()
    second.answer({"cents": 200}, by="ben")
    drain_elsewhere(make_app, refunds)
    assert run.result(0) == [(Refund(cents=100), "ana", "lost parcel"), (Refund(cents=200), "ben", "")]
    assert (app.questions(), agrees_with_its_log(run).status) == ([], "completed")


@pytest.mark.parametrize("wrong", ["yes", 1, None])
def test_a_no_is_false_and_only_a_bool_is_a_yes(app, wrong):
    run = drained(app, one_step(lambda ctx: "shipped" if ctx.ask("Ship it?") else "held"))
    [question] = app.questions()
    with pytest.raises(InvalidInput, match="boolean"):
        question.answer(wrong, by="ana")
    question.answer(False, by="ana")
    app.drain()
    assert run.result(0) == "held"


def test_an_answer_that_only_the_step_can_refuse_is_asked_for_again(app):
    def even(number):
        assert number % 2 == 0, "must be even"
        return number

    def ask(ctx):
        answer = ctx.ask("How many?", type=Annotated[int, AfterValidator(even)])
        ctx.wait_for("go")
        return answer.value

    run = drained(app, one_step(ask))
    app.questions()[0].answer(3, by="ana")
    app.drain()
    [again] = app.questions()
    assert "The answer of ana" in again.refusal and "must be even" in again.refusal
    again.answer(4, by="ana")
    run.signal("go")
    app.drain()
    assert run.result(0) == 4


def test_an_answer_is_never_used_for_a_question_that_has_changed(app):
    amounts = iter([10, 1_000])
    run = drained(app, one_step(lambda ctx: ctx.ask("Pay?", subject=next(amounts)).value))
    app.questions()[0].answer(True, by="ana")
    app.drain()
    assert run.status().status == "escalated"
    assert "differs from its earlier pass" in run.status().error.message


def test_a_question_ends_with_its_timeout_or_its_run(app, clock):
    timed = drained(app, one_step(lambda ctx: ctx.ask("Now?", timeout=60).value, name="timed"))
    cancelled = drained(app, one_step(lambda ctx: ctx.ask("Ever?").value, name="cancelled"))
    [late], [unasked] = app.questions(saga="timed"), app.questions(run=cancelled)
    assert (late.expires_at - late.asked_at).total_seconds() == 60
    cancelled.cancel()
    clock.tick(60)
    for _ in range(2):
        with pytest.raises(Refused, match="timed out"):
            late.answer(True, by="ana")
        app.drain()
    with pytest.raises(Refused, match="no longer asked"):
        unasked.answer(True, by="ana")
    assert (timed.status().error.type, app.questions()) == ("TimeoutError", [])
    for id in ("nonsense", f"{timed.id}@q1", f"{timed.id}@q999", "nobody@q4"):
        with pytest.raises(NotFound, match="question"):
            app.question(id)


def test_concurrent_questions_in_a_tree_are_listed_answered_in_any_order_and_reported_once_each(make_app):
    told = []

    @dataclass
    class Size:
        inches: int

    @workflow
    async def fitting(ctx) -> list[int]:
        asked = (
            ctx.aask("What size?", subject=who, type=Size, approvers=who) for who in ("ana", "ben", "cy")
        )
        return [each.value.inches for each in await asyncio.gather(*asked)]

    @fitting.on_question(retry=Retry(initial_delay=0))
    def tell(ctx, question):
        if ctx.attempt == 1:
            raise ConnectionError
        told.append(question.subject)
        if question.subject == "cy":
            question.answer({"inches": 3}, by="cy")

    @workflow
    def outfit(ctx) -> list[int]:
        return ctx.call(fitting)

    app = make_app(outfit, fitting)
    run = drained(app, outfit, labels={"shop": "north"})
    ana, ben = app.questions(run=run, labels={"shop": "north"})
    assert (app.questions(limit=1), app.questions(after=ana.id), app.questions(approver="ben")) == (
        [ana],
        [ben],
        [ben],
    )
    assert app.questions(saga="outfit") == app.questions(labels={"shop": "south"}) == []
    for question, inches in ((ben, 2), (ana, 1)):
        question.answer(Size(inches), by=question.subject)
        drain_elsewhere(make_app, outfit, fitting)
    assert (run.result(0), sorted(told)) == ([1, 2, 3], ["ana", "ben", "cy"])
    assert app.verify().ok


def test_the_nearest_hook_above_is_told_of_a_descendants_question(make_app):
    told = []

    @workflow
    def asker(ctx, text: str) -> bool:
        return ctx.ask(text).value

    @workflow
    def plain(ctx, text: str) -> bool:
        return ctx.call(asker, text)

    @workflow
    def watched(ctx, text: str) -> bool:
        return ctx.call(plain, text)

    @workflow
    def top(ctx) -> list[bool]:
        return [ctx.call(plain, "For the top?"), ctx.call(watched, "For the middle?")]

    @watched.on_question
    def tell_middle(ctx, question):
        told.append(("middle", question.question))
        question.answer(False, by="ben")

    @top.on_question
    def tell_top(ctx, question):
        if ctx.call(plain, "From the hook?"):
            told.append(("top", question.question))
            question.answer(True, by="ana")

    app = make_app(top, watched, plain, asker)
    run = drained(app, top)
    assert [each.question for each in app.questions()] == ["For the top?", "From the hook?"]
    app.questions()[1].answer(True, by="cy")
    app.drain()
    assert (run.result(0), told) == ([True, False], [("top", "For the top?"), ("middle", "For the middle?")])
    assert app.verify().ok


@pytest.mark.parametrize("opener", ["the run", "the application", "the application, long before"])
def test_an_escalated_decision_calls_one_hook_once(app, clock, opener):
    saga, told = Saga("plan"), []

    def open_(holder):
        holder.decisions.consensus("c", members=["ana", "ben"], proposal="go", timeout=60)

    @saga.step
    def agree(ctx):
        if opener == "the run":
            open_(ctx)
        return ctx.decision("c").choice

    saga.on_escalation(lambda ctx, status: told.append(status.error))
    if opener != "the run":
        open_(app)
    if opener.endswith("before"):
        clock.tick(60)
        app.drain()
    drained(app, saga), drained(app, saga)
    clock.tick(60)
    app.drain(), drained(app, saga)
    [error] = told
    assert (error.type, error.step, "'ana', 'ben'" in error.message) == ("Undecided", "agree", True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"question": " "}, "must not be empty"),
        ({"question": "x" * 4_001}, "the limit is 4,000"),
        ({"question": "Yes?", "approvers": []}, "nobody could answer"),
        ({"question": "Yes?", "subject": object()}, "The subject of a question"),
    ],
)
def test_a_bad_question_fails_its_step_at_once(app, arguments, words):
    @step
    def ask(ctx):
        ctx.ask(**arguments)

    status = app.run(workflow(lambda ctx: ask(ctx), name="asking")).status()
    assert (words in status.error.message, status.steps["ask"].attempts) == (True, 1)


def test_no_pattern_or_number_in_a_schema_stalls_or_breaks_the_one_who_answers(app):
    app.enqueue("ask")
    claim = app.claim(worker="agent")
    for slow in ({"pattern": "(?=a)"}, {"patternProperties": {"(a+)+$": {}}}):
        with pytest.raises(InvalidInput, match="may not have"):
            claim.ask("Which?", schema=slow)
    claim.ask("Which?", schema={"pattern": "^(a+)+$", "multipleOf": 0.1})
    [question] = app.questions()
    for value, words in (("a" * 100 + "b", "does not match"), (10**400, "too large")):
        with pytest.raises(InvalidInput, match=words):
            question.answer(value, by="ana")
    question.answer("aaa", by="ana")


def test_concurrent_questions_that_differ_only_in_their_approvers_keep_their_own_answers(app):
    teams = ["legal", "finance"]

    async def sign(ctx):
        async def ask(team):
            return team, (await ctx.aask("Ship it?", approvers=[team])).by

        teams.reverse()
        return dict(await asyncio.gather(*map(ask, teams)))

    run = drained(app, one_step(sign))
    for question in app.questions():
        question.answer(True, by=question.approvers[0])
    app.drain()
    assert run.result(0) == {"legal": "legal", "finance": "finance"}


def test_a_question_in_an_error_handler_takes_no_other_questions_answer(app):
    failing = iter("AB")

    def settle(ctx):
        try:
            raise LookupError(order := next(failing))
        except LookupError:
            return ctx.ask("Write it off?", subject=order).value

    run = drained(app, one_step(settle))
    app.questions()[0].answer(True, by="ana")
    app.drain()
    assert run.status().status == "escalated"


@pytest.mark.parametrize("by_signal", [False, True])
def test_what_a_concurrent_wait_has_accepted_is_not_validated_again(make_app, by_signal):
    stock = [5]

    def in_stock(count):
        assert count <= stock[0]
        return count

    wanted = Annotated[int, AfterValidator(in_stock)]

    @workflow
    async def sell(ctx):
        count = ctx.await_for("count", type=wanted) if by_signal else ctx.aask("How many?", type=wanted)
        await asyncio.gather(count, ctx.aask("Sure?"))
        await ctx.acheckpoint("take", lambda: stock.append(stock.pop() - 4))
        await ctx.await_for("paid")

    app = make_app()
    run = drained(app, sell)
    run.signal("count", 4)
    for question in app.questions():
        question.answer(question.question == "Sure?" or 4, by="ana")
    app.drain()
    run.signal("paid")
    drain_elsewhere(make_app, sell)
    assert (run.status().status, stock) == ("completed", [1])


def test_a_misspelt_field_of_an_answer_is_refused(app):
    @dataclass
    class Terms:
        days: int = 30

    @dataclass
    class Offer:
        terms: Terms
        cents: int = 0

    run = drained(app, one_step(lambda ctx: ctx.ask("How much?", type=Offer).value.cents))
    [question] = app.questions()
    for answer, field in (({"terms": {}, "cent": 5}, "'cent'"), ({"terms": {"day": 1}}, "'day'")):
        with pytest.raises(InvalidInput, match=f"{field} was unexpected"):
            question.answer(answer, by="ana")
    question.answer(Offer(Terms(), 5), by="ana")
    app.drain()
    assert run.result(0) == 5
