"""This module finds which asyncio task or thread a call on `ctx` comes from, and what that code is doing."""

import asyncio
import dis
import gc
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from itertools import pairwise
from types import CodeType, CoroutineType, MethodType
from typing import Any, NamedTuple, TypeVar

from orchestrator import current_attempt
from orchestrator.async_wrappers import current_task, task_or_thread
from orchestrator.worker.event_loop import GuardedCoroutine

T = TypeVar("T")


class CallOrigin(NamedTuple):
    """A `CallOrigin` names the task or thread that calls `ctx`, and the exception that it is handling."""

    flow: object
    handling: BaseException | None


class _HelperTask(NamedTuple):
    """A `_HelperTask` links an asyncio task that runs a `ctx` call to the step's code that awaits it."""

    task: object
    awaited_by: CallOrigin
    # A step that calls `app.arun` passes its context variables on to other attempts, which must ignore this.
    attempt: object


_helper: ContextVar[_HelperTask | None] = ContextVar("helper_task", default=None)


def caller() -> CallOrigin:
    """Returns the asyncio task or thread that is calling `ctx`, and the exception that it is handling.

    In a helper task that `run_shielded` created, it describes the code that awaits the helper.
    """
    helper = _helper.get()
    if helper and helper.attempt is current_attempt.current.get() and current_task() in (None, helper.task):
        return helper.awaited_by
    return CallOrigin(task_or_thread(), sys.exception())


async def run_shielded(
    work: Callable[[], Awaitable[T]], in_flight: "set[asyncio.Task[Any]]", must_finish: Callable[[], bool]
) -> T:
    """Awaits `work` in a new task, which is in the set `in_flight` while it runs.

    If the caller is cancelled and `must_finish()` is true, the cancellation is raised only after the work.
    """
    awaited_by = caller()

    async def outcome() -> tuple[Any, BaseException | None]:
        _helper.set(_HelperTask(asyncio.current_task(), awaited_by, current_attempt.current.get()))
        try:
            return await work(), None
        except BaseException as error:
            # A SystemExit that left a task would stop the event loop.
            return None, error

    in_flight.add(task := asyncio.create_task(outcome()))
    task.add_done_callback(in_flight.discard)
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


def is_in_finally(error: BaseException) -> bool:
    """Returns whether the code that is handling `error` is a `finally` block, and not an `except` block.

    Python compiles a `finally` block once for each way into it, so its instructions appear more than once.
    """
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    instructions = list(dis.get_instructions(frame.f_code))
    now = [each for each in instructions if each.offset <= frame.f_lasti][-1]
    return sum((each.opname, each.positions) == (now.opname, now.positions) for each in instructions) > 1


def is_under_asyncio_timeout(flow: object, main_flow: object) -> bool:
    """Returns whether the asyncio task `flow` is inside `asyncio.timeout` or `asyncio.wait_for`.

    asyncio keeps no list of a task's timeouts, so this searches the objects that its coroutines refer to.
    """
    if any(each.when() is not None for _, held in _await_chain(flow) for each in _entered_timeouts(held)):
        return True
    # Before Python 3.12, `wait_for` runs its argument in another task.
    chain = _await_chain(main_flow)
    return any(each is flow for code, held in chain if code is asyncio.wait_for.__code__ for each in held)


def _entered_timeouts(held: list[Any]) -> Iterator[asyncio.Timeout]:
    """Yields the timeouts that a coroutine has entered, given the objects that the coroutine refers to."""
    # `async with` keeps the bound `__aexit__`, or from Python 3.14 on the function and then its object.
    for each, following in pairwise([*held, None]):
        function, owner = (each.__func__, each.__self__) if type(each) is MethodType else (each, following)
        if function is asyncio.Timeout.__aexit__ and type(owner) is asyncio.Timeout:
            yield owner


def _await_chain(flow: object) -> Iterator[tuple[CodeType, list[Any]]]:
    """Yields the code of each suspended coroutine of a task, with the objects that it refers to."""
    awaited: object = flow.get_coro() if isinstance(flow, asyncio.Task) else None
    if isinstance(awaited, GuardedCoroutine):
        awaited = awaited.inner
    while isinstance(awaited, CoroutineType):
        yield awaited.cr_code, gc.get_referents(awaited)
        awaited = awaited.cr_await
