"""Where a call on `ctx` comes from: which task or thread, and whether that is handling an error."""

import asyncio
import dis
import gc
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from itertools import pairwise
from types import CodeType, CoroutineType, MethodType
from typing import Any, NamedTuple, TypeVar

from orchestrator.worker.event_loop import GuardedCoroutine

T = TypeVar("T")


class CallOrigin(NamedTuple):
    flow: object
    handling: BaseException | None


# The task that does an awaited call's work, and the caller that awaits it.
_proxy: ContextVar[tuple[object, CallOrigin] | None] = ContextVar("proxy", default=None)


def current_task() -> "asyncio.Task[Any] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def caller() -> CallOrigin:
    task, proxy = current_task(), _proxy.get()
    if proxy is not None and task in (None, proxy[0]):
        return proxy[1]
    return CallOrigin(task or threading.current_thread(), sys.exception())


def caller_here() -> CallOrigin:
    """As a step begins. It may have inherited the variables of a step that called `run`."""
    if _proxy.get() is not None:
        _proxy.set(None)
    return caller()


def is_in_finally(error: BaseException) -> bool:
    """Of the code that handles it. Python compiles a `finally` block once for each way into it."""
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    steps = list(dis.get_instructions(frame.f_code))
    now = [each for each in steps if each.offset <= frame.f_lasti][-1]
    return sum((each.opname, each.positions) == (now.opname, now.positions) for each in steps) > 1


async def see_through(
    work: Callable[[], Awaitable[T]], under_way: "set[asyncio.Task[Any]]", must_finish: Callable[[], bool]
) -> T:
    """In a task of its own, so that a cancel can be put off until the work is done, if it `must_finish`."""
    awaiting = caller()

    async def outcome() -> tuple[Any, BaseException | None]:
        _proxy.set((asyncio.current_task(), awaiting))
        try:
            return await work(), None
        except BaseException as error:
            # A SystemExit that left a task would stop the event loop.
            return None, error

    under_way.add(task := asyncio.create_task(outcome()))
    task.add_done_callback(under_way.discard)
    cancel = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancel = error
            if not must_finish():
                task.cancel()
    value, failure = (None, cancel) if cancel else task.result()
    if failure is not None:
        raise failure
    return value  # type: ignore[return-value]


def is_under_asyncio_timeout(flow: object, main: object) -> bool:
    """asyncio keeps no list of a task's timeouts, so this looks at what its suspended coroutines hold."""
    if any(each.when() is not None for _, held in _stack(flow) for each in _entered_timeouts(held)):
        return True
    # Before Python 3.12, `wait_for` runs what it is given in another task.
    limited = (each for code, held in _stack(main) if code is asyncio.wait_for.__code__ for each in held)
    return any(each is flow for each in limited)


def _entered_timeouts(held: list[Any]) -> Iterator[asyncio.Timeout]:
    """`async with` holds the bound `__aexit__`, and from Python 3.14 on the function and then its object."""
    for each, following in pairwise([*held, None]):
        function, owner = (each.__func__, each.__self__) if type(each) is MethodType else (each, following)
        if function is asyncio.Timeout.__aexit__ and type(owner) is asyncio.Timeout:
            yield owner


def _stack(flow: object) -> Iterator[tuple[CodeType, list[Any]]]:
    awaited: object = flow.get_coro() if isinstance(flow, asyncio.Task) else None
    if isinstance(awaited, GuardedCoroutine):
        awaited = awaited.inner
    while isinstance(awaited, CoroutineType):
        yield awaited.cr_code, gc.get_referents(awaited)
        awaited = awaited.cr_await
