"""Fits an export's events in among those that a database has."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from orchestrator.errors import Conflict
from orchestrator.events.envelope import ARCHIVE_STREAM, PLAN_PREFIX, Record
from orchestrator.forensics.moving.reading import Reader
from orchestrator.store import log
from orchestrator.store.archive import Archive
from orchestrator.store.connection import Connection


class Merger:
    """`first` is the export's lowest position, and `present` counts the events that were passed over."""

    def __init__(self, reader: Reader, first: int, archive: Archive) -> None:
        self.present = 0
        self._reader = reader
        self._first = first
        self._archive = archive

    def prepare(self, last: int) -> None:
        """Does ahead of the transaction what would leave that silent for long."""
        if last >= self._first:
            _ = self._positions

    def new(self, connection: Connection, last: int) -> Iterator[Record]:
        """Positions stay if they are all beyond the log's `last`. Otherwise they follow it, in order."""
        self.present = 0
        self.prepare(last)
        for stream, own in groupby(self._reader.events(), attrgetter("stream")):
            if last and log.latest_of(connection, stream):
                self._pass_over(connection, own)
            elif last < self._first:
                yield from own
            else:
                yield from (self._moved(record, number, last) for number, record in enumerate(own, 1))

    @cached_property
    def _positions(self) -> "array[int]":
        return array("q", sorted(record.position for record in self._reader.events()))

    def _pass_over(self, connection: Connection, records: Iterable[Record]) -> None:
        archived: list[Record] = []
        for record in records:
            self.present += 1
            ours = next(iter(log.of_stream(connection, record.stream, record.version - 1, 1)), None)
            if ours is not None and ours.version > record.version:
                archived = archived or self._archive.covered_by(ours)
                ours = archived[record.version - 1]
            # A plan is named by its content, whenever it was recorded.
            if (ours is None or ours.hash != record.hash) and not record.stream.startswith(PLAN_PREFIX):
                how = "another history" if ours else "fewer events"
                raise self._conflict(f"The database has {record.stream!r} already, with {how}.")

    def _moved(self, record: Record, number: int, last: int) -> Record:
        if record.stream == ARCHIVE_STREAM or record.version != number:
            raise self._conflict("The export has an archive, whose positions are taken in this database.")
        return record._replace(position=last + 1 + bisect_left(self._positions, record.position))

    def _conflict(self, what: str) -> Conflict:
        advice = "Use an empty database, or export single runs."
        return Conflict(f"{self._reader.where()}: {what} Nothing was imported. {advice}")
