"""Puts archived events back among the log's, by position, for a reader that is behind the watermark."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial

from orchestrator.events.envelope import ARCHIVE_STREAM, Record
from orchestrator.events.snapshots import ArchiveWritten
from orchestrator.events.upcasting import decode, misplaced
from orchestrator.store import log
from orchestrator.store.archive import Archive
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database
from orchestrator.store.pages import MAX_BYTES, MAX_EVENTS, Page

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


class Lookback:
    """One reader's. A file is open only while the reader is between its first position and its last."""

    def __init__(self, database: Database, archive: Archive) -> None:
        self._database = database
        self._archive = archive
        self._source: Iterator[Record] = iter(())
        # What has been taken from the source beyond `_after`, since a reader may get through only a part.
        self._ahead: deque[Record] = deque()
        self._after = self._files = 0

    def filled(self, page: Page, after: int, mark: tuple[int, int]) -> Page:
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
        return Page(_once(heapq.merge(archived, live)), end)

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
