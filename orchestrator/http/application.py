"""Puts the routes together."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from fastapi import FastAPI
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Scope

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.service import Service
from orchestrator.http import health, problems
from orchestrator.http.api import (
    claims,
    decisions,
    escalations,
    events,
    facts,
    history,
    maintenance,
    queues,
    runs,
)
from orchestrator.http.auth import Authenticator, own_token
from orchestrator.http.console.routes import data_routes, page_routes
from orchestrator.http.express import Express
from orchestrator.http.middleware import SecurityMiddleware, checked_hosts
from orchestrator.http.routing import API
from orchestrator.http.state import ServerState

_ABOUT = (
    "Durable sagas on one event log. `x-scopes` lists the scopes of which a token needs one. "
    "Versions travel as `ETag` and `If-Match`. A list that may go on has a `Link` to its next page. "
    "Errors are RFC 9457 problems."
)


def create_app(app: Orchestrator, *, token: str | None = None, hosts: Iterable[str] = ()) -> FastAPI:
    """To serve, or to mount in your own: `api.mount("/sagas", create_app(app))`. It does no I/O yet.

    `token` has every scope, and defaults to `ORCHESTRATOR_TOKEN`. Those of `app.tokens` pass too.
    `hosts` are the names that it answers to beside `localhost` and IP addresses. They default to
    `ORCHESTRATOR_HOSTS`.
    """
    service = Service(app)
    return assemble(ServerState(service, Authenticator(service, own_token(token))), hosts)


def assemble(site: ServerState, hosts: Iterable[str]) -> FastAPI:
    # Where paths could overlap, the longer come first: `history` and `events` before `runs`.
    modules = [claims, history, events, runs, facts, decisions, escalations, queues, maintenance, health]
    groups = [*(module.routes for module in modules), data_routes, page_routes]
    if find_spec("mcp") is not None:
        from orchestrator.http import mcp_route

        groups.append(mcp_route.routes)
    api = FastAPI(
        title="saga-orchestrator",
        version=version("saga-orchestrator"),
        description=_ABOUT,
        routes=[route for group in groups for route in group.router.routes],
        openapi_url=None,
        redirect_slashes=False,
        lifespan=partial(_lifespan, site.service),
        exception_handlers={HTTPException: problems.of_routing},
        telemetry={"exclude": _is_untraced, "operation_spans": False},
    )
    api.state.site = site
    api.add_middleware(Express, routes=claims.routes.router.routes)
    api.add_middleware(SecurityMiddleware, hosts=checked_hosts(hosts))
    return api


def _is_untraced(scope: Scope) -> bool:
    """A span would have a sign-in link's token or a claim's id in its URL, and polls and probes are noise."""
    path: str = scope.get("path", "")
    return f"{API}/" not in path or f"{API}/claims" in path


@asynccontextmanager
async def _lifespan(service: Service, _: Any) -> AsyncIterator[None]:
    try:
        yield
    finally:
        await run_in_threadpool(service.close)
