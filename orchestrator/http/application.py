"""This module builds the ASGI application from the routes of the HTTP API, the console and MCP."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

from fastapi import FastAPI
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Scope

from orchestrator.app.authentication import Authenticator, admin_caller
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.server_resources import Service
from orchestrator.app.streams import LINK_PATH
from orchestrator.http import console_routes, error_responses
from orchestrator.http.api import (
    claims,
    decisions,
    entities,
    escalations,
    events,
    facts_and_markers,
    history,
    maintenance,
    published,
    questions,
    queues,
    runs,
    server_info,
    streams,
)
from orchestrator.http.openapi_schema_names import StableSchemaApi
from orchestrator.http.routing import API_PREFIX, ServerState
from orchestrator.http.security_middleware import SecurityMiddleware, allowed_hosts

_DESCRIPTION = (
    "This API starts, inspects and operates durable sagas, and lets external agents claim their tasks. "
    "A request needs a token with one of the scopes in the route's `x-scopes`. "
    "A resource's version is returned in `ETag`, and can be sent in `If-Match` to make a change conditional. "
    "A list that may have more items has a `Link` header for its next page. "
    "Errors are RFC 9457 problem details."
)


def create_app(app: Orchestrator, *, token: str | None = None, hosts: Iterable[str] = ()) -> FastAPI:
    """Returns an ASGI application that serves the HTTP API, the console and MCP for `app`.

    Serve it, or mount it in your own application with `api.mount("/sagas", create_app(app))`. Creating it
    does no I/O.

    `token` is an admin token with every scope, and defaults to `ORCHESTRATOR_TOKEN`. Tokens from
    `app.tokens` are accepted too. `hosts` are the host names to answer, in addition to `localhost` and
    IP addresses, and default to `ORCHESTRATOR_HOSTS`.
    """
    service = Service(app)
    return build_app(ServerState(service, Authenticator(service, admin_caller(token))), hosts)


def build_app(server: ServerState, hosts: Iterable[str]) -> FastAPI:
    """Returns the ASGI application, given the objects that its routes share, such as the authenticator."""
    # A path parameter also matches slashes, so the modules with longer paths go first.
    modules = [
        claims,
        streams,
        published,
        history,
        events,
        runs,
        entities,
        facts_and_markers,
        decisions,
        escalations,
        questions,
        queues,
        maintenance,
        server_info,
    ]
    groups = [*(module.routes for module in modules), console_routes.data_routes, console_routes.page_routes]
    if find_spec("mcp") is not None:
        from orchestrator.http import mcp_routes

        groups.append(mcp_routes.routes)
    api = StableSchemaApi(
        title="saga-orchestrator",
        version=version("saga-orchestrator"),
        description=_DESCRIPTION,
        routes=[route for group in groups for route in group.router.routes],
        openapi_url=None,
        redirect_slashes=False,
        lifespan=partial(_lifespan, server.service),
        exception_handlers={HTTPException: error_responses.unknown_route_response},
        telemetry={"exclude": _is_untraced, "operation_spans": False},
    )
    api.state.server = server
    api.add_middleware(SecurityMiddleware, hosts=allowed_hosts(hosts))
    return api


def _is_untraced(scope: Scope) -> bool:
    """Returns whether a request must get no tracing span.

    A span records the URL, which has a secret in a sign-in link, a stream's link or a claim's id. Spans for
    the console's polls and for health probes would only be noise.
    """
    path: str = scope.get("path", "")
    return f"{API_PREFIX}/" not in path or f"{API_PREFIX}/claims" in path or LINK_PATH in path


@asynccontextmanager
async def _lifespan(service: Service, _: FastAPI) -> AsyncIterator[None]:
    try:
        yield
    finally:
        await run_in_threadpool(service.close)
