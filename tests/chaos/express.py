"""An order as an async workflow, and an entity that adds up each customer's express orders."""

import asyncio
from contextlib import suppress

from pydantic import BaseModel

from orchestrator import Entity, Permanent, StepFailed, step, workflow
from sagas.logistics import PERSISTENT, Order, no_is_final

PREMIUM_CENTS, FEE_CENTS = 500, 100
MOST_INSURED_PALLETS, MOST_COUNTED_PALLETS = 2, 3


@step(retry=PERSISTENT)
@no_is_final()
def reserve_truck(ctx, pallets: int) -> str:
    return ctx.deps.fleet.reserve(pallets, key=ctx.idempotency_key)


@reserve_truck.compensate
def release_truck(ctx, plate):
    ctx.deps.fleet.give_back(key=ctx.forward_key)


@step(retry=PERSISTENT)
@no_is_final()
def allocate_stock(ctx, sku: str, pallets: int) -> None:
    ctx.deps.warehouse.allocate(sku, pallets, key=ctx.idempotency_key)


@allocate_stock.compensate
def return_stock(ctx, _):
    ctx.deps.warehouse.give_back(key=ctx.forward_key)


@step(retry=PERSISTENT)
@no_is_final()
def charge(ctx, customer: str, cents: int) -> None:
    ctx.deps.payments.charge(customer, cents, key=ctx.idempotency_key)


@charge.compensate
def refund(ctx, _):
    ctx.deps.payments.give_back(key=ctx.forward_key)


@step(retry=PERSISTENT)
def insure(ctx, pallets: int) -> None:
    if pallets > MOST_INSURED_PALLETS:
        raise Permanent("The insurer covers only small loads.")


@step(retry=PERSISTENT)
@no_is_final()
def dispatch(ctx, plate: str, order_id: str) -> None:
    ctx.deps.fleet.dispatch(plate, order_id, key=ctx.idempotency_key)


@dispatch.compensate
def recall(ctx, _):
    ctx.deps.fleet.recall(key=ctx.forward_key)


class Totals(BaseModel):
    orders: list[str] = []
    pallets: int = 0


account = Entity("account", state=Totals)


@account.handler
def add_up(ctx, totals: Totals, order: Order) -> None:
    """It fails for the largest orders, once it has changed the state and charged its fee."""
    totals.orders.append(order.order_id)
    totals.pallets += order.pallets
    charge(ctx, order.customer, FEE_CENTS)
    if order.pallets > MOST_COUNTED_PALLETS:
        raise ValueError("This order is too large to count.")


@workflow
async def express(ctx, order: Order) -> dict:
    plate, *_ = await asyncio.gather(
        reserve_truck.acall(ctx, order.pallets),
        allocate_stock.acall(ctx, order.sku, order.pallets),
        charge.acall(ctx, order.customer, int(order.amount * 100)),
    )
    is_insured = False
    with suppress(StepFailed):
        async with ctx.scope():
            await charge.acall(ctx, order.customer, PREMIUM_CENTS)
            await insure.acall(ctx, order.pallets)
            is_insured = True
    await dispatch.acall(ctx, plate, order.order_id)
    await ctx.entity(account, order.customer).asend(add_up, order)
    return {"plate": plate, "is_insured": is_insured}
