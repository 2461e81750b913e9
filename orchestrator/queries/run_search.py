"""Runs without their inputs and steps, so that a page costs the same however large they are.

MERGED: Picks a page of runs by a filter, through whichever index has the fewest runs to offer.

A planner cannot know which that is: "escalated" is rare and "completed" is not, and its statistics are stale.
So each round reads some entries of every index that applies, and checks those of the one that got furthest.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import combinations
from typing import Any, NamedTuple

from pydantic_core import from_json
from sqlalchemy import BigInteger, Select, Table, bindparam, select, text

from orchestrator.durations import to_datetime
from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import MAX_POSITION, storable
from orchestrator.queries.run_status import error_of
from orchestrator.queries.token_scope import TokenScope
from orchestrator.store import label_pairs
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import (
    S,
    Statement,
    among,
    constant,
    in_phase,
    indexed,
    leads_with,
    unindexed,
)
from orchestrator.store.tables import LABEL_PAIRS, LABELS, OPEN_CHILD, RUNS, TASKS

Query = Select[*tuple[Any, ...]]

# Each round reads twice as many entries of an index as the last, up to this.
_LONGEST_ROUND = 4_096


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
    reach: TokenScope | None = None


class _Match(NamedTuple):
    """A run that meets the filter."""

    created_us: int
    origin: int
    stream: str


class _Range(NamedTuple):
    """The entries of an index that have `value`, under `key` if the index has a column before that."""

    statement: Statement
    value: str = ""
    key: str = ""


class _Candidates(NamedTuple):
    """No other run can meet the filter, from where the round began down to the origin `lowest`."""

    lowest: int
    streams: list[str]


_BEFORE = bindparam("before", type_=BigInteger)


def _newest(query: Query, table: Table, name: str) -> Statement:
    column, origin = table.c[name], table.c.origin
    query = query.where(leads_with(column, bindparam("value", type_=column.type)), origin < _BEFORE)
    return Statement(query.order_by(column.desc(), origin.desc()).limit(bindparam("limit")))


def _entries(table: Table) -> Query:
    return select(table.c.origin, table.c.stream)


_BY_PARENT, _BY_SAGA, _BY_STATUS = (
    _newest(indexed(_entries(RUNS), RUNS, f"by_{name}").where(RUNS.c[name].is_not(None)), RUNS, name)
    for name in ("parent", "saga", "status")
)
_BY_LABEL = _newest(_entries(LABELS).where(LABELS.c.key == bindparam("key")), LABELS, "value")
_BY_PAIR = _newest(_entries(LABEL_PAIRS).where(LABEL_PAIRS.c.one == bindparam("key")), LABEL_PAIRS, "other")
_WAITERS = _newest(in_phase(_entries(TASKS), "waiting", "waiting_for"), TASKS, "awaits")
# At the origins of their own runs, which may have ended. They have no order, so all are read.
_own_origin = indexed(select(RUNS.c.origin), RUNS, "by_stream").where(RUNS.c.stream == TASKS.c.stream)
_WAITING_HOOKS = Statement(
    in_phase(select(_own_origin.scalar_subquery(), TASKS.c.stream), "waiting", "waiting_hooks")
    .where(TASKS.c.role == constant("hook"), unindexed(TASKS.c.awaits) == bindparam("value"))
    .order_by(TASKS.c.step)
)
_latest = _entries(RUNS).where(RUNS.c.origin < _BEFORE).order_by(RUNS.c.origin.desc())
_ALL = Statement(_latest.limit(bindparam("limit")))
_OPEN_CHILDREN = Statement(
    indexed(_latest.where(text(OPEN_CHILD)), RUNS, "open_children").limit(bindparam("limit"))
)

_FOUND = select(*(RUNS.c[name] for name in _Match._fields))
_PLACE = Statement(_FOUND.where(RUNS.c.stream == bindparam("stream")))
_timed = indexed(_FOUND, RUNS, "by_time").where(RUNS.c.created_us >= bindparam("since_us", type_=BigInteger))
# Any number of runs may have one time, since those of a batch do.
_AT_TIME = _newest(_timed, RUNS, "created_us")
_BEFORE_TIME = Statement(
    _timed.where(RUNS.c.created_us < bindparam("value", type_=BigInteger))
    .order_by(RUNS.c.created_us.desc(), RUNS.c.origin.desc())
    .limit(bindparam("limit"))
)


def no_such_run(stream: str) -> NotFound:
    return NotFound(f"There is no run with the id {stream.removeprefix(RUN_PREFIX)!r} in this database.")


def with_labels(query: S, labels: Mapping[str, str]) -> S:
    for key, value in labels.items():
        label = LABELS.alias()
        same = label.c.key == key, label.c.value == value, label.c.origin == RUNS.c.origin
        query = query.where(
            select(label.c.origin).where(*same).correlate(RUNS).scalar_subquery().is_not(None)
        )
    return query


def page(connection: Connection, columns: Query, wanted: RunFilter) -> list[Row]:
    """Newest first: by position, or by time if a time is asked for."""
    place = None if wanted.after is None else _place_of(connection, RUN_PREFIX + wanted.after)
    if wanted.statuses == []:
        return []
    search = _RunSearch(connection, wanted)
    # A planner would walk a bare column's whole index to spare itself a small sort.
    order = [(RUNS.c.created_us + 0).desc(), (RUNS.c.origin + 0).desc()]
    if (wanted.since_us, wanted.until_us) == (None, None):
        found, order = search.by_position(place), order[1:]
    else:
        found = search.by_time(place)
    query = _of_streams(columns).order_by(*order)
    return connection.rows(Statement(query, once=True), streams=[run.stream for run in found])


class _RunSearch:
    def __init__(self, connection: Connection, wanted: RunFilter) -> None:
        self._connection = connection
        self._wanted = wanted
        self._indexes = list(_indexes(wanted)) or [[_Range(_ALL)]]
        self._check = Statement(_meeting(_of_streams(_FOUND), wanted), once=True)

    def by_position(self, place: _Match | None) -> list[_Match]:
        found: list[_Match] = []
        for more in self._rounds_by_position(place.origin if place else MAX_POSITION):
            found += more
            if len(found) >= self._wanted.limit:
                break
        return sorted(found, key=lambda run: -run.origin)[: self._wanted.limit]

    def by_time(self, place: _Match | None) -> list[_Match]:
        """Two searches take turns: one in order of time, and one that must find all the runs to sort them."""
        wanted = self._wanted
        since_us = -MAX_POSITION if wanted.since_us is None else wanted.since_us
        last = (MAX_POSITION if wanted.until_us is None else wanted.until_us), MAX_POSITION
        last = min(last, place[:2]) if place else last
        in_order: list[_Match] = []
        newest: list[_Match] = []
        others = self._rounds_by_position(MAX_POSITION)
        for more in self._rounds_by_time(since_us, last):
            in_order += more
            if len(in_order) >= wanted.limit:
                break
            if (unordered := next(others, None)) is None:
                return newest
            newest += (run for run in unordered if since_us <= run.created_us and run[:2] < last)
            newest = sorted(newest, reverse=True)[: wanted.limit]
        return sorted(in_order, reverse=True)[: wanted.limit]

    def _rounds_by_time(self, since_us: int, last: tuple[int, int]) -> Iterator[list[_Match]]:
        for size in self._sizes():
            bounds = {"since_us": since_us, "value": last[0], "before": last[1]}
            rows = self._connection.rows(_AT_TIME, **bounds, limit=size)
            rows += self._connection.rows(_BEFORE_TIME, **bounds, limit=size - len(rows))
            yield self._checked([stream for _, _, stream in rows])
            if len(rows) < size:
                return
            last = rows[-1][:2]

    def _rounds_by_position(self, before: int) -> Iterator[list[_Match]]:
        for size in self._sizes():
            best = min(self._candidates(before, size), key=lambda each: (each.lowest, len(each.streams)))
            yield [run for run in self._checked(best.streams) if best.lowest <= run.origin < before]
            if not (before := best.lowest):
                return

    def _candidates(self, before: int, size: int) -> Iterator[_Candidates]:
        """Those of each index."""
        answers = {
            each: self._connection.send(
                each.statement, key=each.key, value=each.value, before=before, limit=size
            )
            for each in {each for index in self._indexes for each in index}
        }
        self._connection.wait()
        ends = {
            each: rows[-1][0]
            for each, rows in answers.items()
            if len(rows) == size and each.statement is not _WAITING_HOOKS
        }
        for index in self._indexes:
            # Once all the tasks that wait are read, those of children are among them.
            has_all = index and index[0].statement is _WAITERS and index[0] not in ends
            ranges = index[:1] if has_all else index
            lowest = max((ends.get(each, 0) for each in ranges), default=0)
            entries = (entry for each in ranges for entry in answers[each])
            yield _Candidates(lowest, [stream for origin, stream in entries if lowest <= origin < before])

    def _checked(self, streams: list[str]) -> list[_Match]:
        return list(map(_Match._make, self._connection.rows(self._check, streams=streams))) if streams else []

    def _sizes(self) -> Iterator[int]:
        size = max(self._wanted.limit, 1)
        while True:
            yield (size := min(size, _LONGEST_ROUND))
            size *= 2


def _indexes(wanted: RunFilter) -> Iterator[list[_Range]]:
    """Every run that meets the filter is in one range, at least, of each list."""
    if wanted.parent is not None:
        yield [_Range(_BY_PARENT, wanted.parent)]
    if wanted.saga is not None:
        yield [_Range(_BY_SAGA, wanted.saga)]
    elif wanted.reach is not None and wanted.reach.sagas is not None:
        yield [_Range(_BY_SAGA, saga) for saga in wanted.reach.sagas]
    if wanted.statuses is not None:
        yield [_Range(_BY_STATUS, status) for status in set(wanted.statuses)]
    if wanted.signal is not None:
        # A child's tasks are indexed at its root's origin, which is not its place in the list.
        awaits = f"signal:{wanted.signal}"
        yield [_Range(_WAITERS, awaits), _Range(_OPEN_CHILDREN), _Range(_WAITING_HOOKS, awaits)]
    yield from ([_Range(_BY_LABEL, value, key)] for key, value in wanted.labels.items())
    terms = label_pairs.terms(wanted.saga, wanted.labels)[: label_pairs.MAX_PAIRED + 1]
    for one, other in combinations(terms, 2):
        yield [_Range(_BY_PAIR, other, one), _Range(_BY_PAIR, *label_pairs.UNPAIRED)]


def _of_streams(query: Query) -> Query:
    return indexed(query, RUNS, "by_stream").where(among(RUNS.c.stream, "streams"))


def _meeting(query: Query, wanted: RunFilter) -> Query:
    """Adds all conditions but those of time."""
    for column, value in ((RUNS.c.parent, wanted.parent), (RUNS.c.saga, wanted.saga)):
        if value is not None:
            query = query.where(unindexed(column) == value)
    if wanted.statuses:
        query = query.where(unindexed(RUNS.c.status).in_([bindparam(None, each) for each in wanted.statuses]))
    if wanted.reach is not None:
        query = query.where(wanted.reach.condition())
    if wanted.signal is not None:
        waiting = select(TASKS.c.task).where(
            TASKS.c.stream == RUNS.c.stream,
            unindexed(TASKS.c.phase) == constant("waiting"),
            TASKS.c.awaits == f"signal:{wanted.signal}",
        )
        query = query.where(waiting.limit(1).scalar_subquery().is_not(None))
    return with_labels(query, wanted.labels)


def _place_of(connection: Connection, stream: str) -> _Match:
    for row in connection.rows(_PLACE, stream=stream):
        return _Match._make(row)
    raise no_such_run(stream)


_COLUMNS = select(
    *RUNS.c["stream", "saga", "status", "parent", "labels", "created_us", "ended_us", "error_step", "error"]
)
_ERROR_CHARS = 200


@dataclass(frozen=True, slots=True)
class Summary:
    id: str
    saga: str
    status: str
    parent: str | None
    labels: dict[str, str]
    created_at: datetime
    ended_at: datetime | None
    error_step: str | None
    error: str | None


def summaries(connection: Connection, wanted: RunFilter) -> list[Summary]:
    return [
        Summary(
            *(stream.removeprefix(RUN_PREFIX), saga, status, parent, from_json(labels)),
            *(to_datetime(created_us), None if ended_us is None else to_datetime(ended_us)),
            *(step, error and storable(str(error_of(error, step)), _ERROR_CHARS)),
        )
        for stream, saga, status, parent, labels, created_us, ended_us, step, error in page(
            connection, _COLUMNS, wanted
        )
    ]
