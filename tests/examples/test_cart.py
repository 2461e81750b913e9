from datetime import timedelta

import pytest

from orchestrator import Context, RunFailed, workflow
from orchestrator.testing import advance, prove
from sagas import cart as example
from sagas.back_office import back_office
from sagas.cart import Item, add, cart, check_out, remove
from tests.examples.back_office import POOR, RICH, charges, held_stock, reset
from tests.helpers import PATIENCE_S


@pytest.fixture
def app(make_app):
    return make_app(entities=[cart], lifespan=back_office)


def test_calls_take_effect_in_order_and_a_failed_one_changes_nothing(app):
    mine = app.entity(cart, RICH)
    runs = [mine.send(add, Item(sku=sku, pallets=2)) for sku in ("SAFFRON", "PAPER", "SAFFRON", "FLOUR")]
    mine.send(remove, "SAFFRON")
    with app.worker():
        assert mine.call(check_out, id="buy", timeout=PATIENCE_S) == mine.call(check_out, id="buy") == 32_000

    assert [run.status().status for run in runs] == ["completed", "completed", "compensated", "completed"]
    advance(app, timedelta(days=1))
    assert (mine.state().items, charges()) == ({}, [(RICH, 32_000)])
    assert held_stock() == [("PAPER", 2), ("FLOUR", 2)]


def test_a_declined_card_leaves_the_cart_as_it_was(app):
    mine = app.entity(cart, POOR)
    mine.send(add, Item(sku="COFFEE"))
    with app.worker(), pytest.raises(RunFailed, match="card declined"):
        mine.call(check_out, timeout=PATIENCE_S)

    assert (list(mine.state().items.values()), held_stock()) == ([Item(sku="COFFEE")], [("COFFEE", 1)])


def test_a_cart_expires_an_hour_after_its_last_item(app):
    mine = app.entity(cart, RICH)
    for sku in ("FLOUR", "PAPER"):
        mine.send(add, Item(sku=sku))
        advance(app, timedelta(minutes=40))
    assert len(mine.state().items) == len(held_stock()) == 2

    advance(app, timedelta(minutes=30))
    assert (mine.state().items, held_stock()) == ({}, [])


@workflow
def visit(ctx: Context) -> None:
    mine = ctx.entity(cart, RICH)
    mine.call(add, Item(sku="FLOUR"))
    mine.call(add, Item(sku="PAPER"))
    mine.call(remove, "FLOUR")
    mine.call(check_out)


def test_whatever_fails_the_warehouse_holds_only_what_is_in_the_cart_or_paid_for():
    def check(status):
        in_cart = [(item.sku, item.pallets) for item in example.app.entity(cart, RICH).state().items.values()]
        assert charges() in ([], [(RICH, 7_000)])
        assert held_stock() == in_cart + [("PAPER", 1)] * len(charges())

    proof = prove(visit, app=example.app, check=check, reset=reset, budget=20)

    assert {"completed", "compensated"} <= proof.outcomes.keys()
