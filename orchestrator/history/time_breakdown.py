"""This module works out where a run's time went: how long each task waited and ran, and the critical path."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from heapq import nlargest
from itertools import chain
from typing import Literal, NamedTuple, TypeGuard

from orchestrator.durations import to_datetime
from orchestrator.events import types as events
from orchestrator.events.descriptions import span_outcome
from orchestrator.events.envelope import Record
from orchestrator.events.types import Payload, Role
from orchestrator.rules.state import RunState, TaskState
from orchestrator.text import via

SpanKind = Literal["queued", "running", "delayed", "waiting", "escalated"]

MAX_SPANS = 200
# Among the items of one step, only this many spans of each kind are shown.
_MAX_ITEM_SPANS = 3
_SPAN_KINDS: dict[str, SpanKind] = {
    "ready": "queued",
    "running": "running",
    "delayed": "delayed",
    "waiting": "waiting",
    "escalated": "escalated",
}


@dataclass(frozen=True, slots=True)
class Span:
    """A `Span` is a period that one task spent in one state, such as queued or running.

    A span that has not ended has no `outcome`, and its `seconds` are those so far. `via` names the access
    token that claimed the task on behalf of `worker`, if the token has another name.
    """

    step: str
    role: Role
    item: int | None
    kind: SpanKind
    start: datetime
    seconds: float
    attempt: int
    worker: str | None
    outcome: str | None
    critical: bool = False
    via: str | None = None


class TaskInterval(NamedTuple):
    """A `TaskInterval` is a period that one task spent in one state. It is the internal form of a `Span`.

    `version` is the version of the event that began the period.
    """

    start_us: int
    version: int
    task: TaskState
    kind: SpanKind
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
    """A `Timeline` collects the periods that a run's tasks spent in each state, as the run is replayed."""

    def __init__(self) -> None:
        self._open: dict[int, TaskInterval] = {}
        self._closed: dict[int, list[TaskInterval]] = defaultdict(list)
        # The task that each event belongs to. An event of no task repeats the entry before it.
        self._task_by_version: list[int | None] = [None]
        # For each task, the task whose event caused it to be enqueued.
        self._predecessors: dict[int, int | None] = {}
        # The task whose event caused the run to end.
        self._final_task: int | None = None

    def add_event(self, record: Record, event: Payload, state: RunState) -> None:
        """Updates the timeline with the run's next event. `state` is the run's state after that event."""
        self._task_by_version.append(event.task if self._moves_a_task(event) else self._task_by_version[-1])
        cause = self._task_by_version[min(record.cause or 0, len(self._task_by_version) - 1)]
        if isinstance(event, events.RunEnded):
            self._final_task = cause
        if not isinstance(event, events.TaskEvent) or event.role == "deadline":
            return
        if isinstance(event, events.TaskEnqueued):
            self._predecessors[event.task] = cause
        task, previous = state.tasks[event.task], self._open.get(event.task)
        kind = "waiting" if task.wait else _SPAN_KINDS.get(task.phase)
        if previous and previous.kind != kind:
            if record.at_us > previous.start_us or previous.kind == "running":
                self._closed[task.id].append(
                    previous._replace(end_us=record.at_us, outcome=span_outcome(event))
                )
            del self._open[task.id]
        if kind and task.id not in self._open:
            worker = task.owner if kind == "running" else None
            self._open[task.id] = TaskInterval(
                record.at_us, record.version, task, kind, task.attempts, worker, via=via(worker, record.actor)
            )

    def spans(self, state: RunState, now_us: int) -> tuple[list[Span], list[Span], int]:
        """Returns the periods to show on the run's timeline, its critical path, and the count of all periods.

        At most `MAX_SPANS` periods are shown, but the critical path is whole.
        """
        by_task = {task: list(closed) for task, closed in self._closed.items()}
        for task, interval in self._open.items():
            by_task.setdefault(task, []).append(interval._replace(end_us=now_us))
        path = self._critical_path(by_task, state)
        critical, intervals = (
            {each.version for each in path},
            [each for own in by_task.values() for each in own],
        )

        def importance(each: TaskInterval) -> tuple[bool, bool, int]:
            return each.has_failed, each.version in critical, each.length_us

        by_step: dict[object, list[TaskInterval]] = defaultdict(list)
        for each in intervals:
            is_one_of_many = each.task.index is not None and each.version not in critical
            by_step[
                (each.task.node.name, each.task.role, each.kind) if is_one_of_many else each.version
            ].append(each)
        candidates = [
            each for alike in by_step.values() for each in nlargest(_MAX_ITEM_SPANS, alike, key=importance)
        ]
        shown = sorted(nlargest(MAX_SPANS, candidates, key=importance), key=_start_order)
        return (
            [_span(each, each.version in critical) for each in shown],
            [_span(each, True) for each in path],
            len(intervals),
        )

    def attempts(self, now_us: int) -> list[TaskInterval]:
        """Returns every period in which a task was running, in order of their start."""
        still_open = (each._replace(end_us=now_us) for each in self._open.values())
        intervals = chain(*self._closed.values(), still_open)
        return sorted((each for each in intervals if each.kind == "running"), key=_start_order)

    def _moves_a_task(self, event: Payload) -> TypeGuard[events.TaskEvent]:
        """Returns whether the event counts as activity of the task that it names, for the critical path.

        An event about a child run's undo names the task that started the child. It does not count if that
        task has already ended.
        """
        if isinstance(event, events.ChildTold | events.ChildEnded):
            return event.task in self._open
        return isinstance(event, events.TaskEvent)

    def _critical_path(self, by_task: dict[int, list[TaskInterval]], state: RunState) -> list[TaskInterval]:
        """Returns the chain of periods that determined the run's duration.

        The chain is traced back from the task that ended the run, or that has been open longest, through the
        task that made each one ready.
        """
        still_open = (task.id for task in state.open.values() if task.role != "hook")
        task = self._final_task if state.ended_us is not None else next(still_open, self._task_by_version[-1])
        path: list[TaskInterval] = []
        while task is not None:
            for each in reversed(by_task.get(task, ())):
                if not path or each.version < path[-1].version:
                    path.append(each._replace(end_us=min(each.end_us, path[-1].start_us)) if path else each)
            task = self._predecessors.get(task)
        return path[::-1]


def _span(each: TaskInterval, critical: bool) -> Span:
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


def _start_order(interval: TaskInterval) -> tuple[int, int]:
    return interval.start_us, interval.version
