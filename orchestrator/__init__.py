"""This package runs durable sagas on one event log.

The public interface is the names below, and the names that `http`, `mcp` and `testing` export. Everything
else is private. The names load on first use, so that `--help` does not have to import the database libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from orchestrator.errors import (
    BudgetExceeded,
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
    StepFailed,
    StoreError,
)

if TYPE_CHECKING:
    from orchestrator.app.access_tokens import Tokens, TokenStatus
    from orchestrator.app.background_worker import BackgroundWorker
    from orchestrator.app.claim import Claim, ClaimStream
    from orchestrator.app.claim_fields import ClaimAnswer
    from orchestrator.app.entities import EntityHandle
    from orchestrator.app.escalations import Escalation, Resolutions
    from orchestrator.app.orchestrator import Orchestrator
    from orchestrator.app.questions import Question
    from orchestrator.app.run import Run
    from orchestrator.app.views import ViewHandle
    from orchestrator.coordination.decisions.api import Decision, Decisions
    from orchestrator.coordination.decisions.status import Ballot, Bid, DecisionStatus, Remark
    from orchestrator.coordination.entities.queries import EntityStatus
    from orchestrator.coordination.facts.api import Facts
    from orchestrator.coordination.facts.queries import TriggerStatus
    from orchestrator.coordination.markers.api import Markers
    from orchestrator.coordination.markers.queries import Marker, MarkerClaim
    from orchestrator.events.envelope import Event
    from orchestrator.history.explain import Cause, Explanation
    from orchestrator.history.past_system_state import Moment, QueueThen, TaskThen, WorkerThen
    from orchestrator.history.replay import Change, Frame
    from orchestrator.history.time_breakdown import Span
    from orchestrator.maintenance.compact import Compaction, Retention
    from orchestrator.maintenance.export import Export
    from orchestrator.maintenance.import_ import Import
    from orchestrator.maintenance.projection_check import Fault
    from orchestrator.maintenance.rebuild import Rebuild
    from orchestrator.maintenance.verify import Verification
    from orchestrator.observability.log_filters import LogContext
    from orchestrator.queries.chunks import Chunk
    from orchestrator.queries.non_run_streams import BreakerStatus, ScheduleStatus
    from orchestrator.queries.queues import QueueStatus
    from orchestrator.queries.run_status import ErrorInfo, RunStatus, StepStatus
    from orchestrator.queries.view_status import ViewStatus
    from orchestrator.queries.workers import Peer, WorkerStatus
    from orchestrator.saga.called_step import Call, CalledStep, step
    from orchestrator.saga.circuit_breaker import Breaker
    from orchestrator.saga.debounce import Debounce
    from orchestrator.saga.entity import Entity
    from orchestrator.saga.fact import Fact
    from orchestrator.saga.queue import Queue
    from orchestrator.saga.retry import Retry, RetryAfter
    from orchestrator.saga.saga import Saga
    from orchestrator.saga.step import Step
    from orchestrator.saga.trigger import Trigger
    from orchestrator.saga.view import View
    from orchestrator.saga.workflow import Workflow, workflow
    from orchestrator.worker.context.entities import EntityInRun
    from orchestrator.worker.context.protocol import Answer, Child, Context, Selected
    from orchestrator.worker.context.streams import StreamWriter
else:

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"orchestrator.{_MODULE_OF[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})


_MODULE_OF = {
    "Answer": "worker.context.protocol",
    "BackgroundWorker": "app.background_worker",
    "Ballot": "coordination.decisions.status",
    "Bid": "coordination.decisions.status",
    "Breaker": "saga.circuit_breaker",
    "BreakerStatus": "queries.non_run_streams",
    "Call": "saga.called_step",
    "CalledStep": "saga.called_step",
    "Cause": "history.explain",
    "Change": "history.replay",
    "Child": "worker.context.protocol",
    "Chunk": "queries.chunks",
    "Claim": "app.claim",
    "ClaimAnswer": "app.claim_fields",
    "ClaimStream": "app.claim",
    "Compaction": "maintenance.compact",
    "Context": "worker.context.protocol",
    "Debounce": "saga.debounce",
    "Decision": "coordination.decisions.api",
    "DecisionStatus": "coordination.decisions.status",
    "Decisions": "coordination.decisions.api",
    "Entity": "saga.entity",
    "EntityHandle": "app.entities",
    "EntityInRun": "worker.context.entities",
    "EntityStatus": "coordination.entities.queries",
    "ErrorInfo": "queries.run_status",
    "Escalation": "app.escalations",
    "Event": "events.envelope",
    "Explanation": "history.explain",
    "Export": "maintenance.export",
    "Fact": "saga.fact",
    "Facts": "coordination.facts.api",
    "Fault": "maintenance.projection_check",
    "Frame": "history.replay",
    "Import": "maintenance.import_",
    "LogContext": "observability.log_filters",
    "Marker": "coordination.markers.queries",
    "MarkerClaim": "coordination.markers.queries",
    "Markers": "coordination.markers.api",
    "Moment": "history.past_system_state",
    "Orchestrator": "app.orchestrator",
    "Peer": "queries.workers",
    "Question": "app.questions",
    "Queue": "saga.queue",
    "QueueStatus": "queries.queues",
    "QueueThen": "history.past_system_state",
    "Rebuild": "maintenance.rebuild",
    "Remark": "coordination.decisions.status",
    "Resolutions": "app.escalations",
    "Retention": "maintenance.compact",
    "Retry": "saga.retry",
    "RetryAfter": "saga.retry",
    "Run": "app.run",
    "RunStatus": "queries.run_status",
    "Saga": "saga.saga",
    "ScheduleStatus": "queries.non_run_streams",
    "Selected": "worker.context.protocol",
    "Span": "history.time_breakdown",
    "Step": "saga.step",
    "StepStatus": "queries.run_status",
    "StreamWriter": "worker.context.streams",
    "TaskThen": "history.past_system_state",
    "TokenStatus": "app.access_tokens",
    "Tokens": "app.access_tokens",
    "Trigger": "saga.trigger",
    "TriggerStatus": "coordination.facts.queries",
    "Verification": "maintenance.verify",
    "View": "saga.view",
    "ViewHandle": "app.views",
    "ViewStatus": "queries.view_status",
    "WorkerStatus": "queries.workers",
    "WorkerThen": "history.past_system_state",
    "Workflow": "saga.workflow",
    "step": "saga.called_step",
    "workflow": "saga.workflow",
}

__all__ = [
    "Answer",
    "BackgroundWorker",
    "Ballot",
    "Bid",
    "Breaker",
    "BreakerStatus",
    "BudgetExceeded",
    "Call",
    "CalledStep",
    "Cause",
    "Change",
    "Child",
    "Chunk",
    "Claim",
    "ClaimAnswer",
    "ClaimStream",
    "Compaction",
    "Conflict",
    "Context",
    "Debounce",
    "Decision",
    "DecisionStatus",
    "Decisions",
    "DefinitionError",
    "Entity",
    "EntityHandle",
    "EntityInRun",
    "EntityStatus",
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
    "Peer",
    "Permanent",
    "Question",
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
    "Selected",
    "Span",
    "Step",
    "StepFailed",
    "StepStatus",
    "StoreError",
    "StreamWriter",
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
    "Workflow",
    "step",
    "workflow",
]
