"""The checkout saga: reserve the stock, ask for the money, and wait to hear that it came."""

from datetime import timedelta

from pydantic import BaseModel, Field
from sqlmodel import Session

from orchestrator import Context, Permanent, Retry, RunStatus, Saga

from .database import Product, Reservation, Sale
from .payments import Charge, Payments, Settlement

SETTLED = "settled"


class Order(BaseModel):
    id: str = Field(pattern=r"^[\w-]{1,64}$")
    sku: str = Field(pattern=r"^[\w-]{1,64}$")
    quantity: int = Field(gt=0)
    card: str


Checkout = Context[Order, Payments]
checkout = Saga("checkout", input=Order)


@checkout.step
def reserve(ctx: Checkout) -> int:
    """Gives the price of the order, in cents."""
    order = ctx.input

    def take(session: Session) -> int:
        product = session.get(Product, order.sku, with_for_update=True)
        if product is None or product.in_stock < order.quantity:
            raise Permanent(f"there are not {order.quantity} of {order.sku!r} in stock")
        product.in_stock -= order.quantity
        session.add(Reservation(key=ctx.idempotency_key, sku=order.sku, quantity=order.quantity))
        return product.cents * order.quantity

    return ctx.transaction("take", take)


@reserve.compensate
def release(ctx: Checkout, cents: int | None) -> None:
    def put_back(session: Session) -> None:
        if held := session.get(Reservation, ctx.forward_key, with_for_update=True):
            session.get_one(Product, held.sku, with_for_update=True).in_stock += held.quantity
            session.delete(held)

    ctx.transaction("put back", put_back)


@checkout.step(retry=Retry(max_attempts=8))
def charge(ctx: Checkout) -> None:
    asked = Charge(order_id=ctx.input.id, cents=ctx.result(reserve), card=ctx.input.card)
    ctx.deps.charge(ctx.idempotency_key, asked)


@charge.compensate
def void(ctx: Checkout, result: None) -> None:
    ctx.deps.void(ctx.forward_key)


@checkout.step
def settle(ctx: Checkout) -> None:
    if not ctx.wait_for(SETTLED, timeout=timedelta(hours=1), type=Settlement).paid:
        raise Permanent("the card was declined")


@checkout.on_end
def close_sale(ctx: Checkout, status: RunStatus) -> None:
    def close(session: Session) -> None:
        session.get_one(Sale, ctx.input.id).state = "paid" if status.status == "completed" else "failed"

    ctx.transaction("close", close)
