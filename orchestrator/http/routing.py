"""Declares routes. None can be declared without its scopes, which are checked before its body is read."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from time import perf_counter
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.app.access import Access, Caller
from orchestrator.app.event_feed import TooManyWaiters
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.service import Service
from orchestrator.errors import Conflict, InvalidInput, nearest
from orchestrator.http import permissions, problems, requests
from orchestrator.http.auth import refuse_expired
from orchestrator.http.parameters import decoded
from orchestrator.http.problems import HttpError
from orchestrator.http.requests import while_connected
from orchestrator.http.state import ServerState, site_of

F = TypeVar("F", bound=Callable[..., Any])
Scopes = tuple[str, ...]
Handler = Callable[[Request], Coroutine[Any, Any, Response]]

API = "/api/v1"
CALL = "orchestrator.call"
# A caller needs one of these. An agent may look up what its work is about, but not list runs or read the log.
PUBLIC: Scopes = ()
READ: Scopes = ("read",)
LOOK_UP: Scopes = ("read", "work")
WORK: Scopes = ("work",)
ACT: Scopes = ("work", "operate")
SIGNAL: Scopes = ("signal", "operate")
OPERATE: Scopes = ("operate",)
ANY: Scopes = ("read", "work", "signal", "operate")
# A body has room for one value of the largest size, and for what goes with it.
_SLACK_BYTES = 256 * 1024
_MAX_UNKNOWN = 20
# An event loop's timer may fire this early.
_TIMER_SLACK_S = 0.02


@dataclass(frozen=True, slots=True)
class CallContext:
    """`app` acts in the caller's name."""

    request: Request
    site: ServerState
    access: Access

    @property
    def caller(self) -> Caller:
        return self.access.caller

    @property
    def app(self) -> Orchestrator:
        return self.access.app

    @property
    def service(self) -> Service:
        return self.site.service

    async def readmit(self) -> None:
        """Its token may have been revoked, or have expired, while it waited."""
        refuse_expired(self.caller)
        await self.site.gate.admit(self.request, self.request.scope["route"].openapi_extra["x-scopes"])

    async def wait_for(self, news: Coroutine[Any, Any, bool]) -> bool | None:
        """A long poll. None if the caller has hung up. It is refused once the token is no longer good."""
        found = None
        try:
            with self.service.lookout.seat(), suppress(TimeoutError):
                async with asyncio.timeout(self.caller.seconds_left + _TIMER_SLACK_S):
                    found = await while_connected(self.request.receive, news)
        except TooManyWaiters:
            news.close()
            raise
        await self.readmit()
        return found

    def most_bytes(self, *, of_result: bool) -> int:
        host = self.app._runtime.host
        return (host.max_result_bytes if of_result else host.max_value_bytes) + _SLACK_BYTES


async def _calling(request: Request) -> Any:
    return request.scope[CALL]


Call = Annotated[CallContext, Depends(_calling)]


class AuthorizedRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        return partial(self.guard, super().get_route_handler())

    async def guard(self, handle: Handler, request: Request) -> Response:
        site, began = site_of(request), perf_counter()
        try:
            await self._admit(request, site)
            response = await _screened(handle, request)
        except Exception as error:
            response = problems.of(error, request)
        site.meters.note(request.method, self.path_format, response.status_code, perf_counter() - began)
        return response

    async def _admit(self, request: Request, site: ServerState) -> None:
        if not (scopes := (self.openapi_extra or {})["x-scopes"]):
            return
        caller = await site.gate.admit(request, scopes)
        call = CallContext(request, site, site.service.access(caller))
        request.scope[CALL] = call
        if request.scope["query_string"]:
            self._refuse_misspellings(request)
        if request.method != "GET" and "if-match" in request.headers and "if-match" not in self._parameters:
            raise HttpError(400, "invalid_input", "This route takes no If-Match, so nothing was done.")
        # By this route's own parameter, since a mount's path may have others.
        subject = next((decoded(request.path_params[name]) for name in self.param_convertors), "")
        await permissions.rule_of(request.method, self.path_format)(site.service, call.access, subject)
        if self.body_field is not None:
            most = call.most_bytes(of_result=self.path_format.endswith("/complete"))
            request._body, request._json = await requests.json_of(request, most, site.service.parser)
            headers = request.headers
            headers._list[:] = [each for each in headers._list if each[0] != b"content-type"]

    @cached_property
    def _parameters(self) -> set[str]:
        dependants = self.dependant, *self.dependant.dependencies
        return {each.alias for one in dependants for each in (*one.query_params, *one.header_params)}

    def _refuse_misspellings(self, request: Request) -> None:
        """A misspelt filter would match everything. Other names pass, since proxies add their own."""
        known = self._parameters
        for name in list(request.query_params.keys() - known)[:_MAX_UNKNOWN]:
            if advice := nearest(name[:100], known):
                raise InvalidInput(f"There is no parameter {name[:100]!r} here.{advice}")


async def _screened(handle: Handler, request: Request) -> Response:
    try:
        return await handle(request)
    except Conflict as conflict:
        await run_in_threadpool(request.scope[CALL].access.check_conflict, conflict)
        raise


class Routes:
    """Without a `tag`, they are the console's own: left out of the OpenAPI document, and free to change."""

    def __init__(self, tag: str | None, prefix: str = API) -> None:
        self.router = APIRouter(
            prefix=prefix,
            tags=[tag] if tag else None,
            route_class=AuthorizedRoute,
            include_in_schema=tag is not None,
            strict_content_type=False,
            generate_unique_id_function=lambda route: route.name,
        )

    def __call__(
        self,
        line: str,
        scopes: Scopes,
        model: Any = None,
        status: int = 200,
        also: dict[int | str, Any] | None = None,
        listed: bool = True,
    ) -> Callable[[F], F]:
        """`line` is a method and a path, whose parameters may hold slashes. `model` is the answer's."""
        method, path = line.split()
        problem = {"schema": {"$ref": "#/components/schemas/Problem"}}
        responses: dict[int | str, Any] = {
            "4XX": {"description": "Refused", "content": {problems.MEDIA_TYPE: problem}}
        }
        return self.router.api_route(
            re.sub(r"\{(\w+)\}", r"{\1:path}", path),
            methods=[method],
            response_model=model,
            status_code=status,
            include_in_schema=listed,
            responses=responses | (also or {}),
            openapi_extra={"x-scopes": list(scopes), "security": [{"token": []}] if scopes else []},
        )
