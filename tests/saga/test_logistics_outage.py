"""The logistics saga through an outage of its weather service."""

import time
from itertools import count
from urllib.parse import urlsplit

from orchestrator import Orchestrator
from sagas import weather
from sagas.logistics import Order, plan_route, services, shipment


def test_an_outage_opens_the_breaker_and_routes_are_planned_without_the_service(monkeypatch):
    numbers = count()

    def ship():
        order = Order(
            order_id=str(next(numbers)),
            customer="Alder Bakery",
            sku="FLOUR",
            pallets=1,
            amount=1,
            deliver_by="2027-01-11",
        )
        run = app.run(shipment, order)
        return run.result(of=plan_route).sky is not None, run.status().steps["plan_route"].attempts

    policies = {
        "sagas": {"shipment": {"steps": {"plan_route": {"circuit_breaker": {"recovery_timeout": 3}}}}}
    }
    with Orchestrator(sagas=[shipment], lifespan=services, policies=policies) as app:
        with weather.serving() as url:
            monkeypatch.setenv("LOGISTICS_WEATHER", url)
            assert ship() == (True, 1)

        assert [ship() for _ in range(3)] == [(False, 4), (False, 1), (False, 0)]
        [breaker] = app.breakers()
        assert (breaker.name, breaker.state) == ("weather", "open")

        with weather.serving(urlsplit(url).port):
            time.sleep(max(breaker.probe_at.timestamp() - time.time(), 0))
            assert (ship(), app.breakers()[0].state) == ((True, 1), "closed")
