"""The application that is soaked: one saga that uses many features. Its input decides what goes wrong."""

import asyncio
import os
import time

from pydantic import BaseModel
from sqlalchemy import text

from orchestrator import Orchestrator, Permanent, Retention, Retry, Saga, View

AGAIN = Retry(max_attempts=5, initial_delay=0.05)
_TIMEOUT_S = 0.5

part = Saga("part", input=int)
part.step(lambda ctx: ctx.input * 2, name="double")


class Errand(BaseModel):
    number: int
    notes: str


errand = Saga("errand", input=Errand)


@errand.step(retry=AGAIN)
def book(ctx):
    if ctx.input.number % 5 == 0 and ctx.attempt == 1:
        raise ConnectionError("try again")
    ctx.transaction("enter", lambda session: _add(session, "bookings"))
    ctx.emit("Booked", {})


@book.compensate
async def unbook(ctx, _):
    await asyncio.sleep(0)


@errand.step(retry=AGAIN, timeout=_TIMEOUT_S)
def dawdle(ctx):
    """Its thread outlives its claim, and brings a late result."""
    if ctx.input.number % 20 == 1 and ctx.attempt == 1:
        time.sleep(2 * _TIMEOUT_S)


@errand.step(retry=AGAIN, timeout=_TIMEOUT_S)
async def hang(ctx):
    if ctx.input.number % 20 == 2 and ctx.attempt == 1:
        await asyncio.Event().wait()


@errand.step
def delegate(ctx):
    ctx.sleep("rest", 0.1)
    ctx.facts.update(f"errands/{ctx.input.number % 50}", lambda count: (count or 0) + 1)
    return ctx.call("part", part, ctx.input.number)


@errand.step
async def hand_over(ctx):
    if ctx.input.number % 7 == 3:
        raise Permanent("nobody is home")
    return await ctx.await_for("go", timeout=60)


tally = View("tally")


@tally.on("Booked")
def count(event, session):
    _add(session, "seen")


def _add(session, name):
    session.execute(text("UPDATE counters SET total = total + 1 WHERE name = :name"), {"name": name})


broker_url = os.environ.get("SOAK_BROKER") or None
app = Orchestrator(sagas=[errand, part], views=[tally], retention=Retention(1, every=3), broker=broker_url)
broker = app.broker if broker_url else None
