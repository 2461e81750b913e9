"""This module reconstructs the whole system at a past time, by replaying each run that had work then."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from heapq import nsmallest
from itertools import chain, takewhile

from orchestrator.durations import to_datetime
from orchestrator.engine.run_stream import replay_records
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import QUEUE_PREFIX, WORKER_PREFIX, Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import Role
from orchestrator.history.log_reader import LogReader
from orchestrator.queries import delegated_claims, non_run_streams, runs
from orchestrator.rules import queues
from orchestrator.rules.state import RunState, TaskState
from orchestrator.store import log, log_scans
from orchestrator.store.connection import Connection

_PHASES = "ready", "running", "delayed", "waiting", "escalated"
_WORKER_STATES = {"WorkerJoined": "alive", "WorkerRecovered": "alive", "WorkerDraining": "draining"}


@dataclass(frozen=True, slots=True)
class TaskThen:
    """A `TaskThen` is a task that was unfinished at a given moment in the past.

    `worker` was running the task, or had it assigned. `since` is the time of the task's latest event before
    that moment. `via` names the access token that claimed the task on behalf of `worker`, if the token has
    another name. `question` is the text of the question whose answer the task was waiting for.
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
    question: str | None = None


@dataclass(frozen=True, slots=True)
class QueueThen:
    """A `QueueThen` is a queue at a given moment in the past, with its unfinished tasks counted by status."""

    name: str
    paused: bool
    ready: int
    running: int
    delayed: int
    waiting: int
    escalated: int


@dataclass(frozen=True, slots=True)
class WorkerThen:
    """A `WorkerThen` is a worker at a given moment in the past.

    `state` is `alive` or `draining`, or `gone` for a worker that had ended but whose claims had not expired
    yet. `via` names an access token that held a claim on this worker's behalf, if the token has another name.
    """

    name: str
    state: str
    running: int
    via: str | None = None


@dataclass(frozen=True, slots=True)
class Moment:
    """A `Moment` is the state of the whole system at one time in the past.

    `runs` counts the runs by status. `held` lists the oldest running tasks, and `queued` the oldest of the
    other open tasks.
    """

    at: datetime
    runs: dict[str, int]
    queues: list[QueueThen]
    workers: list[WorkerThen]
    held: list[TaskThen]
    queued: list[TaskThen]


def system_at(reader: LogReader, at_us: int, limit: int) -> Moment:
    """Returns the state of all runs, queues and workers at a past time.

    It lists at most `limit` running tasks, and at most `limit` other unfinished tasks.
    """
    run_counts, running_by_worker = Counter[str](), Counter[str]()
    depths = defaultdict[str, Counter[str]](Counter)
    tasks_by_is_running: dict[bool, list[TaskThen]] = {True: [], False: []}
    tokens: dict[str | None, str] = {}
    for state, records in _states(reader, at_us, run_counts):
        tokens_by_task = delegated_claims.tokens_by_running_task(state, records)
        tokens |= {state.tasks[task].owner: token for task, token in tokens_by_task.items()}
        for task in state.open.values():
            depths[task.action.queue][task.phase] += 1
            running_by_worker[task.owner or ""] += task.phase == "running"
            (listed := tasks_by_is_running[task.phase == "running"]).append(
                _task_then(state, task, tokens_by_task.get(task.id))
            )
            # Trimming now and then keeps the memory bounded.
            if len(listed) > 2 * limit + 1_000:
                listed[:] = _oldest(listed, limit)
    settings, worker_events = (
        reader.database.read(partial(_latest_by_name, prefix, at_us))
        for prefix in (QUEUE_PREFIX, WORKER_PREFIX)
    )
    paused = {name for name, record in settings.items() if queues.state_of(decode(record)).paused}
    worker_states = {
        name: _WORKER_STATES[record.type]
        for name, record in worker_events.items()
        if record.type in _WORKER_STATES
    }
    return Moment(
        to_datetime(at_us),
        dict(+run_counts),
        [
            QueueThen(name, name in paused, *(depths[name][phase] for phase in _PHASES))
            for name in sorted({*depths, *paused})
        ],
        [
            WorkerThen(name, worker_states.get(name, "gone"), running_by_worker[name], tokens.get(name))
            for name in sorted({*worker_states, *+running_by_worker})
        ],
        _oldest(tasks_by_is_running[True], limit),
        _oldest(tasks_by_is_running[False], limit),
    )


def _states(reader: LogReader, at_us: int, counts: Counter[str]) -> Iterator[tuple[RunState, list[Record]]]:
    """Yields the state and events of each run that may have been unfinished at the time `at_us`.

    It also adds every run that had started by then to `counts`, under the status that it had.
    """
    graphs, origin = reader.graphs, 0
    while page := reader.database.read(partial(runs.started_by, at_us=at_us, after=origin)):
        origin = page[-1].origin
        for run in page:
            has_ended = run.ended_us is not None and run.ended_us <= at_us
            if has_ended and not (graphs(run.plan).hooks and _may_have_hooks(reader, run, at_us)):
                counts[run.status] += 1
                continue
            records = list(takewhile(lambda each: each.at_us <= at_us, reader.history(run.stream)))
            state = replay_records(graphs, records).state
            counts[state.status] += 1
            yield state, records


def _may_have_hooks(reader: LogReader, run: runs.RunLifetime, at_us: int) -> bool:
    """Returns whether a hook of an ended run, such as `on_end`, may still have been unfinished at `at_us`.

    If the run's events are archived, its snapshot gives the time of its last event, so the archive need not
    be read.
    """
    last = reader.database.read(partial(log.latest_of, stream=run.stream)) if run.compacted else None
    snapshot = last and decode(last)
    return not isinstance(snapshot, RunSnapshot) or (snapshot.last_us or snapshot.ended_us) > at_us


def _latest_by_name(prefix: str, at_us: int, connection: Connection) -> dict[str, Record]:
    """Returns the last event up to the given time of each stream with this prefix, by name."""
    now = non_run_streams.latest_under(connection, prefix)
    histories = (
        [last] if last.at_us <= at_us else log_scans.of_stream(connection, last.stream) for last in now
    )
    return {
        each.stream.removeprefix(prefix): each
        for each in chain.from_iterable(histories)
        if each.at_us <= at_us
    }


def _task_then(state: RunState, task: TaskState, via: str | None) -> TaskThen:
    worker = task.owner if task.phase == "running" else task.backlog
    where = state.id, task.node.name, task.role, task.index, task.action.queue
    question = task.wait.question.text if task.wait and task.wait.question else None
    return TaskThen(*where, task.phase, task.attempts, worker, to_datetime(task.since_us), via, question)


def _oldest(tasks: list[TaskThen], limit: int) -> list[TaskThen]:
    """Returns the oldest tasks. Ready tasks come first, since a task may wait for a signal for months."""
    return nsmallest(limit, tasks, key=lambda task: (task.status != "ready", task.since))
