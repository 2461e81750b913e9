"""This module tracks where the live entries of the task indexes begin, so that searches skip dead entries.

While any transaction stays open, PostgreSQL keeps the old index entries of every task that has changed since
that transaction began. They pile up at the front of the indexes, and each search would have to scan them.
A floor is a point in an index below which no entry is live.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import BigInteger, Text, bindparam, func, select, tuple_

from orchestrator.limits import MAX_POSITION
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Statement, in_phase
from orchestrator.store.tables import TASKS


class IndexPosition(NamedTuple):
    """An `IndexPosition` is a point in the order in which ready tasks are claimed.

    It names no single task. Tasks with the same rank and the same root run share a position, so a search that
    begins after that position skips them all.
    """

    rank: int
    origin: int


FRONT = IndexPosition(-MAX_POSITION, 0)

_TIMED_PHASES = "delayed", "waiting"
_position = TASKS.c.lane, TASKS.c.rank, TASKS.c.origin
_after = (
    bindparam("lane", type_=Text),
    bindparam("rank", type_=BigInteger),
    bindparam("origin", type_=BigInteger),
)
_FIRST_READY = Statement(
    in_phase(select(TASKS.c.rank, TASKS.c.origin), "ready", "ready_by_lane")
    .where(tuple_(*_position) > tuple_(*_after), TASKS.c.lane <= bindparam("lane"))
    .order_by(*_position)
    .limit(1)
)
_FIRST_DUE = {
    phase: Statement(
        in_phase(select(TASKS.c.due_us), phase)
        .where(TASKS.c.due_us >= bindparam("floor", type_=BigInteger))
        .order_by(TASKS.c.due_us)
        .limit(1)
    )
    for phase in _TIMED_PHASES
}
_RUNNING = Statement(in_phase(select(func.count()), "running"))


class IndexEntry(NamedTuple):
    """An `IndexEntry` holds the columns by which an open task is indexed."""

    stream: str
    task: int
    phase: str
    lane: str
    key: str | None
    rank: int
    origin: int
    due_us: int | None


@dataclass(slots=True)
class IndexFloors:
    """`IndexFloors` holds, for each index of tasks, the point below which all its entries are dead.

    PostgreSQL keeps dead entries while an old transaction is open. Searches start at these floors to skip
    them.
    """

    # Every ready task comes after the position given for its lane.
    lanes: dict[str, IndexPosition]
    # Running tasks are looked up by their exact due times, since one long step would hold a floor down.
    running: Callable[[], Iterable[IndexEntry]]
    # No delayed or waiting task is due before the time given for its phase.
    due_us: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_TIMED_PHASES, 0))
    # No worker that still counts as alive has an earlier deadline.
    workers_us: int = 0

    def lower(self, entries: Collection[IndexEntry]) -> None:
        """Moves the starting points of index searches back, to include these new or changed tasks."""
        for entry in entries:
            if entry.phase == "ready":
                position = IndexPosition(entry.rank, entry.origin - 1)
                self.lanes[entry.lane] = min(position, self.lanes.get(entry.lane, position))
            elif entry.phase in _TIMED_PHASES and entry.due_us is not None:
                self.due_us[entry.phase] = min(entry.due_us, self.due_us[entry.phase])

    def advance_later(self, connection: Connection) -> Callable[[], None]:
        """Queues a query for the first live entry of each task index, from where its searches now start.

        Returns a function that moves the starting points up to those entries. Call that function after the
        next round trip.
        """
        lanes = {
            lane: connection.send(_FIRST_READY, lane=lane, rank=rank, origin=origin)
            for lane, (rank, origin) in self.lanes.items()
        }
        times = {
            phase: connection.send(_FIRST_DUE[phase], floor=floor)
            for phase, floor in self.due_us.items()
            if floor < MAX_POSITION
        }

        def apply() -> None:
            self.lanes = {
                lane: IndexPosition(rank, origin - 1) for lane, rows in lanes.items() for rank, origin in rows
            }
            for phase, rows in times.items():
                [(self.due_us[phase],)] = rows or [(MAX_POSITION,)]

        return apply

    def parameters(self) -> dict[str, object]:
        """Returns the starting points of index searches, as parameters for the timer queries."""
        return {
            **{f"{phase}_us": floor for phase, floor in self.due_us.items()},
            "workers_us": self.workers_us,
            "running_us": list({entry.due_us for entry in self.running()}),
        }


class IndexCensus(NamedTuple):
    """An `IndexCensus` counts the live and the dead entries in the index of running tasks."""

    live: int
    dead: int


def count_entries_after_commit(connection: Connection) -> Callable[[], IndexCensus | None] | None:
    """Queues a count of the live and the dead entries in the index of running tasks.

    Returns a function that gives the counts after the commit, or None if the database keeps no dead entries.

    The index is scanned twice. The first scan lets PostgreSQL mark the entries that no transaction can see,
    so the second reads only the live entries and the dead ones that PostgreSQL must keep.
    """
    totals, counts = [], []
    for _ in range(2):
        if (total := connection.index_entries_read(f"{TASKS.name}_running")) is None:
            return None
        totals.append(total)
        counts.append(connection.read_after_commit(_RUNNING))
    before, live, after = totals[1], counts[1], connection.index_entries_read(f"{TASKS.name}_running")

    def result() -> IndexCensus | None:
        if not (after and after.done):
            return None
        [(read_before,)], [(running,)], [(read_after,)] = before, live, after
        return IndexCensus(running, read_after - read_before - running)

    return result
