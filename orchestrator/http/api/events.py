"""The log, and a run's part of it: as pages, or as server-sent events."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Depends, Header, Query
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator import parsing
from orchestrator.app import event_feed
from orchestrator.app.arguments import event_filter
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.history.search import EventFilter, EventSearch, RunFollower
from orchestrator.history.sources import Sources
from orchestrator.http.parameters import AfterNumber, Labels, Limit, Name, Time
from orchestrator.http.responses import Entry, page
from orchestrator.http.routing import READ, Call, CallContext, Routes
from orchestrator.http.server_sent_events import EventStream
from orchestrator.limits import MAX_COUNT, MAX_POSITION

routes = Routes("events")

Types = Annotated[list[str] | None, Query(max_length=100, description="Such as TaskFailed. May be repeated.")]
Resumed = Annotated[
    int | None, Header(ge=0, le=MAX_POSITION, description="For a stream, it wins over `after`.")
]

_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}

# Makes the filter, given the labels, which only the whole log is filtered by.
Filtering = Callable[[CallContext, list[str] | None], EventFilter]


async def _asked(
    type: Types = None,
    worker: str | None = None,
    step: str | None = None,
    since: Time = None,
    until: Time = None,
) -> Filtering:
    def checked(call: CallContext, labels: list[str] | None) -> EventFilter:
        span = parsing.age_or_time(since, "since"), parsing.age_or_time(until, "until")
        wanted = event_filter(call.service.quick, type, worker, step, *span, parsing.pairs(labels, "label"))
        return replace(wanted, reach=call.caller.reach)

    return checked


Asked = Annotated[Filtering, Depends(_asked)]


@routes("GET /events", READ, list[Event], also=_STREAM)
def list_events(
    call: Call,
    asked: Asked,
    after: Annotated[int, Query(ge=0, le=MAX_POSITION, description="A position.")] = 0,
    limit: Limit = 1000,
    label: Labels = None,
    archived: Annotated[
        bool | None, Query(description="Compacted events too. Default: only in a stream.")
    ] = None,
    last_event_id: Resumed = None,
) -> Response:
    """By position, skipping none. With `Accept: text/event-stream` it goes on; ids are positions."""
    wanted = asked(call, label)
    if not _wants_stream(call):
        search = EventSearch(
            call.app._runtime.sources, wanted, after, min(limit + 1, event_feed.PAGE), archived=bool(archived)
        )
        return page(call.request, _of_log(search), limit)
    search = EventSearch(call.service.followed, wanted, 0, event_feed.PAGE, archived=archived is not False)
    likeness = repr(wanted), archived is not False
    return EventStream(
        call,
        after if last_event_id is None else last_event_id,
        lambda last, wait_s: call.service.feed.page(search, likeness, last, wait_s),
    )


@routes("GET /runs/{id}/events", READ, list[Event], also=_STREAM)
def list_run_events(
    call: Call,
    id: Name,
    asked: Asked,
    after: AfterNumber = 0,
    limit: Limit = 1000,
    last_event_id: Resumed = None,
) -> Response:
    """By version, archived events too. With `Accept: text/event-stream` it goes on; ids are versions."""
    stream, wanted = RUN_PREFIX + call.app.get(id).id, asked(call, None)
    if not _wants_stream(call):
        return page(call.request, _of_run(call.app._runtime.sources, stream, wanted, after), limit)

    start = after if last_event_id is None else min(last_event_id, MAX_COUNT)
    follower = RunFollower(call.service.followed, stream, start, resumed=last_event_id is not None)
    is_current = False

    def read() -> event_feed.FeedPage:
        nonlocal is_current
        records = follower.page(event_feed.PAGE)
        text, is_current = (
            b"".join(event_feed.frame(each.version, each) for each in wanted.events(records)),
            True,
        )
        return event_feed.FeedPage(text, follower.version)

    async def next_page(last: int, wait_s: float) -> event_feed.FeedPage:
        # It reads also when no later version has come, since the run may have gone back.
        if is_current:
            await call.service.feed.passes(stream, last, wait_s)
        return await run_in_threadpool(read)

    return EventStream(call, start, next_page)


def _wants_stream(call: CallContext) -> bool:
    return "text/event-stream" in call.request.headers.get("accept", "").lower()


def _of_log(search: EventSearch) -> Iterator[Entry]:
    after = search.position
    while (found := search.page_after(after)).end > after:
        events, after = found.events, found.end
        yield from _or_progress([(event.position, event) for event in events], after)


def _of_run(sources: Sources, stream: str, wanted: EventFilter, after: int) -> Iterator[Entry]:
    while records := sources.page(stream, after, event_feed.PAGE):
        after = records[-1].version
        yield from _or_progress([(event.version, event) for event in wanted.events(records)], after)


def _or_progress(entries: list[Entry], end: int) -> list[Entry]:
    return entries or [(end, None)]
