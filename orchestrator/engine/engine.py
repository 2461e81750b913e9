"""Group commit: jobs that arrive while one transaction is on its way to disk share the next.

There is no writer thread. A caller that finds nobody writing leads: it runs every waiting job in one
transaction, then hands the lead on. So a job that is alone pays for no thread switch.
"""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from orchestrator.engine.transaction import Memory, Transaction
from orchestrator.errors import OrchestratorError, StoreError
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database

T = TypeVar("T")
Listener = Callable[[Transaction], None]


class _Job(Generic[T]):
    __slots__ = ("done", "error", "last", "result", "turn", "work")
    result: T

    def __init__(self, work: Callable[[Transaction], T], last: bool) -> None:
        self.work = work
        self.last = last
        self.done = False
        self.error: Exception | None = None
        # Released when the job is done, or when it is its caller's turn to lead.
        self.turn = threading.Lock()
        self.turn.acquire()


class _Spoiled(Exception):
    """A job failed after it had changed something, so the others must run again without it."""


class Engine:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.memory = Memory()
        self._lock = threading.Lock()
        self._waiting: list[_Job[Any]] = []
        self._leader: _Job[Any] | None = None
        self._listeners: tuple[Listener, ...] = ()

    def commit(self, work: Callable[[Transaction], T], *, last: bool = False) -> T:
        """Run `work` in a transaction, whole or not at all, and return once that is on disk.

        It may be run again after a rollback, so it must have no effect outside the transaction. A `last`
        job comes after the others in its batch, and so can claim what they enqueued.
        """
        job = _Job(work, last)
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

    def listen(self, listener: Listener) -> None:
        """Called after each commit of this process that appended events. It must be quick."""
        with self._lock:
            self._listeners += (listener,)

    def unlisten(self, listener: Listener) -> None:
        with self._lock:
            self._listeners = tuple(each for each in self._listeners if each != listener)

    def _lead(self) -> None:
        batch: list[_Job[Any]] = []
        try:
            transaction = self.database.write(lambda connection: self._run(connection, batch))
        except _Spoiled:
            return
        except OrchestratorError as error:
            for job in batch or self._snapshot():
                job.error = StoreError(str(error)) if type(error) is StoreError else error
                job.error.__cause__ = error.__cause__
                self._finish(job)
            return
        transaction.committed()
        if transaction.appended:
            for listener in self._listeners:
                listener(transaction)
        for job in batch:
            self._finish(job)

    def _run(self, connection: Connection, batch: list[_Job[Any]]) -> Transaction:
        # Taken only now, so that jobs which came while we waited for the file's lock join in.
        batch += self._snapshot()
        transaction = Transaction(connection, self.memory, self.database.epoch)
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
                    raise _Spoiled from error
        transaction.flush()
        return transaction

    def _snapshot(self) -> list[_Job[Any]]:
        with self._lock:
            jobs = [job for job in self._waiting if not job.done]
        return sorted(jobs, key=lambda job: job.last) if len(jobs) > 1 else jobs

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
