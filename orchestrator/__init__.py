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
    QueueFull,
    Refused,
    RunFailed,
    StoreError,
)

if TYPE_CHECKING:
    from orchestrator.app.answers import Resolutions
    from orchestrator.app.background import BackgroundWorker
    from orchestrator.app.claim import Claim
    from orchestrator.app.escalations import Escalation
    from orchestrator.app.orchestrator import Orchestrator
    from orchestrator.app.run import Run
    from orchestrator.app.view import ViewHandle
    from orchestrator.coordination.decision import Decision
    from orchestrator.coordination.decisions import Decisions
    from orchestrator.coordination.facts import Facts
    from orchestrator.coordination.markers import Markers
    from orchestrator.events.envelope import Event
    from orchestrator.projections.decisions.explaining import Remark
    from orchestrator.projections.decisions.status import Ballot, Bid, DecisionStatus
    from orchestrator.projections.facts import TriggerStatus
    from orchestrator.projections.markers import Marker, MarkerClaim
    from orchestrator.projections.queues import QueueStatus
    from orchestrator.projections.registers import BreakerStatus, ScheduleStatus
    from orchestrator.projections.status import RunStatus
    from orchestrator.projections.steps import ErrorInfo, StepStatus
    from orchestrator.projections.views import ViewStatus
    from orchestrator.projections.workers import WorkerStatus
    from orchestrator.saga.breaker import Breaker
    from orchestrator.saga.context import Child, Context
    from orchestrator.saga.fact import Fact
    from orchestrator.saga.queue import Queue
    from orchestrator.saga.retry import Retry, RetryAfter
    from orchestrator.saga.saga import Saga
    from orchestrator.saga.step import Step
    from orchestrator.saga.trigger import Trigger
    from orchestrator.saga.view import View
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"orchestrator.{_HOMES[name]}"), name)
        return value


_HOMES = {
    "BackgroundWorker": "app.background",
    "Ballot": "projections.decisions.status",
    "Bid": "projections.decisions.status",
    "Breaker": "saga.breaker",
    "BreakerStatus": "projections.registers",
    "Child": "saga.context",
    "Claim": "app.claim",
    "Context": "saga.context",
    "Decision": "coordination.decision",
    "DecisionStatus": "projections.decisions.status",
    "Decisions": "coordination.decisions",
    "ErrorInfo": "projections.steps",
    "Escalation": "app.escalations",
    "Event": "events.envelope",
    "Fact": "saga.fact",
    "Facts": "coordination.facts",
    "Marker": "projections.markers",
    "MarkerClaim": "projections.markers",
    "Markers": "coordination.markers",
    "Orchestrator": "app.orchestrator",
    "Queue": "saga.queue",
    "QueueStatus": "projections.queues",
    "Remark": "projections.decisions.explaining",
    "Resolutions": "app.answers",
    "Retry": "saga.retry",
    "RetryAfter": "saga.retry",
    "Run": "app.run",
    "RunStatus": "projections.status",
    "Saga": "saga.saga",
    "ScheduleStatus": "projections.registers",
    "Step": "saga.step",
    "StepStatus": "projections.steps",
    "Trigger": "saga.trigger",
    "TriggerStatus": "projections.facts",
    "View": "saga.view",
    "ViewHandle": "app.view",
    "ViewStatus": "projections.views",
    "WorkerStatus": "projections.workers",
}

__all__ = [
    "BackgroundWorker",
    "Ballot",
    "Bid",
    "Breaker",
    "BreakerStatus",
    "Child",
    "Claim",
    "Conflict",
    "Context",
    "Decision",
    "DecisionStatus",
    "Decisions",
    "DefinitionError",
    "ErrorInfo",
    "Escalation",
    "Event",
    "Fact",
    "Facts",
    "InvalidInput",
    "LeaseLost",
    "LimitExceeded",
    "Marker",
    "MarkerClaim",
    "Markers",
    "NotFound",
    "Orchestrator",
    "OrchestratorError",
    "Permanent",
    "Queue",
    "QueueFull",
    "QueueStatus",
    "Refused",
    "Remark",
    "Resolutions",
    "Retry",
    "RetryAfter",
    "Run",
    "RunFailed",
    "RunStatus",
    "Saga",
    "ScheduleStatus",
    "Step",
    "StepStatus",
    "StoreError",
    "Trigger",
    "TriggerStatus",
    "View",
    "ViewHandle",
    "ViewStatus",
    "WorkerStatus",
]
