"""Where agents wait for a task. Only as many are woken to claim as have lately had any luck."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from orchestrator.app import claim
from orchestrator.app.access import Access
from orchestrator.app.claim import Claim, ClaimActions, ClaimRecord
from orchestrator.app.event_feed import SAFETY_S, LogWatcher, wake
from orchestrator.app.runtime import Runtime
from orchestrator.clock import steady
from orchestrator.engine.claimed_task import Claimant
from orchestrator.errors import OrchestratorError
from orchestrator.queries import ready_tasks, timers
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.rules.lanes import Lane, brief, read_lane
from orchestrator.scheduling.timers import sweep
from orchestrator.store.connection import Connection
from orchestrator.store.files import FolderUnavailable, MissingFile
from orchestrator.worker.settings import Settings

# Raises if the caller may no longer claim.
Readmit = Callable[[], Awaitable[object]]

_THREADS = 16
_MAX_GIVEN = 2_000
_LEAST_PAUSE_S = 0.003
_SWEEPER = Claimant("server", 0, lambda lane: False)


@dataclass(frozen=True, slots=True)
class Task:
    """A claim, with all that it is given. Renew it within `lease` seconds."""

    id: str
    worker: str
    run_id: str
    saga: str
    step: str
    labels: dict[str, str]
    input: Any
    item: Any
    results: dict[str, Any]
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
    """An agent that asks for a task. With `sagas`, it gets only tasks of those."""

    agent: Settings
    sagas: tuple[str, ...] | None


@dataclass(slots=True)
class _ClaimRate:
    """Of agents who are alike. A ready task may be held back by a limit, which only a claim finds out."""

    width: int = 1
    next_at: float = 0
    since: float = field(default_factory=steady)

    def note(self, *, won: bool) -> None:
        if won:
            self.width, self.next_at, self.since = min(self.width + 1, _THREADS), 0, steady()
        else:
            pause_s = min(max((steady() - self.since) / 4, _LEAST_PAUSE_S), SAFETY_S)
            self.width, self.next_at = 1, steady() + pause_s


class ClaimWaiters:
    def __init__(self, runtime: Runtime, lookout: LogWatcher) -> None:
        self._runtime = runtime
        self._lookout = lookout
        self.threads = ThreadPoolExecutor(_THREADS, "orchestrator-desk")
        # The latest claims by id, which spares their reports a read.
        self.given: dict[str, tuple[Settings, ClaimRecord]] = {}
        self._luck: dict[object, _ClaimRate] = {}

    async def claim(
        self, access: Access, agent: Settings, wait_s: float, readmit: Readmit | None
    ) -> Task | None:
        """If the caller is cancelled, what was claimed for it is handed back."""
        for queue in agent.queues or ():
            access.check_claiming(queue)
        caller, runtime = access.caller, access.app._runtime
        asker = ClaimRequest(agent, caller.reach.sagas if caller.reach else None)
        deadline = steady() + wait_s
        if (task := await self._take(runtime, asker)) or not wait_s:
            return task
        # Each claim is a sign of life, and one that waits must not be taken for dead, if it can be in time.
        renewal_s = agent.lease_s / 2 if agent.lease_s >= 2 * SAFETY_S else wait_s
        with self._lookout.seat():
            while task is None and (left_s := deadline - steady()) > 0:
                luck: _ClaimRate | None = await self._lookout.until(
                    self._look, asker, min(left_s, renewal_s, caller.seconds_left)
                )
                if self._lookout.closed:
                    break
                if readmit is not None:
                    await readmit()
                task = await self._take(runtime, asker)
                if luck is not None:
                    luck.note(won=task is not None)
                    self._lookout.nudge()
        return task

    def remember(self, claim_id: str, held: ClaimActions) -> None:
        if len(self.given) >= _MAX_GIVEN:
            self.given = {}
        self.given[claim_id] = held._agent, held._hold

    async def _take(self, runtime: Runtime, asker: ClaimRequest) -> Task | None:
        taking = self.threads.submit(_take, runtime, *asker)
        try:
            taken = await asyncio.wrap_future(taking)
        except asyncio.CancelledError:
            self.threads.submit(_hand_back, taking)
            raise
        if taken is None:
            return None
        self.remember(taken[0].id, taken[0])
        return taken[1]

    def _look(self, waiters: dict[Future[Any], ClaimRequest]) -> float | None:
        engine = self._runtime.engine
        lanes, is_due = self._lookout.database.read(partial(_outlook, avoid=engine.memory.unreadable))
        if is_due:
            # There may be no worker to end a dead agent's lease.
            engine.commit(partial(sweep, claimant=_SWEEPER))
        groups, now = _able(waiters, lanes), steady()
        self._luck = {likeness: self._luck.get(likeness) or _ClaimRate() for likeness in groups}
        for likeness, luck in self._luck.items():
            if luck.next_at <= now:
                luck.next_at, left = now + SAFETY_S, luck.width
                for woken in groups[likeness]:
                    if not (left := left - wake(woken, luck)):
                        break
        return min((luck.next_at - now for luck in self._luck.values()), default=None)


def _outlook(connection: Connection, avoid: set[str]) -> tuple[list[Lane], bool]:
    """The lanes that have work for agents, and whether a timer is due."""
    lanes = [lane for lane in map(read_lane, ready_tasks.lanes(connection)) if lane.code is None]
    paused = QueueSettings(connection).paused if lanes else set()
    due = timers.due(connection, connection.now_us(), set(avoid))
    return [lane for lane in lanes if lane.queue not in paused], bool(due.commands or due.topics)


def _able(waiters: dict[Future[Any], ClaimRequest], lanes: list[Lane]) -> dict[object, list[Future[Any]]]:
    """Those who might get something, longest waiting first, grouped by all that a claim would go by."""
    named = {name for lane in lanes for name in (lane.pin, lane.backlog) if name}
    groups: dict[object, list[Future[Any]]] = defaultdict(list)
    verdicts: dict[object, bool] = {}
    for woken, (agent, sagas) in waiters.items() if lanes else ():
        is_named = agent.name in named or brief(agent.name) in named
        likeness = *(agent.queues or ()), agent.tags, sagas, is_named and agent.name
        if likeness not in verdicts:
            verdicts[likeness] = any(map(agent.serves, lanes))
        if verdicts[likeness]:
            groups[likeness].append(woken)
    return groups


def _take(runtime: Runtime, agent: Settings, sagas: tuple[str, ...] | None) -> tuple[Claim, Task] | None:
    while taken := claim.take(runtime, agent, sagas):
        try:
            given = {name: getattr(taken, name) for name in Task.__slots__ if name != "lease"}
        except MissingFile as error:
            if isinstance(error, FolderUnavailable):
                taken.release()
                raise
            taken._escalate(error)
        else:
            return taken, Task(**given, lease=agent.lease_s)
    return None


def _hand_back(taking: Future[tuple[Claim, Task] | None]) -> None:
    # If this fails, the lease runs out.
    with suppress(OrchestratorError):
        if not taking.cancelled() and (taken := taking.result()):
            taken[0].release()
