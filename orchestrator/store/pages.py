"""Reads the log for a follower that wants only some types, a bounded page at a time."""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import NamedTuple

from sqlalchemy import Select, bindparam, case, func, select

from orchestrator.events.envelope import Record
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, among, size_of
from orchestrator.store.tables import EVENTS

MAX_EVENTS = 2_000
MAX_BYTES = 4 * 1024 * 1024


class Page(NamedTuple):
    """`end` is the position of the last event that was looked at, wanted or not."""

    # Made as they are read, which spares the garbage collector thousands that would outlive a pass.
    records: Iterable[Record]
    end: int


class _Reading:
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


_ALL, _SOME = _Reading(filtered=False), _Reading(filtered=True)


def after(connection: Connection, position: int, types: Collection[str] | None) -> Page:
    """It has at least one event's worth if the log has, and stops at the horizon, so it skips nothing."""
    reading, span = _ALL if types is None else _SOME, {"after": position, "types": list(types or ())}
    [(end, size)] = connection.rows(reading.extent, **span, end=connection.horizon())
    if not size:
        return Page([], end or position)
    if size > MAX_BYTES:
        positions, sizes = zip(*connection.rows(reading.sizes, **span, end=end), strict=True)
        end = positions[max(bisect_right(list(accumulate(sizes)), MAX_BYTES) - 1, 0)]
    return Page(map(Record._make, connection.rows(reading.records, **span, end=end)), end)


def first_of(records: Iterable[Record]) -> list[Record]:
    """Up to the one that takes them over a page's bytes. The rest are not read."""
    found, size = [], 0
    for record in records:
        found.append(record)
        if (size := size + len(record.data)) > MAX_BYTES:
            break
    return found
