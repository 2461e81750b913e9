"""What a server says of itself: its health, its metrics and its description."""

from typing import Any

from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.errors import OrchestratorError
from orchestrator.http.problems import HttpError, Problem, logger
from orchestrator.http.responses import answer
from orchestrator.http.routing import ANY, PUBLIC, READ, Call, Routes
from orchestrator.http.state import site_of

routes = Routes("server", prefix="")


@routes("HEAD /healthz", PUBLIC, listed=False)
@routes("GET /healthz", PUBLIC, dict[str, str])
async def health(request: Request) -> Response:
    """503 while the database does not answer, or cannot be written."""
    try:
        await site_of(request).service.health.check()
    except OrchestratorError as error:
        logger.warning("%s", error)
        # Anyone may ask, so the database's name stays in the log.
        raise HttpError(503, "store_error", "The database cannot be used.", {"Retry-After": "1"}) from None
    return answer({"status": "ok"})


@routes("GET /metrics", READ, also={200: {"content": {"text/plain": {}}}})
def metrics(call: Call) -> Response:
    """For Prometheus."""
    return Response(
        call.site.meters.text(call.service.gauges, call.access), media_type="text/plain; version=0.0.4"
    )


@routes("GET /openapi.json", ANY, dict[str, Any])
def openapi(request: Request) -> Response:
    """This document."""
    api = request.app
    if api.openapi_schema is None:
        made = get_openapi(
            title=api.title, version=api.version, description=api.description, routes=api.routes
        )
        made["components"]["schemas"]["Problem"] = TypeAdapter(Problem).json_schema()
        made["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        api.openapi_schema = made
    # Relative to this document, so that it keeps any prefix that a proxy has stripped.
    return answer(api.openapi_schema | {"servers": [{"url": "."}]})
