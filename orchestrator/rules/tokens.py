"""A name has at most one token at a time."""

from orchestrator.errors import Conflict, NotFound
from orchestrator.events.access import TokenIssued, TokenRevoked
from orchestrator.events.types import Payload


def issue(latest: Payload | None, name: str, token: TokenIssued) -> list[Payload]:
    if isinstance(latest, TokenIssued):
        raise Conflict(f"There is a token named {name!r}. Revoke it first, or use another name.")
    return [token]


def revoke(latest: Payload | None, name: str) -> list[Payload]:
    if latest is None:
        raise NotFound(f"There is no token named {name!r}.")
    return [TokenRevoked()] if isinstance(latest, TokenIssued) else []
