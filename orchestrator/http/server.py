"""Runs the application under uvicorn."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import h11
import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from orchestrator.errors import InvalidInput
from orchestrator.http import streams
from orchestrator.limits import MAX_WAITERS
from orchestrator.serving.service import Service

# Longer than the idle time of common clients and load balancers, so that it is they who hang up.
IDLE_S = 75
_GRACE_S = 10


class _Watchful(H11Protocol):
    """Drops a connection that takes nothing of what it is sent, or never finishes asking."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._unsent, self._busy_at, self._seen = 0, self.loop.time(), self.cycle
        self._watch = self.loop.call_later(streams.STALL_S / 2, self._look)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _look(self) -> None:
        unsent, now = self.transport.get_write_buffer_size(), self.loop.time()
        if (
            unsent
            or self.cycle is not self._seen
            or self.conn.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY)
        ):
            self._busy_at, self._seen = now, self.cycle
        if 0 < self._unsent == unsent or now - self._busy_at > IDLE_S:
            self.transport.abort()
        else:
            self._unsent, self._watch = unsent, self.loop.call_later(streams.STALL_S / 2, self._look)


class Server(uvicorn.Server):
    def __init__(self, api: FastAPI, service: Service, ready: Callable[[], None]) -> None:
        # No access log, in which sign-in links and claims' ids would stand.
        options: dict[str, Any] = {
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "ws": "none",
        }
        options |= {"timeout_keep_alive": IDLE_S, "timeout_graceful_shutdown": _GRACE_S}
        super().__init__(uvicorn.Config(api, http=_Watchful, **options))
        self._service, self._ready = service, ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._service.gauges.start()
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.lookout.dismiss()
        await super().shutdown(sockets)


def listen(host: str, port: int) -> socket.socket:
    _allow_many_files()
    try:
        family, *_, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = socket.create_server(address[:2], family=family, backlog=MAX_WAITERS)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(
            f"Cannot listen on {host!r}, port {port}: {cause}. See --host and --port."
        ) from None
    # asyncio sets this only on sockets made with the protocol's number. Without it, answers lag 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_files() -> None:
    """The usual limit of 1,024 is below the long polls that we allow."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 4 * MAX_WAITERS if hard == resource.RLIM_INFINITY else min(4 * MAX_WAITERS, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
