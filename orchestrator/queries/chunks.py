"""This module reads the events of runs' output streams, and works out what a reader has yet to be told.

A reader's *cursor* says all that is needed about it: it has the chunks before one place in the run's events,
as the stream stood at one version. So any process can go on from where another stopped.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import bindparam, case, select

from orchestrator.errors import InvalidInput, short_repr
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import Record
from orchestrator.events.types import ChunksRetracted, ChunksWritten
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, constant
from orchestrator.store.tables import EVENTS

WRITTEN, RETRACTED = ChunksWritten.__name__, ChunksRetracted.__name__
# The events after which a reader must look at the run again.
RELEVANT = frozenset({WRITTEN, RETRACTED, "RunEnded", "RunSnapshot"})

_CURSOR = re.compile(r"([0-9]{1,9})-([0-9]{1,9})-([0-9]{1,9})")
# The data of other events may be large, and is left out.
_is_needed = EVENTS.c.type.in_([constant(each) for each in sorted(RELEVANT)])
_data = case((_is_needed, EVENTS.c.data), else_=constant("")).label("data")
_AFTER = Query(
    Record,
    select(*(_data if column.name == "data" else column for column in EVENTS.c))
    .where(EVENTS.c.stream == bindparam("stream"), EVENTS.c.version > bindparam("after"))
    .order_by(EVENTS.c.version),
)


@dataclass(frozen=True, slots=True)
class Chunk:
    """A `Chunk` is one value from a run's output stream.

    First drop the last `retracted` chunks that you have, since their attempt failed, and then add `value`.
    If a run ends with chunks still to drop, its last `Chunk` has only those: its value is "" if they were
    text, and None otherwise. To resume after this chunk, pass `cursor` as `after`.
    """

    value: Any
    cursor: str
    retracted: int = 0


class Cursor(NamedTuple):
    """A cursor's reader has the chunks before the index `offset` of the event `version`, as of `seen`."""

    seen: int = 0
    version: int = 1
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.seen}-{self.version}-{self.offset}"


class StreamPage(NamedTuple):
    """A `StreamPage` is what has changed in a stream since a cursor.

    The reader drops its last chunks, whose values are in `dropped`, and is then at `after_drop`. Next it adds
    `chunks`, and is then at `cursor`. `has_ended` says that the run has ended, so nothing follows.
    """

    dropped: Sequence[Any]
    after_drop: Cursor
    chunks: Sequence[Chunk]
    cursor: Cursor
    has_ended: bool = False


@dataclass(slots=True)
class _Entry:
    """An `_Entry` is one chunk in the log. `place` is its event's version and its index in that event."""

    place: tuple[int, int]
    value: Any
    # The version of the event that retracted it, or 0.
    retracted_at: int = 0


def parse_cursor(text: object) -> Cursor:
    """Returns the cursor that a caller has given as `after`. None is the beginning of the stream."""
    if text is None:
        return Cursor()
    if isinstance(text, str) and (match := _CURSOR.fullmatch(text)):
        cursor = Cursor(*map(int, match.groups()))
        if 1 <= cursor.version <= cursor.seen + 1:
            return cursor
    raise InvalidInput(f"after must be the `cursor` of a chunk, exactly as it was, not {short_repr(text)}.")


def events_after(connection: Connection, places: Iterable[tuple[str, int]]) -> list[list[Record]]:
    """Returns the events after a version of each of these runs, in one round trip. Most have no data."""
    results = [connection.send(_AFTER, stream=stream, after=after) for stream, after in places]
    connection.wait()
    return [list(map(_AFTER.make_row, rows)) for rows in results]


def page_after(
    cursor: Cursor, name: str, records: Sequence[Record], read_from: Callable[[int], Sequence[Record]]
) -> StreamPage:
    """Returns what has changed in the stream `name`, given the run's events from the cursor's version on.

    If some of the reader's chunks have been retracted, `read_from` gives the events from an earlier version.
    """
    place, events = cursor[1:], _events_of(name, records)
    retracted = [event.since for at, event in events if type(event) is ChunksRetracted and at > cursor.seen]
    if (first := min(retracted, default=cursor.version)) < cursor.version:
        events = _events_of(name, [each for each in read_from(first) if each.version <= records[-1].version])
    entries, seen = _entries_of(events), max(cursor.seen, records[-1].version if records else 0)
    held = [each for each in entries if each.place < place and not 0 < each.retracted_at <= cursor.seen]
    # The chunks of several steps may alternate, so those after a retracted one are dropped and sent again.
    dropped = held[next((index for index, each in enumerate(held) if each.retracted_at), len(held)) :]
    place = dropped[0].place if dropped else place
    chunks = [
        Chunk(each.value, f"{seen}-{each.place[0]}-{each.place[1] + 1}")
        for each in entries
        if each.place >= place and not each.retracted_at
    ]
    return StreamPage([each.value for each in dropped], Cursor(seen, *place), chunks, Cursor(seen, seen + 1))


def _events_of(name: str, records: Iterable[Record]) -> list[tuple[int, ChunksWritten | ChunksRetracted]]:
    decoded: list[tuple[int, Any]] = [
        (each.version, decode(each)) for each in records if each.type in (WRITTEN, RETRACTED)
    ]
    return [each for each in decoded if each[1].name == name]


def _entries_of(events: Iterable[tuple[int, ChunksWritten | ChunksRetracted]]) -> list[_Entry]:
    entries, by_writer = [], dict[tuple[int, str], list[_Entry]]()
    for version, event in events:
        own = by_writer.setdefault((event.task, event.within), [])
        if isinstance(event, ChunksWritten):
            new = [_Entry((version, index), value) for index, value in enumerate(event.values)]
            own += new
            entries += new
        else:
            while own and own[-1].place >= (event.since, event.offset):
                own.pop().retracted_at = version
    return entries
