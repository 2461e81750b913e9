"""Reports the threads that an attempt started and left running."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cache, wraps
from threading import Thread
from typing import Any, NamedTuple
from weakref import WeakSet

from orchestrator.clock import steady
from orchestrator.wording import counted

logger = logging.getLogger("orchestrator")

# A thread has this long to end after its attempt, or the shorter time if the worker ends first.
_ENDING_S = 1.0
_LAST_ENDING_S = 0.1
_MAX_NAMED = 5
_PRUNE_EVERY = 256


class Started(NamedTuple):
    name: str
    is_running: Callable[[], bool]


# What the running attempt has started.
started: ContextVar[list[Started] | None] = ContextVar("started", default=None)
_of_steps: WeakSet[Thread] = WeakSet()


class Leaks:
    """One worker's reports. It names each step once."""

    def __init__(self) -> None:
        _watch_starts()
        self._ended: deque[tuple[float, str, str, str, list[Started]]] = deque()
        self._named: set[tuple[str, str]] = set()

    def add(self, saga: str, what: str, run_id: str, threads: list[Started]) -> None:
        """Called from any thread when an attempt has ended."""
        if (saga, what) not in self._named and _running(threads):
            self._ended.append((steady(), saga, what, run_id, threads))

    def report(self, after_s: float = _ENDING_S) -> None:
        while self._ended and steady() - self._ended[0][0] >= after_s:
            _, saga, what, run_id, threads = self._ended.popleft()
            if (saga, what) not in self._named and (names := _running(threads)):
                self._named.add((saga, what))
                logger.warning(
                    "%s of run %r has ended and left %s running: %s. Join them in the step, or start them "
                    "in a lifespan.",
                    *(what, run_id, counted(len(names), "thread"), ", ".join(names[:_MAX_NAMED])),
                )

    def close(self) -> None:
        if any(_running(threads) for *_, threads in list(self._ended)):
            time.sleep(_LAST_ENDING_S)
            self.report(after_s=0)


def note_call(future: Future[Any]) -> None:
    """Count a call in the event loop's executor as a thread of the running attempt."""
    _note(Started("asyncio.to_thread", future.running))


def was_started_by_a_step(thread: Thread) -> bool:
    return thread in _of_steps


def _running(threads: list[Started]) -> list[str]:
    return [each.name for each in list(threads) if each.is_running()]


def _note(thread: Started) -> None:
    if (threads := started.get()) is not None:
        if len(threads) % _PRUNE_EVERY == _PRUNE_EVERY - 1:
            threads[:] = [each for each in threads if each.is_running()]
        threads.append(thread)


@cache
def _watch_starts() -> None:
    """Wraps `Thread.start`, as tracing libraries do. Python keeps no record of who started a thread."""
    start = Thread.start

    @wraps(start)
    def start_and_note(thread: Thread) -> None:
        start(thread)
        if started.get() is not None and not thread.name.startswith("orchestrator-"):
            _of_steps.add(thread)
            _note(Started(thread.name, thread.is_alive))

    Thread.start = start_and_note  # type: ignore[method-assign,assignment]
