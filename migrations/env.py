"""Alembic's environment. The caller passes a connection whose transaction already holds the write lock."""

from alembic import context

from orchestrator.store.tables import VERSION_TABLE, Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    version_table=VERSION_TABLE,
)
context.run_migrations()
