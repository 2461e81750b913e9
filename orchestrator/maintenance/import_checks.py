"""Goes through an export once, and checks what its streams say of each other.

MERGED: Checks that an export's files are those that its events name, and that its snapshots sum them
up.

MERGED: Replays one stream of an export, of any kind, without a database.

MERGED: Whether an event can follow a run's state. `evolve` takes that on trust, since `decide` made the
event.

MERGED: Whether an event can follow a decision's state.

MERGED: The bounds of events' fields, which their types leave open because the engine never passes
them.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from hashlib import sha256
from itertools import groupby
from operator import attrgetter
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from orchestrator.coordination.decisions import vote
from orchestrator.coordination.decisions.rules import can_withdraw, follow_up_decision
from orchestrator.coordination.decisions.state import DecisionState, evolve, opened
from orchestrator.coordination.decisions.status import status_of
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.durations import MAX_SECONDS
from orchestrator.engine import projector
from orchestrator.engine.cache import Stream, fold
from orchestrator.errors import OrchestratorError
from orchestrator.events import artifacts, decisions, envelope, facts, hash_chain, types
from orchestrator.events.catalog import decode, from_newer_release
from orchestrator.events.decisions import DecisionOpening
from orchestrator.events.envelope import Record
from orchestrator.events.facts import TriggerSet
from orchestrator.events.snapshots import ArchiveWritten, RunSnapshot
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_CHILD_DEPTH, MAX_COUNT, MAX_POSITION, MAX_PRIORITY, check_name
from orchestrator.maintenance.export_file import BadExport, Content, ExportReader
from orchestrator.maintenance.projection_check import rows_of_run
from orchestrator.queries.plans import Graphs
from orchestrator.rules import machine
from orchestrator.rules.graph import Graph
from orchestrator.saga.program import graph_of
from orchestrator.store.archive import records_in

# Users' own values and words, which reach the tables only as JSON.
_FREE = {
    *(
        "input",
        "result",
        "value",
        "payload",
        "data",
        "items",
        "item",
        "checkpoints",
        "late",
        "subject",
        "error",
        "answers",
        "writes",
    ),
    *("choice", "proposal", "default", "reason", "why", "cost", "offers", "require", "score"),
    *("choices", "tie_voter", "tie_choice"),
}
_TIME, _POSITION = (0, 2**57), (1, 2**47)
# A child adds its steps' priorities to its parent's.
_PRIORITY = (MAX_CHILD_DEPTH + 2) * MAX_PRIORITY
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("ended_us", "last_us", "stop_us", "aged_from_us"), _TIME),
    **dict.fromkeys(("first", "last", "watermark"), _POSITION),
    **dict.fromkeys(("concurrency", "per_key", "max_attempts", "index", "depth"), (0, MAX_COUNT)),
    "took_us": (-_TIME[1], _TIME[1]),
    "priority": (-_PRIORITY, _PRIORITY),
    "spacing": (1e-300, MAX_SECONDS),
    "voters": (5e-324, 1e300),
}
# Any other float is seconds. A bulk retry may add many of those up, and a late round has fewer than none.
_BY_TYPE = {int: (-MAX_COUNT, MAX_COUNT), float: (-10 * MAX_SECONDS, 10 * MAX_SECONDS)}


def check(model: BaseModel) -> None:
    """Raises `ValueError`."""
    values = model.__dict__
    for name in model.__pydantic_fields_set__ - _FREE:
        _check(name, values[name])


def _check(name: str, value: Any) -> None:
    kind = type(value)
    if kind is str:
        if "\0" in value:
            raise ValueError(f"its {name} holds a NUL character")
    elif kind is int or kind is float:
        low, high = _RANGES.get(name) or _BY_TYPE[kind]
        if not low <= value <= high:
            raise ValueError(f"its {name} is out of range")
    elif kind is list or kind is tuple or kind is dict:
        for part in (*value, *value.values()) if kind is dict else value:
            _check(name, part)
    elif kind is not bool and value is not None:
        check(value)


def can_follow_in_decision(state: DecisionState, event: Payload) -> bool:
    opening, is_open = state.opening, state.phase == "open"
    if state.phase == "withdrawn":
        return False
    match opening, event:
        case _, decisions.DecisionWithdrawn():
            return can_withdraw(state)
        case decisions.VoteOpened(), decisions.BallotCast():
            is_known = event.voter in vote.electorate(opening) and vote.is_allowed(opening, event.choice)
            return is_open and event.term == state.term and is_known
        case decisions.ConsensusOpened(), decisions.BallotCast():
            is_known = event.voter in opening.members and event.proposal in range(len(state.proposals))
            return is_open and event.term == state.term and is_known
        case decisions.ConsensusOpened(), decisions.ProposalMade():
            return is_open
        case decisions.AuctionOpened(), decisions.BidEntered():
            return is_open and event.term == state.term
        case decisions.AuctionOpened(), decisions.DecisionMade() | decisions.DecisionOverridden():
            return event.choice is None or (isinstance(event.choice, str) and "\0" not in event.choice)
        case _, decisions.BallotCast() | decisions.ProposalMade() | decisions.BidEntered():
            return False
        case _, decisions.DecisionOverridden():
            return event.by in opening.authorities
    return True


def rehearse(state: DecisionState) -> None:
    """Shows it and closes it, which raises if a figure is text. Later, that would stop every sweep."""
    status_of(state)
    follow_up_decision(state, state.deadline_us)


Decoded = Iterable[tuple[Record, Payload]]

# How the names of each kind of stream's events begin. Runs and decisions know their own.
EVENT_NAME_PREFIXES = {
    envelope.RUN_PREFIX: "",
    envelope.DECISION_PREFIX: "",
    envelope.PLAN_PREFIX: "PlanRecorded",
    envelope.BREAKER_PREFIX: "Breaker",
    envelope.SCHEDULE_PREFIX: "Schedule",
    envelope.QUEUE_PREFIX: "Queue",
    envelope.WORKER_PREFIX: "Worker",
    envelope.FACT_PREFIX: "FactWritten",
    envelope.TYPE_PREFIX: "FactTypeSet",
    envelope.MARKER_PREFIX: "Marker",
    envelope.TRIGGER_PREFIX: "Trigger",
    envelope.TOKEN_PREFIX: "Token",
}
OUT_OF_PLACE = "it does not follow from the events before it"


def require(condition: object, otherwise: str = OUT_OF_PLACE) -> None:
    if not condition:
        raise ValueError(otherwise)


def decoded(stream: str, records: Iterable[Record]) -> Iterator[tuple[Record, Payload]]:
    """With the checks that need no other event."""
    kind, colon, name = stream.partition(":")
    begins = "ArchiveWritten" if stream == envelope.ARCHIVE_STREAM else EVENT_NAME_PREFIXES.get(kind + colon)
    for record in records:
        if begins is None:
            raise from_newer_release("its kind of stream")
        check_name(name, "its stream's name")
        event = decode(record, whole=True)
        require(record.type.startswith(begins), "it does not belong in this kind of stream")
        require("\0" not in record.actor, "its actor holds a NUL character")
        require((record.cause or 0) < record.version, "its cause does not come before it")
        if "NaN" in record.data or "Infinity" in record.data:
            from_json(record.data, allow_inf_nan=False)
        check(event)
        yield record, event


def plan(events: Decoded) -> Graph:
    (record, event), *more = events
    require(not more)
    assert isinstance(event, types.PlanRecorded)
    steps, names = event.plan.steps, {step.name for step in event.plan.steps}
    require(len(names) == len(steps) > 0, "it has no steps, or two of one name")
    require(all(names.issuperset(step.after) for step in steps), "a step comes after one that it lacks")
    graph = graph_of(event.plan)
    require(record.stream == envelope.PLAN_PREFIX + graph.digest, "the plan is not named by its hash")
    try:
        TopologicalSorter({step.name: step.after for step in steps}).prepare()
    except CycleError:
        raise ValueError("its steps form a cycle") from None
    return graph


def run(
    events: Decoded,
    graphs: Graphs,
    at_gap: Callable[[Stream, Record, Record, RunSnapshot], None] | None = None,
) -> Stream:
    """`at_gap` is told of each snapshot that stands for events which are gone, and of the event before."""
    stream: Stream | None = None
    before: Record | None = None
    for record, event in events:
        require(machine.can_follow(stream.state, event) if stream else isinstance(event, types.RunStarted))
        stream = fold(graphs, stream, record)
        if at_gap and before and record.version > before.version + 1 and isinstance(event, RunSnapshot):
            at_gap(stream, before, record, event)
        before = record
    assert stream is not None
    require(
        machine.is_at_commit_boundary(stream.state, record.at_us),
        "the events that follow from it are missing",
    )
    return stream


def decision(events: Decoded) -> DecisionState:
    state: DecisionState | None = None
    for record, event in events:
        if state is None:
            require(isinstance(event, DecisionOpening))
            state = opened(record.stream.removeprefix(envelope.DECISION_PREFIX), event, record.at_us)  # type: ignore[arg-type]
        else:
            require(can_follow_in_decision(state, event))
            evolve(state, event, record.at_us)
    assert state is not None
    rehearse(state)
    return state


def marker(events: Decoded) -> None:
    state = marker_rules.MarkerState("", 0, {})
    for record, event in events:
        assert isinstance(event, marker_rules.MarkerEvent)
        if isinstance(event, facts.MarkerClaimed):
            own = state.stakes.get(event.agent)
            require(event.sequence == (own.sequence if own else record.version))
        state = marker_rules.evolve(state, event, record.at_us)


class FileChecker:
    def __init__(self, graphs: Graphs) -> None:
        self.artifacts: set[str] = set()
        self._graphs = graphs
        self._listed: dict[str, ArchiveWritten] = {}
        self._watermark = 0
        # By archive file, hashes of what it must hold. There may be millions.
        self._summed: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._has_any = False

    def listed(self, record: Record, file: ArchiveWritten) -> None:
        require(file.first <= file.last <= file.watermark < record.position, "its positions are out of order")
        require(file.archive not in self._listed, "its file is listed twice")
        require(file.watermark >= self._watermark, "its watermark goes back")
        self._listed[file.archive], self._watermark = file, file.watermark

    def compacted(self, stream: Stream, before: Record, record: Record, snapshot: RunSnapshot) -> None:
        """`stream` has just come to this snapshot from `before`, across events that are gone."""
        require(snapshot.archive in self._listed, "its archive file is not listed")
        require(self._listed[snapshot.archive].last < record.position, "it comes before what it sums up")
        self._summed[snapshot.archive].extend((hash(before), _gist(stream, snapshot.hash)))

    def take(self, file: Content) -> None:
        name, self._has_any = sha256(file.content).hexdigest(), True
        if file.kind == "artifacts":
            self.artifacts.discard(name)
            return
        require(name in self._listed, "no event lists it")
        listed, records = self._listed.pop(name), list(records_in(name, file.content))
        require(
            (records[0].position, records[-1].position) == (listed.first, listed.last), "it is not as listed"
        )
        found, by_stream = set(map(hash, records)), attrgetter("stream")
        for stream_id, own in groupby(sorted(records, key=by_stream), by_stream):
            stream = run(decoded(stream_id, hash_chain.checked(own)), self._graphs)
            found.add(_gist(stream, stream.hash.hex()))
        require(found.issuperset(self._summed.pop(name, ())), "a compacted run is not as this file has it")

    def finish(self) -> None:
        """An export has all of its files, or none."""
        for name in (*self._listed, *self.artifacts) if self._has_any else ():
            raise ValueError(f"it lacks the file {name}")


def _gist(stream: Stream, chain: str) -> int:
    rows = rows_of_run(stream.id, stream.origin, 0, replace(stream.state, compacted_version=0))
    return hash((chain, *map(tuple, rows.values())))


_PAGE = 1_024


class ExportChecker:
    """Once it has run, `first` is the lowest position, and `files` their count."""

    def __init__(self, reader: ExportReader) -> None:
        self.first, self.files = MAX_POSITION, 0
        self._reader = reader
        self._at: tuple[int, Record | None] = 1, None
        self._graphs: dict[str, Graph] = {}
        self._named = FileChecker(self._graph)
        # A bit for each position that is taken.
        self._positions = defaultdict[int, int](int)
        # (root, parent, child), while only one of the two has told of it.
        self._ties: set[tuple[str, str, str]] = set()
        self._awards: set[str] = set()

    def run(self) -> None:
        """Refuses the export at the line where it stops making sense."""
        try:
            self._go_through()
        except (BadExport, MemoryError):
            raise
        except Exception as error:
            # The rules trust the log, so what makes no sense can trip them in any way.
            raise self._reader.refusal(_in_words(error, self._at[1]), self._at[0]) from error

    def _go_through(self) -> None:
        before = ""
        for stream, items in groupby(self._reader, lambda item: getattr(item, "stream", None)):
            if stream is None:
                self._take(items)  # type: ignore[arg-type]
            else:
                self._stream(stream, decoded(stream, self._noted(items, before)))  # type: ignore[arg-type]
                before = stream
        self._at = self._reader.line, None
        for _, parent, child in self._ties:
            raise ValueError(
                f"run {parent!r} and its child {child!r} are not both in the export, or disagree"
            )
        for run in self._awards:
            raise ValueError(f"an auction has given out the task {run!r}, which the export lacks")
        self._named.finish()

    def _noted(self, records: Iterable[Record], before: str) -> Iterator[Record]:
        for record in records:
            self._at, self.first = (self._reader.line, record), min(self.first, record.position)
            require(record.stream > before, "its stream is out of order, or appears twice")
            page, bit = divmod(record.position, _PAGE)
            require(not self._positions[page] >> bit & 1, "another event has its position")
            self._positions[page] |= 1 << bit
            yield record
            self._named.artifacts.update(artifacts.named_by(record))

    def _take(self, files: Iterable[Content]) -> None:
        for file in files:
            self._at, self.files = (self._reader.line, None), self.files + 1
            self._named.take(file)

    def _stream(self, stream: str, events: Decoded) -> None:
        if stream.startswith(envelope.RUN_PREFIX):
            self._run(events)
        elif stream.startswith(envelope.PLAN_PREFIX):
            graph = plan(events)
            self._graphs[graph.digest] = graph
        elif stream.startswith(envelope.DECISION_PREFIX):
            award = decision(events).award
            self._awards.update([award.run] if award else ())
        elif stream.startswith(envelope.MARKER_PREFIX):
            marker(events)
        else:
            self._register(events)

    def _register(self, events: Decoded) -> None:
        for record, event in events:
            if isinstance(event, ArchiveWritten):
                self._named.listed(record, event)
        if isinstance(event, TriggerSet):
            self._graph(event.plan)
        projector.register_row(record.stream, record.version, event, record.at_us)

    def _run(self, events: Decoded) -> None:
        state = run(events, self._graph, self._named.compacted).state
        root = state.lineage.root if state.lineage else state.id
        self._ties ^= {(root, state.id, child) for child in state.children}
        if state.lineage:
            self._ties ^= {(root, state.lineage.parent, state.id)}
        if len(state.tasks) == 1:
            self._awards.discard(state.id)

    def _graph(self, digest: str) -> Graph:
        require(digest in self._graphs, "the export lacks its plan")
        return self._graphs[digest]


def _in_words(error: Exception, record: Record | None) -> str:
    is_worded = isinstance(error, OrchestratorError) or type(error) is ValueError
    why = str(error) if is_worded and not isinstance(error.__cause__, LookupError) else OUT_OF_PLACE
    if why.startswith("Event "):
        return why
    what = f"Event {record.version} of {record.stream!r:.600} ({record.type:.80})" if record else "It"
    return f"{what} cannot be taken in: {why.rstrip('.')}."
