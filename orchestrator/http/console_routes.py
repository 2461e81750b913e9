"""This module serves the console: its static files, the data for its pages, and signing in and out."""

from html import escape
from math import ceil
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import Query
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from orchestrator.app import internal_api
from orchestrator.app.authentication import SESSION_S, Unauthorized
from orchestrator.app.authorization import Forbidden
from orchestrator.console import static_files
from orchestrator.console.call_list import CallQuery
from orchestrator.console.entity_page import event_rows
from orchestrator.console.output import output_after, output_at
from orchestrator.console.run_page import changes_since, run_page_data
from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.http.api.runs import RunQuery
from orchestrator.http.auth import authorize, check_same_site, cookie_name
from orchestrator.http.error_responses import as_http_error
from orchestrator.http.parameters import After, AfterVersion, Limit, PathName
from orchestrator.http.permissions import (
    PUBLIC,
    READ,
    can_read_entity,
    can_read_run,
    checked_in_route,
    no_private_data,
    unrestricted_only,
)
from orchestrator.http.requests import read_body
from orchestrator.http.responses import json_response
from orchestrator.http.routing import Call, RouteGroup, server_of
from orchestrator.limits import MAX_COUNT, check_name

data_routes = RouteGroup(None, prefix="/console/data")
page_routes = RouteGroup(None, prefix="")

Version = Annotated[int | None, Query(ge=1, le=MAX_COUNT)]
Offset = Annotated[int | None, Query(ge=0, le=MAX_COUNT)]

# A run's page is refreshed this often even without new events, because what the run waits for can change.
_REFRESH_S = 3
# The navigation counts the open escalations only up to this many, since every page asks for that count.
_MAX_COUNTED = 1_000
_MEDIA_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_SIGN_IN_FILES = "base.css", "icon.svg", "sign-in.js", "theme.js"
_MAX_FORM_BYTES = 16 * 1024
# A browser limits a cookie without a path to the folder of the URL that set it, including a proxy's prefix.
_COOKIE_PATH = ""


@data_routes("GET /session", READ, checked_in_route)
async def session(call: Call) -> Response:
    caller = call.caller
    return json_response(
        {
            "name": caller.name,
            "scopes": list(caller.scopes),
            "csrf": caller.csrf_token,
            "acts_as": None if caller.acts_as is None else sorted(caller.acts_as),
            "narrowed": caller.restriction and str(caller.restriction),
            "database": internal_api.database_name(call.app),
            "sagas": call.access.sagas(with_handlers=True),
            "entities": call.access.readable_entities(),
            "handlers": {entity: list(own) for entity, own in call.access.handlers(call=True).items()},
        }
    )


@data_routes("GET /overview", READ, unrestricted_only)
def overview(call: Call) -> Response:
    return json_response(call.service.stats.read())


@data_routes("GET /inbox", READ, checked_in_route)
def inbox_counts(call: Call) -> Response:
    escalations, questions = call.access.inbox_counts(_MAX_COUNTED)
    return json_response({"escalations": escalations, "questions": questions, "most": _MAX_COUNTED})


@data_routes("GET /runs", READ, checked_in_route)
def run_list(call: Call, criteria: RunQuery, after: After = None, limit: Limit = 50) -> Response:
    found = call.access.run_summaries(criteria, after, limit + 1)
    return json_response({"runs": found[:limit], "has_more": len(found) > limit})


@data_routes("GET /runs/{id}/changes", READ, can_read_run)
def run_changes(call: Call, id: PathName, after: AfterVersion = 0) -> Response:
    """Describes what has happened to a run after the version `after`.

    The console shows this to an operator whose action was refused because the run had changed meanwhile.
    """
    return json_response(changes_since(call.app.get(id), after))


@data_routes("GET /runs/{id}/output", READ, can_read_run)
async def run_output(call: Call, id: PathName, at: Version = None, seen: AfterVersion = 0) -> Response:
    """Returns the ends of a run's output streams as of the version `at`.

    Without `at`, it waits a few seconds for events after the version `seen`, and returns what they change.
    """
    run_id = check_name(id, "The id")
    if at is not None:
        return await run_in_threadpool(lambda: json_response(output_at(call.app.get(run_id), at)))
    wait = call.service.event_feed.wait_for_version(RUN_PREFIX + run_id, seen, _REFRESH_S)
    if not await call.long_poll(wait):
        return Response(status_code=204)
    return await run_in_threadpool(lambda: json_response(output_after(call.app.get(run_id), seen)))


@data_routes("GET /runs/{id}", READ, can_read_run)
async def run_page(
    call: Call,
    id: PathName,
    at: Version = None,
    seen: Version = None,
    only_if_changed: bool = False,
    offset: Offset = None,
    find: str = "",
    step: str | None = None,
) -> Response:
    """Returns the data for the console's page about one run.

    `seen` is the run's version that the browser already has. With it, the request first waits a few seconds
    for a later version. If none comes, `only_if_changed` asks for an empty response, which spares the server
    from replaying the run. `offset`, `find` and `step` pick a page of the run's calls.
    """
    run_id = check_name(id, "The id")
    if seen is not None:
        wait = call.service.event_feed.wait_for_version(RUN_PREFIX + run_id, seen, _REFRESH_S)
        has_changed = await call.long_poll(wait)
        if has_changed is None or (only_if_changed and not has_changed):
            return Response(status_code=204)
    query = CallQuery(offset, find, step)
    return await run_in_threadpool(lambda: json_response(run_page_data(call.app, run_id, at, query)))


@data_routes("GET /entities/{entity}/{key}/events", READ, can_read_entity)
def entity_events(
    call: Call, entity: PathName, key: PathName, after: AfterVersion = 0, limit: Limit = 20
) -> Response:
    return json_response(event_rows(call.app, entity, key, after, limit))


@page_routes("GET /", PUBLIC)
async def index(request: Request) -> Response:
    """Returns the console. A browser that is not signed in gets an error status with the sign-in form."""
    try:
        await authorize(server_of(request).authenticator, request, READ)
    except (Unauthorized, Forbidden) as error:
        if "text/html" not in request.headers.get("accept", ""):
            raise
        return _refused_form(request, error, show_reason=isinstance(error, Forbidden))
    return HTMLResponse(static_files()["index.html"])


@page_routes("GET /console/static/{name}", READ, no_private_data)
async def static_file(name: PathName) -> Response:
    return _file_response(name)


@page_routes("GET /sign-in/{name}", PUBLIC)
async def sign_in_file(name: PathName) -> Response:
    return _file_response(name if name in _SIGN_IN_FILES else "")


@page_routes("GET /sign-in", PUBLIC)
async def sign_in_by_link(request: Request, token: str | None = None) -> Response:
    # This keeps the token out of any access log, which uvicorn writes from the scope, even under a mount.
    request.scope["query_string"] = b""
    return HTMLResponse(_sign_in_form()) if token is None else await _sign_in(request, token)


@page_routes("POST /sign-in", PUBLIC)
async def sign_in_by_form(request: Request) -> Response:
    check_same_site(request)
    form = parse_qs((await read_body(request, _MAX_FORM_BYTES)).decode(errors="replace"))
    return await _sign_in(request, form.get("token", [""])[0])


@page_routes("POST /sign-out", READ, no_private_data)
def sign_out(call: Call) -> Response:
    name = cookie_name(call.request)
    call.server.authenticator.end_session(call.request.cookies.get(name, ""))
    response = Response(status_code=204)
    response.delete_cookie(name, path=_COOKIE_PATH)
    return response


async def _sign_in(request: Request, token: str) -> Response:
    authenticator = server_of(request).authenticator
    try:
        caller = await authenticator.by_token(token.strip())
        if "read" not in caller.scopes:
            raise Forbidden(f"The console needs the scope 'read', which token {caller.name!r} lacks.")
    except (Unauthorized, Forbidden) as error:
        return _refused_form(request, error, show_reason=True)
    response = RedirectResponse("./", 303)
    response.set_cookie(
        cookie_name(request),
        await run_in_threadpool(authenticator.open_session, caller),
        max_age=ceil(min(SESSION_S, caller.seconds_left)),
        path=_COOKIE_PATH,
        secure=request.scope["scheme"] == "https",
        httponly=True,
        # With "lax", a link to a run in a chat or an alert opens signed in. No GET changes anything.
        samesite="lax",
    )
    return response


def _sign_in_form(problem: str = "") -> str:
    return static_files()["sign-in.html"].replace("{problem}", escape(problem))


def _refused_form(request: Request, error: Exception, *, show_reason: bool) -> Response:
    refusal = as_http_error(error, request)
    return HTMLResponse(_sign_in_form(refusal.detail if show_reason else ""), refusal.status, refusal.headers)


def _file_response(name: str) -> Response:
    extension = name.rpartition(".")[2]
    if name not in static_files() or extension not in _MEDIA_TYPES:
        raise NotFound("The console has no such file.")
    return Response(static_files()[name], media_type=_MEDIA_TYPES[extension])
