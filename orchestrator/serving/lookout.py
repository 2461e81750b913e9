"""One thread and one connection look at the log for all who wait on it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.limits import MAX_WAITERS
from orchestrator.store.database import Database

logger = logging.getLogger("orchestrator")

K = TypeVar("K")

# It gets those who wait, each with what for, and wakes some. It may ask to look again in so many seconds.
Look = Callable[[dict[Future[Any], K]], float | None]

SAFETY_S = 0.25
_LEAST_REST_S = 0.002
# The thread stays this long for the next who waits.
_LINGER_S = 2.0


class Crowded(OrchestratorError):
    """As many callers are waiting as the server has room for."""


class Lookout:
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
                raise Crowded(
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
