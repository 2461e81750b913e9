"""The tokens that the server accepts. The log has only their hashes."""

import builtins
import secrets
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from hashlib import sha256
from typing import get_args

from orchestrator.app.runtime import Runtime
from orchestrator.durations import to_datetime
from orchestrator.errors import InvalidInput, LimitExceeded, OrchestratorError
from orchestrator.events.access import Permission, TokenIssued
from orchestrator.events.envelope import TOKEN_PREFIX
from orchestrator.events.types import Payload
from orchestrator.events.upcasting import decode
from orchestrator.limits import MAX_TOKEN_NAME_CHARS, check_choice, check_name, check_names
from orchestrator.projections import registers
from orchestrator.rules import tokens
from orchestrator.store.connection import Connection
from orchestrator.twins import awaitable

SCOPES: tuple[Permission, ...] = get_args(Permission)
# So that a scanner for leaked secrets can know one.
_MARK = "orc_"
_SECRET_BYTES = 32
# A server looks a token up again after this long.
TRUST_S = 0.2


@dataclass(frozen=True, slots=True)
class TokenStatus:
    """A token that is not revoked, without its secret."""

    name: str
    scopes: list[Permission]
    created_at: datetime
    created_by: str


class Tokens:
    """The tokens that the server accepts. What is done with a token has its name as the events' actor."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def create(self, name: str, scopes: Iterable[Permission]) -> str:
        """Issue a token, and give its secret, which cannot be read again."""
        name, given = _checked(name), check_names(scopes, "A scope")
        chosen = {check_choice(each, "A scope", SCOPES) for each in given}
        if not chosen:
            raise InvalidInput(f"A token needs at least one scope: {', '.join(SCOPES)}.")
        encoded = urlsafe_b64encode(secrets.token_bytes(_SECRET_BYTES) + name.encode())
        secret = _MARK + encoded.decode().rstrip("=")
        token = TokenIssued(hash=hashed(secret), scopes=[each for each in SCOPES if each in chosen])
        self._change(name, partial(tokens.issue, name=name, token=token))
        return secret

    def revoke(self, name: str) -> None:
        """Once this returns, every server refuses it, and its console sessions have ended."""
        self._change(name := _checked(name), partial(tokens.revoke, name=name))
        time.sleep(TRUST_S)

    def list(self) -> builtins.list[TokenStatus]:
        """The tokens that are not revoked, by name."""
        records = self._runtime.database.read(partial(registers.latest_under, kind=TOKEN_PREFIX))
        return [
            TokenStatus(
                each.stream.removeprefix(TOKEN_PREFIX), token.scopes, to_datetime(each.at_us), each.actor
            )
            for each in records
            if isinstance(token := decode(each), TokenIssued)
        ]

    acreate = awaitable(create)
    arevoke = awaitable(revoke)
    alist = awaitable(list)

    def _change(self, name: str, rule: Callable[[Payload | None], builtins.list[Payload]]) -> None:
        stream, actor = TOKEN_PREFIX + name, self._runtime.actor
        self._runtime.engine.commit(lambda transaction: transaction.registers.insist(stream, rule, actor))


def hashed(secret: str) -> str:
    """A secret is 256 random bits, so a slow hash would add nothing."""
    return sha256(secret.encode(errors="replace")).hexdigest()


def name_in(secret: str) -> str | None:
    """The name that it says it has, which only its hash can prove."""
    try:
        return _checked(urlsafe_b64decode(secret.removeprefix(_MARK) + "==")[_SECRET_BYTES:].decode())
    except (ValueError, OrchestratorError):
        return None


def issued(connection: Connection, name: str) -> TokenIssued | None:
    latest = registers.head(connection, TOKEN_PREFIX + name).event
    return latest if isinstance(latest, TokenIssued) else None


def _checked(given: object) -> str:
    name = check_name(given, "A token's name")
    if len(name) > MAX_TOKEN_NAME_CHARS:
        raise LimitExceeded(
            f"A token's name has {len(name)} characters; the limit is {MAX_TOKEN_NAME_CHARS}."
        )
    if not name.strip():
        raise InvalidInput("A token's name is blank. It must say who acts.")
    return name
