"""The events of the tokens that the server accepts."""

from typing import Literal

from orchestrator.events.types import Payload

Permission = Literal["read", "work", "signal", "operate"]


class TokenIssued(Payload):
    """Whoever shows the secret with this SHA-256 acts under the stream's name, within `scopes`.

    It may act in the names of `acts_as` too. `sagas` and `queues` narrow it, unless they are null. It is
    refused from `expires_us`, in microseconds since 1970.
    """

    hash: str
    scopes: list[Permission]
    acts_as: list[str] = []
    sagas: list[str] | None = None
    queues: list[str] | None = None
    expires_us: int | None = None


class TokenRevoked(Payload):
    """The token is refused from now on."""
