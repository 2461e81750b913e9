"""Durable sagas on one event log.

The names below are the public interface, with those that `http`, `mcp` and `testing` export.
All else is private. They load on first use, so that `--help` does not pay for the database libraries.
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
    from orchestrator.app.tokens import Tokens, TokenStatus
    from orchestrator.app.view import ViewHandle
    from orchestrator.coordination.decision import Decision
    from orchestrator.coordination.decisions import Decisions
    from orchestrator.coordination.facts import Facts
    from orchestrator.coordination.markers import Markers
    from orchestrator.events.envelope import Event
    from orchestrator.forensics.auditing.comparing import Fault
    from orchestrator.forensics.auditing.rebuilding import Rebuild
    from orchestrator.forensics.auditing.verifying import Verification
    from orchestrator.forensics.compacting.compactor import Compaction
    from orchestrator.forensics.compacting.retention import Retention
    from orchestrator.forensics.explaining.explanation import Explanation
    from orchestrator.forensics.explaining.incidents import Cause
    from orchestrator.forensics.explaining.timeline import Span
    from orchestrator.forensics.moments import Moment, QueueThen, TaskThen, WorkerThen
    from orchestrator.forensics.moving.exporting import Export
    from orchestrator.forensics.moving.importing import Import
    from orchestrator.forensics.replaying import Change, Frame
    from orchestrator.observing.logs import LogContext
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

    def __dir__():
        return sorted({*globals(), *__all__})


_HOMES = {
    "BackgroundWorker": "app.background",
    "Ballot": "projections.decisions.status",
    "Bid": "projections.decisions.status",
    "Breaker": "saga.breaker",
    "BreakerStatus": "projections.registers",
    "Cause": "forensics.explaining.incidents",
    "Change": "forensics.replaying",
    "Child": "saga.context",
    "Claim": "app.claim",
    "Compaction": "forensics.compacting.compactor",
    "Context": "saga.context",
    "Decision": "coordination.decision",
    "DecisionStatus": "projections.decisions.status",
    "Decisions": "coordination.decisions",
    "ErrorInfo": "projections.steps",
    "Escalation": "app.escalations",
    "Event": "events.envelope",
    "Explanation": "forensics.explaining.explanation",
    "Export": "forensics.moving.exporting",
    "Fact": "saga.fact",
    "Facts": "coordination.facts",
    "Fault": "forensics.auditing.comparing",
    "Frame": "forensics.replaying",
    "Import": "forensics.moving.importing",
    "LogContext": "observing.logs",
    "Marker": "projections.markers",
    "MarkerClaim": "projections.markers",
    "Markers": "coordination.markers",
    "Moment": "forensics.moments",
    "Orchestrator": "app.orchestrator",
    "Queue": "saga.queue",
    "QueueStatus": "projections.queues",
    "QueueThen": "forensics.moments",
    "Rebuild": "forensics.auditing.rebuilding",
    "Remark": "projections.decisions.explaining",
    "Resolutions": "app.answers",
    "Retention": "forensics.compacting.retention",
    "Retry": "saga.retry",
    "RetryAfter": "saga.retry",
    "Run": "app.run",
    "RunStatus": "projections.status",
    "Saga": "saga.saga",
    "ScheduleStatus": "projections.registers",
    "Span": "forensics.explaining.timeline",
    "Step": "saga.step",
    "StepStatus": "projections.steps",
    "TaskThen": "forensics.moments",
    "TokenStatus": "app.tokens",
    "Tokens": "app.tokens",
    "Trigger": "saga.trigger",
    "TriggerStatus": "projections.facts",
    "Verification": "forensics.auditing.verifying",
    "View": "saga.view",
    "ViewHandle": "app.view",
    "ViewStatus": "projections.views",
    "WorkerStatus": "projections.workers",
    "WorkerThen": "forensics.moments",
}

__all__ = [
    "BackgroundWorker",
    "Ballot",
    "Bid",
    "Breaker",
    "BreakerStatus",
    "Cause",
    "Change",
    "Child",
    "Claim",
    "Compaction",
    "Conflict",
    "Context",
    "Decision",
    "DecisionStatus",
    "Decisions",
    "DefinitionError",
    "ErrorInfo",
    "Escalation",
    "Event",
    "Explanation",
    "Export",
    "Fact",
    "Facts",
    "Fault",
    "Frame",
    "Import",
    "InvalidInput",
    "LeaseLost",
    "LimitExceeded",
    "LogContext",
    "Marker",
    "MarkerClaim",
    "Markers",
    "Moment",
    "NotFound",
    "Orchestrator",
    "OrchestratorError",
    "Permanent",
    "Queue",
    "QueueFull",
    "QueueStatus",
    "QueueThen",
    "Rebuild",
    "Refused",
    "Remark",
    "Resolutions",
    "Retention",
    "Retry",
    "RetryAfter",
    "Run",
    "RunFailed",
    "RunStatus",
    "Saga",
    "ScheduleStatus",
    "Span",
    "Step",
    "StepStatus",
    "StoreError",
    "TaskThen",
    "TokenStatus",
    "Tokens",
    "Trigger",
    "TriggerStatus",
    "Verification",
    "View",
    "ViewHandle",
    "ViewStatus",
    "WorkerStatus",
    "WorkerThen",
]
