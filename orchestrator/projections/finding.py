"""Picks a page of runs by a filter, through the index of the condition that fewest runs meet.

A planner cannot know which that is: "escalated" is rare and "completed" is not, and its statistics are stale.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Select, bindparam, func, select, tuple_, union_all

from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import MAX_POSITION
from orchestrator.projections.reach import Reach
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import S, Statement, among, constant, in_phase, indexed
from orchestrator.store.tables import LABELS, RUNS, TASKS

Query = Select[*tuple[Any, ...]]
# With the only streams that it need look at, if they are known.
Narrowed = tuple[Query, list[str] | None]

# The runs that meet a condition are counted up to this.
_FEW = 1_000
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
    reach: Reach | None = None


class _Way(NamedTuple):
    """A condition that has an index: a column of the runs that has one of the `values`, or a label."""

    name: str
    values: list[str]
    is_label: bool = False

    def condition(self) -> ColumnElement[bool]:
        """In a form that no planner will search by."""
        if not self.is_label:
            return RUNS.c[self.name].concat(constant("")).in_([bindparam(None, each) for each in self.values])
        label = LABELS.alias()
        same = label.c.key == self.name, label.c.value == self.values[0], label.c.origin == RUNS.c.origin
        return select(label.c.origin).where(*same).correlate(RUNS).scalar_subquery().is_not(None)

    def found(self, before: int, limit: int, *conditions: ColumnElement[bool], bare: bool = False) -> Query:
        """(origin, stream) of the newest `limit` for each value. `bare`: origins, from the index alone."""
        table = LABELS if self.is_label else RUNS
        column, origin = table.c["value" if self.is_label else self.name], table.c.origin
        query: Query = select(origin) if bare else select(origin, table.c.stream)
        if self.is_label:
            run = select(RUNS.c.origin).where(RUNS.c.origin == origin, *conditions).correlate(LABELS)
            query = query.where(LABELS.c.key == self.name)
            query = query.where(run.scalar_subquery().is_not(None)) if conditions else query
        else:
            query = indexed(query, RUNS, f"by_{self.name}").where(column.is_not(None), *conditions)
        query = query.order_by(column.desc(), origin.desc()).limit(limit)
        # A range, not an equality: only its own index then gives this order.
        parts = (
            query.where(
                column >= value, tuple_(column, origin) < tuple_(bindparam(None, value), _big(before))
            )
            for value in self.values
        )
        return select(union_all(*(select(each.subquery()) for each in parts)).subquery())


def no_such_run(stream: str) -> NotFound:
    return NotFound(f"There is no run with the id {stream.removeprefix(RUN_PREFIX)!r} in this database.")


def with_labels(query: S, labels: Mapping[str, str]) -> S:
    return query.where(*(_Way(key, [value], is_label=True).condition() for key, value in labels.items()))


def page(connection: Connection, columns: Query, wanted: RunFilter) -> list[Row]:
    """Newest first: by position, or by time if a time is asked for."""
    place = None if wanted.after is None else _place_of(connection, RUN_PREFIX + wanted.after)
    if wanted.statuses == []:
        return []
    is_timed = (wanted.since_us, wanted.until_us) != (None, None)
    query, streams = (_by_time if is_timed else _by_position)(connection, columns, wanted, place)
    if streams is not None:
        query = indexed(query, RUNS, "by_stream").where(among(RUNS.c.stream, "streams"))
    return connection.rows(Statement(query.limit(wanted.limit), once=True), streams=streams)


def _by_position(connection: Connection, query: Query, wanted: RunFilter, place: Row | None) -> Narrowed:
    ways, before = list(_ways(wanted)), place[1] if place else MAX_POSITION
    if wanted.signal is not None or not ways:
        query = query.where(*_conditions(wanted, ways), RUNS.c.origin < _big(before))
        return query.order_by(RUNS.c.origin.desc()), None
    best = ways[0] if len(ways) == 1 else _rarest(connection, ways)[1]
    others = _conditions(wanted, [each for each in ways if each is not best])
    streams = _streams(connection, best.found(before, wanted.limit, *others))
    return query.order_by(_unindexed(RUNS.c.origin).desc()), streams[: wanted.limit]


def _by_time(connection: Connection, query: Query, wanted: RunFilter, place: Row | None) -> Narrowed:
    ways, time, streams = list(_ways(wanted)), RUNS.c.created_us.expression, None
    count, best = _rarest(connection, ways) if ways else (_FEW, None)
    if best is not None and count < _FEW:
        time, streams = _unindexed(time), _streams(connection, best.found(MAX_POSITION, _FEW))
    else:
        query = indexed(query, RUNS, "by_time")
    since_us = -MAX_POSITION if wanted.since_us is None else wanted.since_us
    last = (MAX_POSITION if wanted.until_us is None else wanted.until_us), MAX_POSITION
    last = min(last, (place[0], place[1])) if place else last
    span = time >= _big(since_us), tuple_(time, RUNS.c.origin) < tuple_(*map(_big, last))
    return query.where(*span, *_conditions(wanted, ways)).order_by(time.desc(), RUNS.c.origin.desc()), streams


def _streams(connection: Connection, query: Query) -> list[str]:
    return [stream for _, stream in sorted(connection.rows(Statement(query, once=True)), reverse=True)]


def _unindexed(column: ColumnElement[int]) -> ColumnElement[int]:
    """A planner would walk the column's whole index to spare itself a small sort."""
    return column + 0


def _ways(wanted: RunFilter) -> Iterator[_Way]:
    if wanted.parent is not None:
        yield _Way("parent", [wanted.parent])
    yield from (_Way(key, [value], is_label=True) for key, value in wanted.labels.items())
    if wanted.saga is not None:
        yield _Way("saga", [wanted.saga])
    elif wanted.reach is not None and wanted.reach.sagas is not None:
        yield _Way("saga", list(wanted.reach.sagas))
    if wanted.statuses is not None:
        yield _Way("status", sorted(set(wanted.statuses)))


def _rarest(connection: Connection, ways: list[_Way]) -> tuple[int, _Way]:
    counts = (
        select(func.count())
        .select_from(each.found(MAX_POSITION, _FEW, bare=True).subquery())
        .scalar_subquery()
        for each in ways
    )
    [found] = connection.rows(Statement(select(*counts), once=True))
    return min(found), ways[found.index(min(found))]


def _conditions(wanted: RunFilter, ways: list[_Way]) -> list[ColumnElement[bool]]:
    found = [each.condition() for each in ways]
    if wanted.reach is not None:
        found.append(wanted.reach.condition())
    if wanted.signal is not None:
        waiting = select(TASKS.c.stream).where(TASKS.c.awaits == f"signal:{wanted.signal}")
        found.append(RUNS.c.stream.in_(in_phase(waiting, "waiting", "waiting_for")))
    return found


def _place_of(connection: Connection, stream: str) -> Row:
    for row in connection.rows(_PLACE, stream=stream):
        return row
    raise no_such_run(stream)


def _big(number: int) -> ColumnElement[int]:
    return bindparam(None, number, BigInteger)
