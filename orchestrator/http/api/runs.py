"""Starting runs, finding them, and stepping in."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import Depends, Query
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator import parsing
from orchestrator.app import operations, run_commands
from orchestrator.app.arguments import run_filter
from orchestrator.app.run import Run
from orchestrator.app.service import ByName, Items
from orchestrator.errors import Conflict, Refused
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.plan import Backoff, OnFailure
from orchestrator.http.parameters import (
    After,
    Body,
    Duration,
    Expected,
    Labels,
    Lenient,
    Limit,
    Name,
    Time,
    Wait,
    encoded,
    waiting,
)
from orchestrator.http.responses import answer, by_cursor, link, page, versioned
from orchestrator.http.routing import ACT, API, LOOK_UP, OPERATE, READ, SIGNAL, Call, CallContext, Routes
from orchestrator.limits import check_name
from orchestrator.queries.run_search import RunFilter
from orchestrator.queries.run_status import RunStatus, step_with_result
from orchestrator.rules.state import MOVING_STATUSES, Status
from orchestrator.saga.retry import Retry

routes = Routes("runs")


class Start(Body):
    saga: str
    input: Any = None
    id: str | None = None
    labels: ByName[str] | None = None
    delay: Duration | None = None
    priority: int = 0


class StartMany(Body):
    saga: str
    inputs: list[Any]
    ids: Items[str] | None = None
    labels: ByName[str] | None = None
    priority: int = 0


class Retrying(Body):
    max_attempts: int = 3
    initial_delay: Duration = 1
    max_delay: Duration = 10
    backoff: Backoff = "exponential"
    jitter: bool = True


class Enqueue(Body):
    name: str
    input: Any = None
    queue: str = "default"
    id: str | None = None
    priority: int = 0
    delay: Duration | None = None
    retry: Retrying | None = None
    on_failure: OnFailure = "compensate"
    assign: str | None = None
    pin: str | None = None
    requires: Items[str] = []
    key: str | int | None = None
    labels: ByName[str] | None = None


class Signal(Body):
    name: str
    payload: Any = None
    id: str | None = None


class Cancel(Body):
    reason: str = ""


class Rerun(Body):
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Started:
    ids: list[str]


@dataclass(frozen=True, slots=True)
class Result:
    result: Any


async def _wanted(
    status: Annotated[list[Status] | None, Query()] = None,
    saga: str | None = None,
    label: Labels = None,
    waiting_for: str | None = None,
    parent: str | None = None,
    since: Time = None,
    until: Time = None,
) -> dict[str, Any]:
    span = parsing.age_or_time(since, "since"), parsing.age_or_time(until, "until")
    labels = parsing.pairs(label, "label")
    return {
        "status": status,
        "saga": saga,
        "labels": labels,
        "waiting_for": waiting_for,
        "parent": parent,
        "span": span,
    }


Wanted = Annotated[dict[str, Any], Depends(_wanted)]


def filter_of(call: CallContext, wanted: dict[str, Any], after: str | None, limit: int) -> RunFilter:
    checked = run_filter(call.app._runtime.database, **wanted, after=after, limit=limit)
    return replace(checked, restriction=call.caller.reach)


@routes("POST /runs", ACT, RunStatus, 201)
def start(call: Call, body: Start) -> Response:
    """The same id and input again gives the same run, and another input 409."""
    return _created(call, call.access.start(**body.keywords("delay")))


@routes("POST /run-batches", ACT, Started, 201)
def start_many(call: Call, body: StartMany) -> Response:
    """A run for each input: all of them, or none."""
    call.access.check_saga(body.saga)
    return answer(Started([run.id for run in call.app.start_many(**body.keywords())]), 201)


@routes("POST /tasks", ACT, RunStatus, 201)
def enqueue(call: Call, body: Enqueue) -> Response:
    """A lone task for an agent to claim, as a run with one step."""
    retry = body.retry and Retry(**body.retry.keywords("initial_delay", "max_delay"))
    given: dict[str, Any] = body.keywords("delay") | {"retry": retry}
    return _created(call, call.access.enqueue(**given))


@routes("GET /runs", READ, list[RunStatus])
def list_runs(call: Call, wanted: Wanted, after: After = None, limit: Limit = 100) -> Response:
    """Newest first."""
    found = by_cursor(
        lambda last, size: call.access.runs(filter_of(call, wanted, last, size)), "id", after, limit
    )
    return page(call.request, found, limit)


@routes("GET /runs/{id}/result", LOOK_UP, Result)
async def get_result(call: Call, id: Name, of: str | None = None, wait: Wait = "0") -> Response:
    """That of the step `of`, or of the last one, with its artifacts read. 409 unless the run completed."""
    status = await _settled(call, id, waiting(wait))
    if status.ended_at is None:
        raise Refused(f"Run {id!r} is still {status.status}, so it has no result yet.")
    _, step = step_with_result(status, of)
    return await run_in_threadpool(lambda: answer(Result(call.app.artifact(step.result))))


@routes("GET /runs/{id}", LOOK_UP, RunStatus, also={304: {"description": "It has not changed"}})
async def get_run(call: Call, id: Name, wait: Wait = "0") -> Response:
    """With `wait`, it answers once the run has ended or needs a person, or the time is over."""
    return versioned(call.request, await _settled(call, id, waiting(wait)))


@dataclass(frozen=True, slots=True)
class Standing:
    """All that a token with only the scope `signal` learns of a run."""

    id: str
    status: str
    version: int


@routes("POST /runs/{id}/signals", SIGNAL, RunStatus | Standing)
def signal(
    call: Call, id: Name, body: Signal, expected: Expected, despite_progress: Lenient = False
) -> Response:
    """It is kept until a step waits for it. The same name and id again changes nothing."""
    run, runtime = call.app.get(id), call.app._runtime

    def shown(status: RunStatus) -> RunStatus | Standing:
        return (
            Standing(status.id, status.status, status.version)
            if {*call.caller.scopes} == {"signal"}
            else status
        )

    try:
        run_commands.signal(runtime, id, body.name, body.payload, body.id, expected, lenient=despite_progress)
    except Conflict as error:
        error.current = error.current and shown(error.current)
        raise
    return versioned(call.request, shown(run.status()))


@routes("POST /runs/{id}/cancel", OPERATE, RunStatus)
def cancel(
    call: Call, id: Name, body: Cancel, expected: Expected, despite_progress: Lenient = False
) -> Response:
    """Stop the run, and undo it."""
    run = call.app.get(id)
    run_commands.cancel(call.app._runtime, id, body.reason, expected, lenient=despite_progress)
    return versioned(call.request, run.status())


@routes("POST /runs/{id}/rerun", OPERATE, RunStatus, 201)
def rerun(call: Call, id: Name, body: Rerun, expected: Expected) -> Response:
    """A new run of the same input and labels. This one does not change, so give `id` to do it once."""
    run = call.app.get(id)
    operations.check_version(run, expected)
    return _created(call, call.access.rerun(id, body.id))


def _created(call: CallContext, run: Run) -> Response:
    response = versioned(call.request, run.status(), 201)
    response.headers["Location"] = link(call.request, f"{API}/runs/{encoded(run.id)}")
    return response


async def _settled(call: CallContext, run_id: str, wait_s: float) -> RunStatus:
    look = Run(call.app._runtime, check_name(run_id, "The id")).status
    status = await run_in_threadpool(look)
    if not wait_s or status.status not in MOVING_STATUSES:
        return status
    await call.wait_for(call.service.feed.run_settles(RUN_PREFIX + run_id, wait_s))
    return await run_in_threadpool(look)
