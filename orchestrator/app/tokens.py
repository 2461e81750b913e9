"""The tokens that the server accepts. The log has only their hashes."""

import builtins
import secrets
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from hashlib import sha256
from typing import get_args

from orchestrator.aio import awaitable
from orchestrator.app.arguments import moment_us
from orchestrator.app.runtime import Runtime
from orchestrator.durations import Duration, micros, seconds, to_datetime
from orchestrator.errors import InvalidInput, LimitExceeded, OrchestratorError, shown
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import TOKEN_PREFIX
from orchestrator.events.tokens import Permission, TokenIssued
from orchestrator.events.types import Payload
from orchestrator.limits import (
    MAX_TOKEN_NAME_CHARS,
    MAX_TOKEN_NAMES,
    bounded,
    check_choice,
    check_name,
    check_names,
)
from orchestrator.queries import registers
from orchestrator.rules import tokens
from orchestrator.saga.queue import Queue
from orchestrator.saga.saga import Saga
from orchestrator.store.connection import Connection

SCOPES: tuple[Permission, ...] = get_args(Permission)
# So that a scanner for leaked secrets can know one.
_MARK = "orc_"
_SECRET_BYTES = 32
# A server looks a token up again after this long.
TRUST_S = 0.2


@dataclass(frozen=True, slots=True)
class TokenStatus:
    """A token that is not revoked, without its secret. `sagas` and `queues` are None where it has all."""

    name: str
    scopes: list[Permission]
    created_at: datetime
    created_by: str
    acts_as: list[str]
    sagas: list[str] | None
    queues: list[str] | None
    expires_at: datetime | None
    expired: bool


class Tokens:
    """The tokens that the server accepts. What is done with a token has its name as the events' actor."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def create(
        self,
        name: str,
        scopes: Iterable[Permission],
        *,
        acts_as: Iterable[str] = (),
        sagas: Iterable[Saga | str] | None = None,
        queues: Iterable[str] | None = None,
        expires: datetime | Duration | None = None,
    ) -> str:
        """Issue a token, and give its secret, which cannot be read again.

        It acts in its own name and in those of `acts_as`. `sagas` and `queues` narrow what it can see and do.
        `expires` is a time, or a duration from now.
        """
        name, given = _checked(name), check_names(scopes, "A scope")
        chosen = {check_choice(each, "A scope", SCOPES) for each in given}
        if not chosen:
            raise InvalidInput(f"A token needs at least one scope: {', '.join(SCOPES)}.")
        encoded = urlsafe_b64encode(secrets.token_bytes(_SECRET_BYTES) + name.encode())
        secret = _MARK + encoded.decode().rstrip("=")
        token = TokenIssued(
            hash=hashed(secret),
            scopes=[each for each in SCOPES if each in chosen],
            acts_as=_names(acts_as, "acts_as"),
            sagas=_narrowed(sagas, "sagas"),
            queues=_narrowed(queues, "queues"),
            expires_us=self._expiry_us(expires),
        )
        self._change(name, lambda latest, now_us: tokens.issue(latest, name, token, now_us))
        return secret

    def revoke(self, name: str) -> None:
        """Once this returns, every server refuses it, and its console sessions have ended."""
        self._change(name := _checked(name), lambda latest, _: tokens.revoke(latest, name))
        time.sleep(TRUST_S)

    def list(self) -> builtins.list[TokenStatus]:
        """The tokens that are not revoked, by name. Those that have expired are among them."""
        return builtins.list(self._runtime.database.read(standing).values())

    acreate = awaitable(create)
    arevoke = awaitable(revoke)
    alist = awaitable(list)

    def _expiry_us(self, expires: object) -> int | None:
        if expires is None:
            return None
        if isinstance(expires, datetime):
            return moment_us(expires, "expires")
        if not isinstance(expires, int | float | timedelta):
            raise InvalidInput(f"expires must be a datetime, a timedelta or seconds, not {shown(expires)}.")
        span_us = micros(seconds(expires, "expires", zero=False))
        return self._runtime.database.read(lambda connection: connection.now_us()) + span_us

    def _change(self, name: str, rule: Callable[[Payload | None, int], builtins.list[Payload]]) -> None:
        stream, actor = TOKEN_PREFIX + name, self._runtime.actor
        self._runtime.engine.commit(
            lambda transaction: transaction.registers.insist(
                stream, lambda latest: rule(latest, transaction.now_us), actor
            )
        )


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


def standing(connection: Connection, prefix: str = "") -> dict[str, TokenStatus]:
    """Gives the tokens that are not revoked and whose names begin so, by name."""
    found = {}
    for record in registers.latest_under(connection, TOKEN_PREFIX, prefix):
        if isinstance(token := decode(record), TokenIssued):
            name = record.stream.removeprefix(TOKEN_PREFIX)
            found[name] = TokenStatus(
                *(name, token.scopes, to_datetime(record.at_us), record.actor),
                *(token.acts_as, token.sagas, token.queues),
                None if token.expires_us is None else to_datetime(token.expires_us),
                tokens.has_expired(token, connection.now_us()),
            )
    return found


def _names(given: object, what: str) -> list[str]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    some = list(bounded(listed, f"The names in a token's {what}", MAX_TOKEN_NAMES))
    names = (each.name if isinstance(each, Saga | Queue) else each for each in some)
    return sorted(set(check_names(names, f"A name in {what}")))


def _narrowed(given: object, what: str) -> list[str] | None:
    names = None if given is None else _names(given, what)
    if names == []:
        raise InvalidInput(f"{what} is empty, so the token could do nothing. Leave it out to allow all.")
    return names


def _checked(given: object) -> str:
    name = check_name(given, "A token's name")
    if len(name) > MAX_TOKEN_NAME_CHARS:
        raise LimitExceeded(
            f"A token's name has {len(name)} characters; the limit is {MAX_TOKEN_NAME_CHARS}."
        )
    if not name.strip():
        raise InvalidInput("A token's name is blank. It must say who acts.")
    return name
