"""Serves the console's files, and signs people in and out.

MERGED: What the console's pages read. They act through the public API.
"""

from functools import cache, partial
from html import escape
from importlib.resources import files
from math import ceil
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import Query
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from orchestrator.app import operations
from orchestrator.app.access import Forbidden
from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.history.run_page import picture
from orchestrator.http import requests
from orchestrator.http.api.runs import Wanted, filter_of
from orchestrator.http.auth import SESSION_S, cookie_name, refuse_other_sites
from orchestrator.http.parameters import After, Limit, Name
from orchestrator.http.problems import HttpError
from orchestrator.http.responses import answer
from orchestrator.http.routing import PUBLIC, READ, Call, Routes
from orchestrator.http.state import site_of
from orchestrator.limits import MAX_COUNT, check_name
from orchestrator.queries import run_search

data_routes = Routes(None, prefix="/console/data")

Version = Annotated[int | None, Query(ge=1, le=MAX_COUNT)]

# What a run waits for can change with no event of its own.
_REFRESH_S = 3


@data_routes("GET /session", READ)
async def session(call: Call) -> Response:
    caller, sagas = call.caller, call.access.sagas()
    known: dict[str, object] = {"name": caller.name, "scopes": list(caller.scopes), "csrf": caller.csrf}
    acts_as = None if caller.acts_as is None else sorted(caller.acts_as)
    known |= {"acts_as": acts_as, "narrowed": caller.reach and str(caller.reach)}
    return answer(known | {"database": operations.name_of(call.app), "sagas": sagas})


@data_routes("GET /overview", READ)
def overview(call: Call) -> Response:
    return answer(call.service.gauges.read())


@data_routes("GET /runs", READ)
def runs(call: Call, wanted: Wanted, after: After = None, limit: Limit = 50) -> Response:
    checked = filter_of(call, wanted, after, limit + 1)
    found = call.app._runtime.database.read(partial(run_search.summaries, run_filter=checked))
    return answer({"runs": found[:limit], "has_more": len(found) > limit})


@data_routes("GET /runs/{id}", READ)
async def run(call: Call, id: Name, at: Version = None, seen: Version = None) -> Response:
    """With `seen`, it first waits a while for the run to pass that version."""
    run_id = check_name(id, "The id")
    if seen is not None:
        moving = call.service.feed.passes(RUN_PREFIX + run_id, seen, _REFRESH_S)
        if await call.wait_for(moving) is None:
            return Response(status_code=204)
    return await run_in_threadpool(lambda: answer(picture(call.app._runtime.sources, run_id, at)))


page_routes = Routes(None, prefix="")

_TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_FOR_SIGN_IN = "base.css", "icon.svg", "sign-in.js", "theme.js"
_FORM_BYTES = 16 * 1024
# A browser gives a cookie without a path the folder of the URL that set it, with any proxy's prefix.
_BESIDE_SIGN_IN = ""


@page_routes("GET /", PUBLIC)
async def front(request: Request) -> Response:
    """Without a session it is refused too, but with the form for a body."""
    try:
        await site_of(request).gate.admit(request, READ)
    except (HttpError, Forbidden) as error:
        if "text/html" not in request.headers.get("accept", ""):
            raise
        refusal = error if isinstance(error, HttpError) else HttpError(403, "forbidden", str(error))
        return _form(refusal, tell=refusal.status != 401)
    return HTMLResponse(_files()["index.html"])


@page_routes("GET /console/static/{name}", READ)
async def static(name: Name) -> Response:
    return _file(name)


@page_routes("GET /sign-in/{name}", PUBLIC)
async def static_for_sign_in(name: Name) -> Response:
    return _file(name if name in _FOR_SIGN_IN else "")


@page_routes("GET /sign-in", PUBLIC)
async def sign_in_by_link(request: Request, token: str | None = None) -> Response:
    # uvicorn writes its access log from this scope when the answer begins, also under a mount.
    request.scope["query_string"] = b""
    return _form(None) if token is None else await _signed_in(request, token)


@page_routes("POST /sign-in", PUBLIC)
async def sign_in(request: Request) -> Response:
    refuse_other_sites(request)
    body = bytearray()
    async for body in requests.parts(request, _FORM_BYTES):  # noqa: B007
        pass
    return await _signed_in(request, parse_qs(body.decode(errors="replace")).get("token", [""])[0])


@page_routes("POST /sign-out", READ)
def sign_out(call: Call) -> Response:
    call.site.gate.end_session(call.request)
    response = Response(status_code=204)
    response.delete_cookie(cookie_name(call.request), path=_BESIDE_SIGN_IN)
    return response


async def _signed_in(request: Request, token: str) -> Response:
    gate = site_of(request).gate
    try:
        caller = await gate.by_token(token.strip())
        if "read" not in caller.scopes:
            raise HttpError(
                403, "forbidden", f"The console needs the scope 'read', which token {caller.name!r} lacks."
            )
    except HttpError as refusal:
        return _form(refusal, tell=True)
    response, cookie = RedirectResponse("./", 303), await run_in_threadpool(gate.open_session, caller)
    is_secure, age_s = request.scope["scheme"] == "https", ceil(min(SESSION_S, caller.seconds_left))
    # Lax, so that a link to a run in a chat or an alert opens it. No GET changes anything.
    response.set_cookie(
        cookie_name(request),
        cookie,
        age_s,
        path=_BESIDE_SIGN_IN,
        secure=is_secure,
        httponly=True,
        samesite="lax",
    )
    return response


def _form(refusal: HttpError | None, *, tell: bool = False) -> Response:
    text = _files()["sign-in.html"].replace("{problem}", escape(refusal.detail) if refusal and tell else "")
    return HTMLResponse(text, refusal.status, refusal.headers) if refusal else HTMLResponse(text)


def _file(name: str) -> Response:
    kind = name.rpartition(".")[2]
    if name not in _files() or kind not in _TYPES:
        raise NotFound("The console has no such file.")
    return Response(_files()[name], media_type=_TYPES[kind])


@cache
def _files() -> dict[str, str]:
    return {
        each.name: each.read_text("utf-8")
        for each in (files(__package__) / "static").iterdir()
        if each.is_file()
    }
