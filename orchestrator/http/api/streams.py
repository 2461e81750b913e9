"""This module has the routes that read a run's output streams, with a token or through a short-lived link."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Header, Query
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.app.stream_updates import StreamUpdate, UpdateReader, linked_stream
from orchestrator.clock import steady
from orchestrator.errors import InvalidInput, NotFound
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import Duration, PathName, RequestBody, Wait, to_seconds, wait_seconds
from orchestrator.http.permissions import PUBLIC, READ_OR_WORK, can_read_run
from orchestrator.http.responses import json_response, relative_url
from orchestrator.http.routing import Call, OpenRequest, RouteGroup, server_of
from orchestrator.http.server_sent_events import (
    STREAM_RESPONSE,
    EventStreamResponse,
    Messages,
    wants_stream,
)
from orchestrator.limits import MAX_STREAM_LINK_S

routes = RouteGroup("streams")

Cursor = Annotated[
    str | None, Query(description="The `cursor` of the previous update. The default is the stream's start.")
]
LastEventId = Annotated[
    str | None, Header(description="Where server-sent events resume. It overrides `after`.")
]

# This is the id of the last message. An `EventSource` connects once more with it, and is then told to stop.
_ENDED = "ended"
_NO_LINK = "This link is wrong, or has expired. Ask for a new one."
_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Headers": "last-event-id, cache-control",
    "Access-Control-Max-Age": "7200",
}


@schema_name("CreateStreamLink")
class LinkBody(RequestBody):
    """This body asks for a link to the output stream `name`, which works for `expires`: a day at most."""

    name: str = "output"
    expires: Duration = 300


@schema_name("StreamLink")
@dataclass(frozen=True, slots=True)
class LinkResponse:
    """A link works for `expires_in` seconds. Put the server's public URL, with any prefix, before `path`."""

    path: str
    expires_in: float


@dataclass(frozen=True, slots=True)
class _LinkRequest(OpenRequest):
    """This request has a link in place of a token."""

    link_expires_at: float

    @property
    def expires_at(self) -> float:
        return self.link_expires_at

    async def reauthorize(self) -> None:
        if steady() >= self.link_expires_at:
            raise NotFound(_NO_LINK)


@routes("GET /runs/{id}/streams/{name}", READ_OR_WORK, can_read_run, StreamUpdate, responses=STREAM_RESPONSE)
async def read_stream(
    call: Call,
    id: PathName,
    name: PathName,
    after: Cursor = None,
    wait: Wait = "0",
    last_event_id: LastEventId = None,
) -> Response:
    """Returns what has changed in one of a run's output streams. With `wait`, it first waits for a change.

    With `Accept: text/event-stream`, each update is a server-sent event, until the run has ended.
    """
    return await _updates(call, id, name, after, wait, last_event_id)


@routes("POST /runs/{id}/stream-links", READ_OR_WORK, can_read_run, LinkResponse, 201)
def create_stream_link(call: Call, id: PathName, body: LinkBody) -> Response:
    """Creates a link at which a browser can read one output stream of this run, and nothing else.

    The link needs no token, and expires no later than the token that has asked for it.
    """
    if not (lifetime_s := to_seconds(body.expires, "expires")):
        raise InvalidInput("expires must be above 0, or the link would never work.")
    if lifetime_s <= MAX_STREAM_LINK_S:
        lifetime_s = min(lifetime_s, call.caller.seconds_left)
    path = call.app.get(id).stream_link(body.name, expires=lifetime_s)
    return json_response(LinkResponse(path, lifetime_s), 201, {"Location": relative_url(call.request, path)})


@routes("GET /stream-links/{secret}", PUBLIC, returns=StreamUpdate, responses=STREAM_RESPONSE)
async def read_stream_link(
    request: Request, secret: str, after: Cursor = None, wait: Wait = "0", last_event_id: LastEventId = None
) -> Response:
    """Reads the one output stream that a link is for, as the stream's own route does, but with no token.

    A page of any origin may call it. Returns 404 once the link has expired.
    """
    server = server_of(request)
    link = await server.service.read_promptly(partial(linked_stream, secret=secret))
    if link is None:
        raise NotFound(_NO_LINK)
    opened = _LinkRequest(request, server, link.expires_at)
    return await _updates(opened, link.run_id, link.name, after, wait, last_event_id)


@routes("OPTIONS /stream-links/{secret}", PUBLIC, documented=False)
async def allow_link_headers() -> Response:
    """Lets a page of another origin send the headers with which server-sent events resume."""
    return Response(status_code=204, headers=_PREFLIGHT_HEADERS)


async def _updates(
    opened: OpenRequest, run_id: str, name: str, after: str | None, wait: str, last_event_id: str | None
) -> Response:
    is_streamed, wait_s = wants_stream(opened.request), wait_seconds(wait)
    if is_streamed and last_event_id == _ENDED:
        return Response(status_code=204)
    reader = UpdateReader(opened.service.app, run_id, name, (is_streamed and last_event_id) or after)
    # The first read comes before the response begins, so that its errors have their own status.
    update = await reader.aread(0)
    if is_streamed:
        return EventStreamResponse(opened, _Updates(reader, update).next)
    if update.is_empty and wait_s:
        waiting = opened.service.log_watcher.until_closed(partial(reader.aread, wait_s))
        later = await opened.long_poll(waiting)
        update = later or update
    return json_response(update)


class _Updates:
    """This object turns a reader's updates into server-sent events, and begins with one already read."""

    def __init__(self, reader: UpdateReader, first: StreamUpdate) -> None:
        self._reader, self._unsent = reader, [first]

    async def next(self, wait_s: float) -> Messages:
        update = self._unsent.pop() if self._unsent else await self._reader.aread(wait_s)
        if update.is_empty:
            return Messages(b"")
        id = _ENDED if update.ended else update.cursor
        return Messages(b"id: %b\ndata: %b\n\n" % (id.encode(), to_json(update)), is_last=update.ended)
