"""`when` and `each`, and skips and fallbacks item by item."""

import itertools
from collections import Counter
from collections.abc import AsyncIterator
from decimal import Decimal

import pytest
from pydantic import BaseModel

from orchestrator import Permanent, Retry, Saga
from tests.helpers import agrees_with_its_log, declined, drained, one_step, statuses, types


class Line(BaseModel):
    sku: str
    price: Decimal


def fan_out(calls, fail=(), **options):
    saga = Saga("fan")

    @saga.step(each=lambda ctx: range(ctx.input), **options)
    def square(ctx) -> int:
        calls.append(("do", ctx.item, ctx.idempotency_key))
        if ctx.item in fail:
            raise Permanent(f"not {ctx.item}")
        return ctx.item**2

    @square.compensate
    def unsquare(ctx, result):
        calls.append(("undo", ctx.item, ctx.forward_key, result))

    @saga.step
    def join(ctx):
        calls.append(("join",))
        return ctx.result(square)

    return saga


@pytest.mark.parametrize("count", [0, 1, 150])
def test_the_join_fires_once_after_all_items(app, count):
    calls = []

    with app.worker():
        run = app.start(fan_out(calls), count)
        assert run.result(60) == run.result(of="square") == [n * n for n in range(count)]

    assert calls.index(("join",)) == count == len(calls) - 1
    assert len({call[2] for call in calls[:-1]}) == count
    assert agrees_with_its_log(run).steps["square"].items == ({"completed": count} if count else {})


def test_items_beyond_the_window_are_enqueued_and_undone_in_batches(app, monkeypatch):
    monkeypatch.setattr("orchestrator.rules.tasks.MAX_UNCLAIMED", 10)
    monkeypatch.setattr("orchestrator.rules.tasks._MIN_BATCH", 4)
    calls = []

    run = app.run(fan_out(calls, fail=[70]), 500)

    done, undone = ({call[1] for call in calls if call[0] == kind} for kind in ("do", "undo"))
    assert agrees_with_its_log(run).status == "compensated"
    assert set(range(71)) <= done == undone
    assert run.status().steps["square"].items["pending"] > 300
    open_tasks = itertools.accumulate(
        {"TaskEnqueued": 1, "TaskClaimed": -1, "TaskCancelled": -1}.get(kind, 0) for kind in types(run)
    )
    assert max(open_tasks) == 10


def test_a_failed_item_undoes_those_that_started_each_by_its_own_key(app):
    calls = []

    run = drained(app, fan_out(calls, fail=[2]), 5)

    keys = {call[1]: call[2] for call in calls if call[0] == "do"}
    assert sorted(calls[3:]) == [("undo", 0, keys[0], 0), ("undo", 1, keys[1], 1), ("undo", 2, keys[2], None)]
    assert run.status().steps["square"].items == {"compensated": 3, "cancelled": 2}
    assert statuses(run) == {"square": "compensated", "join": "pending"}


@pytest.mark.parametrize(("policy", "stand_in"), [("skip", None), (lambda ctx, error: -ctx.item, -2)])
def test_on_failure_applies_to_one_item_after_that_is_undone(app, policy, stand_in):
    calls = []

    run = drained(app, fan_out(calls, fail=[2], on_failure=policy), 4)

    assert run.result(0) == [0, 1, stand_in, 9]
    assert [(call[1], call[3]) for call in calls if call[0] == "undo"] == [(2, None)]
    assert statuses(run) == {"square": "completed", "join": "completed"}


def test_items_and_results_have_their_types_whichever_way_they_are_listed(app):
    saga, lines = Saga("typed"), [Line(sku="a", price=Decimal("1.10")), Line(sku="b", price=Decimal("2.00"))]

    def listed(ctx) -> list[Line]:
        return lines

    async def streamed(ctx) -> AsyncIterator[Line]:
        for line in lines:
            yield line

    async def price(ctx) -> Decimal:
        return ctx.item.price

    steps = [saga.step(price, name=each.__name__, each=each) for each in (listed, streamed)]

    run = app.run(saga)

    assert [run.result(of=step) for step in steps] == [[Decimal("1.10"), Decimal("2.00")]] * 2


def test_when_skips_a_step_without_a_claim_or_an_undo_of_its_own(app):
    saga, calls = Saga("saga"), []

    async def wanted(ctx):
        return ctx.input

    maybe = saga.step(lambda ctx: calls.append("do") or 1, name="maybe", when=wanted)
    maybe.compensate(lambda ctx, result: calls.append("undo"))
    saga.step(lambda ctx: calls.append(ctx.result(maybe)), name="after")
    saga.step(declined)

    run = drained(app, saga, False)
    assert (calls, run.status().steps["maybe"].attempts, statuses(run)["maybe"]) == ([None], 0, "skipped")

    run = drained(app, saga, True)
    assert (calls[1:], run.status().steps["maybe"].attempts) == (["do", 1, "undo"], 1)


def test_a_preparation_is_asked_once_and_its_failure_is_the_steps(app):
    asked = Counter()

    def items(ctx):
        asked[ctx.input] += 1
        return [1 // ctx.input, 2]

    def flaky(ctx):
        return 1 // (ctx.attempt - 1)

    saga = one_step(flaky, each=items, retry=Retry(max_attempts=2, initial_delay=0))

    assert drained(app, saga, 1).result(0) == [1, 1]
    status = agrees_with_its_log(drained(app, saga, 0))
    assert (status.status, status.error.type, status.error.step) == (
        "compensated",
        "ZeroDivisionError",
        "step",
    )
    assert asked == {1: 1, 0: 2}


def test_an_outside_agent_gets_items_and_undoes_them(app):
    saga = Saga("saga")
    saga.step(lambda ctx: ["a", "b"], name="plan")
    saga.remote("work", queue="agents", each=lambda ctx: ctx.result("plan"), compensate=True)
    run = drained(app, saga)

    first, second = (app.claim("agents", worker="agent") for _ in range(2))
    assert (first.item, second.item, first.results) == ("a", "b", {"plan": ["a", "b"]})
    first.complete("A")
    second.fail("no", permanent=True)
    undos = [app.claim("agents", worker="agent") for _ in range(2)]
    for undo in undos:
        undo.complete()

    assert [(undo.item, undo.result, undo.forward_key) for undo in undos] == [
        ("a", "A", first.idempotency_key),
        ("b", None, second.idempotency_key),
    ]
    assert run.status().status == "compensated"


def test_a_fallbacks_value_goes_on_but_never_reaches_a_compensation(app):
    saga, calls = Saga("saga"), []

    def cached(ctx, error):
        calls.append(("fallback", error.type, error.message))
        return "cached"

    quote = saga.step(declined, name="quote", on_failure=cached)
    quote.compensate(lambda ctx, result: calls.append(("undo", result)))
    saga.step(lambda ctx: calls.append(ctx.result(quote)) or ctx.input or declined(ctx), name="use")

    run = drained(app, saga, True)
    step = agrees_with_its_log(run).steps["quote"]
    assert (step.status, step.result, step.error.message) == ("completed", "cached", "declined")
    assert drained(app, saga, False).status().status == "compensated"
    assert calls == [("undo", None), ("fallback", "Permanent", "declined"), "cached"] * 2


def test_a_fallback_that_fails_undoes_the_run(app):
    status = drained(app, one_step(declined, on_failure=lambda ctx, error: declined(ctx))).status()

    assert (status.status, status.error.step) == ("compensated", "step")


def test_the_limit_on_a_values_size_is_for_each_item(make_app):
    app = make_app(max_value_bytes=1_000)
    saga = one_step(lambda ctx: ctx.item, each=lambda ctx: ["x" * size for size in ctx.input])

    assert drained(app, saga, [900] * 20).result(0) == ["x" * 900] * 20
    error = drained(app, saga, [5, 5, 2_000]).status().error
    assert (error.type, "Item 2" in error.message, "limit is 1,000" in error.message) == (
        "LimitExceeded",
        True,
        True,
    )


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize(
    ("items", "said"),
    [
        (itertools.count, "more than 1,000,000 items"),
        (lambda: [0] * 1_000_001, "more than 1,000,000 items"),
        (lambda: itertools.repeat("x" * 100_000), "bytes of items"),
        (lambda: "text", "not str"),
        (lambda: None, "not NoneType"),
        (lambda: [Line(sku="a", price=1)], "-> list[Item]"),
    ],
)
def test_what_cannot_be_listed_fails_at_once(app, items, said, monkeypatch):
    monkeypatch.setattr("orchestrator.saga.fan_out.MAX_ITEMS_BYTES", 20_000_000)

    run = drained(app, one_step(lambda ctx: 1, each=lambda ctx: items()))

    assert said in run.status().error.message
    assert (run.status().status, types(run).count("TaskClaimed")) == ("compensated", 1)


def test_items_of_a_class_that_the_saga_names_need_no_annotation(make_app):
    saga = one_step(
        lambda ctx: str(ctx.item.price * 2), saga={"input": list[Line]}, each=lambda ctx: ctx.input
    )

    assert make_app().run(saga, [Line(sku="a", price=Decimal("1.10"))]).result(0) == ["2.20"]
