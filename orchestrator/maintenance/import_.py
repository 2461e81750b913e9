"""Takes an export in, in one transaction: all of it, or nothing.

MERGED: Fits an export's events in among those that a database has.
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter

from orchestrator.errors import Conflict, InvalidInput
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import ARCHIVE_STREAM, PLAN_PREFIX, WORKER_PREFIX, Record
from orchestrator.events.types import WorkerJoined
from orchestrator.history.sources import Sources
from orchestrator.maintenance.export_file import Content, ExportReader
from orchestrator.maintenance.import_checks import ExportChecker
from orchestrator.maintenance.projection_check import RowDeriver
from orchestrator.maintenance.rebuild import install
from orchestrator.queries import registers, run_counts
from orchestrator.queries.plans import Plans
from orchestrator.rules import workers
from orchestrator.store import heartbeats, log, log_scans
from orchestrator.store.archive import Archive
from orchestrator.store.connection import Connection
from orchestrator.store.database import retry_while_locked
from orchestrator.store.heartbeats import Heartbeat


class Merger:
    """`first` is the export's lowest position, and `present` counts the events that were passed over."""

    def __init__(self, reader: ExportReader, first: int, archive: Archive) -> None:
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


_BATCH_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Import:
    """What `import_` took in.

    `present` counts the events that the database had already. The `files` went to `folders`.

    `views` must read the log anew here.
    """

    events: int
    present: int
    files: int
    folders: list[str]
    views: list[str]


def take_in(sources: Sources, reader: ExportReader) -> Import:
    """The export is read whole before anything is touched, and its files are durable before its events."""
    (vetting := ExportChecker(reader)).run()
    files = vetting.files
    merger, folders = Merger(reader, vetting.first, sources.storage.archive), dict[str, None]()
    merger.prepare(sources.database.read(log.last_position))
    for item in reader if files else ():
        if isinstance(item, Content):
            (shelf := sources.storage.shelf(item.kind)).put(item.content)
            folders[shelf.home().url] = None
    events = retry_while_locked(partial(sources.database.write_apart, partial(_store, merger)))
    return Import(events, merger.present, files, list(folders), reader.header.views if reader.header else [])


def _store(merger: Merger, connection: Connection) -> int:
    connection.hold_log()
    last, added = log.last_position(connection), 0
    for batch in _batches(merger.new(connection, last)):
        connection.place(batch)
        added += len(batch)
    try:
        _project(connection, last)
    except Unreadable as fault:
        raise InvalidInput(f"The export cannot be replayed. {fault} Nothing was imported.") from fault
    return added


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record.data)
        if len(batch) >= log_scans.PAGE or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _project(connection: Connection, position: int) -> None:
    """The streams that begin after this position. No cache may learn of a plan that could be rolled back."""
    plans = Plans()
    for streams in log_scans.begun_after(connection, position):
        deriver = RowDeriver(connection, plans)
        found = {stream: deriver.of(stream, log_scans.of_stream(connection, stream)) for stream in streams}
        install(connection, found)
        run_counts.add(connection, Counter(each.ended_as for each in found.values() if each.ended_as))
        for stream in streams:
            if stream.startswith(WORKER_PREFIX):
                _lapse(connection, stream)
        connection.wait()


def _lapse(connection: Connection, stream: str) -> None:
    """A worker that had not stopped gets a heartbeat that has run out, so that a sweep records its end."""
    latest, now_us = registers.head(connection, stream), connection.now_us()
    if workers.record_death(latest.event):
        name = stream.removeprefix(WORKER_PREFIX)
        kind = latest.event.kind if isinstance(latest.event, WorkerJoined) else "worker"
        heartbeats.beat(
            connection, Heartbeat(name, 0, "working", kind, "", 0, 0, latest.at_us, now_us, "[]", "[]", "[]")
        )
