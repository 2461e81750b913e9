"""This module defines the configuration that a worker gets, and the services that its attempts share."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

from orchestrator.engine.group_commit import Engine
from orchestrator.errors import NotFound, did_you_mean
from orchestrator.observability.error_text import Redactor
from orchestrator.queries import queues
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.registry import Registry
from orchestrator.saga.view import View
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, WorkerReport
from orchestrator.store.archive_and_artifacts import Storage
from orchestrator.store.connection import Connection
from orchestrator.thread_pool import ThreadPool
from orchestrator.worker.chunk_timer import ChunkTimer
from orchestrator.worker.event_loop import EventLoop
from orchestrator.worker.middleware_and_lifespan import Lifespan, Middleware
from orchestrator.worker.paused_passes import PausedPasses
from orchestrator.worker.thread_leaks import ThreadLeakReporter

logger = logging.getLogger("orchestrator")


@dataclass(frozen=True, slots=True)
class AppConfig:
    """An `AppConfig` holds everything that a worker needs from its application, such as engine and sagas."""

    engine: Engine
    storage: Storage
    # Runs background jobs such as compaction. Each worker that runs until it is stopped enters it.
    maintenance: Callable[[], AbstractContextManager[None]]
    threads: ThreadPool
    registry: Registry
    deps: Any
    lifespan: Lifespan | None
    middleware: Sequence[Middleware]
    max_value_bytes: int
    max_result_bytes: int
    fact_types: FactTypes
    views: Mapping[str, View]
    redactor: Redactor
    paused: PausedPasses
    chunk_timer: ChunkTimer
    # Returns the `Run` with this id. That class belongs to the application, which a worker cannot import.
    run_handle: Callable[[str], Any]
    # Returns the `Question` that the event of this stream and version has asked.
    question_handle: Callable[[str, int], Any]

    def warn_if_unknown(self, queue: str, what: str) -> None:
        """Logs a warning if no saga, task or setting names the queue. `what` is the warning's first words.

        An unknown queue is not an error, because the sagas that use it may be deployed later.
        """
        if (hint := self._hint_if_unknown(queue, queues.configured_or_planned_names)) is not None:
            logger.warning("%s queue %r, which no saga, task or setting names.%s", what, queue, hint)

    def require_queue(self, queue: str) -> None:
        """Raises `NotFound` if no saga, task, setting or worker names the queue."""
        if (hint := self._hint_if_unknown(queue, queues.known_names)) is not None:
            raise NotFound(
                f"There is no queue named {queue!r}: no saga, task, setting or worker names it.{hint}"
            )

    def _hint_if_unknown(self, queue: str, names: Callable[[Connection], Iterable[str]]) -> str | None:
        """Returns None for a known queue, and otherwise a suggestion of a similar name (possibly empty)."""
        known = self.registry.queues()

        def search(connection: Connection) -> None:
            for name in names(connection):
                known.add(name)
                if name == queue:
                    return

        if queue not in known:
            self.engine.database.read(search)
        return None if queue in known else did_you_mean(queue, known)


@dataclass(frozen=True, slots=True)
class WorkerServices:
    """A `WorkerServices` holds what all the attempts of one worker share, such as its event loop."""

    config: AppConfig
    loop: EventLoop
    worker_name: str
    # What the application's lifespan yielded, or else the application's `deps`.
    deps: Any
    # Hands the outcome of an attempt to the worker, which records it.
    deliver: Callable[[ClaimedTask, WorkerReport], None]
    # Asks the worker to write its attempts' progress soon.
    on_progress: Callable[[], None]
    leaks: ThreadLeakReporter | None = None
    # Asks the worker for the reply to an exchange that waits with its claim.
    interrupt: Callable[[ClaimedTask, Exchange], None] = lambda claim, exchange: None
    # Each attempt starts from a copy of these context variables.
    variables: Context = field(default_factory=copy_context)
