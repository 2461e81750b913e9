"""This module reports which queues exist, how many tasks each one holds, and how fast they are claimed."""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import bindparam, func, select, union_all

from orchestrator.events.decoding import Unreadable, decode
from orchestrator.events.envelope import PLAN_PREFIX, QUEUE_PREFIX, Record
from orchestrator.events.plan import Plan, QueuePolicy
from orchestrator.events.types import PlanRecorded, TaskClaimed
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.rules.lanes import lane_range, read_lane
from orchestrator.store import heartbeats, log
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, Statement, begins_with, bounds, in_phase
from orchestrator.store.tables import EVENTS, TASKS

_PAGE = 100
_PLANS = Statement(select(EVENTS).where(begins_with(EVENTS.c.stream)).order_by(EVENTS.c.stream).limit(_PAGE))

# A queue's rate is measured over the last minute, or over its last few claims if it is slow. Only the
# log's most recent events are searched for claims.
_RATE_US = 60_000_000
_RATE_CLAIMS = 5
_RATE_EVENTS = 5_000

_by_lane = select(TASKS.c.lane, func.count(), func.min(TASKS.c.since_us)).group_by(TASKS.c.lane)
_DEPTH = {
    phase: Statement(in_phase(_by_lane, phase, index))
    for phase, index in (("ready", "ready_by_lane"), ("running", None), ("delayed", None))
}
_of_queue = select(TASKS.c.lane).where(TASKS.c.lane >= bindparam("low"), TASKS.c.lane < bindparam("high"))
_waiting = union_all(
    in_phase(_of_queue, "ready", "ready_by_lane"),
    in_phase(_of_queue.where(TASKS.c.awaits.is_(None)), "delayed", "delayed_by_lane"),
)
_WAITING = Statement(select(func.count()).select_from(_waiting.limit(bindparam("limit")).subquery()))


class RunningCount(NamedTuple):
    """A `RunningCount` is the number of one worker's running tasks that share a lane and a fairness key.

    A lane is a group of a queue's tasks that the same workers can claim.
    """

    lane: str
    key: str | None
    owner: str
    tasks: int


_grouping = TASKS.c.lane, TASKS.c.key, TASKS.c.owner
_RUNNING = Query(RunningCount, in_phase(select(*_grouping, func.count()).group_by(*_grouping), "running"))


@dataclass(frozen=True, slots=True)
class QueueStatus:
    """A `QueueStatus` has a queue's task counts and its settings.

    `delayed` tasks wait for a retry, for their start time, or for the end of a sleep. `oldest_wait` is how
    long the oldest ready task has waited. `time_left` is how long the ready tasks would take at the recent
    `rate` of claims per second. Both times are in seconds. The fields from `concurrency` onward are the
    queue's recorded settings.
    """

    name: str
    ready: int
    running: int
    delayed: int
    oldest_wait: float | None
    rate: float
    time_left: float | None
    paused: bool
    version: int
    concurrency: int | None
    per_key: int | None
    rate_limit: float | None
    max_depth: int | None
    policy: QueuePolicy
    steal: bool
    steal_after: float


def statuses(connection: Connection, declared: set[str]) -> list[QueueStatus]:
    """Returns the status of every queue that has open tasks or recorded settings, or is among `declared`."""
    recorded, now_us = QueueSettings(connection), connection.now_us()
    depth: dict[str, Counter[str]] = defaultdict(
        Counter, {name: Counter() for name in {*declared, *recorded.states}}
    )
    waits: dict[str, float] = {}
    for phase, statement in _DEPTH.items():
        for lane, count, since_us in connection.rows(statement):
            depth[name := read_lane(lane).queue][phase] += count
            if phase == "ready":
                waits[name] = max(waits.get(name, 0.0), (now_us - since_us) / 1e6)
    rates, found = _rates(connection, now_us), []
    for name, counts in sorted(depth.items()):
        (settings, paused), rate = recorded[name], rates.get(name, 0.0)
        found.append(
            QueueStatus(
                name=name,
                ready=counts["ready"],
                running=counts["running"],
                delayed=counts["delayed"],
                oldest_wait=waits.get(name),
                rate=rate,
                time_left=_time_left(counts["ready"], 0 if paused else rate),
                paused=paused,
                version=recorded.versions.get(name, 0),
                rate_limit=settings.spacing and 1 / settings.spacing,
                **settings.model_dump(exclude={"spacing"}),
            )
        )
    return found


def status(connection: Connection, name: str) -> QueueStatus:
    """Returns one queue's status, even if the queue is empty."""
    return next(each for each in statuses(connection, {name}) if each.name == name)


def ready_by_lane(connection: Connection) -> dict[str, int]:
    """Returns the number of ready tasks in each lane (the tasks that the same workers can claim)."""
    return {lane: count for lane, count, _ in connection.rows(_DEPTH["ready"])}


def running_counts(connection: Connection) -> list[RunningCount]:
    """Counts the running tasks by lane (one part of a queue), fairness key and worker."""
    return connection.fetch(_RUNNING)


def count_waiting(connection: Connection, queue: str, most: int) -> int:
    """Counts the queue's tasks that are ready, or delayed by anything but a sleep, up to `most`."""
    low, high = lane_range(queue)
    [(count,)] = connection.rows(_WAITING, low=low, high=high, limit=most)
    return int(count)


def recent_claims(connection: Connection) -> list[tuple[int, TaskClaimed]]:
    """Returns the claims among the log's most recent events, oldest first, each with its time."""
    found = []
    for record in log.recent_of_type(connection, "TaskClaimed", _RATE_EVENTS):
        # A run that cannot be read must not hide the claims of other runs.
        with suppress(Unreadable):
            if isinstance(event := decode(record), TaskClaimed):
                found.append((record.at_us, event))
    return found


def _rates(connection: Connection, now_us: int) -> dict[str, float]:
    times: dict[str, list[int]] = defaultdict(list)
    for at_us, claim in recent_claims(connection):
        times[claim.queue].append(at_us)
    rates = {}
    for queue, each in times.items():
        recent = each[min(bisect_left(each, now_us - _RATE_US), max(len(each) - _RATE_CLAIMS, 0)) :]
        if now_us > recent[0]:
            # The claims at the first instant took none of the time that follows it.
            rates[queue] = (len(recent) - recent.count(recent[0])) * 1e6 / (now_us - recent[0])
    return rates


def _time_left(ready: int, rate: float) -> float | None:
    if not ready:
        return 0.0
    return ready / rate if rate else None


def configured_or_planned_names(connection: Connection) -> Iterator[str]:
    """Yields the queues that have been configured, or that a recorded saga uses. A name may repeat."""
    yield "default"
    for name in QueueSettings(connection).states:
        if log.has_any(connection, QUEUE_PREFIX + name, 0, ["QueueConfigured"]):
            yield name
    for plan in _plans(connection):
        actions = [*plan.hooks.values(), *(each for s in plan.steps for each in (s.do, s.undo))]
        yield from (action.queue for action in actions if action)


def known_names(connection: Connection) -> Iterator[str]:
    """Yields the name of every queue that exists. A name may repeat.

    A queue needs no declaration. It exists if it is configured or paused, if a recorded plan names it, or if
    a worker or an external agent has asked for it by name.
    """
    yield from QueueSettings(connection).paused
    for beat in heartbeats.read_present(connection):
        yield from json.loads(beat.queues) or ()
    yield from configured_or_planned_names(connection)


def _plans(connection: Connection) -> Iterator[Plan]:
    after = None
    while rows := connection.rows(_PLANS, **bounds(PLAN_PREFIX, after=after)):
        for record in map(Record._make, rows):
            # A plan that cannot be read must not hide the queues of the others.
            with suppress(Unreadable):
                if isinstance(event := decode(record), PlanRecorded):
                    yield event.plan
        after = record.stream.removeprefix(PLAN_PREFIX)
