"""The log, its projections, and the tables for leases and heartbeats."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

POSITION = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def upgrade() -> None:
    create_log()
    create_runs()
    create_tasks()
    create_liveness()


def create_log() -> None:
    op.create_table(
        "orchestrator_events",
        sa.Column("position", POSITION, primary_key=True),
        *required(sa.Text, "stream"),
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
    # REPLACE removes the old row without firing a delete trigger, so it is stopped at the insert.
    # A position that is yet to be generated reads as -1.
    replaces = (
        "WHEN EXISTS (SELECT 1 FROM orchestrator_events WHERE stream = NEW.stream AND version = NEW.version) "
        "OR NEW.position > 0 AND EXISTS (SELECT 1 FROM orchestrator_events WHERE position = NEW.position)"
    )
    for action, condition in (("update", ""), ("delete", ""), ("insert", replaces)):
        op.execute(
            f"CREATE TRIGGER orchestrator_events_guard_{action} BEFORE {action.upper()} "
            f"ON orchestrator_events {condition} "
            "BEGIN SELECT RAISE(FAIL, 'stored events never change'); END"
        )


def create_runs() -> None:
    op.create_table(
        "orchestrator_runs",
        sa.Column("origin", POSITION, primary_key=True, autoincrement=False),
        *required(sa.Text, "stream", "saga", "plan", "status", "outcome"),
        *required(sa.BigInteger, "created_us"),
        *optional(sa.BigInteger, "ended_us"),
        *optional(sa.Text, "error_step", "error"),
        *required(sa.Text, "labels", "input"),
    )
    op.create_index("orchestrator_runs_by_stream", "orchestrator_runs", ["stream"], unique=True)
    op.create_index("orchestrator_runs_by_status", "orchestrator_runs", ["status", "origin"])
    op.create_index("orchestrator_runs_by_saga", "orchestrator_runs", ["saga", "origin"])
    op.create_table(
        "orchestrator_labels",
        *required(sa.Text, "key", "value"),
        *required(sa.BigInteger, "origin"),
        *required(sa.Text, "stream"),
        sa.PrimaryKeyConstraint("key", "value", "origin"),
        sqlite_with_rowid=False,
    )


def create_tasks() -> None:
    op.create_table(
        "orchestrator_tasks",
        *required(sa.Text, "stream"),
        *required(sa.Integer, "task"),
        *required(sa.Text, "step"),
        *required(sa.Boolean, "compensation"),
        *required(sa.Integer, "rank"),
        *required(sa.BigInteger, "origin"),
        *required(sa.Text, "phase"),
        *optional(sa.Text, "lane"),
        *optional(sa.BigInteger, "due_us", "revoke_us"),
        *required(sa.Integer, "attempts", "fence"),
        *optional(sa.Text, "owner"),
        *required(sa.Boolean, "disputed"),
        *optional(sa.Text, "error", "result"),
        sa.PrimaryKeyConstraint("stream", "task"),
        sqlite_with_rowid=False,
    )
    for name, phase, columns in (
        ("ready", "ready", ["rank", "origin", "task"]),
        ("ready_by_lane", "ready", ["lane", "rank", "origin", "task"]),
        ("delayed", "delayed", ["due_us"]),
        ("running", "running", ["due_us"]),
    ):
        where = sa.text(f"phase = '{phase}'")
        op.create_index(f"orchestrator_tasks_{name}", "orchestrator_tasks", columns, sqlite_where=where)


def create_liveness() -> None:
    op.create_table(
        "orchestrator_leases",
        *required(sa.Text, "stream"),
        *required(sa.Integer, "fence"),
        *required(sa.BigInteger, "deadline_us"),
        sa.PrimaryKeyConstraint("stream", "fence"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "orchestrator_workers",
        sa.Column("name", sa.Text, primary_key=True),
        *required(sa.Text, "state", "host"),
        *required(sa.Integer, "pid", "concurrency"),
        *required(sa.BigInteger, "seen_us", "deadline_us"),
        *required(sa.Text, "queues", "tags", "codes"),
    )
