"""This module finds the caller of an MCP tool, and declares what each tool requires of that caller.

Over HTTP, the caller is the holder of the request's token. Over standard input, the caller is the user who
runs the process, and may do anything.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from mcp.server.mcpserver import Context

from orchestrator.app import claim_access
from orchestrator.app.authorization import Access
from orchestrator.app.claim_waiters import Reauthorize
from orchestrator.app.server_resources import Service
from orchestrator.coordination.decisions.api import Decisions
from orchestrator.coordination.markers.api import Markers

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
F = TypeVar("F", bound=Callable[..., Any])

# The request's `HttpCall` is stored under this key of the ASGI scope.
HTTP_CALL_KEY = "orchestrator.http_call"


class HttpCall(NamedTuple):
    """An HTTP call carries what the HTTP server knows about an MCP request to the tool that handles it."""

    access: Access
    # This raises if the token is no longer valid, or if the client has cancelled the request.
    reauthorize: Reauthorize
    # These are the tool's arguments, which the HTTP server has parsed so that the SDK need not.
    arguments: dict[str, Any] | None


def http_call_of(ctx: Context[Any, Any]) -> HttpCall | None:
    """Returns the `HttpCall` of the current request, or None unless our HTTP server received the request."""
    call: HttpCall | None = getattr(ctx.request_context.request, "scope", {}).get(HTTP_CALL_KEY)
    return call


class CallerResolver:
    """A caller resolver finds out who is calling an MCP tool, and under which name that caller acts."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._local_name = f"mcp-{service.process_name}"

    def access(self, ctx: Context) -> Access:
        """Returns a wrapper around the application that enforces the permissions of the tool's caller."""
        call = http_call_of(ctx)
        return call.access if call else self._service.local_access()

    def worker_name(self, ctx: Context, requested: str | None) -> str:
        """Returns the worker name under which the MCP tool's caller claims tasks."""
        return self.access(ctx).caller.worker_name(self._or_local_name(ctx, requested))

    def acting_name(self, ctx: Context, requested: str | None) -> str:
        """Returns the name under which the MCP tool's caller takes part in a vote or an auction."""
        return self.access(ctx).caller.acting_name(self._or_local_name(ctx, requested))

    def decisions(self, ctx: Context, claim_id: str | None) -> Decisions:
        """Returns the object with which the caller opens a decision, for a claimed task if it names one."""
        return claim_access.decisions(self._service, self.access(ctx), claim_id)

    def markers_and_agent(
        self, ctx: Context, claim_id: str | None, requested: str | None
    ) -> tuple[Markers, str]:
        """Returns the object with which the caller claims or releases a marker, and the name to use."""
        name = self._or_local_name(ctx, requested) if claim_id is None else requested
        return claim_access.markers_and_agent(self._service, self.access(ctx), claim_id, name)

    async def long_poll(
        self, ctx: Context, wait: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments
    ) -> T:
        """Awaits `wait(*arguments)`, and returns its result.

        Raises if the server has too many long polls, or if the caller's token is no longer valid afterwards.
        """
        with self._service.log_watcher.count_waiter():
            result = await wait(*arguments)
        if call := http_call_of(ctx):
            await call.reauthorize()
        return result

    def _or_local_name(self, ctx: Context, requested: str | None) -> str | None:
        return self._local_name if requested is None and http_call_of(ctx) is None else requested


@dataclass(frozen=True, slots=True)
class ToolPermission:
    """A tool permission says which access tokens may call an MCP tool. Use it to decorate the tool's method.

    The token needs one of `scopes`. `allows_restricted` also admits tokens that are restricted to certain
    sagas or queues, so set it only if the tool enforces that restriction itself. A tool without this
    decorator needs an unrestricted token with the scope `work`.
    """

    allows_restricted: bool = False
    scopes: tuple[str, ...] = ("work",)

    def __call__(self, tool: F) -> F:
        tool.permission = self  # type: ignore[attr-defined]
        return tool


def check_permission(tool: Callable[..., Any], access: Access) -> None:
    """Raises `Forbidden` unless the caller's token may call `tool`."""
    permission: ToolPermission = getattr(tool, "permission", ToolPermission())
    access.caller.require_scope(permission.scopes)
    if not permission.allows_restricted:
        access.require_unrestricted(f"use {tool.__name__}, which belongs to no one saga or queue")
