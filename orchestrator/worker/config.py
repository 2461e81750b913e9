"""What an application lends its workers, and a worker its attempts."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.engine.group_commit import Engine
from orchestrator.errors import NotFound, nearest
from orchestrator.observability.error_text import Redactor
from orchestrator.queries import queues
from orchestrator.rules.commands import Report
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.registry import Registry
from orchestrator.saga.view import View
from orchestrator.store.connection import Connection
from orchestrator.store.storage import Storage
from orchestrator.worker.event_loop import EventLoop
from orchestrator.worker.middleware import Lifespan, Middleware
from orchestrator.worker.threads import ThreadLeakReporter, ThreadPool

logger = logging.getLogger("orchestrator")


@dataclass(frozen=True, slots=True)
class Host:
    engine: Engine
    storage: Storage
    # Entered by each lasting worker, for what it does beside its steps.
    upkeep: Callable[[], AbstractContextManager[None]]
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

    def warn_if_unknown(self, queue: str, what: str) -> None:
        """It is no error, since the sagas that use the queue may be yet to come."""
        if (hint := self._hint_if_unknown(queue, queues.with_tasks_or_settings)) is not None:
            logger.warning("%s queue %r, which no saga, task or setting names.%s", what, queue, hint)

    def require_queue(self, queue: str) -> None:
        if (hint := self._hint_if_unknown(queue, queues.existing)) is not None:
            raise NotFound(
                f"There is no queue named {queue!r}: no saga, task, setting or worker names it.{hint}"
            )

    def _hint_if_unknown(self, queue: str, names: Callable[[Connection], Iterable[str]]) -> str | None:
        known = self.registry.queues()

        def search(connection: Connection) -> None:
            for name in names(connection):
                known.add(name)
                if name == queue:
                    return

        if queue not in known:
            self.engine.database.read(search)
        return None if queue in known else nearest(queue, known)


@dataclass(frozen=True, slots=True)
class Runner:
    """`progressed` asks the worker to write its attempts' progress soon.

    Each attempt starts from a copy of `variables`.
    """

    host: Host
    loop: EventLoop
    worker: str
    deps: Any
    deliver: Callable[[ClaimedTask, Report], None]
    progressed: Callable[[], None]
    leaks: ThreadLeakReporter | None = None
    variables: Context = field(default_factory=copy_context)
