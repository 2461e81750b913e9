"""Version 2 of the checkout, which also awards a point for each 100 cents."""

from sqlmodel import Session

from orchestrator import Saga

from .checkout import Checkout, Order, charge, close_sale, reserve, settle
from .database import Sale

checkout = Saga("checkout", input=Order, version=2)
checkout.step(reserve)
checkout.step(charge)
checkout.step(settle)
checkout.on_end(close_sale)


@checkout.step
def award_points(ctx: Checkout) -> None:
    _set_points(ctx, "award", ctx.result(reserve) // 100)


@award_points.compensate
def withdraw_points(ctx: Checkout, result: None) -> None:
    _set_points(ctx, "withdraw", 0)


def _set_points(ctx: Checkout, name: str, points: int) -> None:
    def write(session: Session) -> None:
        session.get_one(Sale, ctx.input.id).points = points

    ctx.transaction(name, write)
