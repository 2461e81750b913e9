"""This module reads a run's events from the database and the archive, all at once or as they arrive."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

from sqlalchemy import bindparam, select

from orchestrator.events.decoding import Unreadable, decode
from orchestrator.events.envelope import Record
from orchestrator.events.hash_chain import BrokenChain, checked
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.saga_plans import Graphs, Plans
from orchestrator.store import log, log_gaps, log_scans
from orchestrator.store.archive_and_artifacts import Folders, Storage
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.store.statement_builders import Statement, indexed
from orchestrator.store.tables import RUNS

_CONTINUED = Statement(
    indexed(select(RUNS.c.continued), RUNS, "by_stream").where(RUNS.c.stream == bindparam("stream"))
)


class LogReader(NamedTuple):
    """A `LogReader` gives access to the whole history: the event log, the recorded plans, and the archive."""

    database: Database
    plans: Plans
    storage: Storage

    @property
    def graphs(self) -> Graphs:
        """A function that returns the graph of a saga's steps, given the hash of the saga's recorded plan."""
        return self.plans.lookup_with_database(self.database)

    def history(self, stream: str) -> list[Record]:
        """Returns all of a run's events, including archived ones. Raises if their hash chain is broken."""
        if not (records := self.since(stream, 0)):
            raise no_such_run(stream)
        try:
            return list(checked(records))
        except BrokenChain as fault:
            decode(fault.record, whole=True)
            raise Unreadable(
                f"{fault} `events` shows what is stored, and `verify` checks the rest."
            ) from None

    def since(self, stream: str, version: int) -> list[Record]:
        """Returns the run's events after a version, including archived ones."""
        live = self.database.read(partial(log.of_stream, stream=stream, after=version))
        return self.storage.archive.with_archived(live, version)

    def page(self, stream: str, version: int, limit: int) -> list[Record]:
        """Returns up to `limit` of the run's events after a version, and fewer if they are large."""

        def read(connection: Connection) -> list[Record]:
            return log_scans.limit_by_size(log_scans.page_of_stream(connection, stream, version, limit))

        return log_scans.limit_by_size(
            self.storage.archive.with_archived(self.database.read(read), version)[:limit]
        )

    @contextmanager
    def with_own_connection(self, folders: Folders | None = None) -> Iterator["LogReader"]:
        """Yields a reader with its own database connection, so that long work blocks no other call.

        To this process's caches, a write through that connection looks like a write by another process.
        """
        with closing(self.database.clone()) as database:
            # The storage is created again, because another process may have chosen another folder.
            yield LogReader(database, self.plans, Storage(self.database, folders or self.storage.folders))


def records_of_state(connection: Connection, stream: str) -> Iterator[Record]:
    """Yields the events that give a run's present state, as a worker reads them.

    If the run has continued as new, that leaves out most of its history, but not its first event.
    """
    version = next((version for (version,) in connection.rows(_CONTINUED, stream=stream)), None)
    if version:
        yield from log.of_stream(connection, stream, limit=1)
    yield from log_scans.of_stream(connection, stream, version - 1 if version else 0)


class RunFollower:
    """A `RunFollower` reads one run's new events page by page, starting after `version`.

    A database failover can lose the latest events, and new events then reuse their versions. The follower
    goes back to read those new events. `resumed` means that the caller read `version` at an unknown time, so
    any failover since the run's start may have replaced that event.
    """

    def __init__(self, reader: LogReader, stream: str, version: int, *, resumed: bool = False) -> None:
        self.version = version
        self._reader = reader
        self._stream = stream
        # The log had reached this position when the event of `version` was read.
        self._position = reader.database.read(self._first_position if resumed else log.last_position)

    def page(self, limit: int | None = None) -> list[Record]:
        """Returns the next events, or an empty list if there are none yet."""
        self.version = self._reader.database.read(self._kept_version)
        place = self._stream, self.version
        if records := self._reader.since(*place) if limit is None else self._reader.page(*place, limit):
            self.version, self._position = records[-1].version, records[-1].position
        return records

    def _kept_version(self, connection: Connection) -> int:
        return log_gaps.kept_version(connection, self._stream, self.version, self._position)

    def _first_position(self, connection: Connection) -> int:
        return next((first.position for first in log.of_stream(connection, self._stream, limit=1)), 0)
