"""This module finds the asyncio timers that a task depends on, and makes those of a workflow durable.

Such a timer is an `asyncio.sleep`, an `asyncio.timeout`, or the timeout of `asyncio.wait` or `wait_for`.
asyncio keeps no list of a task's timers, so they are found among the objects that its coroutines refer to.
"""

import asyncio
import dis
import gc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import count, pairwise
from types import CellType, CodeType, CoroutineType, MethodType
from typing import Any, NamedTuple

from orchestrator.worker.task_activity import CONNECTION_PACKAGES, TrackedCoroutine, await_chain

# The name of the sleep that stands for a timer is this and a number. This is a stored format.
TIMER_PREFIX = "asyncio timer "
# The timers of these packages stay as they are, since how many they set depends on the speed of their I/O.
# An integration adds its framework's package.
PACKAGES_WITH_REAL_TIMERS = {"orchestrator", *CONNECTION_PACKAGES}


class _KnownCode(NamedTuple):
    """A `_KnownCode` says where a coroutine function is from, and whether it can have entered a timeout."""

    code: CodeType
    module: str
    package: str
    has_async_with: bool


# `async with` begins with the first of these, and from Python 3.14 on with the second.
_ENTERING_OPCODES = "BEFORE_ASYNC_WITH", "LOAD_SPECIAL"
_MAX_KNOWN_CODE = 10_000
# This is by the id of each code object, since hashing one is slow.
_known_code: dict[int, _KnownCode] = {}


class _Timer(NamedTuple):
    """A `_Timer` is an entered `asyncio.Timeout` or a timer's handle, with the coroutine that holds it."""

    source: Any
    holder: "CoroutineType[Any, Any, Any]"
    # The engine's own code has set it, or a library whose timers are not made durable.
    is_internal: bool

    @property
    def is_running(self) -> bool:
        if type(self.source) is asyncio.Timeout:
            return self.source.when() is not None and not self.source.expired()
        return not self.source.cancelled()


def has_asyncio_timeout(task: object) -> bool:
    """Returns whether a suspended task is inside `asyncio.timeout`, or in an asyncio wait with a timeout."""
    timers = _timers_of(task.get_coro()) if isinstance(task, asyncio.Task) else ()
    return any(each.is_running and each.holder.cr_code is not asyncio.sleep.__code__ for each in timers)


class DurableTimers:
    """`DurableTimers` replaces each asyncio timer of one pass of a workflow with a recorded sleep.

    The timer then survives a restart, and fires at the same point in every pass. `sleep` waits under a name.
    `is_in_checkpoint` tells whether the running code is a checkpoint's, whose timers stay as they are.
    """

    def __init__(
        self, sleep: Callable[[str, float], Awaitable[None]], is_in_checkpoint: Callable[[], bool]
    ) -> None:
        self._sleep, self._is_in_checkpoint = sleep, is_in_checkpoint
        self._numbers = count(1)
        # For each coroutine, by the id of each replaced timer: that timer, and the task that sleeps for it.
        self._replaced: dict[TrackedCoroutine, dict[int, tuple[object, asyncio.Task[None]]]] = {}

    def update(self, coroutine: TrackedCoroutine, awaited: Any) -> bool:
        """Replaces the new timers of a coroutine that has just yielded or ended, and ends those it has left.

        Returns whether the future that the coroutine awaits is one that a replaced timer will complete.
        """
        before, now, is_explained = self._replaced.pop(coroutine, {}), {}, False
        if not before and self._is_in_checkpoint():
            return False
        for timer in _timers_of(coroutine):
            key = id(timer.source)
            # A replaced timer is running again if it has fired, or if the workflow has rescheduled it.
            is_new = timer.is_running and not (key in before and before[key][1].done())
            if is_new and not (timer.is_internal or self._is_in_checkpoint()):
                now[key] = timer.source, self._replace(timer, awaited)
            elif key in before:
                now[key] = before.pop(key)
            is_explained |= key in now and type(timer.source) is not asyncio.Timeout
        for _, task in before.values():
            task.cancel()
        if now:
            self._replaced[coroutine] = now
        return is_explained

    def _replace(self, timer: _Timer, awaited: Any) -> "asyncio.Task[None]":
        loop, source = asyncio.get_running_loop(), timer.source
        name, seconds = f"{TIMER_PREFIX}{next(self._numbers)}", round(source.when() - loop.time(), 3)
        if is_timeout := type(source) is asyncio.Timeout:
            source.reschedule(None)
        else:
            source.cancel()
        # These are parameters of `asyncio.sleep` and `asyncio.wait`. They give the duration exactly.
        given = timer.holder.cr_frame.f_locals if timer.holder.cr_frame and not is_timeout else {}
        result, seconds = given.get("result"), given.get("delay", given.get("timeout", seconds))

        async def sleep_and_fire() -> None:
            await self._sleep(name, seconds)
            if is_timeout:
                # The block may just have been left.
                with suppress(RuntimeError):
                    source.reschedule(loop.time())
            elif not awaited.done():
                awaited.set_result(result)

        task = loop.create_task(sleep_and_fire())
        if not is_timeout:
            # If the pass ends first, nothing else would ever wake the task that awaits the timer.
            task.add_done_callback(lambda _: awaited.cancel())
        return task


def _timers_of(coroutine: object) -> Iterator[_Timer]:
    """Yields the timers of a suspended coroutine and of those that it awaits, from the outermost inwards."""
    is_internal = False
    for each in await_chain(coroutine):
        code, frame = each.cr_code, each.cr_frame
        if (known := _known_code.get(id(code))) is None or known.code is not code:
            known = _describe(code, str(frame.f_globals.get("__name__")) if frame else "")
        _, module, package, has_async_with = known
        if module != "asyncio.tasks" and package != "anyio":
            is_internal = package in PACKAGES_WITH_REAL_TIMERS
            if is_internal:
                continue
        if not (has_async_with or module == "asyncio.tasks"):
            continue
        held = gc.get_referents(each)
        yield from (_Timer(timeout, each, is_internal) for timeout in _entered_timeouts(held))
        if module == "asyncio.tasks":
            held += gc.get_referents(*(one for one in held if type(one) is CellType))
            # Other event loops have handles of their own type.
            handles = (one for one in held if hasattr(type(one), "when") and hasattr(type(one), "cancel"))
            yield from (_Timer(handle, each, is_internal) for handle in handles)


def _describe(code: CodeType, module: str) -> _KnownCode:
    """Notes what `_timers_of` needs of a coroutine's code, which it looks at whenever a task yields."""
    has_async_with = any(each.opname in _ENTERING_OPCODES for each in dis.get_instructions(code))
    known = _KnownCode(code, module, module.partition(".")[0], has_async_with)
    if len(_known_code) >= _MAX_KNOWN_CODE:
        _known_code.clear()
    if module:
        _known_code[id(code)] = known
    return known


def _entered_timeouts(held: list[Any]) -> Iterator[asyncio.Timeout]:
    """Yields the timeouts that a coroutine has entered, given the objects that the coroutine refers to."""
    # `async with` keeps the bound `__aexit__`, or from Python 3.14 on the function and then its object.
    for each, following in pairwise([*held, None]):
        function, owner = (each.__func__, each.__self__) if type(each) is MethodType else (each, following)
        if function is asyncio.Timeout.__aexit__ and type(owner) is asyncio.Timeout:
            yield owner
