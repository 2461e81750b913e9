"""This module lets the HTTP server's long polls and event streams wait for the event log to change.

One thread, with one connection, watches the log for all the waiting requests. Clients that stream events with
the same filter share each page of events that is read.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pydantic_core import to_json

from orchestrator.clock import steady
from orchestrator.engine.notifier import LogListener, wake_waiter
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
T = TypeVar("T")

# A check is given the futures of the waiting requests, each with what it waits for, and resolves those whose
# wait is over. It may return a number of seconds after which it should be called again.
WaiterCheck = Callable[[dict[Future[Any], K]], float | None]

# The checks run at least this often, even if the database reports no change.
RECHECK_S = 0.25
# After the checks, the thread rests for as long as they took, but at least this long.
_MIN_REST_S = 0.002
# The thread ends once no request has waited for this long.
_LINGER_S = 2.0

PAGE = 200
# Streaming clients learn of new events at most this often. They then ask for the same pages, and can share
# them.
_TICK_S = 0.05
# These bound the cache of pages.
_MAX_PAGES = 64
_MAX_BYTES = 8 * 1024 * 1024


class TooManyWaiters(OrchestratorError):
    """The HTTP server already holds as many long polls and event streams as it allows."""


class LogWatcher:
    """A `LogWatcher` wakes waiting HTTP requests when the event log has what they are waiting for.

    Each request supplies a check function, and one thread runs all the checks whenever the log changes.
    """

    def __init__(self, database: Database) -> None:
        # With connections of its own, the watcher notices this process's commits as well as those of others.
        self.database = database.clone()
        self.closed = False
        self._lock = threading.Lock()
        self._waiting: dict[WaiterCheck[Any], dict[Future[Any], Any]] = {}
        self._waiter_count = 0
        self._awaiting_close: set[Future[None]] = set()
        self._listener = LogListener(self.database)
        self._thread: threading.Thread | None = None

    @contextmanager
    def count_waiter(self) -> Iterator[None]:
        """Counts a long poll or an event stream against the server's limit, during a `with` block.

        Raises `TooManyWaiters` if the limit has been reached.
        """
        with self._lock:
            if self._waiter_count >= MAX_WAITERS:
                raise TooManyWaiters(
                    f"This server holds {MAX_WAITERS:,} long polls and streams, which is its limit."
                )
            self._waiter_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiter_count -= 1

    async def until(self, check: WaiterCheck[K], condition: K, timeout_s: float) -> Any:
        """Waits until the function `check`, which runs when the log changes, finds that `condition` is met.

        Returns the value that `check` supplies, or None on a timeout or shutdown.
        """
        waiter: Future[Any] = Future()
        with self._lock:
            if self.closed:
                return None
            self._waiting.setdefault(check, {})[waiter] = condition
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._watch, name="orchestrator-log-watcher", daemon=True
                )
                self._thread.start()
        self.check_now()
        try:
            with suppress(TimeoutError):
                return await asyncio.wait_for(asyncio.wrap_future(waiter), timeout_s)
            return None
        finally:
            with self._lock:
                del self._waiting[check][waiter]

    async def until_closed(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Returns the result of `work`. If the server shuts down first, cancels `work` and returns None."""
        closing, working = Future[None](), asyncio.ensure_future(work())
        with self._lock:
            self._awaiting_close.add(closing)
        try:
            if not self.closed:
                either: list[asyncio.Future[Any]] = [working, asyncio.wrap_future(closing)]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return working.result() if working.done() else None
        finally:
            working.cancel()
            with self._lock:
                self._awaiting_close.remove(closing)

    def check_now(self) -> None:
        """Makes the watcher check the long polls soon, even if the log has not changed."""
        self._listener.wake()

    def end_waits(self) -> None:
        """Wakes every request that is waiting for the event log, and makes later waits return at once."""
        with self._lock:
            self.closed = True
            awaiting_close = list(self._awaiting_close)
        for waiters in (awaiting_close, *self._snapshot().values()):
            for waiter in waiters:
                wake_waiter(waiter, None)
        self.check_now()

    def close(self) -> None:
        """Ends every wait, stops the thread and closes the watcher's connections."""
        self.end_waits()
        if thread := self._thread:
            thread.join(_LINGER_S)
        self.database.close()

    def _snapshot(self) -> dict[WaiterCheck[Any], dict[Future[Any], Any]]:
        with self._lock:
            return {check: dict(waiters) for check, waiters in self._waiting.items() if waiters}

    def _watch(self) -> None:
        checked_epoch, due, needed_at = None, 0.0, steady()
        with self._listener.subscribed(["ready", "work", "settled"]):
            while True:
                with self._lock:
                    needed_at = steady() if any(self._waiting.values()) else needed_at
                    if self.closed or steady() - needed_at > _LINGER_S:
                        self._thread = None
                        return
                try:
                    pause_s = max(min(self.database.refresh_interval_s(), due - steady()), 0)
                    if self._listener.wait(pause_s):
                        due = 0
                    began, epoch = steady(), None if self.closed else self.database.refresh_epoch()
                    if not self.closed and (epoch != checked_epoch or began >= due):
                        checked_epoch, due = epoch, began + self._run_checks()
                        time.sleep(min(max(steady() - began, _MIN_REST_S), RECHECK_S))
                except OrchestratorError:
                    # Each request gets the error from its own read, once its wait has timed out.
                    time.sleep(RECHECK_S)
                except Exception:
                    logger.exception(
                        "Checking the event log for waiting requests has failed, and is tried again."
                    )
                    time.sleep(RECHECK_S)

    def _run_checks(self) -> float:
        """Checks every waiting request's condition, and returns the seconds until the next check is due."""
        pauses = [check(waiters) for check, waiters in self._snapshot().items()]
        return min([RECHECK_S, *(pause for pause in pauses if pause is not None)])


class FeedPage(NamedTuple):
    """A `FeedPage` holds a page of server-sent events as `text`, and as `end` the id to continue after.

    `has_sealed` is true if the page hides the bids of an open auction. Such a page is not cached, because the
    bids are revealed when the auction closes.
    """

    text: bytes
    end: int
    has_sealed: bool = False


class EventFeed:
    """The `EventFeed` lets HTTP requests wait for new events, a stream's next version or a run's end."""

    def __init__(self, watcher: LogWatcher) -> None:
        self._watcher = watcher
        self._last_position = 0
        self._ticked_at = 0.0
        self._lock = threading.Lock()
        self._pages: dict[Hashable, Future[FeedPage]] = {}
        self.reader = ThreadPoolExecutor(1, "orchestrator-feed")

    async def page(self, search: EventSearch, cache_key: Hashable, after: int, wait_s: float) -> FeedPage:
        """Returns the next page of events after position `after`, or an empty page if none comes in time.

        Callers share pages by `cache_key`, so searches with equal keys must find the same events.
        """
        if self._last_position <= after and not await self._watcher.until(self._check_log, after, wait_s):
            return FeedPage(b"", after)
        with self._lock:
            if (reading := self._pages.get((cache_key, after))) is None:
                reading = self._pages[cache_key, after] = self.reader.submit(self._read, search, after)
                self._evict_pages()
        try:
            return reading.result() if reading.done() else await asyncio.shield(asyncio.wrap_future(reading))
        finally:
            if reading.done() and (
                reading.exception() or reading.result().end <= after or reading.result().has_sealed
            ):
                with self._lock:
                    self._pages.pop((cache_key, after), None)

    async def wait_for_version(self, stream: str, version: int, wait_s: float) -> bool:
        """Waits until a stream is past `version`, and returns whether that happened in time."""
        return bool(await self._watcher.until(self._check_streams, (stream, version), wait_s))

    async def wait_for_run(self, stream: str, wait_s: float) -> bool:
        """Waits until a run has ended or escalated, and returns whether that happened in time."""
        return bool(await self._watcher.until(self._check_runs, stream, wait_s))

    def _read(self, search: EventSearch, after: int) -> FeedPage:
        events, end, has_sealed = search.page_after(after, self._last_position)
        if end <= after:
            # The database has gone back in time, as after a restore.
            self._last_position = 0
        text = b"".join(frame(event.position, event) for event in events)
        return FeedPage(text, end, has_sealed)

    def _evict_pages(self) -> None:
        size = 0
        for number, (key, reading) in enumerate(reversed(list(self._pages.items()))):
            size += len(reading.result().text) if reading.done() and not reading.exception() else 0
            if number >= _MAX_PAGES or size > _MAX_BYTES:
                del self._pages[key]

    def _check_log(self, waiters: dict[Future[Any], int]) -> float | None:
        if (early_s := self._ticked_at + _TICK_S - steady()) <= 0:
            position = self._watcher.database.read(log.last_safe_position, following=True)
            self._last_position, self._ticked_at = (
                position,
                steady() if position != self._last_position else self._ticked_at,
            )
        for waiter, after in waiters.items():
            if after < self._last_position:
                wake_waiter(waiter, True)
        return early_s if early_s > 0 else None

    def _check_streams(self, waiters: dict[Future[Any], tuple[str, int]]) -> None:
        streams = {stream for stream, _ in waiters.values()}
        versions = self._watcher.database.read(partial(log.versions, streams=streams))
        for waiter, (stream, version) in waiters.items():
            if versions[stream] > version:
                wake_waiter(waiter, True)

    def _check_runs(self, waiters: dict[Future[Any], str]) -> None:
        statuses = self._watcher.database.read(
            partial(runs.brief_statuses, streams=list({*waiters.values()}))
        )
        in_progress = {stream for stream, (status, _) in statuses.items() if status in MOVING_STATUSES}
        for waiter, stream in waiters.items():
            if stream not in in_progress:
                wake_waiter(waiter, True)


def frame(number: int, event: Event) -> bytes:
    """Formats one server-sent event. JSON escapes line breaks, so a user's text cannot end the frame."""
    return b"id: %d\ndata: %b\n\n" % (number, to_json(event))
