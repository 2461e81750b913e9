"""What every request passes first: the host check, one spelling of its path, and the safety headers."""

import os
import re
from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import quote, quote_from_bytes, unquote_to_bytes

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orchestrator.errors import InvalidInput
from orchestrator.http.problems import HttpError
from orchestrator.limits import check_names

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]*)?")
_PLAIN_PATH = re.compile(rb"[\w./~-]*")


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, hosts: set[str]) -> None:
        self._app = app
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        _spell(scope)
        host = Headers(scope=scope).get("host", "")
        if self._answers_to(host) or scope["path"] == f"{scope['root_path']}/healthz":
            return await self._app(scope, receive, send_safely)
        detail = (
            f"This server does not answer to the host {host[:300]!r}. "
            "Name it in --allow-host or ORCHESTRATOR_HOSTS."
        )
        return await HttpError(400, "unknown_host", detail).response()(scope, receive, send_safely)

    def _answers_to(self, host: str) -> bool:
        """A page that has pointed its own name at this address would otherwise count as ours."""
        name = _name_in(host)
        if name is None or name in self._hosts or "*" in self._hosts:
            return name is not None
        try:
            ip_address(name)
        except ValueError:
            return False
        return True


def checked_hosts(given: Iterable[str]) -> set[str]:
    listed = (
        check_names(given, "A host") or os.environ.get("ORCHESTRATOR_HOSTS", "").replace(",", " ").split()
    )
    names = {"localhost"}
    for each in listed:
        if (name := "*" if each == "*" else _name_in(each)) is None:
            raise InvalidInput(
                f"{each!r} is not a host. Give its name alone, such as sagas.example.com, or *."
            )
        names.add(name)
    return names


def _name_in(host: str) -> str | None:
    match = _HOST.fullmatch(host.lower())
    return match and (match[1] or match[2])


def _spell(scope: Scope) -> None:
    """Routes see the path still encoded, so that a slash or a line break in an id stays part of that id."""
    raw = (scope.get("raw_path") or quote(scope["path"]).encode()).partition(b"?")[0]
    if _PLAIN_PATH.fullmatch(raw):
        scope["path"] = raw.decode()
    else:
        scope["path"] = "/".join(
            quote_from_bytes(unquote_to_bytes(part), safe="") for part in raw.split(b"/")
        )
    scope["root_path"] = quote(scope.get("root_path", ""))
