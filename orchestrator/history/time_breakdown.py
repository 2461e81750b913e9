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
from orchestrator.history.questions_and_spending import OUTPUT_EVENTS
from orchestrator.limits import MAX_COUNT
from orchestrator.rules.state import CallState, RunState, TaskState
from orchestrator.text import via

SpanKind = Literal["queued", "running", "delayed", "waiting", "asking", "escalated"]

MAX_SPANS = 200
# Among the items of one step, only this many spans of each kind are shown. The same goes for its calls, if
# the run has too many spans to show them all.
_MAX_ITEM_SPANS = 3
# The critical path follows steps that call steps to this depth.
_MAX_CALL_DEPTH = 32
# Periods of any other kind are left out if they took no time.
_ALWAYS_SHOWN = "running", "asking"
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

    A task is `asking` while it waits for a person to answer its `question`, and `answered_by` names who did.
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
    question: str | None = None
    answered_by: str | None = None


class TaskInterval(NamedTuple):
    """A `TaskInterval` is a period that one task spent in one state. It is the internal form of a `Span`.

    `version` is the version of the event that began the period, and `end_version` of the one that ended it.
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
    end_version: int = MAX_COUNT
    question: str | None = None
    answered_by: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("failed", "lease expired")

    @property
    def length_us(self) -> int:
        return max(self.end_us - self.start_us, 0)


class Timeline:
    """A `Timeline` collects the periods that a run's tasks spent in each state, as the run is replayed.

    It begins again whenever the run continues as new.
    """

    def __init__(self) -> None:
        # The task that each event belongs to. An event of no task repeats the entry before it.
        self._task_by_version: list[int | None] = [None]
        self._forget_tasks()

    def _forget_tasks(self) -> None:
        self._open: dict[int, TaskInterval] = {}
        self._closed: dict[int, list[TaskInterval]] = defaultdict(list)
        # By a task's id: the tasks that ended while its function may have been waiting for them.
        self._awaited: dict[int, list[int]] = defaultdict(list)
        # For each task, the task whose event caused it to be enqueued.
        self._predecessors: dict[int, int | None] = {}
        # The task whose event caused the run to end.
        self._final_task: int | None = None

    def add_event(self, record: Record, event: Payload, state: RunState) -> None:
        """Updates the timeline with the run's next event. `state` is the run's state after that event."""
        if record.type in OUTPUT_EVENTS:
            self._task_by_version.append(self._task_by_version[-1])
            return
        self._task_by_version.append(event.task if self._moves_a_task(event) else self._task_by_version[-1])
        cause = self._task_by_version[min(record.cause or 0, len(self._task_by_version) - 1)]
        if isinstance(event, events.RunEnded):
            self._final_task = cause
        elif isinstance(event, events.RunContinued):
            self._forget_tasks()
        if not isinstance(event, events.TaskEvent) or event.role == "deadline":
            return
        if isinstance(event, events.TaskEnqueued):
            self._predecessors[event.task] = cause
        task, previous = state.tasks[event.task], self._open.get(event.task)
        question = task.wait.question if task.wait else None
        kind = "asking" if question else "waiting" if task.wait else _SPAN_KINDS.get(task.phase)
        if previous and previous.kind != kind:
            if record.at_us > previous.start_us or previous.kind in _ALWAYS_SHOWN:
                answer = event.answer if isinstance(event, events.WaitEnded) else None
                self._closed[task.id].append(
                    previous._replace(
                        end_us=record.at_us,
                        end_version=record.version,
                        outcome=span_outcome(event),
                        answered_by=answer.by if answer else None,
                    )
                )
            del self._open[task.id]
            if kind is None and task.phase != "cancelled" and (caller := _waiting_caller(task)):
                self._awaited[caller.id].append(task.id)
        if kind and task.id not in self._open:
            worker = task.owner if kind == "running" else None
            self._open[task.id] = TaskInterval(
                record.at_us,
                record.version,
                task,
                kind,
                task.attempts,
                worker,
                via=via(worker, record.actor),
                question=question.text if question else None,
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
            is_surplus_call = each.task.step_call is not None and len(intervals) > MAX_SPANS
            is_one_of_many = (each.task.index is not None or is_surplus_call) and each.version not in critical
            by_step[
                (each.task.node.plan.name, each.task.role, each.kind) if is_one_of_many else each.version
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
        awaited = {caller: list(tasks) for caller, tasks in self._awaited.items()}
        # Among open tasks, the path prefers a call to a wait, and then the one that has been open longest.
        for each in sorted(state.open.values(), key=lambda each: (each.role != "wait", -each.id)):
            if caller := _waiting_caller(each):
                awaited.setdefault(caller.id, []).append(each.id)
        path: list[TaskInterval] = []
        while task is not None:
            own = by_task.get(task, [])
            if path:
                own = [_until(each, path[-1]) for each in own if each.version < path[-1].version]
            path += reversed(_through_calls(own, by_task, awaited, _MAX_CALL_DEPTH))
            task = self._predecessors.get(task)
        return path[::-1]


def _waiting_caller(task: TaskState) -> TaskState | None:
    """Returns the task whose function has begun this call or concurrent wait, if it may be waiting for it."""
    call = task.step_call
    caller = task.of if task.role == "wait" else call.task if call else None
    if caller is None or (wait := caller.wait) is None or wait.kind == "outcomes":
        return caller
    return caller if any(type(each) is CallState for each in wait.members) else None


def _through_calls(
    own: list[TaskInterval], by_task: dict[int, list[TaskInterval]], awaited: dict[int, list[int]], depth: int
) -> list[TaskInterval]:
    """Returns one task's periods, with those of its calls and concurrent waits in place of its wait for them.

    Of the calls that overlap, it takes the one that ended last. `awaited` has them in the order of their end.
    """
    if not (own and depth and own[0].task.id in awaited):
        return own
    inner: list[TaskInterval] = []
    limit = own[-1].end_version
    for task in reversed(awaited[own[0].task.id]):
        if (periods := by_task.get(task)) and periods[-1].end_version <= limit:
            inner += reversed(_through_calls(periods, by_task, awaited, depth - 1))
            limit = periods[0].version
    rest, merged = own[::-1], []
    for period in reversed(inner):
        while rest and rest[-1].end_version <= period.version:
            merged.append(rest.pop())
        if rest and rest[-1].start_us < period.start_us:
            merged.append(_until(rest[-1], period))
        merged.append(period)
        while rest and rest[-1].end_version <= period.end_version:
            rest.pop()
        if rest:
            rest[-1] = rest[-1]._replace(start_us=max(rest[-1].start_us, period.end_us))
    # A caller's wait may be left with no time of its own.
    return [each for each in merged + rest[::-1] if each.length_us or each.kind in _ALWAYS_SHOWN]


def _until(period: TaskInterval, following: TaskInterval) -> TaskInterval:
    """Returns the part of a period that comes before the start of another."""
    end_us, end_version = min(period.end_us, following.start_us), min(period.end_version, following.version)
    return period._replace(end_us=end_us, end_version=end_version)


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
        each.question,
        each.answered_by,
    )


def _start_order(interval: TaskInterval) -> tuple[int, int]:
    return interval.start_us, interval.version
