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
    add_gaps()
    op.execute("INSERT INTO orchestrator_format (revision, oldest) VALUES ('0002', '0001')")


def add_gaps() -> None:
    """No position is issued twice, even by a server that has lost commits. See `store/gaps.py`."""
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
    # Appends that come at the same time wait at the insert for the one that wins it. The new position is
    # 100,000 for each second since 2026, which is more than any server has drawn in that time.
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
    # A server process outlives no crash or failover, so each checks once.
    op.execute(
        "CREATE TRIGGER orchestrator_events_gap BEFORE INSERT ON orchestrator_events FOR EACH STATEMENT "
        "WHEN (current_setting('orchestrator.checked_' || 'orchestrator_events'::regclass::oid, true) "
        "IS DISTINCT FROM 'yes') EXECUTE FUNCTION orchestrator_skip_positions()"
    )


def grant_as_on_log(*tables: str) -> None:
    """Roles have the rights on new tables that they have on the log, so that none must be granted again."""
    rights = op.get_bind().exec_driver_sql(
        "SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END "
        "FROM pg_class, aclexplode(relacl) WHERE oid = 'orchestrator_events'::regclass"
    )
    for right, role in rights.all():
        op.get_bind().exec_driver_sql(f"GRANT {right} ON {', '.join(tables)} TO {role}".replace("%", "%%"))
