"""An existing Dramatiq actor as a step."""

import asyncio
import functools
from datetime import date

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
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
