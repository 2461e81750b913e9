"""The inbox, and a person's answers."""

from dataclasses import dataclass, fields
from datetime import datetime
from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from orchestrator import parsing
from orchestrator.app import escalations
from orchestrator.app.escalations import ResolutionInput, Resolutions
from orchestrator.app.service import ByName, Items
from orchestrator.errors import InvalidInput, NotFound
from orchestrator.events.types import Action
from orchestrator.history.escalation_report import Report
from orchestrator.http.parameters import After, Body, Expected, Labels, Lenient, Limit, Name
from orchestrator.http.responses import answer, by_cursor, page, versioned
from orchestrator.http.routing import OPERATE, READ, Call, Routes
from orchestrator.queries.escalations import EscalationFilter

routes = Routes("escalations")


@dataclass(frozen=True, slots=True)
class Escalation:
    """`version` is that of its run or its decision."""

    id: str
    run_id: str | None
    decision_id: str | None
    saga: str | None
    step: str | None
    at: datetime
    version: int
    report: Report


class Answer(Body):
    """`by` is by default the token's name, which is the event's actor in any case."""

    action: Action
    reason: str
    by: str | None = None


class Resolve(Answer):
    result: Any = None


class ResolveMany(Answer):
    """`versions` has, by id, the version that an escalation was read at. `rate` spreads retries out."""

    ids: Annotated[Items[str], Field(max_length=escalations.BATCH)]
    versions: ByName[int] = {}
    rate: str | float | None = None
    dry_run: bool = False


@routes("GET /escalations", READ, list[Escalation])
def list_escalations(
    call: Call,
    saga: str | None = None,
    step: str | None = None,
    label: Labels = None,
    error_type: str | None = None,
    after: After = None,
    limit: Limit = 100,
) -> Response:
    """The open ones, oldest first."""
    labels = parsing.pairs(label, "label")

    def fetch(last: str | None, size: int) -> list[Escalation]:
        found = call.access.escalations(escalations.inbox_filter(saga, step, labels, error_type, last, size))
        return list(map(_plain, found))

    return page(call.request, by_cursor(fetch, "id", after, limit), limit)


@routes("GET /escalations/{id}", READ, Escalation)
def get_escalation(call: Call, id: Name) -> Response:
    stream, version = escalations.place_of(id)
    for found in escalations.listed(call.app._runtime, EscalationFilter(stream=stream, version=version)):
        return versioned(call.request, _plain(found))
    raise NotFound(f"There is no open escalation with the id {id!r}.")


@routes("POST /escalations/{id}/resolve", OPERATE, Resolutions)
def resolve(
    call: Call, id: Name, body: Resolve, expected: Expected, despite_progress: Lenient = False
) -> Response:
    verdict = ResolutionInput(
        body.action, call.caller.party(body.by), body.reason, body.result, expected, despite_progress
    )
    escalations.resolve_one(call.app._runtime, id, verdict)
    return answer(Resolutions([id], {}))


@routes("POST /resolutions", OPERATE, Resolutions)
def resolve_many(call: Call, body: ResolveMany, despite_progress: Lenient = False) -> Response:
    """One action on many. A refusal stops no other, and `refused` says why."""
    if body.rate is not None and body.action != "retry":
        raise InvalidInput("rate goes with 'retry'. For another action, pace your own calls.")
    if unknown := body.versions.keys() - set(body.ids):
        raise InvalidInput(f"versions has {min(unknown)!r}, which is not among the ids.")
    for id in body.ids if call.caller.reach is not None else ():
        call.access.check_escalation(id, change=True)
    versions = {escalations.place_of(id): version for id, version in body.versions.items()}
    verdict = ResolutionInput(
        body.action, call.caller.party(body.by), body.reason, lenient=despite_progress, versions=versions
    )
    return answer(
        escalations.resolve_many(call.app._runtime, body.ids, verdict, body.rate, dry_run=body.dry_run)
    )


def _plain(found: escalations.Escalation) -> Escalation:
    return Escalation(*(getattr(found, each.name) for each in fields(Escalation)))
