"""What `@step` accepts and refuses, and how a call's arguments reach the step and its compensation."""

import functools
import socket
from datetime import date
from decimal import Decimal

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from pydantic import BaseModel

from orchestrator import (
    Context,
    DefinitionError,
    InvalidInput,
    Orchestrator,
    Permanent,
    Retry,
    Saga,
    step,
    workflow,
)
from tests.helpers import data_of, types


class Order(BaseModel):
    cents: int = 0
    lines: list[str] = []


class Receipt(BaseModel):
    id: str


def charge(ctx: Context, order: Order, note: str) -> Receipt:
    return Receipt(id=note)


def calling(called, *args, then_fail=False, **kwargs):
    @workflow
    def caller(ctx):
        result = called(ctx, *args, **kwargs)
        if then_fail:
            raise Permanent("later")
        return repr(result)

    return caller


def traced(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def with_session(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, session="session", **kwargs)

    return wrapper


def without_ctx(order: Order): ...
def ctx_second(order, ctx): ...
def method(self, ctx): ...
async def async_key(ctx): ...
def key_of_receipt(ctx, receipt: Receipt, note): ...
def key_without_ctx(order: Order): ...
def generator(ctx):
    yield


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        ("charge", {}, "must be a callable, not 'charge'. Options go by keyword"),
        (lambda: None, {}, r"called as fn\(ctx\)"),
        (without_ctx, {}, "takes 'order' first, but its first parameter must be ctx"),
        (ctx_second, {}, "takes 'order' first"),
        (method, {}, "is a method, but a worker has no object"),
        (generator, {}, "is a generator"),
        (step(charge, name="once"), {}, r"must be a plain function, and Step\('once'\) is not"),
        (calling(None), {}, "must be a plain function, and Workflow"),
        (charge, {"name": ""}, "name is empty"),
        (charge, {"retyr": 1}, "Did you mean 'retry'"),
        (charge, {"each": list}, "each=, which is for the steps of a graph"),
        (charge, {"key": "customer"}, "key= of step 'charge' must be a callable"),
        (charge, {"key": lambda ctx, order: 1}, r"fn\(ctx, order, note\), but takes \(ctx, order\)"),
        (charge, {"key": key_of_receipt}, "gets the argument 'order' as Order.*annotated as Receipt"),
        (charge, {"key": key_without_ctx}, "its first parameter must be ctx"),
        (charge, {"affinity": async_key}, "affinity= of step 'charge' is async"),
        (charge, {"on_failure": lambda ctx: 1}, r"called as fn\(ctx, error\)"),
    ],
)
def test_a_bad_step_is_refused_where_it_is_declared(fn, options, message):
    with pytest.raises(DefinitionError, match=message):
        step(fn, **options)


def without_result(ctx, order: Order, note: str): ...
def other_argument(ctx, receipt, order: Receipt, note): ...
def without_none(ctx, receipt: Receipt, order, note): ...


@pytest.mark.parametrize(
    ("undo", "message"),
    [
        (lambda ctx: None, r"called as fn\(ctx, result\)"),
        (lambda ctx, receipt, order: None, r"called as fn\(ctx, result, order, note\)"),
        (traced(lambda ctx, receipt, note, other, more: None), r"called as fn\(ctx, result, order, note\)"),
        (lambda ctx, receipt, note, order: None, "would get the argument 'order' as 'note'"),
        (without_result, "gets the result as Receipt, but that parameter is annotated as Order"),
        (other_argument, "gets the argument 'order' as Order"),
        (without_none, r"add `\| None`"),
        (step(charge, name="refund"), "must be a plain function"),
    ],
)
def test_a_compensation_that_does_not_fit_is_refused(undo, message):
    with pytest.raises(DefinitionError, match=message):
        step(charge).compensate(undo)


def takes_socket(ctx, connection: socket.socket): ...
def gives_socket(ctx) -> socket.socket: ...
def takes_unknown(ctx, order: "Nowhere"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (takes_socket, "The argument 'connection' of step 'takes_socket'.*cannot be stored"),
        (gives_socket, "Step 'gives_socket' has a result that.*cannot be stored"),
        (takes_unknown, "The argument 'order'.*name 'Nowhere' is not defined"),
    ],
)
def test_a_type_that_cannot_be_stored_is_refused_with_the_application(fn, message):
    with pytest.raises(DefinitionError, match=message):
        Orchestrator(sagas=[calling(step(fn))])


@pytest.mark.parametrize("arguments", [(), (None, Order()), (Order(), "note")])
def test_a_call_outside_a_run_is_refused(arguments):
    effects = []
    called = step(lambda ctx, *args: effects.append(args), name="effect")

    for call in (called, called.acall, called.start):
        with pytest.raises(DefinitionError, match=r"only inside a run.*effect\.fn"):
            call(*arguments)
    assert not effects


def test_a_call_that_forgets_ctx_fails_at_once(app):
    called, saga = step(charge), Saga("saga")
    saga.step(lambda ctx: called(Order(), "note"), name="outer")

    status = app.run(saga).status()

    assert (status.status, status.steps["outer"].attempts) == ("compensated", 1)
    assert "takes ctx as its first positional argument, and not Order(" in status.error.message


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((Order(),), {}, "missing a required argument: 'note'"),
        ((Order(), "a", 1, 2), {}, "too many positional arguments"),
        ((Order(), "a"), {"not": 1}, "unexpected keyword argument 'not'"),
        ((Receipt(id="r"), "a"), {}, "The argument 'order' of step 'effect'"),
        ((Order(), "\ud800"), {}, "The argument 'note' of step 'effect'"),
        ((Order(), "a", object()), {}, "The argument 'more' of step 'effect'"),
        ((Order(), "a", float("nan")), {}, "The argument 'more' of step 'effect'"),
        ((Order(), "a", Order()), {}, "The argument 'more' of step 'effect'"),
    ],
)
def test_a_bad_argument_fails_before_any_effect(app, args, kwargs, message):
    effects = []

    @step
    def effect(ctx, order: Order, note: str, more=None):
        effects.append(order)

    run = app.run(calling(effect, *args, **kwargs))

    assert (run.status().error.type, effects) == (InvalidInput.__name__, [])
    assert message in run.status().error.message
    assert "StepCalled" not in types(run)


def test_every_kind_of_parameter_reaches_the_step_and_its_compensation(app):
    got = []

    @step
    def book(ctx, day: date, /, price: Decimal = Decimal(1), *more: date, note: str = "", **fees: Decimal):
        got.append((day, price, more, note, fees))

    @book.compensate
    def cancel(ctx, result, *args, **kwargs):
        got.append((args, kwargs))

    day, fee = date(2030, 1, 2), Decimal("0.5")
    app.run(calling(book, day, "2.50", day, then_fail=True, tax=fee))

    assert got == [
        (day, Decimal("2.50"), (day,), "", {"tax": fee}),
        ((day, Decimal("2.50"), day), {"note": "", "tax": fee}),
    ]


@pytest.mark.parametrize("fn", [lambda ctx, *ids: 7, lambda ctx, id: 7, lambda ctx, id=0, **more: 7])
def test_a_compensation_may_take_only_the_result(app, fn):
    undone, called = [], step(fn, name="called")
    called.compensate(lambda ctx, result: undone.append(result))

    status = app.run(calling(called, 1, then_fail=True)).status()

    assert (status.status, undone) == ("compensated", [7])


def test_a_default_that_is_never_passed_may_have_any_type(app):
    @step
    def connect(ctx, port: int, note: str = None, kind: socket.socket | None = None) -> int:  # noqa: RUF013
        return port

    assert app.run(calling(connect, 5, None)).result() == "5"


def test_a_decorator_may_supply_arguments(app):
    got = []

    @step
    @with_session
    def save(ctx, order: Order, session=None):
        got.append((order, session))

    @save.compensate
    @with_session
    def delete(ctx, result, order, *, session):
        got.append((order, session))

    app.run(calling(save, Order(cents=1), then_fail=True))

    assert got == [(Order(cents=1), "session")] * 2


@pytest.mark.parametrize("decorate", [traced, lambda fn: fn])
def test_a_compensation_gets_the_defaults_of_a_decorated_step(app, decorate):
    got, called = [], step(traced(lambda ctx, cents, note="none", *, copies=1: None), name="called")
    called.compensate(decorate(lambda ctx, result, cents, note, *, copies: got.append((cents, note, copies))))

    app.run(calling(called, 5, then_fail=True))

    assert got == [(5, "none", 1)]


class Bank:
    def __init__(self, name):
        self.name = name

    def __call__(self, ctx, order: Order) -> Receipt:
        return Receipt(id=f"{self.name} {order.cents}")

    async def pay(self, ctx, order: Order) -> Receipt:
        return self(ctx, order)


def pay_at(bank, ctx, order: Order) -> Receipt:
    return Bank(bank)(ctx, order)


@pytest.mark.parametrize(
    "fn", [Bank("a"), Bank("a").pay, traced(Bank("a").__call__), functools.partial(pay_at, "a")]
)
def test_any_callable_is_a_step_with_its_types(app, fn):
    assert app.run(calling(step(fn), {"cents": 5})).result() == "Receipt(id='a 5')"


def test_an_actor_gets_the_arguments_of_the_call(app):
    got = []

    @dramatiq.actor(broker=StubBroker())
    def send(to: str, *, copies: int = 1) -> int:
        got.append(("send", to, copies))
        return copies

    @dramatiq.actor(broker=StubBroker())
    def recall(to, copies):
        got.append(("recall", to, copies))

    called = step(send, retry=Retry(max_attempts=1))
    called.compensate(recall)
    app.run(calling(called, "ada", copies=2, then_fail=True))

    assert got == [("send", "ada", 2), ("recall", "ada", 2)]


@pytest.mark.parametrize(
    ("key", "stored"), [(lambda ctx, order, note: order.cents, "5"), (lambda ctx: "a", "a")]
)
def test_a_key_function_gets_the_arguments_or_only_ctx(app, key, stored):
    app.run(calling(step(charge, key=key), {"cents": 5}, note="note"))

    assert data_of(app, "StepCalled", "key") == [(stored,)]


def test_a_typo_in_a_key_function_is_named(app):
    run = app.run(calling(step(charge, key=lambda ctx, order, note: order.cent), Order(), "note"))

    assert str(run.status().error).startswith("DefinitionError: key= of step 'charge' fails: 'Order' object")
    assert "StepCalled" not in types(run)


def test_a_graph_takes_a_step_that_needs_no_arguments(app):
    undone, saga = [], Saga("saga")
    ping = step(lambda ctx: "pong", name="ping")
    ping.compensate(lambda ctx, result: undone.append(result))
    saga.step(ping)
    saga.step(lambda ctx: 1 / 0, name="fail", retry=Retry(max_attempts=1))

    app.run(saga)

    assert undone == ["pong"]
    with pytest.raises(DefinitionError, match="takes 'order', but the steps of a graph take only ctx"):
        saga.step(step(charge))


def test_a_step_cannot_be_declared_inside_a_run(app):
    @workflow
    def declares(ctx):
        step(lambda ctx: 1, name="inner")

    assert "is declared inside a running workflow" in app.run(declares).status().error.message


def test_a_pass_that_changes_an_unset_field_differently_escalates(make_app):
    line = ["tea"]

    @step
    def save(ctx, order: Order): ...

    @workflow
    def fill(ctx):
        order = Order()
        order.lines.append(line[0])
        save(ctx, order)
        ctx.wait_for("go")

    run = make_app(fill).run(fill)
    line[0], later = "coffee", make_app(fill)
    run.signal("go")
    later.drain()

    assert run.status().status == "escalated"
