"""This module decides when an access token can be issued or revoked. A name has one token at a time."""

from orchestrator.errors import Conflict, InvalidInput, NotFound
from orchestrator.events.types import Payload, TokenIssued, TokenRevoked


def issue(latest: Payload | None, name: str, token: TokenIssued, now_us: int) -> list[Payload]:
    """Returns the event that issues an access token. Raises if it has expired or its name is in use."""
    if has_expired(token, now_us):
        raise InvalidInput("expires has passed already, so the token would never work.")
    if isinstance(latest, TokenIssued) and not has_expired(latest, now_us):
        raise Conflict(f"There is a token named {name!r}. Revoke it first, or use another name.")
    return [token]


def has_expired(token: TokenIssued, now_us: int) -> bool:
    return token.expires_us is not None and token.expires_us <= now_us


def revoke(latest: Payload | None, name: str) -> list[Payload]:
    """Returns the event that revokes the access token of this name, unless it is revoked already."""
    if latest is None:
        raise NotFound(f"There is no token named {name!r}.")
    return [TokenRevoked()] if isinstance(latest, TokenIssued) else []
