"""This module checks a whole export before it is imported, without using a database.

The engine trusts the events in its log, so an import must refuse any event that the engine could not have
written. Each stream is replayed. The check for each event of a run lies beside that event's rule, in `rules`.
This module adds the bounds of fields, the other kinds of stream, and the checks between streams and files.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter
from hashlib import sha256
from itertools import groupby
from operator import attrgetter
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from orchestrator.coordination.decisions import vote
from orchestrator.coordination.decisions.rules import can_withdraw, follow_up_decision
from orchestrator.coordination.decisions.state import DecisionState, evolve, opened
from orchestrator.coordination.decisions.status import status_of
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.durations import MAX_SECONDS, to_us
from orchestrator.engine import projector
from orchestrator.engine.run_stream import Stream, apply_record
from orchestrator.errors import OrchestratorError
from orchestrator.events import decisions, envelope, facts_and_markers, hash_chain, types
from orchestrator.events.decisions import DecisionOpening
from orchestrator.events.decoding import decode, from_newer_release
from orchestrator.events.entities import BurstStarted
from orchestrator.events.envelope import Record
from orchestrator.events.facts_and_markers import TriggerSet
from orchestrator.events.snapshots import ArchiveWritten, RunSnapshot
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_AMOUNT, MAX_CHILD_DEPTH, MAX_COUNT, MAX_POSITION, MAX_PRIORITY, check_name
from orchestrator.maintenance.entity_checks import EntityChecker
from orchestrator.maintenance.export_file import BadExport, ExportedFile, ExportReader
from orchestrator.maintenance.projection_check import rows_of_run
from orchestrator.maintenance.run_tree_checks import RunTreeChecker
from orchestrator.queries.saga_plans import Graphs
from orchestrator.rules import state_machine
from orchestrator.rules.graph import Graph
from orchestrator.saga.compiler import graph_of
from orchestrator.store import artifacts as store_artifacts
from orchestrator.store.archive import records_in

Decoded = Iterable[tuple[Record, Payload]]

# For each kind of stream: how the names of its event types begin. For runs and decisions, the replay
# refuses the types that do not belong.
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
    envelope.ENTITY_PREFIX: "EntityCall",
    envelope.DEBOUNCE_PREFIX: "BurstStarted",
}
_DOES_NOT_FOLLOW = "it does not follow from the events before it"
# The positions that are in use are kept as bit masks, each of this many bits.
_POSITIONS_PER_MASK = 1_024

# These fields hold users' own text and numbers, as does every field whose type contains `Any`. Such values
# reach the tables only as JSON, so they need no bounds.
_USER_FIELDS = {
    *("error", "reason", "why", "default", "proposal", "tie_voter"),
    *("cost", "offers", "require", "score", "text", "refusal"),
}
# The types of events set no bounds on numbers, because the engine never exceeds these.
_TIME, _POSITION = (0, 2**57), (1, 2**47)
# A child run adds its steps' priorities to its parent's priority.
_MAX_TOTAL_PRIORITY = (MAX_CHILD_DEPTH + 2) * MAX_PRIORITY
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("ended_us", "last_us", "stop_us", "aged_from_us", "deadline_us"), _TIME),
    # A token may expire as late as the year 9998.
    "expires_us": (0, to_us(datetime(9999, 1, 2, tzinfo=UTC))),
    **dict.fromkeys(("first", "last", "watermark"), _POSITION),
    **dict.fromkeys(("concurrency", "per_key", "max_attempts", "index", "depth"), (0, MAX_COUNT)),
    "took_us": (-_TIME[1], _TIME[1]),
    "priority": (-_MAX_TOTAL_PRIORITY, _MAX_TOTAL_PRIORITY),
    **dict.fromkeys(("amounts", "budget"), (0, MAX_AMOUNT)),
    "spent": (0, MAX_AMOUNT * MAX_COUNT),
    "spacing": (1e-300, MAX_SECONDS),
    "voters": (5e-324, 1e300),
}
# Any other float is a number of seconds. A bulk retry may add up many delays, and a decision's round that
# starts late has a negative time left.
_DEFAULT_RANGES = {int: (-MAX_COUNT, MAX_COUNT), float: (-10 * MAX_SECONDS, 10 * MAX_SECONDS)}


class ExportChecker:
    """An export checker reads an export once, and checks its streams, its files and the links between them.

    After `run()`, `first` is the lowest log position in the export, and `files` is its number of files.
    """

    def __init__(self, reader: ExportReader) -> None:
        self.first, self.files = MAX_POSITION, 0
        self._reader = reader
        # The line that is being checked, and its event if it has one.
        self._current: tuple[int, Record | None] = 1, None
        self._graphs: dict[str, Graph] = {}
        self._file_checker = _FileChecker(self._graph)
        # One bit for each position that an event has.
        self._positions = defaultdict[int, int](int)
        # The standalone tasks that auctions have awarded, and that the export has not shown yet.
        self._awarded_runs: set[str] = set()
        # The latest run of each debounced key, until the export has shown it.
        self._debounced_runs: set[str] = set()
        self._entity_checker = EntityChecker()
        self._tree_checker = RunTreeChecker()

    def run(self) -> None:
        """Checks the export, and raises `BadExport` with the first line that is invalid."""
        try:
            self._check_all()
        except (BadExport, MemoryError):
            raise
        except Exception as error:
            # The rules trust their events, so an invalid event can make them raise any error.
            raise self._reader.refusal(_describe(error, self._current[1]), self._current[0]) from error

    def _check_all(self) -> None:
        previous_stream = ""
        for stream, items in groupby(self._reader, lambda item: getattr(item, "stream", None)):
            if stream is None:
                self._check_files(items)  # type: ignore[arg-type]
            else:
                self._check_stream(stream, _decode_all(stream, self._track(items, previous_stream)))  # type: ignore[arg-type]
                previous_stream = stream
        self._current = self._reader.line, None
        self._tree_checker.finish()
        for run in self._debounced_runs:
            raise ValueError(f"a debounced start has begun the run {run!r}, which the export lacks")
        self._entity_checker.finish()
        for run in self._awarded_runs:
            raise ValueError(f"an auction has given out the task {run!r}, which the export lacks")
        self._file_checker.finish()

    def _track(self, records: Iterable[Record], previous_stream: str) -> Iterator[Record]:
        """Yields one exported stream's events, checks their order, and notes the files that they refer to."""
        for record in records:
            self._current, self.first = (self._reader.line, record), min(self.first, record.position)
            _require(record.stream > previous_stream, "its stream is out of order, or appears twice")
            mask, bit = divmod(record.position, _POSITIONS_PER_MASK)
            _require(not self._positions[mask] >> bit & 1, "another event has its position")
            self._positions[mask] |= 1 << bit
            yield record
            self._file_checker.artifacts.update(store_artifacts.named_by(record))

    def _check_files(self, files: Iterable[ExportedFile]) -> None:
        for file in files:
            self._current, self.files = (self._reader.line, None), self.files + 1
            self._file_checker.check_file(file)

    def _check_stream(self, stream: str, events: Decoded) -> None:
        if stream.startswith(envelope.RUN_PREFIX):
            self._check_run(events)
        elif stream.startswith(envelope.PLAN_PREFIX):
            graph = _replay_plan(events)
            self._graphs[graph.digest] = graph
        elif stream.startswith(envelope.DECISION_PREFIX):
            award = _replay_decision(events).award
            self._awarded_runs.update([award.run] if award else ())
        elif stream.startswith(envelope.MARKER_PREFIX):
            _replay_marker(events)
        elif stream.startswith(envelope.ENTITY_PREFIX):
            self._entity_checker.check_entity(stream, events)
        else:
            self._check_register(events)

    def _check_register(self, events: Decoded) -> None:
        """Checks an exported stream whose latest event is its whole state, such as a queue or a schedule.

        The check is that a projection row can be computed from that event.
        """
        for record, event in events:
            if isinstance(event, ArchiveWritten):
                self._file_checker.expect_archive_file(record, event)
        if isinstance(event, TriggerSet):
            self._graph(event.plan)
        elif isinstance(event, BurstStarted):
            self._debounced_runs.add(event.run)
        projector.register_row(record.stream, record.version, event, record.at_us)

    def _check_run(self, events: Decoded) -> None:
        def noting_relatives() -> Decoded:
            for number, (record, event) in enumerate(events, 1):
                self._tree_checker.add_event(record.stream.removeprefix(envelope.RUN_PREFIX), event, number)
                yield record, event

        state = _replay_run(noting_relatives(), self._graph, self._file_checker.expect_compacted_run).state
        self._tree_checker.end_run(state)
        self._debounced_runs.discard(state.id)
        self._entity_checker.check_run(state)
        if len(state.tasks) == 1:
            self._awarded_runs.discard(state.id)

    def _graph(self, digest: str) -> Graph:
        _require(digest in self._graphs, "the export lacks its plan")
        return self._graphs[digest]


def _describe(error: Exception, record: Record | None) -> str:
    """Returns the message that tells the user why an event, or the export as a whole, was refused."""
    has_message = isinstance(error, OrchestratorError) or type(error) is ValueError
    why = str(error) if has_message and not isinstance(error.__cause__, LookupError) else _DOES_NOT_FOLLOW
    if why.startswith("Event "):
        return why
    what = f"Event {record.version} of {record.stream!r:.600} ({record.type:.80})" if record else "It"
    return f"{what} cannot be imported: {why.rstrip('.')}."


class _FileChecker:
    """A file checker checks that an export has the files that its events name, with the right contents."""

    def __init__(self, graphs: Graphs) -> None:
        # The artifacts that events name, and that the export has not shown yet.
        self.artifacts: set[str] = set()
        self._graphs = graphs
        # The archive files that events list, and that the export has not shown yet.
        self._listed: dict[str, ArchiveWritten] = {}
        self._watermark = 0
        # By the name of an archive file: Python hashes of the events and runs that the file must contain.
        # There may be millions, so they are kept in arrays.
        self._expected_contents: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._has_files = False

    def expect_archive_file(self, record: Record, file: ArchiveWritten) -> None:
        """Checks an exported `ArchiveWritten` event, and notes that its archive file is to be expected."""
        _require(
            file.first <= file.last <= file.watermark < record.position, "its positions are out of order"
        )
        _require(file.archive not in self._listed, "its file is listed twice")
        _require(file.watermark >= self._watermark, "its watermark goes back")
        self._listed[file.archive], self._watermark = file, file.watermark

    def expect_compacted_run(
        self, stream: Stream, before: Record, record: Record, snapshot: RunSnapshot
    ) -> None:
        """Notes what an exported archive file must contain in order to agree with a run's snapshot.

        `stream` is the run, replayed up to the snapshot. `before` is the run's last exported event before the
        snapshot.
        """
        _require(snapshot.archive in self._listed, "its archive file is not listed")
        _require(
            self._listed[snapshot.archive].last < record.position,
            "the snapshot's position is before the last event of its archive file",
        )
        self._expected_contents[snapshot.archive].extend(
            (hash(before), _run_fingerprint(stream, snapshot.hash))
        )

    def check_file(self, file: ExportedFile) -> None:
        """Checks one exported file. The runs in an archive file must agree with their snapshots."""
        name, self._has_files = sha256(file.content).hexdigest(), True
        if file.kind == "artifacts":
            self.artifacts.discard(name)
            return
        _require(name in self._listed, "no event lists it")
        listed, records = self._listed.pop(name), list(records_in(name, file.content))
        _require(
            (records[0].position, records[-1].position) == (listed.first, listed.last),
            "the archive file's first and last positions differ from those in its ArchiveWritten event",
        )
        found, by_stream = set(map(hash, records)), attrgetter("stream")
        for stream_id, of_stream in groupby(sorted(records, key=by_stream), by_stream):
            stream = _replay_run(_decode_all(stream_id, hash_chain.checked(of_stream)), self._graphs)
            found.add(_run_fingerprint(stream, stream.hash.hex()))
        _require(
            found.issuperset(self._expected_contents.pop(name, ())),
            "a run's snapshot does not match its events in this archive file",
        )

    def finish(self) -> None:
        """Raises `ValueError` if the export has some of its files, but not all of them."""
        for name in (*self._listed, *self.artifacts) if self._has_files else ():
            raise ValueError(f"it lacks the file {name}")


def _run_fingerprint(stream: Stream, last_hash: str) -> int:
    """Returns a hash of a run's projection rows and of its last event before any snapshot.

    The hash is the same whether the run was replayed from its archived events or restored from its snapshot.
    """
    rows = rows_of_run(
        stream.id, stream.origin, 0, replace(stream.state, compacted_version=0, readable_from=0)
    )
    return hash((last_hash, *map(tuple, rows.values())))


def _require(condition: object, otherwise: str = _DOES_NOT_FOLLOW) -> None:
    if not condition:
        raise ValueError(otherwise)


def _check_bounds(model: BaseModel) -> None:
    """Raises `ValueError` if an event has a number out of range, or a NUL character in a name."""
    values = model.__dict__
    for name in model.__pydantic_fields_set__ - _unbounded_fields(type(model)):
        _check_value(name, values[name])


@cache
def _unbounded_fields(model: type[BaseModel]) -> set[str]:
    return _USER_FIELDS | {name for name, field in model.model_fields.items() if _has_any(field.annotation)}


def _has_any(annotation: object) -> bool:
    return annotation is Any or any(map(_has_any, get_args(annotation)))


def _check_value(name: str, value: Any) -> None:
    kind = type(value)
    if kind is str:
        if "\0" in value:
            raise ValueError(f"its {name} holds a NUL character")
    elif kind is int or kind is float:
        low, high = _RANGES.get(name) or _DEFAULT_RANGES[kind]
        if not low <= value <= high:
            raise ValueError(f"its {name} is out of range")
    elif kind is list or kind is tuple or kind is dict:
        for part in (*value, *value.values()) if kind is dict else value:
            _check_value(name, part)
    elif kind is not bool and value is not None:
        _check_bounds(value)


def _decode_all(stream: str, records: Iterable[Record]) -> Iterator[tuple[Record, Payload]]:
    """Decodes a stream's events, and makes the checks that need no other event."""
    kind, colon, name = stream.partition(":")
    name_prefix = (
        "ArchiveWritten" if stream == envelope.ARCHIVE_STREAM else EVENT_NAME_PREFIXES.get(kind + colon)
    )
    for record in records:
        if name_prefix is None:
            raise from_newer_release("its kind of stream")
        check_name(name, "its stream's name")
        event = decode(record, whole=True)
        _require(record.type.startswith(name_prefix), "it does not belong in this kind of stream")
        _require("\0" not in record.actor, "its actor holds a NUL character")
        _require((record.cause or 0) < record.version, "its cause does not come before it")
        if "NaN" in record.data or "Infinity" in record.data:
            from_json(record.data, allow_inf_nan=False)
        _check_bounds(event)
        if isinstance(event, types.WaitStarted) and event.question is not None:
            _check_answer_schema(to_json(event.question.answer_schema))
        yield record, event


@lru_cache(maxsize=64)
def _check_answer_schema(schema: bytes) -> None:
    """Raises `ValueError` unless answers can be checked against a question's JSON Schema."""
    # This library is slow to import, and only questions need it.
    from jsonschema import Draft202012Validator

    meta = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    _require(meta.is_valid(from_json(schema)), "its answer_schema is not a valid JSON Schema")


def _replay_plan(events: Decoded) -> Graph:
    """Checks the exported stream that records a saga's plan, and returns the graph of the plan's steps."""
    (record, event), *more = events
    _require(not more)
    assert isinstance(event, types.PlanRecorded)
    steps, names = event.plan.steps, {step.name for step in event.plan.steps}
    _require(len(names) == len(steps) > 0, "it has no steps, or two of one name")
    _require(all(names.issuperset(step.after) for step in steps), "a step comes after one that it lacks")
    graph = graph_of(event.plan)
    _require(record.stream == envelope.PLAN_PREFIX + graph.digest, "the plan is not named by its hash")
    try:
        TopologicalSorter({step.name: step.after for step in steps}).prepare()
    except CycleError:
        raise ValueError("its steps form a cycle") from None
    return graph


def _replay_run(
    events: Decoded,
    graphs: Graphs,
    at_gap: Callable[[Stream, Record, Record, RunSnapshot], None] | None = None,
) -> Stream:
    """Replays a run, and raises an error at the first event that cannot follow the events before it.

    The callback `at_gap` is called for each snapshot that replaces archived events. It gets the stream, the
    event before the snapshot, and the snapshot's record and payload.
    """
    stream: Stream | None = None
    before: Record | None = None
    for record, event in events:
        _require(
            state_machine.can_follow(stream.state, event) if stream else isinstance(event, types.RunStarted)
        )
        stream = apply_record(graphs, stream, record)
        if at_gap and before and record.version > before.version + 1 and isinstance(event, RunSnapshot):
            at_gap(stream, before, record, event)
        before = record
    assert stream is not None
    _require(
        state_machine.is_at_commit_boundary(stream.state, record.at_us),
        "the events that follow from it are missing",
    )
    return stream


def _replay_decision(events: Decoded) -> DecisionState:
    state: DecisionState | None = None
    for record, event in events:
        if state is None:
            _require(isinstance(event, DecisionOpening))
            state = opened(record.stream.removeprefix(envelope.DECISION_PREFIX), event, record.at_us)  # type: ignore[arg-type]
        else:
            _require(_can_follow_in_decision(state, event))
            evolve(state, event, record.at_us)
    assert state is not None
    # Showing and closing the decision raises if a bid has text for a number. Left until after the import,
    # that error would stop the timers of every worker.
    status_of(state)
    follow_up_decision(state, state.deadline_us)
    return state


def _can_follow_in_decision(state: DecisionState, event: Payload) -> bool:
    """Returns whether an imported event can be the next event of a vote, a consensus or an auction."""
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


def _replay_marker(events: Decoded) -> None:
    state = marker_rules.MarkerState("", 0, {})
    for record, event in events:
        assert isinstance(event, marker_rules.MarkerEvent)
        if isinstance(event, facts_and_markers.MarkerClaimed):
            earlier = state.claims.get(event.agent)
            _require(event.sequence == (earlier.sequence if earlier else record.version))
        state = marker_rules.evolve(state, event, record.at_us)
