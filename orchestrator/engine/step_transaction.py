"""This module implements `ctx.transaction`, which commits a step's own SQL together with a checkpoint."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, TypeVar

import sqlalchemy
from sqlmodel import Session

from orchestrator.backoff import Backoff
from orchestrator.clock import steady
from orchestrator.engine.cache import ProcessCache
from orchestrator.engine.loaded_runs import LoadedRuns
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import SettleOwnership, Transaction, run_transaction
from orchestrator.errors import LeaseLost, StoreError, Unreachable
from orchestrator.rules.checkpoints import StoreCheckpoint
from orchestrator.rules.state import RecordedCall, TaskState
from orchestrator.rules.tasks import holds_claim
from orchestrator.store.connection import Connection
from orchestrator.store.database import (
    BLOCKING_S,
    ENGINE_STATEMENTS_ONLY,
    LOCK_WAIT_S,
    Busy,
    Database,
    InDoubt,
    RolledBack,
    retry_while_locked,
)

T = TypeVar("T")

# Above READ COMMITTED, a transaction fails if its run gains any event meanwhile. After this many failures
# the run is locked first, so that a slow transaction can finish while other steps of the run are busy.
_UNLOCKED_TRIES = 2
# A transaction that keeps being rolled back gets at least this many tries, however long they take.
_MIN_TRIES = 10
# The key in a SQLAlchemy connection's `info` that marks the connection as used before.
_USED_BY = "orchestrator.shared_commits"


class StepClaim(Protocol):
    """A `StepClaim` identifies the claim under which a step runs. `ClaimedTask` implements this protocol."""

    stream: str
    task: TaskState
    fence: int

    @property
    def may_run_again(self) -> bool: ...


class _AlreadyCommitted(Exception):
    """An earlier try of a step's transaction has committed, although the database's reply was lost.

    The exception's argument is the checkpoint value that the try stored.
    """


class HeldByFrozen(StoreError):
    """A run is locked by a PostgreSQL backend that has stopped answering, and could not be terminated."""


def retry_unless_frozen(attempt: Callable[[], T], database: Database, *, may_run_again: bool) -> T:
    """Retries `attempt` while a step's run is locked, but gives up early if the lock's holder seems frozen.

    One frozen PostgreSQL backend can lock the runs of all of a worker's steps, and waiting for it would stall
    the whole worker. So this raises `HeldByFrozen` if the step can be retried (`may_run_again`). A backend
    counts as frozen if the lock persists after one of our connections has timed out, because such a timeout
    normally ends that connection's transaction.
    """
    busy_since = None

    def try_once() -> T:
        nonlocal busy_since
        try:
            return attempt()
        except Busy as error:
            busy_since = busy_since or steady()
            seems_frozen = (
                steady() - busy_since > BLOCKING_S and steady() - database.last_timeout_at < LOCK_WAIT_S
            )
            if seems_frozen and may_run_again:
                raise HeldByFrozen(f"{error} Its PostgreSQL backend seems to be frozen.") from error
            raise

    return retry_while_locked(try_once)


def in_session(caller: sqlalchemy.Connection, work: Callable[[Session], StoreCheckpoint]) -> StoreCheckpoint:
    """Calls the user's `work` with a session, in which `commit()` and `rollback()` end only a savepoint."""
    with Session(caller, join_transaction_mode="create_savepoint", expire_on_commit=False) as session:
        command = work(session)
        session.commit()
    return command


class StepTransactions:
    """`StepTransactions` runs the `ctx.transaction` calls of all the steps in one process.

    It has its own cache of runs, because only the thread that performs a group commit may use the main cache.
    """

    def __init__(self, database: Database, shared: ProcessCache, settle_ownership: SettleOwnership) -> None:
        self._database = database
        self._settle_ownership = settle_ownership
        self._cache = ProcessCache(
            plans=shared.plans,
            unreadable=shared.unreadable,
            logged_errors=shared.logged_errors,
            round_robin=shared.round_robin,
        )
        self._cache_lock = threading.Lock()

    def commit(
        self, claim: StepClaim, actor: str, name: str, work: Callable[[Session], StoreCheckpoint]
    ) -> Any:
        """Commits the SQL of `work` with the checkpoint that it returns, and returns the checkpoint's value.

        After a conflict or a lost connection, `work` is called again.
        """
        failures, backoff, is_in_doubt = 0, None, False
        while True:
            try:
                if is_in_doubt:
                    find = partial(self._find_checkpoint, claim, name)
                    if checkpoint := self._retry_while_locked(claim, self._database.write, find):
                        return checkpoint.value
                    is_in_doubt = False
                return self._try_commit(claim, actor, work, lock_first=failures >= _UNLOCKED_TRIES)
            except _AlreadyCommitted as committed:
                return committed.args[0]
            except (RolledBack, Unreachable) as error:
                is_in_doubt |= isinstance(error, InDoubt)
                if not (is_in_doubt or isinstance(error, RolledBack)):
                    # The error comes from the user's own code.
                    raise
                failures, backoff = failures + 1, backoff or Backoff(LOCK_WAIT_S, growth=0.05)
                if backoff.has_expired and (is_in_doubt or failures >= _MIN_TRIES):
                    raise
                backoff.pause()

    def _try_commit(
        self, claim: StepClaim, actor: str, work: Callable[[Session], StoreCheckpoint], lock_first: bool
    ) -> Any:
        """Tries once to commit the SQL of `work` together with its checkpoint.

        Unless `lock_first` is true, the run is locked and the step's claim is checked only after `work`.
        """
        with (
            ExitStack() as after_commit,
            self._database.user_transaction(claim=(claim.stream, claim.fence)) as caller,
        ):
            if lock_first:
                self._retry_while_locked(claim, self._database.join, caller, partial(self._lock_run, claim))
            command = in_session(caller, work)
            caller.execution_options(**{ENGINE_STATEMENTS_ONLY: True})
            transaction = self._retry_while_locked(
                claim, self._join, caller, partial(self._write_checkpoint, claim, command, actor)
            )
            after_commit.callback(self._cache_lock.release)
            after_commit.push(lambda failed, *_: None if failed else transaction.after_commit())
        return command.value

    def _retry_while_locked(self, claim: StepClaim, attempt: Callable[..., T], *arguments: object) -> T:
        return retry_unless_frozen(
            partial(attempt, *arguments), self._database, may_run_again=claim.may_run_again
        )

    def _join(self, caller: sqlalchemy.Connection, write: Callable[[Connection], Transaction]) -> Transaction:
        """Calls `write` in the user's transaction, and returns with the cache's lock held."""
        # The wait is bounded, because the lock's holder may be waiting for a row that the caller has locked.
        if not self._cache_lock.acquire(timeout=1):
            raise Busy("Another step's transaction has not ended.")
        try:
            if self._database.has_many_writers and caller.info.get(_USED_BY) is not self:
                # A new connection may reach a database that has lost commits, before the engine has noticed.
                self._cache.reset(self._cache.generation)
                caller.info[_USED_BY] = self
            return self._database.join(caller, write)
        except BaseException:
            self._cache_lock.release()
            raise

    def _lock_run(self, claim: StepClaim, connection: Connection) -> Stream:
        return LoadedRuns(connection, ProcessCache(self._cache.plans), epoch=0).get(claim.stream, lock=True)

    def _find_checkpoint(self, claim: StepClaim, name: str, connection: Connection) -> RecordedCall | None:
        """Returns the checkpoint if a commit whose reply was lost has stored it, and otherwise None.

        Locking the run makes this a write, so its commit waits for PostgreSQL's synchronous standbys. A
        checkpoint that it finds is then as durable as if the lost reply had arrived.
        """
        task = self._lock_run(claim, connection).state.tasks.get(claim.task.id)
        checkpoint = (task.calls or {}).get(name) if task else None
        if checkpoint is None and not (task and holds_claim(task, claim.fence)):
            raise LeaseLost(f"The claim was lost during transaction {name!r}, which has been rolled back.")
        return checkpoint

    def _write_checkpoint(
        self, claim: StepClaim, command: StoreCheckpoint, actor: str, connection: Connection
    ) -> Transaction:
        def store(transaction: Transaction) -> None:
            try:
                stream = transaction.get(claim.stream)
                if checkpoint := (stream.state.tasks[command.task].calls or {}).get(command.name):
                    raise _AlreadyCommitted(checkpoint.value)
                transaction.execute(stream, command, actor)
            except Exception:
                if not transaction.appended:
                    # The run is unchanged, so it can go back into the cache.
                    transaction.after_commit()
                raise

        if self._database.generation != self._cache.generation:
            self._cache.reset(self._database.generation)
        transaction, _ = run_transaction(store, connection, self._cache, self._settle_ownership)
        return transaction
