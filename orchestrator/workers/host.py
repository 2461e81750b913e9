"""What an application lends its workers, and a worker its attempts."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from orchestrator.engine.engine import Engine
from orchestrator.engine.taking import Grant
from orchestrator.errors import nearest
from orchestrator.events.plan import QueuePlan
from orchestrator.projections import queues, ready
from orchestrator.projections.survey import Recorded
from orchestrator.rules.commands import Report
from orchestrator.rules.lanes import read_lane
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.registry import Registry
from orchestrator.saga.view import View
from orchestrator.store.connection import Connection
from orchestrator.store.storage import Storage
from orchestrator.workers.eventloop import EventLoop
from orchestrator.workers.lifespan import Lifespan
from orchestrator.workers.middleware import Middleware
from orchestrator.workers.threads import Threads

logger = logging.getLogger("orchestrator")


@dataclass(frozen=True, slots=True)
class Host:
    engine: Engine
    storage: Storage
    # Entered by each lasting worker, for what it does beside its steps.
    upkeep: Callable[[], AbstractContextManager[None]]
    threads: Threads
    registry: Registry
    deps: Any
    lifespan: Lifespan | None
    middleware: Sequence[Middleware]
    max_value_bytes: int
    max_result_bytes: int
    fact_types: FactTypes
    views: Mapping[str, View]

    def warn_if_unknown(self, queue: str, what: str) -> None:
        """It is no error, since the sagas that use the queue may be yet to come."""
        known = self.registry.queues()
        if queue not in known:
            known |= self.engine.database.read(_queues_in_use)
        if queue not in known:
            logger.warning(
                "%s queue %r, which no saga, task or setting names.%s", what, queue, nearest(queue, known)
            )


def _queues_in_use(connection: Connection) -> set[str]:
    """Having been paused does not count, or a mistyped name would be known from its first use on."""
    return {
        *(name for name, state in Recorded(connection).states.items() if state.settings != QueuePlan()),
        *(read_lane(lane).queue for lane in ready.lanes(connection)),
        *(claim.queue for _, claim in queues.recent_claims(connection)),
    }


@dataclass(frozen=True, slots=True)
class Runner:
    """`progressed` asks the worker to write its attempts' progress soon."""

    host: Host
    loop: EventLoop
    worker: str
    deps: Any
    deliver: Callable[[Grant, Report], None]
    progressed: Callable[[], None]
