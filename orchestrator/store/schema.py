"""Reads the schema's version, and creates or upgrades the tables with Alembic."""

import sqlite3
import threading
from pathlib import Path

from sqlalchemy import StaticPool, create_engine
from sqlalchemy.exc import DBAPIError

from orchestrator.errors import StoreError
from orchestrator.store import sqlite
from orchestrator.store.tables import VERSION_TABLE

# Oldest first. Listed here so that opening a current database does not import Alembic.
REVISIONS = ("0001",)

# Alembic keeps its context in module globals, so two threads collide even on different databases.
_alembic_lock = threading.Lock()


def revision_of(raw: sqlite3.Connection, path: Path) -> str | None:
    """None where our tables are absent. A revision that this release does not know is refused."""
    if not raw.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (VERSION_TABLE,)).fetchall():
        return None
    found = raw.execute(f"SELECT version_num FROM {VERSION_TABLE}").fetchall()
    revision = str(found[0][0]) if found else None
    if revision is not None and revision not in REVISIONS:
        raise StoreError(
            f"The database {path} is from a newer release: its schema is {revision!r}, and this release "
            f"knows up to {REVISIONS[-1]!r}. Upgrade saga-orchestrator."
        )
    return revision


def upgrade(raw: sqlite3.Connection, path: Path) -> None:
    """All or nothing, and safe beside other processes that do the same."""
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(migrations_folder()).replace("%", "%%"))
    engine = create_engine("sqlite://", creator=lambda: raw, poolclass=StaticPool)
    try:
        with _alembic_lock, engine.begin() as connection:
            sqlite.patiently(raw, "BEGIN IMMEDIATE")
            if revision_of(raw, path) != REVISIONS[-1]:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
    except DBAPIError as error:
        raise sqlite.explain(error.orig or error, path) from error


def migrations_folder() -> Path:
    """Beside this file in an installed package, and at the top of a checkout."""
    installed = Path(__file__).with_name("migrations")
    return installed if installed.is_dir() else Path(__file__).parents[2] / "migrations"
