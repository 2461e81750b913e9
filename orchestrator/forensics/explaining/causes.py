"""The chain of causes, from how a run stands back to its start."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import islice

from orchestrator.durations import in_words
from orchestrator.events import types as events
from orchestrator.events.envelope import Record
from orchestrator.events.types import Payload
from orchestrator.forensics.explaining.incidents import Cause, Incident, cause, is_incident, quoted, told
from orchestrator.rules.naming import name_of, task_name
from orchestrator.rules.state import DEADLINE, Child, RunState
from orchestrator.rules.undo import is_recalled
from orchestrator.store.database import Database
from orchestrator.wording import capital, counted

# Of so many tasks, so many of the latest incidents are told, and the first.
_MAX_TASKS = 10
_MAX_INCIDENTS = 8
_MAX_NAMED = 12
_MAX_SIGNALS = 3
_TURNS = events.RunStarted, events.UndoStarted, events.RunAbandoned, events.RunEnded, events.RunReopened


class Chain:
    def __init__(self) -> None:
        self._incidents: dict[int, list[Incident]] = defaultdict(list)
        self._claims: dict[int, tuple[Record, events.TaskClaimed]] = {}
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
        if isinstance(event, events.TaskEvent):
            self._note_of_task(record, event, state)
        elif isinstance(event, events.SignalReceived):
            self._signals.append(cause(record, f"{record.actor} sent signal {event.name!r}."))
        elif isinstance(event, _TURNS):
            self._turns.append((record, event))
            if isinstance(event, events.UndoStarted) and event.task is not None:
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

    def _note_of_task(self, record: Record, event: events.TaskEvent, state: RunState) -> None:
        task = state.tasks[event.task]
        if isinstance(event, events.TaskClaimed):
            self._claims[event.task] = record, event
            if list(islice(state.pivots, 2)) == [task.id]:
                self._pivot = cause(record, f"{capital(name_of(event))}, a pivot, was claimed.")
        elif isinstance(event, events.ChildPivoted) and event.passed and len(state.pivots) == 1:
            self._pivot = cause(
                record, f"Child run {event.child!r} passed a pivot, which binds this run too."
            )
        elif isinstance(event, events.TaskCompleted) and event.compensation:
            self._note_undone(record, "step", event.step)
        elif isinstance(event, events.ChildEnded) and _is_undone(state.children[event.child]):
            if event.status != "abandoned":
                self._note_undone(record, "child run", event.child)
        elif is_incident(event):
            self._incidents[event.task].append(Incident(record, event, self._claims.get(event.task)))
            self._is_past_pivot |= isinstance(event, events.TaskEscalated) and event.why == "pivot"
            if event.compensation or isinstance(
                event, events.TaskEscalated | events.LateResult | events.LateEnding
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
            if of_child and isinstance(event, events.WaitEnded) and event.child is not None:
                found, of_child = found + of_child(event.child), None
            yield incident.record.version, found


def _is_undone(child: Child) -> bool:
    return child.dropped or is_recalled(child)


def _turn(state: RunState, record: Record, event: Payload) -> str:
    match event:
        case events.RunStarted():
            return f"Run {state.id!r} of saga {event.saga!r} was started {_starter(record, event)}."
        case events.UndoStarted(task=None, error=None):
            return f"{record.actor} cancelled the run" + (
                f": {quoted(event.reason)}" if event.reason else "."
            )
        case events.UndoStarted(task=None) if event.error:
            return f"The run turned back. {quoted(event.error.message)}"
        case events.UndoStarted(task=int(number)) if number != DEADLINE:
            task = state.tasks[number]
            return (
                f"The run turned back, because {task_name(task.node.name, task.role, task.index)} had failed."
            )
        case events.UndoStarted():
            timeout = in_words(state.graph.plan.timeout or 0)
            return f"The run turned back, because its timeout of {timeout} was over."
        case events.RunAbandoned():
            return f"The run was abandoned: {quoted(event.reason)}"
        case events.RunEnded():
            age = in_words(max(record.at_us - state.created_us, 0) / 1e6)
            left = [f"{name!r} ({count:,})" for name, count in islice(event.unconsumed.items(), _MAX_NAMED)]
            signals = f" No step consumed these signals: {', '.join(left)}." if left else ""
            return f"Run {state.id!r} ended as {event.status}, {age} after its start.{signals}"
    return "The run was reopened, since there was more to undo."


def _starter(record: Record, event: events.RunStarted) -> str:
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
