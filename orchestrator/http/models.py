"""MCP over HTTP. It keeps no session, so any server of several can take any request."""

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from orchestrator.http import bodies
from orchestrator.http.routing import WORK, Call, Calling, Routes
from orchestrator.http.site import Site

routes = Routes(None, prefix="")


@routes("POST /mcp", WORK)
async def speak(call: Call) -> Response:
    text, _ = await bodies.json_of(call.request, call.most_bytes(of_result=False))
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
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        scope["headers"] = [each for each in scope["headers"] if each[0] != b"content-length"]
        await exchange(self._call.site.mcp, self._call.app, len(self._text), scope, again, send)
