"""The one event loop that a worker's async steps share."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import Context, copy_context
from typing import Any, TypeVar

from orchestrator.clock import steady

T = TypeVar("T")

_SHUTDOWN_S = 2.0


class EventLoop:
    """Borrows the caller's loop if there is one. Otherwise it starts its own when first needed."""

    def __init__(self, borrowed: asyncio.AbstractEventLoop | None) -> None:
        self._loop = borrowed
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                # So that `asyncio.sleep` still ends while freezegun holds the clock.
                self._loop.time = steady  # type: ignore[method-assign]
                self._thread = threading.Thread(
                    target=_serve, args=(self._loop,), name="orchestrator-async", daemon=True
                )
                self._thread.start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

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
        if self._loop is not None and self._thread is not None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._loop.stop)
            # A step that blocks the loop must not keep the worker from ending.
            self._thread.join(_SHUTDOWN_S)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # On its way out, the runner cancels what is left and closes async generators.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
