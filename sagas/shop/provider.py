"""A stand-in for the payment provider. It sends each webhook twice, and before it answers the charge."""

import os
import time
from dataclasses import dataclass, field
from threading import Lock
from urllib.request import Request, urlopen

from fastapi import FastAPI

from . import signing
from .payments import Charge, Settlement


@dataclass
class Provider:
    webhook_url: str
    secret: str
    charges: dict[str, Charge] = field(default_factory=dict)
    voided: set[str] = field(default_factory=set)
    _lock: Lock = field(default_factory=Lock)

    def charge(self, key: str, charge: Charge) -> None:
        with self._lock:
            if key in self.voided:
                return
            self.charges.setdefault(key, charge)
        if charge.card != "slow":
            self.settle(key)

    def settle(self, key: str) -> None:
        charge = self.charges[key]
        news = Settlement(event_id=f"settled-{key}", order_id=charge.order_id, paid=charge.card != "declined")
        body = news.model_dump_json().encode()
        headers = {signing.HEADER: signing.sign(self.secret, body, int(time.time()))}
        for _ in range(2):
            urlopen(Request(self.webhook_url, body, headers), timeout=30).close()

    def void(self, key: str) -> None:
        with self._lock:
            self.voided.add(key)
            self.charges.pop(key, None)

    def api(self) -> FastAPI:
        api = FastAPI(title="Payment provider")
        api.get("/charges")(lambda: self.charges)
        api.put("/charges/{key}")(self.charge)
        api.post("/charges/{key}/settle")(self.settle)
        api.delete("/charges/{key}")(self.void)
        return api


def api() -> FastAPI:
    return Provider(os.environ["SHOP_WEBHOOK_URL"], os.environ["SHOP_WEBHOOK_SECRET"]).api()
