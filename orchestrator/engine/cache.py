"""This module keeps runs in memory between transactions, so that they are not replayed for every command.

The `ProcessCache` holds only committed state. See `loaded_runs.py` for how a transaction uses it.
"""

import logging
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from orchestrator.clock import steady
from orchestrator.engine.run_stream import Stream, apply_record
from orchestrator.engine.running_task_cache import DeadEntries, TaskCache
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import Record
from orchestrator.queries.queue_snapshot import QueueSnapshot
from orchestrator.queries.saga_plans import Plans
from orchestrator.queries.timers import LeaseCheck
from orchestrator.rules.circuit_breaker import ClaimOutcome
from orchestrator.rules.state import RunState
from orchestrator.store.connection import Row

logger = logging.getLogger("orchestrator")

_MAX_CACHED_BYTES = 16 * 1024 * 1024
# The runs of the latest transaction may take the cache up to this size.
_MAX_LATEST_BYTES = 32 * 1024 * 1024
# A stream above this size is slow to replay, so it is cached apart, where small streams cannot evict it.
_LARGE_BYTES = 1024 * 1024
# So is a stream above this size while one of its tasks runs, since its next command is about to come.
_LARGE_RUNNING_BYTES = 16 * 1024
_MAX_LARGE_BYTES = 256 * 1024 * 1024
_LARGE_IDLE_S = 60
# The shortest time between two calls of `malloc_trim`.
_TRIM_INTERVAL_S = 10.0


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

        The given streams may exceed the usual limit, so that no run is replayed at every command.
        """
        for stream in streams:
            # Two overlapping transactions can each have a copy of a run.
            if stream.id in self._streams or stream.id in self._large:
                stream = max(stream, self.take(stream.id) or stream, key=lambda each: each.state.version)
            if stream.size_bytes > _LARGE_RUNNING_BYTES and _is_cached_apart(stream):
                self._large[stream.id] = stream, steady()
            else:
                self._streams[stream.id] = stream
                self._bytes += stream.size_bytes
        while self._bytes > (_MAX_CACHED_BYTES if len(self._streams) > len(streams) else _MAX_LATEST_BYTES):
            self._bytes -= self._streams.popitem(last=False)[1].size_bytes
            self._trim_heap()
        if self._large:
            self._evict_large(streams)

    def large_streams_to_check(self) -> "StreamCache":
        """Returns a cache of only the streams that are slow to replay. Each is checked when next used."""
        kept = StreamCache()
        kept._large = dict(self._large)
        for stream, _ in kept._large.values():
            stream.put_in_doubt()
        return kept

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


def _is_cached_apart(stream: Stream) -> bool:
    tasks = stream.state.open.values()
    return stream.size_bytes > _LARGE_BYTES or any(task.phase == "running" for task in tasks)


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
        """Drops the cached data that the database may have lost in a failover or a restore.

        Large runs stay, and are checked against the database before their next use.
        """
        self.generation, self.recorded_plans = generation, set()
        self.streams = self.streams.large_streams_to_check()
        self.queue_snapshot, self.tasks, self.lease_check, self.depths = None, None, None, {}
