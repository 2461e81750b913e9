"""This module makes the async counterparts of blocking methods, so that each method is written only once.

A short method is plain blocking code, which `awaitable` moves to a thread, or runs on the event loop in a
greenlet. A method that waits is a generator, which `block_on` runs for blocking callers and `await_on` for
async callers.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from greenlet import getcurrent
from sqlalchemy.util import await_, greenlet_spawn

from orchestrator import current_attempt
from orchestrator.clock import steady
from orchestrator.errors import WaitTimeout
from orchestrator.read_timeouts import Timeout

P = ParamSpec("P")
T = TypeVar("T")

# Blocking code that yields wherever it would wait. It yields a future, and the most seconds to wait for it.
Waiting = Generator[tuple[Future[Any], float | None], None, T]

_SHORTEST_POLL_S = 0.001
_LONGEST_POLL_S = 0.1


# The greenlet in which a blocking method is running on the event loop.
_greenlet_on_loop: ContextVar[object] = ContextVar("greenlet_on_loop", default=None)


def awaitable(method: Callable[P, T], *, on_loop: bool = False) -> Callable[P, Coroutine[Any, Any, T]]:
    """Returns the async version of a short blocking method.

    That version runs the method in a thread. If the method is given an async database session as `session`,
    it runs on that session's event loop instead, in a greenlet.

    Pass `on_loop` for a method that blocks only in the group commit and through `off_event_loop`. Outside a
    step it too runs in a greenlet, so that no pool of threads limits the number of callers.
    """

    @wraps(method)
    async def counterpart(*args: P.args, **kwargs: P.kwargs) -> T:
        if run_sync := getattr(kwargs.get("session"), "run_sync", None):
            call: Callable[..., T] = method
            return await run_sync(lambda inner: call(*args, **kwargs | {"session": inner}))  # type: ignore[no-any-return]
        if is_async_session(kwargs.get("session")):
            return await greenlet_spawn(partial(method, *args, **kwargs))
        attempt = current_attempt.current.get()
        if on_loop and attempt is None and kwargs.get("session") is None:
            return await run_on_loop(partial(method, *args, **kwargs))
        work = partial(asyncio.to_thread, method, *args, **kwargs)
        return await (work() if attempt is None else attempt._run_shielded(work))

    counterpart.__name__ = f"a{method.__name__}"
    counterpart.__qualname__ = method.__qualname__.removesuffix(method.__name__) + counterpart.__name__
    return counterpart


async def run_on_loop(call: Callable[[], T]) -> T:
    """Runs a blocking function on the event loop, in a greenlet. It must await wherever it would block."""
    return await greenlet_spawn(_run_on_loop, call)


def is_on_event_loop() -> bool:
    """Returns whether the caller is a blocking method that runs on the event loop, and so must not block."""
    running = _greenlet_on_loop.get()
    return running is not None and running is getcurrent()


def off_event_loop(blocking: Callable[[], T]) -> T:
    """Calls a blocking function. If the caller runs on the event loop, a thread makes the call."""
    return await_(asyncio.to_thread(blocking)) if is_on_event_loop() else blocking()


def sleep(seconds: float) -> None:
    """Pauses a blocking method that runs on the event loop, and lets the loop do other work meanwhile."""
    await_(asyncio.sleep(seconds))


def is_async_session(session: object) -> bool:
    """Returns whether `session` is an async session or connection of SQLAlchemy or psycopg."""
    return hasattr(session, "run_sync") or inspect.iscoroutinefunction(getattr(session, "commit", None))


def current_task() -> "asyncio.Task[Any] | None":
    """Returns the running asyncio task, or None if there is no task or no event loop in this thread."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def task_or_thread() -> object:
    """Returns the running asyncio task, or else the current thread."""
    return current_task() or threading.current_thread()


def block_on(waiting: Waiting[T]) -> T:
    """Runs a generator that yields futures, blocks this thread on each future, and returns the result."""
    try:
        while not isinstance(pause := _advance(waiting), StopIteration):
            future, timeout_s = pause
            with suppress(TimeoutError):
                future.result(None if timeout_s is None else min(timeout_s, threading.TIMEOUT_MAX))
    finally:
        waiting.close()
    return pause.value  # type: ignore[no-any-return]


async def await_on(waiting: Waiting[T]) -> T:
    """Runs a generator that yields futures to wait for, from async code, and returns its result.

    No thread is occupied during a wait, so any number of callers may wait at once.
    """
    while not isinstance(pause := await asyncio.to_thread(_advance, waiting), StopIteration):
        future, timeout_s = pause
        try:
            await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout_s)
        except BaseException:
            waiting.close()
            raise
    return pause.value  # type: ignore[no-any-return]


async def await_thread(done: Future[T], stop: Callable[[], None]) -> T:
    """Awaits the future `done` of a worker that runs in another thread.

    If the caller is cancelled, this calls `stop` and still waits for `done`, because the worker's running
    steps may need the caller's event loop to finish.
    """
    finished = asyncio.wrap_future(done)
    try:
        return await asyncio.shield(finished)
    except asyncio.CancelledError:
        stop()
        with suppress(Exception):
            await asyncio.shield(finished)
        raise


def polling(
    query: Callable[[], T | None], timeout_s: float | None, timeout_message: Callable[[], str]
) -> Waiting[T]:
    """Calls `query` at growing intervals until it returns a value. Raises `WaitTimeout` after `timeout_s`."""
    began, limit = steady(), Timeout(timeout_s)
    while (found := limit.read(query)) is None:
        if (left_s := limit.left_s()) == 0:
            raise WaitTimeout(limit.read(timeout_message))
        pause_s = min(max((steady() - began) / 10, _SHORTEST_POLL_S), _LONGEST_POLL_S)
        yield Future(), pause_s if left_s is None else min(pause_s, left_s)
    return found


def _run_on_loop(call: Callable[[], T]) -> T:
    token = _greenlet_on_loop.set(getcurrent())
    try:
        return call()
    finally:
        _greenlet_on_loop.reset(token)


def _advance(waiting: Waiting[T]) -> tuple[Future[Any], float | None] | StopIteration:
    """Runs a generator up to its next wait, and returns the future and the timeout that it yields.

    At the generator's end, `StopIteration` is returned instead of raised, since a future cannot carry it.
    """
    try:
        return next(waiting)
    except StopIteration as end:
        return end
