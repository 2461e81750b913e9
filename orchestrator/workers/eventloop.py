"""The one event loop that a worker's async steps share."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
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
