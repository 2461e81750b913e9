"""Reads the log for a follower that wants only some types, a bounded page at a time.

MERGED: Reads the log stream by stream, with little of it in memory at once.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Integer, Select, Text, bindparam, case, func, select, tuple_

from orchestrator.events.envelope import Record
from orchestrator.limits import MAX_COUNT
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Statement, among, size_of
from orchestrator.store.tables import EVENTS

PAGE = 2_000
_STREAMS = 200
# The data of a larger event is fetched alone, when its turn comes.
_SMALL_BYTES = 8_192

_small = case((size_of(EVENTS.c.data) <= _SMALL_BYTES, EVENTS.c.data))
LIGHT = select(*(_small if column is EVENTS.c.data else column for column in EVENTS.c))
# As `Record._make`, but without a call in Python.
_record = partial(tuple.__new__, Record)
_KEY = EVENTS.c.stream, EVENTS.c.version
_DATA = Statement(select(EVENTS.c.data).where(EVENTS.c.position == bindparam("position")))


def _paged(query: Select[*tuple[object, ...]]) -> Statement:
    return Statement(query.order_by(*_KEY).limit(bindparam("limit")))


_stream, _version = bindparam("stream", type_=Text), bindparam("version", type_=Integer)
_AFTER = _paged(LIGHT.where(tuple_(*_KEY) > tuple_(_stream, _version)))
_WITHIN = _paged(LIGHT.where(_KEY[0] == _stream, _KEY[1] > _version))
_BEGUN = Statement(
    select(EVENTS.c.position, EVENTS.c.stream)
    .where(EVENTS.c.position > bindparam("after"), EVENTS.c.version == 1)
    .order_by(EVENTS.c.position)
    .limit(_STREAMS)
)


def next_streams(connection: Connection, after: str) -> tuple[Iterator[Record], str | None]:
    """About a page of the streams that sort after this one, each whole, and the last if more may follow."""
    rows = connection.rows(_AFTER, stream=after, version=MAX_COUNT, limit=PAGE)
    if len(rows) < PAGE:
        return whole(connection, rows), None
    _, last, version, *_ = rows[-1]
    return chain(whole(connection, rows), of_stream(connection, last, version)), last


def everything(connection: Connection) -> Iterator[Record]:
    after: str | None = ""
    while after is not None:
        records, after = next_streams(connection, after)
        yield from records


def begun_after(connection: Connection, position: int) -> Iterator[list[str]]:
    """The streams whose first event is after this position, a few at a time."""
    while rows := connection.rows(_BEGUN, after=position):
        yield [stream for _, stream in rows]
        position = rows[-1][0]


def of_stream(connection: Connection, stream: str, after: int = 0) -> Iterator[Record]:
    while rows := connection.rows(_WITHIN, stream=stream, version=after, limit=PAGE):
        yield from whole(connection, rows)
        if len(rows) < PAGE:
            return
        after = rows[-1][2]


def within(connection: Connection, stream: str, version: int, limit: int) -> Iterator[Record]:
    """Those after this version. A large one is read only when it is reached."""
    return whole(connection, connection.rows(_WITHIN, stream=stream, version=version, limit=limit))


def whole(connection: Connection, rows: list[Row]) -> Iterator[Record]:
    """From rows of `LIGHT`."""
    records = list(map(_record, rows))
    return iter(records) if None not in map(itemgetter(8), rows) else _filled(connection, records)


def _filled(connection: Connection, records: list[Record]) -> Iterator[Record]:
    for record in records:
        if record.data is not None:
            yield record
        else:
            yield from (
                record._replace(data=data) for (data,) in connection.rows(_DATA, position=record.position)
            )


MAX_EVENTS = 2_000
MAX_BYTES = 4 * 1024 * 1024


class LogPage(NamedTuple):
    """`end` is the position of the last event that was looked at, wanted or not."""

    # Made as they are read, which spares the garbage collector thousands that would outlive a pass.
    records: Iterable[Record]
    end: int


class _PageReader:
    def __init__(self, *, filtered: bool) -> None:
        wanted = [among(EVENTS.c.type, "types")] if filtered else []
        size = case((wanted[0], size_of(EVENTS.c.data)), else_=0) if filtered else size_of(EVENTS.c.data)
        ahead = _between(select(EVENTS.c.position, size.label("size"))).limit(MAX_EVENTS)
        self.sizes = Statement(ahead)
        whole = ahead.subquery()
        self.extent = Statement(select(func.max(whole.c.position), func.sum(whole.c.size)))
        self.records = Statement(_between(select(EVENTS).where(*wanted)))


def _between(query: Select[*tuple[object, ...]]) -> Select[*tuple[object, ...]]:
    position = EVENTS.c.position
    return query.where(position > bindparam("after"), position <= bindparam("end")).order_by(position)


_ALL, _SOME = _PageReader(filtered=False), _PageReader(filtered=True)


def after(connection: Connection, position: int, types: Collection[str] | None) -> LogPage:
    """It has at least one event's worth if the log has, and stops at the horizon, so it skips nothing."""
    reading, span = _ALL if types is None else _SOME, {"after": position, "types": list(types or ())}
    [(end, size)] = connection.rows(reading.extent, **span, end=connection.horizon())
    if not size:
        return LogPage([], end or position)
    if size > MAX_BYTES:
        positions, sizes = zip(*connection.rows(reading.sizes, **span, end=end), strict=True)
        end = positions[max(bisect_right(list(accumulate(sizes)), MAX_BYTES) - 1, 0)]
    return LogPage(map(Record._make, connection.rows(reading.records, **span, end=end)), end)


def first_of(records: Iterable[Record]) -> list[Record]:
    """Up to the one that takes them over a page's bytes. The rest are not read."""
    found, size = [], 0
    for record in records:
        found.append(record)
        if (size := size + len(record.data)) > MAX_BYTES:
            break
    return found
