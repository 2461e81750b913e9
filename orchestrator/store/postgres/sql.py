"""The statements that only PostgreSQL has, and how any statement becomes its SQL."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import (
    ARRAY,
    JSON,
    BigInteger,
    Column,
    Integer,
    Text,
    bindparam,
    cast,
    false,
    func,
    literal_column,
    select,
    text,
    true,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.types import TypeEngine

from orchestrator.store.connection import Row
from orchestrator.store.statements import Insert, Statement, among, constant
from orchestrator.store.tables import EVENTS, FORMAT, VERSION_TABLE
from orchestrator.store.test_clock import AHEAD

# The server takes no message of a gigabyte, and holds a few copies of what it is sent.
_BATCH_BYTES = 32 * 1024 * 1024
# It also matches some harmless text, which only takes the slower way.
_CONTROL = re.compile(rb"\\[bfnrtu]")
_DIALECT = PGDialect(paramstyle="numeric_dollar")  # type: ignore[no-untyped-call]
# Stands in for the schema while SQLAlchemy compiles, so that no name can be taken for a parameter.
_SCHEMA = "orchestrator_schema"


_heads = func.json_each_text(cast(bindparam("heads", type_=Text), JSON)).table_valued("key", "value")
_tail = (
    select(EVENTS)
    .where(EVENTS.c.stream == _heads.c.key, EVENTS.c.version > cast(_heads.c.value, Integer))
    .order_by(EVENTS.c.version)
    .lateral()
)
TAILS = Statement(select(_tail).select_from(_heads.join(_tail, true())))
# A stream's lock is the row lock on its first event. Advisory locks would run out in a large batch.
LOCK = Statement(
    select(EVENTS.c.stream)
    .where(among(EVENTS.c.stream, "streams"), EVENTS.c.version == literal_column("1"))
    .with_for_update(key_share=True, skip_locked=True)
)
IS_STORED = Statement(
    select(EVENTS.c.position).where(
        EVENTS.c.stream == bindparam("stream"),
        EVENTS.c.version == bindparam("version"),
        func.encode(EVENTS.c.hash, constant("hex")) == bindparam("hash", type_=Text),
    )
)
# This lock keeps nobody out, but is written to the WAL. So the commit waits until the synchronous standbys
# have it, and with it all that came before.
CONFIRM = Statement(
    select(FORMAT.c.revision)
    .where(func.current_setting(constant("synchronous_standby_names")) != constant(""))
    .limit(1)
    .with_for_update(read=True, key_share=True)
)
# It appends nothing, but fires the trigger that makes positions jump after a crash. All other appends wait
# for the transaction in which that happens, so it should be a short one of ours, and not a user's.
APPEND_NOTHING = Statement(
    postgresql.insert(EVENTS).from_select(["stream"], select(constant("")).where(false())), once=True
)
# The class is "orcl" as a number. Names whose hashes are equal only take turns.
TRY_LOCK = Statement(text("SELECT pg_try_advisory_xact_lock(1869767532, hashtext(:name))"))
ENTRIES_READ = Statement(text("SELECT coalesce(pg_stat_get_xact_tuples_returned(to_regclass(:index)), 0)"))
# `now()` would be the transaction's start.
_now = literal_column("CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)", BigInteger)
CLOCK = Statement(select(_now + AHEAD.scalar_subquery()))
HAS_TABLES = Statement(
    text(f"SELECT 1 FROM pg_tables WHERE schemaname = :schema AND tablename = '{VERSION_TABLE}'")
)
# The schema that was asked for, else the one on the search path that has our tables, else where new ones go.
HOME = Statement(
    text(
        "SELECT coalesce(CAST(:schema AS text), (SELECT CAST(nspname AS text) FROM pg_class c "
        f"JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass('{VERSION_TABLE}')), "
        "current_schema(), 'public')"
    ),
    once=True,
)
DRAW_PAST = Statement(
    text(
        "SELECT setval(CAST(:sequence AS regclass), "
        "greatest(pg_sequence_last_value(CAST(:sequence AS regclass)), CAST(:last AS bigint)))"
    )
)
# Tells one database from another, by whatever address or driver each is reached.
IDENTITY = Statement(
    text("SELECT current_database(), CAST(extract(epoch FROM pg_postmaster_start_time()) AS text)")
)


def holding_log(schema: str) -> Statement:
    # A colon in the schema's name would be taken for a parameter.
    name = quote(schema).replace(":", "\\:")
    return Statement(text(f"LOCK TABLE {name}.{EVENTS.name} IN SHARE ROW EXCLUSIVE MODE"), once=True)


def sequence(schema: str) -> str:
    return f"{quote(schema)}.{EVENTS.name}_position_seq"


@cache
def inserting(insert: Insert, *, returning: bool = False) -> Statement:
    """One statement for any number of rows. Each column is one parameter: an array, written as text."""
    values = [
        func.unnest(cast(bindparam(f"{column.name}_list", type_=Text), ARRAY(_element_type(column))))
        for column in insert.columns
    ]
    clause = postgresql.insert(insert.table).from_select(insert.columns, select(*values))
    if insert.replace or insert.add:
        changes: dict[str, Any] = {name: clause.excluded[name] for name in insert.replace}
        changes |= {name: insert.table.c[name] + clause.excluded[name] for name in insert.add}
        clause = clause.on_conflict_do_update(index_elements=list(insert.table.primary_key), set_=changes)
    return Statement(clause.returning(*insert.table.primary_key) if returning else clause)


def batches(insert: Insert, rows: Sequence[Row]) -> Iterator[dict[str, Any]]:
    """The parameters of `inserting`, in as many parts as their size calls for."""
    if not rows:
        return
    lists = [_array(values) for values in zip(*rows, strict=True)]
    parts = sum(map(len, lists)) // _BATCH_BYTES + 1
    if parts == 1 or len(rows) == 1:
        yield {f"{column.name}_list": items for column, items in zip(insert.columns, lists, strict=True)}
        return
    del lists
    size = max(len(rows) // parts, 1)
    for start in range(0, len(rows), size):
        yield from batches(insert, rows[start : start + size])


def _element_type(column: Column[Any]) -> TypeEngine[Any]:
    return Text() if isinstance(column.type, Text) else column.type


def _array(values: Sequence[Any]) -> bytes:
    """JSON's list is PostgreSQL's array but for its brackets, and for how it writes a control character."""
    if type(values[0]) is bytes:
        values = [f"\\x{value.hex()}" for value in values]
    items = to_json(values)[1:-1]
    if _CONTROL.search(items):
        items = ",".join("null" if value is None else _quoted(value) for value in values).encode()
    return b"{%b}" % items


def _quoted(value: str) -> str:
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


class CompiledStatement(NamedTuple):
    """`bound` has the parameters in their order, each with the value that it was written with."""

    sql: bytes
    bound: dict[str, Any]


def compiled(statement: Statement, schema: str) -> CompiledStatement:
    key = "postgresql", schema
    if key not in statement.compiled:
        found = statement.clause.compile(
            dialect=_DIALECT, schema_translate_map={None: _SCHEMA}, render_schema_translate=True
        )
        sql = str(found).replace(f"{_SCHEMA}.", f"{quote(schema)}.")
        statement.compiled[key] = CompiledStatement(
            sql.encode(), {name: found.params[name] for name in found.positiontup}
        )
    return statement.compiled[key]  # type: ignore[no-any-return]


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
