"""This module reads registers: streams whose latest event holds their whole state, such as schedules."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import and_, bindparam, select

from orchestrator.durations import to_datetime
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import BREAKER_PREFIX, SCHEDULE_PREFIX, Record
from orchestrator.events.types import Payload, ScheduleFired, ScheduleSet
from orchestrator.limits import MAX_COUNT
from orchestrator.rules.circuit_breaker import State, failures_of, probe_at, state_of
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Statement, begins_with, bounds
from orchestrator.store.tables import EVENTS, REGISTERS

_DUE_TIMES = Statement(
    select(REGISTERS.c.stream, REGISTERS.c.due_us)
    .where(begins_with(REGISTERS.c.stream))
    .order_by(REGISTERS.c.stream)
)
_is_latest = and_(EVENTS.c.stream == REGISTERS.c.stream, EVENTS.c.version == REGISTERS.c.version)
_LATEST = Statement(
    select(EVENTS)
    .join_from(REGISTERS, EVENTS, _is_latest)
    .where(begins_with(REGISTERS.c.stream))
    .order_by(REGISTERS.c.stream)
    .limit(bindparam("limit"))
)


class Head(NamedTuple):
    """A `Head` is the latest event of a stream, with its version, time and hash.

    An empty stream has version 0.
    """

    event: Payload | None = None
    version: int = 0
    at_us: int = 0
    hash: bytes = b""


@dataclass(frozen=True, slots=True)
class BreakerStatus:
    """A `BreakerStatus` is the current state of a circuit breaker.

    While the breaker is closed, `failures` counts the failures in a row. An open breaker lets one trial
    attempt through from the time `probe_at`.
    """

    name: str
    state: State
    failures: int
    probe_at: datetime | None


@dataclass(frozen=True, slots=True)
class ScheduleStatus:
    """A `ScheduleStatus` describes a recorded schedule, which starts runs of a saga at recurring times.

    If `next_at` is in the past, no worker with the saga's code has been running to start the run.
    """

    name: str
    saga: str
    input: Any
    cron: str
    timezone: str
    next_at: datetime
    last_run: str | None


def head(connection: Connection, stream: str) -> Head:
    """Reads the latest event of a stream."""
    return head_of(log.latest_of(connection, stream))


def head_of(record: Record | None) -> Head:
    """Decodes the record of a stream's latest event. None stands for an empty stream."""
    if record is None:
        return Head()
    return Head(decode(record, whole=True), record.version, record.at_us, record.hash)


def latest_under(
    connection: Connection, kind: str, prefix: str = "", after: str | None = None, limit: int = MAX_COUNT
) -> list[Record]:
    """Returns the latest event of each stream whose name begins with `kind` + `prefix`, in order of name.

    It covers only the streams whose latest event holds their whole state, such as schedules.
    """
    return list(map(Record._make, connection.rows(_LATEST, **bounds(kind, prefix, after), limit=limit)))


def breaker(connection: Connection, name: str) -> BreakerStatus:
    """Returns a circuit breaker's status. A breaker that has never counted a failure is closed."""
    latest = head(connection, BREAKER_PREFIX + name)
    event, probe_us = latest.event, probe_at(latest.event, latest.at_us)
    return BreakerStatus(
        name, state_of(event), failures_of(event), to_datetime(probe_us) if probe_us else None
    )


def breakers(connection: Connection) -> list[BreakerStatus]:
    """Returns the status of every circuit breaker that has counted a failure, by name."""
    return [breaker(connection, name) for name, _ in _due_times(connection, BREAKER_PREFIX)]


def schedules(connection: Connection) -> list[ScheduleStatus]:
    """Returns the schedules that are in force, by name."""
    found = []
    for name, due_us in _due_times(connection, SCHEDULE_PREFIX):
        event = head(connection, SCHEDULE_PREFIX + name).event
        if isinstance(event, ScheduleSet | ScheduleFired):
            last_run = event.run if isinstance(event, ScheduleFired) else None
            settings = event.saga, event.input, event.cron, event.timezone
            found.append(ScheduleStatus(name, *settings, to_datetime(due_us), last_run))
    return found


def _due_times(connection: Connection, prefix: str) -> list[tuple[str, Any]]:
    rows = connection.rows(_DUE_TIMES, **bounds(prefix))
    return [(stream.removeprefix(prefix), due_us) for stream, due_us in rows]
