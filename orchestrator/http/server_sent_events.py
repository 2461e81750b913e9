"""Server-sent events. Nothing is queued for a reader: it takes its next page when it has read the last."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from orchestrator.app.event_feed import FeedPage, TooManyWaiters
from orchestrator.app.tokens import TOKEN_CACHE_S
from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.http import problems
from orchestrator.http.problems import HttpError
from orchestrator.http.requests import while_connected
from orchestrator.http.routing import CallContext

# A reader that takes nothing for this long is dropped.
STALL_S = 20.0
# So often, a quiet stream gets a comment, and its token is checked again. A busy one's is checked as it goes.
BEAT_S = 10.0
_SLICE = 64 * 1024
_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


class EventStream(Response):
    """`next_page` is given the last id, and how long it may wait."""

    def __init__(
        self, call: CallContext, after: int, next_page: Callable[[int, float], Awaitable[FeedPage]]
    ) -> None:
        super().__init__()
        self._call, self._after, self._next_page = call, after, next_page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._call.service.lookout.seat(), suppress(TimeoutError, OSError):
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await while_connected(receive, self._pump(send))
        except TooManyWaiters as error:
            await problems.of(error, self._call.request)(scope, receive, send)

    async def _pump(self, send: Send) -> None:
        call, after, check_at = self._call, self._after, steady() + BEAT_S
        trusted_until = steady()
        await _write(send, b"retry: 1000\n\n")
        try:
            while not call.service.lookout.closed:
                text, after, _ = await self._next_page(
                    after, max(min(check_at, call.caller.until) - steady(), 0)
                )
                if steady() >= trusted_until:
                    await call.readmit()
                    trusted_until = min(steady() + TOKEN_CACHE_S, call.caller.until)
                if steady() >= check_at:
                    text, check_at = text or b": alive\n\n", steady() + BEAT_S
                await _write(send, text)
                # A page that was at hand has let no other task run.
                await asyncio.sleep(0)
        except (HttpError, OrchestratorError) as error:
            await _write(send, b"event: problem\ndata: %b\n\n" % bytes(problems.of(error, call.request).body))
        async with asyncio.timeout(STALL_S):
            await send({"type": "http.response.body", "body": b""})


async def _write(send: Send, text: bytes) -> None:
    for start in range(0, len(text), _SLICE):
        async with asyncio.timeout(STALL_S):
            await send(
                {"type": "http.response.body", "body": text[start : start + _SLICE], "more_body": True}
            )
