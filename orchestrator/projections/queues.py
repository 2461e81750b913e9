"""Queue depth."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from sqlalchemy import func, select

from orchestrator.rules.graph import read_lane
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, in_phase
from orchestrator.store.tables import TASKS

_DEPTH = {
    phase: Statement(in_phase(select(TASKS.c.lane, func.count()).group_by(TASKS.c.lane), phase, index))
    for phase, index in (("ready", "ready_by_lane"), ("running", None), ("delayed", None))
}


@dataclass(frozen=True, slots=True)
class QueueStatus:
    """Counts of tasks. `delayed` ones wait for a retry, their start, or the end of a sleep."""

    name: str
    ready: int = 0
    running: int = 0
    delayed: int = 0


def queues(connection: Connection, declared: set[str]) -> list[QueueStatus]:
    """Every queue with open tasks, and the `declared` ones even when they are empty."""
    depth: dict[str, Counter[str]] = defaultdict(Counter, {name: Counter() for name in declared})
    for phase, statement in _DEPTH.items():
        for lane, count in connection.rows(statement):
            depth[read_lane(lane)[0]][phase] += count
    return [QueueStatus(name, **depth[name]) for name in sorted(depth)]


def lanes_held(connection: Connection) -> set[str]:
    """Those that have a running task."""
    return {lane for lane, _ in connection.rows(_DEPTH["running"])}
