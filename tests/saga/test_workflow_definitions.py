"""What `@workflow` and `Debounce` accept and refuse, and how a run's input reaches a workflow."""

import socket
from datetime import timedelta

import pytest
from pydantic import BaseModel

from orchestrator import (
    Conflict,
    Context,
    Debounce,
    DefinitionError,
    InvalidInput,
    Orchestrator,
    Saga,
    step,
    workflow,
)


class Order(BaseModel):
    cents: int
    tags: set[str] = set()


class Receipt(BaseModel):
    id: str


def checkout(ctx: Context, order: Order) -> Receipt:
    return Receipt(id=str(order.cents))


def two_inputs(ctx, order, note): ...
def by_keyword(ctx, *, order): ...
def without_ctx(order: Order): ...
def two_types(ctx: Context[Receipt], order: Order): ...
def method(self, ctx): ...


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        ("checkout", {}, "must be a callable, not 'checkout'"),
        (lambda: None, {}, r"called as fn\(ctx\)"),
        (two_inputs, {}, "takes 'note', but a run has only one input"),
        (by_keyword, {}, "takes 'order', but a run has only one input"),
        (without_ctx, {}, "its first parameter must be ctx"),
        (two_types, {}, r"takes its input as Order, but its ctx is annotated as Context\[Receipt\]"),
        (method, {}, "is a method"),
        (step(checkout), {}, "must be a plain function"),
        (checkout, {"pivot": True}, "'pivot' is not an option of workflow 'checkout'"),
        (checkout, {"retry": 1}, "Retry"),
        (checkout, {"timout": 1}, "Did you mean 'timeout'"),
        (checkout, {"version": "2"}, "version of saga 'checkout' must be a whole number"),
        (checkout, {"queue": ""}, "queue .* is empty"),
        (checkout, {"steps": [checkout]}, "steps= takes a list of CalledStep objects"),
    ],
)
def test_a_bad_workflow_is_refused_where_it_is_declared(fn, options, message):
    with pytest.raises(DefinitionError, match=message):
        workflow(fn, **options)


def test_a_workflow_is_not_a_function_a_graph_or_a_step(app):
    declared = workflow(checkout)

    with pytest.raises(DefinitionError, match=r"cannot be called directly. Start it with app\.run"):
        declared(None, Order(cents=1))
    with pytest.raises(DefinitionError, match="has no graph to add 'more' to"):
        declared.step(lambda ctx: 1, name="more")
    with pytest.raises(DefinitionError, match=r"cannot be a step of saga 'graph'.*ctx\.call"):
        Saga("graph").step(declared)
    with pytest.raises(DefinitionError, match="Call it from a @workflow"):
        app.start(step(checkout))
    assert declared.fn(None, Order(cents=1)) == Receipt(id="1")


def test_an_input_that_cannot_be_stored_is_refused_before_the_run_exists(app):
    def connect(ctx, to: socket.socket): ...

    with pytest.raises(DefinitionError, match=r"The input of workflow 'connect'.*cannot be stored"):
        Orchestrator(sagas=[workflow(connect)])
    for input in (None, Receipt(id="r"), {"cents": "many"}):
        with pytest.raises(InvalidInput, match="The input"):
            app.start(workflow(checkout, name=f"with {type(input).__name__}"), input)
    assert app.runs() == []


def from_ctx(ctx: Context[Order]):
    return ctx.input.cents


def typed_by_ctx(ctx: "Context[Order]", order):
    return order.cents


def with_default(ctx, cents: int = 3):
    return cents


def hidden(*args):
    return with_default(*args)


class Shop:
    def checkout(self, ctx, order: "Order", note="unused"):
        return order.cents


@pytest.mark.parametrize(
    ("fn", "input", "result"),
    [
        (from_ctx, Order(cents=1), 1),
        (typed_by_ctx, Order(cents=1), 1),
        (Shop().checkout, {"cents": 1}, 1),
        (with_default, None, 3),
        (with_default, 0, 0),
        (hidden, None, 3),
        (hidden, 5, 5),
        (lambda ctx, value: value, [1], [1]),
    ],
)
def test_the_input_reaches_the_function_as_its_type(app, fn, input, result):
    assert app.run(workflow(fn), input).result() == result


def test_a_type_may_be_declared_after_the_workflow(app):
    @workflow
    def by_parameter(ctx, later: "Later") -> "list[Later]":
        return [later]

    @workflow
    def by_ctx(ctx: "Context[Later]") -> "list[Later]":
        return [ctx.input]

    class Later(BaseModel):
        n: int

    for each in (by_parameter, by_ctx):
        assert app.run(each, {"n": 1}).result() == [Later(n=1)]


def test_a_start_is_repeated_with_its_first_input_after_the_run_has_continued(app):
    @workflow
    def count(ctx, order: Order) -> int:
        if order.cents == 1:
            ctx.continue_as_new(Order(cents=2))
        return order.cents

    run = app.run(count, Order(cents=1), id="counting")

    # This input is equal to the first, but its JSON differs.
    assert app.start(count, Order(cents=1, tags=set()), id="counting") == run
    assert run.result() == 2
    with pytest.raises(Conflict, match="another input"):
        app.start(count, Order(cents=2), id="counting")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("", 1), "key of a debounce is empty"),
        ((None, 1), "key of a debounce is empty"),
        ((1.5, 1), "must be text, a whole number or a UUID"),
        (("key", 0), "period of a debounce must be more than 0"),
        (("key", "soon"), "period of a debounce"),
        (("key", 1, timedelta(seconds=-1)), "max_wait of a debounce"),
    ],
)
def test_a_bad_debounce_is_refused(arguments, message):
    with pytest.raises(InvalidInput, match=message):
        Debounce(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"debounce": 5}, r"must be a Debounce\(key, period\)"),
        ({"debounce": Debounce("key", 1), "id": "mine"}, "takes no id and no delay"),
        ({"debounce": Debounce("key", 1), "delay": 1}, "takes no id and no delay"),
    ],
)
def test_a_bad_debounced_start_is_refused(app, options, message):
    with pytest.raises(InvalidInput, match=message):
        app.start(workflow(with_default), **options)
    assert app.runs() == []
