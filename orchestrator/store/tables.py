"""The tables. They have their own metadata and a name prefix, so they can share a user's database.

Times are microseconds since 1970 UTC, and JSON is kept as text. Writers pass rows in column order.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Connection,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
    event,
    text,
)
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

from orchestrator.store import label_pairs

VERSION_TABLE = "orchestrator_alembic_version"
# The workers that a sweep may yet find dead.
PRESENT = "state NOT IN ('dead', 'stopped')"
# The runs that a compaction may yet take.
UNCOMPACTED = "ended_us IS NOT NULL AND NOT compacted"
# The child runs in which a step may be waiting for a signal.
OPEN_CHILD = "parent IS NOT NULL AND ended_us IS NULL"

# SQLite generates keys only for a column that is spelt INTEGER.
Position = BigInteger().with_variant(Integer(), "sqlite")
# Indexed text is compared byte by byte: quicker, and untouched by an upgrade of the server's locales.
Key: Any = Text().with_variant(Text(collation="C"), "postgresql")


class Base(SQLModel, registry=registry()):
    pass


def _partial(name: str, where: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


class EventRow(Base, table=True):
    """The log. Triggers refuse any change to a row, and the removal of one that no snapshot covers."""

    __tablename__ = "orchestrator_events"
    __table_args__ = (
        UniqueConstraint("stream", "version", name="orchestrator_events_by_stream"),
        {"sqlite_autoincrement": True},
    )

    position: int = Field(primary_key=True, sa_type=Position)
    stream: str = Field(sa_type=Key)
    version: int
    type: str = Field(sa_type=Text)
    schema_version: int
    at_us: int = Field(sa_type=BigInteger)
    actor: str = Field(sa_type=Text)
    cause: int | None
    data: str = Field(sa_type=Text)
    hash: bytes = Field(sa_type=LargeBinary)


class RunRow(Base, table=True):
    """Projection. `origin` is the position of the run's first event."""

    __tablename__ = "orchestrator_runs"
    __table_args__ = (
        Index("orchestrator_runs_by_stream", "stream", unique=True),
        Index("orchestrator_runs_by_status", "status", "origin"),
        Index("orchestrator_runs_by_saga", "saga", "origin"),
        Index("orchestrator_runs_by_time", "created_us", "origin"),
        _partial("orchestrator_runs_by_parent", "parent IS NOT NULL", "parent", "origin"),
        _partial("orchestrator_runs_uncompacted", UNCOMPACTED, "ended_us", "origin"),
        _partial("orchestrator_runs_open_children", OPEN_CHILD, "origin"),
    )

    origin: int = Field(primary_key=True, sa_type=Position, sa_column_kwargs={"autoincrement": False})
    stream: str = Field(sa_type=Key)
    saga: str = Field(sa_type=Key)
    plan: str = Field(sa_type=Text)
    status: str = Field(sa_type=Key)
    outcome: str = Field(sa_type=Text)
    created_us: int = Field(sa_type=BigInteger)
    ended_us: int | None = Field(sa_type=BigInteger)
    error_step: str | None = Field(sa_type=Text)
    error: str | None = Field(sa_type=Text)
    awaits: str | None = Field(sa_type=Text)
    parent: str | None = Field(sa_type=Key)
    compacted: bool
    labels: str = Field(sa_type=Text)
    input: str = Field(sa_type=Text)
    unconsumed: str | None = Field(sa_type=Text)


class LabelRow(Base, table=True):
    """Projection: finds runs by label."""

    __tablename__ = "orchestrator_labels"
    __table_args__ = (
        Index("orchestrator_labels_by_stream", "stream"),
        {"sqlite_with_rowid": False},
    )

    key: str = Field(primary_key=True, sa_type=Key)
    value: str = Field(primary_key=True, sa_type=Key)
    origin: int = Field(primary_key=True, sa_type=BigInteger)
    stream: str = Field(sa_type=Key)


class LabelPairRow(Base, table=True):
    """Projection: finds runs by two labels. A trigger writes it; see `label_pairs.py`."""

    __tablename__ = "orchestrator_label_pairs"
    __table_args__ = (
        Index("orchestrator_label_pairs_by_stream", "stream"),
        {"sqlite_with_rowid": False},
    )

    one: str = Field(primary_key=True, sa_type=Key)
    other: str = Field(primary_key=True, sa_type=Key)
    origin: int = Field(primary_key=True, sa_type=BigInteger)
    stream: str = Field(sa_type=Key)


class TallyRow(Base, table=True):
    """Projection: the rows add up to the number of runs that have ended in each way."""

    __tablename__ = "orchestrator_tallies"

    shard: int = Field(primary_key=True, sa_column_kwargs={"autoincrement": False})
    completed: int = Field(sa_type=BigInteger)
    compensated: int = Field(sa_type=BigInteger)
    cancelled: int = Field(sa_type=BigInteger)
    abandoned: int = Field(sa_type=BigInteger)


def _while(phase: str, name: str, *columns: str) -> Index:
    """An index of the tasks in one phase, so that finished tasks cost a claim nothing."""
    return _partial(f"orchestrator_tasks_{name}", f"phase = '{phase}'", *columns)


class TaskRow(Base, table=True):
    """Projection. Ready tasks are claimed in the order of `rank`, `origin`, `task`; see `rules/order.py`.

    A child's tasks have the `origin` of its root, so a family has one place in line, as it has one lock.
    """

    __tablename__ = "orchestrator_tasks"
    __table_args__ = (
        _while("ready", "ready", "rank", "origin", "task"),
        _while("ready", "ready_by_lane", "lane", "rank", "origin", "task", "since_us"),
        _partial(
            "orchestrator_tasks_ready_by_key",
            "phase = 'ready' AND key IS NOT NULL",
            "lane",
            "key",
            "rank",
            "origin",
            "task",
        ),
        _partial("orchestrator_tasks_delayed_by_lane", "phase = 'delayed' AND awaits IS NULL", "lane"),
        _while("delayed", "delayed", "due_us"),
        _while("running", "running", "due_us"),
        _while("waiting", "waiting", "due_us"),
        _while("waiting", "waiting_for", "awaits", "origin"),
        _partial("orchestrator_tasks_waiting_hooks", "phase = 'waiting' AND role = 'hook'", "step"),
        _while("escalated", "escalated", "due_us", "stream", "escalation"),
        {"sqlite_with_rowid": False},
    )

    stream: str = Field(primary_key=True, sa_type=Key)
    task: int = Field(primary_key=True)
    step: str = Field(sa_type=Text)
    role: str = Field(sa_type=Text)
    item: int | None
    urgency: int
    origin: int = Field(sa_type=BigInteger)
    phase: str = Field(sa_type=Text)
    rank: int = Field(sa_type=BigInteger)
    lane: str | None = Field(sa_type=Key)
    key: str | None = Field(sa_type=Key)
    since_us: int = Field(sa_type=BigInteger)
    due_us: int | None = Field(sa_type=BigInteger)
    revoke_us: int | None = Field(sa_type=BigInteger)
    attempts: int
    fence: int
    owner: str | None = Field(sa_type=Text)
    disputed: bool
    awaits: str | None = Field(sa_type=Key)
    escalation: int | None
    error: str | None = Field(sa_type=Text)
    result: str | None = Field(sa_type=Text)


class RegisterRow(Base, table=True):
    """Projection: the streams whose state is their latest event, and when each is due."""

    __tablename__ = "orchestrator_registers"
    __table_args__ = (Index("orchestrator_registers_by_due", "due_us"), {"sqlite_with_rowid": False})

    stream: str = Field(primary_key=True, sa_type=Key)
    version: int
    due_us: int | None = Field(sa_type=BigInteger)


class DecisionRow(Base, table=True):
    """Projection. `since_us` is when it came into its state. `run` and `step` are those that opened it."""

    __tablename__ = "orchestrator_decisions"
    __table_args__ = (
        Index("orchestrator_decisions_by_state", "state", "stream"),
        _partial("orchestrator_decisions_due", "due_us IS NOT NULL", "due_us"),
        _partial(
            "orchestrator_decisions_escalated", "escalation IS NOT NULL", "since_us", "stream", "escalation"
        ),
        {"sqlite_with_rowid": False},
    )

    stream: str = Field(primary_key=True, sa_type=Key)
    kind: str = Field(sa_type=Text)
    run: str | None = Field(sa_type=Key)
    step: str | None = Field(sa_type=Text)
    state: str = Field(sa_type=Key)
    since_us: int = Field(sa_type=BigInteger)
    due_us: int | None = Field(sa_type=BigInteger)
    escalation: int | None


class StakeRow(Base, table=True):
    """Projection: the claims on markers that are neither released nor expired."""

    __tablename__ = "orchestrator_stakes"
    __table_args__ = ({"sqlite_with_rowid": False},)

    stream: str = Field(primary_key=True, sa_type=Key)
    sequence: int = Field(primary_key=True)
    agent: str = Field(sa_type=Text)
    until_us: int = Field(sa_type=BigInteger)
    run: str | None = Field(sa_type=Text)
    task: int = Field(sa_column_kwargs={"server_default": "0"})


class ReminderRow(Base, table=True):
    """Not from the log: a stream that the next sweep must look at. Tokens sort by age."""

    __tablename__ = "orchestrator_reminders"
    __table_args__ = (Index("orchestrator_reminders_by_stream", "stream"), {"sqlite_with_rowid": False})

    token: str = Field(primary_key=True, sa_type=Key)
    stream: str = Field(sa_type=Key)


class ViewRow(Base, table=True):
    """Not from the log: the checkpoint of a user's view, which commits with its rows, and its lease."""

    __tablename__ = "orchestrator_views"

    name: str = Field(primary_key=True, sa_type=Key)
    position: int = Field(sa_type=BigInteger)
    fresh: bool
    can_reset: bool
    owner: str | None = Field(sa_type=Text)
    until_us: int = Field(sa_type=BigInteger)
    error: str | None = Field(sa_type=Text)


class LeaseRow(Base, table=True):
    """Not from the log: a claim's latest renewal, and its progress as JSON. Without either it has no row."""

    __tablename__ = "orchestrator_leases"
    __table_args__ = (
        Index("orchestrator_leases_by_deadline", "deadline_us"),
        {"sqlite_with_rowid": False},
    )

    stream: str = Field(primary_key=True, sa_type=Key)
    fence: int = Field(primary_key=True)
    deadline_us: int = Field(sa_type=BigInteger)
    progress: str | None = Field(sa_type=Text)


class WorkerRow(Base, table=True):
    """Not from the log: a worker's latest heartbeat."""

    __tablename__ = "orchestrator_workers"
    __table_args__ = (_partial("orchestrator_workers_present", PRESENT, "deadline_us"),)

    name: str = Field(primary_key=True, sa_type=Key)
    steals: int = Field(sa_type=BigInteger)
    state: str = Field(sa_type=Text)
    kind: str = Field(sa_type=Text)
    host: str = Field(sa_type=Text)
    pid: int
    concurrency: int
    seen_us: int = Field(sa_type=BigInteger)
    deadline_us: int = Field(sa_type=BigInteger)
    queues: str = Field(sa_type=Text)
    tags: str = Field(sa_type=Text)
    codes: str = Field(sa_type=Text)
    asked: str = Field(sa_type=Text)
    blocked_by: str | None = Field(sa_type=Text)
    via: str | None = Field(default=None, sa_type=Text)


class BucketRow(Base, table=True):
    """Not from the log: a booking under a rate, which allows no other start until `next_us`."""

    __tablename__ = "orchestrator_buckets"
    __table_args__ = (Index("orchestrator_buckets_by_time", "next_us"), {"sqlite_with_rowid": False})

    name: str = Field(primary_key=True, sa_type=Key)
    next_us: int = Field(primary_key=True, sa_type=BigInteger)


class HoldRow(Base, table=True):
    """Not from the log: a RetryAfter holds a key, or with the key "" a whole queue.

    Each is a row of its own, so that no writer waits for another.
    """

    __tablename__ = "orchestrator_holds"
    __table_args__ = ({"sqlite_with_rowid": False},)

    until_us: int = Field(primary_key=True, sa_type=BigInteger)
    queue: str = Field(primary_key=True, sa_type=Key)
    key: str = Field(primary_key=True, sa_type=Key)


class PlaceRow(Base, table=True):
    """Not from the log: a folder that archive files or artifacts were written to."""

    __tablename__ = "orchestrator_places"

    kind: str = Field(primary_key=True, sa_type=Key)
    url: str = Field(primary_key=True, sa_type=Key)
    chosen_us: int = Field(sa_type=BigInteger)


class ClockRow(Base, table=True):
    """Not from the log: how far `testing.advance` has moved the clock. Outside tests it is empty."""

    __tablename__ = "orchestrator_clock"

    ahead_us: int = Field(primary_key=True, sa_type=BigInteger, sa_column_kwargs={"autoincrement": False})


class SignInRow(Base, table=True):
    """Not from the log: a session of the console."""

    __tablename__ = "orchestrator_sign_ins"

    hash: str = Field(primary_key=True, sa_type=Key)
    name: str = Field(sa_type=Text)
    bond: str = Field(sa_type=Text)
    until_us: int = Field(sa_type=BigInteger)


class GapRow(Base, table=True):
    """Not from the log: positions that were skipped. See `gaps.py`."""

    __tablename__ = "orchestrator_gaps"

    until: int = Field(primary_key=True, sa_type=BigInteger, sa_column_kwargs={"autoincrement": False})
    after: int = Field(sa_type=BigInteger)


class InstanceRow(Base, table=True):
    """Not from the log: the ids that PostgreSQL has for this database and its log.

    The table is unlogged, so a crash or a failover empties it. After a restore, the ids are others.
    """

    __tablename__ = "orchestrator_instance"

    ids: str = Field(primary_key=True, sa_type=Text)


class FormatRow(Base, table=True):
    """For rolling deploys: a migration to `revision` names the `oldest` that may still use it."""

    __tablename__ = "orchestrator_format"

    revision: str = Field(primary_key=True, sa_type=Text)
    oldest: str = Field(sa_type=Text)


def _tables(*names: str) -> list[Table]:
    return [Base.metadata.tables[f"orchestrator_{name}"] for name in names]


EVENTS, GAPS, FORMAT = _tables("events", "gaps", "format")
VIEWS, PLACES, SIGN_INS = _tables("views", "places", "sign_ins")
RUNS, LABELS, TASKS, TALLIES = _tables("runs", "labels", "tasks", "tallies")
REGISTERS, DECISIONS, STAKES, CLOCK = _tables("registers", "decisions", "stakes", "clock")
LEASES, WORKERS, BUCKETS, HOLDS, REMINDERS = _tables("leases", "workers", "buckets", "holds", "reminders")
[LABEL_PAIRS] = _tables("label_pairs")


@event.listens_for(LABELS, "after_create")
def _create_trigger(table: Table, connection: Connection, **_: Any) -> None:
    """A table that was dropped has lost its trigger."""
    for statement in label_pairs.trigger(connection.dialect.name):
        connection.exec_driver_sql(statement)
