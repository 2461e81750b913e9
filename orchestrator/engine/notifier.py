"""Tells waiting callers when a run has ended or escalated. One thread polls for all of them."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

from orchestrator.engine.group_commit import CommitHook, Engine
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError
from orchestrator.queries import runs
from orchestrator.queries.run_status import RunStatus, status_of_state
from orchestrator.rules.state import MOVING_STATUSES


class RunNotifier(CommitHook):
    def __init__(self, engine: Engine) -> None:
        self._database = engine.database
        self._memory = engine.memory
        self._lock = threading.Lock()
        self._hints: dict[str, set[Future[RunStatus | None]]] = {}
        self._waited = False
        self._polling = False
        engine.attach(self)

    @contextmanager
    def watch(self, stream: str) -> Iterator[Future[RunStatus | None]]:
        """A future that resolves when the run is worth another look. Enter this first, and then look.

        If this process ended the run, the future holds its final status, which saves that look.
        """
        hint: Future[RunStatus | None] = Future()
        with self._lock:
            self._hints.setdefault(stream, set()).add(hint)
        try:
            yield hint
        finally:
            with self._lock:
                self._hints[stream].discard(hint)
                if not self._hints[stream]:
                    del self._hints[stream]

    def knows_is_moving(self, stream: str) -> bool:
        """True if this process wrote the run's latest state, and a hint is sure to follow when it settles."""
        state = self._memory.streams.current(stream, self._database.epoch)
        return state is not None and state.status in MOVING_STATUSES

    def poll_others(self) -> None:
        """Call this before a real wait, so that other processes' commits are seen too."""
        with self._lock:
            self._waited = True
            if not self._polling:
                threading.Thread(target=self._poll, name="orchestrator-watcher", daemon=True).start()
                self._polling = True

    def arrive(self, transaction: Transaction) -> None:
        for stream in transaction.settled if self._hints else ():
            if stream.id in self._hints:
                ended = stream.state.ended_us is not None
                self._resolve([stream.id], status_of_state(stream.state) if ended else None)

    def _resolve(self, streams: list[str], final: RunStatus | None = None) -> None:
        with self._lock:
            hints = [hint for stream in streams for hint in self._hints.get(stream, ())]
        for hint in hints:
            with suppress(InvalidStateError):
                hint.set_result(final)

    def _poll(self) -> None:
        seen = None
        news: queue.SimpleQueue[None] = queue.SimpleQueue()
        with self._database.listening(["settled"], lambda: news.put(None) if news.empty() else None):
            while True:
                with suppress(queue.Empty):
                    news.get(timeout=self._database.poll_pause())
                with self._lock:
                    if not (self._hints or self._waited):
                        self._polling = False
                        return
                    self._waited = False
                if self._hints:
                    seen = self._look(seen)

    def _look(self, seen: int | None) -> int | None:
        try:
            epoch = self._database.poll()
            if epoch != seen:
                with self._lock:
                    streams = list(self._hints)
                standings = self._database.read(lambda connection: runs.standings(connection, streams))
                self._resolve(
                    [stream for stream, (status, _) in standings.items() if status not in MOVING_STATUSES]
                )
        except OrchestratorError:
            # Each waiter meets the error in its own read.
            self._resolve(list(self._hints))
            return None
        return epoch
