"""This module declares routes, and authorizes each request before its body is read."""

import asyncio
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import perf_counter
from typing import Annotated, Any, TypeVar, cast

from fastapi import APIRouter, Depends
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.app.authentication import Authenticator, check_not_expired
from orchestrator.app.authorization import Access, Caller
from orchestrator.app.event_feed import TooManyWaiters
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.server_resources import Service
from orchestrator.clock import steady
from orchestrator.errors import Conflict, InvalidInput, did_you_mean
from orchestrator.http import error_responses
from orchestrator.http.auth import authorize
from orchestrator.http.error_responses import HttpError
from orchestrator.http.metrics import ServerMetrics
from orchestrator.http.parameters import decode_segment
from orchestrator.http.permissions import Check, Scopes, unrestricted_only
from orchestrator.http.requests import ParsedRequest, read_json, while_connected

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[[Request], Coroutine[Any, Any, Response]]

API_PREFIX = "/api/v1"
# The request's `CallContext` is stored under this key of the ASGI scope.
_CALL_KEY = "orchestrator.call"
# A body may have one value of the largest size, and this many bytes more.
_BODY_OVERHEAD_BYTES = 256 * 1024
_MAX_UNKNOWN_PARAMETERS = 20
# An event loop's timer may fire this much too early.
_TIMER_SLACK_S = 0.02


@dataclass(slots=True)
class ServerState:
    """The server state holds the objects that all the routes of one HTTP server share."""

    service: Service
    authenticator: Authenticator
    metrics: ServerMetrics = field(default_factory=ServerMetrics)
    # This is held during a verification, rebuild, compaction or export. Each opens connections of its own.
    maintenance_lock: threading.Lock = field(default_factory=threading.Lock)
    # This is created on first use, because importing the MCP SDK takes time and memory.
    mcp_server: Any = None
    open_mcp_responses: set[Any] = field(default_factory=set)


def server_of(request: Request) -> ServerState:
    """Returns the state of the server that is handling a request."""
    server: ServerState = request.app.state.server
    return server


@dataclass(frozen=True, slots=True)
class OpenRequest(ABC):
    """An open request has been authorized by a token or a link, which must stay valid while it waits."""

    request: Request
    server: ServerState

    @property
    def service(self) -> Service:
        return self.server.service

    @property
    @abstractmethod
    def expires_at(self) -> float:
        """The time on the clock `steady` at which the token or link expires."""

    @abstractmethod
    async def reauthorize(self) -> None:
        """Raises if the token or link has been revoked or has expired since the request began."""

    async def long_poll(self, wait: Coroutine[Any, Any, T]) -> T | None:
        """Awaits `wait`, and returns its result, or None if the client has disconnected.

        Raises if the server has too many long polls, or if the token or link is no longer valid afterwards.
        """
        result = None
        try:
            with self.service.log_watcher.count_waiter(), suppress(TimeoutError):
                async with asyncio.timeout(max(self.expires_at - steady(), 0) + _TIMER_SLACK_S):
                    result = await while_connected(self.request.receive, wait)
        except TooManyWaiters:
            wait.close()
            raise
        await self.reauthorize()
        return result


@dataclass(frozen=True, slots=True)
class CallContext(OpenRequest):
    """A call context gives a route its authorized request, its caller, and the application to act on."""

    access: Access
    required_scopes: Scopes

    @property
    def caller(self) -> Caller:
        return self.access.caller

    @property
    def app(self) -> Orchestrator:
        """The `Orchestrator` to act on, which records the request's caller as the author of new events."""
        return self.access.app

    @property
    def expires_at(self) -> float:
        return self.caller.expires_at

    async def reauthorize(self) -> None:
        check_not_expired(self.caller)
        await authorize(self.server.authenticator, self.request, self.required_scopes)

    async def read_json(self, *, has_result: bool) -> ParsedRequest:
        """Reads and parses the request's JSON body.

        With `has_result`, the body may carry a task's result, and so has the size limit for results.
        """
        value_bytes = self.service.max_result_bytes if has_result else self.service.max_value_bytes
        return await read_json(self.request, value_bytes + _BODY_OVERHEAD_BYTES, self.service.body_parser)


async def _call_of(request: Request) -> Any:
    return request.scope[_CALL_KEY]


Call = Annotated[CallContext, Depends(_call_of)]


class AuthorizedRoute(APIRoute):
    """An authorized route checks permissions, limits the body's size, and turns errors into responses."""

    scopes: Scopes
    # A route without a check refuses every restricted token.
    check: Check | None

    def get_route_handler(self) -> Handler:
        return partial(self._handle, super().get_route_handler())

    async def _handle(self, handler: Handler, request: Request) -> Response:
        server, began = server_of(request), perf_counter()
        try:
            response = await (self._handle_guarded(handler, request) if self.scopes else handler(request))
        except Exception as error:
            response = error_responses.error_response(error, request)
        server.metrics.record_request(
            request.method, self.path_format, response.status_code, perf_counter() - began
        )
        return response

    async def _handle_guarded(self, handler: Handler, request: Request) -> Response:
        server = server_of(request)
        caller = await authorize(server.authenticator, request, self.scopes)
        call = CallContext(request, server, server.service.access(caller), self.scopes)
        request.scope[_CALL_KEY] = call
        self._check_parameter_names(request)
        # `path_params` also has the parameters of any mount's path, so go by this route's own.
        subject = next((decode_segment(request.path_params[name]) for name in self.param_convertors), "")
        await (self.check or unrestricted_only)(server.service, call.access, subject)
        if self.body_field is not None:
            request = await call.read_json(has_result=self.path_format.endswith("/complete"))
        try:
            return await handler(request)
        except Conflict as conflict:
            await run_in_threadpool(call.access.check_conflict, conflict)
            raise

    @cached_property
    def _parameter_names(self) -> set[str]:
        dependants = self.dependant, *self.dependant.dependencies
        return {each.alias for one in dependants for each in (*one.query_params, *one.header_params)}

    def _check_parameter_names(self, request: Request) -> None:
        """Rejects a misspelt parameter or an unsupported `If-Match`, which would otherwise be ignored.

        A query parameter that resembles no known one is accepted, because proxies add their own.
        """
        known = self._parameter_names
        if request.scope["query_string"]:
            for name in list(request.query_params.keys() - known)[:_MAX_UNKNOWN_PARAMETERS]:
                if advice := did_you_mean(name[:100], known):
                    raise InvalidInput(f"There is no parameter {name[:100]!r} here.{advice}")
        if request.method != "GET" and "if-match" in request.headers and "if-match" not in known:
            raise HttpError(400, "invalid_input", "This route takes no If-Match, so nothing was done.")


class RouteGroup:
    """A route group collects the routes of one module. Call the group to get a decorator for a route.

    A group without a `tag` is left out of the OpenAPI document, and its routes are free to change.
    """

    def __init__(self, tag: str | None, prefix: str = API_PREFIX) -> None:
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
        method_and_path: str,
        scopes: Scopes,
        check: Check | None = None,
        returns: Any = None,
        status: int = 200,
        *,
        responses: dict[int | str, Any] | None = None,
        documented: bool = True,
    ) -> Callable[[F], F]:
        """Returns a decorator that adds a route such as "GET /runs/{id}".

        `scopes` and `check` come from `http.permissions`. `returns` and `responses` only describe the route's
        responses in the OpenAPI document.
        """
        method, path = method_and_path.split()
        problem = {"schema": {"$ref": "#/components/schemas/Problem"}}
        refused: dict[int | str, Any] = {
            "4XX": {
                "description": "The request was refused.",
                "content": {error_responses.MEDIA_TYPE: problem},
            }
        }

        def add(endpoint: F) -> F:
            self.router.add_api_route(
                # The last parameter may contain slashes. In an earlier one, they must be percent-encoded.
                re.sub(r"\{(\w+)\}(?!.*\{)", r"{\1:path}", path),
                endpoint,
                methods=[method],
                response_model=returns,
                status_code=status,
                include_in_schema=documented,
                responses=refused | (responses or {}),
                openapi_extra={"x-scopes": list(scopes), "security": [{"token": []}] if scopes else []},
            )
            route = cast(AuthorizedRoute, self.router.routes[-1])
            route.scopes, route.check = scopes, check
            return endpoint

        return add
