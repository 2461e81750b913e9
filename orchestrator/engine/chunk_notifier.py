"""This module waits for new chunks on behalf of all of a process's readers of output streams.

One thread reads the new events of all their runs together. A reader that is not waiting costs nothing, and
nothing is queued for it, so a slow reader holds up nobody.
"""

import asyncio
import threading
import time
from _thread import LockType
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from orchestrator.clock import steady
from orchestrator.engine.group_commit import CommitHook, Engine
from orchestrator.engine.notifier import LogListener
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError
from orchestrator.events.envelope import Record
from orchestrator.queries import chunks
from orchestrator.store.connection import Topic

_TOPICS: list[Topic] = ["chunks", "settled"]
_SHORTEST_PAUSE_S = 0.002
# SQLite has no notifications, so this is how late a reader in another process can be.
_LONGEST_PAUSE_S = 0.01
_LINGER_S = 1.0
_RETRY_S = 0.25

# Counts the commits of other processes and of this one that may concern a reader.
Changes = tuple[int, int]


@dataclass(slots=True, eq=False)
class Watch:
    """A `Watch` is one reader's place in the events of a run."""

    stream: str
    # The run has no event for the reader up to this version that the reader has not got.
    version: int
    # The count of changes just before the run was last read for this reader.
    read_at: Changes | None = None
    # The run's next events, once one of them concerns a reader. This is empty if they cannot be read.
    records: list[Record] | None = None
    # What the reader waits on: a lock to be released, or a future of its event loop.
    wake_up: "LockType | asyncio.Future[None] | None" = None


class ChunkNotifier(CommitHook):
    """A `ChunkNotifier` gives each waiting reader the next events of its run."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._listener = engine, LogListener(engine.database)
        self._lock = threading.Lock()
        self._watches: set[Watch] = set()
        self._own_commits = 0
        self._changes: Changes | None = None
        self._is_listening = False

    def wait(self, watch: Watch, timeout_s: float | None) -> list[Record] | None:
        """Waits for the events after `watch.version` and returns them, or None after the timeout."""
        (lock := threading.Lock()).acquire()
        self._add(watch, lock)
        try:
            lock.acquire(timeout=-1 if timeout_s is None else min(timeout_s, threading.TIMEOUT_MAX))
        finally:
            self._remove(watch)
        return watch.records

    async def await_events(self, watch: Watch, timeout_s: float | None) -> list[Record] | None:
        """The async counterpart of `wait`."""
        loop = asyncio.get_running_loop()
        self._add(watch, future := loop.create_future())
        timer = None if timeout_s is None else loop.call_later(timeout_s, _resolve, [future])
        try:
            await future
        except asyncio.CancelledError:
            # Any events that had just come are dropped, so the next wait must read them again.
            self._remove(watch)
            watch.read_at = None
            raise
        finally:
            self._remove(watch)
            if timer is not None:
                timer.cancel()
        return watch.records

    def _add(self, watch: Watch, wake_up: "LockType | asyncio.Future[None]") -> None:
        watch.records, watch.wake_up = None, wake_up
        with self._lock:
            self._watches.add(watch)
            if not self._is_listening:
                threading.Thread(target=self._listen, name="orchestrator-chunk-watcher", daemon=True).start()
                self._is_listening = True
        if watch.read_at != self._changes:
            self._listener.wake()

    def _remove(self, watch: Watch) -> None:
        with self._lock:
            self._watches.discard(watch)

    def after_commit(self, transaction: Transaction) -> None:
        if transaction.has_chunks or transaction.settled:
            self._own_commits += 1
            self._listener.wake()

    def _listen(self) -> None:
        database, needed_at = self._engine.database, steady()
        self._own_commits += 1
        self._engine.attach(self)
        with self._listener.subscribed(_TOPICS):
            while True:
                began = steady()
                # With no reader the database may have been closed, and a poll would open it again.
                if self._watches and self._read_for_all():
                    # Reading takes at most half of the time, however often the log changes.
                    time.sleep(max(steady() - began, _SHORTEST_PAUSE_S))
                with self._lock:
                    needed_at = steady() if self._watches else needed_at
                    if steady() - needed_at > _LINGER_S:
                        self._engine.detach(self)
                        self._is_listening = False
                        return
                self._listener.wait(min(database.refresh_interval_s(), _LONGEST_PAUSE_S))

    def _read_for_all(self) -> bool:
        """Reads the runs that may have changed since they were last read. Returns whether there were any."""
        database, found = self._engine.database, list[list[Record]]()
        try:
            database.refresh_epoch()
            changes = self._changes = database.epoch_of(_TOPICS), self._own_commits
            with self._lock:
                due = [(each, each.version) for each in self._watches if each.read_at != changes]
            if due:
                places = [(each.stream, version) for each, version in due]
                found = database.read(partial(chunks.events_after, places=places))
        except OrchestratorError:
            # Each reader then meets the error in its own read.
            time.sleep(_RETRY_S)
            with self._lock:
                self._wake({watch: [] for watch in self._watches})
            return False
        with self._lock:
            ready = {}
            for (watch, version), records in zip(due, found, strict=True):
                if watch in self._watches and watch.version == version:
                    watch.read_at = changes
                    if any(each.type in chunks.RELEVANT for each in records):
                        ready[watch] = records
                    elif records:
                        watch.version = records[-1].version
            self._wake(ready)
        return bool(due)

    def _wake(self, ready: dict[Watch, list[Record]]) -> None:
        """Gives readers their events, and wakes each event loop only once. The caller holds the lock."""
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for watch, records in ready.items():
            watch.records = records
            self._watches.remove(watch)
            if isinstance(wake_up := watch.wake_up, asyncio.Future):
                by_loop.setdefault(wake_up.get_loop(), []).append(wake_up)
            elif wake_up is not None:
                wake_up.release()
        for loop, futures in by_loop.items():
            # A loop that has been closed has no reader left to wake.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: "list[asyncio.Future[None]]") -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
