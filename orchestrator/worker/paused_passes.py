"""This module keeps a waiting task's function alive for a while, so that it need not be replayed.

A *pass* is one execution of a function from its first line. A paused pass has no claim. If a worker of this
process claims the task in time, the pass goes on where it was. Otherwise it ends, and the next claim replays.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from orchestrator.engine.group_commit import CommitHook, Engine
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError
from orchestrator.rules.waits import InterruptWait
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.scheduling.exchanges import Exchange

# A process keeps at most this many passes, each for at most this long. Each sync pass has a thread.
MAX_PAUSED = 256
MAX_PAUSE_S = 60.0
# A function that has made this many calls is slow to replay.
LONG_RECORD = 32
_ACTOR = "engine"


class Pass(Protocol):
    """This protocol has what the cache needs to know of the attempt that runs a pass."""

    @property
    def record_size(self) -> int:
        """The number of calls that a replay would have to repeat."""


class PausedPass(NamedTuple):
    """A `PausedPass` is a function that waits for the reply to `exchange`, after it has given up `claim`."""

    attempt: Pass
    claim: ClaimedTask
    exchange: Exchange
    # These two tell whether the task's record still begins with what the pass has seen.
    interruptions: int
    generation: int


class PausedPasses(CommitHook):
    """`PausedPasses` is a bounded cache of one application's paused passes. It is safe in any thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._cache = engine, engine.cache
        self._lock = threading.Lock()
        # By the run's stream, and then by the task's id.
        self._passes: dict[str, dict[int, PausedPass]] = {}
        self._count = 0
        # No pass in the cache has a smaller record than this, so a full cache need not be searched.
        self._smallest_size = 0
        engine.attach(self)

    def add(self, attempt: Pass, claim: ClaimedTask, exchange: Exchange, interruptions: int) -> None:
        """Keeps a pass whose wait has been committed. A full cache ends the one quickest to replay."""
        new = PausedPass(attempt, claim, exchange, interruptions, self._cache.generation)
        size = attempt.record_size
        with self._lock:
            evicted = self._remove(claim.stream, claim.task.id)
            if self._count >= MAX_PAUSED:
                evicted = new if size <= self._smallest_size else self._evict_smaller(new, size)
            if evicted is not new:
                self._passes.setdefault(claim.stream, {})[claim.task.id] = new
                self._count, self._smallest_size = self._count + 1, min(self._smallest_size, size)
        if evicted is not None:
            evicted.exchange.reply(None)
        if exchange.is_interrupted and evicted is not new:
            self.interrupt(claim, exchange)

    def interrupt(self, claim: ClaimedTask, exchange: Exchange) -> None:
        """Makes a paused pass's task ready, because its function has more to do than it seemed to have."""
        if exchange.wait is None or exchange.wait.kind != "outcomes":
            self.end(claim, exchange)
            return

        def job(transaction: Transaction) -> None:
            command = InterruptWait(claim.task.id, exchange.fence)
            transaction.execute(transaction.get(claim.stream), command, _ACTOR)

        def commit() -> None:
            try:
                self._engine.commit(job)
            except OrchestratorError:
                self.end(claim, exchange)

        self._engine.threads.submit(commit)

    def take(self, claim: ClaimedTask) -> PausedPass | None:
        """Removes and returns the pass that can go on under this new claim, if there is one."""
        if claim.stream not in self._passes:
            return None
        with self._lock:
            paused = self._remove(claim.stream, claim.task.id)
        if paused is None:
            return None
        now = claim.task.interruptions, self._cache.generation, claim.state.seed
        if now == (paused.interruptions, paused.generation, paused.claim.state.seed):
            return paused
        paused.exchange.reply(None)
        return None

    def end(self, claim: ClaimedTask, exchange: Exchange) -> None:
        """Ends the pass that waits for this exchange, unless it is not in the cache."""
        with self._lock:
            paused = self._passes.get(claim.stream, {}).get(claim.task.id)
            if paused is None or paused.exchange is not exchange:
                return
            self._remove(claim.stream, claim.task.id)
        exchange.reply(None)

    def end_all(self, is_chosen: Callable[[Pass], bool] = lambda attempt: True) -> None:
        with self._lock:
            passes = [each for of_run in self._passes.values() for each in of_run.values()]
        for each in passes:
            if is_chosen(each.attempt):
                self.end(each.claim, each.exchange)

    def after_commit(self, transaction: Transaction) -> None:
        """Ends the passes whose tasks this transaction has found to be closed, as by a cancel."""
        for stream in transaction.runs.streams.values() if self._passes else ():
            for task, paused in list(self._passes.get(stream.id, {}).items()):
                if task not in stream.state.open:
                    self.end(paused.claim, paused.exchange)

    def _evict_smaller(self, new: PausedPass, size: int) -> PausedPass:
        passes = (each for of_run in self._passes.values() for each in of_run.values())
        smallest = min(passes, key=lambda each: each.attempt.record_size, default=new)
        self._smallest_size = smallest.attempt.record_size
        if size <= self._smallest_size:
            return new
        self._remove(smallest.claim.stream, smallest.claim.task.id)
        return smallest

    def _remove(self, stream: str, task: int) -> PausedPass | None:
        if (of_run := self._passes.get(stream)) is None or (paused := of_run.pop(task, None)) is None:
            return None
        self._count -= 1
        if not of_run:
            del self._passes[stream]
        return paused
