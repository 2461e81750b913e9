"""This module holds the chunks that a running function has written, until they go into a commit.

They go with the function's next commit or report, or else within a short interval.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.errors import LimitExceeded
from orchestrator.rules.chunks import WriteChunks, limit_passed, size_of
from orchestrator.scheduling.exchanges import Exchange
from orchestrator.worker.context.state import AttemptState

# An event takes no further chunk once it has this many bytes.
_EVENT_BYTES = 256 * 1024


class ChunkBuffer:
    """A `ChunkBuffer` collects the chunks of one pass, and keeps them in order. It is safe in any thread.

    `has_claim` says whether the function holds its task's claim, which it may give up while it waits.
    """

    def __init__(self, state: AttemptState, has_claim: Callable[[], bool]) -> None:
        self._state, self._has_claim = state, has_claim
        self._unsent: list[WriteChunks] = []
        self._last_command_bytes = 0
        # How many chunks the pass has written, by the checkpoint that they are in and the stream.
        self._counts: dict[tuple[str, str], int] = {}
        # The chunks and the bytes that the pass has written to each stream.
        self._totals: dict[str, tuple[int, int]] = {}
        # How many chunks earlier passes have left in those places.
        self.earlier: dict[tuple[str, str], int] = {}
        self._is_due = False
        # How many times chunks have been handed to the worker, and how many of those are known to be stored.
        self.sent = self.confirmed = 0
        self._lock = threading.Lock()
        # Whoever takes chunks out of the buffer holds this until they have their place in a commit.
        self._sending = threading.RLock()

    def add(self, name: str, within: str, value: Any) -> None:
        """Adds a chunk, which is already JSON, that the function or its checkpoint `within` has written."""
        size = size_of([value])
        with self._lock:
            count, total = self._totals.get(name, (0, 0))
            if problem := limit_passed(self._state.claim.state.id, name, count + 1, total + size):
                raise LimitExceeded(problem)
            self._totals[name], offset = (count + 1, total + size), self._counts.get((within, name), 0)
            self._counts[within, name] = offset + 1
            last = self._unsent[-1] if self._unsent else None
            is_same = last and last.name == name and last.within == within and not last.is_last
            if last and is_same and self._last_command_bytes < _EVENT_BYTES:
                last.values.append(value)
                self._last_command_bytes += size
            else:
                self._unsent.append(WriteChunks(0, 0, name, [value], offset, within))
                self._last_command_bytes = size
        self._send_soon()

    def retract(self, within: str, name: str | None = None) -> None:
        """Retracts what a checkpoint has written to the stream `name`, or else in this pass to any stream."""
        with self._lock:
            for each in [name] if name else [key[1] for key in self._counts if key[0] == within]:
                self._counts.pop((within, each), None)
                self._unsent = [one for one in self._unsent if (one.within, one.name) != (within, each)]
                self._unsent.append(WriteChunks(0, 0, each, [], 0, within, is_last=True))
        self._send_soon()

    def finish(self, within: str) -> None:
        """Retracts what earlier passes wrote beyond this one, once its checkpoint or function returns."""
        with self._lock:
            for (place, name), earlier in self.earlier.items():
                if place == within and (count := self._counts.get((within, name), 0)) < earlier:
                    self._unsent.append(WriteChunks(0, 0, name, [], count, within, is_last=True))

    def send(self, *, blocking: bool = True) -> None:
        """Hands the chunks to the worker, after any that another thread is sending or committing."""
        if not self._sending.acquire(blocking=blocking):
            return
        try:
            if self._has_claim() and (commands := self._take()):
                claim = self._state.claim
                self._state.services.deliver(claim, Exchange(claim.task.id, claim.fence, commands))
                self.sent += 1
        finally:
            self._sending.release()

    @contextmanager
    def taken(self, confirm: Callable[[], None]) -> Iterator[list[WriteChunks]]:
        """Yields the chunks for the caller to commit, once `confirm` has waited for those sent before."""
        with self._sending:
            # They are taken first, since a later chunk may follow a result that is not committed yet.
            if commands := self._take():
                try:
                    confirm()
                    for command in commands:
                        command.fence = self._state.claim.fence
                    yield commands
                except BaseException:
                    with self._lock:
                        self._unsent[:0] = commands
                    self._send_soon()
                    raise
                return
        confirm()
        yield []

    def _take(self) -> list[WriteChunks]:
        with self._lock:
            commands, self._unsent, claim = self._unsent, [], self._state.claim
        for command in commands:
            command.task, command.fence = claim.task.id, claim.fence
        return commands

    def _send_soon(self) -> None:
        if self._unsent and not self._is_due:
            self._is_due = True
            self._state.services.config.chunk_timer.call_soon(self._on_due)

    def _on_due(self) -> None:
        self._is_due = False
        if not self._state.has_reported:
            self.send(blocking=False)
            self._send_soon()
