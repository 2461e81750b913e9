"""Ship an order: reserve a truck, allocate stock, charge, plan a route, dispatch.

What fails halfway is undone.

    orchestrator run sagas/logistics.py shipment --each sagas/orders.csv --id 'order-{order_id}'

The three services keep their databases in `LOGISTICS_DIR` (default: `logistics-data`). Each worker serves
its own weather, unless `LOGISTICS_WEATHER` has the URL of a `python -m sagas.weather`. Stop that one, and its
breaker opens: routes are planned without it, and nobody waits for it until it is back.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import date
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel, Field

from orchestrator import Breaker, Context, ErrorInfo, Orchestrator, Permanent, Retry, Saga
from sagas import weather
from sagas.services import Declined, Services


class Order(BaseModel):
    order_id: str = Field(min_length=1)
    customer: str = Field(min_length=1)
    sku: str = Field(min_length=1)
    pallets: int = Field(gt=0, le=1_000_000)
    amount: Decimal = Field(gt=0, max_digits=12, decimal_places=2)
    deliver_by: date


class Truck(BaseModel):
    plate: str


class Receipt(BaseModel):
    reference: str
    amount: Decimal


class Route(BaseModel):
    road: str
    sky: str | None


Shipping = Context[Order, Services]

shipment = Saga("shipment", input=Order)
# Each attempt is safe to repeat, so a worker's death costs time, not the order.
PERSISTENT = Retry(max_attempts=8, initial_delay=0.2)


@contextmanager
def no_is_final() -> Iterator[None]:
    """A service that says no will say so again. Any other error, such as a locked file, is retried."""
    try:
        yield
    except Declined as answer:
        raise Permanent(str(answer)) from None


@shipment.step(retry=PERSISTENT)
@no_is_final()
def reserve_truck(ctx: Shipping) -> Truck:
    return Truck(plate=ctx.deps.fleet.reserve(ctx.input.pallets, key=ctx.idempotency_key))


@reserve_truck.compensate
def release_truck(ctx: Shipping, truck: Truck | None) -> None:
    ctx.deps.fleet.give_back(key=ctx.forward_key)


@shipment.step(retry=PERSISTENT)
@no_is_final()
def allocate_stock(ctx: Shipping) -> None:
    ctx.deps.warehouse.allocate(ctx.input.sku, ctx.input.pallets, key=ctx.idempotency_key)


@allocate_stock.compensate
def return_stock(ctx: Shipping, _: None) -> None:
    ctx.deps.warehouse.give_back(key=ctx.forward_key)


@shipment.step(retry=PERSISTENT)
@no_is_final()
def charge(ctx: Shipping) -> Receipt:
    order = ctx.input
    ctx.deps.payments.charge(order.customer, int(order.amount * 100), key=ctx.idempotency_key)
    return Receipt(reference=ctx.idempotency_key, amount=order.amount)


@charge.compensate
def refund(ctx: Shipping, receipt: Receipt | None) -> None:
    ctx.deps.payments.give_back(key=ctx.forward_key)


def safest_route(ctx: Shipping, error: ErrorInfo) -> Route:
    return Route(road="valley", sky=None)


@shipment.step(
    retry=Retry(max_attempts=4, initial_delay=0.05),
    breaker=Breaker("weather", failure_threshold=5, recovery_timeout=2),
    on_failure=safest_route,
)
def plan_route(ctx: Shipping) -> Route:
    sky = ctx.deps.weather.forecast(ctx.input.deliver_by)
    return Route(road="valley" if sky == "snow" else "pass", sky=sky)


@shipment.step(retry=PERSISTENT)
@no_is_final()
def dispatch(ctx: Shipping) -> str:
    order, truck = ctx.input, ctx.result(reserve_truck)
    ctx.deps.fleet.dispatch(truck.plate, order.order_id, key=ctx.idempotency_key)
    return f"on {truck.plate} by the {ctx.result(plan_route).road} road, due {order.deliver_by}"


@dispatch.compensate
def recall(ctx: Shipping, _: str | None) -> None:
    ctx.deps.fleet.recall(key=ctx.forward_key)


@contextmanager
def services() -> Iterator[Services]:
    folder, given = (
        Path(os.environ.get("LOGISTICS_DIR", "logistics-data")),
        os.environ.get("LOGISTICS_WEATHER"),
    )
    with nullcontext(given) if given else weather.serving() as url, Services(folder, url) as opened:
        yield opened


app = Orchestrator(sagas=[shipment], lifespan=services)
