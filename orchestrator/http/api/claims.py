"""This module has the routes with which an external agent claims a task, renews its lease, and reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from orchestrator.app.claim import ClaimReporter
from orchestrator.app.claim_waiters import Task
from orchestrator.app.fail_fast_collections import FailFastDict, FailFastList
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import Duration, PathName, RequestBody, to_seconds, wait_seconds
from orchestrator.http.permissions import WORK, checked_in_route, holds_claim
from orchestrator.http.requests import while_connected
from orchestrator.http.responses import json_response
from orchestrator.http.routing import Call, CallContext, RouteGroup

routes = RouteGroup("claims")


@schema_name("Ask")
class ClaimBody(RequestBody):
    """This body asks to claim a task.

    `worker` is the name to claim under, and defaults to the access token's name. A name that the token may
    not use is prefixed with the token's name and a slash.
    """

    queue: str = "default"
    worker: str | None = None
    lease: Duration = 30
    wait: Duration = 0
    tags: FailFastList[str] = []


@schema_name("Complete")
class CompleteBody(RequestBody):
    """This body completes a task.

    `expect` maps each shared fact (a versioned value) that the result relies on to the version that was read.
    """

    result: Any = None
    expect: FailFastDict[int] | None = None


@schema_name("Fail")
class FailBody(RequestBody):
    """This body reports that an attempt has failed."""

    message: str
    permanent: bool = False


@schema_name("Receipt")
@dataclass(frozen=True, slots=True)
class ReportResponse:
    """This response acknowledges a heartbeat, result, failure or release for a claimed task.

    After a heartbeat, `cancelled` is true if the run is being undone. The agent should then stop working, and
    report the task's outcome.
    """

    run_id: str
    step: str
    cancelled: bool


@routes("POST /claims", WORK, checked_in_route, Task, responses={204: {"description": "No task is ready."}})
async def claim(call: Call, body: ClaimBody) -> Response:
    """Claims a queue's next ready task for an external agent.

    That is a standalone task, or a saga's step that is declared as remote. With `wait`, the request stays
    open until there is a task or the time is over.
    """
    worker, wait_s = call.caller.worker_name(body.worker), wait_seconds(body.wait)
    claiming = call.service.claim_task(
        call.access,
        call.reauthorize,
        worker=worker,
        queue=body.queue,
        lease_s=to_seconds(body.lease, "lease"),
        tags=body.tags,
        wait_s=wait_s,
    )
    task = await while_connected(call.request.receive, claiming)
    return Response(status_code=204) if task is None else json_response(task)


@routes("POST /claims/{id}/heartbeat", WORK, holds_claim, ReportResponse)
async def heartbeat(call: Call, id: PathName) -> Response:
    """Renews a claim's lease from now. Returns 409 if the claim has been lost."""
    return await _report(call, id, ClaimReporter.heartbeat)


@routes("POST /claims/{id}/complete", WORK, holds_claim, ReportResponse)
async def complete(call: Call, id: PathName, body: CompleteBody) -> Response:
    """Records a task's result. The request is safe to repeat.

    Returns 409 `lease_lost` if the claim has been lost. Returns 409 `conflict` if a shared fact (a versioned
    value) in `expect` has changed, and the agent then still holds the claim.
    """
    call.access.check_expect(body.expect)
    return await _report(call, id, lambda claim: claim.complete_parsed(body.result, body.expect))


@routes("POST /claims/{id}/fail", WORK, holds_claim, ReportResponse)
async def fail(call: Call, id: PathName, body: FailBody) -> Response:
    """Records a failed attempt. The task is retried by its policy, unless the failure is `permanent`."""
    return await _report(call, id, lambda claim: claim.fail(body.message, body.permanent))


@routes("POST /claims/{id}/release", WORK, holds_claim, ReportResponse)
async def release(call: Call, id: PathName) -> Response:
    """Gives back a task that the agent has not started. This does not use up an attempt."""
    return await _report(call, id, ClaimReporter.release)


async def _report(call: CallContext, claim_id: str, action: Callable[[ClaimReporter], None]) -> Response:
    reported = await call.service.report(call.access, claim_id, action)
    return json_response(ReportResponse(reported.run_id, reported.step, reported.cancelled))
