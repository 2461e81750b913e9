"""This module finds which asyncio task or thread a call on `ctx` comes from, and what that code is doing."""

import asyncio
import dis
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import lru_cache
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from orchestrator import current_attempt
from orchestrator.async_wrappers import current_task, task_or_thread

T = TypeVar("T")

_LIBRARY_PACKAGES = "orchestrator", "asyncio", "concurrent", "contextlib", "sqlalchemy", "threading"


class CallOrigin(NamedTuple):
    """A `CallOrigin` names the task or thread that calls `ctx`, and the exception that it is handling."""

    flow: object
    handling: BaseException | None
    # Where the call is in the user's code. It is noted only while the function is being replayed.
    line: str = ""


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


def handling() -> BaseException | None:
    """Returns `caller().handling`, which is quicker to find alone."""
    return sys.exception() if _helper.get() is None else caller().handling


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


async def finish_in_thread(work: Callable[[], T]) -> T:
    """Runs `work` in a thread. If the caller is cancelled, the cancellation is raised only after the work."""
    running, cancel = asyncio.get_running_loop().run_in_executor(None, copy_context().run, work), None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancel = error
    if cancel is not None:
        # This keeps asyncio from logging an error that the cancellation replaces.
        running.exception()
        raise cancel
    return running.result()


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


def user_line() -> str:
    """Returns the file and the line of the user's code that is calling `ctx`, or "" if that is unknown."""
    if (helper := _helper.get()) and helper.awaited_by.line:
        return helper.awaited_by.line
    frame = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def use_of_result() -> str:
    """Returns the name of the instruction with which the user's code uses the result of its current call."""
    frame = _user_frame()
    return "" if frame is None else _instruction_after_call(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=4_096)
def _instruction_after_call(code: CodeType, offset: int) -> str:
    instructions = list(dis.get_instructions(code))
    index = sum(each.offset <= offset for each in instructions) - 1
    # Python 3.11 may make the call in the instruction before `CALL`.
    index += instructions[index].opname == "PRECALL"
    return instructions[index + 1].opname if instructions[index].opname in ("CALL", "CALL_KW") else ""


def _user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_users(frame):
        frame = frame.f_back
    return frame


def last_user_line(error: BaseException) -> str:
    """Returns the file and the line of the user's code that raised an error, or "" if there is none."""
    lines = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in walk_tb(error.__traceback__)
        if _is_users(frame)
    ]
    return lines[-1] if lines else ""


def first_line_of(fn: Callable[..., Any]) -> str:
    """Returns the file and the line at which a user's function begins, or "" if that is unknown."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARY_PACKAGES


@contextmanager
def on_behalf_of(origin: CallOrigin) -> Iterator[None]:
    """Makes `caller` describe `origin`, in the running asyncio task and in its greenlets."""
    token = _helper.set(_HelperTask(asyncio.current_task(), origin, current_attempt.current.get()))
    try:
        yield
    finally:
        _helper.reset(token)
