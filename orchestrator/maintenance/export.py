"""This module exports the whole event log, or one tree of parent and child runs, as of one moment."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from orchestrator.durations import to_datetime
from orchestrator.errors import StoreError
from orchestrator.events import hash_chain
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import ARCHIVE_STREAM, Record
from orchestrator.events.export_lines import ascii_line, line_of
from orchestrator.history.log_reader import LogReader
from orchestrator.maintenance import export_file
from orchestrator.maintenance.related_streams import related_streams
from orchestrator.store import archive, log_scans, view_cursors
from orchestrator.store import artifacts as store_artifacts
from orchestrator.store.connection import Connection
from orchestrator.store.content_store import FileKind, MissingFile


@dataclass(frozen=True, slots=True)
class Export:
    """This is the result of `export`: the numbers of `events` and `files` that were written.

    `damage` describes the first damaged event, if there was one. Such an event is exported as it is, and the
    export cannot be imported.
    """

    events: int
    files: int
    damage: str | None


class Exporter:
    """An exporter writes the event log to a binary file, for one call of `export`.

    If `run` is given, only that run and the streams related to it are written. `replaces` says
    that the output replaces an earlier export. A damaged log is then an error, so that a good export is not
    replaced by one that cannot be imported.
    """

    def __init__(
        self, log_reader: LogReader, out: IO[bytes], run: str | None, *, with_files: bool, replaces: bool
    ) -> None:
        self._replaces = replaces
        self._log_reader = log_reader
        self._out = out
        self._run = run
        self._with_files = with_files
        # The checksum of the latest line, or None until the header has been written.
        self._checksum: int | None = None
        self._files: dict[tuple[FileKind, str], None] = {}
        self._damage: str | None = None

    def run(self) -> Export:
        """Writes the export: a header, the events, the stored files that they refer to, and a trailer."""
        events, count = self._log_reader.database.read(self._write_log), 0
        for kind, name in self._files if self._with_files else ():
            try:
                self._write(
                    export_file.FileLine.of(kind, name, self._log_reader.storage.files_of(kind).get(name))
                )
            except MissingFile as error:
                raise MissingFile(f"{error} Or export with --no-files.") from None
            count += 1
        self._write(export_file.Trailer(events=events, files=count))
        return Export(events, count, self._damage)

    def _write_log(self, connection: Connection) -> int:
        """Writes the header and the events in one read transaction, and returns the number of events."""
        if self._checksum is not None:
            raise StoreError("The connection was lost in the middle of the export. Run it again.")
        records = (
            log_scans.all_streams(connection) if self._run is None else self._run_tree(connection, self._run)
        )
        views = [] if self._run else [each.name for each in view_cursors.read_all(connection)]
        now = to_datetime(connection.now_us()).isoformat()
        checksum = self._write(export_file.Header(created_at=now, run=self._run, views=views))
        count, previous, write = 0, None, self._out.write
        for record in records:
            try:
                hash_chain.check(previous if previous and previous.stream == record.stream else None, record)
                if store_artifacts.REFERENCE_SUBSTRING in record.data or record.stream == ARCHIVE_STREAM:
                    self._note_files(record)
            except Unreadable as fault:
                if not _has_column_types(record):
                    raise
                if self._replaces:
                    raise StoreError(
                        f"The log is damaged. {fault} The earlier export was left as it is. "
                        "To keep the evidence, export to a new name."
                    ) from None
                self._damage = self._damage or str(fault)
            checksum = export_file.checksum_of_event(record, checksum)
            write(line_of(record, checksum))
            count, previous = count + 1, record
        self._checksum = checksum
        return count

    def _note_files(self, record: Record) -> None:
        """Notes any archive file or file of a large value that an event refers to, to export it too."""
        if record.stream == ARCHIVE_STREAM:
            self._files["archive", archive.decode_file_event(record).archive] = None
        for name in store_artifacts.named_by(record):
            self._files["artifacts", name] = None

    def _write(self, line: export_file.ControlLine) -> int:
        """Writes a line that is not an event, and returns its checksum."""
        self._checksum = export_file.checksum_of_control_line(line, self._checksum or 0)
        self._out.write(ascii_line(line.model_dump() | {"check": self._checksum}))
        return self._checksum

    def _run_tree(self, connection: Connection, run: str) -> Iterator[Record]:
        """Returns the events of a run and of the streams that are related to it.

        A run cannot be imported without its parent and children, nor an open run without the entities that it
        needs. Archived events are included, so that the export does not depend on the archive.
        """
        streams = sorted(related_streams(connection, self._log_reader.plans, run))
        with_archived = self._log_reader.storage.archive.with_archived
        return (
            record
            for stream in streams
            for record in with_archived(list(log_scans.of_stream(connection, stream)))
        )


def _has_column_types(record: Record) -> bool:
    """Returns whether a record's values have their columns' types. SQLite lets any column hold anything."""
    texts = record.stream, record.type, record.actor, record.data
    return all(type(each) is str for each in texts) and type(record.hash) is bytes
