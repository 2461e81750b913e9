import sqlite3
from contextlib import closing

import pytest


@pytest.fixture
def sql(tmp_path):
    """Runs a statement on the `url` fixture's file, as an outside tool would."""

    def run(statement, *parameters):
        with closing(sqlite3.connect(tmp_path / "orchestrator.db", isolation_level=None, timeout=60)) as raw:
            return raw.execute(statement, parameters).fetchall()

    return run
