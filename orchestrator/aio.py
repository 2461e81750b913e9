"""Where the awaitable twins come from. Each method is written once, as blocking code or as a generator."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from sqlalchemy.util import greenlet_spawn

from orchestrator import current_attempt
from orchestrator.clock import steady
from orchestrator.deadlines import Timeout
from orchestrator.errors import WaitTimeout

P = ParamSpec("P")
T = TypeVar("T")

# Blocking code that yields wherever it would wait: a future, and for how many seconds at most.
Waiting = Generator[tuple[Future[Any], float | None], None, T]

_POLL_S = 0.001, 0.1


def awaitable(method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """For a short call: it runs in a thread, or in its async `session`, and the event loop goes on."""

    @wraps(method)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        if run_sync := getattr(kwargs.get("session"), "run_sync", None):
            call: Callable[..., T] = method
            return await run_sync(lambda inner: call(*args, **kwargs | {"session": inner}))  # type: ignore[no-any-return]
        if is_async_session(kwargs.get("session")):
            return await greenlet_spawn(partial(method, *args, **kwargs))
        work, attempt = partial(asyncio.to_thread, method, *args, **kwargs), current_attempt.current.get()
        return await (work() if attempt is None else attempt._see_through(work))

    twin.__name__ = f"a{method.__name__}"
    twin.__qualname__ = method.__qualname__.removesuffix(method.__name__) + twin.__name__
    return twin


def is_async_session(session: object) -> bool:
    """Whether it is one of SQLAlchemy's async kinds, or an async connection of psycopg's."""
    return hasattr(session, "run_sync") or inspect.iscoroutinefunction(getattr(session, "commit", None))


def block_on(waiting: Waiting[T]) -> T:
    try:
        while not isinstance(pause := _advance(waiting), StopIteration):
            with suppress(TimeoutError):
                pause[0].result(_bounded(pause[1]))
    finally:
        waiting.close()
    return pause.value  # type: ignore[no-any-return]


async def await_on(waiting: Waiting[T]) -> T:
    """No thread is held during a wait, so any number may wait at once."""
    while not isinstance(pause := await asyncio.to_thread(_advance, waiting), StopIteration):
        try:
            await asyncio.wait([asyncio.wrap_future(pause[0])], timeout=pause[1])
        except BaseException:
            waiting.close()
            raise
    return pause.value  # type: ignore[no-any-return]


async def await_thread(done: Future[T], stop: Callable[[], None]) -> T:
    """For a worker in a thread of its own. A cancel stops it gracefully: its steps may need this loop."""
    finished = asyncio.wrap_future(done)
    try:
        return await asyncio.shield(finished)
    except asyncio.CancelledError:
        stop()
        with suppress(Exception):
            await asyncio.shield(finished)
        raise


def _advance(waiting: Waiting[T]) -> tuple[Future[Any], float | None] | StopIteration:
    try:
        return next(waiting)
    except StopIteration as end:
        return end


def _bounded(timeout_s: float | None) -> float | None:
    return None if timeout_s is None else min(timeout_s, threading.TIMEOUT_MAX)


def polling(look: Callable[[], T | None], timeout_s: float | None, missed: Callable[[], str]) -> Waiting[T]:
    """Until `look` gives something: often at first, and less often as the wait goes on."""
    began, limit = steady(), Timeout(timeout_s)
    while (found := limit.read(look)) is None:
        if (left_s := limit.left_s()) == 0:
            raise WaitTimeout(limit.read(missed))
        pause_s = min(max((steady() - began) / 10, _POLL_S[0]), _POLL_S[1])
        yield Future(), pause_s if left_s is None else min(pause_s, left_s)
    return found
