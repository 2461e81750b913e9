"""Keep a cart for each customer. What is in a cart is held in the warehouse, until it is bought or expires.

    orchestrator entity call sagas/cart.py cart 'Alder Bakery' add --input '{"sku": "COFFEE"}' --execute
    orchestrator entity get cart 'Alder Bakery'
    orchestrator entity call sagas/cart.py cart 'Alder Bakery' check_out --execute

A cart's key is the account that pays for it.
"""

from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from orchestrator import Context, Entity, Orchestrator, Permanent, step
from sagas.back_office import Office, back_office, charge
from sagas.services import Declined

PRICE_CENTS = {"FLOUR": 9_000, "OLIVE-OIL": 52_000, "COFFEE": 38_000, "PAPER": 7_000, "SAFFRON": 900_000}
EXPIRY = timedelta(hours=1)


class Item(BaseModel):
    sku: str
    pallets: int = Field(default=1, gt=0, le=1_000_000)


class Cart(BaseModel):
    # Each item is under the key by which the warehouse holds it.
    items: dict[str, Item] = {}
    expires: datetime | None = None


@step
def hold(ctx: Office, item: Item) -> str:
    try:
        ctx.deps.warehouse.allocate(item.sku, item.pallets, key=ctx.idempotency_key)
    except Declined as answer:
        raise Permanent(str(answer)) from None
    return ctx.idempotency_key


@hold.compensate
def drop_hold(ctx: Office, key: str | None) -> None:
    ctx.deps.warehouse.give_back(key=ctx.forward_key)


# Another customer may take released stock at once, so a handler that has begun to release must finish.
@step(pivot=True)
def release(ctx: Office, keys: list[str]) -> None:
    for key in keys:
        ctx.deps.warehouse.give_back(key=key)


cart = Entity("cart", state=Cart)


@cart.handler
def add(ctx: Context, state: Cart, item: Item) -> int:
    """Returns the new total, in cents."""
    state.items[hold(ctx, item)] = item
    state.expires = ctx.now() + EXPIRY
    ctx.entity(cart, ctx.entity_key).send(expire, delay=EXPIRY)
    return total(state)


@cart.handler
def remove(ctx: Context, state: Cart, sku: str) -> int:
    """Returns the new total, in cents."""
    take_out(ctx, state, [key for key, item in state.items.items() if item.sku == sku])
    return total(state)


@cart.handler
def check_out(ctx: Context, state: Cart) -> int:
    """Returns what was paid, in cents. If the card is declined, the cart stays as it was."""
    if not state.items:
        raise Permanent("the cart is empty")
    cents, state.items = total(state), {}
    charge(ctx, ctx.entity_key, cents)
    return cents


@cart.handler
def expire(ctx: Context, state: Cart) -> None:
    """Empties the cart, unless something has been added since this call was sent."""
    if state.expires is not None and state.expires <= ctx.now():
        take_out(ctx, state, list(state.items))


def take_out(ctx: Context, state: Cart, keys: list[str]) -> None:
    if keys:
        release(ctx, keys)
    for key in keys:
        del state.items[key]


def total(state: Cart) -> int:
    return sum(PRICE_CENTS[item.sku] * item.pallets for item in state.items.values())


app = Orchestrator(entities=[cart], lifespan=back_office)
