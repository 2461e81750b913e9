"""This module has the routes that read, or wait for, the values that a run has published."""

from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from orchestrator.app import internal_api
from orchestrator.errors import NotFound, Refused
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import PathName, Wait, wait_seconds
from orchestrator.http.permissions import READ_OR_WORK, can_read_run
from orchestrator.http.responses import json_response
from orchestrator.http.routing import Call, RouteGroup

routes = RouteGroup("runs")


@schema_name("Published")
@dataclass(frozen=True, slots=True)
class PublishedResponse:
    """This response has the latest value that a run has published under one name."""

    name: str
    value: Any


@routes("GET /runs/{id}/published/{name}", READ_OR_WORK, can_read_run, PublishedResponse)
async def get_published(call: Call, id: PathName, name: PathName, wait: Wait = "0") -> Response:
    """Returns the latest value that a run has published under a name. With `wait`, it first waits for one.

    Returns 409 if the run has not published the name yet, and 404 if the run has ended without doing so.
    """
    wait_s = wait_seconds(wait)
    lookup = await call.service.wait_for_published(id, name, 0)
    if wait_s and lookup.is_open and not lookup.found:
        lookup = await call.long_poll(call.service.wait_for_published(id, name, wait_s)) or lookup
    if lookup.found:
        return json_response(PublishedResponse(name, lookup.found[0]))
    if lookup.is_open:
        raise Refused(f"Run {id!r} has not published {name!r} yet.")
    raise NotFound(f"Run {id!r} has ended, and has not published {name!r}.")


@routes("GET /runs/{id}/published", READ_OR_WORK, can_read_run, dict[str, Any])
def list_published(call: Call, id: PathName) -> Response:
    """Returns the latest value that a run has published under each name."""
    return json_response(internal_api.published_values(call.app, id))
