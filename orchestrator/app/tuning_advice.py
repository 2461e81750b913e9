"""This module reads recent claims from the event log, and advises on leases, task sizes and work stealing."""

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
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import WORKER_PREFIX, Record
from orchestrator.events.plan import QueuePlan, StepPlan
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.rules.graph import Graph, Node
from orchestrator.rules.lanes import Lane, read_lane
from orchestrator.store import log

# A page is small because each event may hold megabytes.
_PAGE = 500
_CLAIM_ENDINGS = (
    *(types.TaskCompleted, types.TaskFailed, types.TaskReleased, types.TaskDeferred),
    *(types.WaitStarted, types.LeaseExpired),
)
_MAY_MAKE_READY = (
    *_CLAIM_ENDINGS,
    types.TaskEnqueued,
    types.TaskDue,
    types.WaitEnded,
    types.EscalationResolved,
)

# With fewer tasks than this, the advice says that its evidence is weak.
_MIN_SAMPLES = 20
# The share of a slot's time that the overhead of claiming may take.
_MAX_CLAIM_SHARE = 0.1
# Stealing is worthwhile if it takes this share off a task's mean time.
_MIN_STEALING_GAIN = 0.1


@dataclass(slots=True)
class ClaimSample:
    """A `ClaimSample` has the timings of one claim on a task, in seconds.

    `backlog` is the worker to which the task had been assigned, if any. `work` is the time that the claim's
    holder spent on the task, if the task completed. `late` is the time at which a result arrived, if that was
    after the claim had expired.
    """

    claim: types.TaskClaimed
    lane: Lane
    backlog: str | None
    ready: float
    began: float
    ended: float = math.inf
    work: float | None = None
    expired: bool = False
    late: float | None = None


@dataclass(slots=True)
class WorkerUptime:
    """A `WorkerUptime` is one period during which a worker or an external agent was alive."""

    name: str
    joined: types.WorkerJoined
    began: float
    ended: float = math.inf


class ClaimHistory:
    """A `ClaimHistory` collects the claims on tasks, and the workers' uptimes, from the log's `last` events.

    It leaves out the tasks that only evaluate a step's options or supply its fallback result, because users
    cannot tune how much work those do. It also leaves out workflows' functions, and the claims during which a
    step called others, because their time is that of the steps that they wait for.
    """

    def __init__(self, runtime: Runtime, last: int) -> None:
        self.uptimes: list[WorkerUptime] = []
        self._runtime = runtime
        self._samples: dict[tuple[str, int], ClaimSample] = {}
        self._latest_uptime: dict[str, WorkerUptime] = {}
        self._plans: dict[str, str] = {}
        self._graphs: dict[str, Graph] = {}
        # By a run's stream: the latest settings of each step that it has called, and the node of each call.
        self._call_plans: dict[tuple[str, str], StepPlan] = {}
        self._calls: dict[tuple[str, str], Node] = {}
        self._ready_since: dict[tuple[str, int], float] = {}
        self._backlogs: dict[tuple[str, int], str] = {}
        for record in _latest_records(runtime, last):
            event, at = decode(record), record.at_us / 1e6
            if isinstance(event, types.RunStarted):
                self._plans[record.stream] = event.plan
                if event.assign:
                    self._backlogs[record.stream, 1] = event.assign
            elif isinstance(event, types.TaskEvent) and event.role not in ("prepare", "fallback", "wait"):
                self._add_task_event(record.stream, event, at)
            elif record.stream.startswith(WORKER_PREFIX):
                self._add_worker_event(record.stream.removeprefix(WORKER_PREFIX), event, at)

    def samples(self) -> list[ClaimSample]:
        """Returns the claims that have ended, in the order in which they were made."""
        return [each for each in self._samples.values() if each.ended < math.inf]

    def _add_task_event(self, stream: str, event: types.TaskEvent, at: float) -> None:
        task, sample = (stream, event.task), self._samples.get((stream, getattr(event, "fence", 0)))
        if isinstance(event, _MAY_MAKE_READY):
            self._ready_since[task] = at
        if isinstance(event, types.StepCalled):
            self._add_call(stream, event)
        elif isinstance(event, types.TaskAssigned | types.TaskStolen):
            self._backlogs[task] = event.victim if isinstance(event, types.TaskStolen) else event.worker
        elif isinstance(event, types.TaskClaimed):
            backlog, ready = self._backlogs.pop(task, None), self._ready_since.pop(task, at)
            graph = self._graph(stream)
            if not (graph and graph.plan.workflow and event.step in graph.nodes):
                self._samples[stream, event.fence] = ClaimSample(
                    event, self._lane(stream, event), backlog, ready, at
                )
        elif sample and isinstance(event, types.LateResult | types.LateEnding):
            sample.late = at
        elif sample and sample.ended == math.inf and isinstance(event, _CLAIM_ENDINGS):
            sample.ended, sample.expired = at, isinstance(event, types.LeaseExpired)
            sample.work = event.took_us / 1e6 if isinstance(event, types.TaskCompleted) else None

    def _add_call(self, stream: str, event: types.StepCalled) -> None:
        self._samples.pop((stream, event.fence), None)
        step = stream, event.function or event.step
        if (graph := self._graph(stream)) and (plan := event.plan or self._call_plans.get(step)):
            self._call_plans[step], self._calls[stream, event.step] = plan, graph.call_node(event.step, plan)

    def _add_worker_event(self, name: str, event: types.Payload, at: float) -> None:
        earlier = self._latest_uptime.get(name)
        if earlier:
            earlier.ended = min(earlier.ended, at)
        recovered = earlier.joined if earlier and isinstance(event, types.WorkerRecovered) else None
        if joined := event if isinstance(event, types.WorkerJoined) else recovered:
            self._latest_uptime[name] = WorkerUptime(name, joined, at)
            self.uptimes.append(self._latest_uptime[name])

    def _lane(self, stream: str, claim: types.TaskClaimed) -> Lane:
        """Returns the claimed task's lane: the queue, tags and other conditions on who can claim the task.

        If the run started before the first event that was read, only the queue is known.
        """
        if (graph := self._graph(stream)) is None:
            return Lane(claim.queue)
        nodes = graph.hooks if claim.role == "hook" else graph.nodes
        # Compaction may have removed the call's first event since the earlier page was read.
        node = nodes.get(claim.step) or self._calls.get((stream, claim.step))
        return read_lane(node.actions[claim.role].lane) if node else Lane(claim.queue)

    def _graph(self, stream: str) -> Graph | None:
        """Returns a run's graph, or None if the run started before the first event that was read."""
        if (digest := self._plans.get(stream)) is None:
            return None
        if digest not in self._graphs:
            self._graphs[digest] = self._runtime.read(
                lambda connection, plans: plans.graph(connection, digest)
            )
        return self._graphs[digest]


def _latest_records(runtime: Runtime, count: int) -> Iterator[Record]:
    """Yields the last `count` events. It stops at the log's present end, however fast others append."""
    end = runtime.database.read(log.last_position)
    after = max(end - count, 0)
    while after < end and (
        page := runtime.database.read(partial(log.from_position, after=after, limit=_PAGE), following=True)
    ):
        yield from page
        after = page[-1].position


class SimulatedTimes(NamedTuple):
    """`SimulatedTimes` is the result of simulating a queue, in seconds.

    `mean` is the mean time from when a task is ready until it is done. `makespan` is the time from when the
    first task is ready until the last task is done.
    """

    mean: float
    makespan: float


class QueueSimulation:
    """A `QueueSimulation` replays a queue's past tasks on the same workers, with or without work stealing.

    A worker can run the tasks that it did run, and those that its queues and tags allow while it is alive.
    """

    def __init__(self, samples: list[ClaimSample], uptimes: list[WorkerUptime], settings: QueuePlan) -> None:
        self._samples = sorted(samples, key=lambda each: each.ready)
        self._settings = settings
        # The workers that can run each lane's tasks. None stands for a worker that did run one.
        self._eligible: dict[Lane, dict[str, WorkerUptime | None]] = defaultdict(dict)
        self.slots = _peak_concurrency(samples)
        began, ended = self._samples[0].ready, max(each.ended for each in samples)
        overlapping = [each for each in uptimes if each.began < ended and each.ended > began]
        for lane, outside in {(each.lane, each.claim.outside) for each in samples}:
            kind = "agent" if outside else "worker"
            for uptime in overlapping:
                joined = uptime.joined
                if joined.kind == kind and lane.accepts_worker(uptime.name, joined.queues, joined.tags):
                    self._eligible[lane][uptime.name], self.slots[uptime.name] = uptime, joined.concurrency
        for sample in samples:
            self._eligible[sample.lane][sample.claim.worker] = None

    def simulate(self, *, stealing: bool) -> SimulatedTimes:
        """Simulates the queue, and returns the mean time per task and the time to finish all the tasks.

        Each task takes as long as it really did, and the queue's present limits on concurrency and rate
        apply.
        """
        settings, most = self._settings, len(self._samples)
        # For each worker, each key and the whole queue: when each of its slots is free.
        free = {name: [0.0] * min(count, most) for name, count in self.slots.items()}
        by_key: dict[str, list[float]] = defaultdict(lambda: [0.0] * min(settings.per_key or 1, most))
        overall, next_start, spans = [0.0] * min(settings.concurrency or most, most), 0.0, []
        for sample in self._samples:
            eligible = self._eligible[sample.lane]
            # If the backlog's worker could not run the task, another worker took it even without stealing.
            worker = sample.backlog if sample.backlog in eligible else sample.claim.worker
            if stealing:
                present = (
                    name
                    for name, each in eligible.items()
                    if each is None or (each.began <= sample.began and sample.ready < each.ended)
                )
                worker = min(present, key=lambda name: free[name][0])
            needed = [free[worker], overall]
            if settings.per_key and sample.claim.key:
                needed.append(by_key[sample.claim.key])
            began = max(sample.ready, next_start, *(slots[0] for slots in needed))
            next_start = began + settings.spacing if settings.spacing else 0
            spans.append((sample.ready, done := began + sample.ended - sample.began))
            for slots in needed:
                heapq.heapreplace(slots, done)
        return SimulatedTimes(
            fmean(done - ready for ready, done in spans), max(done for _, done in spans) - spans[0][0]
        )


def _peak_concurrency(samples: list[ClaimSample]) -> dict[str, int]:
    """Returns the largest number of claims that each worker held at once."""
    changes: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for sample in samples:
        changes[sample.claim.worker] += [(sample.began, 1), (sample.ended, -1)]
    return {name: max(1, *accumulate(step for _, step in sorted(each))) for name, each in changes.items()}


@dataclass(frozen=True, slots=True)
class Advice:
    """An `Advice` is one recommendation for tuning a queue.

    `evidence` has the measurements behind it, with times in seconds, and `because` explains them in words.
    """

    queue: str
    topic: Literal["lease", "grain", "stealing"]
    advice: str
    because: str
    evidence: dict[str, float]


def advise(app: Orchestrator, last: int) -> list[Advice]:
    """Returns advice for each queue that had claims within the `last` events of the log."""
    history = ClaimHistory(app._runtime, last)
    recorded = app._runtime.database.read(QueueSettings)
    by_queue = defaultdict(list)
    for sample in history.samples():
        by_queue[sample.claim.queue].append(sample)
    found: list[Advice | None] = []
    for queue, samples in sorted(by_queue.items()):
        found += [
            _lease_advice(queue, [each for each in samples if each.claim.outside]),
            _task_size_advice(queue, samples),
            _stealing_advice(queue, samples, history.uptimes, recorded[queue].settings),
        ]
    return [each for each in found if each]


def _lease_advice(queue: str, claims: list[ClaimSample]) -> Advice | None:
    """Advises on external agents' leases, which must outlast a task unless the agent sends heartbeats.

    Workers need no such advice, because they renew their own leases.
    """
    # A late result shows how long its task really took. Leaving those out would hide the long ones.
    times = sorted(
        (each.late or each.ended) - each.began for each in claims if each.late or each.work is not None
    )
    expired = sum(each.expired for each in claims)
    false_expiries = sum(each.expired and bool(each.late) for each in claims)
    expiries = (
        f"Of {_count(len(claims), 'claim')}, {expired:,} expired, "
        f"{false_expiries:,} of them while still at work."
    )
    evidence: dict[str, float] = {"tasks": len(times), "expired": expired, "false_expiries": false_expiries}
    if not times:
        advice = "No agent has finished a task. See whether they crash, or need a much longer lease."
        return Advice(queue, "lease", advice, expiries, evidence) if expired else None
    p99, used = times[ceil(len(times) * 0.99) - 1], claims[-1].claim.lease
    lease = max(ceil(2 * p99), 1)
    basis = f"twice the {'longest task' if p99 == times[-1] else '99th percentile'}"
    if p99 > used and not false_expiries:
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


def _task_size_advice(queue: str, samples: list[ClaimSample]) -> Advice | None:
    """Says whether tasks are large enough, compared with the overhead of claiming them."""
    done = [(each.work, each.ended - each.began) for each in samples if each.work is not None]
    if not done:
        return None
    work, cost = fmean(work for work, _ in done), median(max(held - work, 0) for work, held in done)
    share, enough = cost / (cost + work) if cost else 0, cost * (1 - _MAX_CLAIM_SHARE) / _MAX_CLAIM_SHARE
    advice = "Tasks are large enough for the cost of a claim."
    if share > _MAX_CLAIM_SHARE:
        advice = f"Tasks are too small. Batch them, so that each takes {in_words(enough)} or more."
    return Advice(
        queue,
        "grain",
        advice,
        f"{_count(len(done), 'task')} worked for {in_words(work)} on average, and a claim held its slot for "
        f"{in_words(cost)} more at the median: {share:.0%} of the time.{_caveat(done)}",
        {"tasks": len(done), "work": work, "claim_cost": cost, "share": share},
    )


def _stealing_advice(
    queue: str, samples: list[ClaimSample], uptimes: list[WorkerUptime], settings: QueuePlan
) -> Advice:
    """Says whether letting workers steal the tasks assigned to other workers has helped, or would have."""
    placed = [each for each in samples if each.backlog]
    stolen = sum(each.backlog != each.claim.worker for each in placed)
    evidence: dict[str, float] = {"claims": len(samples), "from_backlogs": len(placed), "stolen": stolen}
    counts = f"Of {_count(len(samples), 'claim')}, {len(placed):,} came from a backlog"
    if not placed:
        return Advice(
            queue, "stealing", "Stealing would change nothing: workers pull.", f"{counts}.", evidence
        )
    simulation = QueueSimulation(samples, uptimes, settings)
    without, with_stealing = simulation.simulate(stealing=False), simulation.simulate(stealing=True)
    if with_stealing.mean >= without.mean * (1 - _MIN_STEALING_GAIN):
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
        f"{_count(len(simulation.slots), 'worker')}, a task is done {in_words(without.mean)} after it is "
        f"ready without stealing, and {in_words(with_stealing.mean)} with it. That leaves out what a cold "
        f"cache costs a thief.{_caveat(placed)}",
        evidence
        | {"workers": len(simulation.slots), "mean_without": without.mean, "mean_with": with_stealing.mean}
        | {"makespan_without": without.makespan, "makespan_with": with_stealing.makespan},
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _caveat(sample: Sized) -> str:
    return " That is too few to be sure." if len(sample) < _MIN_SAMPLES else ""
