"""This module identifies the caller of an HTTP server from an access token or from a console session."""

import hmac
import os
import secrets
from functools import partial
from math import inf

from orchestrator.app import access_tokens
from orchestrator.app.access_tokens import SCOPES, TOKEN_CACHE_S, hash_secret
from orchestrator.app.authorization import Caller
from orchestrator.app.server_resources import Service
from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.errors import InvalidInput, OrchestratorError
from orchestrator.queries.token_restriction import TokenRestriction
from orchestrator.store import console_sessions
from orchestrator.store.connection import Connection
from orchestrator.store.console_sessions import ConsoleSession

SESSION_S = 12 * 3_600


class Unauthorized(OrchestratorError):
    """The caller has sent no valid token or session."""


class Authenticator:
    """An authenticator turns an access token's secret, or a web console cookie, into a `Caller`.

    It accepts the tokens in the database and the server's `admin` token. It caches a token from the database
    for `TOKEN_CACHE_S` seconds, so the call that revokes a token waits that long before it returns.
    """

    def __init__(self, service: Service, admin: Caller | None) -> None:
        self._service = service
        self._admin = admin
        # This maps the hash of a secret to its caller and to the time at which the entry expires.
        self._cache: dict[str, tuple[Caller, float]] = {}

    async def by_token(self, secret: str) -> Caller:
        """Returns the caller whose token has this secret, or raises `Unauthorized`."""
        digest, now = hash_secret(secret), steady()
        if self._admin is not None and hmac.compare_digest(digest, self._admin.hash):
            return self._admin
        caller, cached_until = self._cache.get(digest, (None, 0))
        if caller is not None and now < cached_until:
            return caller
        name = access_tokens.name_in_secret(secret)
        caller = await self._service.read_promptly(partial(_stored_caller, name=name)) if name else None
        if caller is None or not hmac.compare_digest(digest, caller.hash):
            self._cache.pop(digest, None)
            raise Unauthorized("The token is wrong, or has been revoked.")
        check_not_expired(caller)
        self._cache[digest] = caller, min(now + TOKEN_CACHE_S, caller.expires_at)
        return caller

    async def by_session(self, cookie: str) -> Caller:
        """Returns the caller whose console session has this cookie, or raises `Unauthorized`."""
        caller = await self._service.read_promptly(partial(self._caller_of_session, cookie))
        if caller is None:
            raise Unauthorized("The session has ended. Sign in again.")
        check_not_expired(caller)
        return caller._replace(csrf_token=hash_secret(f"csrf {cookie}"))

    def open_session(self, caller: Caller) -> str:
        """Starts a console session, and returns its cookie. Only a hash of the cookie is stored."""
        cookie = secrets.token_urlsafe(32)

        def add(connection: Connection) -> None:
            until_us = connection.now_us() + micros(SESSION_S)
            session = ConsoleSession(hash_secret(cookie), caller.name, _binding(cookie, caller), until_us)
            console_sessions.add(connection, session)

        self._service.app._runtime.database.write(add)
        return cookie

    def end_session(self, cookie: str) -> None:
        """Ends the console session that has this cookie, if there is one."""
        self._service.app._runtime.database.write(
            lambda connection: console_sessions.end(connection, hash_secret(cookie))
        )

    def _caller_of_session(self, cookie: str, connection: Connection) -> Caller | None:
        if (session := console_sessions.find(connection, hash_secret(cookie))) is None:
            return None
        candidates = filter(None, (self._admin, _stored_caller(connection, session.name)))
        return next((each for each in candidates if _binding(cookie, each) == session.bond), None)


def admin_caller(secret: str | None, name: str = "admin") -> Caller | None:
    """Returns the caller for a server's admin token, which has every scope and is not stored.

    `secret` defaults to `ORCHESTRATOR_TOKEN`. Without either, there is no admin token, and this returns None.
    """
    if secret is None and not (secret := os.environ.get("ORCHESTRATOR_TOKEN", "").strip()):
        return None
    if not (isinstance(secret, str) and secret.strip() and secret.isascii() and secret.isprintable()):
        raise InvalidInput("The server's token must be printable ASCII text, or no header could carry it.")
    return Caller(name, SCOPES, hash_secret(secret.strip()))


def check_not_expired(caller: Caller) -> None:
    """Raises `Unauthorized` if the caller's token has expired."""
    if not caller.seconds_left:
        raise Unauthorized(f"Token {caller.name!r} has expired.")


def _binding(cookie: str, caller: Caller) -> str:
    """Returns a hash that ties a session to one token, and not to a later token with the same name."""
    return hash_secret(cookie + caller.hash)


def _stored_caller(connection: Connection, name: str) -> Caller | None:
    """Returns the caller for the stored token with this name, even if the token has expired."""
    if (token := access_tokens.find(connection, name)) is None:
        return None
    sagas, queues = (None if each is None else tuple(each) for each in (token.sagas, token.queues))
    seconds_left = inf if token.expires_us is None else (token.expires_us - connection.now_us()) / 1e6
    expires_at = steady() + seconds_left
    return Caller(
        name,
        token.scopes,
        token.hash,
        acts_as=frozenset(token.acts_as),
        nested_tokens=list(access_tokens.unrevoked(connection, f"{name}/")),
        restriction=None if sagas is None and queues is None else TokenRestriction(sagas, queues),
        expires_at=expires_at,
    )
