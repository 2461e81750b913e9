"""Group commit: jobs that arrive while one transaction is on its way to disk share the next.

There is no writer thread. A caller that finds nobody writing leads: it runs every waiting job in one
transaction, then hands the lead on. So a job that is alone pays for no thread switch.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from orchestrator.backoff import Backoff, retry
from orchestrator.engine.cache import Stream
from orchestrator.engine.loaded_runs import LoadedRuns, ProcessCache, UnreadableRelative
from orchestrator.engine.step_transaction import StepTransactions
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError, StoreError
from orchestrator.queries.plans import Plans
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database

T = TypeVar("T")


class CommitHook:
    """Takes part in every transaction of this process. Only the leader changes it, so it needs no lock."""

    def prefetch(self, transaction: Transaction) -> None:
        """On a server, called before the jobs, so that its first round trip can serve them too."""

    def board(self, transaction: Transaction) -> None:
        """Called after the jobs. If the transaction is rolled back, this is called again with the next."""

    def arrive(self, transaction: Transaction) -> None:
        """The transaction is on disk."""

    def at_rest(self) -> None:
        """Nobody leads now. What came up too late for the last transaction needs one of its own."""

    def eject(self, error: Exception) -> None:
        """It raised this, and rides no more."""
        raise error


class _Job(Generic[T]):
    __slots__ = ("done", "error", "result", "turn", "work")
    result: T

    def __init__(self, work: Callable[[Transaction], T]) -> None:
        self.work = work
        self.done = False
        self.error: Exception | None = None
        # Released when the job is done, or when it is its caller's turn to lead.
        self.turn = threading.Lock()
        self.turn.acquire()


class _RetryBatch(Exception):
    """A job or a rider failed halfway, so the others must run again without it."""


class Engine:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.memory = ProcessCache()
        self.shared = StepTransactions(database, self.memory)
        self._lock = threading.Lock()
        self._waiting: list[_Job[Any]] = []
        self._leader: _Job[Any] | None = None
        self._riders: tuple[CommitHook, ...] = ()

    @property
    def is_idle(self) -> bool:
        return self._leader is None

    def commit(self, work: Callable[[Transaction], T], patience_s: float = LOCK_WAIT_S) -> T:
        """Run `work` in a transaction, whole or not at all, and return once that is on disk.

        It may be run again after a rollback, so it must have no effect outside the transaction. If it needs
        what another transaction holds, its caller waits out here, where that holds up nobody else.
        """
        return retry(partial(self._share, work), Busy, Backoff(patience_s))

    def commit_on(self, stream_ids: Iterable[str], work: Callable[[Transaction], T]) -> T:
        """For runs that are new to this process: they are folded first, where that holds up no writer."""
        generation = self.memory.generation
        folded = self.read(partial(self._read_ahead, [*stream_ids]))

        def job(transaction: Transaction) -> T:
            # Only once, since a transaction that is rolled back has changed them.
            cache, fresh, folded[:] = self.memory.streams, folded[:], []
            # Generation 0 is before this process's first write.
            if generation in (0, self.memory.generation):
                cache.put(
                    [stream for stream in fresh if stream.id not in cache and not transaction.peek(stream.id)]
                )
            return work(transaction)

        return self.commit(job)

    def read(self, query: Callable[[Connection, Plans], T]) -> T:
        return self.database.read(lambda connection: query(connection, self.memory.plans))

    def turn(self) -> None:
        """A transaction for the riders alone."""
        self.commit(lambda transaction: None)

    def attach(self, rider: CommitHook) -> None:
        with self._lock:
            self._riders += (rider,)

    def detach(self, rider: CommitHook) -> None:
        with self._lock:
            self._riders = tuple(each for each in self._riders if each is not rider)

    def _read_ahead(self, stream_ids: list[str], connection: Connection, plans: Plans) -> list[Stream]:
        holdings = LoadedRuns(connection, ProcessCache(plans=plans, said=self.memory.said), epoch=0)
        holdings.load([each for each in stream_ids if each not in self.memory.streams], lock=False)
        return holdings.loaded()

    def _share(self, work: Callable[[Transaction], T]) -> T:
        job = _Job(work)
        try:
            with self._lock:
                self._waiting.append(job)
                if self._leader is None:
                    self._leader = job
            if self._leader is not job:
                job.turn.acquire()
            while not job.done:
                self._lead()
        finally:
            # On an interrupt too, or those behind us would wait for ever.
            self._leave(job)
        if job.error is not None:
            raise job.error
        return job.result

    def _lead(self) -> None:
        batch: list[_Job[Any]] = []
        riders: list[CommitHook] = []
        try:
            transaction = self.database.write(lambda connection: self._run(connection, batch, riders))
        except _RetryBatch:
            return
        except OrchestratorError as error:
            for job in batch or self._unfinished():
                # One exception object must not be raised in several threads.
                job.error = type(error)(str(error)) if isinstance(error, StoreError) else error
                job.error.__cause__ = error.__cause__
                self._finish(job)
            return
        transaction.committed()
        for rider in riders:
            try:
                rider.arrive(transaction)
            except Exception as error:
                self._eject(rider, error)
        for job in batch:
            self._finish(job)

    def _run(self, connection: Connection, batch: list[_Job[Any]], riders: list[CommitHook]) -> Transaction:
        # Taken only now, so that jobs which came while we waited for the file's lock join in.
        batch[:], riders[:] = self._unfinished(), self._riders
        database = self.database
        if database.generation != self.memory.generation:
            self.memory.begin_generation(database.generation)
        transaction = Transaction(connection, self.memory, database.epoch, database.asked_at)
        transaction.declare()
        if not connection.exclusive:
            self._let(riders, "prefetch", transaction)
        for job in batch:
            job.error, before = None, transaction.appended
            try:
                job.result = job.work(transaction)
            except self.database.failures:
                raise
            except Exception as error:
                job.error = error
                if transaction.appended != before or not isinstance(error, OrchestratorError):
                    self._finish(job)
                    raise _RetryBatch from error
            # A job can be long, and a lease that follows it must count from its end.
            transaction.read_clock()
        self._let(riders, "board", transaction)
        transaction.flush()
        return transaction

    def _let(
        self, riders: list[CommitHook], act: Literal["prefetch", "board"], transaction: Transaction
    ) -> None:
        for rider in riders:
            try:
                getattr(rider, act)(transaction)
            except self.database.failures:
                raise
            except Exception as error:
                # That run is set aside now, so the rider's next try passes over it.
                if not isinstance(error, UnreadableRelative):
                    self._eject(rider, error)
                raise _RetryBatch from error

    def _unfinished(self) -> list[_Job[Any]]:
        with self._lock:
            return [job for job in self._waiting if not job.done]

    def _eject(self, rider: CommitHook, error: Exception) -> None:
        self.detach(rider)
        rider.eject(error)

    def _finish(self, job: _Job[Any]) -> None:
        job.done = True
        if job is not self._leader:
            job.turn.release()

    def _leave(self, job: _Job[Any]) -> None:
        with self._lock:
            if job in self._waiting:
                self._waiting.remove(job)
            if self._leader is job:
                self._leader = next((each for each in self._waiting if not each.done), None)
                if self._leader is not None:
                    self._leader.turn.release()
        if self._leader is None:
            for rider in self._riders:
                rider.at_rest()
