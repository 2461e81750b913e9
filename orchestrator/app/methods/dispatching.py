"""The part of the application that shows queues, workers and breakers, and pauses a queue."""

from functools import partial

from orchestrator.app.runtime import Runtime
from orchestrator.engine.queues import set_paused
from orchestrator.limits import check_name, version_or_none
from orchestrator.projections import queues, registers, workers
from orchestrator.projections.queues import QueueStatus
from orchestrator.projections.registers import BreakerStatus
from orchestrator.projections.workers import WorkerStatus
from orchestrator.twins import awaitable


class Dispatching:
    _runtime: Runtime

    def queues(self) -> list[QueueStatus]:
        """The queues that have open tasks or settings, and those that this application's sagas name."""
        self._runtime.declare()
        declared = self._runtime.registry.queues()
        return self._runtime.read(lambda connection, _: queues.queues(connection, declared))

    def workers(self) -> list[WorkerStatus]:
        """The workers and agents that were alive within the last hour or so."""
        return self._runtime.read(lambda connection, _: workers.workers(connection))

    def breakers(self) -> list[BreakerStatus]:
        """The circuit breakers that have ever counted a failure."""
        return self._runtime.read(lambda connection, _: registers.breakers(connection))

    def pause(self, queue: str, *, expected_version: int | None = None) -> None:
        """No worker claims from the queue until `resume`. Running tasks finish, and new ones wait.

        A queue that no saga, task, setting or worker names is `NotFound`.
        """
        self._set_paused(queue, True, expected_version)

    def resume(self, queue: str, *, expected_version: int | None = None) -> None:
        """Let workers claim from a paused queue again."""
        self._set_paused(queue, False, expected_version)

    def _set_paused(self, queue: str, paused: bool, version: int | None) -> None:
        runtime, name = self._runtime, check_name(queue, "The queue's name")
        version = version_or_none(version)
        runtime.declare()
        runtime.host.require_queue(name)
        runtime.engine.commit(
            partial(set_paused, name=name, paused=paused, expected_version=version, actor=runtime.actor)
        )

    aqueues = awaitable(queues)
    aworkers = awaitable(workers)
    abreakers = awaitable(breakers)
    apause = awaitable(pause)
    aresume = awaitable(resume)
