"""Enters an application's lifespan, sync or async, once for a worker.

MERGED: Enters an application's middleware around an attempt, the first outermost.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from typing import Any

from orchestrator.errors import DefinitionError
from orchestrator.worker.event_loop import EventLoop, Loop

Middleware = Callable[[Any], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


@contextmanager
def around(
    middleware: Sequence[Middleware], ctx: object, loop: EventLoop, waits_for: Callable[[Loop | None], None]
) -> Iterator[None]:
    """In a sync step's thread. An async manager is entered and left on the worker's loop.

    `waits_for` is told that loop while the thread waits for it, and then None.
    """
    with _unswallowed() as raised, ExitStack() as stack:
        for factory in middleware:
            manager = _manager(factory, ctx)
            if isinstance(manager, AbstractContextManager):
                stack.enter_context(manager)
                continue
            waits_for(current := loop.current)
            stack.enter_context(loop.holding(manager))
            waits_for(None)
            stack.callback(waits_for, current)
        stack.push(lambda _, error, __: raised.append(error))
        yield


@asynccontextmanager
async def around_async(middleware: Sequence[Middleware], ctx: object) -> AsyncIterator[None]:
    with _unswallowed() as raised:
        async with AsyncExitStack() as stack:
            for factory in middleware:
                manager = _manager(factory, ctx)
                if isinstance(manager, AbstractAsyncContextManager):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
            stack.push(lambda _, error, __: raised.append(error))
            yield


@contextmanager
def _unswallowed() -> Iterator[list[BaseException | None]]:
    """Middleware may replace a step's error, but a step that raised has no result to record."""
    raised: list[BaseException | None] = []
    yield raised
    for error in filter(None, raised):
        raise error


def _manager(factory: Middleware, ctx: object) -> Any:
    manager: object = factory(ctx)
    if not isinstance(manager, AbstractContextManager | AbstractAsyncContextManager):
        raise DefinitionError(
            f"Middleware must return a context manager, not {type(manager).__name__}. "
            "Decorate it with @contextmanager or @asynccontextmanager."
        )
    return manager


Lifespan = Callable[[], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


def entered(lifespan: Lifespan | None, loop: EventLoop) -> AbstractContextManager[Any]:
    manager: object = nullcontext() if lifespan is None else lifespan()
    if isinstance(manager, AbstractContextManager):
        return manager
    if isinstance(manager, AbstractAsyncContextManager):
        return loop.holding(manager)
    raise DefinitionError(
        f"lifespan must return a context manager, not {type(manager).__name__}. "
        "Decorate it with @contextmanager or @asynccontextmanager."
    )
