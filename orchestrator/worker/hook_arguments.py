"""This module reads what a saga's hook is called with: a run's status, or a question."""

from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.engine.run_stream import status_at
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import DecisionEscalationReported, DescendantAsked
from orchestrator.queries.escalations import UNDECIDED
from orchestrator.queries.run_status import ErrorInfo
from orchestrator.store import log
from orchestrator.worker.context.state import AttemptState


def subject_of(state: AttemptState) -> Any:
    """Returns the second argument of the hook that this attempt runs."""
    claim, config, version = state.claim, state.services.config, state.claim.task.subject
    name, event = claim.task.node.name, None
    if name != "on_end":
        [record] = config.engine.read(
            lambda connection, _: log.of_stream(connection, claim.stream, version - 1, 1)
        )
        event = decode(record)
    if isinstance(event, DescendantAsked):
        return config.question_handle(RUN_PREFIX + event.run, event.asked)
    if name == "on_question":
        return config.question_handle(claim.stream, version)
    status = config.engine.read(partial(status_at, stream_id=claim.stream, version=version))
    if isinstance(event, DecisionEscalationReported):
        error = ErrorInfo(
            UNDECIDED, f"Decision {event.decision!r} has escalated. {event.why}", event.step, None
        )
        return replace(status, error=error)
    return status
