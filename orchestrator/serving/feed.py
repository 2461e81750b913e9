"""News of the log for those who follow it. Followers with one filter share each page."""

import asyncio
import threading
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import to_json

from orchestrator.clock import steady
from orchestrator.events.envelope import Event
from orchestrator.forensics.searching import Search
from orchestrator.projections import runs
from orchestrator.rules.state import MOVING_STATUSES
from orchestrator.serving.lookout import Lookout, wake
from orchestrator.store import log

PAGE = 200
# Followers are told of the log's end this often at most, so that their pages end alike.
_TICK_S = 0.05
_MAX_PAGES = 64
_MAX_BYTES = 8 * 1024 * 1024


class Page(NamedTuple):
    """`text` is server-sent events, and `end` is how far they go. A sealed bid reads otherwise later."""

    text: bytes
    end: int
    has_sealed: bool = False


class Feed:
    def __init__(self, lookout: Lookout) -> None:
        self._lookout = lookout
        self._head = 0
        self._ticked_at = 0.0
        self._lock = threading.Lock()
        self._pages: dict[Hashable, Future[Page]] = {}
        self.reader = ThreadPoolExecutor(1, "orchestrator-feed")

    async def page(self, search: Search, likeness: Hashable, after: int, wait_s: float) -> Page:
        """It is empty if nothing comes in time. Searches of the same `likeness` find the same events."""
        if self._head <= after and not await self._lookout.until(self._look_at_log, after, wait_s):
            return Page(b"", after)
        with self._lock:
            if (reading := self._pages.get((likeness, after))) is None:
                reading = self._pages[likeness, after] = self.reader.submit(self._read, search, after)
                self._forget_old()
        try:
            return reading.result() if reading.done() else await asyncio.shield(asyncio.wrap_future(reading))
        finally:
            if reading.done() and (
                reading.exception() or reading.result().end <= after or reading.result().has_sealed
            ):
                with self._lock:
                    self._pages.pop((likeness, after), None)

    async def passes(self, stream: str, version: int, wait_s: float) -> bool:
        return bool(await self._lookout.until(self._look_at_streams, (stream, version), wait_s))

    async def run_settles(self, stream: str, wait_s: float) -> bool:
        """Until it has ended, or needs a person."""
        return bool(await self._lookout.until(self._look_at_runs, stream, wait_s))

    def _read(self, search: Search, after: int) -> Page:
        events, end, has_sealed = search.page_after(after, self._head)
        if end <= after:
            # The database has gone back in time, as after a restore.
            self._head = 0
        text = b"".join(frame(event.position, event) for event in events)
        return Page(text, end, has_sealed)

    def _forget_old(self) -> None:
        size = 0
        for number, (key, reading) in enumerate(reversed(list(self._pages.items()))):
            size += len(reading.result().text) if reading.done() and not reading.exception() else 0
            if number >= _MAX_PAGES or size > _MAX_BYTES:
                del self._pages[key]

    def _look_at_log(self, waiters: dict[Future[Any], int]) -> float | None:
        if (early_s := self._ticked_at + _TICK_S - steady()) <= 0:
            head = self._lookout.database.read(log.last_settled_position, following=True)
            self._head, self._ticked_at = head, steady() if head != self._head else self._ticked_at
        for woken, after in waiters.items():
            if after < self._head:
                wake(woken, True)
        return early_s if early_s > 0 else None

    def _look_at_streams(self, waiters: dict[Future[Any], tuple[str, int]]) -> None:
        streams = {stream for stream, _ in waiters.values()}
        versions = self._lookout.database.read(partial(log.versions, streams=streams))
        for woken, (stream, version) in waiters.items():
            if versions[stream] > version:
                wake(woken, True)

    def _look_at_runs(self, waiters: dict[Future[Any], str]) -> None:
        standings = self._lookout.database.read(partial(runs.standings, streams=list({*waiters.values()})))
        for woken, stream in waiters.items():
            if stream not in standings or standings[stream][0] not in MOVING_STATUSES:
                wake(woken, True)


def frame(number: int, event: Event) -> bytes:
    """JSON has no line break of its own, so users' text cannot end the frame."""
    return b"id: %d\ndata: %b\n\n" % (number, to_json(event))
