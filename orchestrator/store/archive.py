"""This module writes and reads the archive, to which compaction moves the events of finished runs.

An archive file is gzipped JSON Lines, with all the events of some runs in the order of their positions. The
log records each file with an `ArchiveWritten` event.
"""

import gzip
import heapq
import io
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from pydantic_core import from_json

from orchestrator.events.decoding import decode, from_newer_release, misplaced
from orchestrator.events.envelope import ARCHIVE_STREAM, RUN_PREFIX, Record
from orchestrator.events.export_lines import ascii_line, line_of, record_in
from orchestrator.events.snapshots import ArchiveWritten, RunSnapshot
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.content_store import ContentStore, MissingFile
from orchestrator.store.database import Database
from orchestrator.store.log_scans import MAX_BYTES, MAX_EVENTS, LogPage
from orchestrator.textfiles import json_lines

_FORMAT = 1
_FILES_PER_PAGE = 5_000


class Archive:
    """An `Archive` stores old events of finished runs in files outside the database, and reads them back."""

    def __init__(self, database: Database, configured_url: str | None) -> None:
        self.files = ContentStore(database, "archive", configured_url)

    def write(self, records: Iterable[Record]) -> str:
        """Writes events to a new archive file, and returns the file's name.

        A random salt makes the name unique, so the writer can safely delete a file that it does not need.
        """
        packed = io.BytesIO()
        with io.BufferedWriter(gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=4, mtime=0)) as file:
            file.write(
                ascii_line({"saga_orchestrator": "archive", "format": _FORMAT, "salt": os.urandom(8).hex()})
            )
            file.writelines(map(line_of, records))
        return self.files.put(packed.getvalue())

    def read(self, name: str, stream: str | None = None) -> Iterator[Record]:
        """Yields all the events in an archive file, or only those of one stream."""
        owner = "" if stream is None else f"run {stream.removeprefix(RUN_PREFIX)!r}"
        yield from records_in(name, self.files.get(name, owner), stream)

    def with_archived(self, records: list[Record], after: int = 0) -> list[Record]:
        """Completes a stream's events with those that have been moved from the log to archive files.

        `records` are the events that the log still has for the stream after the version `after`.
        """
        for index in range(len(records) - 1, -1, -1):
            record, before = records[index], records[index - 1].version if index else after
            if record.version != before + 1 and record.type == "RunSnapshot":
                return [*self.covered_by(record)[after:], *records[index:]]
        return records

    def covered_by(self, record: Record) -> list[Record]:
        """Reads from the archive the events that a run's snapshot event has replaced in the log."""
        snapshot = decode(record)
        if not isinstance(snapshot, RunSnapshot):
            raise misplaced(record)
        found = list(self.read(snapshot.archive, record.stream))
        if not found or found[-1].hash.hex() != snapshot.hash:
            raise MissingFile(f"Archive file {snapshot.archive} lacks the events of {record.stream!r}.")
        return found


def records_in(name: str, content: bytes, stream: str | None = None) -> Iterator[Record]:
    """Parses an archive file's content, and yields all its events, or only those of one stream."""
    lines = json_lines(io.TextIOWrapper(gzip.GzipFile(fileobj=io.BytesIO(content)), "ascii"))
    wanted = "" if stream is None else '"stream":' + ascii_line(stream)[:-1].decode()
    try:
        if from_json(next(lines))["format"] != _FORMAT:
            raise from_newer_release(f"Archive file {name}")
        position = 0
        for line in lines:
            if wanted in line:
                # Without this check, a small file that repeats one line could fill the memory.
                if position >= (position := (record := record_in(line)[0]).position):
                    raise ValueError("its events are not in the order of the log")
                yield record
    except (OSError, zlib.error, EOFError, ValueError, LookupError, TypeError, StopIteration) as error:
        raise MissingFile(f"Archive file {name} was not written by a compaction: {error}") from error


def decode_file_event(record: Record) -> ArchiveWritten:
    """Decodes an `ArchiveWritten` event, with which the log records a new archive file."""
    event = decode(record)
    if not isinstance(event, ArchiveWritten):
        raise misplaced(record)
    return event


class Watermark(NamedTuple):
    """A watermark says how far the log has been archived. No event after `position` is in the archive."""

    position: int
    file_count: int


def watermark(connection: Connection) -> Watermark:
    latest = log.latest_of(connection, ARCHIVE_STREAM)
    return (
        Watermark(0, 0) if latest is None else Watermark(decode_file_event(latest).watermark, latest.version)
    )


def list_files(database: Database) -> Iterator[ArchiveWritten]:
    """Yields the event that describes each archive file, oldest first."""
    version = 0
    while page := database.read(
        partial(log.of_stream, stream=ARCHIVE_STREAM, after=version, limit=_FILES_PER_PAGE)
    ):
        yield from map(decode_file_event, page)
        version = page[-1].version


class ArchiveReader:
    """This class merges archived events back into the pages of events that one reader takes from the log.

    An archive file is open only while the reader is between the file's first log position and its last.
    """

    def __init__(self, database: Database, archive: Archive) -> None:
        self._database = database
        self._archive = archive
        # The archived events in log order, and how many archive files there were when `_source` was made.
        self._source: Iterator[Record] = iter(())
        self._file_count = 0
        # The reader's position, and the later events already taken from `_source`. They are kept, since the
        # reader may get through only a part of a page.
        self._after = 0
        self._buffer: deque[Record] = deque()

    def fill_page(self, page: LogPage, after: int, mark: tuple[int, int]) -> LogPage:
        """Adds the archived events to a page of the log that begins after the position `after`.

        `mark` is the result of `watermark`, which says how far the log has been archived. Read it after the
        page. Then an event that is being archived meanwhile is either in the page or at or below the mark.
        """
        archived_until, file_count = mark
        if archived_until <= after:
            return page
        if after < self._after or file_count != self._file_count:
            self._source, self._file_count = self._merge_files(after), file_count
            self._buffer.clear()
        self._after = after
        try:
            archived, end = self._read_until(page.end)
        except BaseException:
            # The error has ended the generator, which would now seem complete. The next call starts anew.
            self._file_count = 0
            raise
        live = (record for record in page.records if record.position <= end)
        return LogPage(_without_duplicates(heapq.merge(archived, live)), end)

    def _read_until(self, end: int) -> tuple[list[Record], int]:
        """Returns the next archived events up to the log position `end`, and the position reached.

        The position reached is lower than `end` if the events do not fit in one page.
        """
        buffer = self._buffer
        while buffer and buffer[0].position <= self._after:
            buffer.popleft()
        size = sum(len(record.data) for record in buffer)
        while not buffer or (buffer[-1].position < end and len(buffer) < MAX_EVENTS and size < MAX_BYTES):
            if (record := next(self._source, None)) is None:
                break
            if record.position > self._after:
                buffer.append(record)
                size += len(record.data)
        else:
            end = min(end, buffer[-1].position)
        return [record for record in buffer if record.position <= end], end

    def _merge_files(self, after: int) -> Iterator[Record]:
        """Yields, in log order, the events of the archive files that extend beyond the position `after`.

        Each file is opened only when its first event is needed.
        """
        unopened = sorted(
            (file for file in list_files(self._database) if file.last > after),
            key=lambda file: (file.first, file.archive),
            reverse=True,
        )
        # For each open file: its next event, its name, and the rest of its events.
        heap: list[tuple[Record, str, Iterator[Record]]] = []
        while unopened or heap:
            if unopened and not (heap and heap[0][0].position < unopened[-1].first):
                name = unopened.pop().archive
                rest = self._archive.read(name)
            else:
                record, name, rest = heapq.heappop(heap)
                yield record
            if (following := next(rest, None)) is not None:
                heapq.heappush(heap, (following, name, rest))


def _without_duplicates(records: Iterable[Record]) -> Iterator[Record]:
    """Drops the duplicates from events that are sorted by their position in the log.

    A run's first event is both in the log and in the archive, and a run that was archived twice is in two
    files.
    """
    position = None
    for record in records:
        if record.position != position:
            yield record
        position = record.position
