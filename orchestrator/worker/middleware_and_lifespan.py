"""This module enters an application's context managers: its middleware and its lifespan.

Middleware wraps each attempt, with the first in the list outermost. The lifespan wraps a worker's whole life.
Either may be sync or async.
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
Lifespan = Callable[[], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


@contextmanager
def around(
    middleware: Sequence[Middleware], ctx: object, loop: EventLoop, set_loop: Callable[[Loop | None], None]
) -> Iterator[None]:
    """Enters the middleware in a sync step's thread. Async middleware is entered and exited on `loop`.

    `set_loop` tells the worker when a blocked loop would hold up this step. It is called with the event loop
    whenever the thread begins to wait for that loop, and with None when the step's own code can run.
    """
    with _reraising() as raised, ExitStack() as stack:
        for factory in middleware:
            manager = _require_manager(factory(ctx), "Middleware")
            if isinstance(manager, AbstractContextManager):
                stack.enter_context(manager)
                continue
            set_loop(current := loop.current)
            stack.enter_context(loop.enter_async(manager))
            set_loop(None)
            stack.callback(set_loop, current)
        stack.push(lambda _, error, __: raised.append(error))
        yield


@asynccontextmanager
async def around_async(middleware: Sequence[Middleware], ctx: object) -> AsyncIterator[None]:
    """Enters the middleware around an async step."""
    with _reraising() as raised:
        async with AsyncExitStack() as stack:
            for factory in middleware:
                manager = _require_manager(factory(ctx), "Middleware")
                if isinstance(manager, AbstractAsyncContextManager):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
            stack.push(lambda _, error, __: raised.append(error))
            yield


@contextmanager
def _reraising() -> Iterator[list[BaseException | None]]:
    """Raises a step's error again if middleware has swallowed it. The caller puts the error in the list.

    Middleware may replace a step's error, but a step that raised has no result to record.
    """
    raised: list[BaseException | None] = []
    yield raised
    for error in filter(None, raised):
        raise error


def open_lifespan(lifespan: Lifespan | None, loop: EventLoop) -> AbstractContextManager[Any]:
    """Returns the application's lifespan (its set-up and clean-up for a worker) as a sync context manager.

    An async lifespan runs on `loop`.
    """
    manager = nullcontext() if lifespan is None else _require_manager(lifespan(), "lifespan")
    return manager if isinstance(manager, AbstractContextManager) else loop.enter_async(manager)


def _require_manager(manager: object, what: str) -> Any:
    if not isinstance(manager, AbstractContextManager | AbstractAsyncContextManager):
        raise DefinitionError(
            f"{what} must return a context manager, not {type(manager).__name__}. "
            "Decorate it with @contextmanager or @asynccontextmanager."
        )
    return manager
