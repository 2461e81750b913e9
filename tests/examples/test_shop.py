import time

import pytest
from sqlmodel import Session, create_engine, delete, select

from orchestrator import Orchestrator
from orchestrator.testing import prove
from sagas.shop import database, loyalty, signing
from sagas.shop.checkout import SETTLED, Order
from sagas.shop.database import OPENING_STOCK, Product, Reservation, Sale
from sagas.shop.payments import Settlement
from sagas.shop.provider import Provider
from tests.examples.shop import SECRET, StallingProvider, Web
from tests.helpers import PATIENCE_S, eventually, types


@pytest.fixture
def url(postgres, monkeypatch):
    monkeypatch.setenv("SHOP_DB", url := postgres.url(postgres.new_database()))
    return url


@pytest.fixture
def engine(url):
    database.install(engine := database.connect())
    yield engine
    engine.dispose()


@pytest.fixture
def provider(engine, monkeypatch):
    with (provider := StallingProvider()).serving() as address:
        monkeypatch.setenv("SHOP_PROVIDER_URL", address)
        monkeypatch.setenv("SHOP_WEBHOOK_SECRET", SECRET)
        yield provider


@pytest.fixture
def deploy(provider, launch):
    """Starts a release's worker and web process, and sends webhooks to that one from then on."""

    def start(release):
        worker = launch("orchestrator", "worker", f"sagas.shop.{release}", "--name", release, "--lease", 3)
        web = Web(launch, release)
        web.await_start()
        provider.webhook_url = web.webhook_url
        return worker, web

    return start


def kettles_taken(engine):
    with Session(engine) as session:
        return OPENING_STOCK - session.get_one(Product, "kettle").in_stock


def webhook(web, order_id, secret=SECRET, age_s=0, signature=None):
    body = Settlement(event_id="by hand", order_id=order_id, paid=True).model_dump_json().encode()
    if signature is None:
        signature = signing.sign(secret, body, int(time.time()) - age_s)
    return web.send("POST", "/webhooks/payments", body, {signing.HEADER: signature})[0]


def test_orders_are_settled_by_webhooks_that_are_signed_doubled_and_early(deploy, provider, engine, app):
    _, web = deploy("release_1")

    assert [web.order("paid", quantity=quantity) for quantity in (2, 2, 3, 0)] == [202, 202, 409, 422]
    assert web.outcome("paid") == ("paid", 0)
    story = [(event.type, event.data.get("step")) for event in app.get("paid").events()]
    assert story.count(("SignalReceived", None)) == 1
    assert story.index(("SignalReceived", None)) < story.index(("TaskCompleted", "charge"))

    web.order("declined", card="declined")
    web.order("too-many", quantity=OPENING_STOCK)
    assert web.outcome("declined") == web.outcome("too-many") == ("failed", 0)
    assert provider.asked.keys() == {"paid", "declined"}
    assert (webhook(web, "declined"), webhook(web, "unknown")) == (204, 404)

    web.order("slow", card="slow")
    eventually(lambda: app.get("slow").status().waiting_for == SETTLED)
    for forgery in ({"secret": "guessed"}, {"age_s": 3_600}, {"signature": ""}, {"signature": "1.é"}):
        assert webhook(web, "slow", **forgery) == 401
    assert "SignalReceived" not in types(app.get("slow"))
    assert webhook(web, "slow") == 204
    assert web.outcome("slow") == ("paid", 0)

    assert (provider.charged(), kettles_taken(engine)) == (["paid", "slow"], 3)


def test_a_rolling_deploy_loses_no_order_and_charges_none_twice(deploy, provider, engine, app):
    old_worker, old_web = deploy("release_1")
    in_flight = {"waiting": "slow", "drained": "stalls", "killed": "stalls"}
    for id, card in in_flight.items():
        old_web.order(id, card)
    eventually(lambda: provider.charged() == sorted(in_flight))

    # Both releases take orders, and a customer's second try reaches the other one.
    _, new_web = deploy("release_2")
    old, new = [f"old-{n}" for n in range(5)], [f"new-{n}" for n in range(5)]
    for one, other in zip(old, new, strict=True):
        tries = [(old_web, one), (new_web, other), (new_web, one), (old_web, other)]
        assert [web.order(id) for web, id in tries] == [202] * 4

    old_web.process.terminate()
    old_worker.terminate()
    eventually(lambda: ("release_1", "draining") in [(each.name, each.state) for each in app.workers()])
    provider.gates["drained"].set()
    assert new_web.outcome("drained") == ("paid", 0)
    # Its other charge outlasts the patience of whatever is stopping it.
    old_worker.kill()
    old_worker.wait(PATIENCE_S)
    provider.gates["killed"].set()
    old_web.process.wait(PATIENCE_S)
    provider.settle(provider.key_of("waiting"))
    new_web.order("declined", card="declined")

    assert {new_web.outcome(id) for id in [*in_flight, *old]} == {("paid", 0)}
    assert {new_web.outcome(id) for id in new} == {("paid", 39)}
    assert new_web.outcome("declined") == ("failed", 0)
    assert provider.asked["killed"] >= 2
    assert app.get("killed").status().steps["charge"].owner == "release_2"
    assert provider.charged() == sorted([*in_flight, *old, *new])
    assert kettles_taken(engine) == 13


def test_each_fault_leaves_an_order_whole_or_without_a_trace():
    engine, provider = create_engine("sqlite:///shop.db"), Provider("", SECRET)
    database.install(engine)

    def reset():
        provider.charges.clear()
        with Session(engine) as session, session.begin():
            session.exec(delete(Reservation))
            session.get_one(Product, "kettle").in_stock = OPENING_STOCK
            session.merge(Sale(order_id="one", state="placed", points=0))

    def check(status):
        with Session(engine) as session:
            sale = session.exec(select(Sale)).one()
        found = sale.state, sale.points, len(provider.charges), kettles_taken(engine)
        assert found == (("paid", 78, 1, 2) if status.status == "completed" else ("failed", 0, 0, 0))

    order = Order(id="one", sku="kettle", quantity=2, card="slow")
    signals = {SETTLED: {"event_id": "e", "order_id": "one", "paid": True}}
    with Orchestrator(engine, deps=provider) as app:
        proof = prove(loyalty.checkout, order, app=app, check=check, reset=reset, signals=signals, budget=80)
    engine.dispose()

    assert proof.outcomes.keys() == {"completed", "compensated", "cancelled"}
