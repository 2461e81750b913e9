"""The one SQLite database that all simulated processes share, and a tape of every commit to it."""

import sqlite3
from functools import cache
from types import SimpleNamespace

import sqlalchemy

from orchestrator.store import schema


class _Shared(sqlite3.Connection):
    """Only the simulator ends transactions, whatever SQLAlchemy asks for."""

    def commit(self):
        pass

    def rollback(self):
        pass


@cache
def migrated():
    """Once for all seeds, which spares each the migration and the preparing of its statements."""
    raw = sqlite3.connect(":memory:", isolation_level=None, cached_statements=512, factory=_Shared)
    raw.execute("PRAGMA temp_store = MEMORY")
    engine = sqlalchemy.create_engine("sqlite://", creator=lambda: raw, poolclass=sqlalchemy.StaticPool)
    with engine.begin() as connection:
        schema.upgrade(connection)
    raw.execute("CREATE TABLE ledger (run TEXT, name TEXT, fence INTEGER)")
    raw.execute("CREATE TABLE viewed (position INTEGER)")
    return raw, engine


class Disk:
    """A whole simulation is one transaction, which `wipe` rolls back. Its own transactions are savepoints."""

    def __init__(self, scheduler):
        self.raw, self.engine = migrated()
        self.raw.execute("BEGIN")
        # Every row that was ever committed, as it was then.
        self.tape = []
        self.commits = []
        self.position = 0
        self.versions = {}
        # Rises with each commit that may be worth a look.
        self.changes = 0
        # As on a server: a stream or a name, to the transaction that holds it.
        self.locks = {}
        self.listeners = []
        self._scheduler = scheduler

    def query(self, sql, *parameters):
        return self.raw.execute(sql, parameters).fetchall()

    def note_commit(self, line):
        rows = self.query("SELECT * FROM orchestrator_events WHERE position > ? ORDER BY 1", self.position)
        self.tape += rows
        self.position = rows[-1][0]
        self.versions.update(row[1:3] for row in rows)
        self.commits.append(
            SimpleNamespace(
                first=rows[0][0],
                last=self.position,
                began=line.began,
                began_at=line.began_at,
                earliest_us=line.earliest_us,
                at=self._scheduler.now,
                process=self._scheduler.process.number,
            )
        )

    def wipe(self):
        self.raw.execute("ROLLBACK")
