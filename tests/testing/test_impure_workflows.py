"""`prove` finds the real clock, randomness and effects in a workflow's own function, with their lines."""

import asyncio
import logging
import os
import random
import secrets
import socket
import sqlite3
import sys
import time
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from itertools import count
from pathlib import Path
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, field_validator

from orchestrator import Entity, StepFailed, step, workflow
from orchestrator.testing import prove
from tests.testing.fake_services import faults_in

# A workflow that fails by itself only causes a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@step
def note(ctx, value=None):
    return [time.time(), random.random()]


def failure(saga, **options):
    with pytest.raises(AssertionError) as raised:
        prove(saga, **options)
    assert sys.getprofile() is None
    return str(raised.value)


def line_of(function, offset=0):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


IMPURE = [
    ("time.time()", lambda: time.time()),
    ("time.monotonic_ns()", lambda: time.monotonic_ns()),
    ("datetime.now()", lambda: datetime.now(UTC)),
    ("date.today()", lambda: date.today()),
    ("random.random()", lambda: random.random()),
    ("random.randint()", lambda: random.randint(1, 1)),
    ("random.Random()", lambda: random.Random()),
    ("uuid.uuid4()", lambda: uuid4()),
    ("secrets.token_hex()", lambda: secrets.token_hex()),
    ("os.urandom()", lambda: os.urandom(1)),
]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("name", "read"), IMPURE)
def test_the_clock_and_chance_are_found_even_if_no_replay_differs(name, read, is_async):
    def plain(ctx):
        note(ctx)
        note(ctx, read() is None)

    async def awaiting(ctx):
        async def branch():
            await note.acall(ctx, read() is None)

        await asyncio.gather(note.acall(ctx), branch())

    message = failure(workflow(awaiting if is_async else plain, name="w"), check=lambda status: None)

    assert f"Workflow 'w' calls {name} at {line_of(read)}. A replay" in message
    assert ("ctx.now()" if "time" in name or "date" in name else "ctx.random() or ctx.uuid()") in message


def test_a_real_sleep_is_found_without_sleeping():
    saga = workflow(nap := lambda ctx: time.sleep(86_400), name="w")

    assert f"calls time.sleep() at {line_of(nap)}. That holds a thread" in failure(saga)


def test_a_reading_that_only_a_fault_leads_to_is_found_in_a_handler():
    def add(ctx, state):
        try:
            note(ctx)
        except StepFailed:
            state["failed at"] = time.time()

    message = failure(Entity("cart", state=dict).handler(add))

    assert faults_in(message) == ["Step 'note' fails on every attempt, before its effect."]
    assert f"Handler 'cart.add' calls time.time() at {line_of(add, 4)}" in message


@dataclass
class Ticket:
    id: UUID = field(default_factory=uuid4)


class Order(BaseModel):
    id: UUID = Field(default_factory=uuid4)


@pytest.mark.parametrize("model", [Ticket, Order])
def test_a_default_that_is_drawn_by_chance_fails_only_if_it_reaches_a_call(model):
    def order(ctx, is_used):
        made = model()
        note(ctx, str(made.id) if is_used else None)

    message = failure(workflow(order), input=True)

    assert "Workflow 'order' differs from its earlier pass" in message and line_of(order, 2) in message
    assert f"The cause may be that workflow 'order' calls uuid.uuid4() at {line_of(order, 1)}." in message
    assert prove(workflow(order), False, scenarios=1).outcomes == {"completed": 1}


def test_outside_data_that_changes_is_found_by_the_replay():
    numbers = count()
    saga = workflow(order := lambda ctx: note(ctx, next(numbers)), name="w")

    assert f"""but this pass has it with {{"value": 1}} ({line_of(order)})""" in failure(saga)


class Slot(BaseModel):
    at: datetime

    @field_validator("at")
    @classmethod
    def is_past(cls, at):
        assert at < datetime.now(UTC)
        return at


@pytest.mark.parametrize("is_async", [False, True])
def test_what_replays_faithfully_raises_no_alarm(is_async, caplog):
    caplog.set_level(logging.INFO, "shop")

    def common(ctx, slot):
        logging.getLogger("shop").info("An order has come.")
        print("An order has come.")
        drawn = random.Random(ctx.random()).choice("abc")
        return [drawn, str(ctx.uuid()), ctx.now().timestamp(), time.strftime("%Y", slot.at.timetuple())]

    def plain(ctx, slot: Slot):
        note(ctx, [*common(ctx, slot), ctx.checkpoint("at", lambda: time.time())])

    async def awaiting(ctx, slot: Slot):
        await asyncio.sleep(0.0001)
        await note.acall(ctx, [*common(ctx, slot), await ctx.acheckpoint("at", lambda: time.time())])

    proof = prove(workflow(awaiting if is_async else plain), {"at": "2020-01-01T00:00Z"}, scenarios=20)

    assert proof.scenarios == 20 and "An order has come." in caplog.text


@pytest.mark.parametrize(("place", "wait"), [(0, "the call 'note'"), (1, "the end")])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_effect_in_the_function_is_found_wherever_it_is(place, wait, is_async):
    sent = []

    def plain(ctx):
        sent.extend(["mail"] * (place == 0))
        note(ctx)
        sent.extend(["mail"] * (place == 1))

    async def awaiting(ctx):
        sent.extend(["mail"] * (place == 0))
        await note.acall(ctx)
        sent.extend(["mail"] * (place == 1))

    saga = workflow(awaiting if is_async else plain, name="w")

    for options in ({}, {"check": lambda status: len(sent) <= 1, "reset": sent.clear}):
        message = failure(saga, **options)
        assert "The growth of `sent` is 1 when resumed in place" in message
        assert f"The code before {wait} of workflow 'w' ran again" in message and "into a step" in message


def test_io_in_the_function_fails_with_its_line_unless_check_accepts_it():
    own, other = socket.socketpair()
    with own, other, closing(sqlite3.connect(":memory:")) as database:
        for what, act in {
            "uses the network": lambda ctx: own.send(b"!"),
            "uses a database": lambda ctx: database.execute("SELECT 1").fetchone()[0],
            "writes to a file": lambda ctx: Path("receipt").write_text("paid"),
        }.items():
            saga = workflow(act, name="w")

            assert f"Workflow 'w' {what} at {line_of(act)}" in failure(saga)
            assert f"check accepts: workflow 'w' {what}" in str(prove(saga, check=bool, scenarios=1))
