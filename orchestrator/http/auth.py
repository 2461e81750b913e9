"""Who is calling: by a bearer token, or by the cookie of a console session."""

import hmac
import os
import secrets
from collections.abc import Collection
from functools import partial

from starlette.requests import Request

from orchestrator.app import access, tokens
from orchestrator.app.access import Caller
from orchestrator.app.service import Service
from orchestrator.app.tokens import SCOPES, TOKEN_CACHE_S, hash_secret
from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.errors import InvalidInput
from orchestrator.http.problems import HttpError
from orchestrator.store import console_sessions
from orchestrator.store.connection import Connection
from orchestrator.store.console_sessions import ConsoleSession

SESSION_S = 12 * 3_600
_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="orchestrator"'}


def own_token(given: str | None, name: str = "admin") -> Caller | None:
    """The one that has every scope, and is stored nowhere."""
    secret = os.environ.get("ORCHESTRATOR_TOKEN", "").strip() or None if given is None else given
    if secret is None:
        return None
    if not (isinstance(secret, str) and secret.strip() and secret.isascii() and secret.isprintable()):
        raise InvalidInput("The server's token must be printable ASCII text, or no header could carry it.")
    return Caller(name, SCOPES, hash_secret(secret.strip()))


class Authenticator:
    """A stored token is trusted for `TOKEN_CACHE_S` from a look at it, and a revocation waits as long."""

    def __init__(self, service: Service, own: Caller | None) -> None:
        self._service = service
        self._own = own
        self._trusted: dict[str, tuple[Caller, float]] = {}

    async def admit(self, request: Request, scopes: Collection[str]) -> Caller:
        """The caller needs one of the scopes."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            caller = await self.by_token(secret.strip())
        elif cookie := request.cookies.get(cookie_name(request)):
            caller = await self._by_cookie(request, cookie)
        else:
            raise HttpError(401, "unauthorized", "Send a token, as Authorization: Bearer TOKEN.", _CHALLENGE)
        caller.require(scopes)
        return caller

    async def by_token(self, secret: str) -> Caller:
        digest, now = hash_secret(secret), steady()
        if self._own is not None and hmac.compare_digest(digest, self._own.hash):
            return self._own
        if (known := self._trusted.get(digest)) and now < known[1]:
            return known[0]
        name = tokens.name_in_secret(secret)
        caller = await self._service.peek(partial(access.stored, name=name)) if name else None
        if caller is None or not hmac.compare_digest(digest, caller.hash):
            self._trusted.pop(digest, None)
            raise HttpError(401, "unauthorized", "The token is wrong, or has been revoked.", _CHALLENGE)
        refuse_expired(caller)
        self._trusted[digest] = caller, min(now + TOKEN_CACHE_S, caller.until)
        return caller

    def open_session(self, caller: Caller) -> str:
        """Gives the cookie's value, which is no token, and is stored only as a hash."""
        cookie = secrets.token_urlsafe(32)

        def add(connection: Connection) -> None:
            until_us = connection.now_us() + micros(SESSION_S)
            console_sessions.add(
                connection,
                ConsoleSession(hash_secret(cookie), caller.name, hash_secret(cookie + caller.hash), until_us),
            )

        self._service.app._runtime.database.write(add)
        return cookie

    def end_session(self, request: Request) -> None:
        digest = hash_secret(request.cookies.get(cookie_name(request), ""))
        self._service.app._runtime.database.write(partial(console_sessions.end, hash=digest))

    async def _by_cookie(self, request: Request, cookie: str) -> Caller:
        caller = await self._service.peek(partial(self._of_session, cookie))
        if caller is None:
            raise HttpError(401, "unauthorized", "The session has ended. Sign in again.", _CHALLENGE)
        refuse_expired(caller)
        csrf = hash_secret(f"csrf {cookie}")
        if request.method not in ("GET", "HEAD"):
            refuse_other_sites(request)
            if not hmac.compare_digest(request.headers.get("x-csrf-token", "").encode(), csrf.encode()):
                raise HttpError(
                    403, "cross_site", "A session's write needs its X-CSRF-Token. Reload the page."
                )
        return caller._replace(csrf=csrf)

    def _of_session(self, cookie: str, connection: Connection) -> Caller | None:
        if (found := console_sessions.find(connection, hash_secret(cookie))) is None:
            return None
        known = filter(None, (self._own, access.stored(connection, found.name)))
        return next((each for each in known if hash_secret(cookie + each.hash) == found.bond), None)


def refuse_expired(caller: Caller) -> None:
    if not caller.seconds_left:
        raise HttpError(401, "unauthorized", f"Token {caller.name!r} has expired.", _CHALLENGE)


def cookie_name(request: Request) -> str:
    """A browser does not keep cookies apart by port."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"orchestrator_{port}" if port.isascii() and port.isdigit() else "orchestrator"


def refuse_other_sites(request: Request) -> None:
    """Goes by the browser's own word where it gives one, since a proxy may have changed `Host`."""
    if (site := request.headers.get("sec-fetch-site")) is None:
        refuse_other_origins(request)
    elif site not in ("same-origin", "none"):
        raise HttpError(403, "cross_site", "This request was made by a page of another site.")


def refuse_other_origins(request: Request) -> None:
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2].lower() != request.headers.get("host", "").lower():
        raise HttpError(
            403, "cross_site", f"This request was made by a page of another site, {origin[:300]!r}."
        )
