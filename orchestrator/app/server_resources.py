"""This module holds the threads and database connections that the requests of an HTTP or MCP server share."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import TypeVar

from orchestrator.app import claim, internal_api
from orchestrator.app.authorization import Access, Caller
from orchestrator.app.claim import ClaimReporter
from orchestrator.app.claim_waiters import ClaimWaiters, Reauthorize, Task
from orchestrator.app.event_feed import EventFeed, LogWatcher
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.server_operations import PublishedLookup, look_up_published
from orchestrator.app.stats import StatsSampler
from orchestrator.backoff import Backoff
from orchestrator.clock import steady
from orchestrator.errors import DefinitionError, StoreError, short_repr
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.read_timeouts import Timeout
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database
from orchestrator.worker.settings import default_name, for_agent

T = TypeVar("T")

_MAX_CACHED_CALLERS = 1_000
_REPORT_THREADS = 16
# A health check gives the database the first of these times, and stops waiting for it after the second.
_HEALTH_QUERY_TIMEOUT_S = 3.0
_HEALTH_TIMEOUT_S = 4.0


class Service:
    """A service holds the threads, connections and caches that one HTTP or MCP server's requests share.

    Creating a service does no I/O. Its threads start on first use, because an ASGI application that is
    mounted in another gets no startup event. Access token look-ups, and external agents' heartbeats and
    results, have threads and a connection of their own. Slow requests therefore cannot delay a heartbeat
    until its lease expires.
    """

    def __init__(self, app: Orchestrator) -> None:
        if not isinstance(app, Orchestrator):
            raise DefinitionError(f"Expected an Orchestrator, not {short_repr(app)}.")
        self.app = app
        self._create_resources()

    @property
    def max_value_bytes(self) -> int:
        return self.app._runtime.config.max_value_bytes

    @property
    def max_result_bytes(self) -> int:
        return self.app._runtime.config.max_result_bytes

    @property
    def process_name(self) -> str:
        """The name that a worker in this process would have by default."""
        return default_name()

    def access(self, caller: Caller) -> Access:
        """Returns a wrapper around the application that enforces the permissions of `caller`."""
        return Access(caller, self._app_acting_as(caller.name))

    def local_access(self) -> Access:
        """Returns unrestricted access in the name of this process's user, for MCP over standard input."""
        return self.access(Caller(self.app._runtime.actor))

    async def read_promptly(self, query: Callable[[Connection], T]) -> T:
        """Runs a short query on a thread and a connection that slow requests never occupy."""
        return await asyncio.wrap_future(self._lookup_thread.submit(self.lookup_database.read, query))

    async def claim_task(
        self,
        access: Access,
        reauthorize: Reauthorize | None,
        *,
        worker: str,
        queue: str,
        lease_s: float,
        tags: Iterable[str],
        wait_s: float,
    ) -> Task | None:
        """Claims a task for an external agent, and waits up to `wait_s` for one to become ready.

        `reauthorize` is called after each wait, and raises if the caller may no longer claim.
        """
        agent = for_agent(worker, queue, lease_s, tags)
        return await self.claim_waiters.claim(access, agent, wait_s, reauthorize)

    async def wait_for_published(self, run_id: str, name: str, wait_s: float) -> PublishedLookup:
        """Waits up to `wait_s` until a run has published a value under this name, or has ended."""
        deadline = steady() + wait_s
        while True:
            lookup = await asyncio.to_thread(look_up_published, self.app, run_id, name)
            if lookup.found or not lookup.is_open or (left_s := deadline - steady()) <= 0:
                return lookup
            if not await self.event_feed.wait_for_version(RUN_PREFIX + run_id, lookup.version, left_s):
                return lookup

    def find_claim(self, access: Access, claim_id: str) -> ClaimReporter:
        """Returns the claim with this id. Raises `Forbidden` unless the caller may report on the claim."""
        if cached := self.claim_waiters.recent_claims.get(claim_id):
            found = ClaimReporter(access.app._runtime, *cached)
        else:
            found = claim.find(access.app._runtime, self.lookup_database, claim_id)
            self.claim_waiters.remember(claim_id, found)
        access.check_claim(found)
        return found

    async def check_claim(self, access: Access, claim_id: str) -> None:
        """Raises unless a task's claim with this id exists and the caller may report on it.

        The check moves to a thread only if it needs to read the database.
        """
        if access.caller.restriction is None and (cached := self.claim_waiters.recent_claims.get(claim_id)):
            access.check_claim(ClaimReporter(access.app._runtime, *cached))
        else:
            await asyncio.wrap_future(self._report_threads.submit(self.find_claim, access, claim_id))

    async def report(
        self, access: Access, claim_id: str, action: Callable[[ClaimReporter], None]
    ) -> ClaimReporter:
        """Applies `action`, such as a heartbeat or a completion, to a claim, and returns the claim.

        If another transaction has locked the claim's run, this waits without occupying a thread.
        """

        def attempt() -> ClaimReporter:
            found = self.find_claim(access, claim_id)
            found.lock_wait_s = 0
            action(found)
            return found

        backoff = Backoff(LOCK_WAIT_S)
        while True:
            try:
                return await asyncio.wrap_future(self._report_threads.submit(attempt))
            except Busy:
                if backoff.has_expired:
                    raise
            await asyncio.sleep(backoff.next_pause_s())

    def close(self) -> None:
        """Stops the threads and closes the connections. The service can then be used again."""
        self.log_watcher.close()
        self.stats.close()
        self.health.close()
        for threads in (
            self._lookup_thread,
            self._report_threads,
            self.claim_waiters.threads,
            self.event_feed.reader,
            self.body_parser,
        ):
            threads.shutdown(wait=False)
        self.lookup_database.close()
        self._create_resources()

    def _create_resources(self) -> None:
        runtime = self.app._runtime
        self._app_acting_as = lru_cache(_MAX_CACHED_CALLERS)(partial(internal_api.on_behalf_of, self.app))
        self.lookup_database = runtime.database.clone()
        self.health = HealthCheck(self.lookup_database)
        self.log_watcher = LogWatcher(runtime.database)
        self.claim_waiters = ClaimWaiters(runtime, self.log_watcher)
        self.event_feed = EventFeed(self.log_watcher)
        self.stats = StatsSampler(runtime)
        # With one thread, several large request bodies are never being turned into objects at once.
        self.body_parser = ThreadPoolExecutor(1, "orchestrator-parse")
        self._lookup_thread = ThreadPoolExecutor(1, "orchestrator-lookup")
        self._report_threads = ThreadPoolExecutor(_REPORT_THREADS, "orchestrator-report")


class HealthCheck:
    """A health check finds out whether the database is usable, within the time that a load balancer waits.

    Use it from one event loop only. Callers that ask while a check is in progress share that check.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, "orchestrator-health")
        self._latest: Future[None] | None = None

    async def check(self) -> None:
        """Returns if the database is usable, and otherwise raises an error that says what is wrong."""
        if self._latest is None or self._latest.done():
            self._latest = self._thread.submit(self._check)
        pending = self._latest
        await asyncio.wait([waiter := asyncio.wrap_future(pending)], timeout=_HEALTH_TIMEOUT_S)
        # Reading the exception keeps asyncio from logging that nobody retrieved it.
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not pending.done():
            raise StoreError(
                f"The database {self._database.name} has not answered for {_HEALTH_TIMEOUT_S:.0f} s."
            )
        pending.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _check(self) -> None:
        with Timeout(_HEALTH_QUERY_TIMEOUT_S).applied():
            self._database.check_health()
