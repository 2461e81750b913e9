"""In whose name a tool acts: over HTTP its token's, and over stdio the operating-system user's."""

from collections.abc import Callable

from mcp.server.mcpserver import Context

from orchestrator.app.held import Held
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.serving.desk import Readmit
from orchestrator.serving.service import Service
from orchestrator.workers.settings import default_name

ACTING = "orchestrator.acting"
Acting = tuple[Orchestrator, Readmit]


class Caller:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._own_name = f"mcp-{default_name()}"

    def app(self, ctx: Context) -> Orchestrator:
        acting = _of_request(ctx)
        return acting[0] if acting else self.service.acting(self.service.app._runtime.actor)

    def worker(self, ctx: Context) -> str:
        return self.app(ctx)._runtime.actor if _of_request(ctx) else self._own_name

    def readmit(self, ctx: Context) -> Readmit | None:
        return acting[1] if (acting := _of_request(ctx)) else None

    async def report(self, ctx: Context, claim_id: str, action: Callable[[Held], None]) -> Held:
        return await self.service.report(self.app(ctx), claim_id, action)


def _of_request(ctx: Context) -> Acting | None:
    acting: Acting | None = getattr(ctx.request_context.request, "scope", {}).get(ACTING)
    return acting
