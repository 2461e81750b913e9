"""Picks a page of runs by a filter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, func, select, tuple_

from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import MAX_POSITION
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import S, Statement, in_phase, indexed
from orchestrator.store.tables import LABELS, RUNS, TASKS

# A span of time with no more runs than this narrows a search by other filters.
_FEW = 1_000

_since, _until = bindparam("since_us", type_=BigInteger), bindparam("until_us", type_=BigInteger)
_in_span = RUNS.c.created_us >= _since, RUNS.c.created_us <= _until
_some = indexed(select(RUNS.c.origin), RUNS, "by_time").where(*_in_span).limit(_FEW).subquery()
_EXTENT = Statement(select(func.count(), func.min(_some.c.origin), func.max(_some.c.origin)))
_PLACE = Statement(select(RUNS.c.created_us, RUNS.c.origin).where(RUNS.c.stream == bindparam("stream")))


@dataclass(frozen=True, slots=True)
class RunFilter:
    statuses: list[str] | None
    saga: str | None
    labels: dict[str, str]
    since_us: int | None
    until_us: int | None
    after: str | None
    limit: int
    signal: str | None = None
    parent: str | None = None


def no_such_run(stream: str) -> NotFound:
    return NotFound(f"There is no run with the id {stream.removeprefix(RUN_PREFIX)!r} in this database.")


def with_labels(query: S, labels: Mapping[str, str]) -> tuple[S, ColumnElement[int]]:
    """Also gives the column to order by: in a label's own order, a page of a common one needs no sort."""
    origin = RUNS.c.origin
    for key, value in labels.items():
        label = LABELS.alias()
        query = query.where(label.c.origin == RUNS.c.origin, label.c.key == key, label.c.value == value)
        origin = label.c.origin
    return query, origin


def page(connection: Connection, columns: Select[*tuple[Any, ...]], wanted: RunFilter) -> list[Row]:
    """Newest first: by position, or by time if that is all that is asked for."""
    query, origin = with_labels(columns.where(*_conditions(wanted)), wanted.labels)
    order: list[ColumnElement[int]] = [origin]
    span = {
        "since_us": -MAX_POSITION if wanted.since_us is None else wanted.since_us,
        "until_us": MAX_POSITION if wanted.until_us is None else wanted.until_us,
    }
    place = None if wanted.after is None else _place_of(connection, RUN_PREFIX + wanted.after)
    is_timed = (wanted.since_us, wanted.until_us) != (None, None)
    if is_timed and query.whereclause is None:
        query, order = indexed(query.where(*_in_span), RUNS, "by_time"), [RUNS.c.created_us, origin]
        span["until_us"] = min(span["until_us"], place[0] if place else MAX_POSITION)
    elif is_timed:
        [(count, first, last)] = connection.rows(_EXTENT, **span)
        if count < _FEW:
            query = query.where(origin >= _big(first or 0), origin <= _big(last or 0))
        # The sum keeps the planner from the index by time, after which it would have to sort.
        query = query.where((RUNS.c.created_us + 0).between(_since, _until))
    if place is not None:
        query = query.where(tuple_(*order) < tuple_(*map(_big, place[-len(order) :])))
    query = query.order_by(*(each.desc() for each in order)).limit(wanted.limit)
    return connection.rows(Statement(query, once=True), **span)


def _conditions(wanted: RunFilter) -> list[ColumnElement[bool]]:
    found: list[ColumnElement[bool]] = []
    if wanted.signal is not None:
        waiting = select(TASKS.c.stream).where(TASKS.c.awaits == f"signal:{wanted.signal}")
        found.append(RUNS.c.stream.in_(in_phase(waiting, "waiting", "waiting_for")))
    if wanted.parent is not None:
        found.append(RUNS.c.parent == wanted.parent)
    if wanted.statuses is not None:
        found.append(RUNS.c.status.in_([bindparam(None, status) for status in wanted.statuses]))
    if wanted.saga is not None:
        found.append(RUNS.c.saga == wanted.saga)
    return found


def _place_of(connection: Connection, stream: str) -> Row:
    for row in connection.rows(_PLACE, stream=stream):
        return row
    raise no_such_run(stream)


def _big(number: int) -> ColumnElement[int]:
    return bindparam(None, number, BigInteger)
