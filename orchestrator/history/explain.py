"""Reads a run's history once, for its causes, its standstill and its timeline.

MERGED: The chain of causes, from how a run stands back to its start.

MERGED: What went wrong with a task, in sentences, with what the log knows of why.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import islice
from typing import NamedTuple

from orchestrator.durations import in_words, micros, to_datetime
from orchestrator.events import types
from orchestrator.events.envelope import BREAKER_PREFIX, RUN_PREFIX, WORKER_PREFIX, Record
from orchestrator.events.types import Payload
from orchestrator.history import blockers as history_blockers
from orchestrator.history.replay import Point, unfolding, until
from orchestrator.history.sources import Sources
from orchestrator.history.timeline import Span, Timeline
from orchestrator.limits import storable
from orchestrator.queries.run_status import moment
from orchestrator.rules.common import name_of, task_name
from orchestrator.rules.escalations import WHY
from orchestrator.rules.state import DEADLINE, ChildState, RunState, Status
from orchestrator.rules.undo import is_recalled
from orchestrator.store import log_scans
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.text import capital, counted, safe, signed

_MAX_QUOTED = 400
_THEN = {
    "skip": " Its policy is to be skipped.",
    "fallback": " Its policy is for a fallback to stand in.",
    "stop": " The run had turned back already.",
}
_ANSWERS = {
    "retry": "gave {} a fresh set of attempts",
    "complete": "declared {} done",
    "skip": "had the run go on without {}",
    "compensate": "gave up on {}, and had the run undone",
    "abandon": "gave up on {}, and ended the run as it stood",
}


@dataclass(frozen=True, slots=True)
class Cause:
    """One link in an explanation. `stream` and `version` name the event that it rests on."""

    at: datetime
    stream: str
    version: int
    text: str


class Incident(NamedTuple):
    """With its task's latest claim then."""

    record: Record
    event: types.TaskEvent
    claim: tuple[Record, types.TaskClaimed] | None


def is_incident(event: Payload) -> bool:
    if isinstance(event, types.WaitEnded):
        return event.outcome in ("timed_out", "failed")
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


def cause(record: Record, text: str) -> Cause:
    return Cause(to_datetime(record.at_us), record.stream, record.version, text)


def quoted(text: object) -> str:
    """Cut short, and ended as a sentence."""
    cut = storable(str(text), _MAX_QUOTED)
    return cut if cut.endswith((".", "!", "?")) else f"{cut}."


def told(database: Database, state: RunState, incident: Incident) -> Iterator[Cause]:
    """The event, and then what lies behind it."""
    record, event, claim = incident
    name, attempt = name_of(event), claim[1].attempt if claim else 0
    match event:
        case types.TaskFailed():
            yield cause(record, _failure(event, claim[1] if claim else None) + _THEN.get(event.then, ""))
            if event.fault == "breaker" and (breaker := state.tasks[event.task].action.breaker):
                yield from database.read(partial(_opening, breaker.name, record.at_us))
        case types.LeaseExpired() if claim:
            yield cause(
                record,
                f"The lease on attempt {attempt} of {name} expired, unrenewed by worker {event.worker!r}.",
            )
            yield database.read(partial(_fate, *claim, record))
        case types.TaskEscalated():
            yield cause(record, f"{capital(name)} went to a person. {WHY[event.why]}")
        case types.EscalationResolved():
            by = signed(event.by, record.actor)
            yield cause(record, f"{by} {_ANSWERS[event.action].format(name)}: {quoted(event.reason)}")
        case types.LateResult():
            yield cause(
                record,
                f"{record.actor!r} gave a result for {name} after it had lost its claim.",
            )
        case types.LateEnding():
            yield cause(record, f"{record.actor!r} went on with {name} after it had lost its claim.")
        case types.ResultDisputed():
            yield cause(record, f"A late result of {name} differs from the recorded one.")
        case types.WaitEnded(outcome="failed"):
            yield cause(
                record, f"{capital(name)} waited for child run {event.child!r}, which did not complete."
            )
        case types.WaitEnded():
            yield cause(record, f"The wait {event.name!r} of {name} timed out.")


def _failure(event: types.TaskFailed, claim: types.TaskClaimed | None) -> str:
    name = name_of(event)
    if not event.fence or claim is None:
        return f"{capital(name)} was not tried: {quoted(event.error)}"
    if event.revoked and event.fault == "other":
        return f"{capital(name)} had no attempt left."
    how = "failed" if event.fault == "error" else "failed for good"
    last = ", its last," if event.then not in ("retry", "stop") and event.fault == "error" else ""
    return f"Attempt {event.attempt} of {name}{last} {how} on worker {claim.worker!r}: {quoted(event.error)}"


def _opening(breaker: str, at_us: int, connection: Connection) -> list[Cause]:
    found: list[Cause] = []
    for record in log_scans.of_stream(connection, BREAKER_PREFIX + breaker):
        if record.type == "BreakerOpened" and record.at_us <= at_us:
            found = [cause(record, f"Breaker {breaker!r} opened, after too many failures in a row.")]
    return found


def _fate(record: Record, claim: types.TaskClaimed, expiry: Record, connection: Connection) -> Cause:
    """Of the worker, between its claim and about when that expired."""
    who, until_us = f"Worker {claim.worker!r}", expiry.at_us + micros(claim.lease)
    life = [
        each
        for each in log_scans.of_stream(connection, WORKER_PREFIX + claim.worker)
        if each.position > record.position
    ]
    for index, each in enumerate(life):
        if each.type == "WorkerDied" and each.at_us <= until_us:
            back = next(
                (
                    f" It was heard from again at {moment(later.at_us)}."
                    for later in life[index + 1 : index + 2]
                ),
                "",
            )
            return cause(each, f"{who} died or lost touch, and was found silent.{back}")
        if each.type in ("WorkerStopped", "WorkerJoined") and each.position < expiry.position:
            did = "stopped" if each.type == "WorkerStopped" else "was restarted"
            return cause(each, f"{who} {did} while it held the claim.")
    return cause(
        record, f"{who} took a lease of {in_words(claim.lease)}, and died, hung or gave no heartbeat for it."
    )


# Of so many tasks, so many of the latest incidents are told, and the first.
_MAX_TASKS = 10
_MAX_INCIDENTS = 8
_MAX_NAMED = 12
_MAX_SIGNALS = 3
_TURNS = types.RunStarted, types.UndoStarted, types.RunAbandoned, types.RunEnded, types.RunReopened


class CauseChain:
    def __init__(self) -> None:
        self._incidents: dict[int, list[Incident]] = defaultdict(list)
        self._claims: dict[int, tuple[Record, types.TaskClaimed]] = {}
        # The run's own events, and the steps and the children that were undone in each stretch between them.
        self._turns: list[tuple[Record, Payload]] = []
        self._undone: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
        self._undone_at: dict[tuple[int, str], Record] = {}
        self._signals: deque[Cause] = deque(maxlen=_MAX_SIGNALS)
        # What made it go only forward, which is told if a failure has escalated for that.
        self._pivot: Cause | None = None
        self._is_past_pivot = False
        # Those whose troubles explain an undo: the one that failed, and those that came to a person or late.
        self._culprits: dict[int, None] = {}

    def note(self, record: Record, event: Payload, state: RunState) -> None:
        if isinstance(event, types.TaskEvent):
            self._note_of_task(record, event, state)
        elif isinstance(event, types.SignalReceived):
            self._signals.append(cause(record, f"{record.actor} sent signal {event.name!r}."))
        elif isinstance(event, _TURNS):
            self._turns.append((record, event))
            if isinstance(event, types.UndoStarted) and event.task is not None:
                self._culprits = {event.task: None, **self._culprits}
        if record.type != "RunSnapshot":
            self._last = record

    def causes(
        self, database: Database, state: RunState, of_child: Callable[[str], list[Cause]]
    ) -> list[Cause]:
        """The first says how the run stands, and the last how it began."""
        own = [cause(record, _turn(state, record, event)) for record, event in self._turns]
        own += [cause(self._undone_at[key], _undoing(key[1], undone)) for key, undone in self._undone.items()]
        own += [*self._signals, *([self._pivot] if self._pivot and self._is_past_pivot else [])]
        links = [(each.version, [each]) for each in own]
        went_wrong = state.undoing or state.escalated or state.abandoned
        tasks = [
            task for task in (self._culprits if went_wrong else self._incidents) if task in self._incidents
        ]
        for number, task in enumerate(tasks[:_MAX_TASKS]):
            links += self._of_task(database, state, self._incidents[task], of_child if number == 0 else None)
        chain = [each for _, found in sorted(links, key=lambda link: -link[0]) for each in found]
        if others := len(self._incidents) - len(tasks[:_MAX_TASKS]):
            more = f"Beside these, {counted(others, 'more task')} met a failure or a lost lease."
            chain.insert(-1, cause(self._last, more))
        if state.ended_us is not None and chain[0].version == self._turns[-1][0].version:
            return chain
        return [cause(self._last, f"Run {state.id!r} is {state.status}."), *chain]

    def _note_of_task(self, record: Record, event: types.TaskEvent, state: RunState) -> None:
        task = state.tasks[event.task]
        if isinstance(event, types.TaskClaimed):
            self._claims[event.task] = record, event
            if list(islice(state.pivots, 2)) == [task.id]:
                self._pivot = cause(record, f"{capital(name_of(event))}, a pivot, was claimed.")
        elif isinstance(event, types.ChildPivoted) and event.passed and len(state.pivots) == 1:
            self._pivot = cause(
                record, f"Child run {event.child!r} passed a pivot, which binds this run too."
            )
        elif isinstance(event, types.TaskCompleted) and event.compensation:
            self._note_undone(record, "step", event.step)
        elif isinstance(event, types.ChildEnded) and _is_undone(state.children[event.child]):
            if event.status != "abandoned":
                self._note_undone(record, "child run", event.child)
        elif is_incident(event):
            self._incidents[event.task].append(Incident(record, event, self._claims.get(event.task)))
            self._is_past_pivot |= isinstance(event, types.TaskEscalated) and event.why == "pivot"
            if event.compensation or isinstance(
                event, types.TaskEscalated | types.LateResult | types.LateEnding
            ):
                self._culprits |= {each.id: None for each in (task, task.of) if each}

    def _note_undone(self, record: Record, noun: str, name: str) -> None:
        self._undone[key := (len(self._turns), noun)][name] += 1
        self._undone_at[key] = record

    def _of_task(
        self,
        database: Database,
        state: RunState,
        incidents: list[Incident],
        of_child: Callable[[str], list[Cause]] | None,
    ) -> Iterator[tuple[int, list[Cause]]]:
        first, *rest = incidents
        if (skipped := len(rest) - _MAX_INCIDENTS) > 0:
            record = rest[skipped - 1].record
            yield (
                record.version,
                [cause(record, f"Before that, it met {counted(skipped, 'more such trouble')}.")],
            )
        for incident in reversed([first, *rest[-_MAX_INCIDENTS:]]):
            found, event = list(told(database, state, incident)), incident.event
            if of_child and isinstance(event, types.WaitEnded) and event.child is not None:
                found, of_child = found + of_child(event.child), None
            yield incident.record.version, found


def _is_undone(child: ChildState) -> bool:
    return child.dropped or is_recalled(child)


def _turn(state: RunState, record: Record, event: Payload) -> str:
    match event:
        case types.RunStarted():
            return f"Run {state.id!r} of saga {event.saga!r} was started {_starter(record, event)}."
        case types.UndoStarted(task=None, error=None):
            return f"{record.actor} cancelled the run" + (
                f": {quoted(event.reason)}" if event.reason else "."
            )
        case types.UndoStarted(task=None) if event.error:
            return f"The run turned back. {quoted(event.error.message)}"
        case types.UndoStarted(task=int(number)) if number != DEADLINE:
            task = state.tasks[number]
            return (
                f"The run turned back, because {task_name(task.node.name, task.role, task.index)} had failed."
            )
        case types.UndoStarted():
            timeout = in_words(state.graph.plan.timeout or 0)
            return f"The run turned back, because its timeout of {timeout} was over."
        case types.RunAbandoned():
            return f"The run was abandoned: {quoted(event.reason)}"
        case types.RunEnded():
            age = in_words(max(record.at_us - state.created_us, 0) / 1e6)
            left = [f"{name!r} ({count:,})" for name, count in islice(event.unconsumed.items(), _MAX_NAMED)]
            signals = f" No step consumed these signals: {', '.join(left)}." if left else ""
            return f"Run {state.id!r} ended as {event.status}, {age} after its start.{signals}"
    return "The run was reopened, since there was more to undo."


def _starter(record: Record, event: types.RunStarted) -> str:
    source = event.source
    if event.lineage:
        return f"by its parent, run {event.lineage.parent!r}"
    if source and source.fact is not None:
        return f"by version {source.version} of fact {source.fact!r}, which {record.actor} wrote"
    if source:
        return f"as the award of auction {source.auction!r}"
    return f"by {record.actor}" + (f", as a rerun of {event.rerun_of!r}" if event.rerun_of else "")


def _undoing(noun: str, undone: Counter[str]) -> str:
    first = islice(undone.items(), _MAX_NAMED)
    names = [f"{name!r}" + (f" ({count:,} times)" if count > 1 else "") for name, count in first]
    if len(undone) == 1:
        return f"{capital(noun)} {names[0]} was undone."
    more = [f"{len(undone) - _MAX_NAMED:,} more"] if len(undone) > _MAX_NAMED else []
    return f"These {noun}s were undone, in this order: {', '.join(names + more)}."


@dataclass(frozen=True, slots=True)
class Explanation:
    """Why a run stands as it does, and where its time went.

    `causes` go from the outcome back to the start. `waiting` says what each open task needs.

    `timeline` has up to 200 of the run's `spans`: failures first, then the critical path, then the longest.
    `seconds` sums the `critical_path` by kind.
    """

    run_id: str
    status: Status
    causes: list[Cause]
    waiting: list[str]
    timeline: list[Span]
    spans: int
    critical_path: list[Span]
    seconds: dict[str, float]

    def __str__(self) -> str:
        """The words alone."""
        first, *rest = (cause.text for cause in self.causes)
        return "\n".join(map(safe, [first, *self.waiting, *rest]))


class RunHistory:
    """One pass through a run's events up to a point. `now_us` is that point's time."""

    def __init__(self, sources: Sources, stream: str, point: Point) -> None:
        self.history, self.timeline = sources.history(stream), Timeline()
        told = until(self.history, point)
        self._sources, self._is_past = sources, len(told) < len(self.history)
        if self._is_past:
            self.now_us = point.at_us or told[-1].at_us
        else:
            self.now_us = sources.database.read(lambda connection: connection.now_us())
        then = Point(at_us=self.now_us if self._is_past else None)
        self.state, self._causes = _read(sources, told, then, self.timeline)

    def explanation(self) -> Explanation:
        """What holds a task up is known only of now, since it rests on live workers too."""
        state, sources = self.state, self._sources
        shown, path, count = self.timeline.spans(state, self.now_us)
        seconds: dict[str, float] = {}
        for span in path:
            seconds[span.kind] = round(seconds.get(span.kind, 0) + span.seconds, 6)
        waiting = [] if self._is_past else _waiting(sources, state)
        return Explanation(state.id, state.status, self._causes, waiting, shown, count, path, seconds)


def _waiting(sources: Sources, state: RunState) -> list[str]:
    """A family of runs has its root's lock."""
    streams = sorted(
        {RUN_PREFIX + state.id, RUN_PREFIX + (state.lineage.root if state.lineage else state.id)}
    )
    blockers = sources.database.blockers(streams) if state.ended_us is None or state.open else []
    reasons = partial(history_blockers.reasons, state, sources.plans, is_locked=bool(blockers))
    return [*(each.detail for each in blockers), *sources.database.read(reasons)]


def _read(
    sources: Sources, told: list[Record], then: Point, timeline: Timeline | None = None
) -> tuple[RunState, list[Cause]]:
    """`then` is the point up to which its children are read."""
    chain = CauseChain()
    for record, event, state in unfolding(sources.graphs, told):
        chain.note(record, event, state)
        if timeline is not None:
            timeline.note(record, event, state)

    def of_child(child: str) -> list[Cause]:
        history = sources.history(RUN_PREFIX + child)
        # The clock may have been set back since the child began.
        point = then if then.at_us is None else Point(at_us=max(then.at_us, history[0].at_us))
        # A child's last cause is its start, which its parent's chain goes on to explain.
        return _read(sources, until(history, point), point)[1][:-1]

    return state, chain.causes(sources.database, state, of_child)
