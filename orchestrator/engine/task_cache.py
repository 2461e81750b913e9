"""What a process knows of the open tasks: those that run, the holds, the full keys, and the floors.

While there is little to know, each use reads it from the tables. Otherwise it is kept, and each use reads
the events since the last. So it is as exact as the tables, and its cost follows the changes, not the size.

MERGED: Reads from the log which tasks have changed since a process last looked.

On PostgreSQL, positions commit out of order. A reader here does not wait for them, as a follower does: it
keeps the gaps that it has passed, and looks into them again until nothing can come there.

MERGED: Passes over the keys of a lane that are full or held, at a cost that does not grow with their number.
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
from orchestrator.queries.index_floors import FRONT, IndexCensus, IndexEntry, IndexFloors, ask_for_census
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import DEADLINE
from orchestrator.store import log, rate_limits
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, constant, in_phase
from orchestrator.store.tables import EVENTS, TASKS

# It sorts after any key, since keys are indexed as printable text.
_END = "\U0010ffff"


class FullKeys:
    """Remembers the ranges of keys in which it has found none with both a ready task and room.

    Whoever keeps it must call `reopen` with each key that may have gained either.
    """

    def __init__(self, lane: str, is_full: Callable[[str], bool]) -> None:
        self._lane = lane
        self._is_full = is_full
        # In order, and apart. A range is after its low, and up to its high.
        self._lows: list[str] = []
        self._highs: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._lows)

    def others(self, connection: Connection, after: str, limit: int) -> list[str]:
        """The next keys that have a ready task and room."""
        found: list[str] = []
        while len(found) < limit and (after := self._past(after)) != _END:
            page = ready_tasks.keys(connection, self._lane, after, limit)
            # A stretch without keys is kept only beside a range, or there would be one for each key.
            low, is_closed = after, self._ends_a_range(after)
            for key in page:
                if self._is_full(key):
                    is_closed = True
                    continue
                if is_closed:
                    self._close(low, _just_before(key))
                found.append(key)
                low, is_closed = key, False
            after = page[-1] if len(page) == limit else _END
            if is_closed:
                self._close(low, after)
        return found[:limit]

    def reopen(self, key: str) -> None:
        at = bisect_left(self._lows, key) - 1
        if at >= 0 and key <= self._highs[at] and not self._is_full(key):
            halves = (self._lows[at], _just_before(key)), (key, self._highs[at])
            self._lows[at : at + 1] = [low for low, high in halves if low < high]
            self._highs[at : at + 1] = [high for low, high in halves if low < high]

    def _past(self, after: str) -> str:
        at = bisect_right(self._lows, after) - 1
        return max(after, self._highs[at]) if at >= 0 else after

    def _ends_a_range(self, key: str) -> bool:
        at = bisect_left(self._highs, key)
        return self._highs[at : at + 1] == [key]

    def _close(self, low: str, high: str) -> None:
        """It is joined with the ranges that it meets."""
        if low < high:
            met = slice(bisect_left(self._highs, low), bisect_right(self._lows, high))
            self._lows[met] = [min([low, *self._lows[met]])]
            self._highs[met] = [max([high, *self._highs[met]])]


def _just_before(key: str) -> str:
    """No other key lies between the two."""
    return key[:-1] + chr(ord(key[-1]) - 1) + _END


# Asking which gaps are final has a cost, so a few are just kept.
_FEW_GAPS = 4
_TASK = re.compile(r'\{"task":(\d+)')

# The positions yet to be seen: after the first of a pair, up to its second. The last pair has no end.
Unseen = list[tuple[int, int]]
EVERYTHING: Unseen = [(0, MAX_POSITION)]

_position = EVENTS.c.position
_in_gap = _position > bindparam("low", type_=BigInteger), _position <= bindparam("high", type_=BigInteger)
# An event's task is at the start of its data, which may be large.
_data = case(
    (EVENTS.c.type == constant(TaskDeferred.__name__), EVENTS.c.data),
    else_=func.substr(EVENTS.c.data, literal_column("1"), literal_column("24")),
)
_EVENTS = Statement(
    select(_position, EVENTS.c.stream, EVENTS.c.type, EVENTS.c.at_us, _data)
    .where(*_in_gap)
    .order_by(_position)
    .limit(bindparam("limit"))
)
_POSITIONS = Statement(select(_position).where(*_in_gap).order_by(_position))
_DELAY = re.compile(r'"delay":([^,}]+)')


class Changes(NamedTuple):
    """`tasks` has the type of each one's latest event. `runs` have had an event that is of no one task.

    `holds` are the times until which a RetryAfter may have held a key or a queue.
    """

    tasks: dict[tuple[str, int], str]
    runs: set[str]
    holds: set[int]
    unseen: Unseen


def read(connection: Connection, unseen: Unseen, most: int) -> Changes | None:
    """None if there are more events than `most`."""
    if len(unseen) > _FEW_GAPS:
        unseen = _drop_final(connection, unseen)
    answers = [connection.send(_EVENTS, low=low, high=high, limit=most + 1) for low, high in unseen]
    connection.wait()
    if sum(map(len, answers)) > most:
        return None
    found = Changes({}, set(), set(), [])
    for gap, events in zip(unseen, answers, strict=True):
        found.unseen.extend(_left_of(connection, gap, [event[0] for event in events]))
        for _, stream, kind, at_us, data in events:
            if not stream.startswith(RUN_PREFIX):
                continue
            if task := _TASK.match(data):
                found.tasks[stream, int(task[1])] = kind
            else:
                found.runs.add(stream)
            if kind == TaskDeferred.__name__ and (delay := _DELAY.search(data)):
                found.holds.add(at_us + micros(float(delay[1])))
    return found


def skip(connection: Connection, unseen: Unseen) -> Unseen:
    """Pass over all that has committed, for one who is about to read the tables afresh."""
    horizon = connection.horizon()
    settled = min(horizon, log.last_position(connection))
    unseen = [(max(low, settled), high) for low, high in unseen if high > settled]
    answers = [connection.send(_POSITIONS, low=low, high=high) for low, high in unseen]
    connection.wait()
    return [
        left
        for gap, rows in zip(unseen, answers, strict=True)
        for left in _left_of(connection, gap, [position for (position,) in rows])
    ]


def _drop_final(connection: Connection, unseen: Unseen) -> Unseen:
    """Without the gaps that are empty for good, as after a rollback."""
    horizon = connection.horizon()
    final = {
        gap: connection.send(_EVENTS, low=gap[0], high=gap[1], limit=1) for gap in unseen if gap[1] <= horizon
    }
    connection.wait()
    return [gap for gap in unseen if final.get(gap, True)]


def _left_of(connection: Connection, gap: tuple[int, int], seen: list[int]) -> Unseen:
    lows, highs = [gap[0], *seen], [*(position - 1 for position in seen), gap[1]]
    left = [(low, high) for low, high in zip(lows, highs, strict=True) if low < high]
    return left[-1:] if connection.exclusive else left


# Fewer running tasks and holds than this are quicker to read again than to follow in the log.
MANY_TASKS = 32
# The same for the dead entries that a search walks, which are counted once in so many transactions.
MANY_DEAD = 500
COUNT_EVERY = 32
# A rebuild or an import can change rows without a new event, so nothing is kept for longer.
KEPT_S = 30.0
# Up to this many events are read even where the tables have fewer rows.
_FEW_EVENTS = 256

_entries = select(*(TASKS.c[name] for name in IndexEntry._fields))
_RUNNING = Statement(in_phase(_entries, "running"))
_ONE = Statement(_entries.where(TASKS.c.stream == bindparam("stream"), TASKS.c.task == bindparam("task")))


class TaskCache:
    """It takes in what its transaction has written, so it must be dropped if that is rolled back."""

    def __init__(self) -> None:
        self.floors: IndexFloors | None = None
        # The slots that are taken, by queue, and by queue and key.
        self.taken = Counter[str]()
        self.taken_by_key = Counter[tuple[str, str]]()
        # Until when each queue and key is held.
        self.holds: dict[tuple[str, str], int] = {}
        self._hold_ends: list[tuple[int, tuple[str, str]]] = []
        self._running: dict[str, dict[int, IndexEntry]] = {}
        self._size = 0
        # By queue: the `per_key` that they were found under, and those of each lane.
        self._full: dict[str, tuple[int, dict[str, FullKeys]]] = {}
        self._unseen = EVERYTHING
        self._kept_until = 0.0
        self._dead = 0
        self._until_count = COUNT_EVERY
        self._census: Callable[[], IndexCensus] | None = None

    @property
    def next_hold_end_us(self) -> int | None:
        return self._hold_ends[0][0] if self._hold_ends else None

    def has_many_dead(self, connection: Connection) -> bool:
        """Whether searches should start from `floors`. Ask once in a transaction."""
        if self._census is not None:
            (live, self._dead), self._census = self._census(), None
            # Counting reads the live entries too, so it is rarer where they are many.
            self._until_count = max(COUNT_EVERY, live)
        self._until_count -= 1
        if self._until_count <= 0 and self._dead < MANY_DEAD:
            self._census = ask_for_census(connection)
        return self._dead >= MANY_DEAD

    def refresh(self, connection: Connection, now_us: int) -> bool:
        """Returns whether any task may have changed since the last time."""
        is_kept = steady() < self._kept_until and (self.floors is not None or self._dead < MANY_DEAD)
        has_changed = self._follow(connection) if is_kept else None
        if has_changed is None:
            self._load(connection, now_us)
        while self._hold_ends and self._hold_ends[0][0] <= now_us:
            until_us, held = heappop(self._hold_ends)
            if self.holds.get(held) == until_us:
                del self.holds[held]
                self._reopen(*held)
        return has_changed is not False

    def full_keys(self, lane: str, per_key: int) -> FullKeys:
        queue = read_lane(lane).queue
        if queue not in self._full or self._full[queue][0] != per_key:
            self._full[queue] = per_key, {}

        def is_full(key: str) -> bool:
            return self.taken_by_key[queue, key] >= per_key or (queue, key) in self.holds

        return self._full[queue][1].setdefault(lane, FullKeys(lane, is_full))

    def _load(self, connection: Connection, now_us: int) -> None:
        if self.floors is not None:
            census = ask_for_census(connection)
            connection.wait()
            self._dead = census().dead
        has_floors = self._dead >= MANY_DEAD
        is_kept = has_floors or self._size + len(self.holds) >= MANY_TASKS
        if is_kept:
            # Before the tables are read, so that no change falls between the two.
            self._unseen = skip(connection, self._unseen)
        self._kept_until = steady() + KEPT_S if is_kept else 0.0
        running = connection.send(_RUNNING)
        holds = rate_limits.holds(connection, now_us)
        self.taken, self.taken_by_key, self.holds, self._hold_ends = Counter(), Counter(), {}, []
        self._running, self._size, self._full, self.floors = {}, 0, {}, None
        for entry in map(IndexEntry._make, running):
            self._add(entry)
        for held, until_us in holds.items():
            self._hold(held, until_us)
        if has_floors:
            self.floors = IndexFloors(dict.fromkeys(ready_tasks.lanes(connection), FRONT), self._all_running)

    def _follow(self, connection: Connection) -> bool | None:
        """None if the tables are quicker to read."""
        # Floors are raised first. Whatever comes under them meanwhile has an event that is read later.
        raise_floors = self.floors.ask_to_raise(connection) if self.floors else None
        found = read(connection, self._unseen, _FEW_EVENTS + self._size + len(self.holds) + self._dead)
        if found is None:
            return None
        self._unseen, tasks = found.unseen, dict(found.tasks)
        for stream in found.runs:
            # An undo gives the running tasks a time to stop by, and a compaction removes their events.
            others = [*self._running.get(stream, ()), *([DEADLINE] if self.floors else ())]
            for task in others:
                tasks.setdefault((stream, task), "")
        answers = [
            connection.send(_ONE, stream=stream, task=task)
            for (stream, task), kind in tasks.items()
            if kind != TaskCompleted.__name__
        ]
        holds = [rate_limits.ending_at(connection, until_us) for until_us in found.holds]
        connection.wait()
        entries = [IndexEntry._make(row) for rows in answers for row in rows]
        ended = list(filter(None, (self._remove(*task) for task in tasks)))
        for entry in entries:
            if entry.phase == "running":
                self._add(entry)
        for until_us, queue, key in (row for rows in holds for row in rows):
            self._hold((queue, key), until_us)
        for entry in (*ended, *entries):
            if entry.key:
                self._reopen(read_lane(entry.lane).queue, entry.key)
        if self.floors and raise_floors:
            raise_floors()
            self.floors.lower(entries)
        return bool(tasks)

    def _all_running(self) -> list[IndexEntry]:
        return [entry for tasks in self._running.values() for entry in tasks.values()]

    def _add(self, entry: IndexEntry) -> None:
        self._running.setdefault(entry.stream, {})[entry.task] = entry
        self._count(entry, 1)

    def _remove(self, stream: str, task: int) -> IndexEntry | None:
        if entry := self._running.get(stream, {}).pop(task, None):
            self._count(entry, -1)
            if not self._running[stream]:
                del self._running[stream]
        return entry

    def _count(self, entry: IndexEntry, more: int) -> None:
        self._size += more
        if (lane := read_lane(entry.lane)).has_effects:
            key = lane.queue, entry.key or ""
            self.taken[lane.queue] += more
            self.taken_by_key[key] += more
            if not self.taken_by_key[key]:
                del self.taken_by_key[key]

    def _hold(self, held: tuple[str, str], until_us: int) -> None:
        if until_us > self.holds.get(held, 0):
            self.holds[held] = until_us
            heappush(self._hold_ends, (until_us, held))

    def _reopen(self, queue: str, key: str) -> None:
        if queue in self._full:
            for keys in self._full[queue][1].values():
                keys.reopen(key)
