"""This module finds one page of runs that match a filter, by using the most selective index.

The database's query planner cannot know which index that is: the status "escalated" is rare while
"completed" is not, and its statistics are often stale. So the search works in rounds. Each round reads the
same number of entries from every index that applies, picks the index whose entries reach furthest back, and
checks only those runs against the whole filter.

A run's *origin* is the log position of its first event, so a higher origin means a newer run.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import combinations
from typing import Any, NamedTuple

from pydantic_core import from_json
from sqlalchemy import BigInteger, Select, Table, Text, bindparam, func, select, text

from orchestrator.durations import to_datetime
from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import MAX_POSITION, storable
from orchestrator.queries.run_status import SELECT_PREFIX, error_of, selected_signals
from orchestrator.queries.token_restriction import TokenRestriction
from orchestrator.store import label_pair_index
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statement_builders import (
    Query,
    S,
    Statement,
    among,
    constant,
    has_text,
    in_phase,
    indexed,
    leads_with,
    unindexed,
)
from orchestrator.store.tables import LABEL_PAIRS, LABELS, OPEN_CHILD, RUNS, TASKS

_Select = Select[*tuple[Any, ...]]

# Each round reads twice as many entries of an index as the round before, up to this many.
_LONGEST_ROUND = 4_096
_ERROR_CHARS = 200


@dataclass(frozen=True, slots=True)
class RunFilter:
    """A `RunFilter` selects a page of runs: up to `limit` matching runs that follow the run id `after`.

    `signal` selects the runs that wait for that signal. `restriction` selects the runs that an access token
    may read.
    """

    statuses: list[str] | None
    saga: str | None
    labels: dict[str, str]
    since_us: int | None
    until_us: int | None
    after: str | None
    limit: int
    signal: str | None = None
    parent: str | None = None
    restriction: TokenRestriction | None = None


@dataclass(frozen=True, slots=True)
class RunSummary:
    """A run summary describes a run without its input and steps, so that a list of large runs is cheap."""

    id: str
    saga: str
    status: str
    parent: str | None
    labels: dict[str, str]
    created_at: datetime
    ended_at: datetime | None
    error_step: str | None
    error: str | None
    spent: dict[str, int | float]
    budget: dict[str, int | float]


class _SummaryRow(NamedTuple):
    """A summary row holds the columns of the runs table from which a `RunSummary` is built."""

    stream: str
    saga: str
    status: str
    parent: str | None
    labels: str
    created_us: int
    ended_us: int | None
    error_step: str | None
    error: str | None
    spent: str | None
    budget: str | None


class _IndexEntry(NamedTuple):
    """An `_IndexEntry` is one run as an index lists it: the log position of its start, and its stream."""

    origin: int
    stream: str


class _RunKey(NamedTuple):
    """A run key identifies a run, and sorts by the time at which the run was created."""

    created_us: int
    origin: int
    stream: str

    @property
    def time_order(self) -> tuple[int, int]:
        return self.created_us, self.origin


class _IndexRange(NamedTuple):
    """An `_IndexRange` is the part of a database index whose entries have `value`, such as one status.

    For an index with two leading columns, such as a label's name and value, `key` is the first column.
    """

    query: Query[_IndexEntry]
    value: str = ""
    key: str = ""


class _Candidates(NamedTuple):
    """`_Candidates` holds the runs that one index offers as possible matches, in one round of a search.

    The round covers the runs that started from its upper bound down to the log position `lowest`. No other
    run in that span can match the filter.
    """

    lowest: int
    streams: list[str]


_BEFORE = bindparam("before", type_=BigInteger)


def _newest_entries(query: _Select, table: Table, name: str) -> _Select:
    """Limits `query` to the newest rows whose column `name` equals the bound parameter `value`.

    Only the runs that started before the log position in the parameter `before` count.
    """
    column, origin = table.c[name], table.c.origin
    query = query.where(leads_with(column, bindparam("value", type_=column.type)), origin < _BEFORE)
    return query.order_by(column.desc(), origin.desc()).limit(bindparam("limit"))


def _range_query(query: _Select, table: Table, name: str) -> Query[_IndexEntry]:
    return Query(_IndexEntry, _newest_entries(query, table, name))


def _entries(table: Table) -> _Select:
    return select(table.c.origin, table.c.stream)


_BY_PARENT, _BY_SAGA, _BY_STATUS = (
    _range_query(indexed(_entries(RUNS), RUNS, f"by_{name}").where(RUNS.c[name].is_not(None)), RUNS, name)
    for name in ("parent", "saga", "status")
)
_BY_LABEL = _range_query(_entries(LABELS).where(LABELS.c.key == bindparam("key")), LABELS, "value")
_BY_PAIR = _range_query(
    _entries(LABEL_PAIRS).where(LABEL_PAIRS.c.one == bindparam("key")), LABEL_PAIRS, "other"
)
_WAITING_TASKS = _range_query(in_phase(_entries(TASKS), "waiting", "waiting_for"), TASKS, "awaits")
# Waiting hooks are listed under the origins of their own runs, which may have ended. Their index is not
# ordered by origin, so all of them are read.
_own_origin = indexed(select(RUNS.c.origin), RUNS, "by_stream").where(RUNS.c.stream == TASKS.c.stream)
_WAITING_HOOKS = Query(
    _IndexEntry,
    in_phase(select(_own_origin.scalar_subquery(), TASKS.c.stream), "waiting", "waiting_hooks")
    .where(TASKS.c.role == constant("hook"), unindexed(TASKS.c.awaits) == bindparam("value"))
    .order_by(TASKS.c.step),
)
# The same goes for the tasks that wait for the first of several signals.
_SELECTING_TASKS = Query(
    _IndexEntry,
    in_phase(select(_own_origin.scalar_subquery(), TASKS.c.stream), "waiting", "waiting_for")
    .where(TASKS.c.awaits > constant(SELECT_PREFIX), TASKS.c.awaits < constant(SELECT_PREFIX + "~"))
    .where(has_text(TASKS.c.awaits, bindparam("value", type_=Text)))
    .order_by(TASKS.c.awaits),
)
_latest = _entries(RUNS).where(RUNS.c.origin < _BEFORE).order_by(RUNS.c.origin.desc())
_ALL = Query(_IndexEntry, _latest.limit(bindparam("limit")))
_OPEN_CHILDREN = Query(
    _IndexEntry, indexed(_latest.where(text(OPEN_CHILD)), RUNS, "open_children").limit(bindparam("limit"))
)

_KEYS = select(*(RUNS.c[name] for name in _RunKey._fields))
_KEY_OF_RUN = Query(_RunKey, _KEYS.where(RUNS.c.stream == bindparam("stream")))
_timed = indexed(_KEYS, RUNS, "by_time").where(RUNS.c.created_us >= bindparam("since_us", type_=BigInteger))
# The runs of a batch share one time, so a page may have to continue among the runs of a single time.
_AT_TIME = Query(_RunKey, _newest_entries(_timed, RUNS, "created_us"))
_BEFORE_TIME = Query(
    _RunKey,
    _timed.where(RUNS.c.created_us < bindparam("value", type_=BigInteger))
    .order_by(RUNS.c.created_us.desc(), RUNS.c.origin.desc())
    .limit(bindparam("limit")),
)
_SUMMARY_COLUMNS = select(*(RUNS.c[name] for name in _SummaryRow._fields))


def no_such_run(stream: str) -> NotFound:
    """Returns the error to raise when the stream of a run does not exist."""
    return NotFound(f"There is no run with the id {stream.removeprefix(RUN_PREFIX)!r} in this database.")


def with_labels(query: S, labels: Mapping[str, str]) -> S:
    """Limits a query on the runs table to the runs that have all of `labels`."""
    for key, value in labels.items():
        label = LABELS.alias()
        same = label.c.key == key, label.c.value == value, label.c.origin == RUNS.c.origin
        query = query.where(
            select(label.c.origin).where(*same).correlate(RUNS).scalar_subquery().is_not(None)
        )
    return query


def page(connection: Connection, columns: _Select, run_filter: RunFilter) -> list[Row]:
    """Returns `columns` of the runs that `run_filter` selects, newest first.

    The order is by creation time if the filter has a time bound, and otherwise by position in the log.
    """
    cursor = None if run_filter.after is None else _key_of(connection, RUN_PREFIX + run_filter.after)
    if run_filter.statuses == []:
        return []
    search = _RunSearch(connection, run_filter)
    # Without the `+ 0`, the query planner would scan a column's whole index to avoid a small sort.
    order = [(RUNS.c.created_us + 0).desc(), (RUNS.c.origin + 0).desc()]
    if (run_filter.since_us, run_filter.until_us) == (None, None):
        found, order = search.by_position(cursor), order[1:]
    else:
        found = search.by_time(cursor)
    query = _among_streams(columns).order_by(*order)
    return connection.rows(Statement(query, once=True), streams=[run.stream for run in found])


class _RunSearch:
    """A `_RunSearch` finds one page of runs that match a filter, reading indexes in ever larger batches."""

    def __init__(self, connection: Connection, run_filter: RunFilter) -> None:
        self._connection = connection
        self._filter = run_filter
        self._indexes = list(_indexes(run_filter)) or [[_IndexRange(_ALL)]]
        self._check = Query(_RunKey, _with_conditions(_among_streams(_KEYS), run_filter), once=True)

    def by_position(self, cursor: _RunKey | None) -> list[_RunKey]:
        found: list[_RunKey] = []
        for more in self._rounds_by_position(cursor.origin if cursor else MAX_POSITION):
            found += more
            if len(found) >= self._filter.limit:
                break
        return sorted(found, key=lambda run: -run.origin)[: self._filter.limit]

    def by_time(self, cursor: _RunKey | None) -> list[_RunKey]:
        """Returns one page of matching runs, in order of creation time.

        Two searches alternate, and the first to finish gives the result. One reads the runs in order of time
        until the page is full. The other uses the filter's indexes, and must find every match to sort them.
        """
        run_filter = self._filter
        since_us = -MAX_POSITION if run_filter.since_us is None else run_filter.since_us
        last = (MAX_POSITION if run_filter.until_us is None else run_filter.until_us), MAX_POSITION
        last = min(last, cursor.time_order) if cursor else last
        in_order: list[_RunKey] = []
        newest: list[_RunKey] = []
        others = self._rounds_by_position(MAX_POSITION)
        for more in self._rounds_by_time(since_us, last):
            in_order += more
            if len(in_order) >= run_filter.limit:
                break
            if (unordered := next(others, None)) is None:
                return newest
            newest += (run for run in unordered if since_us <= run.created_us and run.time_order < last)
            newest = sorted(newest, reverse=True)[: run_filter.limit]
        return sorted(in_order, reverse=True)[: run_filter.limit]

    def _rounds_by_time(self, since_us: int, last: tuple[int, int]) -> Iterator[list[_RunKey]]:
        for size in self._round_sizes():
            bounds = {"since_us": since_us, "value": last[0], "before": last[1]}
            rows = self._connection.fetch(_AT_TIME, **bounds, limit=size)
            rows += self._connection.fetch(_BEFORE_TIME, **bounds, limit=size - len(rows))
            yield self._matching([row.stream for row in rows])
            if len(rows) < size:
                return
            last = rows[-1].time_order

    def _rounds_by_position(self, before: int) -> Iterator[list[_RunKey]]:
        for size in self._round_sizes():
            best = min(self._candidates(before, size), key=lambda each: (each.lowest, len(each.streams)))
            yield [run for run in self._matching(best.streams) if best.lowest <= run.origin < before]
            if not (before := best.lowest):
                return

    def _candidates(self, before: int, size: int) -> Iterator[_Candidates]:
        """Reads up to `size` entries of each index range, and yields each index's possible matches."""
        pending = {
            each: self._connection.fetch_later(
                each.query, key=each.key, value=each.value, before=before, limit=size
            )
            for each in {each for index in self._indexes for each in index}
        }
        self._connection.wait()
        entries = {each: fetch() for each, fetch in pending.items()}
        # For each range that has more entries than were read, this is the lowest origin read.
        ends = {
            each: rows[-1].origin
            for each, rows in entries.items()
            if len(rows) == size and each.query not in (_WAITING_HOOKS, _SELECTING_TASKS)
        }
        for index in self._indexes:
            # Once every waiting task has been read, the tasks of child runs are among them.
            has_all = index and index[0].query is _WAITING_TASKS and index[0] not in ends
            ranges = index[:2] if has_all else index
            lowest = max((ends.get(each, 0) for each in ranges), default=0)
            found = (entry for each in ranges for entry in entries[each])
            yield _Candidates(lowest, [entry.stream for entry in found if lowest <= entry.origin < before])

    def _matching(self, streams: list[str]) -> list[_RunKey]:
        return self._connection.fetch(self._check, streams=streams) if streams else []

    def _round_sizes(self) -> Iterator[int]:
        size = max(self._filter.limit, 1)
        while True:
            yield (size := min(size, _LONGEST_ROUND))
            size *= 2


def _indexes(run_filter: RunFilter) -> Iterator[list[_IndexRange]]:
    """Yields each database index that can narrow a search for runs, as the list of its ranges to read.

    Every matching run is in at least one range of each list.
    """
    if run_filter.parent is not None:
        yield [_IndexRange(_BY_PARENT, run_filter.parent)]
    if run_filter.saga is not None:
        yield [_IndexRange(_BY_SAGA, run_filter.saga)]
    elif run_filter.restriction is not None and run_filter.restriction.sagas is not None:
        yield [_IndexRange(_BY_SAGA, saga) for saga in run_filter.restriction.sagas]
    if run_filter.statuses is not None:
        yield [_IndexRange(_BY_STATUS, status) for status in set(run_filter.statuses)]
    if run_filter.signal is not None:
        # A child run's tasks are indexed under its root run's origin, so open child runs are read separately.
        awaits = f"signal:{run_filter.signal}"
        yield [
            _IndexRange(_WAITING_TASKS, awaits),
            _IndexRange(_SELECTING_TASKS, _among_selected(run_filter.signal)),
            _IndexRange(_OPEN_CHILDREN),
            _IndexRange(_WAITING_HOOKS, awaits),
        ]
    yield from ([_IndexRange(_BY_LABEL, value, key)] for key, value in run_filter.labels.items())
    terms = label_pair_index.terms(run_filter.saga, run_filter.labels)[: label_pair_index.MAX_PAIRED + 1]
    for one, other in combinations(terms, 2):
        yield [_IndexRange(_BY_PAIR, other, one), _IndexRange(_BY_PAIR, *label_pair_index.UNPAIRED)]


def _among_selected(signal: str) -> str:
    """Returns the part of the `awaits` column by which a wait for several signals names this one."""
    return selected_signals([signal]).removeprefix(SELECT_PREFIX)


def _among_streams(query: _Select) -> _Select:
    return indexed(query, RUNS, "by_stream").where(among(RUNS.c.stream, "streams"))


def _with_conditions(query: _Select, run_filter: RunFilter) -> _Select:
    """Adds every condition of the filter to `query`, except for the time bounds."""
    for column, value in ((RUNS.c.parent, run_filter.parent), (RUNS.c.saga, run_filter.saga)):
        if value is not None:
            query = query.where(unindexed(column) == value)
    if run_filter.statuses:
        query = query.where(
            unindexed(RUNS.c.status).in_([bindparam(None, each) for each in run_filter.statuses])
        )
    if run_filter.restriction is not None:
        query = query.where(run_filter.restriction.condition())
    if run_filter.signal is not None:
        waiting = select(TASKS.c.task).where(
            TASKS.c.stream == RUNS.c.stream,
            unindexed(TASKS.c.phase) == constant("waiting"),
            (TASKS.c.awaits == f"signal:{run_filter.signal}")
            | (
                (func.substr(TASKS.c.awaits, 1, len(SELECT_PREFIX)) == SELECT_PREFIX)
                & has_text(TASKS.c.awaits, _among_selected(run_filter.signal))
            ),
        )
        query = query.where(waiting.limit(1).scalar_subquery().is_not(None))
    return with_labels(query, run_filter.labels)


def _key_of(connection: Connection, stream: str) -> _RunKey:
    if (key := connection.fetch_one(_KEY_OF_RUN, stream=stream)) is None:
        raise no_such_run(stream)
    return key


def summaries(connection: Connection, run_filter: RunFilter) -> list[RunSummary]:
    """Returns a summary of each run in the page that `run_filter` selects."""
    rows = map(_SummaryRow._make, page(connection, _SUMMARY_COLUMNS, run_filter))
    return [
        RunSummary(
            id=row.stream.removeprefix(RUN_PREFIX),
            saga=row.saga,
            status=row.status,
            parent=row.parent,
            labels=from_json(row.labels),
            created_at=to_datetime(row.created_us),
            ended_at=None if row.ended_us is None else to_datetime(row.ended_us),
            error_step=row.error_step,
            error=row.error and storable(str(error_of(row.error, row.error_step)), _ERROR_CHARS),
            spent=from_json(row.spent or "{}"),
            budget=from_json(row.budget or "{}"),
        )
        for row in rows
    ]
