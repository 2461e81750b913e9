"""This module reads the schema's revision, and creates or upgrades the tables with Alembic."""

from collections.abc import Iterable
from pathlib import Path

import sqlalchemy
from sqlalchemy import Column, MetaData, Table, Text, select

from orchestrator.errors import NotFound, StoreError
from orchestrator.store.connection import Connection
from orchestrator.store.database import OpenMode
from orchestrator.store.statement_builders import Statement
from orchestrator.store.tables import FORMAT, TASKS, VERSION_TABLE

# The migrations, oldest first. They are listed here so that opening a current database imports no Alembic.
REVISIONS = ("0001", "0002")

_VACUUM_OFTEN = (
    "autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on"
)
_VERSIONS = Table(VERSION_TABLE, MetaData(), Column("version_num", Text))
_REVISION = Statement(
    select(_VERSIONS.c.version_num, FORMAT.c.oldest).outerjoin_from(
        _VERSIONS, FORMAT, FORMAT.c.revision == _VERSIONS.c.version_num
    )
)


def revision_of(connection: Connection, name: str) -> str | None:
    """Returns the schema's revision, or None if the database `name` does not have our tables.

    Raises `StoreError` for a newer release's revision, unless that is marked as usable by this release.
    """
    found = connection.rows(_REVISION) if connection.has_tables() else []
    if not found:
        return None
    revision, oldest = found[0]
    if revision not in REVISIONS and oldest not in REVISIONS:
        raise StoreError(
            f"The database {name} is from a newer release: its schema is {revision!r}, and this release "
            f"knows up to {REVISIONS[-1]!r}. Upgrade saga-orchestrator."
        )
    return str(revision)


def is_behind(connection: Connection, name: str, access: OpenMode) -> bool:
    """Returns whether the orchestrator's tables must be created or upgraded.

    Raises if they must, but the access mode `access` does not allow that change.
    """
    revision = revision_of(connection, name)
    if revision is None and access != "create":
        raise NotFound(
            f"The database {name} has no orchestrator tables. Check its name; nothing was created."
        )
    if revision in REVISIONS[:-1] and access == "inspect":
        raise StoreError(
            f"The database {name} is at schema {revision!r}, and this release needs {REVISIONS[-1]!r}. "
            "Run `orchestrator migrate`."
        )
    return revision is None or revision in REVISIONS[:-1]


def upgrade(connection: sqlalchemy.Connection) -> None:
    """Runs the pending migrations in the caller's transaction, which must lock out concurrent upgrades."""
    from alembic.migration import MigrationContext
    from alembic.operations import Operations
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(migrations_folder())
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    for script in reversed(list(scripts.iterate_revisions("head", context.get_current_revision()))):
        # Alembic's commands work through the globals `op` and `context`, which the user's own migration
        # or another thread may be using. The module is loaded anew for each `ScriptDirectory`.
        vars(script.module)["op"] = Operations(context)
        script.module.upgrade()
    context.stamp(scripts, "head")


def recreate_tables(connection: sqlalchemy.Connection, tables: Iterable[Table]) -> None:
    """Creates whichever of these tables and their indexes are missing, as the migrations would."""
    for table in tables:
        if not sqlalchemy.inspect(connection).has_table(table.name):
            table.create(connection)
            if table is TASKS and connection.dialect.name == "postgresql":
                connection.exec_driver_sql(f"ALTER TABLE {table.name} SET ({_VACUUM_OFTEN})")
        for index in table.indexes:
            index.create(connection, checkfirst=True)


def migrations_folder() -> Path:
    """Returns the migrations' folder: beside this file once installed, or at the top of a checkout."""
    installed = Path(__file__).with_name("migrations")
    return installed if installed.is_dir() else Path(__file__).parents[2] / "migrations"
