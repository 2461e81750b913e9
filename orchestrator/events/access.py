"""The events of the tokens that the server accepts."""

from typing import Literal

from orchestrator.events.types import Payload

Permission = Literal["read", "work", "operate"]


class TokenIssued(Payload):
    """Whoever shows the secret with this SHA-256 acts under the stream's name, within `scopes`."""

    hash: str
    scopes: list[Permission]


class TokenRevoked(Payload):
    """The token is refused from now on."""
