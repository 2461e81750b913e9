"""This migration upgrades the schema to format 2.

It adds the owners of marker claims, unconsumed signals, published values, where a workflow last continued,
budgets, links to streams, gaps in positions, pairs of labels, and some indexes.
"""

import sqlalchemy as sa
from alembic import op

from orchestrator.store import label_pair_index

revision = "0002"
down_revision = "0001"

KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    op.add_column("orchestrator_runs", sa.Column("unconsumed", sa.Text))
    op.add_column("orchestrator_runs", sa.Column("continued", sa.Integer))
    op.add_column("orchestrator_runs", sa.Column("budget", sa.Text))
    op.add_column("orchestrator_runs", sa.Column("spent", sa.Text))
    op.add_column("orchestrator_workers", sa.Column("blocked_by", sa.Text))
    op.add_column("orchestrator_stakes", sa.Column("run", sa.Text))
    op.add_column("orchestrator_stakes", sa.Column("task", sa.Integer, nullable=False, server_default="0"))
    op.add_column("orchestrator_workers", sa.Column("via", sa.Text))
    if op.get_bind().dialect.name == "postgresql":
        # While a view depends on the log, DROP TABLE without CASCADE fails, and so does its whole migration.
        op.execute(
            "CREATE VIEW orchestrator_log_must_not_be_dropped AS SELECT FROM orchestrator_events LIMIT 0"
        )
    add_gaps()
    partial_index("runs", "open_children", "parent IS NOT NULL AND ended_us IS NULL", "origin")
    partial_index("tasks", "waiting_hooks", "phase = 'waiting' AND role = 'hook'", "step")
    op.create_index("orchestrator_leases_by_deadline", "orchestrator_leases", ["deadline_us"])
    pair_labels()
    add_published()
    add_stream_links()
    op.execute("INSERT INTO orchestrator_format (revision, oldest) VALUES ('0002', '0001')")


def add_gaps() -> None:
    """Keeps PostgreSQL from issuing a position twice after it has lost commits. See `store/log_gaps.py`."""
    is_postgres = op.get_bind().dialect.name == "postgresql"
    op.create_table(
        "orchestrator_gaps",
        sa.Column("until", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("after", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "orchestrator_instance",
        sa.Column("ids", sa.Text, primary_key=True),
        prefixes=["UNLOGGED"] if is_postgres else [],
    )
    if not is_postgres:
        return
    grant_as_on_log("orchestrator_gaps", "orchestrator_instance")
    database = "(SELECT oid FROM pg_database WHERE datname = current_database())"
    op.execute(
        f"INSERT INTO orchestrator_instance SELECT {database} || '/' || 'orchestrator_events'::regclass::oid"
    )
    # Concurrent appends wait at the insert into `orchestrator_instance` for the one that makes the jump. The
    # new position is 100,000 for each second since 2026, which is more than any log can have used by then.
    op.execute(
        f"""
        CREATE OR REPLACE FUNCTION orchestrator_skip_positions() RETURNS trigger LANGUAGE plpgsql
        SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
        DECLARE
            home text := quote_ident(TG_TABLE_SCHEMA);
            positions regclass := home || '.orchestrator_events_position_seq';
            is_first boolean;
        BEGIN
            EXECUTE 'INSERT INTO ' || home || '.orchestrator_instance VALUES ($1) '
                'ON CONFLICT DO NOTHING RETURNING true'
                INTO is_first USING {database} || '/' || TG_RELID;
            IF is_first THEN
                EXECUTE 'INSERT INTO ' || home || '.orchestrator_gaps SELECT $1, coalesce(max(position), 0) '
                    'FROM ' || home || '.orchestrator_events'
                    USING setval(positions, greatest(
                        coalesce(pg_sequence_last_value(positions), 0) + 1,
                        (extract(epoch FROM clock_timestamp() - '2026-01-01Z') * 100000)::bigint
                    ));
            END IF;
            PERFORM set_config('orchestrator.checked_' || TG_RELID, 'yes', false);
            RETURN NULL;
        END $$
        """
    )
    op.execute("REVOKE EXECUTE ON FUNCTION orchestrator_skip_positions FROM PUBLIC")
    # No backend process survives a crash or a failover, so each needs to check only once.
    op.execute(
        "CREATE TRIGGER orchestrator_events_gap BEFORE INSERT ON orchestrator_events FOR EACH STATEMENT "
        "WHEN (current_setting('orchestrator.checked_' || 'orchestrator_events'::regclass::oid, true) "
        "IS DISTINCT FROM 'yes') EXECUTE FUNCTION orchestrator_skip_positions()"
    )


def add_published() -> None:
    op.create_table(
        "orchestrator_published",
        sa.Column("stream", KEY, primary_key=True),
        sa.Column("name", KEY, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )
    if op.get_context().dialect.name == "postgresql":
        grant_as_on_log("orchestrator_published")


def add_stream_links() -> None:
    op.create_table(
        "orchestrator_stream_links",
        sa.Column("hash", KEY, primary_key=True),
        sa.Column("run", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("until_us", sa.BigInteger, nullable=False),
    )
    op.create_index("orchestrator_stream_links_by_expiry", "orchestrator_stream_links", ["until_us"])
    if op.get_context().dialect.name == "postgresql":
        grant_as_on_log("orchestrator_stream_links")


def grant_as_on_log(*tables: str) -> None:
    """Grants each role the rights on new tables that it has on the log, so that no operator needs to."""
    rights = op.get_bind().exec_driver_sql(
        "SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END "
        "FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) "
        "WHERE oid = 'orchestrator_events'::regclass"
    )
    for right, role in rights.all():
        op.get_bind().exec_driver_sql(f"GRANT {right} ON {', '.join(tables)} TO {role}".replace("%", "%%"))


def partial_index(table: str, name: str, where: str, column: str) -> None:
    table, only = f"orchestrator_{table}", sa.text(where)
    op.create_index(f"{table}_{name}", table, [column], sqlite_where=only, postgresql_where=only)


def pair_labels() -> None:
    """Creates the table of label pairs with its trigger, and fills it for the existing runs."""
    key, dialect = sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), op.get_context().dialect.name
    op.create_table(
        "orchestrator_label_pairs",
        sa.Column("one", key, primary_key=True),
        sa.Column("other", key, primary_key=True),
        sa.Column("origin", sa.BigInteger, primary_key=True),
        sa.Column("stream", key, nullable=False),
        sqlite_with_rowid=False,
    )
    # On PostgreSQL this keeps writers of labels out until the commit, so the fill misses none.
    for statement in label_pair_index.trigger(dialect):
        op.execute(statement)
    op.execute(
        """
        WITH counted AS (SELECT stream, origin, count(*) AS labels FROM orchestrator_labels GROUP BY 1, 2)
        INSERT INTO orchestrator_label_pairs (one, other, origin, stream)
        SELECT '', '', origin, stream FROM counted WHERE labels > 8
        UNION SELECT substr('=' || saga, 1, 300), substr(key || '=' || value, 1, 300), c.origin, c.stream
        FROM counted c JOIN orchestrator_labels l ON l.stream = c.stream
        JOIN orchestrator_runs r ON r.origin = c.origin WHERE c.labels <= 8
        UNION SELECT substr(a.key || '=' || a.value, 1, 300), substr(b.key || '=' || b.value, 1, 300),
            c.origin, c.stream
        FROM counted c JOIN orchestrator_labels a ON a.stream = c.stream
        JOIN orchestrator_labels b ON b.stream = c.stream AND a.key < b.key WHERE c.labels <= 8
        """
    )
    op.create_index("orchestrator_label_pairs_by_stream", "orchestrator_label_pairs", ["stream"])
    if dialect == "postgresql":
        grant_as_on_log("orchestrator_label_pairs")
