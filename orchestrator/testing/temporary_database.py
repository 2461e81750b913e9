"""A database for one test."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from orchestrator.errors import InvalidInput
from orchestrator.store import postgres_url
from orchestrator.store.location import database_at


@contextmanager
def throwaway_url(server: str | None, folder: Path) -> Iterator[str]:
    """A file in the folder, or a new schema on the server, which is dropped afterwards."""
    if server is None:
        yield str(folder / "orchestrator.db")
        return
    if not database_at(server).has_many_writers:
        raise InvalidInput("--saga-db takes a PostgreSQL URL. Leave it out for SQLite.")
    schema = f"saga_test_{os.urandom(8).hex()}"
    url = (
        postgres_url.parse(server).update_query_dict({"schema": schema}).render_as_string(hide_password=False)
    )
    with closing(database_at(url)) as database:
        database.read(lambda _: None)
        try:
            yield url
        finally:
            with database.lend() as connection:
                connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")
