"""How a worker finds the steps that a workflow calls, by their names."""

import sys
from importlib import import_module, invalidate_caches, reload
from types import SimpleNamespace

import pytest

from orchestrator import DefinitionError, InvalidInput, Orchestrator, Retry, step, workflow
from tests.helpers import write

SERVICE = """
from __future__ import annotations
from typing import TYPE_CHECKING
from pydantic import BaseModel
from orchestrator import step

if TYPE_CHECKING:
    from fractions import Fraction
    from orchestrator import Context

undone = []

@step
def book(ctx: Context, part: Fraction) -> Booking:
    return Booking(at=f"{__name__} {part!r}")

@book.compensate
def unbook(ctx: Context, booking: Booking | None, part: Fraction) -> None:
    undone.append((booking, part))

@step
def confirm(ctx: Context) -> str:
    return __name__

class Booking(BaseModel):
    at: str
"""
TRIP = """
import hotels, flights
from orchestrator import workflow

{before}

@workflow
def trip(ctx):
    {call}
    ctx.wait_for("never")
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a module from its source. `hotels` and `flights` both have the steps `book` and `confirm`."""
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("hotels", "flights"):
        write(f"{name}.py", SERVICE)

    def load(source):
        write("trips.py", source)
        invalidate_caches()
        return import_module("trips")

    yield load
    for name in ("hotels", "flights", "trips"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("before", "call"),
    [
        ("", "hotels.book(ctx, '1/2')"),
        ("", "hotels.book(ctx, '1/2'); flights.confirm(ctx)"),
        ("from hotels import book", "[book(ctx, each) for each in ['1/2']]"),
        ("def helper(ctx): hotels.book(ctx, '1/2')", "helper(ctx)"),
        ("STEPS = {'hotel': hotels.book}", "STEPS['hotel'](ctx, '1/2')"),
        ("class Agent:\n    def go(self, ctx): hotels.book(ctx, '1/2')", "Agent().go(ctx)"),
        (
            "class Agent:\n    def go(self, ctx): self.step(ctx, '1/2')\n"
            "agent = Agent(); agent.step = hotels.book; go = agent.go",
            "go(ctx)",
        ),
    ],
)
def test_a_worker_that_never_ran_the_workflow_undoes_its_call(make_app, load, before, call):
    source = TRIP.format(before=before, call=call)
    run = make_app().run(load(source).trip)
    assert run.status().status == "running"
    del sys.modules["trips"]
    trips = load(source)

    run.cancel()
    make_app(trips.trip).drain()

    [(booking, part)] = trips.hotels.undone
    assert (booking, part * 2) == (trips.hotels.Booking(at="hotels Fraction(1, 2)"), 1)
    assert (run.status().status, trips.flights.undone) == ("cancelled", [])


def test_two_steps_of_one_name_are_refused_with_the_application(load):
    trips = load(TRIP.format(before="", call="hotels.book(ctx, 1); flights.book(ctx, 1)"))

    with pytest.raises(DefinitionError, match=r"two steps named 'book': flights\.book and hotels\.book"):
        Orchestrator(sagas=[trips.trip])


class Bank:
    def pay(self, ctx):
        return id(self)


def test_a_second_step_of_one_name_is_refused_when_it_is_called(make_app):
    @workflow
    def twice(ctx):
        for each in ctx.deps:
            each(ctx)

    run = make_app(deps=[step(Bank().pay), step(Bank().pay)]).run(twice)

    assert "two steps named 'pay'" in run.status().error.message
    assert list(run.status().steps) == ["pay", "twice"]


def test_steps_says_which_step_a_name_stands_for(make_app, load):
    hotels, flights = import_module("hotels"), import_module("flights")

    def trip(ctx):
        ctx.deps.book(ctx, "1/2")
        ctx.wait_for("never")

    run = make_app(deps=hotels).run(workflow(trip))
    run.cancel()
    make_app(workflow(trip)).drain()
    assert run.status().status == "compensating"
    make_app(workflow(trip, steps=[hotels.book])).drain()

    assert (run.status().status, len(hotels.undone), flights.undone) == ("cancelled", 1, [])


def test_a_reloaded_module_replaces_its_steps(make_app, load):
    deps = SimpleNamespace(hotels=import_module("hotels"))
    app, trip = make_app(deps=deps), workflow(lambda ctx: ctx.deps.hotels.confirm(ctx), name="trip")
    assert app.run(trip).result() == "hotels"

    write("hotels.py", SERVICE.replace("return __name__", "return 'reloaded hotels'"))
    reload(deps.hotels)

    assert app.run(trip).result() == "reloaded hotels"


def failing(**options):
    @step(**options)
    def charge(ctx):
        raise ConnectionError

    return workflow(lambda ctx: charge(ctx), name="checkout")


@pytest.mark.parametrize(
    ("policies", "options", "attempts"),
    [
        ({"max_attempts": 2, "initial_delay": 0}, {}, 2),
        ({"max_attempts": 2, "initial_delay": 0}, {"retry": Retry(max_attempts=4)}, 4),
        (
            {"sagas": {"checkout": {"steps": {"charge": {"max_attempts": 5, "initial_delay": 0}}}}},
            {"retry": Retry(max_attempts=4)},
            5,
        ),
    ],
)
def test_a_policy_file_applies_to_a_called_step(make_app, policies, options, attempts):
    checkout = failing(**options)

    steps = make_app(checkout, policies=policies).run(checkout).status().steps

    assert (steps["charge"].attempts, steps["checkout"].attempts) == (attempts, 1)


@pytest.mark.parametrize(
    ("name", "message"), [("chrage", "Did you mean 'charge'"), ("checkout", "'checkout'")]
)
def test_a_policy_file_names_only_steps_that_the_workflow_calls(name, message):
    with pytest.raises(InvalidInput, match=message):
        Orchestrator(sagas=[failing()], policies={"sagas": {"checkout": {"steps": {name: {"timeout": 1}}}}})
