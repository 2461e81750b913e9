import csv
import os
import random
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing
from decimal import Decimal

import pytest

from tests.helpers import ROOT

LOGISTICS = ROOT / "sagas" / "logistics.py"


def query(service, statement):
    with closing(sqlite3.connect(f"logistics-data/{service}.db")) as database:
        return database.execute(statement).fetchall()


def used(service):
    return Counter(dict(query(service, "SELECT name, opening - free FROM accounts WHERE free != opening")))


def check_books(statuses):
    """What the services have given out is exactly what the completed orders asked for."""
    space, stock, money, dispatched = Counter(), Counter(), Counter(), []
    for status in statuses:
        if status.status == "completed":
            order, plate = status.input, status.steps["reserve_truck"].result["plate"]
            space[plate] += order["pallets"]
            stock[order["sku"]] += order["pallets"]
            money[order["customer"]] += Decimal(order["amount"]) * 100
            dispatched.append((order["order_id"], plate))

    assert (used("fleet"), used("warehouse"), used("payments")) == (space, stock, money)
    assert sorted(query("fleet", "SELECT order_id, plate FROM dispatches")) == sorted(dispatched)


def test_the_sample_orders_can_be_run_twice(cli, app):
    command = (
        "run",
        LOGISTICS,
        "shipment",
        "--each",
        ROOT / "sagas" / "orders.csv",
        "--id",
        "order-{order_id}",
    )
    first = cli(*command)
    events = app.events()
    second = cli(*command)

    assert (first.code, second.code, second.out, app.events()) == (0, 0, first.out, events)
    assert "20 runs: 15 completed, 5 compensated" in first.out
    assert "20/20" in first.err
    assert all(reason in first.out for reason in ("out of stock", "card declined", "no truck"))
    check_books(app.runs())


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_thousand_orders_add_up_while_workers_are_killed(cli, spawn, app):
    chance = random.Random(2)
    with open("orders.csv", "w", newline="", encoding="utf-8") as file:  # noqa: PTH123
        rows = csv.writer(file)
        rows.writerow(["order_id", "customer", "sku", "pallets", "amount", "deliver_by"])
        for number in range(1_000):
            customer = chance.choice(["Alder Bakery", "Birch Cafés", "Cedar Stores"] * 3 + ["Dogwood Deli"])
            sku = chance.choice(["FLOUR", "OLIVE-OIL", "COFFEE", "PAPER"] * 3 + ["SAFFRON"])
            rows.writerow(
                [number, customer, sku, chance.randint(1, 4), f"{chance.uniform(50, 900):.2f}", "2027-01-11"]
            )
    assert cli("start", LOGISTICS, "shipment", "--each", "orders.csv").code == 0

    def worker():
        flags = "--lease", "500ms", "--concurrency", 8
        return spawn("-m", "orchestrator", "worker", LOGISTICS, *flags, stderr=subprocess.DEVNULL)

    workers, kills = {process.pid: process for process in (worker(), worker())}, 0
    deadline = time.monotonic() + 240
    while app.runs(status=["running", "compensating"], limit=1):
        assert time.monotonic() < deadline
        busy = [each.pid for each in app.workers() if each.state == "busy" and each.pid in workers]
        time.sleep(chance.uniform(0.05, 0.35))
        if busy:
            workers.pop(chance.choice(busy)).kill()
            replacement = worker()
            workers[replacement.pid], kills = replacement, kills + 1

    statuses = app.runs(limit=2_000)
    outcomes = Counter(status.status for status in statuses)
    events = app.events(limit=100_000)
    completions = Counter(
        (event.stream, event.data["task"]) for event in events if event.type == "TaskCompleted"
    )
    expiries = sum(event.type == "LeaseExpired" for event in events)
    print(f"{kills} kills, {expiries} expired leases, {dict(outcomes)}")

    assert (outcomes.keys(), outcomes.total()) == ({"completed", "compensated"}, 1_000)
    assert min(kills, expiries) >= 3
    assert set(completions.values()) == {1}
    check_books(statuses)
