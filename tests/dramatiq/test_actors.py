"""An existing Dramatiq actor as a step."""

import asyncio
import functools
import threading
from datetime import date

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import Retries, TimeLimitExceeded
from pydantic import BaseModel

from orchestrator import Context, Permanent, Retry, RunFailed, Saga
from tests.helpers import PATIENCE_S, eventually, saga_of


class Order(BaseModel):
    order_id: int
    due: date


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def actor():
    """Nothing is sent to this broker: as a step, an actor is only called."""
    broker = StubBroker()
    return lambda fn=None, **options: dramatiq.actor(fn, broker=broker, **options)


def test_one_actor_serves_messages_and_steps_in_one_process(redis, make_app, hosted):
    calls, broker = [], make_app(broker=redis.url()).broker

    @dramatiq.actor(broker=broker, queue_name="mail")
    def send_receipt(order_id, due, copy=False):
        calls.append((order_id, due, copy))

    app = make_app(saga := saga_of(send_receipt, input=Order), broker=broker)
    with hosted(broker, queues={"mail"}):
        status = app.start(saga, Order(order_id=1, due=date(2027, 1, 2))).wait(PATIENCE_S)
        send_receipt.send(2, "2027-01-03")
        eventually(lambda: len(calls) == 2)

    assert (list(status.steps), calls) == (
        ["send_receipt"],
        [(1, "2027-01-02", False), (2, "2027-01-03", False)],
    )


@pytest.mark.parametrize(
    ("fn", "input", "result"),
    [
        (lambda: "bare", {"a": 1}, "bare"),
        (lambda b, *, a: [b, a], {"a": 1, "b": 2, "c": 3}, [2, 1]),
        (lambda **fields: fields, {"a": 1}, {"a": 1}),
        (lambda payload: payload, {"a": 1}, {"a": 1}),
        (lambda value: value, 7, 7),
        (lambda value: value, None, None),
        (lambda items: items, [1, 2], [1, 2]),
        (lambda a, b: a - b, [5, 3], 2),
        (lambda *terms: sum(terms), [5, 3], 8),
        (lambda days=30: days, 365, 365),
        (lambda a, b=None: [b, a], [7, "x"], ["x", 7]),
        (lambda verbose=False: verbose, {"a": 1}, False),
        (lambda ctx: ctx.attempt, {"ctx": 9}, 1),
    ],
)
def test_its_arguments_come_from_the_input(app, actor, fn, input, result):
    assert app.run(saga_of(actor(fn)), input).result() == result


def test_its_own_decorators_still_apply(app, actor):
    def with_database(fn):
        return functools.wraps(fn)(lambda **fields: fn("database", **fields))

    @actor
    @with_database
    async def look_up(database, order_id):
        return [database, order_id]

    assert app.run(saga_of(look_up), {"order_id": 1}).result() == ["database", 1]


def test_an_input_that_does_not_fill_it_is_named_and_not_retried(app, actor):
    run = app.run(saga_of(actor(lambda a, b: 1, actor_name="add")), {"a": 1})

    with pytest.raises(RunFailed, match=r"Actor 'add' takes \(a, b\).*missing a required argument: 'b'"):
        run.result()
    assert run.status().steps["add"].attempts == 1


def test_async_and_typed_actors_and_actors_as_undos(app, actor):
    undone, saga = [], Saga("saga", input=Order)

    @saga.step
    @actor
    async def book(order_id: int) -> date:
        await asyncio.sleep(0)
        return date(2027, 1, order_id)

    @saga.step
    @actor
    def check(context: "Context[Order]") -> None:
        raise Permanent(repr(context.result(book)))

    book.compensate(actor(lambda order_id, result: undone.append((order_id, result)), actor_name="unbook"))
    check.compensate(actor(lambda ctx, result: undone.append(ctx.input.order_id), actor_name="uncheck"))
    status = app.run(saga, Order(order_id=5, due=date(2027, 1, 1))).status()

    assert (status.error.message, undone) == ("datetime.date(2027, 1, 5)", [5, (5, "2027-01-05")])


def test_its_options_carry_over_unless_the_step_gives_its_own(app, actor):
    def attempts(name, step, **options):
        status = app.run(
            saga_of(actor(lambda: 1 / 0, actor_name=name, **options), name=name, **step)
        ).status()
        return status.steps[name].attempts

    assert (
        attempts("once", {}, max_retries=0, max_backoff=None, time_limit=None)
        == attempts("throws", {}, throws=ZeroDivisionError)
        == 1
    )
    assert attempts("five", {}, max_retries=4, min_backoff=1, time_limit=2_500, queue_name="sums") == 5
    assert attempts("own", {"retry": Retry(2, 0)}, max_retries=4, time_limit=float("inf")) == 2
    [plan] = [
        each.data["plan"] for each in app.events() if "plan:" in each.stream and "five" in str(each.data)
    ]
    assert (plan["steps"][0]["do"]["timeout"], plan["steps"][0]["do"]["queue"]) == (2.5, "sums")


def below(count):
    return lambda retries, error: retries < count and isinstance(error, OSError)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
@pytest.mark.parametrize(
    ("of_broker", "of_actor", "calls"),
    [
        ({}, {"retry_when": below(0)}, 1),
        ({}, {"retry_when": below(4), "max_retries": 0}, 5),
        ({}, {"retry_when": lambda retries, error: 1 / 0}, 1),
        ({"retry_when": below(1)}, {"max_retries": 9}, 2),
        ({"max_retries": 0}, {}, 1),
        ({"max_retries": 4}, {}, 5),
        ({"max_retries": 0}, {"max_retries": 1}, 2),
        (None, {}, 1),
    ],
)
def test_it_is_called_as_often_as_dramatiq_would_and_then_undone(make_app, of_broker, of_actor, calls):
    broker = StubBroker(middleware=[] if of_broker is None else [Retries(max_backoff=1, **of_broker)])
    seen, saga = [], Saga("saga")

    @dramatiq.actor(broker=broker, **of_actor)
    def charge():
        seen.append("charge")
        raise OSError("no answer")

    worker = dramatiq.Worker(broker, worker_timeout=10, worker_threads=1)
    worker.start()
    charge.send()
    broker.join("default", fail_fast=False)
    worker.stop()
    assert len(seen) == calls
    seen.clear()
    saga.step(charge).compensate(lambda ctx, result: seen.append("undo"))

    status = make_app(policies={"max_attempts": 3}).run(saga).status()

    assert (seen, status.error.type) == (["charge"] * calls + ["undo"], "OSError")


def test_a_steps_own_retry_replaces_only_the_settings_that_it_gives(app, actor):
    once = actor(lambda: 1 / 0, actor_name="once", max_retries=0)

    assert app.run(saga_of(once, retry=Retry(initial_delay=0))).status().steps["once"].attempts == 1


def test_retry_when_is_asked_about_a_timeout_before_the_actor_is_called_again(app, actor):
    calls, asked, over = [], [], threading.Event()

    @actor(time_limit=50, max_backoff=1, retry_when=lambda count, error: asked.append((count, type(error))))
    def slow():
        calls.append(1)
        over.wait(PATIENCE_S)

    status = app.run(saga_of(slow)).status()
    over.set()

    assert (status.status, status.error.type) == ("compensated", "TimeoutError")
    assert (calls, asked) == ([1], [(0, TimeLimitExceeded)])
