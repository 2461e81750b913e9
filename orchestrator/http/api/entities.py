"""This module has the routes that list entities, read their states, and call their handlers."""

from functools import partial
from typing import Annotated, Any

from fastapi import Query
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator.app import entity_operations
from orchestrator.app.entity_operations import CallOutcome, EntityDetails
from orchestrator.coordination.entities.queries import EntityStatus
from orchestrator.http.api.runs import run_url, status_after_wait
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import MAX_LIMIT, Duration, Limit, PathName, RequestBody, Wait, wait_seconds
from orchestrator.http.permissions import (
    READ,
    READ_OR_WORK,
    WORK_OR_OPERATE,
    can_call_entity,
    can_read_entity,
    checked_in_route,
)
from orchestrator.http.responses import json_response, page_response, read_in_batches
from orchestrator.http.routing import Call, RouteGroup
from orchestrator.limits import MAX_COUNT
from orchestrator.queries.entity_calls import EntityCall

routes = RouteGroup("entities")


@schema_name("CallHandler")
class CallBody(RequestBody):
    """This body calls a handler of an entity. `id` is the id of the call's run.

    With `delay`, the call joins the entity's queue only after that time.
    """

    handler: str
    input: Any = None
    id: str | None = None
    delay: Duration | None = None


@routes("GET /entities", READ, checked_in_route, list[EntityStatus])
def list_entities(
    call: Call,
    entity: Annotated[str | None, Query(description="The kind of entity, such as cart.")] = None,
    prefix: Annotated[str, Query(description="How the keys begin. It needs `entity`.")] = "",
    after: Annotated[str | None, Query(description="The previous page's last entry, as ENTITY:KEY.")] = None,
    limit: Limit = 100,
) -> Response:
    """Lists the entities that have ever accepted a call, in order of name and key."""
    fetch = partial(call.access.entities, entity, prefix)
    return page_response(call.request, read_in_batches(fetch, entity_operations.id_of, after, limit), limit)


@routes("POST /entities/{entity}/{key}/calls", WORK_OR_OPERATE, can_call_entity, CallOutcome, 201)
async def call_entity(
    call: Call, entity: PathName, key: PathName, body: CallBody, wait: Wait = "0"
) -> Response:
    """Queues a call of an entity's handler. With `wait`, it then waits for the call to end or to escalate.

    The response is 201 whenever the call was accepted, and its `status` says how far the call has got.
    Repeating the request with the same `id` returns the first call.
    """
    wait_s = wait_seconds(wait)
    run = await run_in_threadpool(partial(call.access.send, entity, key, **body.keywords("delay")))
    status = await status_after_wait(call, run.id, wait_s)
    headers = {"Location": run_url(call, run.id)}
    return await run_in_threadpool(
        lambda: json_response(entity_operations.outcome_of(call.app, status), 201, headers)
    )


@routes("GET /entities/{entity}/{key}/calls", READ, can_read_entity, list[EntityCall])
def list_entity_calls(
    call: Call,
    entity: PathName,
    key: PathName,
    after: Annotated[
        int | None, Query(ge=0, le=MAX_COUNT, description="The last version of the previous page.")
    ] = None,
    limit: Limit = 100,
) -> Response:
    """Lists the calls that an entity has accepted, newest first. A delayed call is accepted once due."""
    fetch = partial(call.access.entity_calls, entity, key)
    return page_response(call.request, read_in_batches(fetch, "version", after, limit), limit)


@routes("GET /entities/{entity}/{key}", READ_OR_WORK, can_read_entity, EntityDetails)
def get_entity(
    call: Call,
    entity: PathName,
    key: PathName,
    calls: Annotated[
        int,
        Query(ge=0, le=MAX_LIMIT, description="How many queued calls, and how many recent ones, to list."),
    ] = 0,
) -> Response:
    """Returns the state that an entity's last completed call left, without waiting for any handler.

    An entity that has never accepted a call has version 0.
    """
    if calls:
        call.caller.require_scope(READ)
    return json_response(call.access.entity(entity, key, calls))
