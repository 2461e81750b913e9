"""This module lets the writes of several threads share one database transaction, and so one disk sync.

There is no writer thread and no timer. A caller that finds nobody writing becomes the leader: it runs all
the waiting jobs in one transaction, and then passes the lead on. Jobs that arrive in the meantime share the
next transaction. A job that arrives alone costs no thread switch.

A transaction is optimistic at first: it decides on cached state, and the database checks that state as it
commits. If the state was stale, the whole batch runs again, and this time locks and reads first.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from sqlalchemy.util import await_

from orchestrator import async_wrappers, current_attempt
from orchestrator.backoff import Backoff, retry
from orchestrator.engine.cache import ProcessCache
from orchestrator.engine.loaded_runs import LoadedRuns, UnreadableRelative
from orchestrator.engine.optimism import OptimismBackoff
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.step_transaction import StepTransactions
from orchestrator.engine.transaction import SettleOwnership, Transaction
from orchestrator.errors import OrchestratorError, StoreError
from orchestrator.queries.saga_plans import Plans
from orchestrator.store.assumptions import Stale
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database
from orchestrator.thread_pool import ThreadPool

T = TypeVar("T")


class CommitHook:
    """A commit hook is a set of callbacks that run in every batched write transaction of its process.

    A worker uses a hook to record results and claim tasks without a transaction of its own. The methods that
    take a transaction are called by one thread at a time, so they need no lock. However, a second transaction
    can be prepared while the first is being committed, and either can end first.
    """

    def prefetch(self, transaction: Transaction) -> None:
        """Called before a batch's writes, so that they share the hook's first read."""

    def before_commit(self, transaction: Transaction) -> None:
        """Called after a batch's writes, before the commit."""

    def after_commit(self, transaction: Transaction) -> None:
        """Called once the transaction is on disk."""

    def after_rollback(self, transaction: Transaction) -> None:
        """Called instead of `after_commit` if the transaction has failed, or may have."""

    def on_room(self) -> None:
        """Called when another commit could begin at once, and no caller is waiting for one.

        If the hook has work that came too late for the last commit, it must now ask for another commit.
        """

    def on_error(self, error: Exception) -> None:
        """Called when this hook has raised `error` and has been removed."""
        raise error


class _Job(Generic[T]):
    """A `_Job` is one caller's share of a group commit: a function to run, and then its result or error."""

    __slots__ = ("batch", "done", "error", "future", "result", "wake_up", "work")
    result: T

    def __init__(self, work: Callable[[Transaction], T], future: "asyncio.Future[None] | None") -> None:
        self.work = work
        self.done = False
        self.error: Exception | None = None
        # The batch that this job must lead, if it has been chosen to.
        self.batch: _Batch | None = None
        # An async caller awaits the future. Any other caller blocks on the lock, which is released when the
        # job is done, or when the caller must lead.
        self.future = future
        self.wake_up = threading.Lock()
        self.wake_up.acquire()


class _Batch:
    """A `_Batch` holds the jobs of one group commit, and the state of the latest attempt to commit them."""

    transaction: Transaction | None = None
    hooks: tuple[CommitHook, ...] = ()
    # The batch has the engine's `_state_lock`.
    has_state_lock = False
    # The commit has been sent, and the next batch may be prepared while this one waits for the answer.
    is_sent = False
    has_run = was_stale = False
    # When the batch first asked the database for a transaction, by the steady clock.
    asked_at = 0.0

    def __init__(self, leader: _Job[Any], *, is_led_by_pool: bool) -> None:
        self.leader = leader
        self.is_led_by_pool = is_led_by_pool
        self.jobs = [leader]


class _RetryBatch(Exception):
    """A job or a commit hook has failed halfway, so the rest of its batch must run again without it."""


class Engine:
    """The `Engine` runs a process's transactions on one database, and batches writes into group commits."""

    def __init__(self, database: Database, settle_ownership: SettleOwnership, threads: ThreadPool) -> None:
        self.database = database
        self.cache = ProcessCache()
        self.settle_ownership = settle_ownership
        self.step_transactions = StepTransactions(database, self.cache, settle_ownership)
        self.threads = threads
        self._optimism = OptimismBackoff()
        # This lock guards the three fields after it, and is held only briefly.
        self._lock = threading.Lock()
        self._waiting: list[_Job[Any]] = []
        self._batches: tuple[_Batch, ...] = ()
        self._hooks: tuple[CommitHook, ...] = ()
        # A batch holds this lock while it uses the cache and the hooks.
        self._state_lock = threading.Lock()

    @property
    def is_idle(self) -> bool:
        """Whether no commit is under way."""
        return not self._batches

    def has_room(self) -> bool:
        """Returns whether a commit could begin at once, if need be beside one that has been sent."""
        batches = self._batches
        return not batches or (len(batches) == 1 and batches[0].is_sent and self.database.has_spare_writer())

    def commit(self, work: Callable[[Transaction], T], lock_wait_s: float = LOCK_WAIT_S) -> T:
        """Runs `work` atomically in the next group commit, and returns its result once that is on disk.

        `work` may run again after a rollback, so it must have no effect outside the transaction. If it raises
        `Busy`, it is retried for up to `lock_wait_s`. The pauses are outside any transaction, so they block
        no other caller.
        """
        current_attempt.check_may_write()
        backoff = Backoff(lock_wait_s)
        if async_wrappers.is_on_event_loop():
            return retry(partial(self._await_job, work), Busy, backoff, async_wrappers.sleep)
        return retry(partial(self._run_job, work), Busy, backoff)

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
        self.commit(_do_nothing)

    def run_hooks_from_pool(self) -> None:
        """Does what `run_hooks` does, as the last act of a job of `threads`, unless there is no room now."""
        job = _Job(_do_nothing, None)
        with self._lock:
            if self._waiting or not self.has_room():
                return
            batch = job.batch = _Batch(job, is_led_by_pool=True)
            self._batches += (batch,)
        try:
            self._lead(batch)
        finally:
            self._leave(job)
        if job.error is not None:
            raise job.error

    def read(self, query: Callable[[Connection, Plans], T]) -> T:
        """Runs `query` in a read transaction, and returns its result."""
        read = partial(self.database.read, lambda connection: query(connection, self.cache.plans))
        return async_wrappers.off_event_loop(read)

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

    # Taking turns

    def _run_job(self, work: Callable[[Transaction], T]) -> T:
        """Queues `work` for the next group commit, and returns its result.

        The calling thread either performs that commit itself, or waits for the thread that does.
        """
        job = _Job(work, None)
        try:
            self._enqueue(job)
            job.wake_up.acquire()
            if job.batch is not None:
                self._lead(job.batch)
        finally:
            # This must happen after an interrupt too, or the other callers would wait for ever.
            if job.batch is not None or not job.done:
                self._leave(job)
        if job.error is not None:
            raise job.error
        return job.result

    def _await_job(self, work: Callable[[Transaction], T]) -> T:
        """Does what `_run_job` does for a caller on an event loop, which holds no thread while it waits."""
        future = asyncio.get_running_loop().create_future()
        self._enqueue(job := _Job(work, future))
        await_(future)
        if job.error is not None:
            raise job.error
        return job.result

    def _enqueue(self, job: _Job[Any]) -> None:
        with self._lock:
            self._waiting.append(job)
            leader = self._choose_leader()
        self._start_leading(leader)

    def _choose_leader(self) -> _Job[Any] | None:
        """Begins a batch for the first waiting job if there is room, and returns that job. Needs `_lock`."""
        if not (self._waiting and self.has_room()):
            return None
        leader = self._waiting.pop(0)
        leader.batch = _Batch(leader, is_led_by_pool=leader.future is not None)
        self._batches += (leader.batch,)
        if leader.future is None:
            leader.wake_up.release()
        return leader

    def _start_leading(self, leader: _Job[Any] | None) -> None:
        if leader is not None and leader.future is not None:
            try:
                self.threads.submit(partial(self._lead_for_async_caller, leader))
            except RuntimeError:
                # No thread can start, as while Python exits. Blocking the loop is better than waiting for
                # ever.
                self.threads.run_waiting_jobs()

    def _lead_for_async_caller(self, leader: _Job[Any]) -> None:
        assert leader.batch is not None
        try:
            self._lead(leader.batch)
        except Exception as error:
            if not leader.done:
                leader.error = error
                self._finish([leader], leader.batch)
        finally:
            self._leave(leader)

    def _leave(self, job: _Job[Any]) -> None:
        """Removes a job from the commit queue. If it led a batch, the next waiting job takes over."""
        with self._lock:
            if (batch := job.batch) is not None:
                self._batches = tuple(each for each in self._batches if each is not batch)
                self._waiting[:0] = [each for each in batch.jobs if not each.done and each is not job]
                job.batch = None
            elif job in self._waiting:
                self._waiting.remove(job)
            # A job whose caller has been interrupted must never be chosen to lead.
            job.done = True
        self._offer_room()

    def _offer_room(self) -> None:
        """Lets the next waiting job begin a batch, or else the hooks, if there is room for one."""
        with self._lock:
            leader = self._choose_leader()
        if leader is not None:
            self._start_leading(leader)
        elif all(batch.is_sent for batch in self._batches):
            for hook in self._hooks:
                hook.on_room()

    # Committing a batch

    def _lead(self, batch: _Batch) -> None:
        """Commits the batch and the waiting jobs, or gives each of them an error."""
        while not all(job.done for job in batch.jobs):
            try:
                self.database.write(partial(self._write_batch, batch))
            except Stale:
                self._roll_back(batch, is_stale=True)
            except _RetryBatch:
                self._roll_back(batch)
            except OrchestratorError as error:
                self._roll_back(batch)
                self._fail(batch, error)
                return
            except BaseException:
                self._roll_back(batch)
                raise
            else:
                self._complete(batch)
                return

    def _write_batch(self, batch: _Batch, connection: Connection) -> None:
        # After a lost connection, the database calls this again for the same batch.
        self._roll_back(batch)
        self._lock_state(batch)
        database, cache = self.database, self.cache
        # The batch is filled only now, so that it includes jobs that came during the wait for the database.
        self._add_waiting_jobs(batch)
        batch.hooks, batch.has_run = self._hooks, True
        batch.asked_at = batch.asked_at or database.write_requested_at
        if database.generation != cache.generation:
            cache.reset(database.generation)
        connection.is_optimistic = (
            connection.can_check_assumptions and not batch.was_stale and self._optimism.allows_next()
        )
        transaction = batch.transaction = Transaction(
            connection, cache, self.settle_ownership, database.epoch, batch.asked_at
        )
        for other in self._batches:
            if other is not batch and other.transaction is not None:
                transaction.runs.in_flight = other.transaction.runs.streams
        transaction.has_callers = len(batch.jobs) > 1 or batch.leader.work is not _do_nothing
        transaction.run(partial(self._run_jobs, batch))
        # Runs that stream have long histories, which an overlapping transaction would have to replay.
        if not (connection.has_waited or transaction.must_commit_alone or transaction.has_chunks):
            connection.on_commit_sent = partial(self._on_commit_sent, batch)

    def _run_jobs(self, batch: _Batch, transaction: Transaction) -> None:
        self._call_hooks(batch, "prefetch", transaction)
        for job in batch.jobs:
            job.error, appended_before = None, transaction.appended
            try:
                job.result = job.work(transaction)
            except (Stale, self.database.driver_error):
                raise
            except Exception as error:
                job.error = error
                # A refusal that has appended nothing leaves the transaction fit for the other jobs.
                if transaction.appended != appended_before or not isinstance(error, OrchestratorError):
                    # The error counts only if the state that led to it was current.
                    transaction.connection.check_assumptions()
                    self._finish([job], batch)
                    raise _RetryBatch from error
            # A job can take long, and a lease that is granted after it must count from its end.
            transaction.runs.refresh_clock()
        self._call_hooks(batch, "before_commit", transaction)

    def _call_hooks(
        self, batch: _Batch, method: Literal["prefetch", "before_commit"], transaction: Transaction
    ) -> None:
        for hook in batch.hooks:
            try:
                getattr(hook, method)(transaction)
            except (Stale, self.database.driver_error):
                raise
            except Exception as error:
                transaction.connection.check_assumptions()
                # After `UnreadableRelative` the run is marked as unreadable, so the hook's next try skips it.
                if not isinstance(error, UnreadableRelative):
                    self._remove_failed(hook, error)
                raise _RetryBatch from error

    def _on_commit_sent(self, batch: _Batch) -> None:
        batch.is_sent = True
        self._unlock_state(batch)
        self._offer_room()

    def _complete(self, batch: _Batch) -> None:
        """Updates the cache and the hooks after a batch's commit, and wakes its callers."""
        transaction, batch.transaction = batch.transaction, None
        assert transaction is not None
        try:
            self._lock_state(batch)
            if batch.is_led_by_pool:
                self.threads.finish_current_job()
            for other in self._batches:
                if (overlapping := other.transaction) is not None:
                    overlapping.runs.shared |= overlapping.runs.streams.keys() & transaction.runs.streams
            transaction.after_commit()
            for hook in batch.hooks:
                try:
                    hook.after_commit(transaction)
                except Exception as error:
                    self._remove_failed(hook, error)
        finally:
            self._unlock_state(batch)
            self._finish(batch.jobs, batch)

    def _roll_back(self, batch: _Batch, *, is_stale: bool = False) -> None:
        """Updates the cache and the hooks after an attempt has failed. Does nothing if none has begun."""
        try:
            if (transaction := batch.transaction) is not None:
                self._lock_state(batch)
                batch.transaction, batch.is_sent = None, False
                if is_stale:
                    batch.was_stale = True
                    self._optimism.on_stale()
                    transaction.runs.return_unchanged_to_cache()
                for hook in batch.hooks:
                    hook.after_rollback(transaction)
        finally:
            self._unlock_state(batch)

    def _fail(self, batch: _Batch, error: OrchestratorError) -> None:
        if not batch.has_run:
            self._add_waiting_jobs(batch)
        jobs = [job for job in batch.jobs if not job.done]
        for job in jobs:
            # One exception object must not be raised in several threads.
            job.error = type(error)(str(error)) if isinstance(error, StoreError) else error
            job.error.__cause__ = error.__cause__
        self._finish(jobs, batch)

    def _add_waiting_jobs(self, batch: _Batch) -> None:
        with self._lock:
            batch.jobs = [job for job in batch.jobs if not job.done] + self._waiting
            self._waiting = []

    def _finish(self, jobs: list[_Job[Any]], batch: _Batch) -> None:
        futures: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
        for job in jobs:
            job.done = True
            if job.future is not None:
                futures[job.future.get_loop()].append(job.future)
            elif job is not batch.leader:
                job.wake_up.release()
        for loop, waiting in futures.items():
            # A loop that has been closed has no caller left to wake.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(_resolve, waiting)

    def _lock_state(self, batch: _Batch) -> None:
        if not batch.has_state_lock:
            batch.has_state_lock = self._state_lock.acquire()

    def _unlock_state(self, batch: _Batch) -> None:
        if batch.has_state_lock:
            batch.has_state_lock = False
            self._state_lock.release()

    def _remove_failed(self, hook: CommitHook, error: Exception) -> None:
        self.detach(hook)
        hook.on_error(error)


def _do_nothing(transaction: Transaction) -> None:
    pass


def _resolve(futures: "list[asyncio.Future[None]]") -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
