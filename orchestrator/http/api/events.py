"""This module has the routes that return events, as pages or as a stream of server-sent events."""

import asyncio
from typing import Annotated

from fastapi import Depends, Header, Query
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator import argument_parsing
from orchestrator.app import entity_operations
from orchestrator.app.event_reader import EventCriteria, EventReader, NextPage
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.http.parameters import AfterVersion, Labels, Limit, PathName, Time
from orchestrator.http.permissions import READ, can_read_entity, can_read_run, checked_in_route
from orchestrator.http.responses import page_response
from orchestrator.http.routing import Call, CallContext, RouteGroup
from orchestrator.http.server_sent_events import STREAM_RESPONSE, EventStreamResponse, Messages, wants_stream
from orchestrator.limits import MAX_COUNT, MAX_POSITION

routes = RouteGroup("events")

Types = Annotated[
    list[str] | None,
    Query(max_length=100, description="An event type, such as TaskFailed. Repeat it for several."),
]
LastEventId = Annotated[
    int | None, Header(ge=0, le=MAX_POSITION, description="Where a stream resumes. It overrides `after`.")
]


async def _event_criteria(
    type: Types = None,
    worker: str | None = None,
    step: str | None = None,
    since: Time = None,
    until: Time = None,
) -> EventCriteria:
    return EventCriteria(
        type,
        worker,
        step,
        argument_parsing.age_or_time(since, "since"),
        argument_parsing.age_or_time(until, "until"),
    )


EventQuery = Annotated[EventCriteria, Depends(_event_criteria)]


@routes("GET /events", READ, checked_in_route, list[Event], responses=STREAM_RESPONSE)
def list_events(
    call: Call,
    criteria: EventQuery,
    after: Annotated[
        int, Query(ge=0, le=MAX_POSITION, description="The last position of the previous page.")
    ] = 0,
    limit: Limit = 1000,
    label: Labels = None,
    archived: Annotated[
        bool | None, Query(description="Include compacted events. By default, only a stream does.")
    ] = None,
    last_event_id: LastEventId = None,
) -> Response:
    """Lists events in the order of their positions in the log, skipping none.

    With `Accept: text/event-stream`, the response is an endless stream whose ids are positions.
    """
    reader = EventReader(
        call.service, call.access, criteria._replace(labels=argument_parsing.pairs(label, "label"))
    )
    if not wants_stream(call.request):
        return page_response(call.request, reader.read_log(after, limit + 1, archived=bool(archived)), limit)
    start = after if last_event_id is None else last_event_id
    return _events_response(call, start, reader.follow_log(archived=archived is not False))


@routes("GET /runs/{id}/events", READ, can_read_run, list[Event], responses=STREAM_RESPONSE)
def list_run_events(
    call: Call,
    id: PathName,
    criteria: EventQuery,
    after: AfterVersion = 0,
    limit: Limit = 1000,
    last_event_id: LastEventId = None,
) -> Response:
    """Lists a run's events in the order of their versions, including archived events.

    With `Accept: text/event-stream`, the response is an endless stream whose ids are versions.
    """
    return _stream_events(call, RUN_PREFIX + call.app.get(id).id, criteria, after, limit, last_event_id)


@routes("GET /entities/{entity}/{key}/events", READ, can_read_entity, list[Event], responses=STREAM_RESPONSE)
def list_entity_events(
    call: Call,
    entity: PathName,
    key: PathName,
    criteria: EventQuery,
    after: AfterVersion = 0,
    limit: Limit = 1000,
    last_event_id: LastEventId = None,
) -> Response:
    """Lists an entity's events in order: each call, its end, and the state that it left.

    With `Accept: text/event-stream`, the response is an endless stream whose ids are versions.
    """
    return _stream_events(
        call, entity_operations.known_stream(call.app, entity, key), criteria, after, limit, last_event_id
    )


def _stream_events(
    call: CallContext, stream: str, criteria: EventCriteria, after: int, limit: int, last_event_id: int | None
) -> Response:
    reader = EventReader(call.service, call.access, criteria)
    if not wants_stream(call.request):
        return page_response(call.request, reader.read_stream(stream, after), limit)
    start = after if last_event_id is None else min(last_event_id, MAX_COUNT)
    next_page = reader.follow_stream(stream, start, run_in_threadpool, resumed=last_event_id is not None)
    return _events_response(call, start, next_page)


def _events_response(call: CallContext, after: int, next_page: NextPage) -> Response:
    """Returns a response that sends the events after the id `after`, and never ends by itself."""

    async def next_messages(wait_s: float) -> Messages:
        nonlocal after
        # Getting a cached page does not yield to the event loop, so yield here.
        await asyncio.sleep(0)
        text, after, _ = await next_page(after, wait_s)
        return Messages(text)

    return EventStreamResponse(call, next_messages)
