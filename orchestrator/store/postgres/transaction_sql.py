"""This module holds the SQL with which the orchestrator reads and commits on PostgreSQL, and compiles it.

An optimistic transaction has decided on cached state. It sends all of these statements in one round trip.

    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT set_config(...), ..., pg_advisory_xact_lock_shared(...);              -- begin_write
    SELECT <mark as stale> WHERE <fewer rows than expected are locked by> (      -- REQUIRE_LOCKS
        SELECT FROM orchestrator_events
        WHERE stream = ANY(...) AND version = 1 FOR NO KEY UPDATE SKIP LOCKED);
    SELECT clock_timestamp(), <mark as stale>                                    -- assumption_check
        <if a stream's latest event, the queues' settings or the time is not as assumed>;
    INSERT INTO orchestrator_events (...)                                        -- bulk_insert
        SELECT ... FROM jsonb_array_elements(:rows) WHERE <not stale>;
    INSERT INTO orchestrator_tasks (...)
        SELECT ... FROM jsonb_array_elements(:rows) WHERE <not stale> ON CONFLICT ... DO UPDATE ...;
    SELECT ... FROM orchestrator_tasks WHERE phase = 'ready' ...;                -- the next tasks to claim
    COMMIT;
    SELECT pg_notify(...);                                                       -- NOTIFY

The mark is a setting, and not an error, so that a lost race leaves nothing in PostgreSQL's log. A transaction
that lacks some state first spends a round trip on `LOCK_STREAMS`, `NEW_EVENTS` and `CLOCK`.

Every setting is local to its transaction, since behind a connection pooler we have no session of our own.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Executable,
    Integer,
    LargeBinary,
    Text,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    or_,
    select,
    text,
    true,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql.base import PGDialect

from orchestrator.store.connection import Row
from orchestrator.store.database import LOCK_WAIT_S
from orchestrator.store.postgres.backend_processes import CLAIM_LOCKS, TRANSACTION_LOCKS, WRITE_LOCKS
from orchestrator.store.statement_builders import (
    APPEND,
    PROVISIONAL_ORIGIN,
    Insert,
    Statement,
    among,
    constant,
)
from orchestrator.store.tables import EVENTS, RUNS
from orchestrator.store.test_clock import CLOCK_OFFSET

# SQL text with the values of its parameters.
RawStatement = tuple[bytes, Sequence[bytes]]

# Statistics on a queue's tables are always stale: the tables are empty at one moment and huge at the next. So
# the planner is left only the plans that use an index, and those plans are safe to cache.
_INDEX_PLANS_ONLY = dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"), "'off'"
)
_IDLE_TIMEOUT = "idle_in_transaction_session_timeout"
_LONGEST_IDLE_TIMEOUT_S = 86_400
# PostgreSQL accepts no `jsonb` value of 256 MiB, and holds a few copies of what it is sent.
_BATCH_BYTES = 32 * 1024 * 1024
_DIALECT = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
# This replaces the schema's name while SQLAlchemy compiles, which might take part of a name for a parameter.
_SCHEMA_PLACEHOLDER = "orchestrator_schema"


def _set_up(settings: dict[str, str], key_parameter: str, lock_classes: list[int]) -> bytes:
    """Returns SQL that applies settings to a transaction, and takes the advisory locks that identify it.

    Other connections find the transaction by those locks: see `backend_processes.py`.
    """
    calls = [f"set_config('{name}', {value}, true)" for name, value in settings.items()]
    calls += [f"pg_advisory_xact_lock_shared({each}, {key_parameter})" for each in lock_classes]
    return f"SELECT {', '.join(calls)}".encode()


_SET_UP_WRITE = _set_up(
    _INDEX_PLANS_ONLY
    | {
        "enable_sort": "'off'",
        "plan_cache_mode": "'force_generic_plan'",
        "lock_timeout": "$4",
        _IDLE_TIMEOUT: "$1",
        "synchronous_commit": "$2",
        # `errors.StandbyWarning` needs to receive a warning.
        "client_min_messages": "'warning'",
    },
    "$3",
    [TRANSACTION_LOCKS, WRITE_LOCKS],
)
_SET_UP_READ = _set_up(
    _INDEX_PLANS_ONLY | {_IDLE_TIMEOUT: f"'{LOCK_WAIT_S}s'", "lock_timeout": "'50s'"},
    "$1",
    [TRANSACTION_LOCKS],
)

# A stream's lock is the row lock on its first event. Advisory locks would run out in a large batch.
LOCK_STREAMS = Statement(
    select(EVENTS.c.stream)
    .where(among(EVENTS.c.stream, "streams"), EVENTS.c.version == literal_column("1"))
    .with_for_update(key_share=True, skip_locked=True)
)
_heads = func.json_each_text(cast(bindparam("heads", type_=Text), JSON)).table_valued("key", "value")
_zero = literal_column("0", Integer)
_before_continuing = (
    select(RUNS.c.continued - literal_column("1")).where(RUNS.c.stream == _heads.c.key).correlate(_heads)
)
# See `Connection.lock_and_read` for version 0.
_known = func.coalesce(
    func.nullif(cast(_heads.c.value, Integer), _zero), _before_continuing.scalar_subquery(), _zero
)
_after_head = (
    select(EVENTS)
    .where(EVENTS.c.stream == _heads.c.key, EVENTS.c.version > _known)
    .order_by(EVENTS.c.version)
    .lateral()
)
NEW_EVENTS = Statement(select(_after_head).select_from(_heads.join(_after_head, true())))
# `now()` would give the time at which the transaction began.
_now = literal_column("CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)", BigInteger)
# PostgreSQL's time, and how far a test has moved the database's clock beyond it.
CLOCK = Statement(select(_now, CLOCK_OFFSET.scalar_subquery()))
_MARK_STALE = literal_column("set_config('orchestrator.stale', 'yes', true)", Text)
_IS_STALE = literal_column("coalesce(current_setting('orchestrator.stale', true), '') = 'yes'", Boolean)
REQUIRE_LOCKS = Statement(
    select(_MARK_STALE).where(
        select(func.count()).select_from(LOCK_STREAMS.clause.subquery()).scalar_subquery()
        < bindparam("count", type_=Integer)
    )
)
_latest_hash = (
    select(func.encode(EVENTS.c.hash, constant("hex")))
    .where(EVENTS.c.stream == _heads.c.key)
    .order_by(EVENTS.c.version.desc())
    .limit(literal_column("1"))
    .correlate(_heads)
)
CHANGED_HEADS = Statement(
    select(_heads.c.key).where(_heads.c.value != func.coalesce(_latest_hash.scalar_subquery(), constant("")))
)
# The lock's class is "orcl" as a number. Two names with the same hash only have to take turns.
TRY_LOCK = Statement(text("SELECT pg_try_advisory_xact_lock(1869767532, hashtext(:name))"))
# Its parameters are an array of channels, and a payload.
NOTIFY = b"SELECT count(pg_notify(channel, $2)) FROM unnest(CAST($1 AS text[])) AS channel"


def begin_write(
    key: int, idle_timeout_s: float, synchronous_commit: str, *, is_group_commit: bool
) -> list[RawStatement]:
    """Returns the statements that begin a write transaction, and mark it with the advisory lock `key`.

    The isolation level is always READ COMMITTED, since a statement that follows a row lock must see what the
    lock's previous holder wrote.
    """
    # We wait for a lock only if another transaction is starting the same run, or is migrating. Both limits
    # are under `deadlock_timeout`. The limit for a group commit (the transaction that a process's callers
    # share) is shorter, since the process's lease renewals wait with it.
    lock_timeout = b"50ms" if is_group_commit else b"250ms"
    values = [b"%dms" % (idle_timeout_s * 1000), synchronous_commit.encode(), b"%d" % key, lock_timeout]
    return [(b"BEGIN ISOLATION LEVEL READ COMMITTED", ()), (_SET_UP_WRITE, values)]


def begin_read(key: int, *, following: bool) -> list[RawStatement]:
    """Returns the statements that begin a read-only transaction, and mark it with the advisory lock `key`.

    A reader that is `following` the log first asks up to which position the log is final, and must then see
    all events up to there. So it gets a new snapshot for each statement.
    """
    level = b"READ COMMITTED" if following else b"REPEATABLE READ"
    return [(b"BEGIN READ ONLY ISOLATION LEVEL " + level, ()), (_SET_UP_READ, [b"%d" % key])]


def set_up_user_transaction(
    key: int, claim_keys: list[int], synchronous_commit: str, idle_timeout_s: float | None
) -> Executable:
    """Returns the first statement of a transaction that runs through SQLAlchemy, which applies our settings.

    The statement also takes the advisory locks by which other connections find the transaction. The first
    column of its result has the names of the synchronous standbys.
    """
    settings = {"synchronous_commit": synchronous_commit}
    if idle_timeout_s is not None:
        settings[_IDLE_TIMEOUT] = f"{min(idle_timeout_s, _LONGEST_IDLE_TIMEOUT_S) * 1000:.0f}ms"
    locks = [(TRANSACTION_LOCKS, key), *((CLAIM_LOCKS, each) for each in claim_keys)]
    return select(
        func.current_setting("synchronous_standby_names"),
        *(func.set_config(name, value, True) for name, value in settings.items()),
        *(func.pg_advisory_xact_lock_shared(*(cast(half, Integer) for half in lock)) for lock in locks),
    )


@cache
def assumption_check(empty_queries: tuple[Statement, ...]) -> Statement:
    """Returns a statement that marks the transaction as stale if any of these queries finds a row.

    It does so too if PostgreSQL's time is outside the range that the transaction has assumed. Its row has the
    two columns of `CLOCK`, and then a column that is not null if the transaction is stale.
    """
    earliest, latest, moved = (
        bindparam(f"clock_{name}_us", type_=BigInteger) for name in ("earliest", "latest", "moved")
    )
    clock = (
        select(_now.label("now_us"), CLOCK_OFFSET.scalar_subquery().label("moved_us")).offset(0).subquery()
    )
    is_stale = or_(
        _IS_STALE,
        ~clock.c.now_us.between(earliest, latest),
        clock.c.moved_us != moved,
        *(query.clause.exists() for query in empty_queries),
    )
    return Statement(select(clock, case((is_stale, _MARK_STALE))))


@cache
def bulk_insert(insert: Insert) -> Statement:
    """Returns an INSERT for any number of rows, which it takes as a JSON list of lists in `rows`.

    An append to the log returns the stream and position of each event that begins a stream.
    """
    elements = func.jsonb_array_elements(cast(bindparam("rows", type_=Text), postgresql.JSONB)).table_valued(
        "value"
    )
    new = (
        select(*(_from_json(column, index).label(column.name) for index, column in enumerate(insert.columns)))
        .select_from(elements)
        .subquery("given")
    )
    values: dict[str, Any] = dict(new.c.items())
    if "origin" in values:
        first = select(EVENTS.c.position).where(
            EVENTS.c.stream == new.c.stream, EVENTS.c.version == literal_column("1")
        )
        is_known = new.c.origin < literal_column(str(PROVISIONAL_ORIGIN))
        values["origin"] = case((is_known, new.c.origin), else_=first.scalar_subquery())
    rows = select(*values.values()).where(~_IS_STALE)
    clause = postgresql.insert(insert.table).from_select(insert.columns, rows)
    if insert is APPEND:
        added = clause.returning(EVENTS.c.stream, EVENTS.c.position, EVENTS.c.version).cte("added")
        return Statement(
            select(added.c.stream, added.c.position).where(added.c.version == literal_column("1"))
        )
    if insert.replace or insert.add:
        changes: dict[str, Any] = {name: clause.excluded[name] for name in insert.replace}
        changes |= {name: insert.table.c[name] + clause.excluded[name] for name in insert.add}
        clause = clause.on_conflict_do_update(index_elements=list(insert.table.primary_key), set_=changes)
    return Statement(clause)


def batches(rows: Sequence[Row]) -> list[bytes]:
    """Returns these rows as the parameter of `bulk_insert`, split into several batches if they are large."""
    encoded = to_json(rows, bytes_mode="hex")
    if len(encoded) <= _BATCH_BYTES or len(rows) == 1:
        return [encoded] if rows else []
    size = max(len(rows) // (len(encoded) // _BATCH_BYTES + 1), 1)
    del encoded
    return [batch for start in range(0, len(rows), size) for batch in batches(rows[start : start + size])]


def _from_json(column: Column[Any], index: int) -> ColumnElement[Any]:
    """Returns the SQL that takes a column's value out of a row of `bulk_insert`."""
    value = literal_column(f"(value ->> {index})", Text)
    if isinstance(column.type, LargeBinary):
        return func.decode(value, constant("hex"))
    return value if isinstance(column.type, Text) else cast(value, column.type)


class CompiledStatement(NamedTuple):
    """A compiled statement holds SQL text, and its parameters in order with their default values."""

    sql: bytes
    defaults: dict[str, Any]


def compiled(statement: Statement, schema: str) -> CompiledStatement:
    """Returns a statement's SQL for the tables in this schema. The statement caches the result."""
    key = "postgresql", schema
    if key not in statement.compiled:
        found = statement.clause.compile(
            dialect=_DIALECT, schema_translate_map={None: _SCHEMA_PLACEHOLDER}, render_schema_translate=True
        )
        sql = str(found).replace(f"{_SCHEMA_PLACEHOLDER}.", f"{quote(schema)}.")
        statement.compiled[key] = CompiledStatement(
            sql.encode(), {name: found.params[name] for name in found.positiontup}
        )
    return statement.compiled[key]  # type: ignore[no-any-return]


def channel_array(channels: Iterable[str]) -> str:
    """Returns the first parameter of `NOTIFY`. The names of our channels need no escaping."""
    return f"{{{','.join(channels)}}}"


def quote(name: str) -> str:
    """Quotes an identifier, such as a schema's name."""
    return '"' + name.replace('"', '""') + '"'
