"""One HTTP connection, with the bounds that uvicorn's quick parser lacks."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from orchestrator.http import server_sent_events

# Longer than the idle time of common clients and load balancers, so that it is they who hang up.
IDLE_S = 75
MAX_HEAD_BYTES = 64 * 1024
_UPGRADE = re.compile(rb"(?<=\r\n)upgrade:", re.IGNORECASE)


class Watchful(HttpToolsProtocol):
    """Drops a connection that takes nothing of what it is sent, or never finishes asking."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unsent, self._busy_at, self._seen = 0, self.loop.time(), self.cycle
        self._is_in_head, self._overhead = True, 0
        self._watch = self.loop.call_later(server_sent_events.STALL_S / 2, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_in_head and _UPGRADE.search(data, 0, MAX_HEAD_BYTES):
            # Java's client offers HTTP/2 in every request, and the parser would then drop the body.
            head, gap, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"x-upgrade:", head) + gap + body
        self._overhead += len(data)
        super().data_received(data)
        if self._overhead > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._is_in_head, self._overhead = False, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._overhead = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._is_in_head = True
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _look(self) -> None:
        unsent, now = self.transport.get_write_buffer_size(), self.loop.time()
        if unsent or self.cycle is not self._seen or (self.cycle and not self.cycle.response_complete):
            self._busy_at, self._seen = now, self.cycle
        if 0 < self._unsent == unsent or now - self._busy_at > IDLE_S:
            self.transport.abort()
        else:
            self._unsent, self._watch = (
                unsent,
                self.loop.call_later(server_sent_events.STALL_S / 2, self._look),
            )
