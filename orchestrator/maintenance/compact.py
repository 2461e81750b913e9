"""This module compacts ended runs: it moves their events to the archive, and leaves a snapshot in the log.

It works in small batches, and pauses between them while other processes write. Each batch first writes an
archive file, and then commits its snapshots. A `Retention` makes workers compact on a schedule.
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
from sqlalchemy import bindparam, null, select, update

from orchestrator.clock import steady
from orchestrator.coordination.entities.queries import queue_of
from orchestrator.coordination.entities.writes import entity_of
from orchestrator.durations import Duration, seconds
from orchestrator.engine.projector import project_compaction
from orchestrator.engine.run_stream import replay_records
from orchestrator.errors import DefinitionError, InvalidInput, OrchestratorError
from orchestrator.events.decoding import Unreadable, decode
from orchestrator.events.envelope import ARCHIVE_STREAM, RUN_PREFIX, Record, new_record
from orchestrator.events.hash_chain import checked
from orchestrator.events.snapshots import ArchiveWritten, RunSnapshot
from orchestrator.history.log_reader import LogReader
from orchestrator.limits import MAX_POSITION, MAX_SNAPSHOT_BYTES
from orchestrator.queries import delegated_claims, non_run_streams, runs
from orchestrator.queries.runs import EndedRun
from orchestrator.rules import snapshots
from orchestrator.rules.state import RunState
from orchestrator.store import archive, log, log_scans, outbox, view_cursors
from orchestrator.store import artifacts as store_artifacts
from orchestrator.store.connection import Connection
from orchestrator.store.content_store import MissingFile
from orchestrator.store.database import Busy, retry_while_locked
from orchestrator.store.statement_builders import Statement, among, constant, indexed
from orchestrator.store.tables import EVENTS, RUNS

logger = logging.getLogger("orchestrator")

DEFAULT_AGE_S = 7 * 86_400.0
# A worker's first compaction comes this soon, in case workers are restarted more often than they compact.
_FIRST_WITHIN_S = 60

# A batch of runs ends once it has this many events or bytes.
_BATCH_EVENTS = 1_000
_BATCH_BYTES = 4 * 1024 * 1024
# A run with more events than this loses them in several commits. The latest go first, so that the events
# that remain can always be replayed.
_MAX_REMOVED = 2_000
# While other processes write to the log, each batch is followed by a pause this many times as long as it.
_PAUSE_FACTOR = 9
_MAX_PAUSE_S = 10

_ACTOR = "compaction"
# Two of the reasons in `Compaction.spared`.
_DAMAGED = "its events are damaged, or from a newer release"
_HAS_PARENT = "its parent is open, or not compacted"

_parent = RUNS.alias("above")
_continued_at = select(EVENTS.c.position).where(
    _parent.c.stream == constant(RUN_PREFIX).concat(RUNS.c.parent),
    EVENTS.c.stream == _parent.c.stream,
    EVENTS.c.version == _parent.c.continued,
)
_FORGOTTEN = Statement(
    indexed(select(RUNS.c.stream), RUNS, "by_stream").where(
        among(RUNS.c.stream, "streams"), RUNS.c.origin < _continued_at.scalar_subquery()
    )
)
# The event at which a run last continued as new may be among the first that are removed.
_READ_FROM_START = Statement(update(RUNS).where(RUNS.c.stream == bindparam("of")).values(continued=null()))


@dataclass(frozen=True, slots=True)
class Compaction:
    """This is the result of `compact`, which moves the events of ended runs to the archive.

    `runs` counts the runs that were compacted, `events` the events that left the log, and `files` the files
    that were written to the folder `archive`.

    `spared` counts, by reason, the runs that were old enough but were left as they are.
    """

    runs: int
    events: int
    files: int
    archive: str
    spared: dict[str, int]


class SnapshottedRun(NamedTuple):
    """This class holds a run that is being archived, with its events and the snapshot that replaces them."""

    stream: str
    root: str
    history: list[Record]
    # Unless `is_stored` is set, the snapshot does not have the name of its archive file yet.
    snapshot: RunSnapshot
    # The versions of the events to remove from the log, in descending order.
    versions: list[int]
    # The snapshot is in the log already, and only the removal of events is unfinished.
    is_stored: bool = False
    # The run's tasks have owned auctions or marker claims, which a snapshot does not record.
    has_owned: bool = False

    def removal_ranges(self) -> list[tuple[int, int]]:
        """Splits the run's archived events into ranges of versions, each to be deleted in one commit.

        The latest range comes first, and `store_snapshots` deletes that one. Each range excludes its lower
        bound and includes its upper bound.
        """
        tops = self.versions[::_MAX_REMOVED]
        return list(zip([*tops[1:], 1], tops, strict=True))


class Compactor:
    """A compactor moves ended runs' events to the archive for one call of `compact`, and counts its work.

    `views` names the application's views (tables kept up to date from the log). A run is left in the log
    until every view has read it, even a view that has never run.
    """

    def __init__(self, log_reader: LogReader, views: Collection[str], stop: threading.Event) -> None:
        self._log_reader = log_reader
        self._views = views
        self._stop = stop
        self._runs = self._events = self._files = 0
        self._spared = Counter[str]()
        # The position at which the log ends if no other process has written to it.
        self._position = 0
        # The clock time and the thread's CPU time at which the current batch began.
        self._began = steady(), thread_time()

    def run(self, age_us: int, failure_age_us: int) -> Compaction:
        """Archives the runs that completed at least `age_us` ago, and returns the counts.

        A run that ended in any other way must have ended at least `failure_age_us` ago.
        """
        database, folder = (
            self._log_reader.database,
            self._log_reader.storage.archive.files.write_folder().url,
        )
        if folder.startswith("memory://"):
            raise InvalidInput(
                f"The archive {folder} would be lost with this process, and its events with it."
            )
        now_us, self._position = database.read(
            lambda connection: (connection.now_us(), log.last_position(connection))
        )
        runs_before = -1
        # A child run is compacted only after its parent, but usually ends first. So each level of a run tree
        # needs another scan.
        while runs_before < 0 or (self._runs > runs_before and self._spared[_HAS_PARENT]):
            runs_before, self._spared = self._runs, Counter()
            self._scan(now_us - age_us, now_us - failure_age_us)
        return Compaction(self._runs, self._events, self._files, folder, dict(+self._spared))

    def _scan(self, until_us: int, failures_until_us: int) -> None:
        """Goes once through the runs that ended before the given times, and archives them in batches."""
        database, last = self._log_reader.database, None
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
            children = [run.stream for run in old if not run.is_final]
            forgotten = database.read(partial(_forgotten_by_parent, streams=children)) if children else set()
            self._spared[_HAS_PARENT] += len(children) - len(forgotten)
            due = deque(run for run in old if run.is_final or run.stream in forgotten)
            while due and not self._stop.is_set():
                self._compact_batch(due)

    def _compact_batch(self, due: deque[EndedRun]) -> None:
        """Takes one batch of ended runs from the front of `due`, and moves their events to the archive."""
        histories, slowest_view = self._log_reader.database.read(partial(self._read_batch, due))
        for _ in histories:
            due.popleft()
        summaries = [self._summarise(records, *slowest_view) for records in histories]
        self._spared.update(each for each in summaries if isinstance(each, str))
        snapshotted = [each for each in summaries if isinstance(each, SnapshottedRun)]
        runs = [run for run in snapshotted if not run.is_stored]
        done = store_snapshots(self._log_reader, runs) if runs else []
        self._spared["another transaction had it"] += len(runs) - len(done)
        self._runs, self._files = self._runs + len(done), self._files + bool(done)
        self._events += sum(len(run.versions) for run in done)
        self._pause_for_writers(len(done) + bool(done))
        for run in [*done, *(run for run in snapshotted if run.is_stored)]:
            for versions in run.removal_ranges()[0 if run.is_stored else 1 :]:
                remove = partial(self._log_reader.database.write, partial(_remove_events, run, versions))
                if self._stop.is_set() or not retry_while_locked(remove):
                    break
                self._pause_for_writers(0)

    def _read_batch(
        self, due: deque[EndedRun], connection: Connection
    ) -> tuple[list[list[Record]], tuple[int, str]]:
        """Returns the events of the next few runs to archive, and how far the slowest view has read.

        A view is a user's tables, kept up to date from the log. The slowest is returned as its position in
        the log and its name.
        """
        histories, events, size = [], 0, 0
        for run in due:
            histories.append(records := list(log_scans.of_stream(connection, run.stream)))
            events, size = events + len(records), size + sum(len(record.data) for record in records)
            if events >= _BATCH_EVENTS or size >= _BATCH_BYTES:
                break
        positions = dict.fromkeys(self._views, 0) | {
            each.name: each.position for each in view_cursors.read_all(connection)
        }
        views = ((position, name) for name, position in positions.items())
        return histories, min(views, default=(MAX_POSITION, ""))

    def _summarise(self, records: list[Record], read_until: int, view: str) -> SnapshottedRun | str:
        """Returns a run with the snapshot that will replace its events, or why it cannot be archived."""
        if not records:
            return _DAMAGED
        if records[-1].position > read_until and records[-1].type != "RunSnapshot":
            return f"view {view!r} has not read it"
        try:
            history = self._log_reader.storage.archive.with_archived(records)
            stream = replay_records(self._log_reader.graphs, checked(history))
        except MissingFile:
            return "its earlier archive file is missing"
        except Unreadable:
            return _DAMAGED
        versions = [each.version for each in records[:0:-1]]
        if len(history) > len(records) and isinstance(last := decode(records[-1]), RunSnapshot):
            # An earlier or concurrent compaction has stored the snapshot, but not yet removed all the events.
            return SnapshottedRun(stream.id, stream.root, history, last, versions[1:] or [1], is_stored=True)
        if not snapshots.can_snapshot(stream.state):
            return "it has a hook or a child that is under way"
        if self._has_turn_at_entity(stream.state):
            return "its entity has yet to store its outcome"
        snapshot = snapshots.take_snapshot(stream.state, history[-1].at_us, stream.hash.hex(), "0" * 64)
        snapshot.via = delegated_claims.tokens_by_fence(stream.state, history)
        snapshot.artifacts = sorted({name for record in history for name in store_artifacts.named_by(record)})
        if (
            stream.size_bytes > MAX_SNAPSHOT_BYTES
            and len(to_json(snapshot, exclude_none=True)) > MAX_SNAPSHOT_BYTES
        ):
            return "its snapshot would be too large"
        return SnapshottedRun(
            stream.id, stream.root, history, snapshot, versions, has_owned=stream.state.has_owned
        )

    def _has_turn_at_entity(self, state: RunState) -> bool:
        """Returns whether an ended run is still its entity's current call. A snapshot lacks the new state."""
        if not state.new_state or (entity := entity_of(state)) is None:
            return False
        head = self._log_reader.database.read(partial(non_run_streams.head, stream=entity))
        return queue_of(head).current == state.id

    def _pause_for_writers(self, appended: int) -> None:
        """Pauses between batches if another process has written to the log, so as not to slow it down.

        That is so if the log has grown by more than the `appended` events that this compactor has written.
        """
        expected, self._position = (
            self._position + appended,
            self._log_reader.database.read(log.last_position),
        )
        if self._position != expected:
            # Time spent waiting for other writers did not slow them down, so the batch counts as at most
            # twice this thread's CPU time. PostgreSQL does about as much work as this thread.
            took_s = min(steady() - self._began[0], 2 * (thread_time() - self._began[1]))
            self._stop.wait(min(took_s * _PAUSE_FACTOR, _MAX_PAUSE_S))
        self._began = steady(), thread_time()


def _forgotten_by_parent(connection: Connection, streams: list[str]) -> set[str]:
    """Returns those of the child runs whose parents have continued as new since, and so cannot undo them."""
    return {stream for (stream,) in connection.rows(_FORGOTTEN, streams=streams)}


def store_snapshots(log_reader: LogReader, runs: list[SnapshottedRun]) -> list[SnapshottedRun]:
    """Writes the runs' events to an archive file, and then commits the runs' snapshots.

    Returns the runs that were compacted. The others have changed meanwhile, or are locked.
    """
    archive, records = log_reader.storage.archive, sorted(chain.from_iterable(run.history for run in runs))
    name = archive.write(records)
    for run in runs:
        run.snapshot.archive = name
    first, last = records[0].position, records[-1].position
    file = ArchiveWritten(
        archive=name, runs=len(runs), events=len(records), first=first, last=last, watermark=last
    )
    done = retry_while_locked(partial(log_reader.database.write, partial(_commit_snapshots, runs, file)))
    if not done:
        archive.files.discard(name)
    return done


def _remove_events(run: SnapshottedRun, versions: tuple[int, int], connection: Connection) -> bool:
    """Deletes one more range of a large run's archived events from the log.

    Returns False if the run has new events, in which case the next compaction takes the run up again.
    """
    tail, locked = connection.lock_and_read({run.stream: run.snapshot.through + 1}, lock=[run.root])
    if run.root not in locked:
        raise Busy(f"The stream {run.root!r} is held by another transaction.")
    if tail:
        return False
    after, through = versions
    log.remove(connection, run.stream, after, through)
    if after == 1:
        project_compaction(connection, [run.stream])
    return True


def _commit_snapshots(
    runs: list[SnapshottedRun], file: ArchiveWritten, connection: Connection
) -> list[SnapshottedRun]:
    """Replaces each run's archived events in the log with its snapshot, and returns those runs.

    A run is left out if it has changed since it was read, or is locked.
    """
    if not connection.try_lock(ARCHIVE_STREAM):
        raise Busy("Another compaction is in the middle of a batch.")
    heads = {run.stream: run.snapshot.through for run in runs}
    tails, locked = connection.lock_and_read(heads, lock={run.root for run in runs})
    changed = {record.stream for record in map(Record._make, tails)}
    # An entry in the outbox means that the run may still have auctions or marker claims to end.
    changed |= {run.stream for run in runs if run.has_owned and outbox.any_for(connection, run.stream)}
    unchanged = [run for run in runs if run.stream not in changed and run.root in locked]
    if not unchanged:
        return []
    latest, now_us = log.latest_of(connection, ARCHIVE_STREAM), connection.now_us()
    file.watermark = max(file.last, archive.decode_file_event(latest).watermark if latest else 0)
    version, previous = (latest.version, latest.hash) if latest else (0, b"")
    new_records = [
        new_record(
            run.snapshot, run.stream, heads[run.stream] + 1, now_us, _ACTOR, None, run.history[-1].hash
        )
        for run in unchanged
    ]
    connection.append(
        [*new_records, new_record(file, ARCHIVE_STREAM, version + 1, now_us, _ACTOR, None, previous)]
    )
    # One statement clears all small runs. Beside a busy thread, each statement would wait for the GIL
    # while this transaction holds its locks.
    small = [run.stream for run in unchanged if len(run.removal_ranges()) == 1]
    log.remove_all_but_first(connection, small, file.last)
    project_compaction(connection, small)
    for run in unchanged:
        if len(ranges := run.removal_ranges()) > 1:
            log.remove(connection, run.stream, *ranges[0])
            connection.send(_READ_FROM_START, of=run.stream)
    return unchanged


@dataclass(frozen=True, slots=True)
class Retention:
    """A retention policy makes an application's workers archive old runs, at the interval `every`.

    The workers call `Orchestrator.compact` for the runs that ended more than `older_than` ago. If
    `failures_older_than` is given, it applies instead to every run that did not complete.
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
def compacting_in_background(
    retention: Retention, compact: Callable[[threading.Event], object]
) -> Iterator[None]:
    """Archives old runs on a background thread at the retention policy's interval, until the block exits.

    The thread calls `compact`, which must return soon after the `threading.Event` that it is given is set.
    """
    stop, every_s = threading.Event(), seconds(retention.every, "every")

    def compact_periodically() -> None:
        # The first pause is random, so that workers that start together do not all do the same work.
        pause_s = min(every_s, _FIRST_WITHIN_S) * random.SystemRandom().random()
        while not stop.wait(min(pause_s, threading.TIMEOUT_MAX)):
            pause_s = every_s
            try:
                compact(stop)
            except OrchestratorError as error:
                logger.error("A compaction has failed, and will be tried again. %s", error)
            except Exception:
                logger.exception("A compaction has failed, and will be tried again.")

    thread = threading.Thread(target=compact_periodically, name="orchestrator-retention", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        # A compaction can safely be interrupted at any point, so there is no need to wait longer.
        thread.join(5)
