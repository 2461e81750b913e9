"""Queries on breakers and schedules. Each is a *register*: a stream whose latest event is its whole state."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from orchestrator.durations import to_datetime
from orchestrator.events.envelope import BREAKER_PREFIX, SCHEDULE_PREFIX
from orchestrator.events.types import Payload, ScheduleFired, ScheduleSet
from orchestrator.events.upcasting import decode
from orchestrator.rules.breaker import State, failures_of, probe_at, state_of
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement
from orchestrator.store.tables import REGISTERS

_BETWEEN = Statement(
    select(REGISTERS.c.stream, REGISTERS.c.due_us)
    .where(REGISTERS.c.stream >= bindparam("low"), REGISTERS.c.stream < bindparam("high"))
    .order_by(REGISTERS.c.stream)
)


class Head(NamedTuple):
    """A register's latest event. One that was never written has none."""

    event: Payload | None = None
    version: int = 0
    at_us: int = 0
    hash: bytes = b""


@dataclass(frozen=True, slots=True)
class BreakerStatus:
    """`failures` in a row count while it is closed. An open one lets a probe through from `probe_at`."""

    name: str
    state: State
    failures: int
    probe_at: datetime | None


@dataclass(frozen=True, slots=True)
class ScheduleStatus:
    """A `next_at` in the past means that no worker with the saga's code has been there to start it."""

    name: str
    saga: str
    input: Any
    cron: str
    timezone: str
    next_at: datetime
    last_run: str | None


def head(connection: Connection, stream: str) -> Head:
    record = log.latest_of(connection, stream)
    if record is None:
        return Head()
    return Head(decode(record, whole=True), record.version, record.at_us, record.hash)


def breaker(connection: Connection, name: str) -> BreakerStatus:
    event, _, at_us, _ = head(connection, BREAKER_PREFIX + name)
    probe_us = probe_at(event, at_us)
    return BreakerStatus(
        name, state_of(event), failures_of(event), to_datetime(probe_us) if probe_us else None
    )


def breakers(connection: Connection) -> list[BreakerStatus]:
    return [breaker(connection, name) for name, _ in _named(connection, BREAKER_PREFIX)]


def schedules(connection: Connection) -> list[ScheduleStatus]:
    found = []
    for name, due_us in _named(connection, SCHEDULE_PREFIX):
        event = head(connection, SCHEDULE_PREFIX + name).event
        if isinstance(event, ScheduleSet | ScheduleFired):
            last_run = event.run if isinstance(event, ScheduleFired) else None
            settings = event.saga, event.input, event.cron, event.timezone
            found.append(ScheduleStatus(name, *settings, to_datetime(due_us), last_run))
    return found


def _named(connection: Connection, prefix: str) -> list[tuple[str, Any]]:
    rows = connection.rows(_BETWEEN, low=prefix, high=prefix.replace(":", ";"))
    return [(stream.removeprefix(prefix), due_us) for stream, due_us in rows]
