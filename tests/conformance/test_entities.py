"""Entities: one handler at a time for a key, undo on failure, delayed sends, and calls between entities."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from orchestrator import (
    Conflict,
    DefinitionError,
    Entity,
    InvalidInput,
    RunFailed,
    StepFailed,
    step,
    workflow,
)
from tests.conformance.booking import Booking, drain_elsewhere
from tests.helpers import agrees_with_its_log, drained


class Cart(BaseModel):
    items: list[str] = []


@pytest.fixture
def shop():
    booking, cart = Booking(), Entity("cart", state=Cart)

    @cart.handler
    def add(ctx, state: Cart, item: str) -> int:
        state.items.append(booking.book(ctx, item))
        if item.endswith("?"):
            ctx.wait_for("go")
        if item.endswith("!"):
            raise ValueError(item)
        return len(state.items)

    @cart.handler
    async def pass_on(ctx, state: Cart, keys: list[str]) -> list[str]:
        if keys:
            await ctx.entity(cart, keys[0]).acall(pass_on, keys[1:])
        state.items.append(ctx.entity_key)
        return keys

    return SimpleNamespace(cart=cart, add=add, pass_on=pass_on, log=booking.log)


@pytest.fixture
def app(make_app, shop):
    return make_app(entities=[shop.cart])


def test_a_call_gives_its_result_and_the_state_is_there_by_then(app, shop):
    ana = app.entity(shop.cart, "ana")
    assert ana.state() == Cart()

    with app.worker():
        for count in range(1, 4):
            assert ana.call(shop.add, str(count), timeout=30) == count == len(ana.state().items)

    assert app.entity(shop.cart, "ben").state() == Cart()
    assert [(each.key, each.state) for each in app.entities()] == [("ana", {"items": ["1", "2", "3"]})]
    assert app.verify().ok


def test_one_keys_calls_run_one_at_a_time_in_order_and_hold_up_no_other_key(app, make_app, shop):
    ana, ben = app.entity(shop.cart, "ana"), app.entity(shop.cart, "ben")
    first, *behind = [ana.send(shop.add, item) for item in ("a?", "b", "c")]
    ben.send(shop.add, "z")
    app.drain()

    assert (ana.state().items, ben.state().items) == ([], ["z"])
    assert (ana.status().current, ana.status().waiting) == (first.id, 2)
    assert agrees_with_its_log(behind[0]).waiting_for == "the earlier calls of its entity"

    first.signal("go")
    drain_elsewhere(make_app, entities=[shop.cart])
    assert (ana.state().items, [run.result(0) for run in behind]) == (["a?", "b", "c"], [2, 3])


def test_a_call_that_fails_or_is_cancelled_changes_no_state_and_is_undone(app, shop):
    ana = app.entity(shop.cart, "ana")
    failed, held, queued, last = [ana.send(shop.add, item) for item in ("a!", "b?", "c", "d")]
    app.drain()
    queued.cancel()
    held.cancel()
    app.drain()

    assert shop.log == ["a!", "undo a!", "b?", "undo b?", "d"]
    assert (ana.state().items, last.result(0), ana.status().current) == (["d"], 1, None)
    assert [agrees_with_its_log(run).status for run in (held, queued)] == ["cancelled"] * 2
    with pytest.raises(RunFailed, match="a!"):
        failed.result(0)


def test_no_update_is_lost_among_several_callers_and_workers(make_app, shop):
    apps = [make_app(entities=[shop.cart]) for _ in range(2)]

    def call(n):
        return apps[n % 2].entity(shop.cart, "ana").call(shop.add, str(n), timeout=60)

    with apps[0].worker(), apps[1].worker(), ThreadPoolExecutor(6) as pool:
        counts = list(pool.map(call, range(40)))

    items = apps[0].entity(shop.cart, "ana").state().items
    assert [items[count - 1] for count in counts] == [str(n) for n in range(40)]
    assert apps[0].verify().ok


def test_a_call_with_an_id_happens_once(app, shop):
    ana = app.entity(shop.cart, "ana")
    runs = [ana.send(shop.add, "a", id="click") for _ in range(2)]
    app.drain()

    assert (ana.call(shop.add, "a", id="click", timeout=0), runs[0].id, shop.log) == (1, "click", ["a"])
    with pytest.raises(Conflict, match="not a call of this entity"):
        app.entity(shop.cart, "ben").send(shop.add, "a", id="click")


def test_a_delayed_send_holds_up_nothing_and_queues_when_it_is_due(app, shop, clock):
    ana = app.entity(shop.cart, "ana")
    late, dropped = ana.send(shop.add, "late", delay=60), ana.send(shop.add, "never", delay=60)
    held = ana.send(shop.add, "a?")
    dropped.cancel()
    app.drain()
    clock.tick(60)
    app.drain()
    ana.send(shop.add, "last")
    assert agrees_with_its_log(late).status == "running"
    held.signal("go")
    app.drain()

    assert ana.state().items == ["a?", "late", "last"]
    assert app.verify().ok


def test_a_workflow_calls_sends_and_reads_once_however_often_it_is_replayed(make_app, shop):
    @workflow
    def visit(ctx):
        ana = ctx.entity(shop.cart, "ana")
        count, seen = ana.call(shop.add, "a"), ana.state()
        ana.send(shop.add, "b")
        ctx.wait_for("go")
        return [count, seen.items]

    app = make_app(visit, entities=[shop.cart])
    run = app.run(visit)
    app.drain()
    run.signal("go")
    drain_elsewhere(make_app, visit, entities=[shop.cart])

    assert (run.result(0), shop.log) == ([1, ["a"]], ["a", "b"])
    agrees_with_its_log(run)


def test_app_run_executes_the_calls_that_an_async_workflow_gathers(make_app, shop):
    @workflow
    async def visit(ctx):
        carts = [ctx.entity(shop.cart, key) for key in ("ana", "ben", "ana", "ana", "ana")]
        return await asyncio.gather(*(each.acall(shop.add, "x") for each in carts))

    assert make_app(visit, entities=[shop.cart]).run(visit).result(0) == [1, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("keys", "cycle"), [("a", "cart:a -> cart:a"), ("bca", "cart:c -> cart:a -> cart:b -> cart:c")]
)
def test_a_cycle_of_calls_fails_and_names_its_entities(app, shop, keys, cycle):
    run = app.entity(shop.cart, "a").send(shop.pass_on, list(keys))
    app.drain()

    assert cycle in run.status().error.message
    assert [(each.state, each.current) for each in app.entities()] == [(None, None)] * len(keys)


def test_a_cancel_reaches_the_call_that_its_run_is_waiting_for(app, shop):
    ana = app.entity(shop.cart, "ana")
    held = ana.send(shop.add, "a?")
    run = drained(app, workflow(lambda ctx: ctx.entity(shop.cart, "ana").call(shop.add, "b"), name="w"))
    run.cancel()
    held.signal("go")
    app.drain()

    assert (run.status().status, ana.state().items, shop.log) == ("cancelled", ["a?"], ["a?"])
    assert app.verify().ok


def test_cancelling_a_task_cancels_the_call_that_it_awaits(make_app, shop):
    @workflow
    async def visit(ctx):
        task = asyncio.create_task(ctx.entity(shop.cart, "ana").acall(shop.add, "a?"))
        await ctx.await_for("stop")
        task.cancel()
        await asyncio.wait([task])
        return await ctx.await_for("end")

    run = drained(make_app(entities=[shop.cart]), visit)
    for signal in ("stop", "end"):
        run.signal(signal, signal)
        drain_elsewhere(make_app, visit, entities=[shop.cart])

    assert (run.result(0), shop.log) == ("end", ["a?", "undo a?"])


def test_a_detached_child_may_call_its_handlers_key_and_a_call_through_the_app_may_not(make_app):
    log = Entity("log", state=list)
    note = log.handler(lambda ctx, state, text: state.append(text), name="note")
    later = workflow(lambda ctx: ctx.entity(log, "k").call(note, "later"), name="later")
    direct = step(lambda ctx: app.entity(log, "k").call(note, "never"), name="direct")

    @log.handler
    def begin(ctx, state):
        ctx.spawn(later, detach=True)
        ctx.sleep(0)
        try:
            direct(ctx)
        except StepFailed as failed:
            state.append(failed.error.type)

    app = make_app(later, entities=[log])
    app.entity(log, "k").send(begin)
    app.drain()

    assert app.entity(log, "k").state() == ["Refused", "later"]


def test_a_handler_can_neither_commit_nor_assign_to_its_state(app, shop):
    def replace(ctx, state):
        state = Cart(items=["lost"])
        return state.items

    run = app.entity(shop.cart, "ana").send(shop.cart.handler(lambda ctx, state: ctx.commit(), name="keep"))
    app.drain()

    assert "cannot commit" in run.status().error.message
    with pytest.raises(DefinitionError, match="assigns to 'state'"):
        shop.cart.handler(replace)


def test_a_handler_knows_its_key_and_may_call_other_entities(app, shop):
    app.entity(shop.cart, "a").send(shop.pass_on, ["b", "c"])
    app.drain()

    assert [each.state for each in app.entities()] == [{"items": [key]} for key in "abc"]


def test_a_handler_cannot_be_started_without_a_key_or_with_a_wrong_input(app, shop):
    with pytest.raises(InvalidInput, match="needs a key"):
        app.start(shop.add, "a")
    with pytest.raises(InvalidInput, match="valid string"):
        app.entity(shop.cart, "ana").send(shop.add, 3)
    assert app.entities() == []
