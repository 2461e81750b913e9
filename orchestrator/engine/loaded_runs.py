"""The streams that a transaction has read and locked, and what its process remembers of them.

A family of runs has one lock, its root's. So whoever may change one member may change them all, at once.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from orchestrator.engine.cache import Stream, StreamCache, fold
from orchestrator.engine.task_cache import TaskCache
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import Record
from orchestrator.queries.plans import Plans
from orchestrator.queries.queue_snapshot import QueueSnapshot
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.timers import LeaseCheck
from orchestrator.rules.breaker import ClaimOutcome
from orchestrator.scheduling.fairness import KeyRotation
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy

logger = logging.getLogger("orchestrator")


class UnreadableRelative(Unreadable):
    """A command has reached a relative that cannot be read. It is half done, and must be rolled back."""


@dataclass(slots=True)
class ProcessCache:
    """What a process carries from one transaction to the next."""

    plans: Plans = field(default_factory=Plans)
    streams: StreamCache = field(default_factory=StreamCache)
    recorded_plans: set[str] = field(default_factory=set)
    # Streams that this release cannot fold. Workers pass over them, so that they hold up no others.
    unreadable: set[str] = field(default_factory=set)
    # Those of them that it can fold, but whose commands would not reach a relative.
    estranged: dict[str, str] = field(default_factory=dict)
    # What breakers have yet to hear, because another transaction held them.
    verdicts: list[ClaimOutcome] = field(default_factory=list)
    # What has been logged, and is not worth saying at every sweep.
    said: set[str] = field(default_factory=set)
    # Until that is done, the job that records the application's queues and triggers.
    undeclared: Callable[[Any], None] | None = None
    survey: QueueSnapshot | None = None
    # A transaction takes this out, and puts it back once it has committed.
    tasks: TaskCache | None = None
    checked: LeaseCheck | None = None
    turns: KeyRotation = field(default_factory=KeyRotation)
    dealt: dict[int, int] = field(default_factory=dict)
    # A queue's depth as last counted, and the log's position then.
    depths: dict[str, tuple[int, int]] = field(default_factory=dict)
    # The claims whose own transactions the latest sweep has ended, each a stream and a fence.
    ended_claims: set[tuple[str, int]] = field(default_factory=set)
    generation: int = 0

    def complain(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            logger.error("%s", message)

    def begin_generation(self, generation: int) -> None:
        """Forget what a database that has gone back in time may no longer have."""
        self.generation, self.streams, self.recorded_plans = generation, StreamCache(), set()
        self.survey, self.tasks, self.checked, self.depths = None, None, None, {}


class LoadedRuns:
    def __init__(self, connection: Connection, memory: ProcessCache, epoch: int) -> None:
        self.connection = connection
        self.memory = memory
        self.epoch = epoch
        self._loaded: dict[str, Stream] = {}
        # Those of them that are not locked by this transaction, and so may only be read.
        self._unheld: set[str] = set()
        self._locks: set[str] = set()
        self._faults: dict[str, Unreadable] = {}
        self._now_us: int | None = None

    @property
    def now_us(self) -> int:
        """The log's clock. It stands still until `read_clock`, or until more streams are locked."""
        if self._now_us is None:
            self._now_us = self.connection.now_us()
        return self._now_us

    def read_clock(self) -> None:
        self._now_us = None

    def try_lock(self, name: str) -> bool:
        """The clock is read again, so that it is later than all that the lock's last holder wrote."""
        if not self.connection.exclusive:
            self.read_clock()
        return self.connection.try_lock(name)

    def load(self, stream_ids: Iterable[str], *, lock: bool = True) -> None:
        """Lock those of these streams that are free, and bring all up to date, with their roots.

        That is one round trip at most, or two for a child that is new to this process.
        """
        if children := self._fetch([*stream_ids], lock):
            self._fetch([name for child in children for name in (child.root, child.id)], lock)
            for child in children:
                if root := self._loaded.get(child.root):
                    child.root_origin = root.origin
                else:
                    self._set_aside(child.id, Unreadable(f"The root of {child.id!r} cannot be read."))

    def loaded(self) -> list[Stream]:
        return list(self._loaded.values())

    def peek(self, stream_id: str) -> Stream | None:
        """A stream that `load` was asked for, if it exists and can be read."""
        return self._loaded.get(stream_id)

    def find(self, stream_id: str) -> Stream | None:
        """The same, but only if it is ours to change."""
        return None if stream_id in self._unheld else self._loaded.get(stream_id)

    def is_busy(self, stream_id: str) -> bool:
        return stream_id in self._unheld and stream_id in self._loaded

    def peek_or_load(self, stream_id: str) -> Stream | None:
        self.load((stream_id,), lock=False)
        return self._readable(stream_id)

    def get(self, stream_id: str, *, lock: bool = True) -> Stream:
        self.load((stream_id,), lock=lock)
        stream = self._readable(stream_id)
        if stream is None:
            raise no_such_run(stream_id)
        if lock and stream_id in self._unheld:
            raise Busy(f"Run {stream.state.id!r} is held by another transaction.")
        return stream

    def relative(self, stream_id: str, of: Stream) -> Stream | None:
        if stream_id in self._faults:
            self.memory.estranged[of.id] = why = (
                f"Run {of.state.id!r} has a relative that cannot be read. {self._faults[stream_id]}"
            )
            raise UnreadableRelative(why)
        return self.find(stream_id)

    def _readable(self, stream_id: str) -> Stream | None:
        """Like `peek`, but a stream that cannot be read is raised."""
        if stream_id in self._faults:
            raise self._faults[stream_id]
        return self._loaded.get(stream_id)

    def _fetch(self, pending: list[str], lock: bool) -> list[Stream]:
        """Returns the children that came without their roots. A known one adds its root to `pending`."""
        loaded, exclusive = self._loaded, self.connection.exclusive
        heads: dict[str, int] = {}
        for stream_id in pending:
            if stream_id not in loaded:
                stream = self.memory.streams.take(stream_id)
                if stream is None:
                    heads[stream_id] = 0
                    continue
                loaded[stream_id] = stream
                if stream.epoch != self.epoch or not exclusive:
                    heads[stream_id] = stream.state.version
                if stream.root_origin:
                    pending.append(stream.root)
            elif lock and stream_id in self._unheld:
                heads[stream_id] = loaded[stream_id].state.version
        if not heads:
            return []
        wanted = {self._root_of(stream_id) for stream_id in heads} if lock and not exclusive else ()
        rows, locked = self.connection.tails(heads, lock=wanted)
        graphs = self.memory.plans.through(self.connection)
        for record in map(Record._make, rows):
            if record.stream in self.memory.estranged:
                self._set_aside(record.stream, Unreadable(self.memory.estranged[record.stream]))
            elif record.stream not in self._faults:
                try:
                    stream = fold(graphs, loaded.get(record.stream), record)
                    loaded[record.stream] = stream
                except Unreadable as fault:
                    self._set_aside(record.stream, fault)
        if not exclusive:
            self._locks.update(locked)
            self._unheld.update(heads)
            self._unheld.difference_update(each for each in heads if self._root_of(each) in self._locks)
            self.read_clock()
        found = filter(None, map(loaded.get, heads))
        return [stream for stream in found if stream.root != stream.id and not stream.root_origin]

    def _root_of(self, stream_id: str) -> str:
        stream = self._loaded.get(stream_id)
        return stream_id if stream is None else stream.root

    def _set_aside(self, stream_id: str, fault: Unreadable) -> None:
        self._loaded.pop(stream_id, None)
        self._faults[stream_id] = fault
        self.memory.unreadable.add(stream_id)
        self.memory.complain(f"{fault} Its tasks are left alone.")
