"""Reads from the log which tasks have changed since a process last looked.

On PostgreSQL, positions commit out of order. A reader here does not wait for them, as a follower does: it
keeps the gaps that it has passed, and looks into them again until nothing can come there.
"""

import re
from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, case, func, literal_column, select

from orchestrator.durations import micros
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import TaskDeferred
from orchestrator.limits import MAX_POSITION
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, constant
from orchestrator.store.tables import EVENTS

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
