"""Where the live entries of the tasks' indexes begin, so that a search can start past the dead ones.

While any transaction stays open, PostgreSQL keeps the entries of tasks that have moved on since it began.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import BigInteger, Text, bindparam, func, select, tuple_

from orchestrator.limits import MAX_POSITION
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, in_phase
from orchestrator.store.tables import TASKS

# (rank, origin): a search that begins after this passes over a whole run at once.
Place = tuple[int, int]
FRONT = (-MAX_POSITION, 0)

_TIMED = "delayed", "waiting"
_place = TASKS.c.lane, TASKS.c.rank, TASKS.c.origin
_after = (
    bindparam("lane", type_=Text),
    bindparam("rank", type_=BigInteger),
    bindparam("origin", type_=BigInteger),
)
_FIRST_READY = Statement(
    in_phase(select(*_place[1:]), "ready", "ready_by_lane")
    .where(tuple_(*_place) > tuple_(*_after), TASKS.c.lane <= bindparam("lane"))
    .order_by(*_place)
    .limit(1)
)
_FIRST_DUE = {
    phase: Statement(
        in_phase(select(TASKS.c.due_us), phase)
        .where(TASKS.c.due_us >= bindparam("floor", type_=BigInteger))
        .order_by(TASKS.c.due_us)
        .limit(1)
    )
    for phase in _TIMED
}
_RUNNING = Statement(in_phase(select(func.count()), "running"))


class IndexEntry(NamedTuple):
    """The columns by which an open task is indexed."""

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
    """Every ready task comes after the place of its lane, and no timer is due before the time of its phase.

    `running` are looked up by their own times, since one long step would keep a floor from rising.
    No worker that is still taken to be alive has a deadline before `workers_us`.
    """

    lanes: dict[str, Place]
    running: Callable[[], Iterable[IndexEntry]]
    due_us: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_TIMED, 0))
    workers_us: int = 0

    def lower(self, entries: Collection[IndexEntry]) -> None:
        for entry in entries:
            if entry.phase == "ready":
                place = entry.rank, entry.origin - 1
                self.lanes[entry.lane] = min(place, self.lanes.get(entry.lane, place))
            elif entry.phase in _TIMED and entry.due_us is not None:
                self.due_us[entry.phase] = min(entry.due_us, self.due_us[entry.phase])

    def ask_to_raise(self, connection: Connection) -> Callable[[], None]:
        """The searches share the next round trip. After that, the result moves each floor to a live entry."""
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
            self.lanes = {lane: (rank, origin - 1) for lane, rows in lanes.items() for rank, origin in rows}
            self.due_us |= {phase: rows[0][0] if rows else MAX_POSITION for phase, rows in times.items()}

        return apply

    def parameters(self) -> dict[str, object]:
        return {
            **{f"{phase}_us": floor for phase, floor in self.due_us.items()},
            "workers_us": self.workers_us,
            "running_us": list({entry.due_us for entry in self.running()}),
        }


class IndexCensus(NamedTuple):
    """The entries in the index of running tasks. The dead ones are those that PostgreSQL must keep."""

    live: int
    dead: int


def ask_for_census(connection: Connection) -> Callable[[], IndexCensus]:
    """It shares the next round trip. The first scan marks the entries that nobody can see, as any does."""
    index = f"{TASKS.name}_running"
    connection.send(_RUNNING)
    before, live, after = (
        connection.entries_read(index),
        connection.send(_RUNNING),
        connection.entries_read(index),
    )
    return lambda: IndexCensus(live[0][0], after[0][0] - before[0][0] - live[0][0])
