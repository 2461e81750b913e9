"""Trucks bid for loads. Steel and timber race for the one large truck, and the loser plans again.

    orchestrator run sagas/bidding.py haul --each sagas/loads.csv --id '{load_id}'
    orchestrator decisions

A call for bids is a fact, and that sets the trucks off.
"""

from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel, Field

from orchestrator import Conflict, Context, Fact, Orchestrator, Permanent, Saga, Trigger

BIDDING_S = 1
MAX_PLANS = 5
HAULIER = "an outside haulier"


class Truck(NamedTuple):
    pallets: int
    cents_a_km: int


TRUCKS = {"VAN-1": Truck(6, 80), "VAN-2": Truck(6, 95), "TRK-9": Truck(24, 140)}


class Load(BaseModel):
    load_id: str = Field(min_length=1)
    pallets: int = Field(gt=0)
    km: int = Field(gt=0)


haul = Saga("haul", input=Load)


@haul.step
def book(ctx: Context[Load]) -> str:
    load = ctx.input
    for plan in range(1, MAX_PLANS + 1):
        call = f"calls/{ctx.run_id}/{plan}"
        ctx.decisions.auction(
            call, timeout=BIDDING_S, require={"pallets": load.pallets}, default=None, subject=load
        )
        ctx.facts.put(call, load, expected_version=0)
        award = ctx.decision(call)
        if award.choice is None:
            return HAULIER
        offers = next(bid.offers for bid in award.bids if bid.bidder == award.choice) or {}
        # The truck was free when it bid, but it may have won another load since.
        with suppress(Conflict):
            ctx.facts.put(f"bookings/{award.choice}", ctx.run_id, expected_version=int(offers["booking"]))
            return str(award.choice)
    raise Permanent(f"other loads took its truck {MAX_PLANS} times")


@book.compensate
def free_truck(ctx: Context[Load], _: str | None) -> None:
    for booking in ctx.facts.list("bookings/"):
        if booking.value == ctx.run_id:
            ctx.facts.put(booking.key, None, expected_version=booking.version)


@haul.step
def confirm(ctx: Context[Load]) -> str:
    return f"{ctx.input.load_id} goes with {ctx.result(book)}"


bidding = Saga("bidding", input=Fact[Load])


@bidding.step(each=lambda ctx: list(TRUCKS))
def bid(ctx: Context[Fact[Load]]) -> None:
    truck, booking = TRUCKS[ctx.item], ctx.facts.get(f"bookings/{ctx.item}")
    if booking.value is None:
        cost = truck.cents_a_km * ctx.input.value.km
        ctx.decisions.get(ctx.input.key).bid(ctx.item, cost, pallets=truck.pallets, booking=booking.version)


app = Orchestrator(sagas=[haul], triggers=[Trigger(bidding, on="calls/*")], facts={"calls/*": Load})
