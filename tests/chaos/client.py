"""Starts and cancels its share of the orders as they are released: client SEED PLACE CLIENTS"""

import itertools
import sys
import time
from functools import partial
from pathlib import Path

from orchestrator import Refused, StoreError
from tests.chaos import orders
from tests.chaos.receipts import Receipts
from tests.chaos.shipping import app


def insist(call):
    while True:
        try:
            return call()
        except StoreError as error:
            print(error, flush=True)
            time.sleep(0.2)


def place_orders(seed, place, clients):
    receipts = Receipts(Path(), f"client{place}")
    receipts.mend()
    # An acknowledged start is never sent again, which would hide its loss.
    first = max(receipts.numbers("started"), default=place - clients) + clients
    for number in itertools.count(first, clients):
        while number >= int(Path("released").read_text()):
            time.sleep(0.01)
        receipts.add(f"starting {number}")
        run = insist(
            partial(app.start, orders.saga_of(number), orders.order(seed, number), id=orders.run_id(number))
        )
        receipts.add(f"started {number}")
        if (pause_s := orders.cancel_after_s(seed, number)) is not None:
            time.sleep(pause_s)
            receipts.add(f"cancelling {number}")
            try:
                insist(run.cancel)
            except Refused:
                receipts.add(f"refused {number}")
            else:
                receipts.add(f"cancelled {number}")


if __name__ == "__main__":
    place_orders(*map(int, sys.argv[1:]))
