"""This module has the routes that show a run's past, and that explain its present."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Query
from starlette.responses import Response

from orchestrator import argument_parsing
from orchestrator.app import server_operations
from orchestrator.history.explain import Explanation
from orchestrator.history.past_system_state import Moment
from orchestrator.history.replay import Change, Frame
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import AfterVersion, At, Limit, PathName
from orchestrator.http.permissions import READ, READ_OR_WORK, can_read_run, unrestricted_only
from orchestrator.http.responses import PageEntry, json_response, page_response
from orchestrator.http.routing import Call, RouteGroup
from orchestrator.queries.run_status import RunStatus

# Client generators name their classes after this tag, so it must not change.
routes = RouteGroup("past")


@schema_name("Text")
@dataclass(frozen=True, slots=True)
class TextResponse:
    """This response has a piece of text."""

    text: str


@routes("GET /runs/{id}/replay", READ, can_read_run, RunStatus)
def replay(call: Call, id: PathName, at: At = None) -> Response:
    """Returns a run's status as of a version or a time, computed only from the run's events."""
    return json_response(call.app.get(id).replay(argument_parsing.point(at, "at")))


@routes("GET /runs/{id}/frames", READ, can_read_run, list[Frame])
def frames(
    call: Call, id: PathName, after: AfterVersion = 0, until: At = None, limit: Limit = 100
) -> Response:
    """Lists a run's events, each with the changes that it made to the run's status."""
    found = server_operations.run_frames(call.app.get(id), after, argument_parsing.point(until, "until"))
    entries: Iterator[PageEntry] = ((frame.event.version, frame) for frame in found)
    return page_response(call.request, entries, limit)


@routes("GET /runs/{id}/diff", READ, can_read_run, list[Change])
def diff(call: Call, id: PathName, before: str, after: At = None) -> Response:
    """Lists the differences in a run's status between two versions or times."""
    first = argument_parsing.point(before, "before")
    assert first is not None
    return json_response(call.app.get(id).diff(first, argument_parsing.point(after, "after")))


@routes("GET /runs/{id}/explanation", READ, can_read_run, Explanation)
def explain(call: Call, id: PathName, at: At = None) -> Response:
    """Explains why a run has its status, what the run waits for, and where its time went."""
    return json_response(call.app.get(id).explain(argument_parsing.point(at, "at")))


@routes("GET /runs/{id}/brief", READ_OR_WORK, can_read_run, TextResponse)
def brief(call: Call, id: PathName, max_chars: Annotated[int, Query(ge=1, le=1_000_000)] = 2000) -> Response:
    """Returns a short summary of a run for a language model, with failures and open work first."""
    return json_response(TextResponse(call.app.get(id).brief(max_chars)))


@routes("GET /runs/{id}/mermaid", READ, can_read_run, TextResponse)
def mermaid(call: Call, id: PathName) -> Response:
    """Returns a run's graph of steps as a Mermaid flowchart."""
    return json_response(TextResponse(call.app.get(id).mermaid()))


@routes("GET /replay", READ, unrestricted_only, Moment)
def replay_all(
    call: Call, at: Annotated[str, Query(description="A time with a time zone.")], limit: Limit = 100
) -> Response:
    """Returns the state of the whole system at a past time: what was queued, and which worker held what."""
    return json_response(call.app.replay(argument_parsing.time(at, "at"), limit=limit))


@routes("GET /artifacts/{hash}", READ_OR_WORK, unrestricted_only, Any)
def get_artifact(call: Call, hash: PathName) -> Response:
    """Returns a large result that is stored as an artifact, by the hash in its reference."""
    return Response(server_operations.artifact_json(call.app, hash), media_type="application/json")
