"""The event loop on which one worker runs async code.

MERGED: The event loop that all workers of a process share. It outlasts them, as the clients bound to it do.

MERGED: Keeps the tasks that a step creates from ending the caller's event loop.

asyncio lets SystemExit and KeyboardInterrupt out of a task and out of the loop. Our own loop is started
again after that, but a borrowed one is not ours to start.

MERGED: The threads behind `asyncio.to_thread` on our event loop.

In asyncio's own pool, one step's hung calls would take every thread, and keep the process from exiting.
"""

import asyncio
import atexit
import gc
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

from orchestrator import current_attempt
from orchestrator.clock import steady
from orchestrator.worker import threads
from orchestrator.worker.threads import ThreadPool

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
        self._daemons = ThreadPool()
        self._shares: dict[object, _Share] = {}
        self._shares_lock = threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        attempt = current_attempt.current.get()
        threads.note_call(future)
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


class GuardedCoroutine(Coroutine[Any, Any, Any]):
    """Stands for a coroutine, and raises those two errors inside a group, which asyncio lets be."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        # Libraries read `cr_frame` and the like from a task's coroutine.
        return getattr(self.inner, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return self.inner.__await__()  # type: ignore[no-any-return]

    def send(self, value: Any) -> Any:
        return _resume(self.inner.send, value)

    def throw(self, *error: Any) -> Any:
        return _resume(self.inner.throw, *error)

    def close(self) -> None:
        self.inner.close()


class _Factory:
    """Leaves every task that no step creates to the factory that the loop had."""

    def __init__(self, earlier: Callable[..., Any] | None) -> None:
        self._earlier = earlier

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if current_attempt.current.get() is not None and isinstance(coroutine, Coroutine):
            coroutine = GuardedCoroutine(coroutine)
        if self._earlier is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        return self._earlier(loop, coroutine, **options)


def guard(loop: asyncio.AbstractEventLoop) -> None:
    """It stays in place after the worker, since a step's tasks may too."""
    if not isinstance(earlier := loop.get_task_factory(), _Factory):
        loop.set_task_factory(_Factory(earlier))


def _resume(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except (SystemExit, KeyboardInterrupt) as error:
        raise BaseExceptionGroup(f"A step's task raised {type(error).__name__}.", [error]) from None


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


class SharedLoop:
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


SHARED = SharedLoop()

atexit.register(SHARED.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=SHARED.renew_after_fork)


class EventLoop:
    """Borrows the caller's loop if there is one. Otherwise it uses the one that the process shares."""

    def __init__(self, borrowed: asyncio.AbstractEventLoop | None) -> None:
        self.is_used = False
        if borrowed is not None:
            guard(borrowed)
        # An async step that calls `run` holds the shared loop until that returns.
        self._is_private = borrowed is None and SHARED.is_running_here()
        self.current = Loop(borrowed) if borrowed or self._is_private else SHARED.join(self)

    def submit(self, coroutine: Coroutine[Any, Any, T], loop: Loop | None = None) -> Future[T]:
        self.is_used = True
        return (loop or self.current).submit(coroutine)

    def move(self) -> bool:
        """Leave a blocked loop for a new one, unless that could break a client. Returns whether it did."""
        if self.current.is_borrowed or self._is_private or self.current.has_clients():
            return False
        self.current = SHARED.replace(self.current, self)
        return True

    @contextmanager
    def holding(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """For a thread. One task both enters and leaves, as task groups, cancel scopes and tokens require.

        The thread sees the context variables that the manager sets, and the manager the thread's error.
        """
        inside: Future[tuple[T, Context]] = Future()
        leave: Future[tuple[Any, Any, Any]] = Future()

        async def hold() -> None:
            inside.set_result((await manager.__aenter__(), copy_context()))
            error: tuple[Any, Any, Any] = None, None, None
            try:
                error = await asyncio.wrap_future(leave)
            finally:
                await manager.__aexit__(*error)

        holder: Future[Any] = self.submit(hold())
        wait([inside, holder], return_when=FIRST_COMPLETED)
        if not inside.done():
            holder.result()
        value, variables = inside.result()
        tokens = [variable.set(held) for variable, held in variables.items()]
        raised: tuple[Any, Any, Any] = None, None, None
        try:
            yield value
        except BaseException as error:
            raised = type(error), error, error.__traceback__
            raise
        finally:
            for token in tokens:
                token.var.reset(token)
            if not leave.cancelled():
                leave.set_result(raised)
            holder.result()

    def close(self) -> None:
        self.current.users.discard(self)
        if self._is_private:
            self.current.close()
        elif self.is_used and not self.current.is_borrowed:
            self.current.unanswered = self.current.probe()
