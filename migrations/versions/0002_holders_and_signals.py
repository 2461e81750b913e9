"""The task that holds a claim on a marker, and the signals that a run ended without consuming."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("orchestrator_runs", sa.Column("unconsumed", sa.Text))
    op.add_column("orchestrator_stakes", sa.Column("run", sa.Text))
    op.add_column("orchestrator_stakes", sa.Column("task", sa.Integer, nullable=False, server_default="0"))
    if op.get_bind().dialect.name == "postgresql":
        # While a view depends on the log, DROP TABLE without CASCADE fails, and so does its whole migration.
        op.execute(
            "CREATE VIEW orchestrator_log_must_not_be_dropped AS SELECT FROM orchestrator_events LIMIT 0"
        )
    op.execute("INSERT INTO orchestrator_format (revision, oldest) VALUES ('0002', '0001')")
