"""Takes an export in, in one transaction: all of it, or nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter

from orchestrator.engine.patience import patiently
from orchestrator.errors import Conflict, InvalidInput
from orchestrator.events.envelope import ARCHIVE_STREAM, PLAN_PREFIX, Record
from orchestrator.events.upcasting import Unreadable
from orchestrator.forensics.auditing.deriving import Deriver
from orchestrator.forensics.auditing.rebuilding import install
from orchestrator.forensics.moving.reading import Content, Reader
from orchestrator.forensics.sources import Sources
from orchestrator.limits import MAX_POSITION
from orchestrator.projections import tallies
from orchestrator.projections.plans import Plans
from orchestrator.store import log, scans
from orchestrator.store.connection import Connection

_BATCH_BYTES = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Import:
    """`present` counts the events that the database had already. `views` must read the log anew here."""

    events: int
    present: int
    files: int
    views: list[str]


def take_in(sources: Sources, reader: Reader) -> Import:
    """The export is read whole before anything is touched, and its files are durable before its events."""
    first, files = MAX_POSITION, 0
    for item in reader:
        if isinstance(item, Record):
            first = min(first, item.position)
        else:
            files += 1
    sources.database.read(log.last_position)
    for item in reader if files else ():
        if isinstance(item, Content):
            sources.storage.shelf(item.kind).put(item.content)
    events, present = patiently(partial(sources.database.write_apart, partial(_store, reader, first)))
    return Import(events, present, files, reader.header.views if reader.header else [])


def _store(reader: Reader, first: int, connection: Connection) -> tuple[int, int]:
    connection.hold_log()
    last = log.last_position(connection)
    merger = _Merger(connection, reader, max(last + 1 - first, 0), is_empty=not last)
    added = 0
    for batch in _batches(merger.new()):
        connection.place(batch)
        added += len(batch)
    try:
        _project(connection, last)
    except Unreadable as fault:
        raise InvalidInput(f"The export cannot be replayed. {fault} Nothing was imported.") from fault
    return added, merger.present


class _Merger:
    """Positions stay as they are if they are all free. Otherwise they all move up by `shift`."""

    def __init__(self, connection: Connection, reader: Reader, shift: int, *, is_empty: bool) -> None:
        self.present = 0
        self._connection = connection
        self._reader = reader
        self._shift = shift
        self._is_empty = is_empty

    def new(self) -> Iterator[Record]:
        records = self._reader.events()
        for stream, own in groupby(records, attrgetter("stream")):
            if not self._is_empty and log.latest_of(self._connection, stream):
                self._pass_over(own)
            elif not self._shift:
                yield from own
            else:
                yield from (self._shifted(record, number) for number, record in enumerate(own, 1))

    def _pass_over(self, records: Iterable[Record]) -> None:
        for record in records:
            self.present += 1
            ours = log.of_stream(self._connection, record.stream, record.version - 1, 1)
            # A plan is named by its content. Of a run that is archived here, the first event must do.
            if not record.stream.startswith(PLAN_PREFIX) and (
                not ours or (ours[0].version == record.version and ours[0].hash != record.hash)
            ):
                how = "another history" if ours else "fewer events"
                raise self._conflict(f"The database has {record.stream!r} already, with {how}.")

    def _shifted(self, record: Record, number: int) -> Record:
        if record.stream == ARCHIVE_STREAM or record.version != number:
            raise self._conflict("The export has an archive, whose positions are taken in this database.")
        return record._replace(position=record.position + self._shift)

    def _conflict(self, what: str) -> Conflict:
        advice = "Use an empty database, or export single runs."
        return Conflict(f"{self._reader.where()}: {what} Nothing was imported. {advice}")


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record.data)
        if len(batch) >= scans.PAGE or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _project(connection: Connection, position: int) -> None:
    """The streams that begin after this position. No cache may learn of a plan that could be rolled back."""
    plans = Plans()
    for streams in scans.begun_after(connection, position):
        deriver = Deriver(connection, plans)
        found = {stream: deriver.of(stream, scans.of_stream(connection, stream)) for stream in streams}
        install(connection, found)
        tallies.add(connection, Counter(each.ended_as for each in found.values() if each.ended_as))
        connection.wait()
