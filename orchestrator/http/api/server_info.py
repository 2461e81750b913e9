"""This module has the routes with which a server describes itself: health, metrics and OpenAPI."""

from typing import Any

from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.errors import OrchestratorError
from orchestrator.http.error_responses import HttpError, Problem, logger
from orchestrator.http.permissions import ANY_SCOPE, PUBLIC, READ, checked_in_route, no_private_data
from orchestrator.http.responses import json_response
from orchestrator.http.routing import Call, RouteGroup, server_of

routes = RouteGroup("server", prefix="")


@routes("HEAD /healthz", PUBLIC, documented=False)
@routes("GET /healthz", PUBLIC, returns=dict[str, str])
async def health(request: Request) -> Response:
    """Returns 200 if the database is usable, and 503 if it does not answer or cannot be written."""
    try:
        await server_of(request).service.health.check()
    except OrchestratorError as error:
        logger.warning("%s", error)
        # This route needs no token, so the error, which names the database, goes only to the log.
        raise HttpError(503, "store_error", "The database cannot be used.", {"Retry-After": "1"}) from None
    return json_response({"status": "ok"})


@routes("GET /metrics", READ, checked_in_route, responses={200: {"content": {"text/plain": {}}}})
def metrics(call: Call) -> Response:
    """Returns metrics in the Prometheus text format."""
    return Response(
        call.server.metrics.render(call.service.stats, call.access), media_type="text/plain; version=0.0.4"
    )


@routes("GET /openapi.json", ANY_SCOPE, no_private_data, dict[str, Any])
def openapi(request: Request) -> Response:
    """Returns this OpenAPI document."""
    document = request.app.openapi()
    document["components"]["schemas"]["Problem"] = TypeAdapter(Problem).json_schema()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    # The URL is relative to this document, so that it keeps any prefix that a proxy has removed.
    return json_response(document | {"servers": [{"url": "."}]})
