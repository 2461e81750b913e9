"""This module runs a worker in a background thread of the user's own program."""

import asyncio
import threading
from concurrent.futures import Future, wait
from typing import Self

from orchestrator.async_wrappers import await_thread
from orchestrator.worker.config import AppConfig
from orchestrator.worker.settings import WorkerSettings
from orchestrator.worker.worker import Worker


class BackgroundWorker:
    """A `BackgroundWorker` runs a worker in a thread for the length of a `with` or `async with` block.

    Leaving the block stops the worker and waits for its running steps. Under `async with`, async steps and an
    async `lifespan` (the application's set-up and clean-up code) run on the caller's event loop.
    """

    def __init__(self, config: AppConfig, settings: WorkerSettings) -> None:
        self.name = settings.name
        self._config = config
        self._settings = settings
        self._worker: Worker | None = None

    def stop(self) -> None:
        """Tells the worker to claim no more tasks, and returns without waiting for the running steps."""
        if self._worker is not None:
            self._worker.stop()

    def __enter__(self) -> Self:
        started = self._start(None)
        try:
            started.result()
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
        """Waits up to `seconds` for the worker to end, and returns whether it has."""
        return bool(wait([self._done], seconds).done)

    async def _run_to_end(self) -> None:
        """Starts the worker with the caller's event loop, and waits until it ends by itself."""
        self._start(asyncio.get_running_loop())
        await await_thread(self._done, self.stop)

    def _start(self, loop: asyncio.AbstractEventLoop | None) -> Future[None]:
        """Starts the worker's thread, and returns a future that is done after its first poll for tasks."""
        worker = self._worker = Worker(self._config, self._settings, loop)
        started: Future[None] = Future()
        done: Future[None] = Future()
        self._done = done

        def first_poll() -> None:
            self._config.engine.run_hooks()
            started.set_result(None)

        def serve() -> None:
            try:
                worker.run(first_poll)
            except BaseException as error:
                if not started.done():
                    started.set_exception(error)
                done.set_exception(error)
            else:
                done.set_result(None)

        threading.Thread(target=serve, name=f"orchestrator-worker-{self.name}", daemon=True).start()
        return started
