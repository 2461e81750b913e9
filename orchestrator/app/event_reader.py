"""This module reads events for one caller of the HTTP server, as pages or as a live stream."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from orchestrator.app import event_feed
from orchestrator.app.argument_checks import event_filter
from orchestrator.app.authorization import Access
from orchestrator.app.event_feed import FeedPage
from orchestrator.app.server_resources import Service
from orchestrator.durations import Duration
from orchestrator.events.envelope import Event
from orchestrator.history.log_reader import LogReader, RunFollower
from orchestrator.history.search import EventSearch

# This is a cursor and the event there. Without an event, it says how far a search has come with no match.
EventEntry = tuple[int, Event | None]
# This takes the last id that the client has received and the seconds that it may wait for more events.
NextPage = Callable[[int, float], Awaitable[FeedPage]]
# This runs a blocking read on a thread.
InThread = Callable[[Callable[[], FeedPage]], Awaitable[FeedPage]]


class EventCriteria(NamedTuple):
    """Event criteria are the filters that a caller has sent for a list of events, before they are checked."""

    types: list[str] | None
    worker: str | None
    step: str | None
    since: datetime | Duration | None
    until: datetime | Duration | None
    labels: Mapping[str, str] | None = None


class EventReader:
    """An event reader finds the events that match a caller's criteria and that the caller may read."""

    def __init__(self, service: Service, access: Access, criteria: EventCriteria) -> None:
        self._service = service
        self._log = access.app._runtime.log_reader
        checked = event_filter(service.lookup_database, *criteria)
        self._filter = replace(checked, restriction=access.event_restriction())

    def read_log(self, after: int, limit: int, *, archived: bool) -> Iterator[EventEntry]:
        """Yields the matching events of the whole log after the position `after`, each with its position.

        `limit` is the number of events that the caller expects to use, and only sets the size of each read.
        """
        search = EventSearch(self._log, self._filter, after, min(limit, event_feed.PAGE), archived=archived)
        after = search.position
        while (found := search.page_after(after)).end > after:
            after = found.end
            yield from _or_progress([(event.position, event) for event in found.events], after)

    def read_stream(self, stream: str, after: int) -> Iterator[EventEntry]:
        """Yields the matching events of a run or entity after the version `after`, with their versions."""
        while records := self._log.page(stream, after, event_feed.PAGE):
            after = records[-1].version
            yield from _or_progress([(event.version, event) for event in self._filter.events(records)], after)

    def follow_log(self, *, archived: bool) -> NextPage:
        """Returns a function that waits for the next matching events of the whole log."""
        search = EventSearch(self._streaming_reader(), self._filter, 0, event_feed.PAGE, archived=archived)
        # Clients with the same key share the pages that are read.
        cache_key = repr(self._filter), archived
        return lambda last, wait_s: self._service.event_feed.page(search, cache_key, last, wait_s)

    def follow_stream(self, stream: str, after: int, in_thread: InThread, *, resumed: bool) -> NextPage:
        """Returns a function that waits for the next matching events of one run or entity."""
        follower = RunFollower(self._streaming_reader(), stream, after, resumed=resumed)
        has_read = False

        def read() -> FeedPage:
            events = self._filter.events(follower.page(event_feed.PAGE))
            return FeedPage(
                b"".join(event_feed.frame(each.version, each) for each in events), follower.version
            )

        async def next_page(last: int, wait_s: float) -> FeedPage:
            nonlocal has_read
            if has_read:
                await self._service.event_feed.wait_for_version(stream, last, wait_s)
            has_read = True
            # Read even if no later version has come, because a restore may have taken the run back.
            return await in_thread(read)

        return next_page

    def _streaming_reader(self) -> LogReader:
        """Returns an event log reader on the database connection that all streaming clients share."""
        return self._log._replace(database=self._service.log_watcher.database)


def _or_progress(entries: list[EventEntry], end: int) -> list[EventEntry]:
    return entries or [(end, None)]
