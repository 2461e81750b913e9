"""This module has the routes that list open escalations, and that let an operator resolve them."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from orchestrator import argument_parsing
from orchestrator.app import escalations, server_operations
from orchestrator.app.escalations import Escalation, ResolutionInput, Resolutions
from orchestrator.app.fail_fast_collections import FailFastDict, FailFastList
from orchestrator.errors import InvalidInput
from orchestrator.events.types import Action
from orchestrator.history.escalation_report import Report, StandingEffect
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import (
    After,
    DespiteProgress,
    ExpectedVersion,
    Labels,
    Limit,
    PathName,
    RequestBody,
)
from orchestrator.http.permissions import (
    OPERATE,
    READ,
    can_change_escalation,
    can_read_escalation,
    checked_in_route,
)
from orchestrator.http.responses import json_response, page_response, read_in_batches, versioned_response
from orchestrator.http.routing import Call, RouteGroup

routes = RouteGroup("escalations")


schema_name("Standing")(StandingEffect)


@schema_name("Escalation")
@dataclass(frozen=True, slots=True)
class EscalationResponse:
    """An escalation is a problem that waits for an operator to resolve it.

    It comes from a run, or from a vote, consensus or auction. `version` is the current version of that
    source.
    """

    id: str
    run_id: str | None
    decision_id: str | None
    saga: str | None
    step: str | None
    at: datetime
    version: int
    report: Report


class _ResolutionBody(RequestBody):
    """This base class has the fields that every resolution of an escalation needs."""

    action: Action
    reason: str
    by: str | None = None


@schema_name("Resolve")
class ResolveBody(_ResolutionBody):
    """This body resolves one escalation. With the action `complete`, `result` is the result to record.

    `by` names the operator, and defaults to the access token's name. The log records the token as the event's
    actor in any case.
    """

    result: Any = None


@schema_name("ResolveMany")
class ResolveManyBody(_ResolutionBody):
    """This body resolves several escalations (problems that wait for an operator) with the same action.

    `versions` maps an escalation's id to the version at which it was read. `rate` spreads retries over time.
    """

    ids: Annotated[FailFastList[str], Field(max_length=escalations.BATCH)]
    versions: FailFastDict[int] = {}
    rate: str | float | None = None
    dry_run: bool = False


@routes("GET /escalations", READ, checked_in_route, list[EscalationResponse])
def list_escalations(
    call: Call,
    saga: str | None = None,
    step: str | None = None,
    label: Labels = None,
    error_type: str | None = None,
    after: After = None,
    limit: Limit = 100,
) -> Response:
    """Lists the open escalations (problems that wait for an operator), oldest first."""
    labels = argument_parsing.pairs(label, "label")

    def fetch(last: str | None, size: int) -> list[EscalationResponse]:
        return list(map(_to_response, call.access.escalations(saga, step, labels, error_type, last, size)))

    return page_response(call.request, read_in_batches(fetch, "id", after, limit), limit)


@routes("GET /escalations/{id}", READ, can_read_escalation, EscalationResponse)
def get_escalation(call: Call, id: PathName) -> Response:
    """Returns one open escalation (a problem that waits for an operator), with a report on what happened."""
    return versioned_response(call.request, _to_response(server_operations.open_escalation(call.app, id)))


@routes("POST /escalations/{id}/resolve", OPERATE, can_change_escalation, Resolutions)
def resolve(
    call: Call,
    id: PathName,
    body: ResolveBody,
    expected: ExpectedVersion,
    despite_progress: DespiteProgress = False,
) -> Response:
    """Applies an operator's action, such as a retry, to one escalated problem."""
    resolution = ResolutionInput(
        body.action, call.caller.acting_name(body.by), body.reason, body.result, expected, despite_progress
    )
    server_operations.resolve_escalation(call.app, id, resolution)
    return json_response(Resolutions([id], {}))


@routes("POST /resolutions", OPERATE, checked_in_route, Resolutions)
def resolve_many(call: Call, body: ResolveManyBody, despite_progress: DespiteProgress = False) -> Response:
    """Applies one operator's action, such as a retry, to several escalated problems.

    If one is refused, the others are still resolved, and the response's `refused` gives the reason.
    """
    if body.rate is not None and body.action != "retry":
        raise InvalidInput("rate goes with 'retry'. For another action, pace your own calls.")
    if call.caller.restriction is not None:
        for escalation_id in body.ids:
            call.access.check_escalation(escalation_id, change=True)
    resolutions = call.app.resolve_many(
        body.ids,
        body.action,
        by=call.caller.acting_name(body.by),
        reason=body.reason,
        rate=body.rate,
        dry_run=body.dry_run,
        expected_versions=body.versions,
        despite_progress=despite_progress,
    )
    return json_response(resolutions)


def _to_response(escalation: Escalation) -> EscalationResponse:
    return EscalationResponse(
        **{each.name: getattr(escalation, each.name) for each in fields(EscalationResponse)}
    )
