"""The event loop that all workers of a process share. It outlasts them, as the clients bound to it do."""

import asyncio
import atexit
import gc
import logging
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

from orchestrator.clock import steady
from orchestrator.workers.executor import Executor

T = TypeVar("T")

logger = logging.getLogger("orchestrator")

# At exit, cancelled tasks get this long to end.
_SHUTDOWN_S = 2.0
# A new worker waits this long for a loop that an earlier one left blocked.
_RECOVERY_S = 10.0
_RETIRED_POLL_S = 1.0
_BINDING = asyncio.BaseTransport, asyncio.Lock, asyncio.Semaphore, asyncio.Event, asyncio.Queue


class Loop:
    """An event loop: the caller's, or else one of ours, whose thread starts on first use."""

    def __init__(self, borrowed: asyncio.AbstractEventLoop | None = None) -> None:
        self.is_borrowed = borrowed is not None
        self.loop = borrowed
        self.thread_id = threading.get_ident() if borrowed and borrowed is _running_loop() else None
        # The workers that may still submit to it.
        self.users: WeakSet[object] = WeakSet()
        # A `probe` that it had not answered when a worker ended.
        self.unanswered: Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._is_closing = False

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self.loop is None:
                self.loop = asyncio.new_event_loop()
                # So that `asyncio.sleep` still ends while freezegun holds the clock.
                self.loop.time = steady  # type: ignore[method-assign]
                self.loop.set_default_executor(Executor())
                self._thread = threading.Thread(
                    target=self._serve, args=(self.loop,), name="orchestrator-async", daemon=True
                )
                self._thread.start()
                self.thread_id = self._thread.ident
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def probe(self) -> Future[None]:
        """Gives a future that is done as soon as the loop has had a turn."""
        answered: Future[None] = Future()

        def answer() -> None:
            self.thread_id = threading.get_ident()
            answered.set_result(None)

        if self.loop is not None:
            # A closed loop holds up nothing.
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(answer)
                return answered
        answered.set_result(None)
        return answered

    def has_clients(self) -> bool:
        """Whether a connection, lock or queue in this process is bound to it, or may yet be."""
        gc.collect()
        for each in gc.get_objects():
            # asyncio has no public way to ask an object for its loop. A lock has none until it is contended.
            if issubclass(type(each), _BINDING):
                loop = getattr(each, "_loop", None)
                if loop is self.loop or (loop is None and not isinstance(each, asyncio.BaseTransport)):
                    return True
        return False

    def retire(self) -> None:
        """Close it once it has no task and no user left."""

        def close_if_unused(loop: asyncio.AbstractEventLoop) -> None:
            if self.users or asyncio.all_tasks(loop):
                loop.call_later(_RETIRED_POLL_S, close_if_unused, loop)
            else:
                self._stop(loop)

        if self.loop is not None:
            self.loop.call_soon_threadsafe(close_if_unused, self.loop)

    def close(self) -> None:
        """Cancel its tasks and close it. A step that blocks it delays this only briefly."""
        if self.loop is not None and self._thread is not None:
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._stop, self.loop)
            self._thread.join(_SHUTDOWN_S)

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._is_closing = True
        loop.stop()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_closing:
            try:
                loop.run_forever()
            except BaseException as error:
                # asyncio lets SystemExit and KeyboardInterrupt out of any task or callback.
                what = type(error).__name__
                logger.warning("A task or callback raised %s. The event loop goes on.", what, exc_info=True)
            else:
                if not self._is_closing:
                    logger.warning("Something stopped the event loop that async steps share. It goes on.")
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        with suppress(BaseException):
            if tasks:
                loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


class Shared:
    """Holds the loop that a new worker gets."""

    def __init__(self) -> None:
        self._inherited: list[Loop] = []
        self._lock = threading.Lock()
        self._loop = Loop()

    def join(self, user: object) -> Loop:
        """Gives the loop to a new worker, or another one if it has stayed blocked since an earlier worker."""
        loop = self._loop
        if loop.unanswered is not None and not wait([loop.unanswered], _RECOVERY_S).done:
            return self.replace(loop, user)
        with self._lock:
            self._loop.users.add(user)
            return self._loop

    def replace(self, blocked: Loop, user: object) -> Loop:
        """Gives the loop that follows a blocked one. Another worker may have made it already."""
        with self._lock:
            if self._loop is blocked:
                self._loop = Loop()
                blocked.retire()
            blocked.users.discard(user)
            self._loop.users.add(user)
            return self._loop

    def is_running_here(self) -> bool:
        return self._loop.loop is not None and self._loop.loop is _running_loop()

    def close(self) -> None:
        self._loop.close()

    def renew_after_fork(self) -> None:
        # The parent's is kept, since closing it would take the parent's sockets out of their shared epoll.
        self._inherited.append(self._loop)
        self._lock, self._loop = threading.Lock(), Loop()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


SHARED = Shared()

atexit.register(SHARED.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SHARED.renew_after_fork)
