"""The whole system as it was at one time, by replaying each run that had work then."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from heapq import nsmallest
from itertools import chain, takewhile

from orchestrator.durations import to_datetime
from orchestrator.engine.runs import replayed
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import QUEUE_PREFIX, WORKER_PREFIX, Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import Role
from orchestrator.history.sources import Sources
from orchestrator.queries import delegation, registers, runs
from orchestrator.rules import queues
from orchestrator.rules.state import RunState, TaskState
from orchestrator.store import log, log_scans
from orchestrator.store.connection import Connection

_PHASES = "ready", "running", "delayed", "waiting", "escalated"
_LIVES = {"WorkerJoined": "alive", "WorkerRecovered": "alive", "WorkerDraining": "draining"}


@dataclass(frozen=True, slots=True)
class TaskThen:
    """A task that was open. `worker` held it, or had it in its backlog. `since` is when it last moved.

    `via` is the token that claimed it in the name of `worker`, if that is another.
    """

    run_id: str
    step: str
    role: Role
    item: int | None
    queue: str
    status: str
    attempt: int
    worker: str | None
    since: datetime
    via: str | None = None


@dataclass(frozen=True, slots=True)
class QueueThen:
    """A queue at a `Moment`, with its open tasks counted by status."""

    name: str
    paused: bool
    ready: int
    running: int
    delayed: int
    waiting: int
    escalated: int


@dataclass(frozen=True, slots=True)
class WorkerThen:
    """A worker at a `Moment`.

    `state` is `alive` or `draining`, or `gone` for one whose claims had yet to expire. `via` is a token
    that held a claim in this name, if that is another.
    """

    name: str
    state: str
    running: int
    via: str | None = None


@dataclass(frozen=True, slots=True)
class Moment:
    """The whole system at one time in the past.

    `runs` counts by status. `held` and `queued` have the oldest running tasks, and the others.
    """

    at: datetime
    runs: dict[str, int]
    queues: list[QueueThen]
    workers: list[WorkerThen]
    held: list[TaskThen]
    queued: list[TaskThen]


def at(sources: Sources, at_us: int, limit: int) -> Moment:
    runs, holders = Counter[str](), Counter[str]()
    depths = defaultdict[str, Counter[str]](Counter)
    lists: dict[bool, list[TaskThen]] = {True: [], False: []}
    tokens: dict[str | None, str] = {}
    for state, records in _states(sources, at_us, runs):
        vias = delegation.of_running(state, records)
        tokens |= {state.tasks[task].owner: token for task, token in vias.items()}
        for task in state.open.values():
            depths[task.action.queue][task.phase] += 1
            holders[task.owner or ""] += task.phase == "running"
            (listed := lists[task.phase == "running"]).append(_then(state, task, vias.get(task.id)))
            if len(listed) > 2 * limit + 1_000:
                listed[:] = _oldest(listed, limit)
    settings, lives = (
        sources.database.read(partial(_latest, kind, at_us)) for kind in (QUEUE_PREFIX, WORKER_PREFIX)
    )
    paused = {name for name, record in settings.items() if queues.state_of(decode(record)).paused}
    present = {name: _LIVES[record.type] for name, record in lives.items() if record.type in _LIVES}
    return Moment(
        to_datetime(at_us),
        dict(+runs),
        [
            QueueThen(name, name in paused, *(depths[name][phase] for phase in _PHASES))
            for name in sorted({*depths, *paused})
        ],
        [
            WorkerThen(name, present.get(name, "gone"), holders[name], tokens.get(name))
            for name in sorted({*present, *+holders})
        ],
        _oldest(lists[True], limit),
        _oldest(lists[False], limit),
    )


def _states(sources: Sources, at_us: int, counts: Counter[str]) -> Iterator[tuple[RunState, list[Record]]]:
    """Those that had ended by then, hooks and all, are only counted."""
    graphs, origin = sources.graphs, 0
    while page := sources.database.read(partial(runs.begun_by, at_us=at_us, after=origin)):
        origin = page[-1].origin
        for run in page:
            has_ended = run.ended_us is not None and run.ended_us <= at_us
            if has_ended and not (graphs(run.plan).hooks and _may_have_hooks(sources, run, at_us)):
                counts[run.status] += 1
                continue
            records = list(takewhile(lambda each: each.at_us <= at_us, sources.history(run.stream)))
            state = replayed(graphs, records).state
            counts[state.status] += 1
            yield state, records


def _may_have_hooks(sources: Sources, run: runs.Lifetime, at_us: int) -> bool:
    """A snapshot knows when its run came to rest, which spares a look at the archive."""
    last = sources.database.read(partial(log.latest_of, stream=run.stream)) if run.compacted else None
    snapshot = last and decode(last)
    return not isinstance(snapshot, RunSnapshot) or (snapshot.last_us or snapshot.ended_us) > at_us


def _latest(kind: str, at_us: int, connection: Connection) -> dict[str, Record]:
    """By name, each such register's last event by then."""
    now = registers.latest_under(connection, kind)
    histories = (
        [last] if last.at_us <= at_us else log_scans.of_stream(connection, last.stream) for last in now
    )
    return {
        each.stream.removeprefix(kind): each for each in chain.from_iterable(histories) if each.at_us <= at_us
    }


def _then(state: RunState, task: TaskState, via: str | None) -> TaskThen:
    worker = task.owner if task.phase == "running" else task.backlog
    where = state.id, task.node.name, task.role, task.index, task.action.queue
    return TaskThen(*where, task.phase, task.attempts, worker, to_datetime(task.since_us), via)


def _oldest(tasks: list[TaskThen], limit: int) -> list[TaskThen]:
    """Ready ones go first, since a task may wait for a signal for months."""
    return nsmallest(limit, tasks, key=lambda task: (task.status != "ready", task.since))
