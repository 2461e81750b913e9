"""A customer of the shop, and a payment provider that a test can stall."""

import json
import socket
import threading
from collections import Counter, defaultdict
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import uvicorn

from sagas.shop.payments import Charge
from sagas.shop.provider import Provider
from tests.helpers import PATIENCE_S, eventually
from tests.servers.base import HOST, free_port

SECRET = "known to both"


class Web:
    """A web process of one release."""

    def __init__(self, launch, release):
        self._port = free_port()
        self.webhook_url = f"http://{HOST}:{self._port}/webhooks/payments"
        self.process = launch("uvicorn", f"sagas.shop.{release}:api", "--host", HOST, "--port", self._port)

    def await_start(self):
        def is_up():
            assert self.process.poll() is None
            with suppress(ConnectionError):
                return self.send("GET", "/orders/none")

        eventually(is_up)

    def send(self, method, path, body=None, headers=()):
        with closing(HTTPConnection(HOST, self._port, timeout=PATIENCE_S)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json", **dict(headers)})
            answer = connection.getresponse()
            return answer.status, json.loads(answer.read() or "null")

    def order(self, id, card="good", quantity=1):
        order = {"id": id, "sku": "kettle", "quantity": quantity, "card": card}
        return self.send("POST", "/orders", json.dumps(order))[0]

    def outcome(self, id):
        """The sale's last state, and its points."""
        eventually(lambda: self.send("GET", f"/orders/{id}")[1]["state"] != "placed")
        sale = self.send("GET", f"/orders/{id}")[1]
        return sale["state"], sale["points"]


class StallingProvider(Provider):
    """It charges the card "stalls", but holds back its answer until that order's gate opens."""

    def __init__(self):
        super().__init__("", SECRET)
        self.asked = Counter()
        self.gates = defaultdict(threading.Event)

    def charge(self, key: str, charge: Charge):
        self.asked[charge.order_id] += 1
        if charge.card == "stalls":
            self.charges[key] = charge
            self.gates[charge.order_id].wait(PATIENCE_S)
        super().charge(key, charge)

    def charged(self):
        return sorted(charge.order_id for charge in list(self.charges.values()))

    def key_of(self, order_id):
        return next(key for key, charge in list(self.charges.items()) if charge.order_id == order_id)

    @contextmanager
    def serving(self):
        server = uvicorn.Server(uvicorn.Config(self.api(), log_config=None, loop="asyncio"))
        with socket.create_server((HOST, 0)) as listener:
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield f"http://{HOST}:{listener.getsockname()[1]}"
            finally:
                for gate in self.gates.values():
                    gate.set()
                server.should_exit = True
                thread.join()
