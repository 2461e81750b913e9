"""This module holds the commands that run a server: `serve` for HTTP, and `mcp` for standard input."""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from importlib.util import find_spec
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import load_app
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.errors import InvalidInput, missing_extra
from orchestrator.limits import check_int
from orchestrator.text import printable

if TYPE_CHECKING:
    from orchestrator import Orchestrator, TokenStatus

# `serve` warns about an ORCHESTRATOR_TOKEN that is shorter than this.
_MIN_TOKEN_CHARS = 16
_HOW_TO_GET_A_TOKEN = (
    "No token was made, since the output is not a terminal. To get in, run `orchestrator token create NAME "
    "--scope read --scope operate` on this database, or start the server with ORCHESTRATOR_TOKEN set."
)

OptionalApp = Annotated[
    str | None, Argument(metavar="[APP]", help="Your application, so that clients can start its sagas.")
]
Work = Annotated[bool, Option("--work", help="Also run a worker for APP in this process.")]

commands = CommandSet(Panel.SERVE)


@commands.add("orchestrator serve checkout.py --work")
def serve(
    target: OptionalApp = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", help="The port to listen on, or 0 for any free port.")] = 8000,
    hosts: Annotated[
        list[str] | None,
        Option(
            "--allow-host",
            metavar="NAME",
            help="A host name that requests may use. Repeatable. Default: ORCHESTRATOR_HOSTS.",
        ),
    ] = None,
    work: Work = False,
    policies: flags.Policies = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Serve the web console, the HTTP API, MCP and metrics."""
    if find_spec("uvicorn") is None:
        raise missing_extra("The server", "uvicorn", "server")
    import secrets

    from orchestrator.app import internal_api
    from orchestrator.app.authentication import Authenticator, admin_caller
    from orchestrator.app.server_resources import Service
    from orchestrator.http import application, security_middleware, server
    from orchestrator.http.routing import ServerState

    configured_admin, stdout = admin_caller(None), sys.stdout
    allowed_hosts = security_middleware.allowed_hosts(hosts or [])
    with (
        server.listen(host, check_int(port, "--port", 0, 65_535)) as listener,
        redirect_stdout(sys.stderr if as_json else stdout),
        _open_app(target, db, policies, work) as app,
        app.worker() if work else nullcontext(),
        _quiet_stop_on_signals(),
    ):
        has_operator = configured_admin is not None or any(map(_can_operate, app.tokens.list()))
        # A token is printed only on a terminal, because any other output may end up in a service's log.
        new_token = secrets.token_urlsafe(32) if stdout.isatty() and not has_operator else None
        service, url = Service(app), _server_url(host, listener)
        admin = configured_admin or admin_caller(new_token, internal_api.default_actor(app))
        state = ServerState(service, Authenticator(service, admin))
        api = application.build_app(state, [*allowed_hosts, url.partition("//")[2]])

        def on_ready() -> None:
            # Each full collection would otherwise walk all that was imported, and stall every stream.
            gc.freeze()
            with redirect_stdout(stdout):
                _announce(internal_api.database_name(app), url, new_token, as_json)
            if not (has_operator or new_token):
                terminal.print_note(_HOW_TO_GET_A_TOKEN)

        server.HttpServer(api, service, on_ready).run([listener])


@commands.add("orchestrator mcp checkout.py --work")
def mcp(
    target: OptionalApp = None,
    work: Work = False,
    policies: flags.Policies = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Serve MCP tools to an AI agent on standard input and output.

    MCP is the Model Context Protocol. To use it over HTTP instead, run `serve` and connect to /mcp.
    """
    from orchestrator.app.server_resources import Service
    from orchestrator.mcp.server import build_server

    started: Future[object] = Future()

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        started.set_result(None)
        yield

    with (
        _open_app(target, db, policies, work) as app,
        closing(Service(app)) as service,
        _quiet_stop_on_signals(),
    ):
        # No signal interrupts the SDK's read of standard input, so it runs in a thread that can be abandoned.
        ended = _in_daemon_thread(partial(build_server(service, lifespan=lifespan).run, "stdio"))
        # Once the SDK has taken hold of standard output, whatever steps print can go to standard error.
        wait([started, ended], return_when=FIRST_COMPLETED)
        with (
            redirect_stdout(sys.stderr),
            app.worker() if work else nullcontext(),
            suppress(KeyboardInterrupt),
        ):
            ended.result()


@contextmanager
def _open_app(target: str | None, db: str | None, policies: str | None, work: bool) -> Iterator[Orchestrator]:
    """Loads the application to serve, and creates or upgrades its database."""
    from orchestrator.app import internal_api

    if work and target is None:
        raise InvalidInput("--work needs APP, whose steps it is to run.")
    with load_app(target, db, policies) as app:
        terminal.show_logs(logging.INFO)
        internal_api.migrate(app)
        yield app


def _can_operate(token: TokenStatus) -> bool:
    """Returns whether an access token is unexpired, and may operate on all sagas and queues."""
    return "operate" in token.scopes and not token.expired and token.sagas is None and token.queues is None


def _in_daemon_thread(function: Callable[[], object]) -> Future[object]:
    ended: Future[object] = Future()

    def run() -> None:
        try:
            ended.set_result(function())
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, name="orchestrator-mcp", daemon=True).start()
    return ended


@contextmanager
def _quiet_stop_on_signals() -> Iterator[None]:
    """Makes SIGTERM and Ctrl-C leave a `with` block without an error.

    uvicorn raises the signal again once it has stopped. That must not kill the process, because a worker in
    it may still be finishing its steps.
    """
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGTERM, previous)


def _server_url(host: str, listener: socket.socket) -> str:
    """Returns the URL to reach the server at, and warns if other machines can reach it."""
    address, port = listener.getsockname()[:2]
    if not ip_address(address).is_loopback:
        terminal.print_note(
            "Other machines can reach this server, and it does not encrypt. Put TLS in front."
        )
    name = socket.gethostname() if ip_address(address).is_unspecified else host
    return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"


def _announce(database: str, url: str, new_token: str | None, as_json: bool) -> None:
    """Prints where the server is, with a sign-in link if a token was created for this session."""
    sign_in_url = new_token and f"{url}/sign-in?token={new_token}"
    if 0 < len(os.environ.get("ORCHESTRATOR_TOKEN", "").strip()) < _MIN_TOKEN_CHARS:
        terminal.print_note("ORCHESTRATOR_TOKEN is short enough to be guessed. Use 32 random characters.")
    if as_json:
        terminal.print_json({"url": url, "sign_in": sign_in_url, "token": new_token}, one_line=True)
    elif sign_in_url:
        print(f"Sign in at {sign_in_url}")
        print(
            f"That token has every scope until this server stops. It serves {printable(database)}.",
            flush=True,
        )
    else:
        print(f"Serving {printable(database)} at {url}/ . Sign in with a token.", flush=True)
