"""What all of forensics reads from: the log, its plans, and the files beside it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

from orchestrator.events.envelope import Record
from orchestrator.projections.plans import Graphs, Plans
from orchestrator.projections.runs import no_such_run
from orchestrator.store import log
from orchestrator.store.database import Database
from orchestrator.store.storage import Storage


class Sources(NamedTuple):
    database: Database
    plans: Plans
    storage: Storage

    @property
    def graphs(self) -> Graphs:
        return self.plans.apart(self.database)

    def history(self, stream: str) -> list[Record]:
        """All of a run's events, the archived ones too."""
        if not (records := self.since(stream, 0)):
            raise no_such_run(stream)
        return records

    def since(self, stream: str, version: int) -> list[Record]:
        live = self.database.read(partial(log.of_stream, stream=stream, after=version))
        return self.storage.archive.whole(live, version)

    @contextmanager
    def apart(self) -> Iterator["Sources"]:
        """For long work. It holds up none of this process's calls, whose caches see it as another's."""
        with closing(self.database.twin()) as twin:
            yield self._replace(database=twin)
