"""This module keeps runs in memory, so that a run's events need not be replayed for every command.

A `Stream` is one run in memory. Between transactions it lies in the `ProcessCache`. A transaction's
`LoadedRuns` takes it out. It then either assumes that the stream is current, which the commit checks, or
locks it and applies any newer events. A changed stream goes back only after the commit, so a rollback leaves
nothing uncommitted in the cache.
"""

import logging
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

from orchestrator.clock import steady
from orchestrator.engine.projector import status_of_state
from orchestrator.engine.running_task_cache import DeadEntries, TaskCache
from orchestrator.errors import LeaseLost
from orchestrator.events.decoding import Unreadable, decode, misplaced
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import RunStarted
from orchestrator.queries.queue_snapshot import QueueSnapshot
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.run_status import RunStatus
from orchestrator.queries.saga_plans import Graphs, Plans
from orchestrator.queries.timers import LeaseCheck
from orchestrator.rules.circuit_breaker import ClaimOutcome
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.state_machine import evolve
from orchestrator.store import log_scans
from orchestrator.store.connection import Connection, Row
from orchestrator.store.database import Busy
from orchestrator.store.statement_builders import PROVISIONAL_ORIGIN

logger = logging.getLogger("orchestrator")

_MAX_CACHED_BYTES = 16 * 1024 * 1024
# A stream above this size is slow to replay, so it is cached apart, where small streams cannot evict it.
_LARGE_BYTES = 1024 * 1024
_MAX_LARGE_BYTES = 256 * 1024 * 1024
_LARGE_IDLE_S = 60
# A stream above this size is always locked first. A wrong assumption would mean replaying it.
_MAX_ASSUMED_BYTES = 256 * 1024
# Estimates of the memory that the Python objects of a run and of an event take, on top of the events' data.
_BYTES_PER_RUN = 3_500
BYTES_PER_EVENT = 150
# The shortest time between two calls of `malloc_trim`.
_TRIM_INTERVAL_S = 10.0


class UnreadableRelative(Unreadable):
    """A command has spread to a related run, such as a parent or child, that this release cannot read.

    The command is half applied, so its transaction must be rolled back.
    """


class Stream:
    """A `Stream` holds one run in memory: its state, and the changes that have yet to be projected."""

    __slots__ = (
        *("changed_tasks", "ended_as", "epoch", "hash", "id", "is_contended", "is_in_doubt", "is_new"),
        *("origin", "root", "root_origin", "run_changed", "size_bytes", "state"),
    )

    def __init__(self, stream_id: str, state: RunState, origin: int) -> None:
        self.id = stream_id
        self.state = state
        # The position of the run's first event in the log.
        self.origin = origin
        # The root run's stream, whose lock covers this one, and the root's origin (0 for the root itself).
        self.root = stream_id
        self.root_origin = 0
        # The hash of the latest event.
        self.hash = b""
        self.size_bytes = _BYTES_PER_RUN
        # The value of the database's change counter at which `state` was known to be the latest.
        self.epoch = -1
        # When this stream was last checked, another transaction had locked or changed it.
        self.is_contended = False
        # A check that covered this stream has failed, so the database may even have lost its latest event.
        self.is_in_doubt = False
        # The rest describes the events that have not been projected yet. See `projector.RunChange`.
        self.is_new = False
        self.run_changed = False
        self.ended_as: str | None = None
        self.changed_tasks: dict[int, TaskState] = {}

    @property
    def tree_origin(self) -> int:
        """The log position of the root run's first event, by which its and its descendants' tasks sort."""
        return self.root_origin or self.origin


def apply_record(graph_of: Graphs, stream: Stream | None, record: Record) -> Stream:
    """Applies a stored event to a run, and returns the run. `stream` is None before the run's first event."""
    event = decode(record, whole=True)
    if stream is None and isinstance(event, RunStarted):
        state = RunState(record.stream.removeprefix(RUN_PREFIX), graph_of(event.plan))
        stream = Stream(record.stream, state, record.position)
        if event.lineage is not None:
            stream.root = RUN_PREFIX + event.lineage.root
    try:
        if stream is None or not (
            # A snapshot may skip versions, because compaction removes the events before it.
            record.version == event.through + 1 > stream.state.version
            if type(event) is RunSnapshot
            else record.version == stream.state.version + 1
        ):
            raise LookupError(record.version)
        evolve(stream.state, event, record.at_us)
    except LookupError as error:
        raise misplaced(record) from error
    stream.hash = record.hash
    stream.size_bytes += len(record.data) + BYTES_PER_EVENT
    return stream


def replay_records(graph_of: Graphs, records: Iterable[Record]) -> Stream:
    """Rebuilds a run from its stored events, which must begin with the run's first event."""
    stream: Stream | None = None
    for record in records:
        stream = apply_record(graph_of, stream, record)
    assert stream is not None
    return stream


def status_at(connection: Connection, plans: Plans, stream_id: str, version: int) -> RunStatus:
    """Returns the status that a run had at `version`, to pass to the saga's end or escalation hook.

    Compaction (moving events to the archive) removes that version only after the hook's task has ended. So if
    the version is gone, the caller has lost its claim, and this raises `LeaseLost`.
    """
    records = takewhile(lambda record: record.version <= version, log_scans.of_stream(connection, stream_id))
    state = replay_records(plans.lookup_with_connection(connection), records).state
    if state.version != version:
        raise LeaseLost(f"Run {state.id!r} has been compacted since this hook was claimed. Stop.")
    return status_of_state(state)


class StreamCache:
    """A `StreamCache` holds the committed states of recently used runs, up to a limit on their size."""

    def __init__(self) -> None:
        self._streams: OrderedDict[str, Stream] = OrderedDict()
        self._bytes = 0
        # Each large stream with the time of its last use, oldest first.
        self._large: dict[str, tuple[Stream, float]] = {}
        self._trimmed_at = steady()

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self._streams or stream_id in self._large

    def current(self, stream_id: str, epoch: int) -> RunState | None:
        """Returns the run's cached state, if that state was known to be the latest at `epoch`.

        The epoch is a counter that rises whenever another process may have written to the database.
        """
        stream = self._streams.get(stream_id)
        return stream.state if stream is not None and stream.epoch == epoch else None

    def peek(self, stream_id: str) -> Stream | None:
        """Returns a cached stream, which stays in the cache and must not be changed."""
        stream = self._streams.get(stream_id)
        return self._large[stream_id][0] if stream is None and stream_id in self._large else stream

    def take(self, stream_id: str) -> Stream | None:
        """Removes a stream from the cache and returns it, so that a transaction can change it."""
        stream = self._streams.pop(stream_id, None)
        if stream is not None:
            self._bytes -= stream.size_bytes
        elif stream_id in self._large:
            stream = self._large.pop(stream_id)[0]
        return stream

    def put(self, streams: list[Stream]) -> None:
        """Caches these streams, and evicts the least recently used of the others to make room.

        The given streams stay whatever their size, so that no run is replayed at every command.
        """
        for stream in streams:
            # Two overlapping transactions can each have a copy of a run.
            if stream.id in self._streams or stream.id in self._large:
                stream = max(stream, self.take(stream.id) or stream, key=lambda each: each.state.version)
            if stream.size_bytes > _LARGE_BYTES:
                self._large[stream.id] = stream, steady()
            else:
                self._streams[stream.id] = stream
                self._bytes += stream.size_bytes
        while self._bytes > _MAX_CACHED_BYTES and len(self._streams) > len(streams):
            self._bytes -= self._streams.popitem(last=False)[1].size_bytes
            self._trim_heap()
        if self._large:
            self._evict_large(streams)

    def _evict_large(self, kept: list[Stream]) -> None:
        excess = sum(stream.size_bytes for stream, _ in self._large.values()) - _MAX_LARGE_BYTES
        for stream, used_at in list(self._large.values()):
            if (excess <= 0 and steady() - used_at < _LARGE_IDLE_S) or stream in kept:
                break
            excess -= self._large.pop(stream.id)[0].size_bytes
            self._trim_heap()

    def _trim_heap(self) -> None:
        """Returns freed memory to the operating system, unless that was done recently.

        glibc gives each thread its own heap, and does not reuse one heap's free memory for another. A cached
        run lies in the heap of the thread that read it, so every heap would grow to the size of the cache.
        """
        if sys.platform == "linux" and steady() - self._trimmed_at >= _TRIM_INTERVAL_S:
            self._trimmed_at = steady()
            # Trimming a large process is slow, so a thread does it. No thread can start while Python exits.
            with suppress(RuntimeError):
                threading.Thread(target=_malloc_trim, name="orchestrator-trim", daemon=True).start()


def _malloc_trim() -> None:
    # Python may be built without ctypes, and only glibc has this function.
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


@dataclass(slots=True)
class KeyHistory:
    """A `KeyHistory` records when this process last claimed a task for each fairness key of a queue.

    `scheduling.fairness` reads and updates it, so that the keys take turns.
    """

    # The time and serial number of the last claim for each (queue, key), oldest first.
    last_claims: OrderedDict[tuple[str, str] | None, tuple[int, int]] = field(default_factory=OrderedDict)
    serials: Iterator[int] = field(default_factory=lambda: count(1))
    # For each lane, the key after which the next search begins. A new lane begins after `first_cursor`.
    cursors: dict[str, str] = field(default_factory=dict)
    first_cursor: str = ""
    has_read_log: bool = False


@dataclass(slots=True)
class ProcessCache:
    """A `ProcessCache` holds everything that a process remembers from one transaction to the next."""

    plans: Plans = field(default_factory=Plans)
    streams: StreamCache = field(default_factory=StreamCache)
    # The hashes of the plans that are known to be in the log.
    recorded_plans: set[str] = field(default_factory=set)
    # The streams that this release cannot read. Workers skip them, so that they block no other work.
    unreadable: set[str] = field(default_factory=set)
    # The runs that count as unreadable because another run of their tree is, each with the explanation.
    unreadable_trees: dict[str, str] = field(default_factory=dict)
    # Outcomes of claims that have not reached their circuit breaker, because it was locked.
    claim_outcomes: list[ClaimOutcome] = field(default_factory=list)
    logged_errors: set[str] = field(default_factory=set)
    # The job that records the application's queues and triggers, or None once it has been committed.
    pending_declarations: Callable[[Any], None] | None = None
    queue_snapshot: QueueSnapshot | None = None
    # A transaction takes this out, and puts it back once it has committed.
    tasks: TaskCache | None = None
    dead_entries: DeadEntries = field(default_factory=DeadEntries)
    lease_check: LeaseCheck | None = None
    key_history: KeyHistory = field(default_factory=KeyHistory)
    # The counters with which `BacklogAssigner` gives tasks to workers in turn.
    round_robin: dict[int, int] = field(default_factory=dict)
    # Each queue's depth as last counted, and the log's last position at that time.
    depths: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The (stream, fence) of each expired claim whose `ctx.transaction` has already been terminated.
    terminated_claims: set[tuple[str, int]] = field(default_factory=set)
    # The `Database.generation` that the cached data belongs to.
    generation: int = 0

    def log_once(self, message: str) -> None:
        """Logs an error, unless this process has logged the same message before."""
        if message not in self.logged_errors:
            self.logged_errors.add(message)
            logger.error("%s", message)

    def catch_up(self, heads: dict[str, int], rows: list[Row]) -> None:
        """Applies events that were read without a lock, and caches the runs that they belong to.

        `heads` has the version after which each run's events were read. A run is left out if the cache no
        longer has it at that version, or if replaying it would need the database.
        """
        caught_up, by_stream = [], defaultdict(list)
        for record in map(Record._make, rows):
            by_stream[record.stream].append(record)
        for stream_id, records in by_stream.items():
            cached = self.streams.peek(stream_id)
            if (cached.state.version if cached and not cached.is_in_doubt else 0) == heads[stream_id]:
                stream = self.streams.take(stream_id) if heads[stream_id] else None
                with suppress(Unreadable):
                    for record in records:
                        stream = apply_record(self.plans.cached, stream, record)
                    if stream is not None and stream_id not in self.unreadable_trees:
                        stream.epoch = -1
                        caught_up.append(stream)
        self.streams.put(caught_up)

    def reset(self, generation: int) -> None:
        """Drops the cached data that the database may have lost in a failover or a restore."""
        self.generation, self.streams, self.recorded_plans = generation, StreamCache(), set()
        self.queue_snapshot, self.tasks, self.lease_check, self.depths = None, None, None, {}


class LoadedRuns:
    """`LoadedRuns` holds the runs that one transaction has read, and knows which of them it has locked.

    A root run and all its descendants share one lock, so a transaction that may change one of them may change
    them all. A run that the transaction assumes to be current counts as locked, because checking that
    assumption takes the lock.
    """

    def __init__(self, connection: Connection, cache: ProcessCache, epoch: int) -> None:
        self.connection = connection
        self.cache = cache
        self.epoch = epoch
        self.streams: dict[str, Stream] = {}
        # The streams that were read without getting their lock. They must not be changed.
        self.unlocked: set[str] = set()
        # The hash of the latest event of each cached stream, as it was when this transaction took the stream.
        self._heads_when_taken: dict[str, bytes] = {}
        # The streams of the process's other transaction, whose commit is on its way. None if there is none.
        self.in_flight: Collection[str] | None = None
        # The streams of which an overlapping transaction has had a copy too, which may be newer.
        self.shared: set[str] = set()
        self._generation = cache.generation
        self._locked_roots: set[str] = set()
        self._read_errors: dict[str, Unreadable] = {}
        self._now_us: int | None = None

    @property
    def now_us(self) -> int:
        """The database's time in microseconds, as last read.

        It is read again after `refresh_clock`, and on PostgreSQL also after each lock and each read of a run.
        """
        if self._now_us is None:
            self._now_us = self.connection.now_us()
        return self._now_us

    def refresh_clock(self) -> None:
        """Makes the next use of `now_us` read the database's clock again."""
        self._now_us = None

    def try_lock(self, name: str) -> bool:
        """Takes the lock called `name` until the transaction ends, or returns False if it is taken.

        The clock is refreshed, so that `now_us` is later than anything that the lock's last holder wrote.
        """
        self.refresh_clock()
        return self.connection.try_lock(name)

    def load(self, stream_ids: Iterable[str], lock: bool, *, are_current: bool | None = None) -> None:
        """Brings these runs and their root runs up to date in memory.

        With `lock`, it also locks the runs that no other transaction has locked. This takes at most one round
        trip, or two for a child run that is new to this process. It takes none if the transaction is
        optimistic, and all the runs are cached and probably current. A caller that knows better whether they
        are passes `are_current`.
        """
        if children := self._fetch([*stream_ids], lock, are_current):
            self._fetch([name for child in children for name in (child.root, child.id)], lock, False)
            for child in children:
                if root := self.streams.get(child.root):
                    child.root_origin = root.origin
                else:
                    self._mark_unreadable(child.id, Unreadable(f"The root of {child.id!r} cannot be read."))

    def load_unless_new(self, stream_ids: list[str]) -> None:
        """Loads, without locking, those of these runs that exist. Most callers are about to start them.

        An optimistic transaction assumes that none of them exists, unless it knows better.
        """
        cache = self.cache
        # A second insert of a run that is being committed would leave an error in PostgreSQL's log.
        if self.in_flight and any(each in self.in_flight for each in stream_ids):
            raise Busy("A run with this id is held by another transaction.")
        if self.connection.is_optimistic and not any(
            each in self.streams or each in cache.streams or each in cache.unreadable for each in stream_ids
        ):
            self.connection.assume(-1).heads.update(dict.fromkeys(stream_ids, b""))
        else:
            self.load(stream_ids, lock=False)

    def get(self, stream_id: str, lock: bool) -> Stream:
        """Loads a run and returns it, locked if `lock` is true.

        Raises `NotFound` or `Unreadable`, or `Busy` if another transaction has the lock.
        """
        self.load((stream_id,), lock)
        stream = self.peek_or_raise(stream_id)
        if stream is None:
            raise no_such_run(stream_id)
        if lock and stream_id in self.unlocked:
            raise Busy(f"Run {stream.state.id!r} is held by another transaction.")
        return stream

    def peek_or_raise(self, stream_id: str) -> Stream | None:
        """Returns a loaded run, or None if it does not exist. Raises `Unreadable` if it could not be read."""
        if stream_id in self._read_errors:
            raise self._read_errors[stream_id]
        return self.streams.get(stream_id)

    def relative(self, stream_id: str, of: Stream) -> Stream | None:
        """Returns a run that shares its root run with `of`, or None unless it is loaded and locked.

        Raises `UnreadableRelative` if the run could not be read.
        """
        if stream_id in self._read_errors:
            self.cache.unreadable_trees[of.id] = message = (
                f"Run {of.state.id!r} has a relative that cannot be read. {self._read_errors[stream_id]}"
            )
            raise UnreadableRelative(message)
        return None if stream_id in self.unlocked else self.streams.get(stream_id)

    def return_to_cache(self) -> None:
        """Caches the runs that may still get commands. Call it only once the transaction has committed."""
        cached, streams = self.cache.streams, []
        if self.cache.generation != self._generation:
            return
        for stream in self.streams.values():
            state = stream.state
            # A new run's position is unknown if the answer to its commit was lost.
            if (
                state.ended_us is None or state.open or state.children
            ) and stream.origin < PROVISIONAL_ORIGIN:
                stream.epoch = -1 if stream.id in self.shared else self.epoch
                streams.append(stream)
            else:
                cached.take(stream.id)
        if streams:
            cached.put(streams)

    def return_unchanged_to_cache(self) -> None:
        """Puts back the cached runs that this transaction has not changed, after its assumptions have failed.

        One of them may be the stale one, so they will all be read again before they are used.
        """
        heads = self._heads_when_taken
        unchanged = [each for each in self.streams.values() if heads.get(each.id) == each.hash]
        for stream in unchanged:
            stream.epoch, stream.is_contended, stream.is_in_doubt = -1, True, True
        if self.cache.generation == self._generation:
            self.cache.streams.put(unchanged)

    def _fetch(self, pending: list[str], lock: bool, are_current: bool | None) -> list[Stream]:
        """Reads and applies the new events of the runs in `pending`, and of their root runs where known.

        Only a cached child run knows its root in advance. Returns the other child runs, whose roots the
        caller must fetch next.
        """
        streams, take, connection = self.streams, self.cache.streams.take, self.connection
        known_versions: dict[str, int] = {}
        may_assume = lock and connection.is_optimistic and (are_current or not connection.has_begun)
        may_assume = may_assume and are_current is not False
        for stream_id in pending:
            if stream_id not in streams:
                if (stream := take(stream_id)) is None:
                    known_versions[stream_id], may_assume = 0, False
                    continue
                streams[stream_id], known_versions[stream_id] = stream, stream.state.version
                self._heads_when_taken[stream_id] = stream.hash
                if stream.size_bytes > _MAX_ASSUMED_BYTES:
                    may_assume = connection.is_optimistic = False
                may_assume = may_assume and self._may_assume(stream, bool(are_current))
                if stream.root_origin:
                    pending.append(stream.root)
            elif lock and stream_id in self.unlocked:
                known_versions[stream_id], may_assume = streams[stream_id].state.version, False
        if not known_versions:
            return []
        if may_assume:
            self._assume_current([streams[stream_id] for stream_id in known_versions])
            return []
        return self._read(known_versions, lock)

    def _may_assume(self, stream: Stream, is_likely_current: bool) -> bool:
        """Returns whether a cached run is likely enough to be current for a transaction to assume that it is.

        That is so if a single worker is running all its open tasks. It is also so if no other process seems
        to have written since the run was cached, unless several workers are running its tasks.
        """
        if stream.is_contended or (stream.root != stream.id and not stream.root_origin):
            return False
        owner, are_all_running = None, True
        for task in stream.state.open.values():
            if task.phase != "running":
                are_all_running = False
            elif owner is None:
                owner = task.owner
            elif task.owner != owner:
                return False
        return (are_all_running and owner is not None) or is_likely_current or stream.epoch == self.epoch

    def _assume_current(self, streams: list[Stream]) -> None:
        assumptions = self.connection.assume(min([stream.epoch for stream in streams]))
        roots = {stream.root for stream in streams}
        assumptions.heads.update({stream.id: stream.hash for stream in streams})
        assumptions.locks |= roots - self._locked_roots
        self._locked_roots |= roots

    def _read(self, known_versions: dict[str, int], lock: bool) -> list[Stream]:
        """Reads and applies the events after the known versions. Returns the child runs of unknown roots."""
        streams, cache = self.streams, self.cache
        roots = {self._root_of(stream_id) for stream_id in known_versions} if lock else ()
        # The read of a stream in doubt begins one event earlier, to see whether that event is still stored.
        in_doubt = {each for each, version in known_versions.items() if version and streams[each].is_in_doubt}
        rows, locked = self.connection.lock_and_read(
            known_versions | {each: known_versions[each] - 1 for each in in_doubt}, lock=roots
        )
        records = list(map(Record._make, rows))
        if in_doubt and (lost := self._drop_if_lost(in_doubt, records)):
            return self._read(known_versions | dict.fromkeys(lost, 0), lock)
        graph_of = cache.plans.lookup_with_connection(self.connection)
        for record in records:
            if record.version <= known_versions[record.stream]:
                continue
            if record.stream in cache.unreadable_trees:
                self._mark_unreadable(record.stream, Unreadable(cache.unreadable_trees[record.stream]))
            elif record.stream not in self._read_errors:
                try:
                    streams[record.stream] = apply_record(graph_of, streams.get(record.stream), record)
                except Unreadable as error:
                    self._mark_unreadable(record.stream, error)
        self._locked_roots.update(locked)
        self.refresh_clock()
        children = []
        for stream_id, version in known_versions.items():
            is_locked = self._root_of(stream_id) in self._locked_roots
            if is_locked:
                self.unlocked.discard(stream_id)
            else:
                self.unlocked.add(stream_id)
            if (stream := streams.get(stream_id)) is None:
                continue
            if stream.root != stream_id and not stream.root_origin:
                children.append(stream)
            if version:
                stream.is_contended = stream.state.version > version or (lock and not is_locked)
            if stream.size_bytes > _MAX_ASSUMED_BYTES:
                self.connection.is_optimistic = False
        return children

    def _drop_if_lost(self, stream_ids: set[str], records: list[Record]) -> list[str]:
        """Forgets those of the streams whose latest event is not among `records`, and returns their ids."""
        stored = {record.hash for record in records}
        lost = [each for each in stream_ids if self.streams[each].hash not in stored]
        for stream_id in stream_ids:
            self.streams[stream_id].is_in_doubt = False
        for stream_id in lost:
            del self.streams[stream_id], self._heads_when_taken[stream_id]
        return lost

    def _root_of(self, stream_id: str) -> str:
        stream = self.streams.get(stream_id)
        return stream_id if stream is None else stream.root

    def _mark_unreadable(self, stream_id: str, error: Unreadable) -> None:
        self.streams.pop(stream_id, None)
        self._read_errors[stream_id] = error
        self.cache.unreadable.add(stream_id)
        self.cache.log_once(f"{error} Its tasks are left alone.")
