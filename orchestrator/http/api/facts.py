"""Facts, and the claims on markers."""

from functools import partial
from typing import Annotated, Any

from fastapi import Header, Query
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator.app.service import ByName
from orchestrator.coordination.markers.queries import Marker
from orchestrator.errors import Conflict
from orchestrator.events.envelope import FACT_PREFIX
from orchestrator.http.parameters import (
    After,
    AfterNumber,
    Body,
    Duration,
    Expected,
    Limit,
    Name,
    Wait,
    seconds,
    waiting,
)
from orchestrator.http.problems import HttpError
from orchestrator.http.responses import answer, by_cursor, page, versioned
from orchestrator.http.routing import ACT, LOOK_UP, WORK, Call, CallContext, Routes
from orchestrator.queries import delegation
from orchestrator.saga.fact import Fact

routes = Routes("facts")


class Value(Body):
    value: Any


class Values(Body):
    """`expect` has the version that was read of each, and of any others that they rest on."""

    values: dict[str, Any]
    expect: ByName[int]


class Stake(Body):
    """`agent` is the token's name, which is the default, or `TOKEN/name`, or one of its `acts_as`."""

    agent: str | None = None


class TimedStake(Stake):
    ttl: Duration = 30


@routes("GET /facts", LOOK_UP, list[Fact])
def list_facts(call: Call, prefix: str = "", after: After = None, limit: Limit = 100) -> Response:
    """By key."""
    found = by_cursor(
        lambda last, size: call.app.facts.list(prefix, after=last, limit=size), "key", after, limit
    )
    return page(call.request, found, limit)


@routes("GET /facts/{key}", LOOK_UP, Fact, also={304: {"description": "It has not changed"}})
async def get_fact(call: Call, key: Name, after_version: AfterNumber = 0, wait: Wait = "0") -> Response:
    """One that was never written is null, at version 0. With `wait`, it answers once past `after_version`."""
    fact, wait_s = await run_in_threadpool(call.app.facts.get, key), waiting(wait)
    if wait_s and fact.version <= after_version:
        await call.wait_for(call.service.feed.passes(FACT_PREFIX + key, after_version, wait_s))
        fact = await run_in_threadpool(call.app.facts.get, key)
    return versioned(call.request, fact)


@routes("PUT /facts/{key}", ACT, Fact)
def put_fact(
    call: Call,
    key: Name,
    body: Value,
    expected: Expected,
    if_none_match: Annotated[str | None, Header(description="`*`: only if it is new.")] = None,
) -> Response:
    """With `If-Match`, 412 if that version is old. Without it, only a new fact is written."""
    facts, is_any = call.app.facts, expected is None and "if-match" in call.request.headers
    if if_none_match is not None and (if_none_match.strip() != "*" or "if-match" in call.request.headers):
        raise HttpError(400, "invalid_input", "A write takes either If-Match, or If-None-Match: *.")
    if is_any:
        if not (current := facts.get(key)).version:
            raise Conflict(f"Fact {key!r} has never been written.", current)
        return versioned(call.request, facts.update(key, lambda _: body.value))
    try:
        return versioned(call.request, facts.put(key, body.value, expected_version=expected or 0))
    except Conflict as conflict:
        if expected is not None or if_none_match is not None:
            raise
        detail = f"Fact {key!r} exists. Send the ETag that you read of it as If-Match."
        return HttpError(428, "version_required", detail, {"ETag": f'"{conflict.current.version}"'}).response(
            conflict.current
        )


@routes("GET /fact-history/{key}", LOOK_UP, list[Fact])
def fact_history(call: Call, key: Name, after: AfterNumber = 0, limit: Limit = 100) -> Response:
    """Its versions, oldest first."""
    history = call.app.facts.history
    found = by_cursor(
        lambda last, size: history(key, after_version=last, limit=size), "version", after, limit
    )
    return page(call.request, found, limit)


@routes("GET /fact-batches", LOOK_UP, dict[str, Fact])
def get_facts(call: Call, key: Annotated[list[str], Query()]) -> Response:
    """Several, as they all were at one moment."""
    return answer(call.app.facts.get_many(key))


@routes("POST /fact-batches", ACT, dict[str, Fact])
def put_facts(call: Call, body: Values) -> Response:
    """All or none. After 409, `current` has them as they are."""
    return answer(call.app.facts.put_many(body.values, expect=body.expect))


@routes("GET /markers", LOOK_UP, list[Marker])
def list_markers(call: Call, prefix: str = "", after: After = None, limit: Limit = 100) -> Response:
    """Those that are claimed, by key."""
    found = by_cursor(
        lambda last, size: call.app.markers.list(prefix, after=last, limit=size), "key", after, limit
    )
    return page(call.request, found, limit)


@routes("GET /markers/{key}", LOOK_UP, Marker)
def get_marker(call: Call, key: Name) -> Response:
    return answer(call.app.markers.get(key))


@routes("POST /markers/{key}/claim", WORK, Marker)
def claim_marker(call: Call, key: Name, body: TimedStake) -> Response:
    """Join the line, or keep your place for `ttl` more. Then look at `winner`."""
    return _marker(
        call, call.app.markers.claim(key, call.caller.holder(body.agent), ttl=seconds(body.ttl, "ttl"))
    )


@routes("POST /markers/{key}/release", WORK, Marker)
def release_marker(call: Call, key: Name, body: Stake) -> Response:
    return _marker(call, call.app.markers.release(key, call.caller.holder(body.agent)))


def _marker(call: CallContext, marker: Marker) -> Response:
    [shown] = call.app._runtime.database.read(partial(delegation.of_markers, markers=[marker]))
    return answer(shown)
