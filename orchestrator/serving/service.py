"""What one server keeps beside its application."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TypeVar

from orchestrator.app import admin, claim_ids
from orchestrator.app.held import Held
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.clock import steady
from orchestrator.engine.patience import next_pause_s
from orchestrator.errors import DefinitionError, shown
from orchestrator.forensics.sources import Sources
from orchestrator.serving.access import Access
from orchestrator.serving.callers import Caller
from orchestrator.serving.desk import Desk
from orchestrator.serving.feed import Feed
from orchestrator.serving.gauges import Gauges
from orchestrator.serving.health import Health
from orchestrator.serving.lookout import Lookout
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy

T = TypeVar("T")

_MAX_ACTING = 1_000
_REPORTERS = 16


class Service:
    """Building one does no I/O. Its threads start when needed, since a mount gets no lifespan.

    Tokens and agents' reports have threads of their own, so that no lease runs out behind slow pages.
    """

    def __init__(self, app: Orchestrator) -> None:
        if not isinstance(app, Orchestrator):
            raise DefinitionError(f"Expected an Orchestrator, not {shown(app)}.")
        self.app = app
        self._wire()

    @property
    def followed(self) -> Sources:
        return self.app._runtime.sources._replace(database=self.lookout.database)

    async def peek(self, query: Callable[[Connection], T]) -> T:
        """A short read."""
        return await asyncio.wrap_future(self._peeker.submit(self.quick.read, query))

    def access(self, caller: Caller) -> Access:
        return Access(caller, self.acting(caller.name))

    def held(self, access: Access, claim_id: str) -> Held:
        """Finds a claim that the caller may report on."""
        if known := self.desk.given.get(claim_id):
            held = Held(access.app._runtime, *known)
        else:
            held = claim_ids.find(access.app._runtime, self.quick, claim_id)
            self.desk.remember(claim_id, held)
        access.check_claim(held)
        return held

    async def claim_of(self, access: Access, claim_id: str) -> Held:
        """Does the same as `held`, and takes a thread only where that needs the database."""
        if access.caller.reach is None and (known := self.desk.given.get(claim_id)):
            access.check_claim(held := Held(access.app._runtime, *known))
            return held
        return await asyncio.wrap_future(self._reporters.submit(self.held, access, claim_id))

    async def report(self, access: Access, claim_id: str, action: Callable[[Held], None]) -> Held:
        """If another transaction holds the run, it waits for that without a thread."""

        def attempt() -> Held:
            held = self.held(access, claim_id)
            held._patience_s = 0
            action(held)
            return held

        began = steady()
        while True:
            try:
                return await asyncio.wrap_future(self._reporters.submit(attempt))
            except Busy:
                if (waited_s := steady() - began) > LOCK_WAIT_S:
                    raise
            await asyncio.sleep(next_pause_s(waited_s))

    def close(self) -> None:
        """It can be used again, as under a second lifespan."""
        self.lookout.close()
        self.gauges.close()
        self.health.close()
        for threads in (self._peeker, self._reporters, self.desk.threads, self.feed.reader, self.parser):
            threads.shutdown(wait=False)
        self.quick.close()
        self._wire()

    def _wire(self) -> None:
        runtime = self.app._runtime
        self.acting = lru_cache(_MAX_ACTING)(partial(admin.on_behalf_of, self.app))
        self.quick = runtime.database.twin()
        self.health = Health(self.quick)
        self.lookout = Lookout(runtime.database)
        self.desk = Desk(runtime, self.lookout)
        self.feed = Feed(self.lookout)
        self.gauges = Gauges(runtime)
        self._peeker = ThreadPoolExecutor(1, "orchestrator-peek")
        # One thread, so that large bodies are not all in memory as objects at once.
        self.parser = ThreadPoolExecutor(1, "orchestrator-parse")
        self._reporters = ThreadPoolExecutor(_REPORTERS, "orchestrator-report")
