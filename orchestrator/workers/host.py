"""What an application lends its workers, and a worker its attempts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.engine.claims import Grant
from orchestrator.engine.engine import Engine
from orchestrator.rules.commands import Report
from orchestrator.saga.registry import Registry
from orchestrator.workers.eventloop import EventLoop
from orchestrator.workers.lifespan import Lifespan
from orchestrator.workers.middleware import Middleware
from orchestrator.workers.threads import Threads


@dataclass(frozen=True, slots=True)
class Host:
    engine: Engine
    threads: Threads
    registry: Registry
    deps: Any
    lifespan: Lifespan | None
    middleware: Sequence[Middleware]
    max_value_bytes: int


@dataclass(frozen=True, slots=True)
class Runner:
    """`progressed` asks the worker to write its attempts' progress soon."""

    host: Host
    loop: EventLoop
    worker: str
    deps: Any
    deliver: Callable[[Grant, Report], None]
    progressed: Callable[[], None]
