"""This module imports an export file into a database, in one transaction: all of it, or nothing."""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter

from orchestrator.engine.projector import add_run_counts
from orchestrator.errors import Conflict, InvalidInput
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import ARCHIVE_STREAM, PLAN_PREFIX, WORKER_PREFIX, Record
from orchestrator.events.types import WorkerJoined
from orchestrator.history.log_reader import LogReader
from orchestrator.maintenance.export_file import ExportedFile, ExportReader
from orchestrator.maintenance.import_checks import ExportChecker
from orchestrator.maintenance.projection_check import RowDeriver
from orchestrator.maintenance.rebuild import replace_rows
from orchestrator.queries import non_run_streams
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules import workers
from orchestrator.store import heartbeats, log, log_scans
from orchestrator.store.archive import Archive
from orchestrator.store.connection import Connection
from orchestrator.store.database import retry_while_locked
from orchestrator.store.heartbeats import Heartbeat

_BATCH_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Import:
    """This is the result of `import_`.

    `events` counts the events that were added, and `present` those that the database had already. `files`
    counts the export's files, which were written to `folders`.

    `views` names the user's views (tables kept up to date from the log) that must read the log again in this
    database.
    """

    events: int
    present: int
    files: int
    folders: list[str]
    views: list[str]


def import_file(log_reader: LogReader, reader: ExportReader) -> Import:
    """Checks a whole export before changing anything, then stores its files, and then commits its events."""
    checker = ExportChecker(reader)
    checker.run()
    merger, folders = LogMerger(reader, checker.first, log_reader.storage.archive), dict[str, None]()
    merger.prepare(log_reader.database.read(log.last_position))
    for item in reader if checker.files else ():
        if isinstance(item, ExportedFile):
            store = log_reader.storage.files_of(item.kind)
            store.put(item.content)
            folders[store.write_folder().url] = None
    events = retry_while_locked(partial(log_reader.database.write_separately, partial(_write_events, merger)))
    return Import(
        events, merger.present, checker.files, list(folders), reader.header.views if reader.header else []
    )


class LogMerger:
    """A log merger picks the events of an export that a database lacks, and gives them their positions.

    `first_position` is the export's lowest position. `present` counts the events that the database had.
    """

    def __init__(self, reader: ExportReader, first_position: int, archive: Archive) -> None:
        self.present = 0
        self._reader = reader
        self._first_position = first_position
        self._archive = archive

    def prepare(self, last: int) -> None:
        """Sorts the log positions of the export's events in advance, if the events must be renumbered.

        They must be if the database's log, which ends at `last`, has reached the export's first position.
        Sorting before the import's transaction begins keeps that transaction short.
        """
        if last >= self._first_position:
            _ = self._positions

    def new_records(self, connection: Connection, last: int) -> Iterator[Record]:
        """Yields the events of the streams that the database lacks. `last` is the log's last position.

        The events keep their positions if all of those lie beyond `last`. Otherwise they get new positions
        after `last`, in the same order.
        """
        self.present = 0
        self.prepare(last)
        for stream, records in groupby(self._reader.events(), attrgetter("stream")):
            if last and log.latest_of(connection, stream):
                self._check_present(connection, records)
            elif last < self._first_position:
                yield from records
            else:
                yield from (
                    self._repositioned(record, number, last) for number, record in enumerate(records, 1)
                )

    @cached_property
    def _positions(self) -> "array[int]":
        return array("q", sorted(record.position for record in self._reader.events()))

    def _check_present(self, connection: Connection, records: Iterable[Record]) -> None:
        """Raises `Conflict` unless the database has each of these events of one stream already."""
        archived: list[Record] = []
        for record in records:
            self.present += 1
            stored = next(iter(log.of_stream(connection, record.stream, record.version - 1, 1)), None)
            if stored is not None and stored.version > record.version:
                archived = archived or self._archive.covered_by(stored)
                stored = archived[record.version - 1]
            # A plan's name is the hash of its content, so it is the same plan whenever it was recorded.
            if (stored is None or stored.hash != record.hash) and not record.stream.startswith(PLAN_PREFIX):
                how = "another history" if stored else "fewer events"
                raise self._conflict(f"The database has {record.stream!r} already, with {how}.")

    def _repositioned(self, record: Record, number: int, last: int) -> Record:
        """Returns an imported event with a new log position, after the database's last position `last`.

        `number` counts the event within its exported stream, from 1. If that differs from the event's
        version, some events are archived and cannot be renumbered, so `Conflict` is raised.
        """
        if record.stream == ARCHIVE_STREAM or record.version != number:
            raise self._conflict("The export has an archive, whose positions are taken in this database.")
        return record._replace(position=last + 1 + bisect_left(self._positions, record.position))

    def _conflict(self, what: str) -> Conflict:
        advice = "Use an empty database, or export single runs."
        return Conflict(f"{self._reader.where()}: {what} Nothing was imported. {advice}")


def _write_events(merger: LogMerger, connection: Connection) -> int:
    """Adds the new events and their projections with the log locked, and returns how many were added."""
    connection.lock_log()
    last, added = log.last_position(connection), 0
    for batch in _batches(merger.new_records(connection, last)):
        connection.insert_at_positions(batch)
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
    """Writes the projections of the streams that begin after this position.

    This uses its own cache of saga plans. The import may still be rolled back, and the shared cache must not
    then keep a plan that the database lacks.
    """
    plans = Plans()
    for streams in log_scans.streams_begun_after(connection, position):
        deriver = RowDeriver(connection, plans)
        found = {
            stream: deriver.derive(stream, log_scans.of_stream(connection, stream)) for stream in streams
        }
        replace_rows(connection, found)
        add_run_counts(connection, Counter(each.ended_as for each in found.values() if each.ended_as))
        for stream in streams:
            if stream.startswith(WORKER_PREFIX):
                _expire_heartbeat(connection, stream)
        connection.wait()


def _expire_heartbeat(connection: Connection, stream: str) -> None:
    """Saves an expired heartbeat for an imported worker that was still alive when the log was exported.

    The usual check of heartbeats then records that worker as dead.
    """
    latest, now_us = non_run_streams.head(connection, stream), connection.now_us()
    if workers.record_death(latest.event):
        name = stream.removeprefix(WORKER_PREFIX)
        kind = latest.event.kind if isinstance(latest.event, WorkerJoined) else "worker"
        expired = Heartbeat(
            name=name,
            steals=0,
            state="working",
            kind=kind,
            host="",
            pid=0,
            concurrency=0,
            seen_us=latest.at_us,
            deadline_us=now_us,
            queues="[]",
            tags="[]",
            codes="[]",
        )
        heartbeats.save(connection, expired)
