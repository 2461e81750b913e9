"""MCP over HTTP. It keeps no session, so any server of several can take any request."""

import asyncio
from typing import Any

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from orchestrator.errors import Refused
from orchestrator.http import requests
from orchestrator.http.auth import refuse_other_origins
from orchestrator.http.problems import HttpError
from orchestrator.http.requests import while_connected
from orchestrator.http.routing import Call, CallContext, Routes
from orchestrator.http.state import ServerState

routes = Routes(None, prefix="")

_MAX_ENVELOPE_BYTES = 256 * 1024


@routes("POST /mcp", ("work", "signal", "operate"))
async def speak(call: Call) -> Response:
    # The specification asks for this whatever the credentials. `Host` has been checked by now.
    refuse_other_origins(call.request)
    _, message = await requests.json_of(call.request, call.most_bytes(of_result=True), call.service.parser)
    if call.site.mcp is None:
        await run_in_threadpool(_prepare, call.site)
    if message.get("method") == "notifications/cancelled" and isinstance(
        given := message.get("params"), dict
    ):
        for each in call.site.exchanges:
            each.is_cancelled |= each.name == (call.caller.hash, given.get("requestId"))
    arguments = _take_arguments(message)
    if len(text := to_json(message)) > _MAX_ENVELOPE_BYTES:
        raise HttpError(
            413,
            "too_large",
            f"Apart from a tool's arguments, a message may have {_MAX_ENVELOPE_BYTES:,} bytes.",
        )
    return _Exchange(call, text, message.get("id"), arguments)


def _take_arguments(message: dict[str, Any]) -> dict[str, Any] | None:
    """Takes a tool's arguments out of the message, since the SDK would parse them again on the event loop."""
    params = message.get("params")
    if (
        message.get("method") == "tools/call"
        and isinstance(params, dict)
        and isinstance(params.get("arguments"), dict)
    ):
        arguments: dict[str, Any] = params.pop("arguments")
        return arguments
    return None


def _prepare(site: ServerState) -> None:
    from orchestrator.mcp.server import on_service

    site.mcp = on_service(site.service)


class _Exchange(Response):
    def __init__(
        self, call: CallContext, text: bytes, request_id: object, arguments: dict[str, Any] | None
    ) -> None:
        super().__init__()
        # Without sessions, two clients of one token may share this. The wrong one then only has to ask again.
        self.name = call.caller.hash, request_id
        self.is_cancelled = False
        self._call, self._text, self._arguments = call, text, arguments

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from orchestrator.mcp.access import HttpCall
        from orchestrator.mcp.server import exchange

        unread = [self._text]

        async def again() -> Message:
            if not unread:
                await asyncio.Event().wait()
            return {"type": "http.request", "body": unread.pop()}

        scope["headers"] = [each for each in scope["headers"] if each[0] != b"content-length"]
        # The SDK notices a hang-up only in its latest protocol, and a claim would be made for nobody.
        call = self._call
        caller = HttpCall(call.access, self._readmit, self._arguments)
        call.site.exchanges.add(self)
        try:
            await while_connected(
                receive, exchange(call.site.mcp, caller, len(self._text), scope, again, send)
            )
        finally:
            call.site.exchanges.discard(self)

    async def _readmit(self) -> None:
        if self.is_cancelled:
            raise Refused("The wait was cancelled, and nothing was claimed. Ask again.")
        try:
            await self._call.readmit()
        except HttpError as refusal:
            raise Refused(refusal.detail) from None
