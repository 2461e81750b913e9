"""This module reads a run's output stream as it is written, from blocking or from async code."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.app.runtime import Runtime
from orchestrator.durations import Duration, micros, seconds, timeout_or_none
from orchestrator.engine.chunk_notifier import Watch
from orchestrator.errors import InvalidInput, LimitExceeded, WaitTimeout
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.limits import MAX_STREAM_LINK_S, check_name
from orchestrator.queries import chunks, runs
from orchestrator.queries.chunks import Chunk, StreamPage
from orchestrator.queries.run_search import no_such_run
from orchestrator.read_timeouts import Timeout
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.saga.codec import codec_of
from orchestrator.store import log, stream_links
from orchestrator.store.connection import Connection

# The path under which the HTTP server serves a link's stream.
LINK_PATH = "/api/v1/stream-links/"


class StreamReader:
    """A `StreamReader` reads one output stream of a run page by page, from the cursor `after`."""

    def __init__(self, runtime: Runtime, run_id: str, name: str, after: str | None) -> None:
        self._runtime, self.run_id, self._stream = runtime, run_id, RUN_PREFIX + run_id
        self.name, self.cursor = check_name(name, "A stream's name"), chunks.parse_cursor(after)
        # This is None until the reader has caught up with the run.
        self._watch: Watch | None = None

    def page(self, wait_s: float | None) -> StreamPage:
        """Returns the next changes. It waits up to `wait_s` for some, and then returns an empty page."""
        limit, page = Timeout(wait_s), None
        while True:
            if (watch := self._watch) is None:
                page = limit.read(self._read)
            else:
                page = self._take(self._runtime.chunk_notifier.wait(watch, limit.left_s()))
            if (page := self._if_due(page, limit)) is not None:
                return page

    async def apage(self, wait_s: float | None) -> StreamPage:
        """The async counterpart of `page`. It occupies no thread while it waits."""
        limit, page = Timeout(wait_s), None
        while True:
            if (watch := self._watch) is None:
                page = await asyncio.to_thread(limit.read, self._read)
            else:
                page = self._take(await self._runtime.chunk_notifier.await_events(watch, limit.left_s()))
            if (page := self._if_due(page, limit)) is not None:
                return page

    def _if_due(self, page: StreamPage | None, limit: Timeout) -> StreamPage | None:
        if page is not None and (page.chunks or page.dropped or page.has_ended):
            return page
        is_over = limit.left_s() == 0 and self._watch is not None
        return StreamPage((), self.cursor, (), self.cursor) if is_over else None

    def _take(self, records: list[Record] | None) -> StreamPage | None:
        """Returns the page for the events that a wait has brought, unless they call for a read."""
        if records is None:
            return None
        if not records or any(
            each.type in chunks.RELEVANT and each.type != chunks.WRITTEN for each in records
        ):
            self._watch = None
            return None
        page = chunks.page_after(self.cursor, self.name, records, self._events_from)
        assert self._watch is not None
        self.cursor, self._watch.version = page.cursor, page.cursor.seen
        return page

    def _read(self) -> StreamPage:
        def status_and_version(connection: Connection) -> tuple[Any, int]:
            found = runs.brief_statuses(connection, [self._stream]).get(self._stream)
            return found, log.versions(connection, [self._stream])[self._stream]

        # The status is read first, so the chunks that came just before the end are not missed.
        found, version = self._runtime.database.read(status_and_version)
        if found is None:
            raise no_such_run(self._stream)
        if self.cursor.seen > version:
            raise InvalidInput(f"The cursor {str(self.cursor)!r} is not from run {self.run_id!r}.")
        records = [each for each in self._events_from(self.cursor.version) if each.version <= version]
        page = chunks.page_after(self.cursor, self.name, records, self._events_from)
        self.cursor, has_ended = page.cursor, found.status not in OPEN_STATUSES
        # The run may have ended between the first two reads.
        is_current = has_ended or not any(each.type == "RunEnded" for each in records)
        self._watch = Watch(self._stream, page.cursor.seen) if is_current and not has_ended else None
        return page._replace(has_ended=has_ended)

    def _events_from(self, version: int) -> Sequence[Record]:
        read = partial(chunks.events_after, places=[(self._stream, version - 1)])
        [live] = self._runtime.database.read(read)
        return self._runtime.config.storage.archive.with_archived(live, version - 1)


class ChunkIterator:
    """A `ChunkIterator` turns a reader's pages into chunks, and puts each retraction on the next chunk."""

    def __init__(self, reader: StreamReader, timeout: Duration | None, value_type: Any) -> None:
        self._reader, self._timeout_s = reader, timeout_or_none(timeout)
        self._what = f"A chunk of stream {reader.name!r}"
        self._codec = None if value_type is None else codec_of(value_type, self._what)
        self._dropped: list[Any] = []
        self._has_ended = False

    def blocking(self) -> Iterator[Chunk]:
        while not self._has_ended:
            yield from self._chunks_of(self._reader.page(self._timeout_s))

    async def awaiting(self) -> AsyncIterator[Chunk]:
        while not self._has_ended:
            for chunk in self._chunks_of(await self._reader.apage(self._timeout_s)):
                yield chunk

    def _chunks_of(self, page: StreamPage) -> Iterator[Chunk]:
        if not (page.chunks or page.dropped or page.has_ended):
            raise WaitTimeout(
                f"Run {self._reader.run_id!r} has written nothing more to {self._reader.name!r}."
            )
        self._dropped += page.dropped
        self._has_ended = page.has_ended
        for chunk in page.chunks:
            if self._codec is not None:
                chunk = replace(chunk, value=self._codec.decode_foreign(chunk.value, self._what))
            if self._dropped:
                chunk, self._dropped = replace(chunk, retracted=len(self._dropped)), []
            yield chunk
        if page.has_ended and self._dropped:
            is_text = all(isinstance(each, str) for each in self._dropped)
            yield Chunk("" if is_text else None, str(page.cursor), len(self._dropped))


def create_link(runtime: Runtime, run_id: str, name: str, expires: Duration) -> str:
    """Stores a link to one output stream of a run, and returns the link's path on the HTTP server."""
    name, lifetime_s, stream = (
        check_name(name, "A stream's name"),
        seconds(expires, "expires"),
        RUN_PREFIX + run_id,
    )
    if not 0 < lifetime_s <= MAX_STREAM_LINK_S:
        raise LimitExceeded(
            f"expires must be above 0 and at most {MAX_STREAM_LINK_S:,} s, not {lifetime_s:g}."
        )
    if not runtime.read(lambda connection, _: runs.brief_statuses(connection, [stream])):
        raise no_such_run(stream)
    add = partial(stream_links.add, run=run_id, name=name, lifetime_us=micros(lifetime_s))
    return LINK_PATH + runtime.database.write(add)
