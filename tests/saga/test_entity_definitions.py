"""What `Entity` accepts and refuses, and which changes to each kind of state are kept."""

import socket
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import TypedDict
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from orchestrator import Context, DefinitionError, Entity, InvalidInput, NotFound, Orchestrator, RunFailed


class Item(BaseModel):
    price: Decimal


class Basket(BaseModel):
    items: list[Item] = []


class Cart(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    basket: Basket = Field(default_factory=Basket)
    note: str | None = None


@dataclass
class Box:
    items: list[Item] = field(default_factory=list)


class Counts(TypedDict):
    total: int


@dataclass
class Connected:
    to: socket.socket | None = None


def no_items() -> list[Item]:
    return []


def outcome(app, run):
    app.drain()
    return run.result(timeout=0)


@pytest.mark.parametrize(
    ("state", "items_of"),
    [
        (Basket, lambda state: state.items),
        (Cart, lambda state: state.basket.items),
        (partial(Cart, note="new"), lambda state: state.basket.items),
        (lambda: Basket(items=[]), lambda state: state.items),
        (Box, lambda state: state.items),
        (dict[str, list[Item]], lambda state: state.setdefault("items", [])),
        (list[Item], lambda state: state),
        (no_items, lambda state: state),
    ],
)
def test_a_change_in_place_is_kept_unless_the_handler_fails(make_app, state, items_of):
    cart = Entity("cart", state=state)

    @cart.handler
    def add(ctx, state, item: Item) -> int:
        items_of(state).append(item)
        return int(1 / item.price) and len(items_of(state))

    app = make_app(entities=[cart])
    anas, half, whole = app.entity(cart, "ana"), Item(price="0.5"), Item(price=1)

    assert outcome(app, anas.send(add, half)) == 1
    with pytest.raises(RunFailed, match="DivisionByZero"):
        outcome(app, anas.send(add, Item(price=0)))
    assert outcome(app, anas.send("add", whole)) == 2
    assert items_of(make_app().entity(cart, "ana").state()) == [half, whole]
    assert items_of(app.entity(cart, "bo").state()) == []


def test_a_default_that_differs_each_time_is_kept_from_the_first_call(app):
    cart = Entity("cart", state=Cart)
    read = cart.handler(lambda ctx, state: str(state.id), name="read")
    anas = app.entity(cart, "ana")

    assert outcome(app, anas.send(read)) == outcome(app, anas.send(read)) == str(anas.state().id)


@pytest.mark.parametrize(
    ("state", "change", "named"),
    [
        (dict, lambda state: state.update(price=Decimal(1)), "price"),
        (list, lambda state: state.append(float("nan")), "0"),
        (Basket, lambda state: state.items.append("tea"), "items"),
        (Box, lambda state: setattr(state, "items", object()), "items"),
    ],
)
def test_a_state_that_cannot_be_stored_fails_the_call_and_changes_nothing(app, state, change, named):
    cart = Entity("cart", state=state)
    spoil = cart.handler(lambda ctx, state: change(state), name="spoil")

    with pytest.raises(RunFailed, match=f"The state of entity cart:ana.*{named}"):
        outcome(app, app.entity(cart, "ana").send(spoil))
    assert app.entity(cart, "ana").state() == state()


@pytest.mark.parametrize(
    ("name", "state", "message"),
    [
        ("", Basket, "name is empty"),
        ("a:b", Basket, "must have no colon"),
        ("cart", Basket(), "takes the state's class, such as Basket"),
        ("cart", Item, r"is Item\(\), which fails"),
        ("cart", int, "has the type int, which a handler cannot change"),
        ("cart", Decimal, "has the type Decimal"),
        ("cart", Counts, "The first state of entity 'cart'.*total"),
        ("cart", Connected, "The state of entity 'cart'.*cannot be stored"),
    ],
)
def test_a_bad_entity_is_refused_before_any_call(name, state, message):
    with pytest.raises(DefinitionError, match=message):
        entity = Entity(name, state=state)
        entity.handler(lambda ctx, state: None, name="read")
        Orchestrator(entities=[entity])


def without_state(ctx: Context, item: Item): ...
def without_ctx(state: Basket, item: Item): ...


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda ctx: None, {}, r"called as fn\(ctx, state\)"),
        (without_state, {}, "gets the state as Basket, but that parameter is annotated as Item"),
        (without_ctx, {}, "its first parameter must be ctx"),
        (lambda ctx, state, item, count: None, {}, "takes 'count', but a run has only one input"),
        (lambda ctx, state: None, {"pivot": True}, "not an option of handler"),
        (lambda ctx, state: None, {"name": "read"}, "two handlers named 'read'"),
    ],
)
def test_a_bad_handler_is_refused_where_it_is_declared(fn, options, message):
    cart = Entity("cart", state=Basket)
    cart.handler(lambda ctx, state: None, name="read")

    with pytest.raises(DefinitionError, match=message):
        cart.handler(fn, **options)


def test_a_bad_call_is_refused_before_it_is_queued(make_app):
    cart, other = Entity("cart", state=Basket), Entity("other", state=Basket)

    @cart.handler
    def add(ctx, state, item: Item): ...

    app = make_app(entities=[cart, other])
    for error, message, call in [
        (InvalidInput, "The input", lambda: app.entity(cart, "ana").send(add, "tea")),
        (NotFound, "Did you mean 'add'", lambda: app.entity(cart, "ana").send("ad")),
        (InvalidInput, "not a handler of entity 'other'", lambda: app.entity(other, "ana").send(add)),
        (NotFound, "Did you mean 'cart'", lambda: app.entity("carts", "ana")),
        (InvalidInput, "key is empty", lambda: app.entity(cart, "")),
        (InvalidInput, "must be text, a whole number or a UUID", lambda: app.entity(cart, 1.5)),
        (InvalidInput, "needs a key", lambda: app.start(add, Item(price=1))),
        (DefinitionError, "Call it through app.entity", lambda: add(None, Basket(), Item(price=1))),
        (DefinitionError, "Two entities are named 'cart'", lambda: app.entity(Entity("cart", state=Box), 1)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (app.runs(), app.entities()) == ([], [])


def test_a_worker_has_a_handler_that_was_declared_after_its_application(make_app):
    cart = Entity("cart", state=Basket)
    worker = make_app(entities=[cart])
    count = cart.handler(lambda ctx, state: len(state.items), name="count")

    assert outcome(worker, make_app().entity(cart, "ana").send(count)) == 0
