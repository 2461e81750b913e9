"""This module streams events to a client as server-sent events.

Nothing is queued for a client. The next page of events is read only when the previous page has been sent.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.app.access_tokens import TOKEN_CACHE_S
from orchestrator.app.event_feed import TooManyWaiters
from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.http import error_responses
from orchestrator.http.error_responses import HttpError
from orchestrator.http.requests import while_connected
from orchestrator.http.routing import OpenRequest

# This describes, for OpenAPI, the response of a route that can also send server-sent events.
STREAM_RESPONSE: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}

# A client that reads nothing for this long is disconnected.
STALL_S = 20.0
# A stream without events gets a comment this often, and its token is checked again. On a busy stream, the
# token is checked before each page once `TOKEN_CACHE_S` has passed.
KEEP_ALIVE_S = 10.0
_CHUNK_BYTES = 64 * 1024
_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


class Messages(NamedTuple):
    """`Messages` is the text of some server-sent events, which may be empty. `is_last` ends the response."""

    text: bytes
    is_last: bool = False


# This function waits up to some seconds for the next messages. It must yield to the event loop.
NextMessages = Callable[[float], Awaitable[Messages]]


def wants_stream(request: Request) -> bool:
    """Returns whether a request asks for server-sent events."""
    return "text/event-stream" in request.headers.get("accept", "").lower()


class EventStreamResponse(Response):
    """This response sends messages until the last one, or until the client or the server stops."""

    def __init__(self, opened: OpenRequest, next_messages: NextMessages) -> None:
        super().__init__()
        self._opened, self._next_messages = opened, next_messages

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._opened.service.log_watcher.count_waiter(), suppress(TimeoutError, OSError):
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await while_connected(receive, self._send_body(send))
        except TooManyWaiters as error:
            await error_responses.error_response(error, self._opened.request)(scope, receive, send)

    async def _send_body(self, send: Send) -> None:
        await _write(send, b"retry: 1000\n\n")
        try:
            await self._opened.service.log_watcher.until_closed(partial(self._send_messages, send))
        except (HttpError, OrchestratorError) as error:
            problem = error_responses.error_response(error, self._opened.request).body
            await _write(send, b"event: problem\ndata: %b\n\n" % bytes(problem))
        async with asyncio.timeout(STALL_S):
            await send({"type": "http.response.body", "body": b""})

    async def _send_messages(self, send: Send) -> None:
        opened, is_last = self._opened, False
        authorized_until, keep_alive_at = steady(), steady() + KEEP_ALIVE_S
        while not is_last:
            text, is_last = await self._next_messages(
                max(min(keep_alive_at, opened.expires_at) - steady(), 0)
            )
            if steady() >= authorized_until:
                await opened.reauthorize()
                authorized_until = min(steady() + TOKEN_CACHE_S, opened.expires_at)
            if steady() >= keep_alive_at:
                text, keep_alive_at = text or b": alive\n\n", steady() + KEEP_ALIVE_S
            await _write(send, text)


async def _write(send: Send, text: bytes) -> None:
    for start in range(0, len(text), _CHUNK_BYTES):
        async with asyncio.timeout(STALL_S):
            await send(
                {"type": "http.response.body", "body": text[start : start + _CHUNK_BYTES], "more_body": True}
            )
