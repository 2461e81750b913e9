"""What the console's pages read. They act through the public API."""

from functools import partial
from typing import Annotated

from fastapi import Query
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from orchestrator.app import admin
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.http.answers import answer
from orchestrator.http.api.runs import Wanted, filter_of
from orchestrator.http.parameters import After, Limit, Name
from orchestrator.http.routing import READ, Call, Routes
from orchestrator.limits import MAX_COUNT, check_name
from orchestrator.projections import summaries
from orchestrator.serving.pictures import picture

routes = Routes(None, prefix="/console/data")

Version = Annotated[int | None, Query(ge=1, le=MAX_COUNT)]

# What a run waits for can change with no event of its own.
_REFRESH_S = 3


@routes("GET /session", READ)
async def session(call: Call) -> Response:
    caller, sagas = call.caller, call.access.sagas()
    known: dict[str, object] = {"name": caller.name, "scopes": list(caller.scopes), "csrf": caller.csrf}
    acts_as = None if caller.acts_as is None else sorted(caller.acts_as)
    known |= {"acts_as": acts_as, "narrowed": caller.reach and str(caller.reach)}
    return answer(known | {"database": admin.name_of(call.app), "sagas": sagas})


@routes("GET /overview", READ)
def overview(call: Call) -> Response:
    return answer(call.service.gauges.read())


@routes("GET /runs", READ)
def runs(call: Call, wanted: Wanted, after: After = None, limit: Limit = 50) -> Response:
    checked = filter_of(call, wanted, after, limit + 1)
    found = call.app._runtime.database.read(partial(summaries.page, wanted=checked))
    return answer({"runs": found[:limit], "has_more": len(found) > limit})


@routes("GET /runs/{id}", READ)
async def run(call: Call, id: Name, at: Version = None, seen: Version = None) -> Response:
    """With `seen`, it first waits a while for the run to pass that version."""
    run_id = check_name(id, "The id")
    if seen is not None:
        moving = call.service.feed.passes(RUN_PREFIX + run_id, seen, _REFRESH_S)
        if await call.wait_for(moving) is None:
            return Response(status_code=204)
    return await run_in_threadpool(lambda: answer(picture(call.app._runtime.sources, run_id, at)))
