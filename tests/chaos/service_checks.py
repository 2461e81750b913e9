"""Holds the services' own databases against the orders that completed."""

import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal


def imbalances(folder, statuses):
    """In words, where the services have not given out exactly what the completed orders asked for."""
    space, stock, money, dispatched = Counter(), Counter(), Counter(), Counter()
    for status in statuses:
        if status.status == "completed":
            order, plate = status.input, status.steps["reserve_truck"].result["plate"]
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
