"""In whose name a tool acts: over HTTP its token's, and over stdio the operating-system user's."""

from mcp.server.mcpserver import Context

from orchestrator.app import admin
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.serving.service import Service
from orchestrator.workers.settings import default_name

ACTING = "orchestrator.acting"


class Caller:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._own_name = f"mcp-{default_name()}"

    def app(self, ctx: Context) -> Orchestrator:
        own = self.service.app
        return self._of_request(ctx) or admin.on_behalf_of(own, own._runtime.actor)

    def worker(self, ctx: Context) -> str:
        return self._own_name if (acting := self._of_request(ctx)) is None else acting._runtime.actor

    def _of_request(self, ctx: Context) -> Orchestrator | None:
        acting: Orchestrator | None = getattr(ctx.request_context.request, "scope", {}).get(ACTING)
        return acting
