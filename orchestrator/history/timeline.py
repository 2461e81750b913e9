"""Where a run's time went: each task's stretches of waiting and running, and the chain that set its pace."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from heapq import nlargest
from itertools import chain
from typing import Literal, NamedTuple, TypeGuard

from orchestrator.durations import to_datetime
from orchestrator.events import types as events
from orchestrator.events.envelope import Record
from orchestrator.events.types import Payload, Role
from orchestrator.rules.state import RunState, TaskState
from orchestrator.text import via

Kind = Literal["queued", "running", "delayed", "waiting", "escalated"]

MAX_SPANS = 200
# Of the stretches of one kind among a step's items.
_MAX_OF_ITEMS = 3
_KINDS: dict[str, Kind] = {
    "ready": "queued",
    "running": "running",
    "delayed": "delayed",
    "waiting": "waiting",
    "escalated": "escalated",
}
_ENDINGS: dict[type, str] = {
    events.TaskCompleted: "completed",
    events.TaskFailed: "failed",
    events.LeaseExpired: "lease expired",
    events.TaskReleased: "handed back",
    events.TaskDeferred: "asked to retry later",
    events.WaitStarted: "began to wait",
    events.TaskCancelled: "cancelled",
}


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of one task's life. One that goes on has no `outcome`, and its `seconds` are those so far.

    `via` is the token that claimed the task in the name of `worker`, if that is another.
    """

    step: str
    role: Role
    item: int | None
    kind: Kind
    start: datetime
    seconds: float
    attempt: int
    worker: str | None
    outcome: str | None
    critical: bool = False
    via: str | None = None


class Interval(NamedTuple):
    start_us: int
    version: int
    task: TaskState
    kind: Kind
    attempt: int
    worker: str | None
    end_us: int = 0
    outcome: str | None = None
    via: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("failed", "lease expired")

    @property
    def length_us(self) -> int:
        return max(self.end_us - self.start_us, 0)


class Timeline:
    def __init__(self) -> None:
        self._open: dict[int, Interval] = {}
        self._closed: dict[int, list[Interval]] = defaultdict(list)
        # By version, the task that the event is about, or else the one before it. By task, that of its cause.
        self._about: list[int | None] = [None]
        self._after: dict[int, int | None] = {}
        self._last: int | None = None

    def note(self, record: Record, event: Payload, state: RunState) -> None:
        self._about.append(event.task if self._moves_a_task(event) else self._about[-1])
        cause = self._about[min(record.cause or 0, len(self._about) - 1)]
        if isinstance(event, events.RunEnded):
            self._last = cause
        if not isinstance(event, events.TaskEvent) or event.role == "deadline":
            return
        if isinstance(event, events.TaskEnqueued):
            self._after[event.task] = cause
        task, was = state.tasks[event.task], self._open.get(event.task)
        kind = "waiting" if task.wait else _KINDS.get(task.phase)
        if was and was.kind != kind:
            outcome = (
                getattr(event, "outcome", None)
                or getattr(event, "action", None)
                or ("interrupted" if getattr(event, "interrupted", False) else None)
                or _ENDINGS.get(type(event), "")
            )
            if record.at_us > was.start_us or was.kind == "running":
                self._closed[task.id].append(
                    was._replace(end_us=record.at_us, outcome=outcome.replace("_", " "))
                )
            del self._open[task.id]
        if kind and task.id not in self._open:
            worker = task.owner if kind == "running" else None
            self._open[task.id] = Interval(
                record.at_us, record.version, task, kind, task.attempts, worker, via=via(worker, record.actor)
            )

    def spans(self, state: RunState, now_us: int) -> tuple[list[Span], list[Span], int]:
        """At most `MAX_SPANS` of all, the whole critical path, and how many there are."""
        by_task = {task: list(closed) for task, closed in self._closed.items()}
        for task, stretch in self._open.items():
            by_task.setdefault(task, []).append(stretch._replace(end_us=now_us))
        path = self._path(by_task, state)
        critical, every = {each.version for each in path}, [each for own in by_task.values() for each in own]

        def weight(each: Interval) -> tuple[bool, bool, int]:
            return each.has_failed, each.version in critical, each.length_us

        by_step: dict[object, list[Interval]] = defaultdict(list)
        for each in every:
            is_one_of_many = each.task.index is not None and each.version not in critical
            by_step[
                (each.task.node.name, each.task.role, each.kind) if is_one_of_many else each.version
            ].append(each)
        few = [each for alike in by_step.values() for each in nlargest(_MAX_OF_ITEMS, alike, key=weight)]
        shown = sorted(nlargest(MAX_SPANS, few, key=weight), key=lambda each: each[:2])
        return (
            [_span(each, each.version in critical) for each in shown],
            [_span(each, True) for each in path],
            len(every),
        )

    def attempts(self, now_us: int) -> list[Interval]:
        """Every stretch of running, in order."""
        still_open = (each._replace(end_us=now_us) for each in self._open.values())
        every = chain(*self._closed.values(), still_open)
        return sorted((each for each in every if each.kind == "running"), key=lambda each: each[:2])

    def _moves_a_task(self, event: Payload) -> TypeGuard[events.TaskEvent]:
        """The undo of children is told of under the task that spawned them, which may have ended long ago."""
        if isinstance(event, events.ChildTold | events.ChildEnded):
            return event.task in self._open
        return isinstance(event, events.TaskEvent)

    def _path(self, by_task: dict[int, list[Interval]], state: RunState) -> list[Interval]:
        """Back from the task that ended the run, or that has been open longest, by what made each ready."""
        still_open = (task.id for task in state.open.values() if task.role != "hook")
        task = self._last if state.ended_us is not None else next(still_open, self._about[-1])
        path: list[Interval] = []
        while task is not None:
            for each in reversed(by_task.get(task, ())):
                if not path or each.version < path[-1].version:
                    path.append(each._replace(end_us=min(each.end_us, path[-1].start_us)) if path else each)
            task = self._after.get(task)
        return path[::-1]


def _span(each: Interval, critical: bool) -> Span:
    where = each.task.node.name, each.task.role, each.task.index, each.kind
    return Span(
        *where,
        to_datetime(each.start_us),
        each.length_us / 1e6,
        each.attempt,
        each.worker,
        each.outcome,
        critical,
        each.via,
    )
