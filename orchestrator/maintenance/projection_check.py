"""Replays the log a few streams at a time, and compares each with its projections.

A stream and its rows change in one commit, so each batch is a short read of its own, beside any live work.

MERGED: The rows that a stream's events call for.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from sqlalchemy import Table

from orchestrator.coordination.decisions.queries import unfold
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.engine import projector
from orchestrator.engine.runs import replayed
from orchestrator.errors import InvalidInput
from orchestrator.events import envelope
from orchestrator.events.catalog import Unreadable, decode, from_newer_release, misplaced
from orchestrator.events.envelope import Record
from orchestrator.events.facts import MarkerClaimed, MarkerExpired, MarkerReleased
from orchestrator.events.hash_chain import BrokenChain, checked
from orchestrator.limits import MAX_POSITION
from orchestrator.queries import rows as row_queries
from orchestrator.queries.plans import Plans
from orchestrator.rules.state import RunState
from orchestrator.store import log, log_scans
from orchestrator.store.connection import Connection, Row
from orchestrator.store.tables import DECISIONS, LABEL_PAIRS, LABELS, REGISTERS, RUNS, STAKES, TASKS

Rows = dict[Table, list[Row]]

_REGISTERS = (
    *(envelope.BREAKER_PREFIX, envelope.SCHEDULE_PREFIX, envelope.QUEUE_PREFIX, envelope.WORKER_PREFIX),
    *(envelope.FACT_PREFIX, envelope.TYPE_PREFIX, envelope.TRIGGER_PREFIX, envelope.TOKEN_PREFIX),
)


class ExpectedRows(NamedTuple):
    """`root` is the stream whose lock covers it. `expects_news`: a reminder for it may have been lost."""

    rows: Rows
    version: int
    root: str
    expects_news: bool = False
    ended_as: str | None = None


class RowDeriver:
    """For one transaction."""

    def __init__(self, connection: Connection, plans: Plans) -> None:
        self._connection = connection
        self._graphs = plans.through(connection)
        self._origins: dict[str, int] = {}

    def of(self, stream: str, records: Iterable[Record]) -> ExpectedRows:
        """It reads all of `records`, unless it raises `Unreadable`."""
        if stream.startswith(envelope.RUN_PREFIX):
            return self._run(records)
        if stream.startswith(envelope.DECISION_PREFIX):
            [(_, _, state)] = deque(unfold(records), maxlen=1)
            has_award = state.award is not None and not state.award.ended
            return ExpectedRows(
                {DECISIONS: [projector.decision_row(state)]}, state.version, stream, has_award
            )
        if stream.startswith(envelope.MARKER_PREFIX):
            return _marker(stream, records)
        [last] = deque(records, maxlen=1)
        if stream.startswith(_REGISTERS):
            return ExpectedRows({REGISTERS: [_register(last)]}, last.version, stream)
        if stream.startswith(envelope.PLAN_PREFIX) or stream == envelope.ARCHIVE_STREAM:
            return ExpectedRows({}, last.version, stream)
        raise from_newer_release(f"The stream {stream!r}")

    def _run(self, records: Iterable[Record]) -> ExpectedRows:
        stream = replayed(self._graphs, records)
        state = stream.state
        place = stream.origin if stream.root == stream.id else self._origin(stream.root, stream.id)
        waits = any(task.wait and task.wait.topic is not None for task in state.open.values())
        ended_as = None if state.ended_us is None else state.outcome
        return ExpectedRows(
            rows_of_run(stream.id, stream.origin, place, state), state.version, stream.root, waits, ended_as
        )

    def _origin(self, root: str, child: str) -> int:
        if root not in self._origins:
            if not (first := log.of_stream(self._connection, root, limit=1)):
                raise Unreadable(f"The log has {child!r}, but not its root, {root!r}.")
            self._origins[root] = first[0].position
        return self._origins[root]


def rows_of_run(stream: str, origin: int, place: int, state: RunState) -> Rows:
    return {
        RUNS: [projector.run_row(stream, origin, state)],
        TASKS: [projector.task_row(stream, place, state, task) for task in state.tasks.values()],
        LABELS: projector.label_rows(stream, origin, state),
        LABEL_PAIRS: projector.label_pair_rows(stream, origin, state),
    }


def _register(last: Record) -> Row:
    try:
        return projector.register_row(last.stream, last.version, decode(last, whole=True), last.at_us)
    except InvalidInput as error:
        raise Unreadable(f"The next time of {last.stream!r} cannot be found here. {error}") from error


def _marker(stream: str, records: Iterable[Record]) -> ExpectedRows:
    state = marker_rules.MarkerState(stream.removeprefix(envelope.MARKER_PREFIX), 0, {})
    for record in records:
        event = decode(record, whole=True)
        if not (
            isinstance(event, MarkerClaimed)
            or (isinstance(event, MarkerReleased | MarkerExpired) and event.agent in state.stakes)
        ):
            raise misplaced(record)
        state = marker_rules.evolve(state, event, record.at_us)
    return ExpectedRows(
        {STAKES: [(stream, *stake) for stake in state.stakes.values()]}, state.version, stream
    )


MAX_LISTED = 20
LACKS = "lacks a row"


@dataclass(frozen=True, slots=True)
class Fault:
    """Something that is wrong with the record. For a bad event, `version` and `position` say which."""

    kind: Literal["event", "projection", "archive", "artifact", "digest"]
    detail: str
    stream: str | None = None
    version: int | None = None
    position: int | None = None


class FaultList:
    """Counts them all, and keeps the first: bad events in the log's order, and then the rest."""

    def __init__(self) -> None:
        self.count = 0
        self.first: list[Fault] = []

    def add(self, *faults: Fault) -> None:
        self.count += len(faults)
        in_order = sorted([*self.first, *faults], key=lambda each: (each.kind != "event", _place(each)))
        self.first = in_order[:MAX_LISTED]


@dataclass(slots=True)
class CheckedBatch:
    """`last` is its last stream, unless it is the log's. `wrong` says what is amiss in whose rows."""

    last: str | None
    events: int = 0
    streams: int = 0
    derived: dict[str, ExpectedRows] = field(default_factory=dict)
    damaged: list[Fault] = field(default_factory=list)
    wrong: dict[str, str] = field(default_factory=dict)


def compare(
    connection: Connection,
    plans: Plans,
    after: str,
    watch: Callable[[Iterator[Record]], Iterator[Record]] = iter,
) -> CheckedBatch:
    """The next streams after this one. Each one's sound events pass through `watch`."""
    records, last = log_scans.next_streams(connection, after)
    batch, deriver = CheckedBatch(last), RowDeriver(connection, plans)
    for stream, own in groupby(records, attrgetter("stream")):
        batch.streams += 1
        try:
            if type(stream) is not str:
                raise Unreadable(f"The name of the stream {stream!r} is not text: it has been edited.")
            derived = batch.derived[stream] = deriver.of(stream, watch(checked(own)))
            batch.events += derived.version
        except Unreadable as error:
            batch.damaged.append(fault_of(error, str(stream)))
    damaged = {fault.stream for fault in batch.damaged}
    for table, rows in row_queries.between(connection, after, last).items():
        if not rows:
            lacking = (stream for stream, each in batch.derived.items() if each.rows.get(table))
            batch.wrong = dict.fromkeys(lacking, f"{table.name} {LACKS}") | batch.wrong
        elif rows != (wanted := [row for each in batch.derived.values() for row in each.rows.get(table, ())]):
            for stream, what in _differences(table, set(wanted), set(rows), damaged).items():
                if batch.wrong.get(stream, LACKS).endswith(LACKS):
                    batch.wrong[stream] = what
    return batch


def fault_of(error: Unreadable, stream: str) -> Fault:
    if isinstance(error, BrokenChain):
        return Fault("event", str(error), stream, error.version, error.record.position)
    return Fault("event", str(error) if repr(stream) in str(error) else f"{stream!r}: {error}", stream)


def _differences(
    table: Table, wanted: set[Row], found: set[Row], ignored: Iterable[str | None]
) -> dict[str, str]:
    columns, name = table.c.keys(), table.name
    keys, at = [columns.index(column.name) for column in table.primary_key], columns.index("stream")
    stray = {tuple(row[key] for key in keys): row for row in found - wanted}
    said = {row[at]: f"{name} has a row that no event calls for" for row in stray.values()}
    for row in wanted - found:
        if other := stray.get(tuple(row[key] for key in keys)):
            column, right, wrong = next(
                each for each in zip(columns, row, other, strict=True) if each[1] != each[2]
            )
            said[row[at]] = f"{name} has {column} {wrong!r:.80}, where the events give {right!r:.80}"
        else:
            said.setdefault(row[at], f"{name} {LACKS}")
    return {stream: said[stream] for stream in sorted(said.keys() - ignored, key=str)}


def _place(fault: Fault) -> int:
    return MAX_POSITION if fault.position is None else fault.position
