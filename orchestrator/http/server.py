"""This module runs the ASGI application under uvicorn, for `orchestrator serve`."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from orchestrator.app.server_resources import Service
from orchestrator.clock import steady
from orchestrator.errors import InvalidInput
from orchestrator.http import server_sent_events
from orchestrator.limits import MAX_WAITERS

# This is longer than the idle timeout of common clients and load balancers, so that they disconnect first.
IDLE_TIMEOUT_S = 75
MAX_HEADER_BYTES = 64 * 1024
_SHUTDOWN_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.02

_current_connection: ContextVar["_TimedConnection"] = ContextVar("orchestrator_http_connection")


class HttpServer:
    """An HTTP server runs an ASGI application until the process is signalled or `stop` is called.

    It calls `on_ready` once it accepts requests.
    """

    def __init__(self, api: ASGIApp, service: Service, on_ready: Callable[[], None]) -> None:
        self._service = service
        self._on_ready = on_ready
        self._config = uvicorn.Config(
            partial(_track_open_requests, api),
            interface="asgi3",
            http=_TimedConnection,
            ws="none",
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            timeout_keep_alive=IDLE_TIMEOUT_S,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
            server_header=False,
            log_config=None,
            # An access log would record the secrets in sign-in links, in streams' links and in claims' ids.
            access_log=False,
        )
        self._uvicorn = uvicorn.Server(self._config)

    def run(self, sockets: list[socket.socket]) -> None:
        """Serves requests on `sockets`, and returns when the server has shut down."""
        logging.getLogger("uvicorn.error").addFilter(_is_not_upgrade_warning)
        with asyncio.Runner(loop_factory=self._config.get_loop_factory()) as runner:
            runner.run(self._serve(sockets))

    def stop(self) -> None:
        """Asks the server to shut down. Any thread may call this."""
        self._uvicorn.should_exit = True

    async def _serve(self, sockets: list[socket.socket]) -> None:
        watching = asyncio.create_task(self._watch_lifecycle())
        try:
            await self._uvicorn.serve(sockets)
        finally:
            has_finished = not watching.cancel()
        if has_finished:
            # This raises any error from `on_ready`.
            watching.result()

    async def _watch_lifecycle(self) -> None:
        """Announces that the server has started, and ends the long polls and streams when it begins to stop.

        uvicorn has no callback for either moment. It sends the shutdown event only after the open requests
        have finished, which a stream never does by itself.
        """
        try:
            while not self._uvicorn.started:
                await asyncio.sleep(_POLL_INTERVAL_S)
            self._service.stats.start()
            self._on_ready()
            while not self._uvicorn.should_exit:
                await asyncio.sleep(5 * _POLL_INTERVAL_S)
        finally:
            self.stop()
            self._service.log_watcher.end_waits()


class _TimedConnection(asyncio.Protocol):
    """A timed connection closes itself if its client never completes a request, or stops reading a response.

    uvicorn has no setting for either case: its keep-alive timer starts only after a response, and any byte
    cancels it. This class passes every callback of `asyncio.Protocol` on to uvicorn's protocol unchanged.
    """

    def __init__(self, **options: Any) -> None:
        self._http: asyncio.Protocol = H11Protocol(**options)
        self.open_requests = 0
        self.last_active_at = steady()
        self._unsent_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._schedule_check()
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # A request's task is created during this call, and so inherits the variable.
        token = _current_connection.set(self)
        try:
            self._http.data_received(data)
        finally:
            _current_connection.reset(token)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._unsent_bytes = 0
        self._http.resume_writing()

    def _schedule_check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(server_sent_events.STALL_S / 2, self._check)

    def _check(self) -> None:
        unsent_bytes, now = self._transport.get_write_buffer_size(), steady()
        if unsent_bytes or self.open_requests:
            self.last_active_at = now
        has_stalled = 0 < self._unsent_bytes == unsent_bytes
        if has_stalled or now - self.last_active_at > IDLE_TIMEOUT_S:
            self._transport.abort()
        else:
            self._unsent_bytes = unsent_bytes
            self._schedule_check()


async def _track_open_requests(api: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Calls the application, and keeps the request's connection from counting as idle meanwhile."""
    if scope["type"] != "http":
        return await api(scope, receive, send)
    connection = _current_connection.get()
    connection.open_requests += 1
    try:
        return await api(scope, receive, send)
    finally:
        connection.open_requests -= 1
        connection.last_active_at = steady()


def _is_not_upgrade_warning(record: logging.LogRecord) -> bool:
    """Filters out uvicorn's warnings about an offer of HTTP/2, which Java's client makes in every request."""
    return not str(record.msg).startswith(("Unsupported upgrade request", "No supported WebSocket library"))


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Raises `InvalidInput` if the address cannot be used."""
    _raise_open_file_limit()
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
    # asyncio sets this option only on sockets that were created with `IPPROTO_TCP`. Without it, every
    # response is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _raise_open_file_limit() -> None:
    """Raises the process's limit on open files, since the usual 1,024 is too few for all the long polls."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 4 * MAX_WAITERS if hard == resource.RLIM_INFINITY else min(4 * MAX_WAITERS, hard)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
