"""What each tool needs of a token. A tool that is not listed here refuses a narrowed one.

MERGED: In whose name a tool acts: over HTTP its token's, and over stdio the operating-system user's.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from mcp.server.mcpserver import Context

from orchestrator.app.access import Access, Caller
from orchestrator.app.claim import ClaimActions
from orchestrator.app.claim_waiters import Readmit
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.service import Service
from orchestrator.worker.settings import default_name

ACTING = "orchestrator.acting"


class HttpCall(NamedTuple):
    """What the HTTP server knows of a request. It has parsed a tool's `arguments`, so the SDK need not."""

    access: Access
    readmit: Readmit
    arguments: dict[str, Any] | None


class Identity:
    """Finds the caller of a tool, and the names that it may act in."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._own_name = f"mcp-{default_name()}"

    def access(self, ctx: Context) -> Access:
        acting = of_request(ctx)
        return acting.access if acting else self.service.access(Caller(self.service.app._runtime.actor))

    def app(self, ctx: Context) -> Orchestrator:
        return self.access(ctx).app

    def worker(self, ctx: Context, given: str | None) -> str:
        return self.access(ctx).caller.worker(self._given_or_own(ctx, given))

    def party(self, ctx: Context, given: str | None) -> str:
        return self.access(ctx).caller.party(self._given_or_own(ctx, given))

    def readmit(self, ctx: Context) -> Readmit | None:
        return acting.readmit if (acting := of_request(ctx)) else None

    async def report(
        self, ctx: Context, claim_id: str, action: Callable[[ClaimActions], None]
    ) -> ClaimActions:
        return await self.service.report(self.access(ctx), claim_id, action)

    def _given_or_own(self, ctx: Context, given: str | None) -> str | None:
        return self._own_name if given is None and of_request(ctx) is None else given


def of_request(ctx: Context[Any, Any]) -> HttpCall | None:
    acting: HttpCall | None = getattr(ctx.request_context.request, "scope", {}).get(ACTING)
    return acting


class ToolPermission(NamedTuple):
    """The token needs one of `scopes`. A tool that `narrows` holds it to its sagas and queues."""

    narrows: bool = False
    scopes: tuple[str, ...] = ("work",)


NEEDS = {
    **dict.fromkeys(
        ("list_sagas", "start_run", "enqueue_task", "read_brief", "read_value"), ToolPermission(narrows=True)
    ),
    **dict.fromkeys(
        ("claim_task", "heartbeat_task", "complete_task", "fail_task"), ToolPermission(narrows=True)
    ),
    **dict.fromkeys(("release_task", "read_task"), ToolPermission(narrows=True)),
    **dict.fromkeys(("list_decisions", "read_decision", "vote", "bid"), ToolPermission(narrows=True)),
    "signal_run": ToolPermission(narrows=True, scopes=("signal", "operate")),
    **dict.fromkeys(("read_fact", "write_fact", "list_facts"), ToolPermission(narrows=False)),
}


def admit(tool: str, access: Access) -> None:
    needs = NEEDS.get(tool, ToolPermission())
    access.caller.require(needs.scopes)
    if not needs.narrows:
        access.require_all(f"use {tool}, which belongs to no one saga or queue")
