"""What one server keeps beside its application."""

from functools import lru_cache, partial

from orchestrator.app import admin, claim_ids
from orchestrator.app.held import Held
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.errors import DefinitionError
from orchestrator.forensics.sources import Sources
from orchestrator.serving.desk import Desk
from orchestrator.serving.feed import Feed
from orchestrator.serving.gauges import Gauges
from orchestrator.serving.lookout import Lookout

_MAX_ACTING = 1_000


class Service:
    """Building one does no I/O. Its threads start when needed, since a mount gets no lifespan."""

    def __init__(self, app: Orchestrator) -> None:
        if not isinstance(app, Orchestrator):
            raise DefinitionError(f"Expected an Orchestrator, not {app!r}.")
        runtime = app._runtime
        self.app = app
        self.acting = lru_cache(_MAX_ACTING)(partial(admin.on_behalf_of, app))
        # For the short reads that every call needs, which must not queue behind a long one.
        self.quick = runtime.database.twin()
        self.lookout = Lookout(runtime.database)
        self.desk = Desk(runtime, self.lookout)
        self.feed = Feed(self.lookout)
        self.gauges = Gauges(runtime)

    @property
    def followed(self) -> Sources:
        return self.app._runtime.sources._replace(database=self.lookout.database)

    def held(self, acting: Orchestrator, claim_id: str) -> Held:
        if known := self.desk.given.get(claim_id):
            return Held(acting._runtime, *known)
        return claim_ids.find(acting._runtime, self.quick, claim_id)

    def close(self) -> None:
        self.lookout.close()
        self.gauges.close()
        self.quick.close()
