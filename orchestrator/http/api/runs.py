"""This module has the routes that start runs, find them, and let an operator act on them."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Query
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator import argument_parsing
from orchestrator.app import internal_api, server_operations
from orchestrator.app.authorization import RunCriteria
from orchestrator.app.fail_fast_collections import FailFastDict, FailFastList
from orchestrator.app.run import Run
from orchestrator.errors import Conflict, Refused
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.plan import BackoffKind, OnFailure
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import (
    After,
    DespiteProgress,
    Duration,
    ExpectedVersion,
    Labels,
    Limit,
    PathName,
    RequestBody,
    Time,
    Wait,
    encode_segment,
    wait_seconds,
)
from orchestrator.http.permissions import (
    OPERATE,
    READ,
    READ_OR_WORK,
    SIGNAL_OR_OPERATE,
    WORK_OR_OPERATE,
    can_change_run,
    can_read_run,
    checked_in_route,
)
from orchestrator.http.responses import (
    NOT_MODIFIED,
    json_response,
    page_response,
    read_in_batches,
    relative_url,
    versioned_response,
)
from orchestrator.http.routing import API_PREFIX, Call, CallContext, RouteGroup
from orchestrator.queries.run_status import RunStatus, step_with_result
from orchestrator.rules.state import MOVING_STATUSES, Status
from orchestrator.saga.debounce import Debounce
from orchestrator.saga.retry import Retry

routes = RouteGroup("runs")


# A number is stored as text, so a filter finds it by its digits.
LabelValue = str | int | float
Budget = Annotated[
    FailFastDict[int | float] | None,
    Field(description='The most that a run and its descendants may spend, such as {"tokens": 1000}.'),
]


@schema_name("Debouncing")
class DebounceBody(RequestBody):
    """A debounce makes a burst of starts with the same `key` give one run, which gets the latest input.

    The run begins once `period` has passed without another start, or `max_wait` after the first start.
    """

    key: str | int
    period: Duration
    max_wait: Duration | None = None


@schema_name("Start")
class StartBody(RequestBody):
    """This body starts one run of a saga."""

    saga: str
    input: Any = None
    id: str | None = None
    labels: FailFastDict[LabelValue] | None = None
    delay: Duration | None = None
    priority: int = 0
    debounce: DebounceBody | None = None
    budget: Budget = None


@schema_name("StartMany")
class StartManyBody(RequestBody):
    """This body starts one run of a saga for each input."""

    saga: str
    inputs: list[Any]
    ids: FailFastList[str] | None = None
    labels: FailFastDict[LabelValue] | None = None
    priority: int = 0
    budget: Budget = None


@schema_name("Retrying")
class RetryBody(RequestBody):
    """A retry policy says how often, and after what delays, a failed task is tried again."""

    max_attempts: int = 3
    initial_delay: Duration = 1
    max_delay: Duration = 10
    backoff: BackoffKind = "exponential"
    jitter: bool = True


@schema_name("Enqueue")
class EnqueueBody(RequestBody):
    """This body creates a standalone task."""

    name: str
    input: Any = None
    queue: str = "default"
    id: str | None = None
    priority: int = 0
    delay: Duration | None = None
    retry: RetryBody | None = None
    on_failure: OnFailure = "compensate"
    assign: str | None = None
    pin: str | None = None
    requires: FailFastList[str] = []
    key: str | int | None = None
    labels: FailFastDict[LabelValue] | None = None
    budget: Budget = None


@schema_name("Signal")
class SignalBody(RequestBody):
    """This body sends a signal to a run."""

    name: str
    payload: Any = None
    id: str | None = None


@schema_name("Cancel")
class CancelBody(RequestBody):
    """This body cancels a run. The `reason` is recorded in the event log."""

    reason: str = ""


@schema_name("Rerun")
class RerunBody(RequestBody):
    """This body starts a run again. `id` is the id of the new run."""

    id: str | None = None


@schema_name("Started")
@dataclass(frozen=True, slots=True)
class StartedResponse:
    """This response has the ids of the runs that were started, in the order of their inputs."""

    ids: list[str]


@schema_name("Result")
@dataclass(frozen=True, slots=True)
class ResultResponse:
    """This response has the result of one step of a completed run."""

    result: Any


@dataclass(frozen=True, slots=True)
class BriefStatusResponse:
    """This response has all that a token with only the `signal` scope may learn about a run."""

    id: str
    status: str
    version: int


async def _run_criteria(
    status: Annotated[list[Status] | None, Query()] = None,
    saga: str | None = None,
    label: Labels = None,
    waiting_for: str | None = None,
    parent: str | None = None,
    since: Time = None,
    until: Time = None,
) -> RunCriteria:
    return RunCriteria(
        status=status,
        saga=saga,
        since=argument_parsing.age_or_time(since, "since"),
        until=argument_parsing.age_or_time(until, "until"),
        labels=argument_parsing.pairs(label, "label"),
        waiting_for=waiting_for,
        parent=parent,
    )


RunQuery = Annotated[RunCriteria, Depends(_run_criteria)]


@routes("POST /runs", WORK_OR_OPERATE, checked_in_route, RunStatus, 201)
def start(call: Call, body: StartBody) -> Response:
    """Starts a run.

    Repeating the request with the same id and input returns the same run. The same id with a different input
    returns 409. With `debounce`, every start of a burst returns the same run.
    """
    debounce = body.debounce and Debounce(**body.debounce.keywords("period", "max_wait"))
    options: dict[str, Any] = body.keywords("delay") | {"debounce": debounce}
    return _created_response(call, call.access.start(**options))


@routes("POST /run-batches", WORK_OR_OPERATE, checked_in_route, StartedResponse, 201)
def start_many(call: Call, body: StartManyBody) -> Response:
    """Starts one run for each input. Either all the runs are started, or none is."""
    call.access.check_saga(body.saga)
    return json_response(StartedResponse([run.id for run in call.app.start_many(**body.keywords())]), 201)


@routes("POST /tasks", WORK_OR_OPERATE, checked_in_route, RunStatus, 201)
def enqueue(call: Call, body: EnqueueBody) -> Response:
    """Creates a standalone task for an external agent to claim. The task is stored as a run with one step."""
    retry = body.retry and Retry(**body.retry.keywords("initial_delay", "max_delay"))
    options: dict[str, Any] = body.keywords("delay") | {"retry": retry}
    return _created_response(call, call.access.enqueue(**options))


@routes("GET /runs", READ, checked_in_route, list[RunStatus])
def list_runs(call: Call, criteria: RunQuery, after: After = None, limit: Limit = 100) -> Response:
    """Lists runs, newest first."""
    found = read_in_batches(partial(call.access.runs, criteria), "id", after, limit)
    return page_response(call.request, found, limit)


@routes("GET /runs/{id}/result", READ_OR_WORK, can_read_run, ResultResponse)
async def get_result(call: Call, id: PathName, of: str | None = None, wait: Wait = "0") -> Response:
    """Returns the result of the step or call named by `of`, or else the run's own result.

    A result that is stored as an artifact is returned in full. Returns 409 unless the run has completed.
    """
    status = await status_after_wait(call, id, wait_seconds(wait))
    if status.ended_at is None:
        raise Refused(f"Run {id!r} is still {status.status}, so it has no result yet.")
    _, step = step_with_result(status, of)
    return await run_in_threadpool(lambda: json_response(ResultResponse(call.app.artifact(step.result))))


@routes("GET /runs/{id}", READ_OR_WORK, can_read_run, RunStatus, responses=NOT_MODIFIED)
async def get_run(call: Call, id: PathName, wait: Wait = "0") -> Response:
    """Returns a run's status. With `wait`, it first waits for the run to end or to need an operator."""
    return versioned_response(call.request, await status_after_wait(call, id, wait_seconds(wait)))


@routes("POST /runs/{id}/signals", SIGNAL_OR_OPERATE, can_change_run, RunStatus | BriefStatusResponse)
def signal(
    call: Call,
    id: PathName,
    body: SignalBody,
    expected: ExpectedVersion,
    despite_progress: DespiteProgress = False,
) -> Response:
    """Sends a signal to a run, which keeps it until a step waits for it.

    Repeating the request with the same `name` and `id` changes nothing.
    """
    run = call.app.get(id)

    def visible(status: RunStatus) -> RunStatus | BriefStatusResponse:
        if {*call.caller.scopes} == {"signal"}:
            return BriefStatusResponse(status.id, status.status, status.version)
        return status

    try:
        run.signal(
            body.name, body.payload, id=body.id, expected_version=expected, despite_progress=despite_progress
        )
    except Conflict as error:
        error.current = error.current and visible(error.current)
        raise
    return versioned_response(call.request, visible(run.status()))


@routes("POST /runs/{id}/cancel", OPERATE, can_change_run, RunStatus)
def cancel(
    call: Call,
    id: PathName,
    body: CancelBody,
    expected: ExpectedVersion,
    despite_progress: DespiteProgress = False,
) -> Response:
    """Stops a run and undoes it."""
    run = call.app.get(id)
    run.cancel(body.reason, expected_version=expected, despite_progress=despite_progress)
    return versioned_response(call.request, run.status())


@routes("POST /runs/{id}/rerun", OPERATE, can_change_run, RunStatus, 201)
def rerun(call: Call, id: PathName, body: RerunBody, expected: ExpectedVersion) -> Response:
    """Starts a new run with the same input and labels as this run.

    The original run does not change, so pass an `id` to make the request safe to repeat.
    """
    run = call.app.get(id)
    internal_api.check_version(run, expected)
    return _created_response(call, call.access.rerun(id, body.id))


def _created_response(call: CallContext, run: Run) -> Response:
    response = versioned_response(call.request, run.status(), 201)
    response.headers["Location"] = run_url(call, run.id)
    return response


def run_url(call: CallContext, run_id: str) -> str:
    """Returns the URL of a run, relative to that of the request."""
    return relative_url(call.request, f"{API_PREFIX}/runs/{encode_segment(run_id)}")


async def status_after_wait(call: CallContext, run_id: str, wait_s: float) -> RunStatus:
    """Returns a run's status, after waiting up to `wait_s` for the run to end or to need an operator."""
    status = await run_in_threadpool(server_operations.run_status, call.app, run_id)
    if not wait_s or status.status not in MOVING_STATUSES:
        return status
    await call.long_poll(call.service.event_feed.wait_for_run(RUN_PREFIX + run_id, wait_s))
    return await run_in_threadpool(server_operations.run_status, call.app, run_id)
