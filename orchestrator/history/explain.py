"""This module explains a run: the causes of its status, what it is waiting for, and where its time went."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from orchestrator.durations import in_words, micros, to_datetime
from orchestrator.events import types
from orchestrator.events.decoding import decode
from orchestrator.events.descriptions import Description, EventDetails, describe
from orchestrator.events.envelope import BREAKER_PREFIX, RUN_PREFIX, WORKER_PREFIX, Record
from orchestrator.events.types import Payload
from orchestrator.history.log_reader import LogReader
from orchestrator.history.questions_and_spending import OUTPUT_EVENTS, QuestionTracker, spending_in_words
from orchestrator.history.replay import Point, records_until, replay_events
from orchestrator.history.task_names import name_of, workflow_of
from orchestrator.history.time_breakdown import Span, Timeline
from orchestrator.history.wait_reasons import waiting_reasons
from orchestrator.queries.run_status import format_time
from orchestrator.rules.state import DEADLINE_TASK, CallState, ChildState, RunState, Status, TaskState
from orchestrator.rules.undo import is_being_undone
from orchestrator.store import log_scans
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.text import capitalize_first, counted, printable

# The causes cover this many tasks, each with its first incident and this many of its latest.
_MAX_TASKS = 10
_MAX_INCIDENTS = 8
_MAX_NAMED = 12
_MAX_SIGNALS = 3
_MAX_ANSWERS = 5
# Every other event of a whole run gets a sentence in the explanation.
_NOT_MILESTONES = "RunReleased", "RunSnapshot", "SignalKept"
# Of these events, which may come any number of times, only the latest does.
_REPEATED_MILESTONES = "RunContinued", "InputReplaced", "DecisionEscalationReported"


@dataclass(frozen=True, slots=True)
class Cause:
    """A `Cause` is one sentence in the explanation of a run's status.

    `stream` and `version` identify the event that the sentence is about.
    """

    at: datetime
    stream: str
    version: int
    text: str


@dataclass(frozen=True, slots=True)
class Explanation:
    """An `Explanation` says why a run has its status, and where its time went.

    `causes` are sentences that go from the outcome back to the start. `waiting` says what each open task
    needs.

    `spans` is the number of periods that the run's tasks spent in some state, and `timeline` has up to 200 of
    them in order of time. Failures are kept first, then the critical path, then the longest periods.
    `seconds` sums the periods of the `critical_path` by state, such as queued or running. Where a function
    waits for a step that it has called, the path goes through that step. `spent` has the sums that the run
    and its descendants have spent, and `budget` the run's own limits on those.

    If the run has continued as new, the failures and the periods are those since it last did so.
    """

    run_id: str
    status: Status
    causes: list[Cause]
    waiting: list[str]
    timeline: list[Span]
    spans: int
    critical_path: list[Span]
    seconds: dict[str, float]
    spent: dict[str, int | float]
    budget: dict[str, int | float]

    def __str__(self) -> str:
        """Returns the explanation as text, one sentence on each line.

        The run's status comes first, then what it is waiting for, and then what led to that status.
        """
        first, *rest = (cause.text for cause in self.causes)
        return "\n".join(map(printable, [first, *self.waiting, *rest]))


class RunAnalysis:
    """A `RunAnalysis` replays a run up to a point in its history, in order to explain the run's status then.

    It keeps the run's state, the reasons for its status, and its timeline. `history` has all of the run's
    events, even those after the point. `now_us` is the time of the point.
    """

    def __init__(self, reader: LogReader, stream: str, point: Point) -> None:
        self.history, self.timeline = reader.history(stream), Timeline()
        records = records_until(self.history, point)
        self._reader, self._is_past = reader, len(records) < len(self.history)
        if self._is_past:
            self.now_us = point.at_us or records[-1].at_us
        else:
            self.now_us = reader.database.read(lambda connection: connection.now_us())
        child_point = Point(at_us=self.now_us if self._is_past else None)
        self.state, self._causes = _replay_with_causes(reader, records, child_point, self.timeline)

    def explanation(self) -> Explanation:
        """Returns why the run has its status, what it is waiting for, and where its time went.

        For a point in the past, what it was waiting for is left out, since that depends on live workers.
        """
        state, reader = self.state, self._reader
        shown, path, count = self.timeline.spans(state, self.now_us)
        seconds: dict[str, float] = {}
        for span in path:
            seconds[span.kind] = round(seconds.get(span.kind, 0) + span.seconds, 6)
        waiting = [] if self._is_past else _waiting(reader, state)
        return Explanation(
            state.id,
            state.status,
            self._causes,
            waiting,
            shown,
            count,
            path,
            seconds,
            state.spent,
            state.budget or {},
        )


def _waiting(reader: LogReader, state: RunState) -> list[str]:
    """Returns what the run is waiting for, starting with any database transaction that holds its lock."""
    # A whole run tree is locked through its root run.
    streams = sorted(
        {RUN_PREFIX + state.id, RUN_PREFIX + (state.lineage.root if state.lineage else state.id)}
    )
    blockers = reader.database.blockers(streams) if state.ended_us is None or state.open else []
    reasons = partial(waiting_reasons, state, reader.plans, is_locked=bool(blockers))
    return [*(each.detail for each in blockers), *reader.database.read(reasons)]


def _replay_with_causes(
    reader: LogReader, records: list[Record], child_point: Point, timeline: Timeline | None = None
) -> tuple[RunState, list[Cause]]:
    """Replays a run's events, and returns its state and the sentences that explain its status.

    If the explanation leads into a child run, that child is replayed up to `child_point`.
    """
    chain = _CauseChain()
    for record, event, state in replay_events(reader.graphs, records):
        chain.add_event(record, event, state)
        if timeline is not None:
            timeline.add_event(record, event, state)

    def child_causes(child: str) -> list[Cause]:
        history = reader.history(RUN_PREFIX + child)
        # The clock may have been set back since the child began.
        point = (
            child_point
            if child_point.at_us is None
            else Point(at_us=max(child_point.at_us, history[0].at_us))
        )
        # A child's last cause is its start, which the parent's own causes explain.
        return _replay_with_causes(reader, records_until(history, point), point)[1][:-1]

    return state, chain.causes(reader.database, state, child_causes)


class _RecordedClaim(NamedTuple):
    """A `_RecordedClaim` is a claim of a task, with its row in the log."""

    record: Record
    event: types.TaskClaimed


class _Incident(NamedTuple):
    """An `_Incident` is an event in which something went wrong with a task, with the task's latest claim."""

    record: Record
    event: types.TaskEvent
    claim: _RecordedClaim | None
    # The event in words, if its own data are not enough for that.
    description: Description | None = None


def _is_incident(event: Payload) -> bool:
    if isinstance(event, types.WaitEnded):
        return event.outcome in ("timed_out", "failed")
    if isinstance(event, types.Spent):
        return event.overrun is not None
    return isinstance(
        event,
        types.TaskFailed
        | types.LeaseExpired
        | types.TaskEscalated
        | types.EscalationResolved
        | types.LateResult
        | types.LateEnding
        | types.ResultDisputed,
    )


def _cause(record: Record, text: str) -> Cause:
    return Cause(to_datetime(record.at_us), record.stream, record.version, text)


def _described(record: Record, event: Payload, suffix: str = "", **details: Any) -> Cause:
    """Returns an event's description as one sentence of a run's explanation."""
    return _cause(record, f"{describe(event, EventDetails(record.stream, record.actor, **details))}{suffix}")


def _incident_causes(database: Database, state: RunState, incident: _Incident) -> Iterator[Cause]:
    """Yields the sentences that explain one problem of a task, such as a failure or an expired lease.

    The first describes the problem. A second describes any circuit breaker or worker that lies behind it.
    """
    record, event, claim, description = incident
    if description is not None:
        yield _cause(record, str(description))
        return
    workflow = workflow_of(state.graph.plan)
    yield _described(record, event, claim=claim.event if claim else None, workflow=workflow)
    if isinstance(event, types.TaskFailed) and event.fault == "breaker":
        if breaker := state.tasks[event.task].action.breaker:
            yield from database.read(partial(_breaker_opening, breaker.name, record.at_us))
    elif isinstance(event, types.LeaseExpired) and claim:
        yield database.read(partial(_why_lease_expired, claim.record, claim.event, record))


def _breaker_opening(breaker: str, at_us: int, connection: Connection) -> list[Cause]:
    """Returns a list with a sentence about the circuit breaker's last opening up to `at_us`, if any."""
    records = log_scans.of_stream(connection, BREAKER_PREFIX + breaker)
    openings = (record for record in records if record.type == "BreakerOpened" and record.at_us <= at_us)
    return [_described(record, decode(record)) for record in deque(openings, maxlen=1)]


def _why_lease_expired(
    record: Record, claim: types.TaskClaimed, expiry: Record, connection: Connection
) -> Cause:
    """Returns a sentence that says why a worker's lease expired, such as that it died or was restarted."""
    who, until_us = f"Worker {claim.worker!r}", expiry.at_us + micros(claim.lease)
    worker_events = [
        each
        for each in log_scans.of_stream(connection, WORKER_PREFIX + claim.worker)
        if each.position > record.position
    ]
    for index, each in enumerate(worker_events):
        if each.type == "WorkerDied" and each.at_us <= until_us:
            following = worker_events[index + 1 : index + 2]
            back = f" It was heard from again at {format_time(following[0].at_us)}." if following else ""
            return _described(each, decode(each), back)
        if each.type in ("WorkerStopped", "WorkerJoined") and each.position < expiry.position:
            did = "stopped" if each.type == "WorkerStopped" else "was restarted"
            return _cause(each, f"{who} {did} while it held the claim.")
    return _cause(
        record, f"{who} took a lease of {in_words(claim.lease)}, and died, hung or gave no heartbeat for it."
    )


class _CauseChain:
    """A `_CauseChain` picks out the events that explain a run's status, as the run is replayed."""

    def __init__(self) -> None:
        # The events of the run as a whole, and how many of each type there have been.
        self._milestones: list[tuple[Record, Payload]] = []
        self._counts = Counter[str]()
        self._signals: deque[Cause] = deque(maxlen=_MAX_SIGNALS)
        self._questions = QuestionTracker()
        self._answers: deque[Cause] = deque(maxlen=_MAX_ANSWERS)
        self._answer_count = 0
        # The latest event that has added to what the run has spent.
        self._spending: Record | None = None
        self._has_spending_descendants = False
        self._forget_tasks()

    def _forget_tasks(self) -> None:
        self._incidents: dict[int, list[_Incident]] = defaultdict(list)
        self._claims: dict[int, _RecordedClaim] = {}
        # By a task's id: the tasks that led to its latest failure, such as a step that it had called.
        self._behind: dict[int, list[int]] = {}
        # The steps and children that were undone after each event of the run as a whole.
        self._undone: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        self._undone_at: dict[tuple[int, str], Record] = {}
        # The event that ruled out an undo. It is a cause only if a failure was escalated for that reason.
        self._pivot: Cause | None = None
        self._is_past_pivot = False
        # The tasks whose incidents explain an undo: the failed task, and any that escalated or ran late.
        self._responsible: dict[int, None] = {}

    def add_event(self, record: Record, event: Payload, state: RunState) -> None:
        """Notes the run's next event if it helps to explain the run's status. `state` includes the event."""
        if record.type in OUTPUT_EVENTS:
            if isinstance(event, types.DescendantSpent) or (
                isinstance(event, types.Spent) and not event.refused
            ):
                self._spending = record
            self._has_spending_descendants |= (
                isinstance(event, types.DescendantSpent) and event.run != state.id
            )
            if not _is_incident(event):
                self._last = record
                return
        if isinstance(event, types.TaskEvent):
            self._add_task_event(record, event, state)
        elif isinstance(event, types.SignalReceived):
            self._signals.append(_described(record, event))
        elif record.type not in _NOT_MILESTONES:
            self._counts[record.type] += 1
            if record.type in _REPEATED_MILESTONES:
                self._milestones = [each for each in self._milestones if each[0].type != record.type]
            if isinstance(event, types.RunContinued):
                self._forget_tasks()
            self._milestones.append((record, event))
            if isinstance(event, types.UndoStarted) and event.task is not None:
                self._responsible = {event.task: None, **self._responsible}
        if record.type != "RunSnapshot":
            self._last = record

    def causes(
        self, database: Database, state: RunState, child_causes: Callable[[str], list[Cause]]
    ) -> list[Cause]:
        """Returns the sentences that explain the run, from its current status back to how it began."""
        own = [
            _milestone(state, record, event, self._counts[record.type]) for record, event in self._milestones
        ]
        own += [
            _cause(self._undone_at[key], _undone_sentence(key[1], undone))
            for key, undone in self._undone.items()
        ]
        if earlier := self._answer_count - len(self._answers):
            more = f"Before that, {counted(earlier, 'more question')} had an answer."
            answers = [
                self._answers[0],
                replace(self._answers[0], text=more),
                *islice(self._answers, 1, None),
            ]
        else:
            answers = list(self._answers)
        own += [*self._signals, *answers, *([self._pivot] if self._pivot and self._is_past_pivot else [])]
        links = [(each.version, [each]) for each in own]
        went_wrong = state.undoing or state.escalated or state.abandoned
        suspects = self._with_tasks_behind(self._responsible) if went_wrong else self._incidents
        tasks = [task for task in suspects if task in self._incidents]
        # Only the first failure is followed into a child run.
        first = self._with_tasks_behind(tasks[:1])
        for task in tasks[:_MAX_TASKS]:
            links += self._causes_of_task(
                database, state, self._incidents[task], child_causes if task in first else None
            )
        chain = [each for _, found in sorted(links, key=lambda link: -link[0]) for each in found]
        if others := len(self._incidents) - len(tasks[:_MAX_TASKS]):
            more = f"Beside these, {counted(others, 'more task')} met a failure or a lost lease."
            chain.insert(-1, _cause(self._last, more))
        if state.ended_us is None or chain[0].version != self._milestones[-1][0].version:
            chain.insert(0, _cause(self._last, f"Run {state.id!r} is {state.status}."))
        if spent := spending_in_words(state.spent, state.budget):
            who = "It and its descendants have" if self._has_spending_descendants else "It has"
            chain.insert(1, _cause(self._spending or self._milestones[0][0], f"{who} spent {spent}."))
        return chain

    def _with_tasks_behind(self, tasks: Iterable[int]) -> dict[int, None]:
        """Returns the tasks, each followed by the called steps whose failures led to its own."""
        found: dict[int, None] = {}
        pending = list(tasks)[::-1]
        while pending:
            if (task := pending.pop()) not in found:
                found[task] = None
                pending += self._behind.get(task, ())
        return found

    def _add_task_event(self, record: Record, event: types.TaskEvent, state: RunState) -> None:
        task, ending = state.tasks[event.task], self._questions.ending(record, event)
        if ending is not None and not _is_incident(event):
            self._answers.append(_cause(record, str(ending)))
            self._answer_count += 1
        elif isinstance(event, types.TaskClaimed):
            self._claims[event.task] = _RecordedClaim(record, event)
            if list(islice(state.pivots, 2)) == [task.id]:
                self._pivot = _described(record, event, " That step is a pivot.")
        elif isinstance(event, types.ChildPivoted) and event.passed and len(state.pivots) == 1:
            self._pivot = _described(record, event)
        elif isinstance(event, types.TaskCompleted) and event.compensation:
            self._add_undone(record, "step", event.step)
        elif isinstance(event, types.ChildEnded) and _is_undone(state.children[event.child]):
            if event.status != "abandoned":
                self._add_undone(record, "child run", event.child)
        elif _is_incident(event):
            owner = task.of if task.role == "wait" and task.of else task
            self._incidents[owner.id].append(_Incident(record, event, self._claims.get(event.task), ending))
            if isinstance(event, types.TaskFailed):
                self._behind[task.id] = [call.own.id for call in _failed_calls(task, event.wait)]
                if task.role == "fallback" and task.of:
                    self._behind[task.of.id] = [*self._behind.get(task.of.id, ()), task.id]
            self._is_past_pivot |= isinstance(event, types.TaskEscalated) and event.why == "pivot"
            if event.compensation or isinstance(
                event, types.TaskEscalated | types.LateResult | types.LateEnding
            ):
                self._responsible |= {each.id: None for each in (task, task.of) if each}

    def _add_undone(self, record: Record, noun: str, name: str) -> None:
        self._undone[key := (len(self._milestones), noun)][name] += 1
        self._undone_at[key] = record

    def _causes_of_task(
        self,
        database: Database,
        state: RunState,
        incidents: list[_Incident],
        child_causes: Callable[[str], list[Cause]] | None,
    ) -> Iterator[tuple[int, list[Cause]]]:
        """Yields the event version of each of a task's problems, with the sentences that explain it.

        If `child_causes` is given, it is called to add a child run's own explanation to the latest failed
        wait for a child.
        """
        first, *rest = incidents
        if (skipped := len(rest) - _MAX_INCIDENTS) > 0:
            record = rest[skipped - 1].record
            yield (
                record.version,
                [_cause(record, f"Before that, the task had {counted(skipped, 'more such problem')}.")],
            )
        for incident in reversed([first, *rest[-_MAX_INCIDENTS:]]):
            found, event = list(_incident_causes(database, state, incident)), incident.event
            if child_causes and isinstance(event, types.WaitEnded) and event.child is not None:
                found, child_causes = found + child_causes(event.child), None
            yield incident.record.version, found


def _failed_calls(task: TaskState, wait: str | None) -> list[CallState]:
    """Returns the failed calls of steps that have made a task fail.

    They are those of the call or wait `wait`. If the task's function has raised an error of its own instead,
    it is the call that ended last, provided that it failed.
    """
    calls, outcomes = task.calls or {}, task.outcomes or {}
    name = next(reversed(outcomes), None) if wait is None else wait
    if name is None or name not in calls:
        return []
    started = [calls[name].value, *outcomes.get(name, calls[name]).members]
    return [
        each
        for each in started
        if type(each) is CallState and each.status == "compensated" and each.own.error
    ]


def _is_undone(child: ChildState) -> bool:
    return child.dropped or is_being_undone(child)


def _milestone(state: RunState, record: Record, event: Payload, count: int) -> Cause:
    """Returns the sentence that describes an event of the run as a whole, such as its start or its end.

    `count` says how many events of that type the run has had.
    """
    failed_task = None
    if isinstance(event, types.UndoStarted) and event.task is not None and event.task != DEADLINE_TASK:
        failed_task = name_of(state.graph.plan, state.tasks[event.task])
    age_s = max(record.at_us - state.created_us, 0) / 1e6
    timeout_s = state.graph.plan.timeout
    suffix = (
        f" That has happened {count:,} times." if count > 1 and record.type in _REPEATED_MILESTONES else ""
    )
    return _described(
        record, event, suffix, failed_task=failed_task, run_timeout_s=timeout_s, run_age_s=age_s
    )


def _undone_sentence(noun: str, undone: Counter[str]) -> str:
    first = islice(undone.items(), _MAX_NAMED)
    names = [f"{name!r}" + (f" ({count:,} times)" if count > 1 else "") for name, count in first]
    if len(undone) == 1:
        return f"{capitalize_first(noun)} {names[0]} was undone."
    more = [f"{len(undone) - _MAX_NAMED:,} more"] if len(undone) > _MAX_NAMED else []
    return f"These {noun}s were undone, in this order: {', '.join(names + more)}."
