"""Enters an application's lifespan, sync or async, once for a worker."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from typing import Any

from orchestrator.errors import DefinitionError
from orchestrator.workers.eventloop import EventLoop

Lifespan = Callable[[], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


def entered(lifespan: Lifespan | None, loop: EventLoop) -> AbstractContextManager[Any]:
    manager: object = nullcontext() if lifespan is None else lifespan()
    if isinstance(manager, AbstractContextManager):
        return manager
    if isinstance(manager, AbstractAsyncContextManager):
        return _on_loop(manager, loop)
    raise DefinitionError(
        f"lifespan must return a context manager, not {type(manager).__name__}. "
        "Decorate it with @contextmanager or @asynccontextmanager."
    )


@contextmanager
def _on_loop(manager: AbstractAsyncContextManager[Any], loop: EventLoop) -> Iterator[Any]:
    """One task both enters and leaves, as task groups and cancel scopes require."""
    inside: Future[Any] = Future()
    leave: Future[None] = Future()

    async def hold() -> None:
        async with manager as deps:
            inside.set_result(deps)
            await asyncio.wrap_future(leave)

    holder = loop.submit(hold())
    try:
        wait([inside, holder], return_when=FIRST_COMPLETED)
        if not inside.done():
            holder.result()
        yield inside.result()
    finally:
        if not leave.cancelled():
            leave.set_result(None)
        holder.result()
