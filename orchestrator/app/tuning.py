"""Turns what claims did into advice, each piece with its evidence.

MERGED: Plays a queue's recorded tasks again on the same workers, with and without stealing.

MERGED: Reads the latest events as what each claim did, and who was there to claim.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import ceil
from statistics import fmean, median
from typing import Literal, NamedTuple

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.runtime import Runtime
from orchestrator.durations import in_words
from orchestrator.events import types
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import WORKER_PREFIX, Record
from orchestrator.events.plan import QueuePlan
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import Lane, read_lane
from orchestrator.store import log

# Small, since each event may hold megabytes.
_PAGE = 500
_ENDING = (
    *(types.TaskCompleted, types.TaskFailed, types.TaskReleased, types.TaskDeferred),
    *(types.WaitStarted, types.LeaseExpired),
)
# After these, a task may be ready.
_READYING = (*_ENDING, types.TaskEnqueued, types.TaskDue, types.WaitEnded, types.EscalationResolved)


@dataclass(slots=True)
class ClaimSample:
    """One claim. `home` is the backlog that its task was in. Times are in seconds.

    `work` is its holder's own time, if it completed. A `late` one gave its result after it had expired.
    """

    claim: types.TaskClaimed
    lane: Lane
    home: str | None
    ready: float
    began: float
    ended: float = math.inf
    work: float | None = None
    expired: bool = False
    late: float | None = None


@dataclass(slots=True)
class WorkerUptime:
    name: str
    joined: types.WorkerJoined
    began: float
    ended: float = math.inf


class ClaimHistory:
    """Preparations and fallbacks are left out, since users cannot size them."""

    def __init__(self, runtime: Runtime, last: int) -> None:
        self.presences: list[WorkerUptime] = []
        self._runtime = runtime
        self._stints: dict[tuple[str, int], ClaimSample] = {}
        self._present: dict[str, WorkerUptime] = {}
        self._plans: dict[str, str] = {}
        self._graphs: dict[str, Graph] = {}
        self._ready: dict[tuple[str, int], float] = {}
        self._homes: dict[tuple[str, int], str] = {}
        for record in _latest(runtime, last):
            event, at = decode(record), record.at_us / 1e6
            if isinstance(event, types.RunStarted):
                self._plans[record.stream] = event.plan
                if event.assign:
                    self._homes[record.stream, 1] = event.assign
            elif isinstance(event, types.TaskEvent) and event.role not in ("prepare", "fallback"):
                self._of_task(record.stream, event, at)
            elif record.stream.startswith(WORKER_PREFIX):
                self._of_worker(record.stream.removeprefix(WORKER_PREFIX), event, at)

    def stints(self) -> list[ClaimSample]:
        """Those that have ended, in the order of their claims."""
        return [each for each in self._stints.values() if each.ended < math.inf]

    def _of_task(self, stream: str, event: types.TaskEvent, at: float) -> None:
        task, stint = (stream, event.task), self._stints.get((stream, getattr(event, "fence", 0)))
        if isinstance(event, _READYING):
            self._ready[task] = at
        if isinstance(event, types.TaskAssigned | types.TaskStolen):
            self._homes[task] = event.victim if isinstance(event, types.TaskStolen) else event.worker
        elif isinstance(event, types.TaskClaimed):
            home, ready = self._homes.pop(task, None), self._ready.pop(task, at)
            self._stints[stream, event.fence] = ClaimSample(event, self._lane(stream, event), home, ready, at)
        elif stint and isinstance(event, types.LateResult | types.LateEnding):
            stint.late = at
        elif stint and stint.ended == math.inf and isinstance(event, _ENDING):
            stint.ended, stint.expired = at, isinstance(event, types.LeaseExpired)
            stint.work = event.took_us / 1e6 if isinstance(event, types.TaskCompleted) else None

    def _of_worker(self, name: str, event: types.Payload, at: float) -> None:
        earlier = self._present.get(name)
        if earlier:
            earlier.ended = min(earlier.ended, at)
        returned = earlier.joined if earlier and isinstance(event, types.WorkerRecovered) else None
        if joined := event if isinstance(event, types.WorkerJoined) else returned:
            self._present[name] = WorkerUptime(name, joined, at)
            self.presences.append(self._present[name])

    def _lane(self, stream: str, claim: types.TaskClaimed) -> Lane:
        """Of a run that started before these events, only the queue is known."""
        if (digest := self._plans.get(stream)) is None:
            return Lane(claim.queue)
        if digest not in self._graphs:
            self._graphs[digest] = self._runtime.read(
                lambda connection, plans: plans.graph(connection, digest)
            )
        nodes = self._graphs[digest].hooks if claim.role == "hook" else self._graphs[digest].nodes
        return read_lane(nodes[claim.step].actions[claim.role].lane)


def _latest(runtime: Runtime, count: int) -> Iterator[Record]:
    """Up to the event that is the last now, however fast others append."""
    end = runtime.database.read(log.last_position)
    after = max(end - count, 0)
    while after < end and (
        page := runtime.database.read(partial(log.from_position, after=after, limit=_PAGE), following=True)
    ):
        yield from page
        after = page[-1].position


class SimulatedTimes(NamedTuple):
    """In seconds: a task's mean time from ready to done, and that from the first ready to the last done."""

    mean: float
    makespan: float


class QueueSimulation:
    """A worker can run what it did run, and what its queues and tags allow while it is present."""

    def __init__(self, stints: list[ClaimSample], presences: list[WorkerUptime], settings: QueuePlan) -> None:
        self._stints = sorted(stints, key=lambda each: each.ready)
        self._settings = settings
        self._able: dict[Lane, dict[str, WorkerUptime | None]] = defaultdict(dict)
        self.slots = _most_held(stints)
        began, ended = self._stints[0].ready, max(each.ended for each in stints)
        about = [each for each in presences if each.began < ended and each.ended > began]
        for lane, outside in {(each.lane, each.claim.outside) for each in stints}:
            kind = "agent" if outside else "worker"
            for presence in about:
                joined = presence.joined
                if joined.kind == kind and lane.suits(presence.name, joined.queues, joined.tags):
                    self._able[lane][presence.name], self.slots[presence.name] = presence, joined.concurrency
        for stint in stints:
            self._able[stint.lane][stint.claim.worker] = None

    def play(self, *, stealing: bool) -> SimulatedTimes:
        """Each task takes as long as it did, within the queue's limits as they are now."""
        settings, most = self._settings, len(self._stints)
        # For each worker, each key and the whole queue: when each of its slots is free.
        free = {name: [0.0] * min(count, most) for name, count in self.slots.items()}
        by_key: dict[str, list[float]] = defaultdict(lambda: [0.0] * min(settings.per_key or 1, most))
        overall, next_start, spans = [0.0] * min(settings.concurrency or most, most), 0.0, []
        for stint in self._stints:
            able = self._able[stint.lane]
            # An owner that could not run it was passed over in any case.
            worker = stint.home if stint.home in able else stint.claim.worker
            if stealing:
                present = (
                    name
                    for name, each in able.items()
                    if each is None or (each.began <= stint.began and stint.ready < each.ended)
                )
                worker = min(present, key=lambda name: free[name][0])
            needed = [free[worker], overall]
            if settings.per_key and stint.claim.key:
                needed.append(by_key[stint.claim.key])
            began = max(stint.ready, next_start, *(slots[0] for slots in needed))
            next_start = began + settings.spacing if settings.spacing else 0
            spans.append((stint.ready, done := began + stint.ended - stint.began))
            for slots in needed:
                heapq.heapreplace(slots, done)
        return SimulatedTimes(
            fmean(done - ready for ready, done in spans), max(done for _, done in spans) - spans[0][0]
        )


def _most_held(stints: list[ClaimSample]) -> dict[str, int]:
    changes: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for stint in stints:
        changes[stint.claim.worker] += [(stint.began, 1), (stint.ended, -1)]
    return {name: max(1, *accumulate(step for _, step in sorted(each))) for name, each in changes.items()}


# With fewer tasks than this, the advice says that it is thin.
_FEW = 20
# The share of a slot's time that claims may take.
_FAIR_COST = 0.1
# Stealing has paid if it takes this much off a task's mean time.
_WORTHWHILE = 0.1


@dataclass(frozen=True, slots=True)
class Advice:
    """`because` gives the `evidence` in words. Its times are in seconds."""

    queue: str
    topic: Literal["lease", "grain", "stealing"]
    advice: str
    because: str
    evidence: dict[str, float]


def advise(app: Orchestrator, last: int) -> list[Advice]:
    history, recorded, by_queue = (
        ClaimHistory(app._runtime, last),
        app._runtime.database.read(QueueSettings),
        defaultdict(list),
    )
    for stint in history.stints():
        by_queue[stint.claim.queue].append(stint)
    found: list[Advice | None] = []
    for queue, stints in sorted(by_queue.items()):
        found += [
            _lease(queue, [each for each in stints if each.claim.outside]),
            _grain(queue, stints),
            _stealing(queue, stints, history.presences, recorded[queue].settings),
        ]
    return [each for each in found if each]


def _lease(queue: str, claims: list[ClaimSample]) -> Advice | None:
    """Workers renew their own leases. An agent's must outlast its task, unless it sends heartbeats."""
    # A late result shows how long its task really took. Leaving those out would hide the long ones.
    times = sorted(
        (each.late or each.ended) - each.began for each in claims if each.late or each.work is not None
    )
    expired, wrongly = (
        sum(each.expired for each in claims),
        sum(each.expired and bool(each.late) for each in claims),
    )
    expiries = (
        f"Of {_count(len(claims), 'claim')}, {expired:,} expired, {wrongly:,} of them while still at work."
    )
    evidence: dict[str, float] = {"tasks": len(times), "expired": expired, "false_expiries": wrongly}
    if not times:
        advice = "No agent has finished a task. See whether they crash, or need a much longer lease."
        return Advice(queue, "lease", advice, expiries, evidence) if expired else None
    p99, used = times[ceil(len(times) * 0.99) - 1], claims[-1].claim.lease
    lease = max(ceil(2 * p99), 1)
    basis = f"twice the {'longest task' if p99 == times[-1] else '99th percentile'}"
    if p99 > used and not wrongly:
        advice = f"Tasks outlast the lease of {in_words(used)} and keep their claims. "
        advice += f"Keep it if the agents call heartbeat(). If not, use lease={lease}, {basis}."
    elif lease > used:
        advice = f"Agents should claim with lease={lease}, {basis}, "
        advice += f"or keep {in_words(used)} and call heartbeat()."
    else:
        advice = f"Agents should claim with lease={lease}, {basis}. "
        advice += f"With {in_words(used)}, a dead agent's task waits that long."
    return Advice(
        queue,
        "lease",
        advice,
        f"{_count(len(times), 'task')} took {in_words(median(times))} at the median, "
        f"{in_words(p99)} at the 99th percentile and {in_words(times[-1])} at most. "
        f"{expiries}{_caveat(times)}",
        evidence
        | {"median": median(times), "p99": p99, "longest": times[-1], "lease_used": used, "lease": lease},
    )


def _grain(queue: str, stints: list[ClaimSample]) -> Advice | None:
    done = [(each.work, each.ended - each.began) for each in stints if each.work is not None]
    if not done:
        return None
    work, cost = fmean(work for work, _ in done), median(max(held - work, 0) for work, held in done)
    share, enough = cost / (cost + work) if cost else 0, cost * (1 - _FAIR_COST) / _FAIR_COST
    advice = "Tasks are large enough for the cost of a claim."
    if share > _FAIR_COST:
        advice = f"Tasks are too small. Batch them, so that each takes {in_words(enough)} or more."
    return Advice(
        queue,
        "grain",
        advice,
        f"{_count(len(done), 'task')} worked for {in_words(work)} on average, and a claim held its slot for "
        f"{in_words(cost)} more at the median: {share:.0%} of the time.{_caveat(done)}",
        {"tasks": len(done), "work": work, "claim_cost": cost, "share": share},
    )


def _stealing(
    queue: str, stints: list[ClaimSample], presences: list[WorkerUptime], settings: QueuePlan
) -> Advice:
    placed = [each for each in stints if each.home]
    stolen = sum(each.home != each.claim.worker for each in placed)
    evidence: dict[str, float] = {"claims": len(stints), "from_backlogs": len(placed), "stolen": stolen}
    counts = f"Of {_count(len(stints), 'claim')}, {len(placed):,} came from a backlog"
    if not placed:
        return Advice(
            queue, "stealing", "Stealing would change nothing: workers pull.", f"{counts}.", evidence
        )
    replay = QueueSimulation(stints, presences, settings)
    alone, shared = replay.play(stealing=False), replay.play(stealing=True)
    if shared.mean >= alone.mean * (1 - _WORTHWHILE):
        advice = "Stealing would not have paid: tasks seldom waited while an able worker was free."
    elif stolen:
        advice = "Stealing has paid. Keep it."
    else:
        advice = "Stealing would have paid. Set steal=True, or a shorter steal_after."
    return Advice(
        queue,
        "stealing",
        advice,
        f"{counts} and {stolen:,} were stolen. Played again with the same times, tags and limits on "
        f"{_count(len(replay.slots), 'worker')}, a task is done {in_words(alone.mean)} after it is ready "
        f"without stealing, and {in_words(shared.mean)} with it. That leaves out what a cold cache costs a "
        f"thief.{_caveat(placed)}",
        evidence
        | {"workers": len(replay.slots), "mean_without": alone.mean, "mean_with": shared.mean}
        | {"makespan_without": alone.makespan, "makespan_with": shared.makespan},
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _caveat(sample: Sized) -> str:
    return " That is too few to be sure." if len(sample) < _FEW else ""
