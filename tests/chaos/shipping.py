"""The application that the workers and clients load: two kinds of order, with services across a network."""

import os
import random
import time
from contextlib import contextmanager

from orchestrator import Orchestrator
from sagas.logistics import services, shipment
from tests.chaos.express import account, express

_LONGEST_TRIP_S = 0.04


@contextmanager
def latency(ctx):
    """So that a fault can come before a step's effect, or between that and its result."""
    time.sleep(random.uniform(0, _LONGEST_TRIP_S))
    yield
    time.sleep(random.uniform(0, _LONGEST_TRIP_S))


broker_url = os.environ.get("CHAOS_BROKER") or None
app = Orchestrator(
    sagas=[shipment, express], entities=[account], lifespan=services, middleware=[latency], broker=broker_url
)
broker = app.broker if broker_url else None
