"""Reads the log stream by stream, with little of it in memory at once."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import itemgetter

from sqlalchemy import Integer, Select, Text, bindparam, case, select, tuple_

from orchestrator.events.envelope import Record
from orchestrator.limits import MAX_COUNT
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Statement, size_of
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
