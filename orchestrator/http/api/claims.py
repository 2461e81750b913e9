"""This module has the routes with which an external agent claims a task, works on it, and reports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Query
from pydantic import Field
from starlette.responses import Response

from orchestrator.app import claim_access
from orchestrator.app.claim import ClaimReporter
from orchestrator.app.claim_waiters import Task
from orchestrator.app.fail_fast_collections import FailFastDict, FailFastList
from orchestrator.errors import BudgetExceeded
from orchestrator.events.types import DeferralScope
from orchestrator.http.error_responses import HttpError
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import (
    After,
    Duration,
    Limit,
    PathName,
    RequestBody,
    to_seconds,
    wait_seconds,
)
from orchestrator.http.permissions import READ_OR_WORK, WORK, checked_in_route, holds_claim
from orchestrator.http.requests import while_connected
from orchestrator.http.responses import json_response, page_response
from orchestrator.http.routing import Call, CallContext, RouteGroup
from orchestrator.queries.workers import Peer

T = TypeVar("T")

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


@schema_name("Checkpoint")
class CheckpointBody(RequestBody):
    """This body has a value to keep under a name, for later claims of the task and for its compensation."""

    name: str
    value: Any


@schema_name("Chunks")
class ChunksBody(RequestBody):
    """This body has chunks for one of the run's output streams.

    `offset` is the number of chunks that this claim has written to the stream before. With it, the request is
    safe to repeat.
    """

    values: list[Any]
    stream: str = "output"
    offset: int | None = None


@schema_name("NewQuestion")
class QuestionBody(RequestBody):
    """This body asks a person a question about `subject`.

    The answer must fit the JSON Schema `schema`, and is by default true or false. If `approvers` is given,
    only they may answer.
    """

    question: str
    subject: Any = None
    answer_schema: dict[str, Any] | None = Field(None, alias="schema")
    approvers: FailFastList[str] | None = None
    timeout: Duration | None = None


@schema_name("Spend")
class SpendBody(RequestBody):
    """This body adds `amount` to what the run has spent of `name`, such as "tokens".

    With `upfront`, an amount that does not fit the budget is not counted. With an `id`, the request is safe
    to repeat under the same claim.
    """

    name: str
    amount: int | float
    upfront: bool = False
    id: str | None = None


@schema_name("RetryAfter")
class RetryAfterBody(RequestBody):
    """This body asks for the task to be tried again after `duration`, which may also be an HTTP date.

    The scope `queue` delays the queue's other tasks too, and `key` those that have the task's key.
    """

    duration: Duration
    scope: DeferralScope = "task"


@dataclass(frozen=True, slots=True)
class StoredCheckpoint:
    """This response has a checkpoint's stored value, which an earlier claim of the task may have given."""

    name: str
    value: Any


@dataclass(frozen=True, slots=True)
class ChunksReceipt:
    """This response has the `offset` to send with the stream's next chunks."""

    stream: str
    next_offset: int


@dataclass(frozen=True, slots=True)
class QuestionReceipt:
    """This response has the id of the question that was asked."""

    question_id: str


@schema_name("Receipt")
@dataclass(frozen=True, slots=True)
class ReportResponse:
    """This response acknowledges a heartbeat, some spending or the end of a claim.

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


@routes("POST /claims/{id}/checkpoint", WORK, holds_claim, StoredCheckpoint)
async def checkpoint(call: Call, id: PathName, body: CheckpointBody) -> Response:
    """Stores a checkpoint, unless the task has one of this name. The request is safe to repeat.

    Returns 409 `refused` if this claim has stored another value under the name.
    """
    value = await _apply(call, id, lambda claim: claim.checkpoint(body.name, body.value))
    return json_response(StoredCheckpoint(body.name, value))


@routes("POST /claims/{id}/stream", WORK, holds_claim, ChunksReceipt)
async def write_chunks(call: Call, id: PathName, body: ChunksBody) -> Response:
    """Writes chunks to one of the run's output streams.

    If the attempt fails or is lost, the chunks since the task's last checkpoint or question are retracted.
    Returns 409 `refused` if `offset` leaves a gap, or has other chunks.
    """
    offset = await _apply(call, id, lambda claim: claim.write(body.stream, body.values, body.offset))
    return json_response(ChunksReceipt(body.stream, offset))


@routes("POST /claims/{id}/ask", WORK, holds_claim, QuestionReceipt)
async def ask(call: Call, id: PathName, body: QuestionBody) -> Response:
    """Gives up the claim to ask a person a question. The request is safe to repeat.

    After the answer or the timeout, any agent can claim the task, and finds the outcome in its `answers`.
    This does not use up an attempt.
    """
    timeout_s = None if body.timeout is None else to_seconds(body.timeout, "timeout")
    question = body.question, body.subject, body.answer_schema, body.approvers, timeout_s
    return json_response(QuestionReceipt(await _apply(call, id, lambda claim: claim.ask(*question))))


@routes("POST /claims/{id}/spend", WORK, holds_claim, ReportResponse)
async def spend(call: Call, id: PathName, body: SpendBody) -> Response:
    """Counts some spending against the budgets of the task's run and of the runs above it.

    Returns 402 `budget_exceeded` if that passes a budget. The amount still counts, unless it is `upfront`.
    The agent still holds the claim, and may complete the task. If it fails the task, that is not retried.
    """
    return await _report(
        call, id, lambda claim: claim.spend(body.name, body.amount, upfront=body.upfront, id=body.id)
    )


@routes("POST /claims/{id}/retry-after", WORK, holds_claim, ReportResponse)
async def retry_after(call: Call, id: PathName, body: RetryAfterBody) -> Response:
    """Gives up the claim, and has the task tried again later. This does not use up an attempt."""
    return await _report(
        call, id, lambda claim: claim_access.retry_after(call.access, claim, body.duration, body.scope)
    )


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


@routes("GET /peers", READ_OR_WORK, checked_in_route, list[Peer])
def list_peers(
    call: Call,
    tag: Annotated[list[str] | None, Query(description="A tag. Repeat it to require several.")] = None,
    queue: str | None = None,
    after: After = None,
    limit: Limit = 100,
) -> Response:
    """Lists the workers and external agents that are alive and take tasks, sorted by name.

    A restricted token sees those that serve one of its queues, and those that work in its own name.
    """
    found = claim_access.peers(call.access, tag or (), queue, after)
    return page_response(call.request, ((each.name, each) for each in found), limit)


async def _report(call: CallContext, claim_id: str, action: Callable[[ClaimReporter], None]) -> Response:
    def acknowledged(claim: ClaimReporter) -> ReportResponse:
        action(claim)
        return ReportResponse(claim.run_id, claim.step, claim.cancelled)

    return json_response(await _apply(call, claim_id, acknowledged))


async def _apply(call: CallContext, claim_id: str, action: Callable[[ClaimReporter], T]) -> T:
    try:
        return await claim_access.apply(call.service, call.access, claim_id, action)
    except BudgetExceeded as error:
        current = {"name": error.name, "spent": error.spent, "budget": error.budget}
        raise HttpError(402, "budget_exceeded", str(error), current=current) from None
