"""How long ended runs keep their events in the log, and the thread that sees to it.

MERGED: Picks the runs to compact, a small batch at a time, and gives way to live work.

MERGED: Swaps runs' events for their snapshots: first the archive file, and then one commit.
"""

import logging
import random
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import thread_time
from typing import NamedTuple

from pydantic_core import to_json

from orchestrator.clock import steady
from orchestrator.durations import Duration, seconds
from orchestrator.engine.projector import project_compaction
from orchestrator.engine.runs import replayed
from orchestrator.errors import DefinitionError, InvalidInput, OrchestratorError
from orchestrator.events import artifacts
from orchestrator.events.catalog import Unreadable, decode
from orchestrator.events.envelope import ARCHIVE_STREAM, Record, seal
from orchestrator.events.hash_chain import checked
from orchestrator.events.snapshots import ArchiveWritten, RunSnapshot
from orchestrator.history.sources import Sources
from orchestrator.limits import MAX_POSITION, MAX_SNAPSHOT_BYTES
from orchestrator.queries import delegation, runs
from orchestrator.queries.runs import Ended
from orchestrator.rules import snapshots
from orchestrator.store import archive, log, log_scans, outbox, view_cursors
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy, retry_while_locked
from orchestrator.store.files import MissingFile

# A run with more loses them in several commits, from the last down, so that what is left can always be read.
_MAX_REMOVED = 2_000
_ACTOR = "compaction"


class SnapshottedRun(NamedTuple):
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


def swap(sources: Sources, runs: list[SnapshottedRun]) -> list[SnapshottedRun]:
    """Gives those that got their snapshot. The others have moved meanwhile, or are held."""
    archive, records = sources.storage.archive, sorted(chain.from_iterable(run.history for run in runs))
    name = archive.write(records)
    for run in runs:
        run.snapshot.archive = name
    first, last = records[0].position, records[-1].position
    file = ArchiveWritten(
        archive=name, runs=len(runs), events=len(records), first=first, last=last, watermark=last
    )
    done = retry_while_locked(partial(sources.database.write, partial(_commit, runs, file)))
    if not done:
        archive.shelf.discard(name)
    return done


def remove_part(run: SnapshottedRun, part: tuple[int, int], connection: Connection) -> bool:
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


def _commit(runs: list[SnapshottedRun], file: ArchiveWritten, connection: Connection) -> list[SnapshottedRun]:
    if not connection.try_lock(ARCHIVE_STREAM):
        raise Busy("Another compaction is in the middle of a batch.")
    heads = {run.stream: run.snapshot.through for run in runs}
    tails, locked = connection.tails(heads, lock={run.root for run in runs})
    moved = {record.stream for record in map(Record._make, tails)}
    # A reminder stands for those that it has yet to end.
    moved |= {run.stream for run in runs if run.has_owned and outbox.any_for(connection, run.stream)}
    still = [run for run in runs if run.stream not in moved and run.root in locked]
    if not still:
        return []
    latest, now_us = log.latest_of(connection, ARCHIVE_STREAM), connection.now_us()
    file.watermark = max(file.last, archive.written(latest).watermark if latest else 0)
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


_BATCH_EVENTS = 1_000
_BATCH_BYTES = 4 * 1024 * 1024
# While others write to the log, a batch is followed by a pause of so many times its length.
_PAUSE = 9
_MAX_PAUSE_S = 10
_DAMAGED = "its events are damaged, or from a newer release"
_HAS_PARENT = "its parent is open, or not compacted"


@dataclass(frozen=True, slots=True)
class Compaction:
    """What `compact` did.

    `events` have left the log for `files` in the folder `archive`.

    `spared` counts the runs that were old enough and were left as they are, by reason.
    """

    runs: int
    events: int
    files: int
    archive: str
    spared: dict[str, int]


class Compactor:
    """`views` are those that the application has, which may not have run yet."""

    def __init__(self, sources: Sources, views: Collection[str], stop: threading.Event) -> None:
        self._sources = sources
        self._views = views
        self._stop = stop
        self._runs = self._events = self._files = 0
        self._spared = Counter[str]()
        # The log's last position if nobody else has written, and when the latest pause ended.
        self._position = 0
        self._began = steady(), thread_time()

    def run(self, age_us: int, failure_age_us: int) -> Compaction:
        database, shelf = self._sources.database, self._sources.storage.archive.shelf
        folder = shelf.home().url
        if folder.startswith("memory://"):
            raise InvalidInput(
                f"The archive {folder} would be lost with this process, and its events with it."
            )
        now_us, self._position = database.read(lambda own: (own.now_us(), log.last_position(own)))
        before = -1
        # A child mostly ends before its parent, so each generation takes a pass.
        while before < 0 or (self._runs > before and self._spared[_HAS_PARENT]):
            before, self._spared = self._runs, Counter()
            self._pass(now_us - age_us, now_us - failure_age_us)
        return Compaction(self._runs, self._events, self._files, folder, dict(+self._spared))

    def _pass(self, until_us: int, failures_until_us: int) -> None:
        database, last = self._sources.database, None
        while not self._stop.is_set() and (
            page := database.read(
                partial(runs.ended_after, last=last, until_us=max(until_us, failures_until_us))
            )
        ):
            last = page[-1]
            old = [
                run
                for run in page
                if run.ended_us <= (until_us if run.status == "completed" else failures_until_us)
            ]
            self._spared[_HAS_PARENT] += sum(not run.is_free for run in old)
            due = deque(run for run in old if run.is_free)
            while due and not self._stop.is_set():
                self._batch(due)

    def _batch(self, due: deque[Ended]) -> None:
        read, slowest = self._sources.database.read(partial(self._read, due))
        for _ in read:
            due.popleft()
        summed = [self._sum_up(records, *slowest) for records in read]
        self._spared.update(each for each in summed if isinstance(each, str))
        runs = [each for each in summed if isinstance(each, SnapshottedRun) and not each.is_stored]
        done = swap(self._sources, runs) if runs else []
        self._spared["another transaction had it"] += len(runs) - len(done)
        self._runs, self._files = self._runs + len(done), self._files + bool(done)
        self._events += sum(len(run.versions) for run in done)
        self._give_way(len(done) + bool(done))
        for run in [*done, *(each for each in summed if isinstance(each, SnapshottedRun) and each.is_stored)]:
            for part in run.parts()[0 if run.is_stored else 1 :]:
                remove = partial(self._sources.database.write, partial(remove_part, run, part))
                if self._stop.is_set() or not retry_while_locked(remove):
                    break
                self._give_way(0)

    def _read(self, due: deque[Ended], connection: Connection) -> tuple[list[list[Record]], tuple[int, str]]:
        """The events of the first few, and the view that is furthest behind."""
        read, events, size = [], 0, 0
        for run in due:
            read.append(records := list(log_scans.of_stream(connection, run.stream)))
            events, size = events + len(records), size + sum(len(record.data) for record in records)
            if events >= _BATCH_EVENTS or size >= _BATCH_BYTES:
                break
        positions = dict.fromkeys(self._views, 0) | {
            each.name: each.position for each in view_cursors.read_all(connection)
        }
        return read, min(
            ((position, name) for name, position in positions.items()), default=(MAX_POSITION, "")
        )

    def _sum_up(self, records: list[Record], read_until: int, view: str) -> SnapshottedRun | str:
        """Or else why it is spared."""
        if not records:
            return _DAMAGED
        if records[-1].position > read_until and records[-1].type != "RunSnapshot":
            return f"view {view!r} has not read it"
        try:
            history = self._sources.storage.archive.whole(records)
            stream = replayed(self._sources.graphs, checked(history))
        except MissingFile:
            return "its earlier archive file is missing"
        except Unreadable:
            return _DAMAGED
        versions = [each.version for each in records[:0:-1]]
        if len(history) > len(records) and isinstance(last := decode(records[-1]), RunSnapshot):
            # An earlier compaction, or a rival, has not removed it all yet.
            return SnapshottedRun(stream.id, stream.root, history, last, versions[1:] or [1], is_stored=True)
        if not snapshots.can_snapshot(stream.state):
            return "it has a hook or a child that is under way"
        snapshot = snapshots.take_snapshot(stream.state, history[-1].at_us, stream.hash.hex(), "0" * 64)
        snapshot.via = delegation.of_last_claims(stream.state, history)
        snapshot.artifacts = sorted({name for record in history for name in artifacts.named_by(record)})
        if (
            stream.weight > MAX_SNAPSHOT_BYTES
            and len(to_json(snapshot, exclude_none=True)) > MAX_SNAPSHOT_BYTES
        ):
            return "its snapshot would be too large"
        return SnapshottedRun(
            stream.id, stream.root, history, snapshot, versions, has_owned=stream.state.has_owned
        )

    def _give_way(self, appended: int) -> None:
        expected, self._position = self._position + appended, self._sources.database.read(log.last_position)
        if self._position != expected:
            # Time spent waiting for others was not taken from them. A server's share is about that of ours.
            took_s = min(steady() - self._began[0], 2 * (thread_time() - self._began[1]))
            self._stop.wait(min(took_s * _PAUSE, _MAX_PAUSE_S))
        self._began = steady(), thread_time()


logger = logging.getLogger("orchestrator")

DEFAULT_AGE_S = 7 * 86_400.0
# Workers that are restarted more often than they compact must still get round to it.
_FIRST_WITHIN_S = 60


@dataclass(frozen=True, slots=True)
class Retention:
    """Has an application's workers compact `every` so often, as `Orchestrator.compact` does.

    A failure is any run that did not complete.
    """

    older_than: Duration = DEFAULT_AGE_S
    failures_older_than: Duration | None = None
    every: Duration = 3_600

    def __post_init__(self) -> None:
        seconds(self.older_than, "older_than", DefinitionError)
        seconds(self.every, "every", DefinitionError, zero=False)
        if self.failures_older_than is not None:
            seconds(self.failures_older_than, "failures_older_than", DefinitionError)


@contextmanager
def enforced(retention: Retention, compact: Callable[[threading.Event], object]) -> Iterator[None]:
    """`compact` returns soon after its event is set."""
    over, every_s = threading.Event(), seconds(retention.every, "every")

    def keep() -> None:
        # At random, so that workers that start together do not all do the same work.
        pause_s = min(every_s, _FIRST_WITHIN_S) * random.SystemRandom().random()
        while not over.wait(min(pause_s, threading.TIMEOUT_MAX)):
            pause_s = every_s
            try:
                compact(over)
            except OrchestratorError as error:
                logger.error("A compaction has failed, and will be tried again. %s", error)
            except Exception:
                logger.exception("A compaction has failed, and will be tried again.")

    thread = threading.Thread(target=keep, name="orchestrator-retention", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        # Whatever it is in the middle of is safe to cut short.
        thread.join(5)
