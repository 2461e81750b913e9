"""What all of forensics reads from: the log, its plans, and the files beside it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

from orchestrator.events.catalog import Unreadable, decode
from orchestrator.events.envelope import Record
from orchestrator.events.hash_chain import BrokenChain, checked
from orchestrator.queries.plans import Graphs, Plans
from orchestrator.queries.run_search import no_such_run
from orchestrator.store import log, log_scans
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.store.storage import Folders, Storage


class Sources(NamedTuple):
    database: Database
    plans: Plans
    storage: Storage

    @property
    def graphs(self) -> Graphs:
        return self.plans.apart(self.database)

    def history(self, stream: str) -> list[Record]:
        """All of a run's events, the archived ones too. Nothing is told from a chain that is broken."""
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
        live = self.database.read(partial(log.of_stream, stream=stream, after=version))
        return self.storage.archive.whole(live, version)

    def page(self, stream: str, version: int, limit: int) -> list[Record]:
        """The same, but at most `limit`, and fewer if they are large."""

        def read(connection: Connection) -> list[Record]:
            return log_scans.first_of(log_scans.within(connection, stream, version, limit))

        return log_scans.first_of(self.storage.archive.whole(self.database.read(read), version)[:limit])

    @contextmanager
    def apart(self, folders: Folders | None = None) -> Iterator["Sources"]:
        """For long work. It holds up none of this process's calls, whose caches see it as another's."""
        with closing(self.database.twin()) as twin:
            # Storage is made anew, since another process may have chosen another folder.
            yield Sources(twin, self.plans, Storage(self.database, folders or self.storage.folders))
