"""MCP over HTTP. It keeps no session, so any server of several can take any request."""

import asyncio

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from orchestrator.errors import Refused
from orchestrator.http import bodies
from orchestrator.http.hanging_up import while_connected
from orchestrator.http.problems import Refusal
from orchestrator.http.routing import WORK, Call, Calling, Routes
from orchestrator.http.site import Site

routes = Routes(None, prefix="")


@routes("POST /mcp", WORK)
async def speak(call: Call) -> Response:
    text, _ = await bodies.json_of(call.request, call.most_bytes(of_result=True))
    if call.site.mcp is None:
        await run_in_threadpool(_prepare, call.site)
    return _Exchange(call, text)


def _prepare(site: Site) -> None:
    from orchestrator.mcp.server import on_service

    site.mcp = on_service(site.service)


class _Exchange(Response):
    def __init__(self, call: Calling, text: bytes) -> None:
        super().__init__()
        self._call, self._text = call, text

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from orchestrator.mcp.server import exchange

        unread = [self._text]

        async def again() -> Message:
            if not unread:
                await asyncio.Event().wait()
            return {"type": "http.request", "body": unread.pop()}

        scope["headers"] = [each for each in scope["headers"] if each[0] != b"content-length"]
        # The SDK notices a hang-up only in its latest protocol, and a claim would be made for nobody.
        call = self._call
        caller = call.app, self._readmit
        await while_connected(receive, exchange(call.site.mcp, caller, len(self._text), scope, again, send))

    async def _readmit(self) -> None:
        try:
            await self._call.readmit()
        except Refusal as refusal:
            raise Refused(refusal.detail) from None
