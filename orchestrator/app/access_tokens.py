"""This module creates, revokes and lists the access tokens of the HTTP server. Only hashes are stored."""

import builtins
import secrets
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from hashlib import sha256
from typing import get_args

from orchestrator.app.argument_checks import moment_us
from orchestrator.app.runtime import Runtime
from orchestrator.async_wrappers import awaitable
from orchestrator.durations import Duration, micros, seconds, to_datetime
from orchestrator.errors import InvalidInput, LimitExceeded, OrchestratorError, short_repr
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import TOKEN_PREFIX
from orchestrator.events.types import Payload, Permission, TokenIssued
from orchestrator.limits import (
    MAX_TOKEN_NAME_CHARS,
    MAX_TOKEN_NAMES,
    bounded,
    check_choice,
    check_name,
    check_names,
)
from orchestrator.queries import non_run_streams
from orchestrator.rules import access_tokens
from orchestrator.saga.queue import Queue
from orchestrator.saga.saga import Saga
from orchestrator.store.connection import Connection

SCOPES: tuple[Permission, ...] = get_args(Permission)
# The prefix lets a scanner for leaked secrets recognise a token.
_SECRET_PREFIX = "orc_"
_SECRET_BYTES = 32
# An HTTP server caches a valid token for this long, so revoking a token waits for as long.
TOKEN_CACHE_S = 0.2


@dataclass(frozen=True, slots=True)
class TokenStatus:
    """A token status describes an access token that has not been revoked, without its secret.

    `sagas` and `queues` are None unless the token is restricted to certain sagas or queues.
    """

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
    """`app.tokens` manages the access tokens that the HTTP server accepts.

    The events that a request causes have the name of the request's token as their actor.
    """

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
        """Creates an access token and returns its secret, which cannot be read again later.

        The token's holder can claim tasks, vote and so on under the token's name, or under any alias in
        `acts_as`. `sagas` and `queues` restrict what the token can see and do. `expires` is a time, or a
        duration from now.
        """
        name, given = _check_token_name(name), check_names(scopes, "A scope")
        chosen = {check_choice(each, "A scope", SCOPES) for each in given}
        if not chosen:
            raise InvalidInput(f"A token needs at least one scope: {', '.join(SCOPES)}.")
        encoded = urlsafe_b64encode(secrets.token_bytes(_SECRET_BYTES) + name.encode())
        secret = _SECRET_PREFIX + encoded.decode().rstrip("=")
        token = TokenIssued(
            hash=hash_secret(secret),
            scopes=[each for each in SCOPES if each in chosen],
            acts_as=_sorted_names(acts_as, "acts_as"),
            sagas=_restriction(sagas, "sagas"),
            queues=_restriction(queues, "queues"),
            expires_us=self._expiry_us(expires),
        )
        self._change(name, lambda latest, now_us: access_tokens.issue(latest, name, token, now_us))
        return secret

    def revoke(self, name: str) -> None:
        """Revokes a token. Once this returns, every server refuses the token and its console sessions."""
        self._change(name := _check_token_name(name), lambda latest, _: access_tokens.revoke(latest, name))
        time.sleep(TOKEN_CACHE_S)

    def list(self) -> builtins.list[TokenStatus]:
        """Returns the tokens that have not been revoked, including expired ones, sorted by name."""
        return builtins.list(self._runtime.database.read(unrevoked).values())

    acreate = awaitable(create)
    arevoke = awaitable(revoke)
    alist = awaitable(list)

    def _expiry_us(self, expires: object) -> int | None:
        if expires is None:
            return None
        if isinstance(expires, datetime):
            return moment_us(expires, "expires")
        if not isinstance(expires, int | float | timedelta):
            raise InvalidInput(
                f"expires must be a datetime, a timedelta or seconds, not {short_repr(expires)}."
            )
        span_us = micros(seconds(expires, "expires", zero=False))
        return self._runtime.database.read(lambda connection: connection.now_us()) + span_us

    def _change(self, name: str, rule: Callable[[Payload | None, int], builtins.list[Payload]]) -> None:
        stream, actor = TOKEN_PREFIX + name, self._runtime.actor
        self._runtime.engine.commit(
            lambda transaction: transaction.registers.update(
                stream, lambda latest: rule(latest, transaction.now_us), actor
            )
        )


def hash_secret(secret: str) -> str:
    """Returns the SHA-256 of a secret. A secret has 256 random bits, so a slow hash would add nothing."""
    return sha256(secret.encode(errors="replace")).hexdigest()


def name_in_secret(secret: str) -> str | None:
    """Returns the token name that is encoded in a secret, if any. This does not verify the secret."""
    try:
        return _check_token_name(
            urlsafe_b64decode(secret.removeprefix(_SECRET_PREFIX) + "==")[_SECRET_BYTES:].decode()
        )
    except (ValueError, OrchestratorError):
        return None


def find(connection: Connection, name: str) -> TokenIssued | None:
    """Returns the event that created the token `name`, or None if the token is unknown or revoked."""
    latest = non_run_streams.head(connection, TOKEN_PREFIX + name).event
    return latest if isinstance(latest, TokenIssued) else None


def unrevoked(connection: Connection, prefix: str = "") -> dict[str, TokenStatus]:
    """Returns, by name, the tokens that have not been revoked and whose names start with `prefix`."""
    found = {}
    for record in non_run_streams.latest_under(connection, TOKEN_PREFIX, prefix):
        if isinstance(token := decode(record), TokenIssued):
            name = record.stream.removeprefix(TOKEN_PREFIX)
            found[name] = TokenStatus(
                name=name,
                scopes=token.scopes,
                created_at=to_datetime(record.at_us),
                created_by=record.actor,
                acts_as=token.acts_as,
                sagas=token.sagas,
                queues=token.queues,
                expires_at=None if token.expires_us is None else to_datetime(token.expires_us),
                expired=access_tokens.has_expired(token, connection.now_us()),
            )
    return found


def _sorted_names(given: object, what: str) -> list[str]:
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    some = list(bounded(listed, f"The names in a token's {what}", MAX_TOKEN_NAMES))
    names = (each.name if isinstance(each, Saga | Queue) else each for each in some)
    return sorted(set(check_names(names, f"A name in {what}")))


def _restriction(given: object, what: str) -> list[str] | None:
    names = None if given is None else _sorted_names(given, what)
    if names == []:
        raise InvalidInput(f"{what} is empty, so the token could do nothing. Leave it out to allow all.")
    return names


def _check_token_name(given: object) -> str:
    name = check_name(given, "A token's name")
    if len(name) > MAX_TOKEN_NAME_CHARS:
        raise LimitExceeded(
            f"A token's name has {len(name)} characters; the limit is {MAX_TOKEN_NAME_CHARS}."
        )
    if not name.strip():
        raise InvalidInput("A token's name is blank. It must say who acts.")
    return name
