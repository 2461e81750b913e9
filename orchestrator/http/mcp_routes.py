"""This module serves MCP over HTTP. It keeps no sessions, so any of several servers can take any request."""

import asyncio
from typing import Any

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from orchestrator.errors import Refused
from orchestrator.http.auth import check_same_origin
from orchestrator.http.error_responses import HttpError
from orchestrator.http.permissions import checked_in_route
from orchestrator.http.requests import while_connected
from orchestrator.http.routing import Call, CallContext, RouteGroup, ServerState

routes = RouteGroup(None, prefix="")

_MAX_ENVELOPE_BYTES = 256 * 1024


@routes("POST /mcp", ("work", "signal", "operate"), checked_in_route)
async def mcp_message(call: Call) -> Response:
    # The MCP specification requires this check whatever the credentials. `Host` has already been checked.
    check_same_origin(call.request)
    message = await (await call.read_json(has_result=True)).json()
    if call.server.mcp_server is None:
        await run_in_threadpool(_create_mcp_server, call.server)
    params = message.get("params")
    arguments = None
    if isinstance(params, dict) and message.get("method") == "notifications/cancelled":
        for response in call.server.open_mcp_responses:
            response.is_cancelled |= response.key == (call.caller.hash, params.get("requestId"))
    elif (
        isinstance(params, dict)
        and message.get("method") == "tools/call"
        and isinstance(params.get("arguments"), dict)
    ):
        # A tool's arguments may be large, and the SDK would parse them again on the event loop.
        arguments = params.pop("arguments")
    if len(envelope := to_json(message)) > _MAX_ENVELOPE_BYTES:
        raise HttpError(
            413,
            "too_large",
            f"Apart from a tool's arguments, a message may have {_MAX_ENVELOPE_BYTES:,} bytes.",
        )
    return _McpResponse(call, envelope, message.get("id"), arguments)


def _create_mcp_server(server: ServerState) -> None:
    from orchestrator.mcp.server import build_server

    server.mcp_server = build_server(server.service)


class _McpResponse(Response):
    """An MCP response passes one message, which has already been read, to the MCP SDK to answer."""

    def __init__(
        self, call: CallContext, envelope: bytes, request_id: object, arguments: dict[str, Any] | None
    ) -> None:
        super().__init__()
        # Two clients with the same token may have the same key. If one client then cancels the other's
        # request, the other only has to ask again.
        self.key = call.caller.hash, request_id
        self.is_cancelled = False
        self._call, self._envelope, self._arguments = call, envelope, arguments

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from orchestrator.mcp.authorization import HttpCall
        from orchestrator.mcp.server import handle_http_request

        unread = [self._envelope]

        async def receive_envelope() -> Message:
            if not unread:
                await asyncio.Event().wait()
            return {"type": "http.request", "body": unread.pop()}

        scope["headers"] = [(name, value) for name, value in scope["headers"] if name != b"content-length"]
        server = self._call.server
        http_call = HttpCall(self._call.access, self._reauthorize, self._arguments)
        server.open_mcp_responses.add(self)
        try:
            # The SDK notices a disconnect only in its latest protocol version. Without this, a long poll
            # could claim a task for a client that has gone.
            await while_connected(
                receive,
                handle_http_request(
                    server.mcp_server, http_call, len(self._envelope), scope, receive_envelope, send
                ),
            )
        finally:
            server.open_mcp_responses.discard(self)

    async def _reauthorize(self) -> None:
        if self.is_cancelled:
            raise Refused("The wait was cancelled, and nothing was claimed. Ask again.")
        try:
            await self._call.reauthorize()
        except HttpError as error:
            raise Refused(error.detail) from None
