"""A worker in a thread of its own."""

import asyncio
import threading
from concurrent.futures import Future, wait
from typing import Self

from orchestrator.aio import await_thread
from orchestrator.worker.config import Host
from orchestrator.worker.settings import Settings
from orchestrator.worker.worker import Worker


class BackgroundWorker:
    """Works from the start of a `with` or `async with` block. Its end waits for the running steps.

    Under `async with`, async steps and an async lifespan run on the caller's event loop.
    """

    def __init__(self, host: Host, settings: Settings) -> None:
        self.name = settings.name
        self._host = host
        self._settings = settings
        self._worker: Worker | None = None

    def stop(self) -> None:
        """Claim no more work. This does not wait."""
        if self._worker is not None:
            self._worker.stop()

    def __enter__(self) -> Self:
        joined = self._start(None)
        try:
            joined.result()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._done.result()

    async def __aenter__(self) -> Self:
        await await_thread(self._start(asyncio.get_running_loop()), self.stop)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await await_thread(self._done, self.stop)

    def _ended_within(self, seconds: float) -> bool:
        return bool(wait([self._done], seconds).done)

    async def _to_its_end(self) -> None:
        self._start(asyncio.get_running_loop())
        await await_thread(self._done, self.stop)

    def _start(self, loop: asyncio.AbstractEventLoop | None) -> Future[None]:
        worker = self._worker = Worker(self._host, self._settings, loop)
        joined: Future[None] = Future()
        done: Future[None] = Future()
        self._done = done

        def join() -> None:
            self._host.engine.turn()
            joined.set_result(None)

        def serve() -> None:
            try:
                worker.run(join)
            except BaseException as error:
                if not joined.done():
                    joined.set_exception(error)
                done.set_exception(error)
            else:
                done.set_result(None)

        threading.Thread(target=serve, name=f"orchestrator-worker-{self.name}", daemon=True).start()
        return joined
