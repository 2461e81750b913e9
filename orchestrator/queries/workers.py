"""This module reads which workers are alive, how many tasks each is running, and which tasks each can run."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Literal, cast

from orchestrator.durations import to_datetime
from orchestrator.events.types import WorkerKind
from orchestrator.limits import check_name, check_names
from orchestrator.queries import queues
from orchestrator.rules.lanes import CodeRef, Lane, read_lane, shorten
from orchestrator.store import heartbeats
from orchestrator.store.connection import Connection
from orchestrator.store.heartbeats import Heartbeat

State = Literal["starting", "idle", "busy", "draining", "stopped", "dead", "recovered"]


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A `WorkerStatus` describes a worker or an external agent, as of its latest heartbeat.

    `queues` is None for a worker that serves every queue. `backlog` counts the ready tasks that are assigned
    to the worker, and `steals` the tasks that it has taken from other workers' backlogs. `via` names the
    access token that sent the heartbeat, if that differs from `name`.
    """

    name: str
    state: State
    running: int
    concurrency: int
    queues: list[str] | None
    tags: list[str]
    host: str
    pid: int
    seen_at: datetime
    kind: WorkerKind
    backlog: int
    steals: int
    via: str | None = None


def workers(connection: Connection) -> list[WorkerStatus]:
    """Returns the status of every worker and external agent that has a heartbeat in the database."""
    directory, backlogs = WorkerDirectory(connection), Counter[str | None]()
    for lane, count in queues.ready_by_lane(connection).items():
        backlogs[read_lane(lane).backlog] += count
    return [
        WorkerStatus(
            name=heartbeat.name,
            state=("busy" if directory.running_counts[heartbeat.name] else "idle")
            if heartbeat.state == "working"
            else cast(State, heartbeat.state),
            running=directory.running_counts[heartbeat.name],
            concurrency=heartbeat.concurrency,
            queues=json.loads(heartbeat.queues),
            tags=json.loads(heartbeat.tags),
            host=heartbeat.host,
            pid=heartbeat.pid,
            seen_at=to_datetime(heartbeat.seen_us),
            kind=heartbeat.kind,
            backlog=backlogs[name],
            steals=heartbeat.steals,
            via=heartbeat.via,
        )
        for name, heartbeat in directory.everyone.items()
    ]


@dataclass(frozen=True, slots=True)
class Peer:
    """A `Peer` is a worker or an external agent that is alive and takes tasks.

    `queues` is None for a worker that serves every queue. `running` counts the tasks that it holds.
    """

    name: str
    kind: WorkerKind
    tags: list[str]
    queues: list[str] | None
    running: int
    concurrency: int
    seen_at: datetime


def peers(connection: Connection, tags: str | Iterable[str], queue: str | None) -> list[Peer]:
    """Returns the live peers that have all these tags, and serve `queue` if that is given, sorted by name."""
    wanted, directory = set(check_names(tags, "A tag")), WorkerDirectory(connection)
    found = (
        Peer(
            name=heartbeat.name,
            kind=heartbeat.kind,
            tags=json.loads(heartbeat.tags),
            queues=json.loads(heartbeat.queues),
            running=directory.running_counts[heartbeat.name],
            concurrency=heartbeat.concurrency,
            seen_at=to_datetime(heartbeat.seen_us),
        )
        for heartbeat in sorted(directory.working(), key=lambda each: each.name)
        if heartbeat.kind != "guest"
    )
    return serving([each for each in found if wanted.issubset(each.tags)], queue)


def serving(found: list[Peer], queue: str | None) -> list[Peer]:
    """Returns those of these peers that serve a queue, or all of them if `queue` is None."""
    if queue is None:
        return found
    name = check_name(queue, "The queue's name")
    return [each for each in found if each.queues is None or name in each.queues]


def can_run(heartbeat: Heartbeat, lane: Lane) -> bool:
    """Returns whether the worker with this heartbeat has the code, queue and tags for a group of tasks."""
    served, tags, codes = _parse_capabilities(heartbeat.queues, heartbeat.tags, heartbeat.codes)
    has_code = heartbeat.kind == "agent" if lane.code is None else lane.code in codes
    return has_code and lane.accepts_worker(heartbeat.name, served, tags)


@lru_cache(maxsize=256)
def _parse_capabilities(
    served: str, tags: str, codes: str
) -> tuple[list[str] | None, list[str], set[CodeRef]]:
    return json.loads(served), json.loads(tags), set(map(CodeRef._make, json.loads(codes)))


class WorkerDirectory:
    """A `WorkerDirectory` answers questions about the workers. It runs each query at most once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @cached_property
    def everyone(self) -> dict[str, Heartbeat]:
        """The latest heartbeat of every worker, alive or not, by its name as shortened for indexing."""
        return self._by_short_name(heartbeats.read(self._connection))

    @cached_property
    def _present(self) -> dict[str, Heartbeat]:
        """The heartbeats of the workers that have not stopped or died.

        The others are not read. They can be many, because an external agent may keep changing its name.
        """
        return self._by_short_name(heartbeats.read_present(self._connection))

    def owner(self, backlog: str) -> Heartbeat | None:
        """Returns the latest heartbeat of the worker that owns a backlog of tasks, if it has ever joined."""
        return self._present.get(backlog) or self.everyone.get(backlog)

    def _by_short_name(self, beats: list[Heartbeat]) -> dict[str, Heartbeat]:
        """Indexes heartbeats by name. A worker whose lease has expired counts as dead at once."""
        now_us = self._connection.now_us()
        return {
            shorten(heartbeat.name): heartbeat._replace(state="dead")
            if heartbeat.has_lapsed(now_us)
            else heartbeat
            for heartbeat in beats
        }

    @cached_property
    def running_counts(self) -> Counter[str]:
        """The number of tasks that each worker is running."""
        counts = Counter[str]()
        for _, _, owner, count in queues.running_counts(self._connection):
            counts[owner] += count
        return counts

    def working(self) -> list[Heartbeat]:
        """Returns the heartbeats of the workers that are alive and take tasks."""
        return [heartbeat for heartbeat in self._present.values() if heartbeat.is_working]

    def able_to_run(self, lane: Lane) -> list[Heartbeat]:
        """Returns the live workers that can run the tasks of one lane (one part of a queue)."""
        return [heartbeat for heartbeat in self.working() if can_run(heartbeat, lane)]

    def describe_blocked_loops(self, beats: Iterable[Heartbeat] | None = None) -> list[str]:
        """Returns a sentence for each worker whose event loop is blocked.

        It checks the heartbeats in `beats`, or by default those of all current workers.
        """
        return [
            f"{heartbeat.blocked_by} has blocked the event loop of worker {heartbeat.name!r}, "
            "whose async steps wait."
            for heartbeat in (self._present.values() if beats is None else beats)
            if heartbeat.blocked_by and heartbeat.state != "dead"
        ]

    def describe_missing_worker(self, lanes: Iterable[str]) -> str | None:
        """Describes the missing worker for the first of these groups of tasks that no live worker can run.

        A group that any external agent can take needs no particular worker, and is skipped.
        """
        for lane in map(read_lane, lanes):
            if (lane.code or lane.requires or lane.pin) and not self.able_to_run(lane):
                who = "a worker" if lane.pin is None else f"worker {lane.pin!r}"
                needs = [f"the tag {tag!r}" for tag in lane.requires]
                if lane.code:
                    needs.append(f"code for {lane.code}")
                return f"{who} on queue {lane.queue!r}" + (f" with {' and '.join(needs)}" if needs else "")
        return None
