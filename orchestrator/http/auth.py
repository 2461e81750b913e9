"""This module reads a request's bearer token or session cookie, and rejects requests from other sites."""

import hmac
from collections.abc import Collection

from starlette.requests import Request

from orchestrator.app import authentication
from orchestrator.app.authorization import Caller
from orchestrator.http.error_responses import HttpError


async def authorize(
    authenticator: authentication.Authenticator, request: Request, scopes: Collection[str]
) -> Caller:
    """Returns the caller of a request. Raises unless the caller is known and has one of `scopes`."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        caller = await authenticator.by_token(secret.strip())
    elif cookie := request.cookies.get(cookie_name(request)):
        caller = await authenticator.by_session(cookie)
        if request.method not in ("GET", "HEAD"):
            check_same_site(request)
            _check_csrf_token(request, caller)
    else:
        raise authentication.Unauthorized("Send a token, as Authorization: Bearer TOKEN.")
    caller.require_scope(scopes)
    return caller


def cookie_name(request: Request) -> str:
    """Returns the session cookie's name. It includes the port, since browsers share cookies across ports."""
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"orchestrator_{port}" if port.isascii() and port.isdigit() else "orchestrator"


def check_same_site(request: Request) -> None:
    """Rejects a request that a page of another site has made.

    The browser's `Sec-Fetch-Site` header is preferred to `Origin`, because a proxy may have changed `Host`.
    """
    if (fetch_site := request.headers.get("sec-fetch-site")) is None:
        check_same_origin(request)
    elif fetch_site not in ("same-origin", "none"):
        raise HttpError(403, "cross_site", "This request was made by a page of another site.")


def check_same_origin(request: Request) -> None:
    """Rejects a request whose `Origin` header names a host other than the one in `Host`."""
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2].lower() != request.headers.get("host", "").lower():
        raise HttpError(
            403, "cross_site", f"This request was made by a page of another site, {origin[:300]!r}."
        )


def _check_csrf_token(request: Request, caller: Caller) -> None:
    sent, expected = request.headers.get("x-csrf-token", ""), caller.csrf_token
    if expected is None or not hmac.compare_digest(sent.encode(), expected.encode()):
        raise HttpError(403, "cross_site", "A session's write needs its X-CSRF-Token. Reload the page.")
