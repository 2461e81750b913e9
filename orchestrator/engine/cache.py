"""A run's stream in memory, and the bounded cache that spares folding it again for each command.

MERGED: Hands freed memory back to the system, where the C library would keep it.

glibc gives threads heaps of their own, and what one has freed serves no other. A cached run is in the heap of
whichever thread read it, so in time each heap grows to the size of the whole cache.
"""

import sys
import threading
from collections import OrderedDict
from contextlib import suppress

from orchestrator.clock import steady
from orchestrator.events.catalog import decode, misplaced
from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import RunStarted
from orchestrator.queries.plans import Graphs
from orchestrator.rules.evolve import evolve
from orchestrator.rules.state import RunState, TaskState

_PAUSE_S = 10.0


class HeapTrimmer:
    def __init__(self) -> None:
        self._trimmed_at = steady()

    def note_freed(self) -> None:
        if sys.platform == "linux" and steady() - self._trimmed_at >= _PAUSE_S:
            self._trimmed_at = steady()
            # In a thread, since it takes longer the more the process holds. None starts during an exit.
            with suppress(RuntimeError):
                threading.Thread(target=_trim, name="orchestrator-trim", daemon=True).start()


def _trim() -> None:
    # Python may be built without ctypes, and other C libraries have no such call.
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


_MAX_CACHED_BYTES = 16 * 1024 * 1024
# Folding a stream of this weight takes long enough to matter, so small ones do not push it out.
_LARGE_BYTES = 1024 * 1024
_MAX_LARGE_BYTES = 256 * 1024 * 1024
_LARGE_IDLE_S = 60
# Roughly what the objects of a run, and of an event's effect on it, take beside their data.
_BYTES_PER_RUN = 3_500
BYTES_PER_EVENT = 150


class Stream:
    __slots__ = (
        *("changed_tasks", "ended_as", "epoch", "hash", "id", "is_new", "origin"),
        *("root", "root_origin", "run_changed", "state", "weight"),
    )

    def __init__(self, stream_id: str, state: RunState, origin: int) -> None:
        self.id = stream_id
        self.state = state
        self.origin = origin
        # The stream whose lock covers this one, and for a child that stream's origin.
        self.root = stream_id
        self.root_origin = 0
        self.hash = b""
        self.weight = _BYTES_PER_RUN
        # The database's epoch at which the state was known to be the latest.
        self.epoch = -1
        # What has not been projected yet.
        self.is_new = False
        self.run_changed = False
        self.ended_as: str | None = None
        self.changed_tasks: dict[int, TaskState] = {}

    @property
    def place(self) -> int:
        """Its family's place in the line of ready tasks."""
        return self.root_origin or self.origin


def fold(graph_of: Graphs, stream: Stream | None, record: Record) -> Stream:
    """Apply a stored event. `stream` is None before its first."""
    event = decode(record, whole=True)
    if stream is None and isinstance(event, RunStarted):
        state = RunState(record.stream.removeprefix(RUN_PREFIX), graph_of(event.plan))
        stream = Stream(record.stream, state, record.position)
        if event.lineage is not None:
            stream.root = RUN_PREFIX + event.lineage.root
    try:
        if stream is None or not (
            _sums_up(event, record, stream)
            if type(event) is RunSnapshot
            else record.version == stream.state.version + 1
        ):
            raise LookupError(record.version)
        evolve(stream.state, event, record.at_us)
    except LookupError as error:
        raise misplaced(record) from error
    stream.hash = record.hash
    stream.weight += len(record.data) + BYTES_PER_EVENT
    return stream


def _sums_up(snapshot: RunSnapshot, record: Record, stream: Stream) -> bool:
    """The events just before it may be gone."""
    return record.version == snapshot.through + 1 > stream.state.version


class StreamCache:
    """Holds committed states only: a transaction takes a stream out, and puts it back after its commit."""

    def __init__(self) -> None:
        self._streams: OrderedDict[str, Stream] = OrderedDict()
        self._bytes = 0
        # With when each was last used, oldest first.
        self._large: dict[str, tuple[Stream, float]] = {}
        self._trimmer = HeapTrimmer()

    def current(self, stream_id: str, epoch: int) -> RunState | None:
        stream = self._streams.get(stream_id)
        return stream.state if stream is not None and stream.epoch == epoch else None

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self._streams or stream_id in self._large

    def take(self, stream_id: str) -> Stream | None:
        stream = self._streams.pop(stream_id, None)
        if stream is not None:
            self._bytes -= stream.weight
        elif stream_id in self._large:
            stream = self._large.pop(stream_id)[0]
        return stream

    def put(self, streams: list[Stream]) -> None:
        """These stay whatever they weigh, so that no run is folded again at every command."""
        for stream in streams:
            if stream.weight > _LARGE_BYTES:
                self._large[stream.id] = stream, steady()
            else:
                self._streams[stream.id] = stream
                self._bytes += stream.weight
        while self._bytes > _MAX_CACHED_BYTES and len(self._streams) > len(streams):
            self._bytes -= self._streams.popitem(last=False)[1].weight
            self._trimmer.note_freed()
        if self._large:
            self._drop_large(streams)

    def _drop_large(self, kept: list[Stream]) -> None:
        excess = sum(stream.weight for stream, _ in self._large.values()) - _MAX_LARGE_BYTES
        for stream, used_at in list(self._large.values()):
            if (excess <= 0 and steady() - used_at < _LARGE_IDLE_S) or stream in kept:
                break
            excess -= self._large.pop(stream.id)[0].weight
            self._trimmer.note_freed()
