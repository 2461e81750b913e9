"""Tells waiting callers when a run has ended or escalated. One thread polls for all of them."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

from orchestrator.engine.engine import Engine
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError
from orchestrator.projections import runs

_LINGER_S = 0.2


def poll_pause(quiet_s: float) -> float:
    """How long to wait before looking for other processes' commits: briefly, if there was one just now."""
    return min(0.001 + quiet_s / 10, 0.025)


class Watcher:
    def __init__(self, engine: Engine) -> None:
        self._database = engine.database
        self._lock = threading.Lock()
        self._hints: dict[str, set[Future[None]]] = {}
        self._waited = False
        self._polling = False
        engine.listen(self._on_commit)

    @contextmanager
    def watch(self, stream: str) -> Iterator[Future[None]]:
        """A future that resolves when the run is worth another look. Enter this first, and then look."""
        hint: Future[None] = Future()
        with self._lock:
            self._hints.setdefault(stream, set()).add(hint)
        try:
            yield hint
        finally:
            with self._lock:
                self._hints[stream].discard(hint)
                if not self._hints[stream]:
                    del self._hints[stream]

    def poll_others(self) -> None:
        """Call this before a real wait, so that other processes' commits are seen too."""
        with self._lock:
            self._waited = True
            if not self._polling:
                threading.Thread(target=self._poll, name="orchestrator-watcher", daemon=True).start()
                self._polling = True

    def _on_commit(self, transaction: Transaction) -> None:
        if self._hints:
            self._resolve(transaction.settled)

    def _resolve(self, streams: list[str]) -> None:
        with self._lock:
            hints = [hint for stream in streams for hint in self._hints.get(stream, ())]
        for hint in hints:
            with suppress(InvalidStateError):
                hint.set_result(None)

    def _poll(self) -> None:
        seen, quiet_s = None, 0.0
        while True:
            self._waited = False
            pause_s = poll_pause(quiet_s)
            time.sleep(pause_s)
            quiet_s = 0 if self._waited else quiet_s + pause_s
            with self._lock:
                if not self._hints and quiet_s > _LINGER_S:
                    self._polling = False
                    return
            if self._hints:
                seen = self._look(seen)

    def _look(self, seen: int | None) -> int | None:
        try:
            epoch = self._database.poll()
            if epoch != seen:
                with self._lock:
                    streams = list(self._hints)
                standings = self._database.read(lambda connection: runs.standings(connection, streams))
                moving = ("running", "compensating")
                self._resolve([stream for stream, (status, _) in standings.items() if status not in moving])
        except OrchestratorError:
            # Each waiter meets the error in its own read.
            self._resolve(list(self._hints))
            return None
        return epoch
