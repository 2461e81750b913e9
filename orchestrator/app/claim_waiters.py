"""This module lets external agents long-poll for a task.

When tasks are ready, it wakes one waiting agent first, and then more at a time while their claims succeed.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from orchestrator.app import claim
from orchestrator.app.authorization import Access
from orchestrator.app.claim import Claim, ClaimReporter
from orchestrator.app.claim_fields import ClaimAnswer
from orchestrator.app.claim_transactions import ClaimRecord
from orchestrator.app.event_feed import RECHECK_S, LogWatcher
from orchestrator.app.runtime import Runtime
from orchestrator.clock import steady
from orchestrator.engine.notifier import wake_waiter
from orchestrator.errors import OrchestratorError
from orchestrator.queries import ready_tasks, timers
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.rules.lanes import Lane, read_lane, shorten
from orchestrator.scheduling.claim import Claimant
from orchestrator.scheduling.timers import fire_due_timers
from orchestrator.store.connection import Connection
from orchestrator.store.content_store import FolderUnavailable, MissingFile
from orchestrator.worker.settings import WorkerSettings

# Checks the caller's token again after a wait, and raises if the caller may no longer claim.
Reauthorize = Callable[[], Awaitable[object]]

_THREADS = 16
_MAX_RECENT_CLAIMS = 2_000
_MIN_PAUSE_S = 0.003
# The server fires timers as this stand-in for a worker, which claims no tasks.
_SERVER = Claimant("server", 0, lambda lane: False)


@dataclass(frozen=True, slots=True)
class Task:
    """A claimed task comes with everything needed to execute it. Renew the claim within `lease` seconds."""

    id: str
    worker: str
    run_id: str
    saga: str
    step: str
    labels: dict[str, str]
    input: Any
    item: Any
    results: dict[str, Any]
    earlier_results: dict[str, Any]
    checkpoints: dict[str, Any]
    answers: list[ClaimAnswer]
    attempt: int
    fence: int
    idempotency_key: str
    compensation: bool
    forward_key: str | None
    result: Any
    cancelled: bool
    traceparent: str | None
    lease: float


class ClaimRequest(NamedTuple):
    """A `ClaimRequest` is an agent's request for a task, which `sagas` can limit to certain sagas."""

    agent: WorkerSettings
    sagas: tuple[str, ...] | None


@dataclass(slots=True)
class _ClaimRate:
    """A `_ClaimRate` says how many long-polling agents to wake at once, and when to wake them next.

    There is one for each group of agents that can claim the same tasks. A queue's limit on concurrency or
    rate may be holding ready tasks back, and only an attempt to claim shows that. So each successful claim
    wakes one more agent next time, and a failed claim goes back to one agent, after a growing pause.
    """

    width: int = 1
    next_at: float = 0
    since: float = field(default_factory=steady)

    def note(self, *, won: bool) -> None:
        if won:
            self.width, self.next_at, self.since = min(self.width + 1, _THREADS), 0, steady()
        else:
            pause_s = min(max((steady() - self.since) / 4, _MIN_PAUSE_S), RECHECK_S)
            self.width, self.next_at = 1, steady() + pause_s


class ClaimWaiters:
    """`ClaimWaiters` claims tasks for the HTTP server's agents, and lets them wait until a task is ready."""

    def __init__(self, runtime: Runtime, watcher: LogWatcher) -> None:
        self._runtime = runtime
        self._watcher = watcher
        self.threads = ThreadPoolExecutor(_THREADS, "orchestrator-claims")
        # The latest claims by id, so that a report on one of them needs no read to find it.
        self.recent_claims: dict[str, tuple[WorkerSettings, ClaimRecord]] = {}
        self._rates: dict[object, _ClaimRate] = {}

    async def claim(
        self, access: Access, agent: WorkerSettings, wait_s: float, reauthorize: Reauthorize | None
    ) -> Task | None:
        """Claims a task for an agent, waiting up to `wait_s` for one. Returns None if there is none.

        If the caller is cancelled, any task that was claimed for it is released.
        """
        for queue in agent.queues or ():
            access.check_claiming(queue)
        caller, runtime = access.caller, access.app._runtime
        request = ClaimRequest(agent, caller.restriction.sagas if caller.restriction else None)
        deadline = steady() + wait_s
        if (task := await self._take(runtime, request)) or not wait_s:
            return task
        # Each try also writes the agent's heartbeat. A waiting agent tries twice per lease, so that it is not
        # taken for dead, unless its lease is too short for that.
        renewal_s = agent.lease_s / 2 if agent.lease_s >= 2 * RECHECK_S else wait_s
        with self._watcher.count_waiter():
            while task is None and (left_s := deadline - steady()) > 0:
                rate: _ClaimRate | None = await self._watcher.until(
                    self._wake_agents, request, min(left_s, renewal_s, caller.seconds_left)
                )
                if self._watcher.closed:
                    break
                if reauthorize is not None:
                    await reauthorize()
                task = await self._take(runtime, request)
                if rate is not None:
                    rate.note(won=task is not None)
                    self._watcher.check_now()
        return task

    def remember(self, claim_id: str, reporter: ClaimReporter) -> None:
        """Caches a claim by its id, to save a database read on each report. A full cache is emptied first."""
        if len(self.recent_claims) >= _MAX_RECENT_CLAIMS:
            self.recent_claims = {}
        self.recent_claims[claim_id] = reporter.agent, reporter.record

    async def _take(self, runtime: Runtime, request: ClaimRequest) -> Task | None:
        pending = self.threads.submit(_take, runtime, *request)
        try:
            taken = await asyncio.wrap_future(pending)
        except asyncio.CancelledError:
            self.threads.submit(_release_when_done, pending)
            raise
        if taken is None:
            return None
        claimed, task = taken
        self.remember(claimed.id, claimed._reporter)
        return task

    def _wake_agents(self, waiters: dict[Future[Any], ClaimRequest]) -> float | None:
        """Wakes some agents for which a task is ready. Returns the seconds until the next check."""
        engine = self._runtime.engine
        lanes, is_due = self._watcher.database.read(
            partial(_ready_lanes_and_timers, avoid=engine.cache.unreadable)
        )
        if is_due:
            # There may be no worker to end a dead agent's lease.
            engine.commit(partial(fire_due_timers, claimant=_SERVER))
        groups, now = _group_eligible(waiters, lanes), steady()
        self._rates = {group: self._rates.get(group) or _ClaimRate() for group in groups}
        for group, rate in self._rates.items():
            if rate.next_at <= now:
                rate.next_at, left = now + RECHECK_S, rate.width
                for waiter in groups[group]:
                    if not (left := left - wake_waiter(waiter, rate)):
                        break
        return min((rate.next_at - now for rate in self._rates.values()), default=None)


def _ready_lanes_and_timers(connection: Connection, avoid: set[str]) -> tuple[list[Lane], bool]:
    """Returns the lanes that have ready tasks for external agents, and whether any timer is due.

    A lane is a group of tasks that the same workers can claim. Paused queues are left out.
    """
    lanes = [lane for lane in map(read_lane, ready_tasks.lanes(connection)) if lane.code is None]
    paused = QueueSettings(connection).paused if lanes else set()
    due = timers.due(connection, connection.now_us(), set(avoid))
    return [lane for lane in lanes if lane.queue not in paused], bool(due.commands or due.deferred_work)


def _group_eligible(
    waiters: dict[Future[Any], ClaimRequest], lanes: list[Lane]
) -> dict[object, list[Future[Any]]]:
    """Returns the waiting agents that could claim a ready task, grouped by which tasks they can claim.

    `lanes` are the groups of ready tasks. In each group of agents, the one that has waited longest is first.
    """
    named = {name for lane in lanes for name in (lane.pin, lane.backlog) if name}
    groups: dict[object, list[Future[Any]]] = defaultdict(list)
    is_eligible: dict[object, bool] = {}
    for waiter, (agent, sagas) in waiters.items() if lanes else ():
        is_named = agent.name in named or shorten(agent.name) in named
        group = *(agent.queues or ()), agent.tags, sagas, is_named and agent.name
        if group not in is_eligible:
            is_eligible[group] = any(map(agent.serves, lanes))
        if is_eligible[group]:
            groups[group].append(waiter)
    return groups


def _take(
    runtime: Runtime, agent: WorkerSettings, sagas: tuple[str, ...] | None
) -> tuple[Claim, Task] | None:
    """Claims a task for an external agent, and loads its input and the results of the earlier steps.

    If one of those values is in a file that is missing, the task goes to an operator and the next is tried.
    """
    while taken := claim.claim_next(runtime, agent, sagas):
        try:
            fields = {name: getattr(taken, name) for name in Task.__slots__ if name != "lease"}
        except MissingFile as error:
            if isinstance(error, FolderUnavailable):
                taken.release()
                raise
            taken._reporter.escalate(error)
        else:
            return taken, Task(**fields, lease=agent.lease_s)
    return None


def _release_when_done(pending: Future[tuple[Claim, Task] | None]) -> None:
    # If the release fails, the claim's lease expires instead.
    with suppress(OrchestratorError):
        if not pending.cancelled() and (taken := pending.result()):
            claimed, _ = taken
            claimed.release()
