"""This module reports the threads that a step starts and leaves running."""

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
from orchestrator.text import counted

logger = logging.getLogger("orchestrator")

# A thread that a step started has this long to end after its attempt, or less if the worker ends first.
_LEAK_AFTER_S = 1.0
_LEAK_AT_CLOSE_S = 0.1
_MAX_NAMED = 5
_PRUNE_EVERY = 256
# These threads belong to the engine, or to a pool that lives as long as its event loop.
_SHARED_THREADS = ("orchestrator-", "asyncio_", "AnyIO worker thread")


class StartedThread(NamedTuple):
    """A `StartedThread` names a thread that a step has started, and can tell whether it still runs."""

    name: str
    is_running: Callable[[], bool]


# The threads that the running attempt has started.
started: ContextVar[list[StartedThread] | None] = ContextVar("started", default=None)
_started_by_steps: WeakSet[Thread] = WeakSet()


class _EndedAttempt(NamedTuple):
    """An `_EndedAttempt` describes an attempt that ended while threads that it had started still ran."""

    ended_at: float
    saga: str
    what: str
    run_id: str
    threads: list[StartedThread]


class ThreadLeakReporter:
    """A `ThreadLeakReporter` warns, once for each step, about threads that outlive the step's attempt."""

    def __init__(self) -> None:
        _track_thread_starts()
        self._ended: deque[_EndedAttempt] = deque()
        self._reported: set[tuple[str, str]] = set()

    def add(self, saga: str, what: str, run_id: str, threads: list[StartedThread]) -> None:
        """Notes the threads of an attempt that has ended. `what` names its function. Safe in any thread."""
        if (saga, what) not in self._reported and _running_names(threads):
            self._ended.append(_EndedAttempt(steady(), saga, what, run_id, threads))

    def report(self, after_s: float = _LEAK_AFTER_S) -> None:
        """Logs the threads that are still running `after_s` seconds after their attempt ended."""
        while self._ended and steady() - self._ended[0].ended_at >= after_s:
            ended = self._ended.popleft()
            if (ended.saga, ended.what) not in self._reported and (names := _running_names(ended.threads)):
                self._reported.add((ended.saga, ended.what))
                logger.warning(
                    "%s of run %r has ended and left %s running: %s. Join them in the step, or start them "
                    "in a lifespan.",
                    *(ended.what, ended.run_id, counted(len(names), "thread"), ", ".join(names[:_MAX_NAMED])),
                )

    def close(self) -> None:
        if any(_running_names(ended.threads) for ended in list(self._ended)):
            time.sleep(_LEAK_AT_CLOSE_S)
            self.report(after_s=0)


def track_executor_call(future: Future[Any]) -> None:
    """Records an `asyncio.to_thread` call as the running attempt's, to be reported if it outlives it."""
    _track(StartedThread("asyncio.to_thread", future.running))


def was_started_by_a_step(thread: Thread) -> bool:
    return thread in _started_by_steps


def _running_names(threads: list[StartedThread]) -> list[str]:
    return [each.name for each in list(threads) if each.is_running()]


def _track(thread: StartedThread) -> None:
    if (threads := started.get()) is not None:
        if len(threads) % _PRUNE_EVERY == _PRUNE_EVERY - 1:
            threads[:] = [each for each in threads if each.is_running()]
        threads.append(thread)


@cache
def _track_thread_starts() -> None:
    """Wraps `Thread.start`, as tracing libraries do. Python keeps no record of who started a thread."""
    start = Thread.start

    @wraps(start)
    def start_and_track(thread: Thread) -> None:
        start(thread)
        if started.get() is not None and not thread.name.startswith(_SHARED_THREADS):
            _started_by_steps.add(thread)
            _track(StartedThread(thread.name, thread.is_alive))

    Thread.start = start_and_track  # type: ignore[method-assign,assignment]
