"""The event loop on which one worker runs async code."""

import asyncio
from collections.abc import Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, contextmanager
from contextvars import Context, copy_context
from typing import Any, TypeVar

from orchestrator.workers.guarding import guard
from orchestrator.workers.loops import SHARED, Loop

T = TypeVar("T")


class EventLoop:
    """Borrows the caller's loop if there is one. Otherwise it uses the one that the process shares."""

    def __init__(self, borrowed: asyncio.AbstractEventLoop | None) -> None:
        self.is_used = False
        if borrowed is not None:
            guard(borrowed)
        # An async step that calls `run` holds the shared loop until that returns.
        self._is_private = borrowed is None and SHARED.is_running_here()
        self.current = Loop(borrowed) if borrowed or self._is_private else SHARED.join(self)

    def submit(self, coroutine: Coroutine[Any, Any, T], loop: Loop | None = None) -> Future[T]:
        self.is_used = True
        return (loop or self.current).submit(coroutine)

    def move(self) -> bool:
        """Leave a blocked loop for a new one, unless that could break a client. Returns whether it did."""
        if self.current.is_borrowed or self._is_private or self.current.has_clients():
            return False
        self.current = SHARED.replace(self.current, self)
        return True

    @contextmanager
    def holding(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        """For a thread. One task both enters and leaves, as task groups, cancel scopes and tokens require.

        The thread sees the context variables that the manager sets, and the manager the thread's error.
        """
        inside: Future[tuple[T, Context]] = Future()
        leave: Future[tuple[Any, Any, Any]] = Future()

        async def hold() -> None:
            inside.set_result((await manager.__aenter__(), copy_context()))
            error: tuple[Any, Any, Any] = None, None, None
            try:
                error = await asyncio.wrap_future(leave)
            finally:
                await manager.__aexit__(*error)

        holder: Future[Any] = self.submit(hold())
        wait([inside, holder], return_when=FIRST_COMPLETED)
        if not inside.done():
            holder.result()
        value, variables = inside.result()
        tokens = [variable.set(held) for variable, held in variables.items()]
        raised: tuple[Any, Any, Any] = None, None, None
        try:
            yield value
        except BaseException as error:
            raised = type(error), error, error.__traceback__
            raise
        finally:
            for token in tokens:
                token.var.reset(token)
            if not leave.cancelled():
                leave.set_result(raised)
            holder.result()

    def close(self) -> None:
        self.current.users.discard(self)
        if self._is_private:
            self.current.close()
        elif self.is_used and not self.current.is_borrowed:
            self.current.unanswered = self.current.probe()
