"""This module lets a thread wait until the event log changes, or until a run ends or needs an operator."""

import queue
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from orchestrator.engine.group_commit import CommitHook, Engine
from orchestrator.engine.projector import status_of_state
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError
from orchestrator.queries import runs
from orchestrator.queries.run_status import RunStatus
from orchestrator.rules.state import MOVING_STATUSES
from orchestrator.store.connection import Topic
from orchestrator.store.database import Database

T = TypeVar("T")


class LogListener:
    """A `LogListener` blocks one thread until another process may have appended to the event log.

    PostgreSQL sends a notification, and SQLite has to be polled. Either way the database's change counter,
    `epoch`, rises. So a caller reads the log only when the epoch differs from the last one that it saw.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        # A queue's `put` is safe in a signal handler, unlike the methods of a lock or an event.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def subscribed(self, topics: Iterable[Topic]) -> AbstractContextManager[None]:
        """Returns a context inside which PostgreSQL's notifications on `topics` end a `wait`."""
        return self._database.listening(topics, self.wake)

    def wake(self) -> None:
        """Ends the current `wait`, or else the next one. It is safe in any thread or signal handler."""
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Blocks until `wake` is called or the timeout passes, and returns whether it was woken.

        The default timeout is the database's polling interval. After a timeout, call
        `database.refresh_epoch` to learn whether another process has written.
        """
        try:
            self._wake_ups.get(
                timeout=self._database.refresh_interval_s() if timeout_s is None else timeout_s
            )
        except queue.Empty:
            return False
        return True


def wake_waiter(waiter: Future[T], result: T) -> bool:
    """Resolves a waiting caller's future. Returns False if it was already resolved or cancelled."""
    try:
        waiter.set_result(result)
    except InvalidStateError:
        return False
    return True


class RunNotifier(CommitHook):
    """A `RunNotifier` wakes the callers that are waiting for a run to end or escalate to an operator.

    It is called after each of this process's commits. One background thread watches for the commits of other
    processes, on behalf of all the callers.
    """

    def __init__(self, engine: Engine) -> None:
        self._database = engine.database
        self._cache = engine.cache
        self._lock = threading.Lock()
        self._waiters: dict[str, set[Future[RunStatus | None]]] = {}
        # Whether any caller has begun to wait since the background thread last checked.
        self._was_needed = False
        self._is_listening = False
        engine.attach(self)

    @contextmanager
    def watch(self, stream: str) -> Iterator[Future[RunStatus | None]]:
        """Yields a future that resolves when the run may have ended or escalated.

        Enter this context before reading the run's status, so that no change is missed. If this process
        ends the run, the future's result is the final status, which saves a read. Otherwise it is None.
        """
        waiter: Future[RunStatus | None] = Future()
        with self._lock:
            self._waiters.setdefault(stream, set()).add(waiter)
        try:
            yield waiter
        finally:
            with self._lock:
                self._waiters[stream].discard(waiter)
                if not self._waiters[stream]:
                    del self._waiters[stream]

    def is_known_in_progress(self, stream: str) -> bool:
        """Returns whether the cache has the run's latest state, and the run has neither ended nor escalated.

        If so, a caller inside `watch` can wait without reading the run's status first.
        """
        state = self._cache.streams.current(stream, self._database.epoch)
        return state is not None and state.status in MOVING_STATUSES

    def start_listening(self) -> None:
        """Starts watching for other processes' commits. Call it just before blocking on a `watch` future."""
        with self._lock:
            self._was_needed = True
            if not self._is_listening:
                threading.Thread(target=self._listen, name="orchestrator-watcher", daemon=True).start()
                self._is_listening = True

    def after_commit(self, transaction: Transaction) -> None:
        for stream in transaction.settled if self._waiters else ():
            if stream.id in self._waiters:
                has_ended = stream.state.ended_us is not None
                self._wake([stream.id], status_of_state(stream.state) if has_ended else None)

    def _wake(self, streams: list[str], final_status: RunStatus | None = None) -> None:
        with self._lock:
            waiters = [waiter for stream in streams for waiter in self._waiters.get(stream, ())]
        for waiter in waiters:
            wake_waiter(waiter, final_status)

    def _listen(self) -> None:
        listener, checked_epoch = LogListener(self._database), None
        with listener.subscribed(["settled"]):
            while True:
                try:
                    listener.wait()
                    # With no waiter the database may have been closed, and a poll would open it again.
                    if self._waiters and (epoch := self._database.refresh_epoch()) != checked_epoch:
                        self._wake_settled()
                        checked_epoch = epoch
                except OrchestratorError:
                    # Each waiter then gets the error from its own read.
                    self._wake(list(self._waiters))
                    checked_epoch = None
                with self._lock:
                    if not (self._waiters or self._was_needed):
                        self._is_listening = False
                        return
                    self._was_needed = False

    def _wake_settled(self) -> None:
        with self._lock:
            streams = list(self._waiters)
        statuses = self._database.read(lambda connection: runs.brief_statuses(connection, streams))
        self._wake([stream for stream, (status, _) in statuses.items() if status not in MOVING_STATUSES])
