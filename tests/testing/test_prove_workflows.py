"""`prove` injects its faults into the calls of workflows and entities, and passes the correct ones."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

import pytest

from orchestrator import (
    Entity,
    InvalidInput,
    Orchestrator,
    Permanent,
    Retry,
    Saga,
    StepFailed,
    step,
    workflow,
)
from orchestrator.testing import aprove, prove
from tests.testing.fake_services import World, faults_in, scenario_in

MONTH = timedelta(days=30)


class Shop(World):
    """Its step `hold` is sound. Its step `leak` cannot undo a call that failed after its effect."""

    def __init__(self, expected=""):
        super().__init__(expected)

        def take(ctx, name):
            self.held[ctx.idempotency_key] = name
            return ctx.idempotency_key

        self.hold, self.leak = step(take, name="hold"), step(take, name="leak")
        self.hold.compensate(self.give_back)
        self.leak.compensate(lambda ctx, key: self.held.pop(key, None))


def in_a_row(shop, second):
    return workflow(lambda ctx: [shop.hold(ctx, "a"), second(ctx, "b")], name="shop")


def awaited(shop, second):
    async def order(ctx):
        await shop.hold.acall(ctx, "a")
        await second.acall(ctx, "b")

    return workflow(order)


def gathered(shop, second):
    return workflow(lambda ctx: ctx.gather([shop.hold.start(ctx, "a"), second.start(ctx, "b")]), name="shop")


def never_waited_for(shop, second):
    return workflow(lambda ctx: [shop.hold.start(ctx, "a").step, second.start(ctx, "b").step], name="shop")


def selected(shop, second):
    def order(ctx):
        running = [shop.hold.start(ctx, "a"), second.start(ctx, "b")]
        while running:
            ended = ctx.select(*running)
            running.remove(ended.source)
            assert ended.value

    return workflow(order)


def in_a_task_group(shop, second):
    async def order(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(shop.hold.acall(ctx, "a"))
            group.create_task(second.acall(ctx, "b"))
            group.create_task(ctx.asleep(60))

    return workflow(order)


def under_an_asyncio_timeout(shop, second):
    async def order(ctx):
        async with asyncio.timeout(600):
            await asyncio.gather(shop.hold.acall(ctx, "a"), second.acall(ctx, "b"))

    return workflow(order)


def nested(shop, second):
    both = step(lambda ctx: [shop.hold(ctx, "a"), second(ctx, "b")], name="both")
    return workflow(lambda ctx: both(ctx), name="shop")


def from_a_graph(shop, second):
    saga = Saga("shop")
    saga.step(lambda ctx: [shop.hold(ctx, "a"), second(ctx, "b")], name="both")
    return saga


def in_a_child(shop, second):
    child = workflow(lambda ctx: second(ctx, "b"), name="child")
    return workflow(lambda ctx: [shop.hold(ctx, "a"), ctx.call(child)], name="shop")


def in_a_scope(shop, second):
    def order(ctx):
        with suppress(LookupError), ctx.scope():
            second(ctx, "given back")
            raise LookupError
        shop.hold(ctx, "a")
        shop.hold(ctx, "b")

    return workflow(order)


def after_a_caught_failure(shop, second):
    def order(ctx):
        shop.hold(ctx, "a")
        try:
            second(ctx, "b")
        except StepFailed:
            shop.hold(ctx, "b")

    return workflow(order)


SHAPES = [
    *(in_a_row, awaited, gathered, never_waited_for, selected, in_a_task_group, under_an_asyncio_timeout),
    *(nested, from_a_graph, in_a_child, in_a_scope, after_a_caught_failure),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_sound_workflow_passes_and_a_leaking_call_is_found(shape):
    shop = Shop("ab")

    proof = shop.prove(shape(shop, shop.hold), scenarios=20)
    message = shop.failure(shape(shop, shop.leak))

    assert {"completed", "cancelled"} <= proof.outcomes.keys()
    assert "went another way" not in str(proof)
    assert "step 'leak'" in faults_in(message)[-1].lower()


async def with_gather(ctx, branches):
    await asyncio.gather(*branches)


async def with_a_task_group(ctx, branches):
    async with asyncio.TaskGroup() as group:
        for each in branches:
            group.create_task(each)


async def with_a_scope(ctx, branches):
    with suppress(StepFailed):
        async with ctx.scope():
            await asyncio.gather(*branches)


@pytest.mark.parametrize("run_all", [with_gather, with_a_task_group, with_a_scope])
def test_branches_that_race_with_a_failure_cause_no_false_alarm(run_all):
    shop = Shop()

    @step
    def seat(ctx, number):
        if number == 0:
            raise Permanent("taken")

    seat.compensate(lambda ctx, _: None)

    async def book(ctx, number):
        await seat.acall(ctx, number)
        await shop.hold.acall(ctx, number)

    @workflow
    async def order(ctx):
        await run_all(ctx, [book(ctx, number) for number in range(2)])

    assert "ran both ways" in str(shop.prove(order, scenarios=5))
    # With this fault, the sound branch gets further before the function learns of the failure.
    assert shop.prove(order, replay="order: last seat, dies hold").scenarios == 1


def test_a_repeated_effect_is_still_found_among_branches():
    shop, sent = Shop(), []

    async def book(ctx, name):
        sent.append(name)
        await shop.hold.acall(ctx, name)

    @workflow
    async def order(ctx):
        await asyncio.gather(book(ctx, "a"), book(ctx, "b"))

    with pytest.raises(AssertionError, match="`sent` is 2 when resumed in place"):
        prove(order, scenarios=1)


async def in_a_timeout(ctx, waiting):
    async with asyncio.timeout(MONTH.total_seconds()):
        await waiting


async def in_wait_for(ctx, waiting):
    await asyncio.wait_for(waiting, MONTH.total_seconds())


async def in_wait(ctx, waiting):
    done, _ = await asyncio.wait([asyncio.ensure_future(waiting)], timeout=MONTH.total_seconds())
    if not done:
        raise TimeoutError


@pytest.mark.parametrize("limit", [in_a_timeout, in_wait_for, in_wait])
def test_asyncio_timers_use_simulated_time_and_the_branch_after_one_gets_faults(limit):
    def order_with(fallback):
        async def order(ctx):
            await asyncio.sleep(MONTH.total_seconds())
            try:
                await limit(ctx, ctx.await_for("paid"))
            except TimeoutError:
                await fallback.acall(ctx, "a")

        return workflow(order)

    shop = Shop("a")

    assert "completed" in shop.prove(order_with(shop.hold), scenarios=8).outcomes
    assert (shop.statuses[0].ended_at - shop.statuses[0].created_at + timedelta(hours=1)).days == 60
    assert scenario_in(shop.failure(order_with(shop.leak))) == "order: keeps-failing-after leak"
    paid = shop.prove(
        order_with(shop.hold), signals={"paid": True}, check=lambda _: not shop.held, scenarios=1
    )
    assert paid.outcomes == {"completed": 1}


def test_each_call_and_its_undo_gets_every_fault():
    shop = Shop("ab")
    saga = in_a_row(shop, shop.hold)

    for call in ("hold", "hold(2)"):
        for kind in [
            "dies",
            "fails",
            "fails-after",
            "keeps-failing",
            "keeps-failing-after",
            "cancel",
            "late",
            "late-fails",
        ]:
            assert shop.prove(saga, replay=f"shop: {kind} {call}").scenarios == 1
        for kind in ("dies", "fails", "fails-after", "late"):
            proof = shop.prove(saga, replay=f"shop: keeps-failing-after hold(2), {kind} undo:{call}")
            assert proof.outcomes == {"compensated": 1}


def test_an_undo_that_cannot_run_twice_is_found_at_its_call():
    shop = Shop("ab")
    brittle = step(shop.hold.fn, name="brittle")
    brittle.compensate(lambda ctx, key: (key and shop.held.pop(key)) or shop.give_back(ctx, key))

    message = shop.failure(in_a_row(shop, brittle))

    assert "The compensation of step 'brittle' had succeeded, and cannot run twice" in message


def test_a_step_that_a_compensation_calls_is_repeated_and_never_fails_for_good():
    shop, refunds = Shop("ab"), []
    refund = step(lambda ctx, key: refunds.append(shop.held.pop(key, None)), name="refund")
    pay = step(shop.hold.fn, name="pay")
    pay.compensate(lambda ctx, _: refund(ctx, ctx.forward_key))
    saga = workflow(lambda ctx: [pay(ctx, "a"), pay(ctx, "b")], name="shop")

    assert "no scenario reached" not in str(shop.prove(saga, scenarios=60))
    shop.prove(saga, replay="shop: keeps-failing-after pay, dies refund", reset=refunds.clear)
    assert refunds == ["a", None]


def test_committed_work_stays_and_a_step_that_never_ran_is_named():
    shop, kept = Shop(), set()

    @workflow
    def order(ctx, is_big):
        shop.hold(ctx, "a")
        ctx.commit()
        (shop.leak if is_big else shop.hold)(ctx, "b")

    def check(status):
        held = "".join(sorted(shop.held.values()))
        assert held in (("ab",) if status.status == "completed" else ("", "a"))
        kept.add(held)

    proof = shop.prove(order, False, check=check, scenarios=50)

    assert kept == {"", "a", "ab"}
    assert "steps that no scenario reached: 'leak'" in proof.left_out


def test_past_a_pivot_an_operator_retries_the_call():
    shop = Shop("ab")
    ship = step(shop.hold.fn, name="ship", pivot=True)
    saga = workflow(lambda ctx: [ship(ctx, "a"), shop.hold(ctx, "b")], name="shop")

    assert "an operator had to retry" in str(shop.prove(saga, scenarios=50))


def test_retries_of_calls_have_no_jitter():
    times = []
    flaky = step(
        lambda ctx: times.append(ctx.now()), name="flaky", retry=Retry(initial_delay=100, max_delay=100)
    )

    prove(
        workflow(lambda ctx: flaky(ctx), name="w"), replay="w: keeps-failing-after flaky", reset=times.clear
    )

    assert [(each - times[0]).total_seconds() for each in times] == [0, 100, 200]


def subscription(shop, charge, months=None):
    @workflow
    def subscribe(ctx, month):
        (shop.hold if month == 1 else charge)(ctx, month)
        if month != months:
            ctx.sleep(MONTH)
            ctx.continue_as_new(month + 1)

    def check(status):
        paid = sorted(shop.held.values())
        assert paid == list(range(1, status.input + (status.status == "completed")))
        shop.statuses.append(status)

    return subscribe, {"input": 1, "check": check}


def test_an_endless_workflow_is_cancelled_after_some_rounds():
    shop = Shop()
    saga, options = subscription(shop, shop.hold)

    proof = shop.prove(saga, **options, scenarios=40)

    assert (shop.statuses[0].status, shop.statuses[0].input) == ("cancelled", 4)
    assert "what follows round 3 of 'subscribe'" in str(proof) and "way to completion" not in str(proof)
    assert "what follows round 5" in str(shop.prove(saga, **options, rounds=5, scenarios=1))
    assert shop.statuses[-1].input == 6


def test_a_workflow_that_ends_after_some_rounds_gets_them_all_with_faults():
    shop = Shop()
    saga, options = subscription(shop, shop.hold, months=6)
    assert shop.prove(saga, **options, scenarios=1).outcomes == {"completed": 1}

    saga, options = subscription(shop, shop.leak, months=6)
    message = shop.failure(saga, **options)

    assert faults_in(message) == ["Step 'leak' in round 2 fails on every attempt, after its effect."]
    assert scenario_in(message) == "subscribe: keeps-failing-after round(2)/leak"


def test_an_endless_loop_is_told_to_continue_as_new(monkeypatch):
    monkeypatch.setattr("orchestrator.testing.fault_injection.scenario_runner.MAX_EXECUTIONS", 50)

    @workflow
    def loop(ctx):
        while True:
            ctx.sleep(MONTH)

    with pytest.raises(AssertionError, match=r"never ends.*must use ctx.continue_as_new"):
        prove(loop)


def test_a_long_workflow_is_not_replayed_after_every_call():
    shop, passes = Shop("a" * 200), []

    @workflow
    def batch(ctx):
        passes.append(1)
        for _ in range(200):
            shop.hold(ctx, "a")

    assert shop.prove(batch, scenarios=1, in_place=False).outcomes == {"completed": 1}
    assert 32 < len(passes) < 45


def test_signals_reach_concurrent_waits_and_a_name_that_nothing_waits_for_is_reported():
    @workflow
    async def either(ctx):
        waits = [asyncio.ensure_future(ctx.await_for(name)) for name in ("approve", "reject")]
        done, _ = await asyncio.wait(waits, return_when="FIRST_COMPLETED")
        return [done.pop().result(), (await ctx.aselect("now", "later")).source]

    def check(status):
        assert status.status != "completed" or status.steps["either"].result == ["no", "later"]

    proof = asyncio.run(aprove(either, check=check, signals={"reject": "no", "later": 1, "aprove": 1}))

    assert "signals that no step waited for: 'aprove'" in proof.left_out
    assert proof.outcomes.keys() == {"completed", "cancelled"}


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


def cart_of(shop, reserve):
    cart = Entity("cart", state=Cart)

    @cart.handler
    def add(ctx, state, item):
        state.items.append(item)
        reserve(ctx, item)

    app = Orchestrator(":memory:", entities=[cart])

    def check(status):
        assert sorted(app.entity(cart, "ana").state().items) == sorted(shop.held.values())
        shop.statuses.append(len(shop.held))

    return cart, add, {"app": app, "check": check}


def test_a_handler_is_proved_on_the_state_that_reset_gives_it():
    shop = Shop()
    cart, add, options = cart_of(shop, shop.hold)

    def reset():
        shop.reset()
        options["app"].entity(cart, "ana").send(add, "tea")

    proof = shop.prove("cart.add", "milk", key="ana", reset=reset, scenarios=40, **options)

    assert proof.outcomes.keys() == {"completed", "compensated", "cancelled"}
    assert set(shop.statuses) == {1, 2}
    assert options["app"].entity(cart, "ana").state() == Cart()


def test_a_leak_is_found_in_a_handler_and_through_its_caller():
    shop = Shop()
    cart, add, options = cart_of(shop, shop.leak)
    caller = workflow(lambda ctx: ctx.entity(cart, "ana").send(add, "milk").id, name="caller")

    alone, through = shop.failure(add, input="milk", key="ana", **options), shop.failure(caller, **options)

    assert scenario_in(alone) == "cart.add: keeps-failing-after leak"
    assert scenario_in(through) == "caller: keeps-failing-after cart.add(1)/leak"
    assert "Step 'leak' in handler 'cart.add' fails" in through
    assert """cart.add: Step 'leak' was called with {"name":"milk"}""" in through


def test_a_workflow_that_calls_a_sound_entity_passes():
    shop = Shop()
    cart, add, options = cart_of(shop, shop.hold)
    caller = workflow(lambda ctx: [ctx.entity(cart, "ana").call(add, each) for each in "ab"], name="caller")

    proof = shop.prove(caller, scenarios=30, **options)

    assert set(shop.statuses) == {0, 1, 2} and "went another way" not in str(proof)


def test_the_calls_of_entities_that_a_workflow_awaits_at_once_all_get_faults():
    shop = Shop()
    cart, add, options = cart_of(shop, shop.hold)

    @workflow
    async def caller(ctx):
        calls = (ctx.entity(cart, "ana").acall(add, each) for each in "abc")
        await asyncio.gather(*calls, return_exceptions=True)

    for number in (1, 2, 3):
        proof = shop.prove(caller, replay=f"caller: keeps-failing-after cart.add({number})/hold", **options)
        assert (proof.outcomes, shop.statuses[-1]) == ({"completed": 1}, 2)


def test_a_handler_that_sends_to_itself_for_ever_is_cut_short():
    clock, ticks = Entity("clock", state=dict), []
    note = step(lambda ctx: ticks.append(1), name="note")

    @clock.handler
    def tick(ctx, state):
        note(ctx)
        ctx.entity(clock, "test").send(tick, delay=MONTH)

    proof = prove(tick, check=lambda status: None, reset=ticks.clear, scenarios=1)

    assert len(ticks) == 3 and "what follows round 3 of 'clock.tick'" in str(proof)


@pytest.mark.parametrize(
    ("options", "message"), [({"key": "ana"}, "key= is for an entity's handler"), ({"rounds": 0}, "rounds")]
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidInput, match=message):
        prove(workflow(lambda ctx: 1, name="w"), **options)
