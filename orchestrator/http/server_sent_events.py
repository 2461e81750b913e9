"""This module streams events to a client as server-sent events.

Nothing is queued for a client. The next page of events is read only when the previous page has been sent.
"""

import asyncio
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.app.access_tokens import TOKEN_CACHE_S
from orchestrator.app.event_feed import TooManyWaiters
from orchestrator.app.event_reader import NextPage
from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.http import error_responses
from orchestrator.http.error_responses import HttpError
from orchestrator.http.requests import while_connected
from orchestrator.http.routing import CallContext

# A client that reads nothing for this long is disconnected.
STALL_S = 20.0
# A stream without events gets a comment this often, and its token is checked again. On a busy stream, the
# token is checked before each page once `TOKEN_CACHE_S` has passed.
KEEP_ALIVE_S = 10.0
_CHUNK_BYTES = 64 * 1024
_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


class EventStreamResponse(Response):
    """This response sends the events after the id `after`, until the client or the server stops."""

    def __init__(self, call: CallContext, after: int, next_page: NextPage) -> None:
        super().__init__()
        self._call, self._after, self._next_page = call, after, next_page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._call.service.log_watcher.count_waiter(), suppress(TimeoutError, OSError):
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await while_connected(receive, self._send_events(send))
        except TooManyWaiters as error:
            await error_responses.error_response(error, self._call.request)(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        call, after, keep_alive_at = self._call, self._after, steady() + KEEP_ALIVE_S
        authorized_until = steady()
        await _write(send, b"retry: 1000\n\n")
        try:
            while not call.service.log_watcher.closed:
                text, after, _ = await self._next_page(
                    after, max(min(keep_alive_at, call.caller.expires_at) - steady(), 0)
                )
                if steady() >= authorized_until:
                    await call.reauthorize()
                    authorized_until = min(steady() + TOKEN_CACHE_S, call.caller.expires_at)
                if steady() >= keep_alive_at:
                    text, keep_alive_at = text or b": alive\n\n", steady() + KEEP_ALIVE_S
                await _write(send, text)
                # Getting a cached page does not yield to the event loop, so yield here.
                await asyncio.sleep(0)
        except (HttpError, OrchestratorError) as error:
            problem = error_responses.error_response(error, call.request).body
            await _write(send, b"event: problem\ndata: %b\n\n" % bytes(problem))
        async with asyncio.timeout(STALL_S):
            await send({"type": "http.response.body", "body": b""})


async def _write(send: Send, text: bytes) -> None:
    for start in range(0, len(text), _CHUNK_BYTES):
        async with asyncio.timeout(STALL_S):
            await send(
                {"type": "http.response.body", "body": text[start : start + _CHUNK_BYTES], "more_body": True}
            )
