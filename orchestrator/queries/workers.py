"""Who is alive, what each holds, and which tasks each can run."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Literal, cast

from orchestrator.durations import to_datetime
from orchestrator.events.types import WorkerKind
from orchestrator.queries import queues
from orchestrator.rules.lanes import Code, Lane, brief, read_lane
from orchestrator.store import heartbeats
from orchestrator.store.connection import Connection
from orchestrator.store.heartbeats import Heartbeat

State = Literal["starting", "idle", "busy", "draining", "stopped", "dead", "recovered"]


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """A worker or an outside agent, as of its latest heartbeat.

    `queues` is None for a worker that serves all. `steals` counts the tasks that it took from others.
    `via` is the token that gave that heartbeat in this name, if that is another.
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
    roster, backlogs = WorkerDirectory(connection), Counter[str | None]()
    for lane, count in queues.ready_by_lane(connection).items():
        backlogs[read_lane(lane).backlog] += count
    return [
        WorkerStatus(
            name=beat.name,
            state=("busy" if roster.held[beat.name] else "idle")
            if beat.state == "working"
            else cast(State, beat.state),
            running=roster.held[beat.name],
            concurrency=beat.concurrency,
            queues=json.loads(beat.queues),
            tags=json.loads(beat.tags),
            host=beat.host,
            pid=beat.pid,
            seen_at=to_datetime(beat.seen_us),
            kind=beat.kind,
            backlog=backlogs[name],
            steals=beat.steals,
            via=beat.via,
        )
        for name, beat in roster.everyone.items()
    ]


def can_run(beat: Heartbeat, lane: Lane) -> bool:
    served, tags, codes = _skills(beat.queues, beat.tags, beat.codes)
    has_code = beat.kind == "agent" if lane.code is None else lane.code in codes
    return has_code and lane.suits(beat.name, served, tags)


@lru_cache(maxsize=256)
def _skills(served: str, tags: str, codes: str) -> tuple[list[str] | None, list[str], set[Code]]:
    return json.loads(served), json.loads(tags), set(map(Code._make, json.loads(codes)))


class WorkerDirectory:
    """The workers, as of one moment. It reads each thing once, and only if asked."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @cached_property
    def everyone(self) -> dict[str, Heartbeat]:
        return self._by_brief_name(heartbeats.read(self._connection))

    @cached_property
    def _present(self) -> dict[str, Heartbeat]:
        """There may be any number of others, since an agent can take a new name for each claim."""
        return self._by_brief_name(heartbeats.read_present(self._connection))

    def owner(self, backlog: str) -> Heartbeat | None:
        return self._present.get(backlog) or self.everyone.get(backlog)

    def _by_brief_name(self, beats: list[Heartbeat]) -> dict[str, Heartbeat]:
        """One whose lease has run out is dead, whether or not a sweep has seen that."""
        now_us = self._connection.now_us()
        return {
            brief(beat.name): beat._replace(state="dead") if beat.has_lapsed(now_us) else beat
            for beat in beats
        }

    @cached_property
    def held(self) -> Counter[str]:
        held = Counter[str]()
        for _, _, owner, count in queues.running(self._connection):
            held[owner] += count
        return held

    def able(self, lane: Lane) -> list[Heartbeat]:
        return [beat for beat in self._present.values() if beat.is_working and can_run(beat, lane)]

    def blocked(self, beats: Iterable[Heartbeat] | None = None) -> list[str]:
        """Gives a sentence for each of these workers, or of all, whose event loop is blocked."""
        return [
            f"{beat.blocked_by} has blocked the event loop of worker {beat.name!r}, whose async steps wait."
            for beat in (self._present.values() if beats is None else beats)
            if beat.blocked_by and beat.state != "dead"
        ]

    def lacking(self, lanes: Iterable[str]) -> str | None:
        """In words, the worker that the first uncovered lane waits for. Any agent may come at any time."""
        for lane in map(read_lane, lanes):
            if (lane.code or lane.requires or lane.pin) and not self.able(lane):
                who = "a worker" if lane.pin is None else f"worker {lane.pin!r}"
                needs = [f"the tag {tag!r}" for tag in lane.requires]
                if lane.code:
                    needs.append(f"code for {lane.code}")
                return f"{who} on queue {lane.queue!r}" + (f" with {' and '.join(needs)}" if needs else "")
        return None
