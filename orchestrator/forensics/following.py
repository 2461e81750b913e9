"""Follows one run's events by version, and goes back where a failover has issued versions again."""

from orchestrator.events.envelope import Record
from orchestrator.forensics.sources import Sources
from orchestrator.store import gaps, log
from orchestrator.store.connection import Connection


class RunFollower:
    """With `resumed`, the version was read at some unknown time. Otherwise it is one of today's."""

    def __init__(self, sources: Sources, stream: str, version: int, *, resumed: bool = False) -> None:
        self.version = version
        self._sources = sources
        self._stream = stream
        # The log had reached this position when that version was read.
        self._position = sources.database.read(self._first_position if resumed else log.last_position)

    def page(self, limit: int | None = None) -> list[Record]:
        """Gives the next events, or none if there are none yet."""
        self.version = self._sources.database.read(self._kept_version)
        place = self._stream, self.version
        if records := self._sources.since(*place) if limit is None else self._sources.page(*place, limit):
            self.version, self._position = records[-1].version, records[-1].position
        return records

    def _kept_version(self, connection: Connection) -> int:
        return gaps.kept_version(connection, self._stream, self.version, self._position)

    def _first_position(self, connection: Connection) -> int:
        return next((first.position for first in log.of_stream(connection, self._stream, limit=1)), 0)
