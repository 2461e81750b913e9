"""Puts archived events back among the log's, by position, for a reader that is behind the watermark.

MERGED: The archive: gzipped JSON Lines, each file with all the events of some runs, in the order of the log.
"""

import gzip
import heapq
import io
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

from pydantic_core import from_json

from orchestrator.events.catalog import decode, from_newer_release, misplaced
from orchestrator.events.envelope import ARCHIVE_STREAM, RUN_PREFIX, Record
from orchestrator.events.export_lines import ascii_line, line_of, record_in
from orchestrator.events.snapshots import ArchiveWritten, RunSnapshot
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.store.files import ContentStore, MissingFile
from orchestrator.store.log_scans import MAX_BYTES, MAX_EVENTS, LogPage
from orchestrator.textfiles import json_lines

_FORMAT = 1


class Archive:
    def __init__(self, database: Database, given: str | None) -> None:
        self.shelf = ContentStore(database, "archive", given)

    def write(self, records: Iterable[Record]) -> str:
        """Gives the file's name. The salt makes that its writer's own, to remove if it is not needed."""
        packed = io.BytesIO()
        with io.BufferedWriter(gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=4, mtime=0)) as file:
            file.write(
                ascii_line({"saga_orchestrator": "archive", "format": _FORMAT, "salt": os.urandom(8).hex()})
            )
            file.writelines(map(line_of, records))
        return self.shelf.put(packed.getvalue())

    def read(self, name: str, stream: str | None = None) -> Iterator[Record]:
        """All of a file's events, or one stream's."""
        owner = "" if stream is None else f"run {stream.removeprefix(RUN_PREFIX)!r}"
        yield from records_in(name, self.shelf.get(name, owner), stream)

    def whole(self, records: list[Record], after: int = 0) -> list[Record]:
        """A stream's events after this version as the log has them, with those that it lacks."""
        for index in range(len(records) - 1, -1, -1):
            record, before = records[index], records[index - 1].version if index else after
            if record.version != before + 1 and record.type == "RunSnapshot":
                return [*self.covered_by(record)[after:], *records[index:]]
        return records

    def covered_by(self, record: Record) -> list[Record]:
        """All the events before this snapshot."""
        snapshot = decode(record)
        if not isinstance(snapshot, RunSnapshot):
            raise misplaced(record)
        found = list(self.read(snapshot.archive, record.stream))
        if not found or found[-1].hash.hex() != snapshot.hash:
            raise MissingFile(f"Archive file {snapshot.archive} lacks the events of {record.stream!r}.")
        return found


def records_in(name: str, content: bytes, stream: str | None = None) -> Iterator[Record]:
    lines = json_lines(io.TextIOWrapper(gzip.GzipFile(fileobj=io.BytesIO(content)), "ascii"))
    wanted = "" if stream is None else '"stream":' + ascii_line(stream)[:-1].decode()
    try:
        if from_json(next(lines))["format"] != _FORMAT:
            raise from_newer_release(f"Archive file {name}")
        position = 0
        for line in lines:
            if wanted in line:
                # One line, repeated, would otherwise fill the memory from a small file.
                if position >= (position := (record := record_in(line)[0]).position):
                    raise ValueError("its events are not in the order of the log")
                yield record
    except (OSError, zlib.error, EOFError, ValueError, LookupError, TypeError, StopIteration) as error:
        raise MissingFile(f"Archive file {name} was not written by a compaction: {error}") from error


_FILES_A_READ = 5_000


def written(record: Record) -> ArchiveWritten:
    event = decode(record)
    if not isinstance(event, ArchiveWritten):
        raise misplaced(record)
    return event


def watermark(connection: Connection) -> tuple[int, int]:
    """The last position that has been archived, and how many files there are."""
    latest = log.latest_of(connection, ARCHIVE_STREAM)
    return (0, 0) if latest is None else (written(latest).watermark, latest.version)


def files(database: Database) -> Iterator[ArchiveWritten]:
    version = 0
    while page := database.read(
        partial(log.of_stream, stream=ARCHIVE_STREAM, after=version, limit=_FILES_A_READ)
    ):
        yield from map(written, page)
        version = page[-1].version


class ArchiveReader:
    """One reader's. A file is open only while the reader is between its first position and its last."""

    def __init__(self, database: Database, archive: Archive) -> None:
        self._database = database
        self._archive = archive
        self._source: Iterator[Record] = iter(())
        # What has been taken from the source beyond `_after`, since a reader may get through only a part.
        self._ahead: deque[Record] = deque()
        self._after = self._files = 0

    def filled(self, page: LogPage, after: int, mark: tuple[int, int]) -> LogPage:
        """`mark` is the `watermark`, read after the page, so what a compaction took is in one of them."""
        if mark[0] <= after:
            return page
        if after < self._after or mark[1] != self._files:
            self._source, self._files = self._merged(after), mark[1]
            self._ahead.clear()
        self._after = after
        try:
            archived, end = self._until(page.end)
        except BaseException:
            # The source has ended with that, and would now seem complete.
            self._files = 0
            raise
        live = (record for record in page.records if record.position <= end)
        return LogPage(_once(heapq.merge(archived, live)), end)

    def _until(self, end: int) -> tuple[list[Record], int]:
        ahead = self._ahead
        while ahead and ahead[0].position <= self._after:
            ahead.popleft()
        size = sum(len(record.data) for record in ahead)
        while not ahead or (ahead[-1].position < end and len(ahead) < MAX_EVENTS and size < MAX_BYTES):
            if (record := next(self._source, None)) is None:
                break
            if record.position > self._after:
                ahead.append(record)
                size += len(record.data)
        else:
            end = min(end, ahead[-1].position)
        return [record for record in ahead if record.position <= end], end

    def _merged(self, after: int) -> Iterator[Record]:
        due = sorted(
            ((each.first, each.archive) for each in files(self._database) if each.last > after), reverse=True
        )
        heap: list[tuple[Record, str, Iterator[Record]]] = []
        while due or heap:
            if due and not (heap and heap[0][0].position < due[-1][0]):
                name = due.pop()[1]
                rest = self._archive.read(name)
            else:
                record, name, rest = heapq.heappop(heap)
                yield record
            if (following := next(rest, None)) is not None:
                heapq.heappush(heap, (following, name, rest))


def _once(records: Iterable[Record]) -> Iterator[Record]:
    """A run's first event is in both, and a run that was compacted twice is in two files."""
    position = None
    for record in records:
        if record.position != position:
            yield record
        position = record.position
