"""This module lets the writes of several threads share one database transaction, and so one disk sync.

There is no writer thread and no timer. A caller that finds nobody writing becomes the leader: it runs all
the waiting jobs in one transaction, and then passes the lead on. Jobs that arrive in the meantime share the
next transaction. A job that arrives alone costs no thread switch.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from orchestrator.backoff import Backoff, retry
from orchestrator.engine.cache import LoadedRuns, ProcessCache, Stream, UnreadableRelative
from orchestrator.engine.step_transaction import StepTransactions
from orchestrator.engine.transaction import SettleOwnership, Transaction, run_transaction
from orchestrator.errors import OrchestratorError, StoreError
from orchestrator.queries.saga_plans import Plans
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database

T = TypeVar("T")


class CommitHook:
    """A commit hook is a set of callbacks that run in every batched write transaction of its process.

    A worker uses a hook to record results and claim tasks without a transaction of its own. Only the thread
    that leads the batch calls the methods that take a transaction, so they need no lock.
    """

    def prefetch(self, transaction: Transaction) -> None:
        """Called before a batch's writes, on PostgreSQL only, so that they share the hook's first read."""

    def before_commit(self, transaction: Transaction) -> None:
        """Called after a batch's writes, before the commit. After a rollback it is called again."""

    def after_commit(self, transaction: Transaction) -> None:
        """Called once the transaction is on disk."""

    def on_idle(self) -> None:
        """Called when no commit is under way or waiting.

        If the hook has work that came too late for the last commit, it must now ask for another commit.
        """

    def on_error(self, error: Exception) -> None:
        """Called when this hook has raised `error` and has been removed."""
        raise error


class _Job(Generic[T]):
    """A `_Job` is one caller's share of a group commit: a function to run, and then its result or error."""

    __slots__ = ("done", "error", "result", "wake_up", "work")
    result: T

    def __init__(self, work: Callable[[Transaction], T]) -> None:
        self.work = work
        self.done = False
        self.error: Exception | None = None
        # The caller blocks on this lock. It is released when the job is done, or when the caller must lead.
        self.wake_up = threading.Lock()
        self.wake_up.acquire()


class _RetryBatch(Exception):
    """A job or a commit hook has failed halfway, so the rest of its batch must run again without it."""


class Engine:
    """The `Engine` runs a process's transactions on one database, and batches writes into group commits."""

    def __init__(self, database: Database, settle_ownership: SettleOwnership) -> None:
        self.database = database
        self.cache = ProcessCache()
        self.settle_ownership = settle_ownership
        self.step_transactions = StepTransactions(database, self.cache, settle_ownership)
        self._lock = threading.Lock()
        self._waiting: list[_Job[Any]] = []
        self._leader: _Job[Any] | None = None
        self._hooks: tuple[CommitHook, ...] = ()

    @property
    def is_idle(self) -> bool:
        """Whether no commit is under way."""
        return self._leader is None

    def commit(self, work: Callable[[Transaction], T], lock_wait_s: float = LOCK_WAIT_S) -> T:
        """Runs `work` atomically in the next group commit, and returns its result once that is on disk.

        `work` may run again after a rollback, so it must have no effect outside the transaction. If it raises
        `Busy`, it is retried for up to `lock_wait_s`. The pauses are outside any transaction, so they block
        no other caller.
        """
        return retry(partial(self._submit, work), Busy, Backoff(lock_wait_s))

    def preload_and_commit(self, stream_ids: Iterable[str], work: Callable[[Transaction], T]) -> T:
        """Does what `commit` does, after replaying these runs in a read, where that blocks no writer.

        Use it for runs that are probably not in this process's cache.
        """
        generation = self.cache.generation
        preloaded = self.read(partial(self._preload, [*stream_ids]))

        def job(transaction: Transaction) -> T:
            # The streams are used only once, because a transaction that is rolled back has changed them.
            cached, fresh, preloaded[:] = self.cache.streams, preloaded[:], []
            # The generation is 0 until this process's first write.
            if generation in (0, self.cache.generation):
                cached.put(
                    [each for each in fresh if each.id not in cached and not transaction.peek(each.id)]
                )
            return work(transaction)

        return self.commit(job)

    def run_hooks(self) -> None:
        """Commits an empty batch, so that the callbacks which run in every commit can do their work."""
        self.commit(lambda transaction: None)

    def read(self, query: Callable[[Connection, Plans], T]) -> T:
        """Runs `query` in a read transaction, and returns its result."""
        return self.database.read(lambda connection: query(connection, self.cache.plans))

    def attach(self, hook: CommitHook) -> None:
        """Adds a hook to every later group commit."""
        with self._lock:
            self._hooks += (hook,)

    def detach(self, hook: CommitHook) -> None:
        """Removes a hook from every later group commit."""
        with self._lock:
            self._hooks = tuple(each for each in self._hooks if each is not hook)

    def _preload(self, stream_ids: list[str], connection: Connection, plans: Plans) -> list[Stream]:
        runs = LoadedRuns(connection, ProcessCache(plans, logged_errors=self.cache.logged_errors), epoch=0)
        runs.load([each for each in stream_ids if each not in self.cache.streams], lock=False)
        return list(runs.streams.values())

    def _submit(self, work: Callable[[Transaction], T]) -> T:
        """Queues `work` for the next group commit, and returns its result.

        The calling thread either performs that commit itself, or waits for the thread that does.
        """
        job = _Job(work)
        try:
            with self._lock:
                self._waiting.append(job)
                if self._leader is None:
                    self._leader = job
            if self._leader is not job:
                job.wake_up.acquire()
            while not job.done:
                self._lead()
        finally:
            # This must happen after an interrupt too, or the other callers would wait for ever.
            self._dequeue(job)
        if job.error is not None:
            raise job.error
        return job.result

    def _lead(self) -> None:
        """Makes one attempt to commit all the waiting jobs."""
        batch: list[_Job[Any]] = []
        hooks: list[CommitHook] = []
        try:
            transaction = self.database.write(lambda connection: self._write_batch(connection, batch, hooks))
        except _RetryBatch:
            return
        except OrchestratorError as error:
            for job in batch or self._unfinished():
                # One exception object must not be raised in several threads.
                job.error = type(error)(str(error)) if isinstance(error, StoreError) else error
                job.error.__cause__ = error.__cause__
                self._finish(job)
            return
        transaction.after_commit()
        for hook in hooks:
            try:
                hook.after_commit(transaction)
            except Exception as error:
                self._remove_failed(hook, error)
        for job in batch:
            self._finish(job)

    def _write_batch(
        self, connection: Connection, batch: list[_Job[Any]], hooks: list[CommitHook]
    ) -> Transaction:
        # The batch is chosen only now, so that it includes jobs that came during the wait for the database.
        batch[:], hooks[:] = self._unfinished(), self._hooks
        database, cache, work = self.database, self.cache, partial(self._run_jobs, batch, hooks)
        if database.generation != cache.generation:
            cache.reset(database.generation)
        transaction, _ = run_transaction(
            work, connection, cache, self.settle_ownership, database.epoch, database.write_requested_at
        )
        return transaction

    def _run_jobs(self, batch: list[_Job[Any]], hooks: list[CommitHook], transaction: Transaction) -> None:
        if not transaction.connection.is_only_writer:
            self._call_hooks(hooks, "prefetch", transaction)
        for job in batch:
            job.error, appended_before = None, transaction.appended
            try:
                job.result = job.work(transaction)
            except self.database.driver_error:
                raise
            except Exception as error:
                job.error = error
                # A refusal that has appended nothing leaves the transaction fit for the other jobs.
                if transaction.appended != appended_before or not isinstance(error, OrchestratorError):
                    self._finish(job)
                    raise _RetryBatch from error
            # A job can take long, and a lease that is granted after it must count from its end.
            transaction.runs.refresh_clock()
        self._call_hooks(hooks, "before_commit", transaction)

    def _call_hooks(
        self, hooks: list[CommitHook], method: Literal["prefetch", "before_commit"], transaction: Transaction
    ) -> None:
        for hook in hooks:
            try:
                getattr(hook, method)(transaction)
            except self.database.driver_error:
                raise
            except Exception as error:
                # After `UnreadableRelative` the run is marked as unreadable, so the hook's next try skips it.
                if not isinstance(error, UnreadableRelative):
                    self._remove_failed(hook, error)
                raise _RetryBatch from error

    def _unfinished(self) -> list[_Job[Any]]:
        with self._lock:
            return [job for job in self._waiting if not job.done]

    def _remove_failed(self, hook: CommitHook, error: Exception) -> None:
        self.detach(hook)
        hook.on_error(error)

    def _finish(self, job: _Job[Any]) -> None:
        job.done = True
        if job is not self._leader:
            job.wake_up.release()

    def _dequeue(self, job: _Job[Any]) -> None:
        """Removes a job from the commit queue.

        If the job's thread was the one that commits for the others, the next waiting thread takes over.
        """
        with self._lock:
            if job in self._waiting:
                self._waiting.remove(job)
            if self._leader is job:
                self._leader = next((each for each in self._waiting if not each.done), None)
                if self._leader is not None:
                    self._leader.wake_up.release()
        if self._leader is None:
            for hook in self._hooks:
                hook.on_idle()
