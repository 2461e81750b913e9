"""Reads the log as it grows, and keeps a receipt for each event. So a result that is lost is missed too."""

import time
from functools import partial
from pathlib import Path

from tests.chaos.client import insist
from tests.chaos.receipts import Receipts, summary
from tests.chaos.shipping import app


def follow():
    receipts = Receipts(Path(), "follower")
    receipts.mend()
    position = receipts.position()
    while True:
        if events := insist(partial(app.events, after=position)):
            receipts.add(*map(summary, events))
            position = events[-1].position
        time.sleep(0.05)


if __name__ == "__main__":
    follow()
