"""Keeps the tasks that a step creates from ending the caller's event loop.

asyncio lets SystemExit and KeyboardInterrupt out of a task and out of the loop. Our own loop is started
again after that, but a borrowed one is not ours to start.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from orchestrator import running


class Guarded(Coroutine[Any, Any, Any]):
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
        if running.current.get() is not None and isinstance(coroutine, Coroutine):
            coroutine = Guarded(coroutine)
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
