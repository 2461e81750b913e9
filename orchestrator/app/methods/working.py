"""The part of the application that runs steps, or hands them to an outside agent."""

import asyncio
from collections.abc import Iterable
from typing import Any, Unpack

from orchestrator import running
from orchestrator.app import claim, starting
from orchestrator.app.background import BackgroundWorker
from orchestrator.app.claim import Claim
from orchestrator.app.methods.launching import Launching
from orchestrator.app.run import Run
from orchestrator.app.starting import Entry
from orchestrator.durations import Duration
from orchestrator.saga.saga import Saga
from orchestrator.twins import awaitable
from orchestrator.workers.settings import WorkOptions, for_agent, for_drain, for_one_run, settings_from
from orchestrator.workers.signals import stopping_on_signals
from orchestrator.workers.worker import Worker


class Working(Launching):
    def run(self, saga: Saga | str, input: Any = None, *, id: str | None = None) -> Run:
        """Start a run, and work here on that run alone, until it ends or needs somebody else."""
        prepared = self._prepared(saga, input, id)
        if running.current.get() is None:
            Worker(self._runtime.host, for_one_run(*prepared.ids)).run(join=prepared.start)
        else:
            # In a step, only the start tells the run's id.
            Worker(self._runtime.host, for_one_run(*prepared.start())).run()
        return Run(self._runtime, *prepared.ids)

    async def arun(self, saga: Saga | str, input: Any = None, *, id: str | None = None) -> Run:
        """The awaitable twin of `run`. Async steps run on the caller's event loop."""
        run = Run(self._runtime, *await asyncio.to_thread(lambda: self._prepared(saga, input, id).start()))
        await BackgroundWorker(self._runtime.host, for_one_run(run.id))._to_its_end()
        return run

    def work(self, **options: Unpack[WorkOptions]) -> None:
        """Be a worker, until SIGTERM or Ctrl-C, either of which lets the running steps finish.

        `until_idle`: return once all that is left waits for a person, a signal, or code that it lacks.
        `concurrency` defaults to 32, `queues` to all, and `name` to the host and process.
        `lease` defaults to `ORCHESTRATOR_LEASE`, then 15 seconds, and `tags` to `ORCHESTRATOR_TAGS`.
        """
        worker = Worker(self._runtime.host, settings_from(**options))
        with stopping_on_signals(worker.stop):
            worker.run()

    async def awork(self, **options: Unpack[WorkOptions]) -> None:
        """The awaitable twin of `work`, on the caller's event loop. Cancelling it stops the worker."""
        await self.worker(**options)._to_its_end()

    def worker(self, **options: Unpack[WorkOptions]) -> BackgroundWorker:
        """`work` in the background, for the length of a `with` or `async with` block."""
        return BackgroundWorker(self._runtime.host, settings_from(**options))

    def drain(self) -> None:
        """For tests: run all that is due now, one task at a time, and return. It waits for no timer."""
        Worker(self._runtime.host, for_drain()).run()

    async def adrain(self) -> None:
        """The awaitable twin of `drain`. Async steps run on the caller's event loop."""
        await BackgroundWorker(self._runtime.host, for_drain())._to_its_end()

    def claim(
        self, queue: str = "default", *, worker: str, lease: Duration = 30, tags: Iterable[str] = ()
    ) -> Claim | None:
        """Take the best ready lone task or remote step of this queue, after expiring what is overdue."""
        return claim.take(self._runtime, for_agent(worker, queue, lease, tags))

    def _prepared(self, saga: Saga | str, input: Any, id: str | None) -> starting.Prepared:
        program, entry = self._runtime.registry.find(saga), Entry(input, id, "The input")
        return starting.with_any_delay(starting.prepare(self._runtime, program, [entry]))

    aworker = worker
    aclaim = awaitable(claim)
