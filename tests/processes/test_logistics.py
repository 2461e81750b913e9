import csv
import itertools
import os
import random
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from contextlib import closing, suppress
from decimal import Decimal

import pytest

from tests.helpers import ROOT, write

LOGISTICS = ROOT / "sagas" / "logistics.py"
LEASE_S = 1
# Where a process is slow to start, more would leave the workers little time to work.
MAX_FAULTS = 10
FLEET = """
    import time
    from orchestrator import Orchestrator
    from sagas.logistics import services, shipment
    from sagas.services import Ledger

    # As slow as a service across a network, so that the work outlasts every kind of fault.
    Ledger._take = lambda *arguments, take=Ledger._take: time.sleep(0.07) or take(*arguments)
    app = Orchestrator(sagas=[shipment], lifespan=services, broker="{broker}")
    broker = app.broker
"""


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


def start_orders(cli, chance):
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


def check_outcome(app):
    """Returns how many leases expired."""
    statuses = app.runs(limit=2_000)
    outcomes = Counter(status.status for status in statuses)
    events = app.events(limit=100_000)
    completions = Counter(
        (event.stream, event.data["task"]) for event in events if event.type == "TaskCompleted"
    )
    expiries = sum(event.type == "LeaseExpired" for event in events)
    print(f"{expiries} expired leases, {dict(outcomes)}")

    assert (outcomes.keys(), outcomes.total()) == ({"completed", "compensated"}, 1_000)
    assert set(completions.values()) == {1}
    check_books(statuses)
    return expiries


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
    start_orders(cli, chance)

    def worker():
        flags = "--lease", "500ms", "--concurrency", 8
        return spawn("-m", "orchestrator", "worker", LOGISTICS, *flags, stderr=subprocess.DEVNULL)

    workers, kills = {process.pid: process for process in (worker(), worker())}, 0
    deadline = time.monotonic() + 240
    while app.runs(status=["running", "compensating"], limit=1):
        assert time.monotonic() < deadline
        busy = [each.pid for each in app.workers() if each.state == "busy" and each.pid in workers]
        time.sleep(chance.uniform(0.05, 0.35))
        if busy and kills < MAX_FAULTS:
            workers.pop(chance.choice(busy)).kill()
            replacement = worker()
            workers[replacement.pid], kills = replacement, kills + 1

    assert min(kills, check_outcome(app)) >= 3


@pytest.mark.parametrize("backend", ["postgres"])
@pytest.mark.parametrize("kind", ["built-in", "dramatiq"])
def test_they_add_up_on_postgres_through_kills_freezes_a_restart_and_a_flush(
    cli, spawn, app, postgres, redis, kind, monkeypatch
):
    chance, faults = random.Random(3), Counter()
    start_orders(cli, chance)
    monkeypatch.setenv("ORCHESTRATOR_LEASE", f"{LEASE_S}s")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    write("fleet.py", FLEET.format(broker=redis.url()))
    command = ["orchestrator", "worker", "fleet.py", "--concurrency", 8]
    if kind == "dramatiq":
        command = ["dramatiq", "fleet:broker", "--processes", 1, "--threads", 8]

    def worker():
        return spawn("-m", *command, stderr=subprocess.DEVNULL)

    def victim():
        """The process group of a worker that holds claims."""
        groups = set()
        for each in app.workers():
            with suppress(ProcessLookupError):
                groups.add(each.state == "busy" and os.getpgid(each.pid))
        return chance.choice(sorted(groups & workers.keys()) or [None])

    def kill(group):
        os.killpg(workers.pop(group).pid, signal.SIGKILL)
        replacement = worker()
        workers[replacement.pid] = replacement

    def freeze(group):
        os.killpg(group, signal.SIGSTOP)
        time.sleep(LEASE_S * 1.8)
        os.killpg(group, signal.SIGCONT)

    def restart(_):
        postgres.restart(signal.SIGQUIT if faults["restart"] else None)

    def flush(_):
        redis.wipe()

    workers = {process.pid: process for process in (worker() for _ in range(4))}
    plan, deadline = itertools.cycle([freeze, kill, flush, restart, kill]), time.monotonic() + 240
    while app.runs(status=["running", "compensating"], limit=1):
        assert time.monotonic() < deadline
        time.sleep(chance.uniform(0.2, 0.6))
        if faults.total() < MAX_FAULTS and (group := victim()):
            (fault := next(plan))(group)
            faults[fault.__name__] += 1
    print(dict(faults))
    # A worker that has just thawed may yet reopen a run with a late result.
    for group in workers:
        os.killpg(group, signal.SIGKILL)
    assert cli("worker", LOGISTICS, "--until-idle").code == 0

    assert faults.keys() == {"freeze", "kill", "flush", "restart"}
    assert check_outcome(app) >= 3
