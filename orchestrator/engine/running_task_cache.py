"""This module caches which tasks are running, and which fairness keys may start no more tasks.

While few tasks are running, each use simply reads them from the tables. With many, the process keeps them in
memory, and each use reads only the events since the last use. The cache is therefore as exact as the tables,
and its cost depends on the number of changes and not on the number of tasks.

On PostgreSQL, events can commit out of the order of their positions. The cache does not wait for a missing
position. It remembers the gap, and reads it again until no transaction can fill it any more.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable
from heapq import heappop, heappush
from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, case, func, literal_column, select

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import TaskCompleted, TaskDeferred
from orchestrator.limits import MAX_POSITION
from orchestrator.queries import ready_tasks
from orchestrator.queries.index_scan_bounds import (
    FRONT,
    IndexEntry,
    IndexFloors,
    count_entries_after_commit,
)
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import DEADLINE_TASK
from orchestrator.store import log, rate_limits
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Query, Statement, constant, in_phase
from orchestrator.store.tables import EVENTS, TASKS

# With fewer running tasks and holds than this, reading the tables again is quicker than following the log. A
# hold is a pause that a `RetryAfter` puts on a fairness key or a whole queue.
MANY_TASKS = 32
# Once searches would scan this many dead index entries, the cache tracks where the live entries begin (the
# floors). The dead entries are counted every `COUNT_EVERY` transactions.
MANY_DEAD = 500
COUNT_EVERY = 32
# Busy workers' own transactions keep some dead entries too. Up to this many for each running task, and this
# many in all, are not held against the index.
_USUAL_DEAD_PER_TASK, _MAX_USUAL_DEAD = 4, 5_000
# A rebuild or an import can change rows without a new event, so the tables are read again after this long.
KEPT_S = 30.0
# Up to this many events are read from the log even if the tables have fewer rows.
_FEW_EVENTS = 256
# Finding out which gaps can no longer be filled takes a round trip, so up to this many are simply kept.
_FEW_GAPS = 4
# This sorts after every key, because keys are indexed as printable text.
_AFTER_ALL_KEYS = "\U0010ffff"
_TASK_FIELD = re.compile(r'\{"task":(\d+)')
_DELAY_FIELD = re.compile(r'"delay":([^,}]+)')

# The ranges of log positions that have not been seen yet, each as (low, high] and in order. The last range
# reaches to `MAX_POSITION`.
_Unseen = list[tuple[int, int]]


class _EventSummary(NamedTuple):
    """An `_EventSummary` is an event with just enough of its data to tell which task it is about."""

    position: int
    stream: str
    type: str
    at_us: int
    data: str


class _TaskChanges(NamedTuple):
    """`_TaskChanges` says which tasks, runs and `RetryAfter` pauses a batch of new events has touched."""

    # The type of the latest event of each (stream, task).
    tasks: dict[tuple[str, int], str]
    # The runs that have gained an event that is not about one task.
    runs: set[str]
    # The end times of the holds that a `RetryAfter` may have put on a key or a queue.
    hold_ends: set[int]
    unseen: _Unseen


_position = EVENTS.c.position
_in_range = _position > bindparam("low", type_=BigInteger), _position <= bindparam("high", type_=BigInteger)
# An event's data may be large, and the task's number is at its start.
_data = case(
    (EVENTS.c.type == constant(TaskDeferred.__name__), EVENTS.c.data),
    else_=func.substr(EVENTS.c.data, literal_column("1"), literal_column("24")),
)
_EVENTS = Query(
    _EventSummary,
    select(_position, EVENTS.c.stream, EVENTS.c.type, EVENTS.c.at_us, _data)
    .where(*_in_range)
    .order_by(_position)
    .limit(bindparam("limit")),
)
_POSITIONS = Statement(select(_position).where(*_in_range).order_by(_position))
_entries = select(*(TASKS.c[name] for name in IndexEntry._fields))
_RUNNING = Query(IndexEntry, in_phase(_entries, "running"))
_ONE_TASK = Query(
    IndexEntry, _entries.where(TASKS.c.stream == bindparam("stream"), TASKS.c.task == bindparam("task"))
)


class DeadEntries:
    """`DeadEntries` keeps a recent count of the entries that PostgreSQL has left in the task indexes."""

    def __init__(self) -> None:
        self.count = 0
        self._transactions_until_count = COUNT_EVERY
        self._counted_at = 0.0

    @property
    def are_many(self) -> bool:
        """Whether searches should skip the dead entries, by beginning at the floors of a `TaskCache`."""
        return self.count >= MANY_DEAD

    def count_if_due(self, connection: Connection) -> Callable[[], None] | None:
        """Queues a count if one is due, and returns the function that records it after the commit.

        Call this once in each transaction that searches the task indexes.
        """
        self._transactions_until_count -= 1
        # Counting many dead entries is slow too.
        if self._transactions_until_count > 0 or (self.are_many and steady() - self._counted_at < KEPT_S):
            return None
        self._transactions_until_count, self._counted_at = COUNT_EVERY, steady()
        if (counted := count_entries_after_commit(connection)) is None:
            return None

        def record() -> None:
            if census := counted():
                self.count = max(census.dead - min(_USUAL_DEAD_PER_TASK * census.live, _MAX_USUAL_DEAD), 0)
                # A count reads the live entries too, so it is made less often when there are many.
                self._transactions_until_count = max(COUNT_EVERY, census.live)

        return record


class TaskCache:
    """A `TaskCache` holds what a process needs to know about open tasks in order to claim more.

    It knows the running tasks, the fairness keys that are paused or at their limit, and where the live
    entries of the task indexes begin. It also sees what its own transaction has written, so it must be
    dropped if that transaction is rolled back.
    """

    def __init__(self, dead_entries: DeadEntries) -> None:
        self.floors: IndexFloors | None = None
        # The number of slots in use, by queue and by (queue, key).
        self.running_by_queue = Counter[str]()
        self.running_by_key = Counter[tuple[str, str]]()
        # When the hold on each (queue, key) ends. The key is "" if the whole queue is held.
        self.holds: dict[tuple[str, str], int] = {}
        self._hold_ends: list[tuple[int, tuple[str, str]]] = []
        self._running: dict[str, dict[int, IndexEntry]] = {}
        self._running_count = 0
        # For each queue: the `per_key` limit under which its full keys were found, and those keys by lane.
        self._full_keys: dict[str, tuple[int, dict[str, FullKeys]]] = {}
        self._unseen: _Unseen = [(0, MAX_POSITION)]
        self._kept_until = 0.0
        self._dead_entries = dead_entries

    @property
    def next_hold_end_us(self) -> int | None:
        """When the next `RetryAfter` pause of a queue or a fairness key ends."""
        return self._hold_ends[0][0] if self._hold_ends else None

    def refresh(self, connection: Connection, now_us: int) -> bool:
        """Brings the cache up to date, and returns whether any task may have changed since the last call."""
        is_kept = steady() < self._kept_until and (self.floors is not None) == self._dead_entries.are_many
        has_changed = self._follow_log(connection) if is_kept else None
        if has_changed is None:
            self._read_tables(connection, now_us)
        while self._hold_ends and self._hold_ends[0][0] <= now_us:
            until_us, held = heappop(self._hold_ends)
            if self.holds.get(held) == until_us:
                del self.holds[held]
                self._reopen(*held)
        return has_changed is not False

    def full_keys(self, lane: str, per_key: int) -> "FullKeys":
        """Returns the record of which fairness keys can start no task in a lane (one part of a queue).

        Such a key is paused by a `RetryAfter`, or is running `per_key` tasks already.
        """
        queue = read_lane(lane).queue
        known_limit, by_lane = self._full_keys.get(queue, (None, {}))
        if known_limit != per_key:
            by_lane = {}
            self._full_keys[queue] = per_key, by_lane

        def is_full(key: str) -> bool:
            return self.running_by_key[queue, key] >= per_key or (queue, key) in self.holds

        return by_lane.setdefault(lane, FullKeys(lane, is_full))

    def _read_tables(self, connection: Connection, now_us: int) -> None:
        """Fills the cache from the tables, and decides whether the next refresh reads only new events."""
        needs_floors = self._dead_entries.are_many
        is_kept = needs_floors or self._running_count + len(self.holds) >= MANY_TASKS
        if is_kept:
            # This comes before the tables are read, so that no change falls between the two.
            self._unseen = _skip_committed(connection, self._unseen)
        self._kept_until = steady() + KEPT_S if is_kept else 0.0
        running = connection.fetch_later(_RUNNING)
        holds = rate_limits.active_holds(connection, now_us)
        self.running_by_queue, self.running_by_key, self.holds, self._hold_ends = Counter(), Counter(), {}, []
        self._running, self._running_count, self._full_keys, self.floors = {}, 0, {}, None
        for entry in running():
            self._add_running(entry)
        for held, until_us in holds.items():
            self._add_hold(held, until_us)
        if needs_floors:
            self.floors = IndexFloors(dict.fromkeys(ready_tasks.lanes(connection), FRONT), self._all_running)

    def _follow_log(self, connection: Connection) -> bool | None:
        """Applies the new events, and returns whether any task has changed.

        Returns None, and changes nothing, if there are so many events that the tables are quicker to read.
        """
        # The search for new floors goes first. A task that appears below them later has an event to read.
        raise_floors = self.floors.advance_later(connection) if self.floors else None
        max_events = _FEW_EVENTS + self._running_count + len(self.holds) + self._dead_entries.count
        changes = _read_changes(connection, self._unseen, max_events)
        if changes is None:
            return None
        self._unseen, tasks = changes.unseen, dict(changes.tasks)
        for stream in changes.runs:
            # An undo gives a run's running tasks a time to stop by, and a compaction removes their events.
            for task in (*self._running.get(stream, ()), *([DEADLINE_TASK] if self.floors else ())):
                tasks.setdefault((stream, task), "")
        task_rows = [
            connection.fetch_later(_ONE_TASK, stream=stream, task=task)
            for (stream, task), event_type in tasks.items()
            if event_type != TaskCompleted.__name__
        ]
        hold_rows = [rate_limits.holds_ending_at(connection, until_us) for until_us in changes.hold_ends]
        connection.wait()
        entries = [entry for rows in task_rows for entry in rows()]
        removed = list(filter(None, (self._remove_running(stream, task) for stream, task in tasks)))
        for entry in entries:
            if entry.phase == "running":
                self._add_running(entry)
        for until_us, queue, key in (row for rows in hold_rows for row in rows):
            self._add_hold((queue, key), until_us)
        for entry in (*removed, *entries):
            if entry.key:
                self._reopen(read_lane(entry.lane).queue, entry.key)
        if self.floors and raise_floors:
            raise_floors()
            self.floors.lower(entries)
        return bool(tasks)

    def _all_running(self) -> list[IndexEntry]:
        return [entry for tasks in self._running.values() for entry in tasks.values()]

    def _add_running(self, entry: IndexEntry) -> None:
        self._running.setdefault(entry.stream, {})[entry.task] = entry
        self._count(entry, 1)

    def _remove_running(self, stream: str, task: int) -> IndexEntry | None:
        if entry := self._running.get(stream, {}).pop(task, None):
            self._count(entry, -1)
            if not self._running[stream]:
                del self._running[stream]
        return entry

    def _count(self, entry: IndexEntry, change: int) -> None:
        self._running_count += change
        if (lane := read_lane(entry.lane)).has_effects:
            key = lane.queue, entry.key or ""
            self.running_by_queue[lane.queue] += change
            self.running_by_key[key] += change
            if not self.running_by_key[key]:
                del self.running_by_key[key]

    def _add_hold(self, held: tuple[str, str], until_us: int) -> None:
        if until_us > self.holds.get(held, 0):
            self.holds[held] = until_us
            heappush(self._hold_ends, (until_us, held))

    def _reopen(self, queue: str, key: str) -> None:
        if queue in self._full_keys:
            _, by_lane = self._full_keys[queue]
            for full_keys in by_lane.values():
                full_keys.reopen(key)


class FullKeys:
    """`FullKeys` lets a search skip the fairness keys that are paused or at their concurrency limit.

    The cost does not grow with the number of such keys, because it remembers the ranges of keys in which no
    key has both a ready task and room to run it. Call `reopen` for each key that may have gained a task or
    room.
    """

    def __init__(self, lane: str, is_full: Callable[[str], bool]) -> None:
        self._lane = lane
        self._is_full = is_full
        # The ranges to skip, each as (low, high]. They are in order and do not overlap.
        self._lows: list[str] = []
        self._highs: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._lows)

    def keys_with_room(self, connection: Connection, after: str, limit: int) -> list[str]:
        """Returns the next fairness keys after `after` that have a ready task and room to run it."""
        found: list[str] = []
        while len(found) < limit and (after := self._skip_range(after)) != _AFTER_ALL_KEYS:
            page = ready_tasks.keys(connection, self._lane, after, limit)
            # A stretch without keys is remembered only next to a full key, or every key would add a range.
            low, is_in_range = after, self._ends_a_range(after)
            for key in page:
                if self._is_full(key):
                    is_in_range = True
                    continue
                if is_in_range:
                    self._add_range(low, _just_before(key))
                found.append(key)
                low, is_in_range = key, False
            after = page[-1] if len(page) == limit else _AFTER_ALL_KEYS
            if is_in_range:
                self._add_range(low, after)
        return found[:limit]

    def reopen(self, key: str) -> None:
        """Stops searches from skipping a fairness key, unless it is still paused or at its limit."""
        at = bisect_left(self._lows, key) - 1
        if at >= 0 and key <= self._highs[at] and not self._is_full(key):
            halves = (self._lows[at], _just_before(key)), (key, self._highs[at])
            self._lows[at : at + 1] = [low for low, high in halves if low < high]
            self._highs[at : at + 1] = [high for low, high in halves if low < high]

    def _skip_range(self, after: str) -> str:
        at = bisect_right(self._lows, after) - 1
        return max(after, self._highs[at]) if at >= 0 else after

    def _ends_a_range(self, key: str) -> bool:
        at = bisect_left(self._highs, key)
        return self._highs[at : at + 1] == [key]

    def _add_range(self, low: str, high: str) -> None:
        """Adds a range of keys to skip, and merges it with the ranges that it touches."""
        if low < high:
            touched = slice(bisect_left(self._highs, low), bisect_right(self._lows, high))
            self._lows[touched] = [min([low, *self._lows[touched]])]
            self._highs[touched] = [max([high, *self._highs[touched]])]


def _just_before(key: str) -> str:
    """Returns a string that sorts before `key`, with no possible key between the two."""
    return key[:-1] + chr(ord(key[-1]) - 1) + _AFTER_ALL_KEYS


def _read_changes(connection: Connection, unseen: _Unseen, max_events: int) -> _TaskChanges | None:
    """Reads the events at the log positions not seen yet, and returns what they have changed.

    Returns None if there are more than `max_events`.
    """
    if len(unseen) > _FEW_GAPS:
        unseen = _drop_dead_gaps(connection, unseen)
    results = [
        connection.fetch_later(_EVENTS, low=low, high=high, limit=max_events + 1) for low, high in unseen
    ]
    connection.wait()
    pages = [rows() for rows in results]
    if sum(map(len, pages)) > max_events:
        return None
    changes = _TaskChanges({}, set(), set(), [])
    for (low, high), events in zip(unseen, pages, strict=True):
        changes.unseen.extend(_still_unseen(low, high, [event.position for event in events]))
        for event in events:
            if not event.stream.startswith(RUN_PREFIX):
                continue
            if task := _TASK_FIELD.match(event.data):
                changes.tasks[event.stream, int(task[1])] = event.type
            else:
                changes.runs.add(event.stream)
            if event.type == TaskDeferred.__name__ and (delay := _DELAY_FIELD.search(event.data)):
                changes.hold_ends.add(event.at_us + micros(float(delay[1])))
    return changes


def _skip_committed(connection: Connection, unseen: _Unseen) -> _Unseen:
    """Returns the ranges of log positions that remain unseen once all committed events count as seen."""
    horizon = connection.horizon()
    settled = min(horizon, log.last_position(connection))
    unseen = [(max(low, settled), high) for low, high in unseen if high > settled]
    results = [connection.send(_POSITIONS, low=low, high=high) for low, high in unseen]
    connection.wait()
    return [
        gap
        for (low, high), rows in zip(unseen, results, strict=True)
        for gap in _still_unseen(low, high, [position for (position,) in rows])
    ]


def _drop_dead_gaps(connection: Connection, unseen: _Unseen) -> _Unseen:
    """Returns the `unseen` ranges of log positions, except those that no transaction can fill any more.

    A rollback leaves such a range empty for ever.
    """
    horizon = connection.horizon()
    first_events = {
        (low, high): connection.send(_EVENTS, low=low, high=high, limit=1)
        for low, high in unseen
        if high <= horizon
    }
    connection.wait()
    return [gap for gap in unseen if first_events.get(gap, True)]


def _still_unseen(low: int, high: int, seen: list[int]) -> _Unseen:
    """Returns the gaps that the `seen` log positions leave in the range (low, high]."""
    bounds = zip([low, *seen], [*(position - 1 for position in seen), high], strict=True)
    return [(start, end) for start, end in bounds if start < end]
