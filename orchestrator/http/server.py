"""Runs the application under uvicorn."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from fastapi import FastAPI

from orchestrator.app.service import Service
from orchestrator.errors import InvalidInput
from orchestrator.http.connection import IDLE_S, Watchful
from orchestrator.limits import MAX_WAITERS

_GRACE_S = 10


class HttpServer(uvicorn.Server):
    def __init__(self, api: FastAPI, service: Service, ready: Callable[[], None]) -> None:
        # No access log, in which sign-in links and claims' ids would stand.
        options: dict[str, Any] = {
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "ws": "none",
        }
        options |= {"timeout_keep_alive": IDLE_S, "timeout_graceful_shutdown": _GRACE_S}
        super().__init__(uvicorn.Config(api, http=Watchful, **options))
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
