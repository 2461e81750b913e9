"""Reports the threads that an attempt started and left running.

MERGED: Threads for sync steps, made on demand.

`ThreadPoolExecutor` will not do: a step that hangs past its timeout would use up one of its threads for
good, and keep the process from exiting.
"""

import logging
import queue
import threading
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

_IDLE_S = 5.0


class ThreadPool:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0

        # Declared only now, since gevent may replace `threading.local` after this module is imported.
        class Local(threading.local):
            is_ours = False
            offered = False
            next: Callable[[], None] | None = None

        self._local = Local()

    def submit(self, job: Callable[[], None]) -> None:
        """The job starts at once. It must not raise."""
        if self._local.offered:
            self._local.offered, self._local.next = False, job
            return
        if not self._take_idle():
            threading.Thread(target=self._serve, name="orchestrator-step", daemon=True).start()
        self._jobs.put(job)

    def volunteer(self) -> bool:
        """Offer the calling thread for the next job that it submits, if it is ours and no other job waits."""
        local = self._local
        local.offered = local.is_ours and self._jobs.empty()
        return local.offered

    def dismiss_idle(self) -> None:
        while self._take_idle():
            self._jobs.put(None)

    def _take_idle(self) -> bool:
        with self._lock:
            if not self._idle:
                return False
            self._idle -= 1
            return True

    def _serve(self) -> None:
        local = self._local
        local.is_ours = True
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_S)
            except queue.Empty:
                # If none counts as idle, a job that was promised to this thread is on its way.
                if self._take_idle():
                    return
                continue
            if job is None:
                return
            while job is not None:
                job()
                job, local.next, local.offered = local.next, None, False
            with self._lock:
                self._idle += 1


logger = logging.getLogger("orchestrator")

# A thread has this long to end after its attempt, or the shorter time if the worker ends first.
_ENDING_S = 1.0
_LAST_ENDING_S = 0.1
_MAX_NAMED = 5
_PRUNE_EVERY = 256


class StartedThread(NamedTuple):
    name: str
    is_running: Callable[[], bool]


# What the running attempt has started.
started: ContextVar[list[StartedThread] | None] = ContextVar("started", default=None)
_of_steps: WeakSet[Thread] = WeakSet()


class ThreadLeakReporter:
    """One worker's reports. It names each step once."""

    def __init__(self) -> None:
        _watch_starts()
        self._ended: deque[tuple[float, str, str, str, list[StartedThread]]] = deque()
        self._named: set[tuple[str, str]] = set()

    def add(self, saga: str, what: str, run_id: str, threads: list[StartedThread]) -> None:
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
    _note(StartedThread("asyncio.to_thread", future.running))


def was_started_by_a_step(thread: Thread) -> bool:
    return thread in _of_steps


def _running(threads: list[StartedThread]) -> list[str]:
    return [each.name for each in list(threads) if each.is_running()]


def _note(thread: StartedThread) -> None:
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
            _note(StartedThread(thread.name, thread.is_alive))

    Thread.start = start_and_note  # type: ignore[method-assign,assignment]
