"""Holds the services' own databases against the orders that completed."""

import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal

from tests.chaos.express import FEE_CENTS, PREMIUM_CENTS, add_up, express


def imbalances(folder, statuses):
    """In words, where the services have not given out exactly what the completed orders asked for."""
    space, stock, money, dispatched = Counter(), Counter(), Counter(), Counter()
    for status in statuses:
        if status.status == "completed" and status.saga == add_up.name:
            money[status.input["customer"]] += FEE_CENTS
        elif status.status == "completed":
            result = status.steps[express.name if status.saga == express.name else "reserve_truck"].result
            order, plate = status.input, result["plate"]
            money[order["customer"]] += PREMIUM_CENTS * result.get("is_insured", False)
            space[plate] += order["pallets"]
            stock[order["sku"]] += order["pallets"]
            money[order["customer"]] += int(Decimal(order["amount"]) * 100)
            dispatched[f"order {order['order_id']} on {plate}"] += 1
    used = "SELECT name, opening - free FROM accounts"
    sent = "SELECT 'order ' || order_id || ' on ' || plate, count(*) FROM dispatches GROUP BY 1"
    for service, query, asked in (
        ("fleet", used, space),
        ("warehouse", used, stock),
        ("payments", used, money),
        ("fleet", sent, dispatched),
    ):
        with closing(sqlite3.connect(folder / f"{service}.db")) as database:
            given = Counter(dict(database.execute(query)))
        for name in sorted(given.keys() | asked.keys()):
            if given[name] != asked[name]:
                yield f"{service} has {given[name]} for {name}, and completed orders asked for {asked[name]}"
