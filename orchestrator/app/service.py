"""Lists and mappings in a request, whose check stops at the first wrong item.

Otherwise each of a million wrong items would cost an error, of a hundred times its size.

MERGED: What one server keeps beside its application.

MERGED: Finds out whether the database can be used, within a time that a load balancer will wait.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Annotated, TypeVar

from pydantic import Field

from orchestrator.app import claim, operations
from orchestrator.app.access import Access, Caller
from orchestrator.app.claim import ClaimActions
from orchestrator.app.claim_waiters import ClaimWaiters
from orchestrator.app.event_feed import EventFeed, LogWatcher
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.stats import StatsSampler
from orchestrator.backoff import Backoff
from orchestrator.deadlines import Timeout
from orchestrator.errors import DefinitionError, StoreError, shown
from orchestrator.history.sources import Sources
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database

_ANSWER_S = 3.0
_LONGEST_S = 4.0


class Health:
    """Is for one event loop. Those who ask while a check is under way share it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, "orchestrator-health")
        self._checking: Future[None] | None = None

    async def check(self) -> None:
        """Raises an error that says what is wrong."""
        if self._checking is None or self._checking.done():
            self._checking = self._thread.submit(self._check)
        checking = self._checking
        await asyncio.wait([waiter := asyncio.wrap_future(checking)], timeout=_LONGEST_S)
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not checking.done():
            raise StoreError(f"The database {self._database.name} has not answered for {_LONGEST_S:.0f} s.")
        checking.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _check(self) -> None:
        with Timeout(_ANSWER_S).applied():
            self._database.check_health()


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

    def held(self, access: Access, claim_id: str) -> ClaimActions:
        """Finds a claim that the caller may report on."""
        if known := self.desk.given.get(claim_id):
            held = ClaimActions(access.app._runtime, *known)
        else:
            held = claim.find(access.app._runtime, self.quick, claim_id)
            self.desk.remember(claim_id, held)
        access.check_claim(held)
        return held

    async def claim_of(self, access: Access, claim_id: str) -> ClaimActions:
        """Does the same as `held`, and takes a thread only where that needs the database."""
        if access.caller.reach is None and (known := self.desk.given.get(claim_id)):
            access.check_claim(held := ClaimActions(access.app._runtime, *known))
            return held
        return await asyncio.wrap_future(self._reporters.submit(self.held, access, claim_id))

    async def report(
        self, access: Access, claim_id: str, action: Callable[[ClaimActions], None]
    ) -> ClaimActions:
        """If another transaction holds the run, it waits for that without a thread."""

        def attempt() -> ClaimActions:
            held = self.held(access, claim_id)
            held._patience_s = 0
            action(held)
            return held

        backoff = Backoff(LOCK_WAIT_S)
        while True:
            try:
                return await asyncio.wrap_future(self._reporters.submit(attempt))
            except Busy:
                if backoff.has_expired:
                    raise
            await asyncio.sleep(backoff.next_pause_s())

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
        self.acting = lru_cache(_MAX_ACTING)(partial(operations.on_behalf_of, self.app))
        self.quick = runtime.database.twin()
        self.health = Health(self.quick)
        self.lookout = LogWatcher(runtime.database)
        self.desk = ClaimWaiters(runtime, self.lookout)
        self.feed = EventFeed(self.lookout)
        self.gauges = StatsSampler(runtime)
        self._peeker = ThreadPoolExecutor(1, "orchestrator-peek")
        # One thread, so that large bodies are not all in memory as objects at once.
        self.parser = ThreadPoolExecutor(1, "orchestrator-parse")
        self._reporters = ThreadPoolExecutor(_REPORTERS, "orchestrator-report")


Items = Annotated[list[T], Field(fail_fast=True)]
ByName = Annotated[dict[str, T], Field(fail_fast=True)]
