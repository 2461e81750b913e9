"""In whose name a tool acts: over HTTP its token's, and over stdio the operating-system user's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mcp.server.mcpserver import Context

from orchestrator.app.held import Held
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.serving.access import Access
from orchestrator.serving.callers import Caller
from orchestrator.serving.desk import Readmit
from orchestrator.serving.service import Service
from orchestrator.workers.settings import default_name

ACTING = "orchestrator.acting"


class Acting(NamedTuple):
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

    async def report(self, ctx: Context, claim_id: str, action: Callable[[Held], None]) -> Held:
        return await self.service.report(self.access(ctx), claim_id, action)

    def _given_or_own(self, ctx: Context, given: str | None) -> str | None:
        return self._own_name if given is None and of_request(ctx) is None else given


def of_request(ctx: Context[Any, Any]) -> Acting | None:
    acting: Acting | None = getattr(ctx.request_context.request, "scope", {}).get(ACTING)
    return acting
