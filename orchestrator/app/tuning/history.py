"""Reads the latest events as what each claim did, and who was there to claim."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from orchestrator.app.runtime import Runtime
from orchestrator.events import types as events
from orchestrator.events.envelope import WORKER_PREFIX, Record
from orchestrator.events.upcasting import decode
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import Lane, read_lane
from orchestrator.store import log

# Small, since each event may hold megabytes.
_PAGE = 500
_ENDING = (
    *(events.TaskCompleted, events.TaskFailed, events.TaskReleased, events.TaskDeferred),
    *(events.WaitStarted, events.LeaseExpired),
)
# After these, a task may be ready.
_READYING = (*_ENDING, events.TaskEnqueued, events.TaskDue, events.WaitEnded, events.EscalationResolved)


@dataclass(slots=True)
class Stint:
    """One claim. `home` is the backlog that its task was in. Times are in seconds.

    `work` is its holder's own time, if it completed. A `late` one gave its result after it had expired.
    """

    claim: events.TaskClaimed
    lane: Lane
    home: str | None
    ready: float
    began: float
    ended: float = math.inf
    work: float | None = None
    expired: bool = False
    late: float | None = None


@dataclass(slots=True)
class Presence:
    name: str
    joined: events.WorkerJoined
    began: float
    ended: float = math.inf


class History:
    """Preparations and fallbacks are left out, since users cannot size them."""

    def __init__(self, runtime: Runtime, last: int) -> None:
        self.presences: list[Presence] = []
        self._runtime = runtime
        self._stints: dict[tuple[str, int], Stint] = {}
        self._present: dict[str, Presence] = {}
        self._plans: dict[str, str] = {}
        self._graphs: dict[str, Graph] = {}
        self._ready: dict[tuple[str, int], float] = {}
        self._homes: dict[tuple[str, int], str] = {}
        for record in _latest(runtime, last):
            event, at = decode(record), record.at_us / 1e6
            if isinstance(event, events.RunStarted):
                self._plans[record.stream] = event.plan
                if event.assign:
                    self._homes[record.stream, 1] = event.assign
            elif isinstance(event, events.TaskEvent) and event.role not in ("prepare", "fallback"):
                self._of_task(record.stream, event, at)
            elif record.stream.startswith(WORKER_PREFIX):
                self._of_worker(record.stream.removeprefix(WORKER_PREFIX), event, at)

    def stints(self) -> list[Stint]:
        """Those that have ended, in the order of their claims."""
        return [each for each in self._stints.values() if each.ended < math.inf]

    def _of_task(self, stream: str, event: events.TaskEvent, at: float) -> None:
        task, stint = (stream, event.task), self._stints.get((stream, getattr(event, "fence", 0)))
        if isinstance(event, _READYING):
            self._ready[task] = at
        if isinstance(event, events.TaskAssigned | events.TaskStolen):
            self._homes[task] = event.victim if isinstance(event, events.TaskStolen) else event.worker
        elif isinstance(event, events.TaskClaimed):
            home, ready = self._homes.pop(task, None), self._ready.pop(task, at)
            self._stints[stream, event.fence] = Stint(event, self._lane(stream, event), home, ready, at)
        elif stint and isinstance(event, events.LateResult | events.LateEnding):
            stint.late = at
        elif stint and stint.ended == math.inf and isinstance(event, _ENDING):
            stint.ended, stint.expired = at, isinstance(event, events.LeaseExpired)
            stint.work = event.took_us / 1e6 if isinstance(event, events.TaskCompleted) else None

    def _of_worker(self, name: str, event: events.Payload, at: float) -> None:
        earlier = self._present.get(name)
        if earlier:
            earlier.ended = min(earlier.ended, at)
        returned = earlier.joined if earlier and isinstance(event, events.WorkerRecovered) else None
        if joined := event if isinstance(event, events.WorkerJoined) else returned:
            self._present[name] = Presence(name, joined, at)
            self.presences.append(self._present[name])

    def _lane(self, stream: str, claim: events.TaskClaimed) -> Lane:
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
