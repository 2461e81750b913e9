"""Takes an export in, in one transaction: all of it, or nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from orchestrator.engine.patience import patiently
from orchestrator.errors import InvalidInput
from orchestrator.events.envelope import WORKER_PREFIX, Record
from orchestrator.events.types import WorkerJoined
from orchestrator.events.upcasting import Unreadable
from orchestrator.forensics.auditing.deriving import Deriver
from orchestrator.forensics.auditing.rebuilding import install
from orchestrator.forensics.moving.merging import Merger
from orchestrator.forensics.moving.reading import Content, Reader
from orchestrator.forensics.moving.vetting.whole import Vetting
from orchestrator.forensics.sources import Sources
from orchestrator.projections import registers, tallies
from orchestrator.projections.plans import Plans
from orchestrator.rules import liveness
from orchestrator.store import heartbeats, log, scans
from orchestrator.store.connection import Connection
from orchestrator.store.heartbeats import Heartbeat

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


def take_in(sources: Sources, reader: Reader) -> Import:
    """The export is read whole before anything is touched, and its files are durable before its events."""
    (vetting := Vetting(reader)).run()
    files = vetting.files
    merger, folders = Merger(reader, vetting.first, sources.storage.archive), dict[str, None]()
    merger.prepare(sources.database.read(log.last_position))
    for item in reader if files else ():
        if isinstance(item, Content):
            (shelf := sources.storage.shelf(item.kind)).put(item.content)
            folders[shelf.home().url] = None
    events = patiently(partial(sources.database.write_apart, partial(_store, merger)))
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
        for stream in streams:
            if stream.startswith(WORKER_PREFIX):
                _lapse(connection, stream)
        connection.wait()


def _lapse(connection: Connection, stream: str) -> None:
    """A worker that had not stopped gets a heartbeat that has run out, so that a sweep records its end."""
    latest, now_us = registers.head(connection, stream), connection.now_us()
    if liveness.on_silence(latest.event):
        name = stream.removeprefix(WORKER_PREFIX)
        kind = latest.event.kind if isinstance(latest.event, WorkerJoined) else "worker"
        heartbeats.beat(
            connection, Heartbeat(name, 0, "working", kind, "", 0, 0, latest.at_us, now_us, "[]", "[]", "[]")
        )
