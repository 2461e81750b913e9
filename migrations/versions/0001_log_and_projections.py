"""The log, its projections, and the tables beside them, such as those of leases and sign-ins."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

POSITION = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def partial_index(table: str, name: str, where: str, *columns: str) -> None:
    op.create_index(
        f"{table}_{name}", table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where)
    )


def upgrade() -> None:
    create_log()
    create_runs()
    create_tasks()
    create_registers()
    create_coordination()
    create_views()
    create_liveness()
    create_rate_limits()
    op.create_table(
        "orchestrator_places",
        *required(KEY, "kind", "url"),
        *required(sa.BigInteger, "chosen_us"),
        sa.PrimaryKeyConstraint("kind", "url"),
    )
    op.create_table(
        "orchestrator_sign_ins",
        sa.Column("hash", KEY, primary_key=True),
        *required(sa.Text, "name", "bond"),
        *required(sa.BigInteger, "until_us"),
    )
    op.create_table(
        "orchestrator_format", sa.Column("revision", sa.Text, primary_key=True), *required(sa.Text, "oldest")
    )
    if op.get_context().dialect.name == "sqlite":
        guard_log_on_sqlite()
    else:
        guard_log_on_postgres()
        mark_appends()
        vacuum_often()


def create_log() -> None:
    op.create_table(
        "orchestrator_events",
        sa.Column("position", POSITION, primary_key=True),
        *required(KEY, "stream"),
        *required(sa.Integer, "version"),
        *required(sa.Text, "type"),
        *required(sa.Integer, "schema_version"),
        *required(sa.BigInteger, "at_us"),
        *required(sa.Text, "actor"),
        *optional(sa.Integer, "cause"),
        *required(sa.Text, "data"),
        *required(sa.LargeBinary, "hash"),
        sa.UniqueConstraint("stream", "version", name="orchestrator_events_by_stream"),
        sqlite_autoincrement=True,
    )


def is_uncovered(log: str, row: str) -> str:
    """An event may go only from between its stream's first and a snapshot that is its last."""
    return (
        f"{row}.version = 1 OR NOT coalesce((SELECT type = 'RunSnapshot' AND version > {row}.version "
        f"FROM {log} WHERE stream = {row}.stream ORDER BY version DESC LIMIT 1), false)"
    )


def guard_log_on_sqlite() -> None:
    # REPLACE removes the old row without firing a delete trigger, so it is stopped at the insert.
    # A position that is yet to be generated reads as -1.
    replaces = (
        "WHEN EXISTS (SELECT 1 FROM orchestrator_events WHERE stream = NEW.stream AND version = NEW.version) "
        "OR NEW.position > 0 AND EXISTS (SELECT 1 FROM orchestrator_events WHERE position = NEW.position)"
    )
    uncovered = f"WHEN {is_uncovered('orchestrator_events', 'OLD')}"
    for action, condition in (("update", ""), ("delete", uncovered), ("insert", replaces)):
        op.execute(
            f"CREATE TRIGGER orchestrator_events_guard_{action} BEFORE {action.upper()} "
            f"ON orchestrator_events {condition} "
            "BEGIN SELECT RAISE(FAIL, 'stored events never change'); END"
        )


def guard_log_on_postgres() -> None:
    op.execute(
        "CREATE OR REPLACE FUNCTION orchestrator_refuse() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN RAISE EXCEPTION 'stored events never change'; END $$"
    )
    op.execute(
        "CREATE TRIGGER orchestrator_events_guard BEFORE UPDATE OR TRUNCATE ON orchestrator_events "
        "FOR EACH STATEMENT EXECUTE FUNCTION orchestrator_refuse()"
    )
    op.execute(
        f"""
        CREATE OR REPLACE FUNCTION orchestrator_check_removal() RETURNS trigger LANGUAGE plpgsql
        SET search_path FROM CURRENT AS $$
        BEGIN
            IF EXISTS (
                SELECT FROM (
                    SELECT stream, unnest(ARRAY[min(version), max(version)]) AS version
                    FROM removed GROUP BY stream
                ) AS gone WHERE {is_uncovered("orchestrator_events", "gone")}
            ) THEN
                RAISE EXCEPTION 'stored events never change';
            END IF;
            RETURN NULL;
        END $$
        """
    )
    op.execute(
        "CREATE TRIGGER orchestrator_events_guard_delete AFTER DELETE ON orchestrator_events "
        "REFERENCING OLD TABLE AS removed FOR EACH STATEMENT EXECUTE FUNCTION orchestrator_check_removal()"
    )


def mark_appends() -> None:
    """Before a transaction first draws a position, it shows the last one drawn. See `postgres/horizon.py`."""
    op.execute(
        """
        CREATE OR REPLACE FUNCTION orchestrator_mark() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE
            flag text := 'orchestrator.marked_' || TG_RELID;
        BEGIN
            IF current_setting(flag, true) IS DISTINCT FROM 'yes' THEN
                PERFORM set_config(flag, 'yes', true), pg_advisory_xact_lock_shared(
                    ((16384 + TG_RELID::bigint % 16384) << 48) + coalesce(pg_sequence_last_value(
                        (quote_ident(TG_TABLE_SCHEMA) || '.orchestrator_events_position_seq')::regclass
                    ), 0)
                );
            END IF;
            RETURN NULL;
        END $$
        """
    )
    op.execute(
        "CREATE TRIGGER orchestrator_events_mark BEFORE INSERT ON orchestrator_events "
        "FOR EACH STATEMENT EXECUTE FUNCTION orchestrator_mark()"
    )


def vacuum_often() -> None:
    """Claims step over the index entries of finished tasks until a vacuum, however large the table is."""
    op.execute(
        "ALTER TABLE orchestrator_tasks SET (autovacuum_vacuum_scale_factor = 0, "
        "autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on)"
    )


def create_runs() -> None:
    op.create_table(
        "orchestrator_runs",
        sa.Column("origin", POSITION, primary_key=True, autoincrement=False),
        *required(KEY, "stream", "saga"),
        *required(sa.Text, "plan"),
        *required(KEY, "status"),
        *required(sa.Text, "outcome"),
        *required(sa.BigInteger, "created_us"),
        *optional(sa.BigInteger, "ended_us"),
        *optional(sa.Text, "error_step", "error", "awaits"),
        *optional(KEY, "parent"),
        *required(sa.Boolean, "compacted"),
        *required(sa.Text, "labels", "input"),
    )
    op.create_index("orchestrator_runs_by_stream", "orchestrator_runs", ["stream"], unique=True)
    op.create_index("orchestrator_runs_by_status", "orchestrator_runs", ["status", "origin"])
    op.create_index("orchestrator_runs_by_saga", "orchestrator_runs", ["saga", "origin"])
    op.create_index("orchestrator_runs_by_time", "orchestrator_runs", ["created_us", "origin"])
    partial_index("orchestrator_runs", "by_parent", "parent IS NOT NULL", "parent", "origin")
    partial_index(
        "orchestrator_runs", "uncompacted", "ended_us IS NOT NULL AND NOT compacted", "ended_us", "origin"
    )
    op.create_table(
        "orchestrator_tallies",
        sa.Column("shard", sa.Integer, primary_key=True, autoincrement=False),
        *required(sa.BigInteger, "completed", "compensated", "cancelled", "abandoned"),
    )
    op.create_table(
        "orchestrator_labels",
        *required(KEY, "key", "value"),
        *required(sa.BigInteger, "origin"),
        *required(KEY, "stream"),
        sa.PrimaryKeyConstraint("key", "value", "origin"),
        sqlite_with_rowid=False,
    )
    op.create_index("orchestrator_labels_by_stream", "orchestrator_labels", ["stream"])


def create_tasks() -> None:
    op.create_table(
        "orchestrator_tasks",
        *required(KEY, "stream"),
        *required(sa.Integer, "task"),
        *required(sa.Text, "step", "role"),
        *optional(sa.Integer, "item"),
        *required(sa.Integer, "urgency"),
        *required(sa.BigInteger, "origin"),
        *required(sa.Text, "phase"),
        *required(sa.BigInteger, "rank"),
        *optional(KEY, "lane", "key"),
        *required(sa.BigInteger, "since_us"),
        *optional(sa.BigInteger, "due_us", "revoke_us"),
        *required(sa.Integer, "attempts", "fence"),
        *optional(sa.Text, "owner"),
        *required(sa.Boolean, "disputed"),
        *optional(KEY, "awaits"),
        *optional(sa.Integer, "escalation"),
        *optional(sa.Text, "error", "result"),
        sa.PrimaryKeyConstraint("stream", "task"),
        sqlite_with_rowid=False,
    )
    for name, phase, columns in (
        ("ready", "ready", ["rank", "origin", "task"]),
        ("ready_by_lane", "ready", ["lane", "rank", "origin", "task", "since_us"]),
        ("delayed", "delayed", ["due_us"]),
        ("running", "running", ["due_us"]),
        ("waiting", "waiting", ["due_us"]),
        ("waiting_for", "waiting", ["awaits", "origin"]),
        ("escalated", "escalated", ["due_us", "stream", "escalation"]),
    ):
        partial_index("orchestrator_tasks", name, f"phase = '{phase}'", *columns)
    for name, where, columns in (
        ("ready_by_key", "phase = 'ready' AND key IS NOT NULL", ["lane", "key", "rank", "origin", "task"]),
        ("delayed_by_lane", "phase = 'delayed' AND awaits IS NULL", ["lane"]),
    ):
        partial_index("orchestrator_tasks", name, where, *columns)


def create_registers() -> None:
    op.create_table(
        "orchestrator_registers",
        sa.Column("stream", KEY, primary_key=True),
        *required(sa.Integer, "version"),
        *optional(sa.BigInteger, "due_us"),
        sqlite_with_rowid=False,
    )
    op.create_index("orchestrator_registers_by_due", "orchestrator_registers", ["due_us"])


def create_coordination() -> None:
    op.create_table(
        "orchestrator_decisions",
        sa.Column("stream", KEY, primary_key=True),
        *required(sa.Text, "kind"),
        *optional(KEY, "run"),
        *optional(sa.Text, "step"),
        *required(KEY, "state"),
        *required(sa.BigInteger, "since_us"),
        *optional(sa.BigInteger, "due_us"),
        *optional(sa.Integer, "escalation"),
        sqlite_with_rowid=False,
    )
    op.create_index("orchestrator_decisions_by_state", "orchestrator_decisions", ["state", "stream"])
    partial_index("orchestrator_decisions", "due", "due_us IS NOT NULL", "due_us")
    partial_index(
        "orchestrator_decisions", "escalated", "escalation IS NOT NULL", "since_us", "stream", "escalation"
    )
    op.create_table(
        "orchestrator_stakes",
        *required(KEY, "stream"),
        *required(sa.Integer, "sequence"),
        *required(sa.Text, "agent"),
        *required(sa.BigInteger, "until_us"),
        sa.PrimaryKeyConstraint("stream", "sequence"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "orchestrator_reminders",
        sa.Column("token", KEY, primary_key=True),
        *required(KEY, "stream"),
        sqlite_with_rowid=False,
    )
    op.create_index("orchestrator_reminders_by_stream", "orchestrator_reminders", ["stream"])


def create_views() -> None:
    op.create_table(
        "orchestrator_views",
        sa.Column("name", KEY, primary_key=True),
        *required(sa.BigInteger, "position"),
        *required(sa.Boolean, "fresh", "can_reset"),
        *optional(sa.Text, "owner"),
        *required(sa.BigInteger, "until_us"),
        *optional(sa.Text, "error"),
    )


def create_liveness() -> None:
    op.create_table(
        "orchestrator_clock", sa.Column("ahead_us", sa.BigInteger, primary_key=True, autoincrement=False)
    )
    op.create_table(
        "orchestrator_leases",
        *required(KEY, "stream"),
        *required(sa.Integer, "fence"),
        *required(sa.BigInteger, "deadline_us"),
        *optional(sa.Text, "progress"),
        sa.PrimaryKeyConstraint("stream", "fence"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "orchestrator_workers",
        sa.Column("name", KEY, primary_key=True),
        *required(sa.BigInteger, "steals"),
        *required(sa.Text, "state", "kind", "host"),
        *required(sa.Integer, "pid", "concurrency"),
        *required(sa.BigInteger, "seen_us", "deadline_us"),
        *required(sa.Text, "queues", "tags", "codes", "asked"),
    )
    partial_index("orchestrator_workers", "present", "state NOT IN ('dead', 'stopped')", "deadline_us")


def create_rate_limits() -> None:
    op.create_table(
        "orchestrator_buckets",
        *required(KEY, "name"),
        *required(sa.BigInteger, "next_us"),
        sa.PrimaryKeyConstraint("name", "next_us"),
        sqlite_with_rowid=False,
    )
    op.create_index("orchestrator_buckets_by_time", "orchestrator_buckets", ["next_us"])
    op.create_table(
        "orchestrator_holds",
        *required(sa.BigInteger, "until_us"),
        *required(KEY, "queue", "key"),
        sa.PrimaryKeyConstraint("until_us", "queue", "key"),
        sqlite_with_rowid=False,
    )
