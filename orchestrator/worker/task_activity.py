"""This module watches the asyncio tasks of one attempt, to tell when all of them have come to rest.

asyncio has no public way to ask what a task is waiting for. So each task's coroutine is wrapped, and the
wrapper sees each future that the coroutine yields.
"""

import asyncio
import gc
from collections.abc import Coroutine, Generator, Iterator
from itertools import pairwise
from types import CoroutineType, MethodType
from typing import Any

# A coroutine that waits in one of these modules waits for another task, and not for the outside world.
_SYNCHRONISATION_MODULES = "asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks"


class OutcomeFuture(asyncio.Future[None]):
    """A task waits on an `OutcomeFuture` for the outcome of a called step or of a wait."""


class TaskActivity:
    """A `TaskActivity` counts how often one attempt's asyncio tasks run, and notes what they wait for."""

    def __init__(self) -> None:
        # How often any of the tasks has run, and how many of them have not ended.
        self.steps = self.tasks = 0
        # The tasks that may be waiting for something outside the attempt.
        self.unexplained: dict[TrackedCoroutine, None] = {}

    def awaits_outside(self) -> bool:
        """Returns whether any task waits for something like a socket, a thread or an asyncio timer."""
        for coroutine in list(self.unexplained):
            if coroutine.awaits_outside():
                return True
            del self.unexplained[coroutine]
        return False


class TrackedCoroutine(Coroutine[Any, Any, Any]):
    """This wrapper of a task's coroutine reports each of the coroutine's steps to a `TaskActivity`."""

    def __init__(self, inner: Any, activity: TaskActivity) -> None:
        self.inner = inner
        self._activity = activity
        self._awaited: object = None
        activity.tasks += 1

    def __getattr__(self, name: str) -> Any:
        # Libraries read `cr_frame` and the like from a task's coroutine.
        return getattr(self.inner, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return self.inner.__await__()  # type: ignore[no-any-return]

    def send(self, value: Any) -> Any:
        return self._step(self.inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self.inner.throw, *error)

    def close(self) -> None:
        self.inner.close()

    def awaits_outside(self) -> bool:
        """Returns whether the coroutine waits for anything but an outcome or the attempt's other tasks."""
        # A task, or the future of `asyncio.gather`, is of a subclass.
        if self._awaited is not None and type(self._awaited) is not asyncio.Future:
            return False
        innermost = next(reversed(await_chain(self)), None)
        if innermost is None or innermost.cr_code is asyncio.sleep.__code__ or innermost.cr_frame is None:
            return True
        return innermost.cr_frame.f_globals.get("__name__") not in _SYNCHRONISATION_MODULES

    def _step(self, resume: Any, *arguments: Any) -> Any:
        activity = self._activity
        activity.steps += 1
        try:
            self._awaited = awaited = resume(*arguments)
        except BaseException:
            activity.tasks -= 1
            activity.unexplained.pop(self, None)
            raise
        if type(awaited) is OutcomeFuture:
            activity.unexplained.pop(self, None)
        else:
            activity.unexplained[self] = None
        return awaited


def await_chain(coroutine: object) -> "list[CoroutineType[Any, Any, Any]]":
    """Returns a suspended coroutine and those that it awaits, from the outermost to the innermost."""
    chain, awaited = [], coroutine.inner if isinstance(coroutine, TrackedCoroutine) else coroutine
    while isinstance(awaited, CoroutineType):
        chain.append(awaited)
        awaited = awaited.cr_await
    return chain


def has_asyncio_timeout(task: object) -> bool:
    """Returns whether a suspended task is inside `asyncio.timeout`, or in an asyncio wait with a timeout.

    asyncio keeps no list of a task's timeouts, so this searches the objects that its coroutines refer to.
    """
    for coroutine in await_chain(task.get_coro()) if isinstance(task, asyncio.Task) else ():
        held, frame = gc.get_referents(coroutine), coroutine.cr_frame
        if any(each.when() is not None for each in _entered_timeouts(held)):
            return True
        is_wait = frame is not None and frame.f_globals.get("__name__") == "asyncio.tasks"
        if (
            is_wait
            and coroutine.cr_code is not asyncio.sleep.__code__
            and asyncio.TimerHandle in map(type, held)
        ):
            return True
    return False


def _entered_timeouts(held: list[Any]) -> Iterator[asyncio.Timeout]:
    """Yields the timeouts that a coroutine has entered, given the objects that the coroutine refers to."""
    # `async with` keeps the bound `__aexit__`, or from Python 3.14 on the function and then its object.
    for each, following in pairwise([*held, None]):
        function, owner = (each.__func__, each.__self__) if type(each) is MethodType else (each, following)
        if function is asyncio.Timeout.__aexit__ and type(owner) is asyncio.Timeout:
            yield owner
