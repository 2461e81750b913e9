"""This module replays the log a few streams at a time, and compares each stream with its projections.

Both `verify` and `rebuild` use it. A stream and its rows change in the same commit, so each batch can be a
short read transaction of its own while other processes keep writing.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from sqlalchemy import Table, bindparam, select

from orchestrator.coordination.decisions.queries import replay
from orchestrator.coordination.decisions.writes import decision_row
from orchestrator.coordination.entities.queries import queue_of
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.engine import projector
from orchestrator.engine.run_stream import replay_records
from orchestrator.errors import InvalidInput
from orchestrator.events import envelope
from orchestrator.events.decoding import Unreadable, decode, from_newer_release, misplaced
from orchestrator.events.envelope import Record
from orchestrator.events.facts_and_markers import MarkerClaimed, MarkerExpired, MarkerReleased
from orchestrator.events.hash_chain import BrokenChain, checked
from orchestrator.limits import MAX_POSITION
from orchestrator.queries.non_run_streams import head_of
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.entity_turns import is_due_to_queue
from orchestrator.rules.state import RunState
from orchestrator.store import log, log_scans
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import Statement, indexed
from orchestrator.store.tables import (
    DECISIONS,
    LABEL_PAIRS,
    LABELS,
    MARKER_CLAIMS,
    PUBLISHED,
    REGISTERS,
    RUNS,
    TASKS,
)

Rows = dict[Table, list[Row]]

# A result lists at most this many faults or changes.
MAX_LISTED = 20
# The description of a difference ends with these words if a row is missing, and is not wrong or stray.
LACKS_ROW = "lacks a row"

# The projections in which each row is derived from the events of one stream.
STREAM_TABLES = RUNS, TASKS, PUBLISHED, LABELS, LABEL_PAIRS, REGISTERS, DECISIONS, MARKER_CLAIMS
_REGISTER_PREFIXES = (
    *(envelope.BREAKER_PREFIX, envelope.SCHEDULE_PREFIX, envelope.QUEUE_PREFIX, envelope.WORKER_PREFIX),
    *(envelope.FACT_PREFIX, envelope.TYPE_PREFIX, envelope.TRIGGER_PREFIX, envelope.TOKEN_PREFIX),
    *(envelope.ENTITY_PREFIX, envelope.DEBOUNCE_PREFIX),
)


def _select_range_of_streams(table: Table) -> Statement:
    query = select(table)
    if table in (RUNS, LABELS, LABEL_PAIRS):
        query = indexed(query, table, "by_stream")
    return Statement(query.where(table.c.stream > bindparam("low"), table.c.stream <= bindparam("high")))


_SELECT_RANGE = {table: _select_range_of_streams(table) for table in STREAM_TABLES}


class ExpectedRows(NamedTuple):
    """This class holds the projection rows that replaying one stream up to `version` gives."""

    rows: Rows
    version: int
    # The stream whose lock covers this stream. For a child run, that is its root run.
    root: str
    # The stream waits for a change in another stream, so it may need an entry in the outbox.
    needs_outbox_entry: bool = False
    # For a run that has ended: its final status.
    ended_as: str | None = None


class RowDeriver:
    """A row deriver computes the projection rows of streams from their events, within one transaction."""

    def __init__(self, connection: Connection, plans: Plans) -> None:
        self._connection = connection
        self._graphs = plans.lookup_with_connection(connection)
        self._first_positions: dict[str, int] = {}

    def derive(self, stream: str, records: Iterable[Record]) -> ExpectedRows:
        """Returns the projection rows that a stream's events give.

        It consumes all of `records`, unless it raises `Unreadable`.
        """
        if stream.startswith(envelope.RUN_PREFIX):
            return self._derive_run(records)
        if stream.startswith(envelope.DECISION_PREFIX):
            [(_, _, state)] = deque(replay(records), maxlen=1)
            has_award = state.award is not None and not state.award.ended
            # An `on_escalation` hook may still be due. A run knows whether its own has been called.
            has_work = has_award or state.escalation is not None
            return ExpectedRows({DECISIONS: [decision_row(state)]}, state.version, stream, has_work)
        if stream.startswith(envelope.MARKER_PREFIX):
            return _derive_marker(stream, records)
        [last] = deque(records, maxlen=1)
        if stream.startswith(_REGISTER_PREFIXES):
            is_busy = stream.startswith(envelope.ENTITY_PREFIX) and bool(queue_of(head_of(last)).current)
            return ExpectedRows({REGISTERS: [_register_row(last)]}, last.version, stream, is_busy)
        if stream.startswith(envelope.PLAN_PREFIX) or stream == envelope.ARCHIVE_STREAM:
            return ExpectedRows({}, last.version, stream)
        raise from_newer_release(f"The stream {stream!r}")

    def _derive_run(self, records: Iterable[Record]) -> ExpectedRows:
        stream = replay_records(self._graphs, records)
        state = stream.state
        root_origin = (
            stream.origin if stream.root == stream.id else self._first_position(stream.root, stream.id)
        )
        awaits_topic = any(task.wait and task.wait.topic is not None for task in state.open.values())
        awaits_topic |= is_due_to_queue(state)
        ended_as = None if state.ended_us is None else state.outcome
        return ExpectedRows(
            rows_of_run(stream.id, stream.origin, root_origin, state),
            state.version,
            stream.root,
            awaits_topic,
            ended_as,
        )

    def _first_position(self, root: str, child: str) -> int:
        if root not in self._first_positions:
            if not (first := log.of_stream(self._connection, root, limit=1)):
                raise Unreadable(f"The log has {child!r}, but not its root, {root!r}.")
            self._first_positions[root] = first[0].position
        return self._first_positions[root]


def rows_of_run(stream: str, origin: int, root_origin: int, state: RunState) -> Rows:
    """Returns a run's projection rows.

    `origin` is the log position of the run's first event, and `root_origin` that of its topmost ancestor.
    """
    return {
        RUNS: [projector.run_row(stream, origin, state)],
        TASKS: [projector.task_row(stream, root_origin, state, task) for task in state.tasks.values()],
        PUBLISHED: projector.published_rows(stream, state.published),
        LABELS: projector.label_rows(stream, origin, state),
        LABEL_PAIRS: projector.label_pair_rows(stream, origin, state),
    }


def _register_row(last: Record) -> Row:
    try:
        return projector.register_row(last.stream, last.version, decode(last, whole=True), last.at_us)
    except InvalidInput as error:
        raise Unreadable(f"The next time of {last.stream!r} cannot be found here. {error}") from error


def _derive_marker(stream: str, records: Iterable[Record]) -> ExpectedRows:
    state = marker_rules.MarkerState(stream.removeprefix(envelope.MARKER_PREFIX), 0, {})
    for record in records:
        event = decode(record, whole=True)
        if not (
            isinstance(event, MarkerClaimed)
            or (isinstance(event, MarkerReleased | MarkerExpired) and event.agent in state.claims)
        ):
            raise misplaced(record)
        state = marker_rules.evolve(state, event, record.at_us)
    return ExpectedRows(
        {MARKER_CLAIMS: [(stream, *claim) for claim in state.claims.values()]}, state.version, stream
    )


@dataclass(frozen=True, slots=True)
class Fault:
    """A fault is one problem that `verify` or `rebuild` has found in the stored data.

    For a damaged event, `version` and `position` identify the event.
    """

    kind: Literal["event", "projection", "archive", "artifact", "digest"]
    detail: str
    stream: str | None = None
    version: int | None = None
    position: int | None = None


class FaultList:
    """A fault list counts all the problems found in stored data, and keeps the first few to show.

    Damaged events come first, in the order of the log.
    """

    def __init__(self) -> None:
        self.count = 0
        self.listed: list[Fault] = []

    def add(self, *faults: Fault) -> None:
        self.count += len(faults)
        in_order = sorted(
            [*self.listed, *faults], key=lambda each: (each.kind != "event", _position_of(each))
        )
        self.listed = in_order[:MAX_LISTED]


@dataclass(slots=True)
class CheckedBatch:
    """This class holds the result of comparing one batch of streams with their projections."""

    # The batch's last stream, or None if the batch reaches the end of the log.
    last: str | None
    events: int = 0
    streams: int = 0
    expected: dict[str, ExpectedRows] = field(default_factory=dict)
    # A fault for each stream whose events cannot be replayed.
    damaged: list[Fault] = field(default_factory=list)
    # For each stream whose stored rows differ from the expected rows: a description of one difference.
    wrong: dict[str, str] = field(default_factory=dict)


def compare_batch(
    connection: Connection,
    plans: Plans,
    after: str,
    watch: Callable[[Iterator[Record]], Iterator[Record]] = iter,
) -> CheckedBatch:
    """Replays the next few streams whose names sort after `after`, and compares them with their projections.

    Each stream's events pass through the callback `watch` once their hashes have been checked.
    """
    records, last = log_scans.next_streams(connection, after)
    batch, deriver = CheckedBatch(last), RowDeriver(connection, plans)
    for stream, of_stream in groupby(records, attrgetter("stream")):
        batch.streams += 1
        try:
            if type(stream) is not str:
                raise Unreadable(f"The name of the stream {stream!r} is not text: it has been edited.")
            expected = batch.expected[stream] = deriver.derive(stream, watch(checked(of_stream)))
            batch.events += expected.version
        except Unreadable as error:
            batch.damaged.append(fault_of(error, str(stream)))
    damaged = {fault.stream for fault in batch.damaged}
    for table, rows in _stored_rows(connection, after, last).items():
        if not rows:
            lacking = (stream for stream, each in batch.expected.items() if each.rows.get(table))
            batch.wrong = dict.fromkeys(lacking, f"{table.name} {LACKS_ROW}") | batch.wrong
        elif rows != (
            wanted := [row for each in batch.expected.values() for row in each.rows.get(table, ())]
        ):
            for stream, what in _differences(table, set(wanted), set(rows), damaged).items():
                if batch.wrong.get(stream, LACKS_ROW).endswith(LACKS_ROW):
                    batch.wrong[stream] = what
    return batch


def _stored_rows(connection: Connection, after: str, last: str | None) -> Rows:
    """Returns the stored rows of the streams whose names sort after `after`, up to and including `last`."""
    high = last or "\U0010ffff"
    rows = {table: connection.send(query, low=after, high=high) for table, query in _SELECT_RANGE.items()}
    connection.wait()
    return rows


def fault_of(error: Unreadable, stream: str) -> Fault:
    """Returns a `Fault` (a problem to report to the user) that says why a stream could not be read."""
    if isinstance(error, BrokenChain):
        return Fault("event", str(error), stream, error.version, error.record.position)
    return Fault("event", str(error) if repr(stream) in str(error) else f"{stream!r}: {error}", stream)


def _differences(
    table: Table, wanted: set[Row], found: set[Row], ignored: Iterable[str | None]
) -> dict[str, str]:
    """Compares a projection table's rows with the expected rows, and describes one difference per stream.

    The streams in `ignored` are left out.
    """
    columns, name = table.c.keys(), table.name
    keys, stream_at = [columns.index(column.name) for column in table.primary_key], columns.index("stream")
    stray = {tuple(row[key] for key in keys): row for row in found - wanted}
    descriptions = {row[stream_at]: f"{name} has a row that no event calls for" for row in stray.values()}
    for row in wanted - found:
        if other := stray.get(tuple(row[key] for key in keys)):
            cells = zip(columns, row, other, strict=True)
            column, right, wrong = next(
                (name, ours, theirs) for name, ours, theirs in cells if ours != theirs
            )
            descriptions[row[stream_at]] = (
                f"{name} has {column} {wrong!r:.80}, where the events give {right!r:.80}"
            )
        else:
            descriptions.setdefault(row[stream_at], f"{name} {LACKS_ROW}")
    return {stream: descriptions[stream] for stream in sorted(descriptions.keys() - ignored, key=str)}


def _position_of(fault: Fault) -> int:
    return MAX_POSITION if fault.position is None else fault.position
