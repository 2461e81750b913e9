"""Enters an application's lifespan, sync or async, once for a worker."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any

from orchestrator.errors import DefinitionError
from orchestrator.workers.eventloop import EventLoop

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
