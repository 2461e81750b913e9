"""Durable sagas on one event log.

The names below are the public interface; every submodule is private. They load on first use, so that
`orchestrator --help` does not pay for the database libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from orchestrator.errors import (
    Conflict,
    DefinitionError,
    InvalidInput,
    LeaseLost,
    LimitExceeded,
    NotFound,
    OrchestratorError,
    Permanent,
    Refused,
    RunFailed,
    StoreError,
)

if TYPE_CHECKING:
    from orchestrator.app.background import BackgroundWorker
    from orchestrator.app.claim import Claim
    from orchestrator.app.orchestrator import Orchestrator
    from orchestrator.app.run import Run
    from orchestrator.events.envelope import Event
    from orchestrator.projections.queues import QueueStatus
    from orchestrator.projections.status import ErrorInfo, RunStatus, StepStatus
    from orchestrator.projections.workers import WorkerStatus
    from orchestrator.saga.context import Context
    from orchestrator.saga.retry import Retry
    from orchestrator.saga.saga import Saga
    from orchestrator.saga.step import Step
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"orchestrator.{_HOMES[name]}"), name)
        return value


_HOMES = {
    "BackgroundWorker": "app.background",
    "Claim": "app.claim",
    "Context": "saga.context",
    "ErrorInfo": "projections.status",
    "Event": "events.envelope",
    "Orchestrator": "app.orchestrator",
    "QueueStatus": "projections.queues",
    "Retry": "saga.retry",
    "Run": "app.run",
    "RunStatus": "projections.status",
    "Saga": "saga.saga",
    "Step": "saga.step",
    "StepStatus": "projections.status",
    "WorkerStatus": "projections.workers",
}

__all__ = [
    "BackgroundWorker",
    "Claim",
    "Conflict",
    "Context",
    "DefinitionError",
    "ErrorInfo",
    "Event",
    "InvalidInput",
    "LeaseLost",
    "LimitExceeded",
    "NotFound",
    "Orchestrator",
    "OrchestratorError",
    "Permanent",
    "QueueStatus",
    "Refused",
    "Retry",
    "Run",
    "RunFailed",
    "RunStatus",
    "Saga",
    "Step",
    "StepStatus",
    "StoreError",
    "WorkerStatus",
]
