"""News of the log for those who follow it. Followers with one filter share each page.

MERGED: One thread and one connection look at the log for all who wait on it.
"""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic_core import to_json

from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.events.envelope import Event
from orchestrator.history.search import EventSearch
from orchestrator.limits import MAX_WAITERS
from orchestrator.queries import runs
from orchestrator.rules.state import MOVING_STATUSES
from orchestrator.store import log
from orchestrator.store.database import Database

logger = logging.getLogger("orchestrator")

K = TypeVar("K")

# It gets those who wait, each with what for, and wakes some. It may ask to look again in so many seconds.
Look = Callable[[dict[Future[Any], K]], float | None]

SAFETY_S = 0.25
_LEAST_REST_S = 0.002
# The thread stays this long for the next who waits.
_LINGER_S = 2.0


class TooManyWaiters(OrchestratorError):
    """As many callers are waiting as the server has room for."""


class LogWatcher:
    def __init__(self, database: Database) -> None:
        # A twin sees this process's own commits as news too.
        self.database = database.twin()
        self.closed = False
        self._lock = threading.Lock()
        self._waiting: dict[Look[Any], dict[Future[Any], Any]] = {}
        self._seats = 0
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    @contextmanager
    def seat(self) -> Iterator[None]:
        """For the length of a long poll or a stream."""
        with self._lock:
            if self._seats >= MAX_WAITERS:
                raise TooManyWaiters(
                    f"This server holds {MAX_WAITERS:,} long polls and streams, which is its limit."
                )
            self._seats += 1
        try:
            yield
        finally:
            with self._lock:
                self._seats -= 1

    async def until(self, look: Look[K], what: K, timeout_s: float) -> Any:
        """What `look` wakes the caller with. None if the time is over, or the server is stopping."""
        woken: Future[Any] = Future()
        with self._lock:
            if self.closed:
                return None
            self._waiting.setdefault(look, {})[woken] = what
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="orchestrator-lookout", daemon=True)
                self._thread.start()
        self.nudge()
        try:
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.wrap_future(woken), timeout_s)
            return None
        finally:
            with self._lock:
                del self._waiting[look][woken]

    def nudge(self) -> None:
        if self._nudges.empty():
            self._nudges.put(None)

    def dismiss(self) -> None:
        """Ends every wait, now and later."""
        with self._lock:
            self.closed = True
        for waiters in self._snapshot().values():
            for woken in waiters:
                wake(woken, None)
        self.nudge()

    def close(self) -> None:
        self.dismiss()
        if thread := self._thread:
            thread.join(_LINGER_S)
        self.database.close()

    def _snapshot(self) -> dict[Look[Any], dict[Future[Any], Any]]:
        with self._lock:
            return {look: dict(waiters) for look, waiters in self._waiting.items() if waiters}

    def _serve(self) -> None:
        seen, due, needed_at = None, 0.0, steady()
        with self.database.listening(["work", "settled"], self.nudge):
            while True:
                with suppress(queue.Empty):
                    self._nudges.get(timeout=max(min(self.database.poll_pause(), due - steady()), 0))
                    due = 0
                with self._lock:
                    needed_at = steady() if any(self._waiting.values()) else needed_at
                    if self.closed or steady() - needed_at > _LINGER_S:
                        self._thread = None
                        return
                began = steady()
                try:
                    if (epoch := self.database.poll()) != seen or began >= due:
                        seen, due = epoch, began + self._look()
                        time.sleep(min(max(steady() - began, _LEAST_REST_S), SAFETY_S))
                except OrchestratorError:
                    # Each caller meets the error itself, when its time is over.
                    time.sleep(SAFETY_S)
                except Exception:
                    logger.exception("A look for those who wait has failed, and is tried again.")
                    time.sleep(SAFETY_S)

    def _look(self) -> float:
        pauses = [look(waiters) for look, waiters in self._snapshot().items()]
        return min([SAFETY_S, *(pause for pause in pauses if pause is not None)])


def wake(woken: Future[Any], news: object) -> bool:
    """False if it has been woken already, or has left."""
    try:
        woken.set_result(news)
    except InvalidStateError:
        return False
    return True


PAGE = 200
# Followers are told of the log's end this often at most, so that their pages end alike.
_TICK_S = 0.05
_MAX_PAGES = 64
_MAX_BYTES = 8 * 1024 * 1024


class FeedPage(NamedTuple):
    """`text` is server-sent events, and `end` is how far they go. A sealed bid reads otherwise later."""

    text: bytes
    end: int
    has_sealed: bool = False


class EventFeed:
    def __init__(self, lookout: LogWatcher) -> None:
        self._lookout = lookout
        self._head = 0
        self._ticked_at = 0.0
        self._lock = threading.Lock()
        self._pages: dict[Hashable, Future[FeedPage]] = {}
        self.reader = ThreadPoolExecutor(1, "orchestrator-feed")

    async def page(self, search: EventSearch, likeness: Hashable, after: int, wait_s: float) -> FeedPage:
        """It is empty if nothing comes in time. Searches of the same `likeness` find the same events."""
        if self._head <= after and not await self._lookout.until(self._look_at_log, after, wait_s):
            return FeedPage(b"", after)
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

    def _read(self, search: EventSearch, after: int) -> FeedPage:
        events, end, has_sealed = search.page_after(after, self._head)
        if end <= after:
            # The database has gone back in time, as after a restore.
            self._head = 0
        text = b"".join(frame(event.position, event) for event in events)
        return FeedPage(text, end, has_sealed)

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
