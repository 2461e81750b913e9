"""The projections' rows by stream, for checking them against the log and putting them right.

MERGED: The rows of runs and tasks, by name.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlalchemy import Table, bindparam, delete, select

from orchestrator.events.types import Role
from orchestrator.rules.state import Phase, Status
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Insert, S, Statement, among, indexed
from orchestrator.store.tables import DECISIONS, LABEL_PAIRS, LABELS, REGISTERS, RUNS, STAKES, TASKS


class RunFields(NamedTuple):
    origin: int
    stream: str
    saga: str
    plan: str
    status: Status
    outcome: str
    created_us: int
    ended_us: int | None
    error_step: str | None
    error: str | None
    awaits: str | None
    parent: str | None
    compacted: bool
    labels: str
    input: str
    unconsumed: str | None
    version: int


class TaskFields(NamedTuple):
    stream: str
    task: int
    step: str
    role: Role
    item: int | None
    urgency: int
    origin: int
    phase: Phase
    rank: int
    lane: str | None
    key: str | None
    since_us: int
    due_us: int | None
    revoke_us: int | None
    attempts: int
    fence: int
    owner: str | None
    disputed: bool
    awaits: str | None
    escalation: int | None
    error: str | None
    result: str | None


BY_STREAM = RUNS, TASKS, LABELS, LABEL_PAIRS, REGISTERS, DECISIONS, STAKES


def _by_stream(query: S, table: Table) -> S:
    return indexed(query, table, "by_stream") if table in (RUNS, LABELS, LABEL_PAIRS) else query


_BETWEEN = {
    table: Statement(
        _by_stream(select(table), table).where(
            table.c.stream > bindparam("low"), table.c.stream <= bindparam("high")
        )
    )
    for table in BY_STREAM
}
_CLEAR = [Statement(delete(table).where(among(table.c.stream, "streams"))) for table in BY_STREAM]
# A stray row of some other stream may have the key.
_WRITE = {
    table: Insert(table, replace=tuple(column.name for column in table.c if not column.primary_key))
    for table in BY_STREAM
}


def between(connection: Connection, low: str, high: str | None) -> dict[Table, list[Row]]:
    """Of the streams after `low`, up to and with `high`."""
    found = {
        table: connection.send(each, low=low, high=high or "\U0010ffff") for table, each in _BETWEEN.items()
    }
    connection.wait()
    return found


def replace(connection: Connection, streams: list[str], rows: Iterable[Mapping[Table, list[Row]]]) -> None:
    """These are now all the rows of these streams, whose locks the caller has."""
    for statement in _CLEAR:
        connection.send(statement, streams=streams)
    together: dict[Table, list[Row]] = {table: [] for table in BY_STREAM}
    for each in rows:
        for table, of_table in each.items():
            together[table] += of_table
    for table, of_table in together.items():
        connection.insert(_WRITE[table], of_table)
