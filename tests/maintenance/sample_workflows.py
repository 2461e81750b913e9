"""Workflows, entities and a debounced start, in each state that the stored format has for them."""

import asyncio
from contextlib import suppress

from pydantic import BaseModel

from orchestrator import Debounce, Entity, Permanent, StepFailed, step, workflow

LARGE = "large " * 50_000
YEARS = 3_000_000_000

undone = []


class Cart(BaseModel):
    items: list[str] = []
    note: str = ""


@step(name="set aside")
def set_aside(ctx, item: str) -> str:
    return item[:10]


@set_aside.compensate
def put_back(ctx, result, item):
    undone.append(len(item))


@step(name="bill")
def bill(ctx, amount: int) -> int:
    if amount < 0:
        raise Permanent("card declined")
    return amount


cart = Entity("cart", state=Cart)


@cart.handler
def add(ctx, state: Cart, item: str) -> int:
    state.items.append(set_aside(ctx, item))
    if item == "held":
        ctx.wait_for("go")
    bill(ctx, -1 if item == "declined" else 1)
    return len(state.items)


@workflow
def invoice(ctx, amount: int) -> int:
    return bill(ctx, amount)


@workflow
def subscription(ctx, month: int) -> int:
    """Continues as new until month 2, and then waits, with a call that may still be undone."""
    ctx.call(invoice, month)
    ctx.set_labels(month=month)
    ctx.publish(f"month {month}", month)
    if month < 2:
        ctx.continue_as_new(month + 1)
    ctx.commit()
    with suppress(StepFailed), ctx.scope():
        set_aside(ctx, "scoped")
        bill(ctx, -1)
    set_aside(ctx, LARGE)
    ctx.select("end", "other", timeout=YEARS)
    return month


@workflow
async def shopper(ctx, key: str) -> list[int]:
    """Reads an entity, and then waits for it and for a signal at once."""
    own = ctx.entity(cart, key)
    before = await own.astate()
    count, _ = await asyncio.gather(own.acall(add, "queued"), ctx.await_for("go"))
    return [len(before.items), count]


SAGAS = invoice, subscription, shopper


def populate(app):
    """Leaves ended runs of every kind, and open ones that `finish` ends."""
    anas = app.entity(cart, "ana")
    for item in ("pen", "declined", "held"):
        anas.send(add, item, id=f"add {item}")
    anas.send(add, "later", id="add later", delay=YEARS)
    anas.send(add, "never", id="add never", delay=YEARS).cancel()
    for name in ("renewing", "ended"):
        app.start(subscription, 0, id=name).signal("unheard")
    app.get("ended").signal("end")
    for amount in (1, 2):
        app.start(invoice, amount, debounce=Debounce("ana", YEARS))
    app.drain()
    app.start(shopper, "ana", id="shopper")
    app.drain()


def finish(app):
    undone.clear()
    for name in ("add held", "shopper"):
        app.get(name).signal("go")
    app.get("renewing").cancel()
    app.drain()

    assert app.get("shopper").result(0) == [1, 3]
    assert app.entity(cart, "ana").state() == Cart(items=["pen", "held", "queued"])
    assert (app.get("renewing").status().status, undone) == ("cancelled", [len(LARGE)])
    ended = app.get("ended")
    assert (ended.result(0), ended.published("month 0", 0), ended.status().labels) == (2, 0, {"month": "2"})
    burst = app.start(invoice, 3, debounce=Debounce("ana", YEARS))
    assert [event.type for event in burst.events()].count("InputReplaced") == 2
    assert app.verify().faults == []
