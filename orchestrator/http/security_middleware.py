"""This module protects every request: it checks `Host`, normalizes the path, and adds security headers."""

import os
import re
from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import quote, quote_from_bytes, unquote_to_bytes

from opentelemetry import trace
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.app.streams import LINK_PATH
from orchestrator.errors import InvalidInput
from orchestrator.http.error_responses import HttpError
from orchestrator.limits import check_names

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
# A stream's link is its own credential and uses no cookie, so a page of any origin may read from it.
_ANY_ORIGIN = b"access-control-allow-origin", b"*"
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]*)?")
_PLAIN_PATH = re.compile(rb"[\w./~-]*")


class SecurityMiddleware:
    """This ASGI middleware rejects requests for unknown hosts, and adds security headers to responses."""

    def __init__(self, app: ASGIApp, hosts: set[str]) -> None:
        self._app = app
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_SECURITY_HEADERS]
                if scope["path"].startswith(scope["root_path"] + LINK_PATH):
                    message["headers"].append(_ANY_ORIGIN)
                    _hide_link(scope)
            await send(message)

        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        _normalize_path(scope)
        host = Headers(scope=scope).get("host", "")
        if self._is_allowed(host) or scope["path"] == f"{scope['root_path']}/healthz":
            return await self._app(scope, receive, send_with_headers)
        detail = (
            f"This server does not answer to the host {host[:300]!r}. "
            "Name it in --allow-host or ORCHESTRATOR_HOSTS."
        )
        return await HttpError(400, "unknown_host", detail).response()(scope, receive, send_with_headers)

    def _is_allowed(self, host: str) -> bool:
        """Returns whether the server answers to `host`.

        This blocks DNS rebinding, in which another site points its own name at this server's address.
        """
        name = _host_name(host)
        if name is None or name in self._hosts or "*" in self._hosts:
            return name is not None
        try:
            ip_address(name)
        except ValueError:
            return False
        return True


def allowed_hosts(given: Iterable[str]) -> set[str]:
    """Returns the `Host` headers to accept: `localhost`, plus the names in `given` or in
    `ORCHESTRATOR_HOSTS`.
    """
    listed = (
        check_names(given, "A host") or os.environ.get("ORCHESTRATOR_HOSTS", "").replace(",", " ").split()
    )
    names = {"localhost"}
    for each in listed:
        if (name := "*" if each == "*" else _host_name(each)) is None:
            raise InvalidInput(
                f"{each!r} is not a host. Give its name alone, such as sagas.example.com, or *."
            )
        names.add(name)
    return names


def _host_name(host: str) -> str | None:
    match = _HOST.fullmatch(host.lower())
    return match and (match[1] or match[2])


def _hide_link(scope: Scope) -> None:
    """Keeps a link's secret out of the access log and the span of an application that has mounted this one.

    A web server writes its access log from the scope, when the response starts.
    """
    scope["path"] = f"{scope['root_path']}{LINK_PATH}..."
    scope["raw_path"] = scope["path"].encode()
    if "url.path" in (getattr(span := trace.get_current_span(), "attributes", None) or ()):
        span.set_attribute("url.path", scope["path"])


def _normalize_path(scope: Scope) -> None:
    """Percent-encodes each segment of the path, so that a slash or line break in an id stays in that id."""
    raw = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
    # A proxy may send the whole URL in place of the path.
    raw = raw if raw.startswith(b"/") else re.sub(rb"(?i)^https?://[^/]*", b"", raw) or b"/"
    if _PLAIN_PATH.fullmatch(raw):
        scope["path"] = raw.decode()
    else:
        scope["path"] = "/".join(
            quote_from_bytes(unquote_to_bytes(part), safe="") for part in raw.split(b"/")
        )
    scope["root_path"] = quote(scope.get("root_path", ""))
