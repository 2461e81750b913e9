"""Replays the log a few streams at a time, and compares each with its projections.

A stream and its rows change in one commit, so each batch is a short read of its own, beside any live work.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Literal

from sqlalchemy import Table

from orchestrator.events.envelope import Record
from orchestrator.events.upcasting import Unreadable
from orchestrator.forensics.auditing.deriving import Derived, Deriver
from orchestrator.forensics.chains import Broken, checked
from orchestrator.limits import MAX_POSITION
from orchestrator.projections import stored
from orchestrator.projections.plans import Plans
from orchestrator.store import scans
from orchestrator.store.connection import Connection, Row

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


class Faults:
    """Counts them all, and keeps the first: bad events in the log's order, and then the rest."""

    def __init__(self) -> None:
        self.count = 0
        self.first: list[Fault] = []

    def add(self, *faults: Fault) -> None:
        self.count += len(faults)
        in_order = sorted([*self.first, *faults], key=lambda each: (each.kind != "event", _place(each)))
        self.first = in_order[:MAX_LISTED]


@dataclass(slots=True)
class Batch:
    """`last` is its last stream, unless it is the log's. `wrong` says what is amiss in whose rows."""

    last: str | None
    events: int = 0
    streams: int = 0
    derived: dict[str, Derived] = field(default_factory=dict)
    damaged: list[Fault] = field(default_factory=list)
    wrong: dict[str, str] = field(default_factory=dict)


def compare(
    connection: Connection,
    plans: Plans,
    after: str,
    watch: Callable[[Iterator[Record]], Iterator[Record]] = iter,
) -> Batch:
    """The next streams after this one. Each one's sound events pass through `watch`."""
    records, last = scans.next_streams(connection, after)
    batch, deriver = Batch(last), Deriver(connection, plans)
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
    for table, rows in stored.between(connection, after, last).items():
        if not rows:
            lacking = (stream for stream, each in batch.derived.items() if each.rows.get(table))
            batch.wrong = dict.fromkeys(lacking, f"{table.name} {LACKS}") | batch.wrong
        elif rows != (wanted := [row for each in batch.derived.values() for row in each.rows.get(table, ())]):
            for stream, what in _differences(table, set(wanted), set(rows), damaged).items():
                if batch.wrong.get(stream, LACKS).endswith(LACKS):
                    batch.wrong[stream] = what
    return batch


def fault_of(error: Unreadable, stream: str) -> Fault:
    if isinstance(error, Broken):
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
