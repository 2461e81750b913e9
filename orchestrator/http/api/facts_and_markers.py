"""This module has the routes for facts (shared, versioned values) and markers (keys agents compete for)."""

from typing import Annotated, Any

from fastapi import Header, Query
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator.app import claim_access, server_operations
from orchestrator.app.fail_fast_collections import FailFastDict
from orchestrator.coordination.markers.queries import Marker
from orchestrator.errors import Conflict
from orchestrator.events.envelope import FACT_PREFIX
from orchestrator.http.error_responses import HttpError
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import (
    After,
    AfterVersion,
    Duration,
    ExpectedVersion,
    Limit,
    PathName,
    RequestBody,
    Wait,
    to_seconds,
    wait_seconds,
)
from orchestrator.http.permissions import READ_OR_WORK, WORK, WORK_OR_OPERATE, unrestricted_only
from orchestrator.http.responses import (
    NOT_MODIFIED,
    json_response,
    page_response,
    read_in_batches,
    versioned_response,
)
from orchestrator.http.routing import Call, CallContext, RouteGroup
from orchestrator.saga.fact import Fact

routes = RouteGroup("facts")


@schema_name("Value")
class FactBody(RequestBody):
    """This body has the new value of a shared fact (a versioned value)."""

    value: Any


@schema_name("Values")
class FactBatchBody(RequestBody):
    """This body writes several shared facts (versioned values) together.

    `expect` has the version at which the client read each of them, and any other facts that the new values
    depend on.
    """

    values: dict[str, Any]
    expect: FailFastDict[int]


@schema_name("Stake")
class MarkerAgentBody(RequestBody):
    """This body names the agent that has a claim on a marker (a key that agents compete for).

    `agent` is the access token's name by default. It may also be one of the token's aliases (`acts_as`), or
    the token's name followed by a slash and a suffix.

    `claim_id` is the id of the caller's claim on a task. `agent` is then by default the task's idempotency
    key, which stays the same when another agent continues the task.
    """

    agent: str | None = None
    claim_id: str | None = None


@schema_name("TimedStake")
class MarkerClaimBody(MarkerAgentBody):
    """This body claims a marker (a key that agents compete for) for `agent`, until `ttl` has passed.

    With `claim_id`, the marker also stays claimed until that task ends, and is released if the task is
    undone, unless `detach` is true.
    """

    ttl: Duration = 30
    detach: bool = False


@routes("GET /facts", READ_OR_WORK, unrestricted_only, list[Fact])
def list_facts(call: Call, prefix: str = "", after: After = None, limit: Limit = 100) -> Response:
    """Lists the shared facts (versioned values), sorted by key."""
    found = read_in_batches(
        lambda last, size: call.app.facts.list(prefix, after=last, limit=size), "key", after, limit
    )
    return page_response(call.request, found, limit)


@routes("GET /facts/{key}", READ_OR_WORK, unrestricted_only, Fact, responses=NOT_MODIFIED)
async def get_fact(call: Call, key: PathName, after_version: AfterVersion = 0, wait: Wait = "0") -> Response:
    """Returns a shared fact (a versioned value).

    A fact that has never been written has the value null and the version 0. With `wait`, the request first
    waits for the fact's version to be greater than `after_version`.
    """
    fact, wait_s = await run_in_threadpool(call.app.facts.get, key), wait_seconds(wait)
    if wait_s and fact.version <= after_version:
        await call.long_poll(
            call.service.event_feed.wait_for_version(FACT_PREFIX + key, after_version, wait_s)
        )
        fact = await run_in_threadpool(call.app.facts.get, key)
    return versioned_response(call.request, fact)


@routes("PUT /facts/{key}", WORK_OR_OPERATE, unrestricted_only, Fact)
def put_fact(
    call: Call,
    key: PathName,
    body: FactBody,
    expected: ExpectedVersion,
    if_none_match: Annotated[
        str | None, Header(description="Send `*` to write the fact only if it is new.")
    ] = None,
) -> Response:
    """Writes a shared fact (a versioned value).

    With `If-Match`, returns 412 if the fact has a different version. Without `If-Match`, it only creates a
    new fact, and returns 428 if the fact exists.
    """
    facts, matches_any_version = call.app.facts, expected is None and "if-match" in call.request.headers
    if if_none_match is not None and (if_none_match.strip() != "*" or "if-match" in call.request.headers):
        raise HttpError(400, "invalid_input", "A write takes either If-Match, or If-None-Match: *.")
    if matches_any_version:
        if not (current := facts.get(key)).version:
            raise Conflict(f"Fact {key!r} has never been written.", current)
        return versioned_response(call.request, facts.update(key, lambda _: body.value))
    try:
        return versioned_response(call.request, facts.put(key, body.value, expected_version=expected or 0))
    except Conflict as conflict:
        if expected is not None or if_none_match is not None:
            raise
        detail = f"Fact {key!r} exists. Send the ETag that you read of it as If-Match."
        etag = {"ETag": f'"{conflict.current.version}"'}
        raise HttpError(428, "version_required", detail, etag, conflict.current) from None


@routes("GET /fact-history/{key}", READ_OR_WORK, unrestricted_only, list[Fact])
def fact_history(call: Call, key: PathName, after: AfterVersion = 0, limit: Limit = 100) -> Response:
    """Lists every value that a shared fact (a versioned value) has had, oldest first."""
    history = call.app.facts.history
    found = read_in_batches(
        lambda last, size: history(key, after_version=last, limit=size), "version", after, limit
    )
    return page_response(call.request, found, limit)


@routes("GET /fact-batches", READ_OR_WORK, unrestricted_only, dict[str, Fact])
def get_facts(call: Call, key: Annotated[list[str], Query()]) -> Response:
    """Returns several shared facts (versioned values) as they all were at the same moment."""
    return json_response(call.app.facts.get_many(key))


@routes("POST /fact-batches", WORK_OR_OPERATE, unrestricted_only, dict[str, Fact])
def put_facts(call: Call, body: FactBatchBody) -> Response:
    """Writes several shared facts (versioned values), either all or none.

    Returns 409 if a version in `expect` is outdated. The error's `current` then has the present values.
    """
    return json_response(call.app.facts.put_many(body.values, expect=body.expect))


@routes("GET /markers", READ_OR_WORK, unrestricted_only, list[Marker])
def list_markers(call: Call, prefix: str = "", after: After = None, limit: Limit = 100) -> Response:
    """Lists the markers (keys that agents compete for) that some agent has claimed, sorted by key."""
    found = read_in_batches(
        lambda last, size: call.app.markers.list(prefix, after=last, limit=size), "key", after, limit
    )
    return page_response(call.request, found, limit)


@routes("GET /markers/{key}", READ_OR_WORK, unrestricted_only, Marker)
def get_marker(call: Call, key: PathName) -> Response:
    """Returns a marker (a key that agents compete for), with the agents that claim it and the winner."""
    return json_response(call.app.markers.get(key))


@routes("POST /markers/{key}/claim", WORK, unrestricted_only, Marker)
def claim_marker(call: Call, key: PathName, body: MarkerClaimBody) -> Response:
    """Claims a marker (a key that agents compete for), or renews the agent's claim, for `ttl` from now.

    Several agents can claim the same marker. The response's `winner` says which of them has won.
    """
    markers, agent = claim_access.markers_and_agent(call.service, call.access, body.claim_id, body.agent)
    return _marker_response(
        call, markers.claim(key, agent, ttl=to_seconds(body.ttl, "ttl"), detach=body.detach)
    )


@routes("POST /markers/{key}/release", WORK, unrestricted_only, Marker)
def release_marker(call: Call, key: PathName, body: MarkerAgentBody) -> Response:
    """Withdraws an agent's claim on a marker (a key that agents compete for)."""
    markers, agent = claim_access.markers_and_agent(call.service, call.access, body.claim_id, body.agent)
    return _marker_response(call, markers.release(key, agent))


def _marker_response(call: CallContext, marker: Marker) -> Response:
    return json_response(server_operations.marker_with_via(call.app, marker))
