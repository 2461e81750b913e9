"""This module watches the asyncio tasks of one attempt, to tell when all of them have come to rest.

asyncio has no public way to ask what a task is waiting for. So each task's coroutine is wrapped, and the
wrapper sees each future that the coroutine yields.
"""

import asyncio
import gc
from collections.abc import Callable, Coroutine, Generator
from types import AsyncGeneratorType, CoroutineType
from typing import Any

# A coroutine that waits in one of these modules waits for another task, and not for the outside world.
_SYNCHRONISATION_MODULES = "asyncio.locks", "asyncio.queues", "asyncio.taskgroups", "asyncio.tasks"
# A task that one of these packages runs only serves a connection, for as long as that is open.
CONNECTION_PACKAGES = "mcp", "fastmcp"
# What `async for`, and an async context manager that is a generator, await.
_GENERATOR_STEPS = "async_generator_asend", "async_generator_athrow"


class OutcomeFuture(asyncio.Future[None]):
    """A task waits on an `OutcomeFuture` for the outcome of a called step or of a wait."""


class TaskActivity:
    """A `TaskActivity` counts how often one attempt's asyncio tasks run, and notes what they wait for."""

    def __init__(self, on_step: "Callable[[TrackedCoroutine, Any], bool] | None" = None) -> None:
        # For a workflow, this is `DurableTimers.update`.
        self.on_step = on_step
        # How often any of the tasks has run, and how many of them have not ended.
        self.steps = self.tasks = 0
        # The tasks that have begun and not ended.
        self.begun: dict[TrackedCoroutine, asyncio.Task[Any] | None] = {}
        # The task that ran last has stopped to await an outcome.
        self.is_awaiting_outcome = False
        # The tasks that may be waiting for something outside the attempt.
        self.unexplained: dict[TrackedCoroutine, None] = {}

    async def wait_for_cancelled(self) -> None:
        """Waits until the other tasks that have been cancelled have ended."""
        own = asyncio.current_task()
        while tasks := [one for one in self.begun.values() if one and one is not own and one.cancelling()]:
            await asyncio.wait(tasks)

    def others_await_outside(self) -> bool:
        """Does what `awaits_outside` does, but leaves out the running task."""
        own = asyncio.current_task()
        for coroutine in list(self.unexplained):
            if self.begun[coroutine] is not own and coroutine.awaits_outside():
                return True
            del self.unexplained[coroutine]
        return False

    def count_outside(self) -> int:
        """Returns how many of the tasks `awaits_outside` is true of."""
        return sum(coroutine.awaits_outside() for coroutine in list(self.unexplained))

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
        chain = await_chain(self)
        if _is_shield(self._awaited) or _serves_connection(chain):
            return False
        innermost = next(reversed(chain), None)
        if innermost is None or innermost.cr_code is asyncio.sleep.__code__ or innermost.cr_frame is None:
            return True
        return innermost.cr_frame.f_globals.get("__name__") not in _SYNCHRONISATION_MODULES

    def _step(self, resume: Any, *arguments: Any) -> Any:
        activity = self._activity
        activity.steps, activity.is_awaiting_outcome = activity.steps + 1, False
        if self not in activity.begun:
            activity.begun[self] = asyncio.current_task()
        try:
            self._awaited = awaited = resume(*arguments)
        except BaseException:
            activity.tasks -= 1
            del activity.begun[self]
            activity.unexplained.pop(self, None)
            if activity.on_step is not None:
                activity.on_step(self, None)
            raise
        activity.is_awaiting_outcome = type(awaited) is OutcomeFuture
        awaits_timer = activity.on_step is not None and activity.on_step(self, awaited)
        if awaits_timer or activity.is_awaiting_outcome:
            activity.unexplained.pop(self, None)
        else:
            activity.unexplained[self] = None
        return awaited


def _is_shield(future: object) -> bool:
    """Returns whether `asyncio.shield` has made a future, which then only waits for another one."""
    callbacks = getattr(future, "_callbacks", None) or ()
    return any(getattr(each, "__qualname__", "").startswith("shield.<locals>") for each, _ in callbacks)


def _serves_connection(chain: "list[CoroutineType[Any, Any, Any]]") -> bool:
    modules = (str(each.cr_frame.f_globals.get("__name__")) for each in chain if each.cr_frame)
    packages = (module.partition(".")[0] for module in modules)
    return next((each for each in packages if each != "anyio"), None) in CONNECTION_PACKAGES


def await_chain(coroutine: object) -> "list[CoroutineType[Any, Any, Any]]":
    """Returns a suspended coroutine and those that it awaits, from the outermost to the innermost."""
    chain, awaited = [], coroutine.inner if isinstance(coroutine, TrackedCoroutine) else coroutine
    while True:
        if isinstance(awaited, CoroutineType):
            chain.append(awaited)
            awaited = awaited.cr_await
        elif type(awaited).__name__ in _GENERATOR_STEPS:
            # Such an object has no attribute for its async generator.
            generators = [each for each in gc.get_referents(awaited) if isinstance(each, AsyncGeneratorType)]
            awaited = generators[0].ag_await if generators else None
        else:
            return chain
