"""This module reads long ranges of the event log a page at a time, so that memory stays bounded.

A scan goes either stream by stream, or in the order of the events' positions.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import Integer, Select, Text, bindparam, case, func, select, tuple_

from orchestrator.events.envelope import Record
from orchestrator.limits import MAX_COUNT
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import Query, Statement, among, size_of
from orchestrator.store.tables import EVENTS

# The events in a page of a scan by stream.
PAGE = 2_000
# The limits of a page of a scan by position.
MAX_EVENTS = 2_000
MAX_BYTES = 4 * 1024 * 1024
_STREAMS_PER_PAGE = 200
# A scan by stream fetches the data of a larger event separately, when the reader reaches that event.
_SMALL_BYTES = 8_192

_data_if_small = case((size_of(EVENTS.c.data) <= _SMALL_BYTES, EVENTS.c.data))
# Selects events, with NULL in place of data that is large. Pass its rows to `with_large_data`.
WITHOUT_LARGE_DATA = select(*(_data_if_small if column is EVENTS.c.data else column for column in EVENTS.c))
# This does what `Record._make` does, without a Python call for each row.
_make_record = partial(tuple.__new__, Record)


def _page_by_stream(query: Select[*tuple[object, ...]]) -> Query[Record]:
    return Query(Record, query.order_by(EVENTS.c.stream, EVENTS.c.version).limit(bindparam("limit")))


_stream, _version = bindparam("stream", type_=Text), bindparam("version", type_=Integer)
_ACROSS_STREAMS = _page_by_stream(
    WITHOUT_LARGE_DATA.where(tuple_(EVENTS.c.stream, EVENTS.c.version) > tuple_(_stream, _version))
)
_WITHIN_STREAM = _page_by_stream(
    WITHOUT_LARGE_DATA.where(EVENTS.c.stream == _stream, EVENTS.c.version > _version)
)
_DATA = Statement(select(EVENTS.c.data).where(EVENTS.c.position == bindparam("position")))
_FIRST_EVENTS = Statement(
    select(EVENTS.c.position, EVENTS.c.stream)
    .where(EVENTS.c.position > bindparam("after"), EVENTS.c.version == 1)
    .order_by(EVENTS.c.position)
    .limit(_STREAMS_PER_PAGE)
)


def next_streams(connection: Connection, after: str) -> tuple[Iterator[Record], str | None]:
    """Returns the next page of a scan by stream: the events of streams whose names sort after `after`.

    A page is extended so that it never ends in the middle of a stream. Also returns the name to pass as
    `after` for the next page, or None if this page is the last.
    """
    records = connection.fetch(_ACROSS_STREAMS, stream=after, version=MAX_COUNT, limit=PAGE)
    if len(records) < PAGE:
        return _complete(connection, records), None
    last = records[-1]
    return chain(
        _complete(connection, records), of_stream(connection, last.stream, last.version)
    ), last.stream


def all_streams(connection: Connection) -> Iterator[Record]:
    """Yields every event in the log, ordered by stream and version."""
    after: str | None = ""
    while after is not None:
        records, after = next_streams(connection, after)
        yield from records


def streams_begun_after(connection: Connection, position: int) -> Iterator[list[str]]:
    """Yields, in batches, the names of the streams whose first event is after this position."""
    while rows := connection.rows(_FIRST_EVENTS, after=position):
        yield [stream for _, stream in rows]
        position, _ = rows[-1]


def of_stream(connection: Connection, stream: str, after: int = 0) -> Iterator[Record]:
    """Yields all of a stream's events after the version `after`."""
    while records := connection.fetch(_WITHIN_STREAM, stream=stream, version=after, limit=PAGE):
        yield from _complete(connection, records)
        if len(records) < PAGE:
            return
        after = records[-1].version


def page_of_stream(connection: Connection, stream: str, version: int, limit: int) -> Iterator[Record]:
    """Returns up to `limit` of a stream's events after a version.

    An event's large payload is fetched only when the iterator reaches that event.
    """
    return _complete(
        connection, connection.fetch(_WITHIN_STREAM, stream=stream, version=version, limit=limit)
    )


def with_large_data(connection: Connection, rows: list[Row]) -> Iterator[Record]:
    """Turns rows that were selected without their large payloads (`WITHOUT_LARGE_DATA`) into events.

    Each missing payload is fetched when the iterator reaches its event.
    """
    return _complete(connection, list(map(_make_record, rows)))


def _complete(connection: Connection, records: list[Record]) -> Iterator[Record]:
    lacks_data = None in map(attrgetter("data"), records)
    return _fetch_missing_data(connection, records) if lacks_data else iter(records)


def _fetch_missing_data(connection: Connection, records: list[Record]) -> Iterator[Record]:
    for record in records:
        if record.data is not None:
            yield record
        else:
            yield from (
                record._replace(data=data) for (data,) in connection.rows(_DATA, position=record.position)
            )


class LogPage(NamedTuple):
    """A page holds consecutive events of the log, possibly filtered by type."""

    # The records are built as they are read, so that the garbage collector need not track thousands of them.
    records: Iterable[Record]
    # The position of the last event that the scan passed, whether or not the filter kept that event.
    end: int


class _PageStatements:
    """These SQL statements find the size of the log's next page of events, and then read that page.

    With `filtered`, they count and read only the events of the given types.
    """

    def __init__(self, *, filtered: bool) -> None:
        filters = [among(EVENTS.c.type, "types")] if filtered else []
        size = case((filters[0], size_of(EVENTS.c.data)), else_=0) if filtered else size_of(EVENTS.c.data)
        sizes = _in_range(select(EVENTS.c.position, size.label("size"))).limit(MAX_EVENTS)
        self.sizes = Statement(sizes)
        page = sizes.subquery()
        self.end_and_size = Statement(select(func.max(page.c.position), func.sum(page.c.size)))
        self.records = Statement(_in_range(select(EVENTS).where(*filters)))


def _in_range(query: Select[*tuple[object, ...]]) -> Select[*tuple[object, ...]]:
    position = EVENTS.c.position
    return query.where(position > bindparam("after"), position <= bindparam("end")).order_by(position)


_UNFILTERED, _FILTERED = _PageStatements(filtered=False), _PageStatements(filtered=True)


def page_after(connection: Connection, position: int, types: Collection[str] | None) -> LogPage:
    """Returns the next page of events after a log position. `types` filters the events, unless it is None.

    The page advances by at least one event if there is one, however large. It stops before any position at
    which an open transaction may still commit an event, so a reader that continues from the page's `end`
    misses none.
    """
    statements = _UNFILTERED if types is None else _FILTERED
    parameters = {"after": position, "types": list(types or ())}
    [(end, size)] = connection.rows(statements.end_and_size, **parameters, end=connection.horizon())
    if not size:
        return LogPage([], end or position)
    if size > MAX_BYTES:
        positions, sizes = zip(*connection.rows(statements.sizes, **parameters, end=end), strict=True)
        end = positions[max(bisect_right(list(accumulate(sizes)), MAX_BYTES) - 1, 0)]
    return LogPage(map(_make_record, connection.rows(statements.records, **parameters, end=end)), end)


def limit_by_size(records: Iterable[Record]) -> list[Record]:
    """Returns the first events, up to and including the one that takes their total size over `MAX_BYTES`."""
    taken, size = [], 0
    for record in records:
        taken.append(record)
        if (size := size + len(record.data)) > MAX_BYTES:
            break
    return taken
