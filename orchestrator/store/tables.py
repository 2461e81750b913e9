"""This module declares the database's tables: the event log, its projections, and a few operational tables.

A projection is derived from the log, and can be rebuilt from it. The operational tables, such as the leases,
are not. All tables have a name prefix and metadata of their own, so they can share a user's database.

A column whose name ends in `_us` holds microseconds since 1970 UTC. JSON is stored as text. The classes only
declare columns: writers pass rows as tuples, in the order of the columns.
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

from orchestrator.store import label_pair_index

VERSION_TABLE = "orchestrator_alembic_version"

# The conditions of some partial indexes. A query must repeat the condition to use the index.
# The workers that are not yet known to be gone.
PRESENT = "state NOT IN ('dead', 'stopped')"
# The runs that have ended, and that compaction has not yet archived.
UNCOMPACTED = "ended_us IS NOT NULL AND NOT compacted"
# The child runs that have not ended, in which a step may therefore be waiting for a signal.
OPEN_CHILD = "parent IS NOT NULL AND ended_us IS NULL"

# SQLite generates keys only for a column whose type is spelt INTEGER.
Position = BigInteger().with_variant(Integer(), "sqlite")
# Indexed text is compared byte by byte, which is quicker, and is not affected by an upgrade of the locales.
Key: Any = Text().with_variant(Text(collation="C"), "postgresql")


class Base(SQLModel, registry=registry()):
    """This base class keeps the orchestrator's tables out of the metadata of the user's own models."""


def _partial(name: str, where: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


def _tasks_in_phase(phase: str, name: str, *columns: str) -> Index:
    """Returns a partial index of the tasks in one state, so that finished tasks do not slow a search."""
    return _partial(f"orchestrator_tasks_{name}", f"phase = '{phase}'", *columns)


class EventsTable(Base, table=True):
    """This table is the event log.

    SQL triggers refuse every update. They allow a delete only if a snapshot event has replaced the event.
    """

    __tablename__ = "orchestrator_events"
    __table_args__ = (
        UniqueConstraint("stream", "version", name="orchestrator_events_by_stream"),
        {"sqlite_autoincrement": True},
    )

    # The event's number within the whole log.
    position: int = Field(primary_key=True, sa_type=Position)
    # What the event belongs to, as a prefix and a name, such as "run:order-1".
    stream: str = Field(sa_type=Key)
    # The event's number within its stream, from 1.
    version: int
    type: str = Field(sa_type=Text)
    # The version of the shape of `data`, for this type.
    schema_version: int
    at_us: int = Field(sa_type=BigInteger)
    # Who caused the event, such as a worker or an operator.
    actor: str = Field(sa_type=Text)
    # The version, in the same stream, of the event that led to this one.
    cause: int | None
    # The event's fields, as JSON.
    data: str = Field(sa_type=Text)
    # A hash of this event and of the previous event's hash, which chains the stream.
    hash: bytes = Field(sa_type=LargeBinary)


class RunsTable(Base, table=True):
    """This projection has one row for each run, with the run's current status."""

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

    # The position of the run's first event.
    origin: int = Field(primary_key=True, sa_type=Position, sa_column_kwargs={"autoincrement": False})
    stream: str = Field(sa_type=Key)
    saga: str = Field(sa_type=Key)
    # The hash of the plan that the run follows.
    plan: str = Field(sa_type=Text)
    status: str = Field(sa_type=Key)
    # How the run has ended, or how it would end on its present course.
    outcome: str = Field(sa_type=Text)
    created_us: int = Field(sa_type=BigInteger)
    ended_us: int | None = Field(sa_type=BigInteger)
    # The step that made the run fail, and its failure as JSON.
    error_step: str | None = Field(sa_type=Text)
    error: str | None = Field(sa_type=Text)
    # What the run as a whole waits for: its "children:", its "siblings:", or its "turn:" to be undone.
    awaits: str | None = Field(sa_type=Text)
    # The id of the parent run.
    parent: str | None = Field(sa_type=Key)
    # Whether the log has only the run's first event and a snapshot. The other events are in the archive.
    compacted: bool
    # The run's labels and its input, as JSON.
    labels: str = Field(sa_type=Text)
    input: str = Field(sa_type=Text)
    # For each signal name, how many signals no step has received yet, as JSON.
    unconsumed: str | None = Field(sa_type=Text)
    # The version of the latest `RunContinued` event that stands alone, from which a worker can read the run.
    continued: int | None
    # The run's budget, and what it and its descendants have spent, as JSON.
    budget: str | None = Field(sa_type=Text)
    spent: str | None = Field(sa_type=Text)


class PublishedTable(Base, table=True):
    """This projection has the latest value that each run has published under each name."""

    __tablename__ = "orchestrator_published"

    stream: str = Field(primary_key=True, sa_type=Key)
    # The name, or its hash if it is long.
    name: str = Field(primary_key=True, sa_type=Key)
    # The value, as JSON.
    value: str = Field(sa_type=Text)


class LabelsTable(Base, table=True):
    """This projection has one row for each label of each run, so that runs can be found by a label."""

    __tablename__ = "orchestrator_labels"
    __table_args__ = (
        Index("orchestrator_labels_by_stream", "stream"),
        {"sqlite_with_rowid": False},
    )

    key: str = Field(primary_key=True, sa_type=Key)
    value: str = Field(primary_key=True, sa_type=Key)
    # The run's `origin` and `stream`, as in `RunsTable`.
    origin: int = Field(primary_key=True, sa_type=BigInteger)
    stream: str = Field(sa_type=Key)


class LabelPairsTable(Base, table=True):
    """This projection finds runs by two labels at once. The SQL trigger in `label_pair_index` writes it."""

    __tablename__ = "orchestrator_label_pairs"
    __table_args__ = (
        Index("orchestrator_label_pairs_by_stream", "stream"),
        {"sqlite_with_rowid": False},
    )

    # Two labels, each written as "key=value". The saga is written as "=name".
    one: str = Field(primary_key=True, sa_type=Key)
    other: str = Field(primary_key=True, sa_type=Key)
    # The run's `origin` and `stream`, as in `RunsTable`.
    origin: int = Field(primary_key=True, sa_type=BigInteger)
    stream: str = Field(sa_type=Key)


class RunCountsTable(Base, table=True):
    """This projection counts the runs that have ended with each outcome.

    Each counter is spread over many rows to avoid lock contention, so a total is the sum of all rows.
    """

    __tablename__ = "orchestrator_tallies"

    # Concurrent transactions update different rows, so that they seldom wait for each other.
    shard: int = Field(primary_key=True, sa_column_kwargs={"autoincrement": False})
    completed: int = Field(sa_type=BigInteger)
    compensated: int = Field(sa_type=BigInteger)
    cancelled: int = Field(sa_type=BigInteger)
    abandoned: int = Field(sa_type=BigInteger)


class TasksTable(Base, table=True):
    """This projection has one row for each task, and serves as the queue from which workers claim.

    Ready tasks are claimed in the order of `rank`, which combines priority and age (see
    `rules.tasks.set_rank`). Ties go to the older run (`origin`), and then to the lower task number.
    """

    __tablename__ = "orchestrator_tasks"
    __table_args__ = (
        _tasks_in_phase("ready", "ready", "rank", "origin", "task"),
        _tasks_in_phase("ready", "ready_by_lane", "lane", "rank", "origin", "task", "since_us"),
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
        _tasks_in_phase("delayed", "delayed", "due_us"),
        _tasks_in_phase("running", "running", "due_us"),
        _tasks_in_phase("waiting", "waiting", "due_us"),
        _tasks_in_phase("waiting", "waiting_for", "awaits", "origin"),
        _partial("orchestrator_tasks_waiting_hooks", "phase = 'waiting' AND role = 'hook'", "step"),
        _tasks_in_phase("escalated", "escalated", "due_us", "stream", "escalation"),
        {"sqlite_with_rowid": False},
    )

    # The run's stream, and the task's number within the run.
    stream: str = Field(primary_key=True, sa_type=Key)
    task: int = Field(primary_key=True)
    step: str = Field(sa_type=Text)
    # What the task does for its step, such as "do", "undo" or "prepare".
    role: str = Field(sa_type=Text)
    # The index of the item, for a step with `each=`.
    item: int | None
    # The task's priority. A compensation's is raised above that of all other tasks.
    urgency: int
    # The `origin` of the root run, so that a whole run tree has one place in the queue.
    origin: int = Field(sa_type=BigInteger)
    # The task's state, such as "ready", "running" or "completed".
    phase: str = Field(sa_type=Text)
    # Combines the urgency with the run's age. The lowest rank is claimed first.
    rank: int = Field(sa_type=BigInteger)
    # Encodes the queue, and all else that decides which workers can claim the task. See `rules/lanes.py`.
    lane: str | None = Field(sa_type=Key)
    # The step's `key=` for this task. A task in a worker's backlog has "" if it has no key.
    key: str | None = Field(sa_type=Key)
    # The time of the task's latest event. This, `rank`, `lane` and `key` are cleared when the task ends.
    since_us: int = Field(sa_type=BigInteger)
    # When a delay or a wait ends, when a running task's claim must be checked, or when the task escalated.
    due_us: int | None = Field(sa_type=BigInteger)
    # When a running task loses its claim even if the lease is renewed, because of a timeout or a cancel.
    revoke_us: int | None = Field(sa_type=BigInteger)
    attempts: int
    # The fencing token of the latest claim, and the worker or external agent that made the claim.
    fence: int
    owner: str | None = Field(sa_type=Text)
    # Whether a late result differed from the result that was used.
    disputed: bool
    # What the task waits for, such as a signal or a change of a fact. See `engine/projector.py`.
    awaits: str | None = Field(sa_type=Key)
    # The id of the task's open escalation, which is the version of the event that raised it.
    escalation: int | None
    # The latest failure and the result, as JSON.
    error: str | None = Field(sa_type=Text)
    result: str | None = Field(sa_type=Text)


class RegistersTable(Base, table=True):
    """This projection lists the streams whose latest event holds their whole state.

    Examples are schedules, circuit breakers and shared facts (versioned values).
    """

    __tablename__ = "orchestrator_registers"
    __table_args__ = (Index("orchestrator_registers_by_due", "due_us"), {"sqlite_with_rowid": False})

    stream: str = Field(primary_key=True, sa_type=Key)
    # The version of the stream's latest event.
    version: int
    # For a schedule, when it next starts a run.
    due_us: int | None = Field(sa_type=BigInteger)


class DecisionsTable(Base, table=True):
    """This projection has one row for each vote, consensus or auction."""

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
    # The run's stream and the step that opened the decision, if a step did.
    run: str | None = Field(sa_type=Key)
    step: str | None = Field(sa_type=Text)
    # The decision's state, and when it entered that state.
    state: str = Field(sa_type=Key)
    since_us: int = Field(sa_type=BigInteger)
    # The decision's next deadline.
    due_us: int | None = Field(sa_type=BigInteger)
    # The id of the decision's open escalation, which is the version of the event that raised it.
    escalation: int | None


class MarkerClaimsTable(Base, table=True):
    """This projection holds the claims on markers, which are keys that agents compete for, as for a lock.

    A claim's row stays until the claim is released or recorded as expired.
    """

    __tablename__ = "orchestrator_stakes"
    __table_args__ = ({"sqlite_with_rowid": False},)

    # The marker's stream, and the claim's number, which orders the claims on that marker.
    stream: str = Field(primary_key=True, sa_type=Key)
    sequence: int = Field(primary_key=True)
    # Who made the claim, and when the claim expires.
    agent: str = Field(sa_type=Text)
    until_us: int = Field(sa_type=BigInteger)
    # The run and the task that own the claim, if a step made it.
    run: str | None = Field(sa_type=Text)
    task: int = Field(sa_column_kwargs={"server_default": "0"})


class OutboxTable(Base, table=True):
    """This table is the outbox, which lists the streams that have follow-up work for a worker.

    It is not derived from the log. See `outbox.py`.
    """

    __tablename__ = "orchestrator_reminders"
    __table_args__ = (Index("orchestrator_reminders_by_stream", "stream"), {"sqlite_with_rowid": False})

    # A unique id that begins with the time, so that entries sort by age.
    token: str = Field(primary_key=True, sa_type=Key)
    stream: str = Field(sa_type=Key)


class ViewsTable(Base, table=True):
    """This table holds how far each view (a user's tables kept up to date from the log) has read the log.

    That position is committed in the same transaction as the view's own rows.
    """

    __tablename__ = "orchestrator_views"

    name: str = Field(primary_key=True, sa_type=Key)
    # The position up to which the view has processed the log.
    position: int = Field(sa_type=BigInteger)
    # Whether the view's reset function has yet to run, and whether the view has such a function.
    fresh: bool
    can_reset: bool
    # The worker that holds the view's lease, and when the lease expires.
    owner: str | None = Field(sa_type=Text)
    until_us: int = Field(sa_type=BigInteger)
    # Why the view cannot get past `position`.
    error: str | None = Field(sa_type=Text)


class LeasesTable(Base, table=True):
    """This table has a row for each task claim that has renewed its lease or reported progress."""

    __tablename__ = "orchestrator_leases"
    __table_args__ = (
        Index("orchestrator_leases_by_deadline", "deadline_us"),
        {"sqlite_with_rowid": False},
    )

    # The run's stream and the claim's fencing token.
    stream: str = Field(primary_key=True, sa_type=Key)
    fence: int = Field(primary_key=True)
    # When the renewed lease expires.
    deadline_us: int = Field(sa_type=BigInteger)
    # The task's latest report of its progress, as JSON.
    progress: str | None = Field(sa_type=Text)


class WorkersTable(Base, table=True):
    """This table holds the latest heartbeat of each worker, and of each external program that takes tasks."""

    __tablename__ = "orchestrator_workers"
    __table_args__ = (_partial("orchestrator_workers_present", PRESENT, "deadline_us"),)

    name: str = Field(primary_key=True, sa_type=Key)
    # How many tasks the worker has taken from the backlogs of other workers.
    steals: int = Field(sa_type=BigInteger)
    # Such as "working", "stopped" or "dead".
    state: str = Field(sa_type=Text)
    # The kind of worker. An external agent has "agent".
    kind: str = Field(sa_type=Text)
    host: str = Field(sa_type=Text)
    pid: int
    concurrency: int
    # When the heartbeat was written, and when the worker counts as dead unless it writes another.
    seen_us: int = Field(sa_type=BigInteger)
    deadline_us: int = Field(sa_type=BigInteger)
    # As JSON: the queues that the worker serves (null for all), its tags, and the sagas whose code it has.
    queues: str = Field(sa_type=Text)
    tags: str = Field(sa_type=Text)
    codes: str = Field(sa_type=Text)
    # For an external agent, as JSON: until when it counts as serving each queue that it has claimed from.
    asked: str = Field(sa_type=Text)
    # Describes the code that is blocking the worker's event loop, if that keeps it from taking async steps.
    blocked_by: str | None = Field(sa_type=Text)
    # The access token that sent the heartbeat, if the token acted under another name than its own.
    via: str | None = Field(default=None, sa_type=Text)


class BucketsTable(Base, table=True):
    """This table holds, for each rate limit, the times until which it allows no other task to start.

    See `rate_limits.py`.
    """

    __tablename__ = "orchestrator_buckets"
    __table_args__ = (Index("orchestrator_buckets_by_time", "next_us"), {"sqlite_with_rowid": False})

    # The rate limit, and the time until which it allows no other start.
    name: str = Field(primary_key=True, sa_type=Key)
    next_us: int = Field(primary_key=True, sa_type=BigInteger)


class HoldsTable(Base, table=True):
    """This table lists the pauses that steps have put on a queue or a fairness key by raising `RetryAfter`.

    Each pause, or hold, is a row of its own, so that no writer waits for another.
    """

    __tablename__ = "orchestrator_holds"
    __table_args__ = ({"sqlite_with_rowid": False},)

    until_us: int = Field(primary_key=True, sa_type=BigInteger)
    queue: str = Field(primary_key=True, sa_type=Key)
    # The key whose tasks are held, or "" for the whole queue.
    key: str = Field(primary_key=True, sa_type=Key)


class FoldersTable(Base, table=True):
    """This table lists the folders to which archived events or large results have been written."""

    __tablename__ = "orchestrator_places"

    # "archive" or "artifacts". A second row, with "confirmed " before the kind, says that a user really
    # chose a folder that has the default folder's name.
    kind: str = Field(primary_key=True, sa_type=Key)
    url: str = Field(primary_key=True, sa_type=Key)
    # When the folder was last chosen for new files, or 0 if it is only searched for existing files.
    chosen_us: int = Field(sa_type=BigInteger)


class ClockOffsetTable(Base, table=True):
    """This table holds how far a test has moved the clock with `testing.advance`. Otherwise it is empty."""

    __tablename__ = "orchestrator_clock"

    # A duration, and not a time.
    ahead_us: int = Field(primary_key=True, sa_type=BigInteger, sa_column_kwargs={"autoincrement": False})


class ConsoleSessionsTable(Base, table=True):
    """This table holds the web console's sign-in sessions. See `console_sessions.py`."""

    __tablename__ = "orchestrator_sign_ins"

    # The hash of the cookie, the name of the access token, and a hash of the cookie and the token together.
    hash: str = Field(primary_key=True, sa_type=Key)
    name: str = Field(sa_type=Text)
    bond: str = Field(sa_type=Text)
    until_us: int = Field(sa_type=BigInteger)


class StreamLinksTable(Base, table=True):
    """This table holds the short-lived links to runs' output streams. See `stream_links.py`."""

    __tablename__ = "orchestrator_stream_links"
    __table_args__ = (Index("orchestrator_stream_links_by_expiry", "until_us"),)

    # The hash of the link's secret, the run's id, and the name of its output stream.
    hash: str = Field(primary_key=True, sa_type=Key)
    run: str = Field(sa_type=Text)
    name: str = Field(sa_type=Text)
    until_us: int = Field(sa_type=BigInteger)


class GapsTable(Base, table=True):
    """This table lists the ranges of log positions that were skipped after a crash, a failover or a restore.

    See `log_gaps.py`.
    """

    __tablename__ = "orchestrator_gaps"

    # The last position that was skipped, and the position of the last event before the gap.
    until: int = Field(primary_key=True, sa_type=BigInteger, sa_column_kwargs={"autoincrement": False})
    after: int = Field(sa_type=BigInteger)


class InstanceTable(Base, table=True):
    """This table lets a SQL trigger notice that PostgreSQL has crashed, failed over or been restored.

    The table is unlogged, so a crash or a failover empties it. It holds the object ids of the database and of
    the events' table, which no longer match after a restore.
    """

    __tablename__ = "orchestrator_instance"

    # The object ids of the database and of the events' table, joined by a slash.
    ids: str = Field(primary_key=True, sa_type=Text)


class FormatTable(Base, table=True):
    """This table says which older releases can use the schema during a rolling deploy."""

    __tablename__ = "orchestrator_format"

    # A revision of the schema, and the oldest revision whose release can still use a database at `revision`.
    revision: str = Field(primary_key=True, sa_type=Text)
    oldest: str = Field(sa_type=Text)


def _table_of(model: type[Base]) -> Table:
    return Base.metadata.tables[str(model.__tablename__)]


EVENTS = _table_of(EventsTable)
RUNS = _table_of(RunsTable)
PUBLISHED = _table_of(PublishedTable)
LABELS = _table_of(LabelsTable)
LABEL_PAIRS = _table_of(LabelPairsTable)
RUN_COUNTS = _table_of(RunCountsTable)
TASKS = _table_of(TasksTable)
REGISTERS = _table_of(RegistersTable)
DECISIONS = _table_of(DecisionsTable)
MARKER_CLAIMS = _table_of(MarkerClaimsTable)
OUTBOX = _table_of(OutboxTable)
VIEWS = _table_of(ViewsTable)
LEASES = _table_of(LeasesTable)
WORKERS = _table_of(WorkersTable)
BUCKETS = _table_of(BucketsTable)
HOLDS = _table_of(HoldsTable)
FOLDERS = _table_of(FoldersTable)
TEST_CLOCK = _table_of(ClockOffsetTable)
CONSOLE_SESSIONS = _table_of(ConsoleSessionsTable)
STREAM_LINKS = _table_of(StreamLinksTable)
GAPS = _table_of(GapsTable)
FORMAT = _table_of(FormatTable)


@event.listens_for(LABELS, "after_create")
def _create_trigger(table: Table, connection: Connection, **_: Any) -> None:
    """Creates the SQL trigger that indexes pairs of labels, whenever the labels' table is created again.

    Dropping the table has also dropped its trigger.
    """
    for statement in label_pair_index.trigger(connection.dialect.name):
        connection.exec_driver_sql(statement)
