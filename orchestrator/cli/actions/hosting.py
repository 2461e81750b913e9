"""The work of `serve` and `mcp`."""

import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import (
    AbstractContextManager,
    asynccontextmanager,
    closing,
    contextmanager,
    nullcontext,
    redirect_stdout,
    suppress,
)
from functools import partial
from importlib.util import find_spec
from ipaddress import ip_address
from typing import NamedTuple

from orchestrator.app import operations
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.service import Service
from orchestrator.app.tokens import TokenStatus
from orchestrator.cli import terminal
from orchestrator.cli.load_app import load_app
from orchestrator.errors import InvalidInput, missing_extra
from orchestrator.limits import check_int
from orchestrator.text import safe

_SHORT_TOKEN = 16
_HOW_TO_GET_IN = (
    "No token was made, since the output is not a terminal. To get in, run `orchestrator token create NAME "
    "--scope read --scope operate` on this database, or start the server with ORCHESTRATOR_TOKEN set."
)


class Target(NamedTuple):
    app: str | None
    db: str | None
    policies: str | None
    work: bool

    @contextmanager
    def opened(self) -> Iterator[Orchestrator]:
        if self.work and self.app is None:
            raise InvalidInput("--work needs APP, whose steps it is to run.")
        with load_app(self.app, self.db, self.policies) as app:
            terminal.show_logs(logging.INFO)
            operations.migrate(app)
            yield app

    def working(self, app: Orchestrator) -> AbstractContextManager[object]:
        return app.worker() if self.work else nullcontext()


def serve(target: Target, host: str, port: int, hosts: list[str], as_json: bool) -> None:
    for package in ("uvicorn", "httptools"):
        if find_spec(package) is None:
            raise missing_extra("The server", package, "server")
    from orchestrator.http import application, auth, middleware, server
    from orchestrator.http.state import ServerState

    own, names, out = auth.own_token(None), middleware.checked_hosts(hosts), sys.stdout
    with (
        server.listen(host, check_int(port, "--port", 0, 65_535)) as listener,
        redirect_stdout(sys.stderr if as_json else out),
        target.opened() as app,
        target.working(app),
        _stopping_quietly(),
    ):
        has_operator = own is not None or any(map(_can_operate, app.tokens.list()))
        # Anything but a terminal may be a service's log.
        made = secrets.token_urlsafe(32) if out.isatty() and not has_operator else None
        service, url = Service(app), _url(host, listener)
        site = ServerState(
            service, auth.Authenticator(service, own or auth.own_token(made, app._runtime.actor))
        )
        api = application.assemble(site, [*names, url.partition("//")[2]])

        def ready() -> None:
            with redirect_stdout(out):
                _announce(app, url, made, as_json)
            if not (has_operator or made):
                terminal.complain(_HOW_TO_GET_IN, "note")

        server.HttpServer(api, service, ready).run([listener])


def _can_operate(token: TokenStatus) -> bool:
    return "operate" in token.scopes and not token.expired and token.sagas is None and token.queues is None


def speak_mcp(target: Target) -> None:
    from orchestrator.mcp.server import on_service

    began: Future[object] = Future()

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        began.set_result(None)
        yield

    with target.opened() as app, closing(Service(app)) as service, _stopping_quietly():
        # In a thread that can be left behind, since no signal ends the SDK's read of standard input.
        ended = _in_background(partial(on_service(service, lifespan=lifespan).run, "stdio"))
        # From then on, what steps print goes to standard error.
        wait([began, ended], return_when=FIRST_COMPLETED)
        with redirect_stdout(sys.stderr), target.working(app), suppress(KeyboardInterrupt):
            ended.result()


def _in_background(work: Callable[[], object]) -> Future[object]:
    ended: Future[object] = Future()

    def run() -> None:
        try:
            ended.set_result(work())
        except BaseException as error:
            ended.set_exception(error)

    threading.Thread(target=run, name="orchestrator-mcp", daemon=True).start()
    return ended


@contextmanager
def _stopping_quietly() -> Iterator[None]:
    """uvicorn raises the signal again once it has stopped, which must not cut a worker's steps short."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGTERM, previous)


def _url(host: str, listener: socket.socket) -> str:
    bound, port = listener.getsockname()[:2]
    if not ip_address(bound).is_loopback:
        terminal.complain(
            "Other machines can reach this server, and it does not encrypt. Put TLS in front.", "note"
        )
    name = socket.gethostname() if ip_address(bound).is_unspecified else host
    return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"


def _announce(app: Orchestrator, url: str, made: str | None, as_json: bool) -> None:
    link = made and f"{url}/sign-in?token={made}"
    if 0 < len(os.environ.get("ORCHESTRATOR_TOKEN", "").strip()) < _SHORT_TOKEN:
        terminal.complain(
            "ORCHESTRATOR_TOKEN is short enough to be guessed. Use 32 random characters.", "note"
        )
    if as_json:
        terminal.print_json({"url": url, "sign_in": link, "token": made}, one_line=True)
    elif link:
        print(f"Sign in at {link}")
        print(
            f"That token has every scope until this server stops. It serves {safe(operations.name_of(app))}.",
            flush=True,
        )
    else:
        print(f"Serving {safe(operations.name_of(app))} at {url}/ . Sign in with a token.", flush=True)
