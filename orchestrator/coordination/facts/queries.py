"""This module reads shared facts (versioned values) directly from the event log.

It also reads their declared types, and the triggers that start a run when a fact is written.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from sqlalchemy import func, select

from orchestrator.durations import to_datetime
from orchestrator.events.decoding import decode, misplaced
from orchestrator.events.envelope import FACT_PREFIX, TRIGGER_PREFIX, TYPE_PREFIX, Record
from orchestrator.events.facts_and_markers import FactTypeSet, FactWritten, TriggerSet
from orchestrator.queries import non_run_streams
from orchestrator.queries.saga_plans import Plans
from orchestrator.saga.fact import Fact
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.statement_builders import Statement, begins_with, bounds
from orchestrator.store.tables import REGISTERS

P = TypeVar("P")

_PAGE = 100
_COUNT = Statement(select(func.count()).select_from(REGISTERS).where(begins_with(REGISTERS.c.stream)))


@dataclass(frozen=True, slots=True)
class TriggerStatus:
    """A `TriggerStatus` describes a trigger, which starts a run when a fact (a shared value) is written.

    Writing a fact whose key matches one of the patterns in `on` starts a run of this version of the saga.
    """

    saga: str
    saga_version: int
    on: list[str]
    max_depth: int


def latest(connection: Connection, keys: Iterable[str]) -> dict[str, Fact]:
    """Returns the latest version of each shared fact (a versioned value), by key.

    A fact that was never written has version 0.
    """
    wanted = list(keys)
    records = log.latest_of_each(connection, [FACT_PREFIX + key for key in wanted])
    return {
        key: Fact(key, None, 0) if record is None else _fact(record)
        for key, record in zip(wanted, records, strict=True)
    }


def history(connection: Connection, key: str, after_version: int, limit: int) -> list[Fact]:
    """Returns the versions of a shared fact (a versioned value) after `after_version`, oldest first."""
    return list(map(_fact, log.of_stream(connection, FACT_PREFIX + key, after_version, limit)))


def at_version(connection: Connection, key: str, version: int) -> Fact:
    """Returns a shared fact (a versioned value) as it was at one version."""
    return history(connection, key, version - 1, 1)[0] if version else Fact(key, None, 0)


def at_versions(connection: Connection, versions: Mapping[str, int]) -> dict[str, Fact]:
    """Returns each shared fact (a versioned value) at the version that `versions` gives for its key."""
    return {key: at_version(connection, key, version) for key, version in versions.items()}


def list_by_prefix(connection: Connection, prefix: str, after: str | None, limit: int) -> list[Fact]:
    """Returns one page of the shared facts (versioned values) whose keys begin with `prefix`, in order."""
    return list(map(_fact, non_run_streams.latest_under(connection, FACT_PREFIX, prefix, after, limit)))


def count(connection: Connection, prefix: str) -> int:
    """Counts the shared facts (versioned values) whose keys begin with `prefix`."""
    [(total,)] = connection.rows(_COUNT, **bounds(FACT_PREFIX, prefix))
    return int(total)


def sole_writer(connection: Connection, key: str, after_version: int) -> tuple[str | None, int | None] | None:
    """Returns the run and task that wrote every version of a shared value after `after_version`.

    Returns None unless those versions have exactly one writer.
    """
    writers: set[tuple[str | None, int | None]] = set()
    while len(writers) < 2 and (
        records := log.of_stream(connection, FACT_PREFIX + key, after_version, _PAGE)
    ):
        writers |= {(event.run, event.task) for event in map(_decode_write, records)}
        after_version = records[-1].version
    return writers.pop() if len(writers) == 1 else None


def typed_patterns(connection: Connection) -> list[str]:
    """Returns the key patterns for whose shared values some application has declared a type."""
    return [
        pattern
        for pattern, event in _latest_events(connection, TYPE_PREFIX, FactTypeSet).items()
        if event.typed
    ]


def triggers(connection: Connection) -> dict[str, TriggerSet]:
    """Returns the active triggers, which start a saga when a shared value is written, by the saga's name."""
    return _latest_events(connection, TRIGGER_PREFIX, TriggerSet)


def trigger_statuses(connection: Connection, plans: Plans) -> list[TriggerStatus]:
    """Returns the status of each active trigger, which starts a saga when a shared value is written."""
    return [
        TriggerStatus(saga, plans.graph(connection, each.plan).plan.version, each.patterns, each.max_depth)
        for saga, each in triggers(connection).items()
    ]


def _latest_events(connection: Connection, prefix: str, kind: type[P]) -> dict[str, P]:
    """Returns the latest event of each stream under `prefix`, by name, if that event has the type `kind`.

    An event from a later release raises `Unreadable`. Skipping it could make a write to a shared value miss a
    type check, or fail to start a run.
    """
    records = non_run_streams.latest_under(connection, prefix)
    events = {record.stream.removeprefix(prefix): decode(record, whole=True) for record in records}
    return {name: event for name, event in events.items() if isinstance(event, kind)}


def _decode_write(record: Record) -> FactWritten:
    event = decode(record, whole=True)
    if not isinstance(event, FactWritten):
        raise misplaced(record)
    return event


def _fact(record: Record) -> Fact:
    event = _decode_write(record)
    return Fact(event.key, event.value, record.version, to_datetime(record.at_us), record.actor, event.run)
