"""Swaps runs' events for their snapshots: first the archive file, and then one commit."""

from functools import partial
from itertools import chain
from typing import NamedTuple

from orchestrator.engine.patience import patiently
from orchestrator.events.envelope import ARCHIVE_STREAM, Record, seal
from orchestrator.events.snapshots import ArchiveWritten, RunSnapshot
from orchestrator.forensics.sources import Sources
from orchestrator.projections.projector import project_compaction
from orchestrator.store import log, lookback, reminders
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy

# A run with more loses them in several commits, from the last down, so that what is left can always be read.
_MAX_REMOVED = 2_000
_ACTOR = "compaction"


class Summed(NamedTuple):
    """A run at rest, with all its events. Unless it `is_stored`, the snapshot lacks its file's name."""

    stream: str
    root: str
    history: list[Record]
    snapshot: RunSnapshot
    # The versions that are to leave the log, from the last down.
    versions: list[int]
    is_stored: bool = False
    # Its tasks have had auctions or marker claims, of which a snapshot keeps nothing.
    has_owned: bool = False

    def parts(self) -> list[tuple[int, int]]:
        """Each is after one version, and until another. `swap` removes the first, and leaves the others."""
        tops = self.versions[::_MAX_REMOVED]
        return list(zip([*tops[1:], 1], tops, strict=True))


def swap(sources: Sources, runs: list[Summed]) -> list[Summed]:
    """Gives those that got their snapshot. The others have moved meanwhile, or are held."""
    archive, records = sources.storage.archive, sorted(chain.from_iterable(run.history for run in runs))
    name = archive.write(records)
    for run in runs:
        run.snapshot.archive = name
    first, last = records[0].position, records[-1].position
    file = ArchiveWritten(
        archive=name, runs=len(runs), events=len(records), first=first, last=last, watermark=last
    )
    done = patiently(partial(sources.database.write, partial(_commit, runs, file)))
    if not done:
        archive.shelf.discard(name)
    return done


def remove_part(run: Summed, part: tuple[int, int], connection: Connection) -> bool:
    """False if the run has moved on. The next compaction then takes it up again."""
    tail, locked = connection.tails({run.stream: run.snapshot.through + 1}, lock=[run.root])
    if run.root not in locked:
        raise Busy(f"The stream {run.root!r} is held by another transaction.")
    if tail:
        return False
    log.remove(connection, run.stream, *part)
    if part[0] == 1:
        project_compaction(connection, [run.stream])
    return True


def _commit(runs: list[Summed], file: ArchiveWritten, connection: Connection) -> list[Summed]:
    if not connection.try_lock(ARCHIVE_STREAM):
        raise Busy("Another compaction is in the middle of a batch.")
    heads = {run.stream: run.snapshot.through for run in runs}
    tails, locked = connection.tails(heads, lock={run.root for run in runs})
    moved = {record.stream for record in map(Record._make, tails)}
    # A reminder stands for those that it has yet to end.
    moved |= {run.stream for run in runs if run.has_owned and reminders.any_for(connection, run.stream)}
    still = [run for run in runs if run.stream not in moved and run.root in locked]
    if not still:
        return []
    latest, now_us = log.latest_of(connection, ARCHIVE_STREAM), connection.now_us()
    file.watermark = max(file.last, lookback.written(latest).watermark if latest else 0)
    version, previous = (latest.version, latest.hash) if latest else (0, b"")
    sealed = [
        seal(run.snapshot, run.stream, heads[run.stream] + 1, now_us, _ACTOR, None, run.history[-1].hash)
        for run in still
    ]
    connection.append(
        [*sealed, seal(file, ARCHIVE_STREAM, version + 1, now_us, _ACTOR, None, previous)], placed=False
    )
    # In one statement, since beside a busy thread each costs a turn of the GIL while we hold the lock.
    log.clear(connection, small := [run.stream for run in still if len(run.parts()) == 1], file.last)
    project_compaction(connection, small)
    for run in still:
        if len(parts := run.parts()) > 1:
            log.remove(connection, run.stream, *parts[0])
    return still
