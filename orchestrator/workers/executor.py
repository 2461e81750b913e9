"""The threads behind `asyncio.to_thread` on our event loop.

In asyncio's own pool, one step's hung calls would take every thread, and keep the process from exiting.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar

from orchestrator import running
from orchestrator.workers import leaks
from orchestrator.workers.threads import Threads

P = ParamSpec("P")
T = TypeVar("T")

# As many as asyncio gives to a whole loop.
THREADS_PER_ATTEMPT = min(32, (os.cpu_count() or 1) + 4)


@dataclass(slots=True)
class _Share:
    threads: int = 0
    calls: deque[tuple[Future[Any], Callable[[], Any]]] = field(default_factory=deque)


class Executor(ThreadPoolExecutor):
    """Gives each attempt daemon threads of its own. asyncio accepts only a subclass of this base."""

    def __init__(self) -> None:
        super().__init__()
        self._daemons = Threads()
        self._shares: dict[object, _Share] = {}
        self._shares_lock = threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        attempt = running.current.get()
        leaks.note_call(future)
        with self._shares_lock:
            share = self._shares.setdefault(attempt, _Share())
            share.calls.append((future, partial(fn, *args, **kwargs)))
            if share.threads < THREADS_PER_ATTEMPT:
                self._daemons.submit(partial(self._serve, attempt, share))
                share.threads += 1
        return future

    def _serve(self, attempt: object, share: _Share) -> None:
        while True:
            with self._shares_lock:
                if not share.calls:
                    share.threads -= 1
                    if not share.threads:
                        del self._shares[attempt]
                    return
                future, call = share.calls.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(Context().run(call))
                except BaseException as error:
                    future.set_exception(error)
