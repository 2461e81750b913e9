"""The shop's client of its payment provider, and what the two say to each other."""

from dataclasses import dataclass
from urllib.request import Request, urlopen

from pydantic import BaseModel


class Charge(BaseModel):
    order_id: str
    cents: int
    card: str


class Settlement(BaseModel):
    """The body of the provider's webhook."""

    event_id: str
    order_id: str
    paid: bool


@dataclass(frozen=True)
class Payments:
    url: str

    def charge(self, key: str, charge: Charge) -> None:
        """Only asks for the money. Whether it came is told by the webhook."""
        self._send("PUT", key, charge.model_dump_json().encode())

    def void(self, key: str) -> None:
        """Refunds that charge, or bars it if it has yet to arrive."""
        self._send("DELETE", key)

    def _send(self, method: str, key: str, body: bytes | None = None) -> None:
        headers = {"Content-Type": "application/json"}
        urlopen(Request(f"{self.url}/charges/{key}", body, headers, method=method), timeout=30).close()
