"""Each check passes a sound day's work, and fails once that has been tampered with."""

import json
import sqlite3
from contextlib import closing

import pytest

from sagas.logistics import services, shipment
from tests.chaos import orders
from tests.chaos.audit import Audit
from tests.chaos.express import account, add_up, express
from tests.chaos.receipts import Receipts, summary
from tests.helpers import plant

SEED, COUNT = 6, 3


@pytest.fixture
def app(make_app, tmp_path, monkeypatch):
    """Order 0 has been cancelled, and the others have completed. Order 2 is a workflow."""
    monkeypatch.setenv("LOGISTICS_DIR", "services")
    orders.open_accounts(tmp_path / "services", COUNT)
    app = make_app(shipment, express, entities=[account], lifespan=services)
    for number in range(COUNT):
        start(app, number, tmp_path)
    app.get("order-0").cancel()
    Receipts(tmp_path, "client0").add("cancelled 0")
    app.drain()
    return app


@pytest.fixture
def breaches(app, tmp_path):
    """Of all checks together. The follower first reads what is new."""

    def audit(placed=COUNT, seed=SEED):
        follower = Receipts(tmp_path, "follower")
        follower.add(*map(summary, app.events(after=follower.position())))
        return [each for found in Audit(app, tmp_path, seed, placed).breaches().values() for each in found]

    assert audit() == []
    return audit


def start(app, number, folder):
    app.start(orders.saga_of(number), orders.order(SEED, number), id=orders.run_id(number))
    Receipts(folder, "client0").add(f"started {number}")


@pytest.mark.parametrize(
    ("service", "change"),
    [
        ("fleet", "UPDATE accounts SET free = free - 1 WHERE name = 'TRK-120'"),
        ("fleet", "DELETE FROM dispatches WHERE order_id = '1'"),
        ("fleet", "INSERT INTO dispatches SELECT 'twice', plate, '1' FROM dispatches WHERE order_id = '1'"),
        ("warehouse", "UPDATE accounts SET free = free + 1 WHERE name = 'FLOUR'"),
        ("payments", "UPDATE accounts SET free = free - 1 WHERE name = 'Alder Bakery'"),
    ],
)
def test_tampered_books(breaches, service, change):
    with closing(sqlite3.connect(f"services/{service}.db")) as database, database:
        database.execute(change)

    [breach] = breaches()
    assert breach.startswith(f"{service} has")


def test_an_acknowledged_call_that_the_log_lacks(breaches, tmp_path):
    Receipts(tmp_path, "client1").add("started 3", "cancelled 1")

    assert breaches(COUNT + 1) == [
        "order 3 was acknowledged, and is missing",
        "order 1 was cancelled, and not undone",
    ]


def test_orders_that_are_not_those_of_the_seed(breaches):
    assert breaches(COUNT + 1) == ["order 3 was never acknowledged"]
    assert breaches(COUNT - 1) == ["run:order-2 was started by nobody"]
    assert breaches(seed=SEED + 1)[0].startswith("order 0 has another input")


def test_an_entity_that_is_called_twice_for_one_order(breaches, app):
    order = orders.order(SEED, 2)
    app.entity(account, order.customer).send(add_up, order)
    app.drain()

    assert breaches() == ["order-2 has called its account 2 times"]


def test_an_entity_whose_state_does_not_add_up(breaches, app):
    order = orders.order(SEED, 1).model_copy(update={"pallets": 1})
    app.entity(account, "somebody else").send(add_up, order)
    app.drain()

    [breach] = breaches()
    assert breach.startswith(f"the account of {order.customer} has")


def test_a_run_that_has_not_ended(breaches, app, tmp_path):
    start(app, COUNT, tmp_path)

    assert breaches(COUNT + 1) == ["order-3 is running"]


def test_a_result_that_is_recorded_twice(breaches, app, sql):
    events = app.get("order-1").events()
    result = next(event for event in events if event.type == "TaskCompleted")
    plant(sql, result.stream, len(events) + 1, result.type, json.dumps(result.data))

    assert "run:order-1 has 2 results for 'reserve_truck'" in breaches()


def test_a_result_that_was_read_and_is_gone(breaches, sql):
    for (trigger,) in sql("SELECT name FROM sqlite_master WHERE type = 'trigger'"):
        sql(f"DROP TRIGGER {trigger}")
    sql("DELETE FROM orchestrator_events WHERE type = 'TaskCompleted' AND stream = 'run:order-1'")

    misread, unrecorded, *_ = breaches()
    assert misread.startswith("it read") and "TaskCompleted" in misread
    assert unrecorded == "order-1 has no result for 'reserve_truck'"
