"""What a process knows of the open tasks: those that run, the holds, the full keys, and the floors.

While there is little to know, each use reads it from the tables. Otherwise it is kept, and each use reads
the events since the last. So it is as exact as the tables, and its cost follows the changes, not the size.
"""

from collections import Counter
from collections.abc import Callable
from heapq import heappop, heappush

from sqlalchemy import bindparam, select

from orchestrator.clock import steady
from orchestrator.engine.full_keys import FullKeys
from orchestrator.events.types import TaskCompleted
from orchestrator.projections import changes, ready
from orchestrator.projections.floors import FRONT, Census, Entry, Floors, ask_for_census
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import DEADLINE
from orchestrator.store import rates
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, in_phase
from orchestrator.store.tables import TASKS

# Fewer running tasks and holds than this are quicker to read again than to follow in the log.
MANY_TASKS = 32
# The same for the dead entries that a search walks, which are counted once in so many transactions.
MANY_DEAD = 500
COUNT_EVERY = 32
# A rebuild or an import can change rows without a new event, so nothing is kept for longer.
KEPT_S = 30.0
# Up to this many events are read even where the tables have fewer rows.
_FEW_EVENTS = 256

_entries = select(*(TASKS.c[name] for name in Entry._fields))
_RUNNING = Statement(in_phase(_entries, "running"))
_ONE = Statement(_entries.where(TASKS.c.stream == bindparam("stream"), TASKS.c.task == bindparam("task")))


class TaskCache:
    """It takes in what its transaction has written, so it must be dropped if that is rolled back."""

    def __init__(self) -> None:
        self.floors: Floors | None = None
        # The slots that are taken, by queue, and by queue and key.
        self.taken = Counter[str]()
        self.taken_by_key = Counter[tuple[str, str]]()
        # Until when each queue and key is held.
        self.holds: dict[tuple[str, str], int] = {}
        self._hold_ends: list[tuple[int, tuple[str, str]]] = []
        self._running: dict[str, dict[int, Entry]] = {}
        self._size = 0
        # By queue: the `per_key` that they were found under, and those of each lane.
        self._full: dict[str, tuple[int, dict[str, FullKeys]]] = {}
        self._unseen = changes.EVERYTHING
        self._kept_until = 0.0
        self._dead = 0
        self._until_count = COUNT_EVERY
        self._census: Callable[[], Census] | None = None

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
            self._unseen = changes.skip(connection, self._unseen)
        self._kept_until = steady() + KEPT_S if is_kept else 0.0
        running = connection.send(_RUNNING)
        holds = rates.holds(connection, now_us)
        self.taken, self.taken_by_key, self.holds, self._hold_ends = Counter(), Counter(), {}, []
        self._running, self._size, self._full, self.floors = {}, 0, {}, None
        for entry in map(Entry._make, running):
            self._add(entry)
        for held, until_us in holds.items():
            self._hold(held, until_us)
        if has_floors:
            self.floors = Floors(dict.fromkeys(ready.lanes(connection), FRONT), self._all_running)

    def _follow(self, connection: Connection) -> bool | None:
        """None if the tables are quicker to read."""
        # Floors are raised first. Whatever comes under them meanwhile has an event that is read later.
        raise_floors = self.floors.ask_to_raise(connection) if self.floors else None
        found = changes.read(
            connection, self._unseen, _FEW_EVENTS + self._size + len(self.holds) + self._dead
        )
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
        holds = [rates.ending_at(connection, until_us) for until_us in found.holds]
        connection.wait()
        entries = [Entry._make(row) for rows in answers for row in rows]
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

    def _all_running(self) -> list[Entry]:
        return [entry for tasks in self._running.values() for entry in tasks.values()]

    def _add(self, entry: Entry) -> None:
        self._running.setdefault(entry.stream, {})[entry.task] = entry
        self._count(entry, 1)

    def _remove(self, stream: str, task: int) -> Entry | None:
        if entry := self._running.get(stream, {}).pop(task, None):
            self._count(entry, -1)
            if not self._running[stream]:
                del self._running[stream]
        return entry

    def _count(self, entry: Entry, more: int) -> None:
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
