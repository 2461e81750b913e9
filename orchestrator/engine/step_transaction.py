"""A step's own writes and its checkpoint, in one commit."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import sqlalchemy
from sqlmodel import Session

from orchestrator.backoff import Backoff
from orchestrator.clock import steady
from orchestrator.engine.cache import Stream
from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.engine.loaded_runs import ProcessCache
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost, StoreError, Unreachable
from orchestrator.rules.commands import StoreCheckpoint
from orchestrator.rules.common import holds
from orchestrator.rules.state import Memo
from orchestrator.store.connection import Connection
from orchestrator.store.database import (
    BLOCKING_S,
    LOCK_WAIT_S,
    OWN_STATEMENTS,
    Busy,
    Database,
    InDoubt,
    RolledBack,
    retry_while_locked,
)

T = TypeVar("T")

# Above READ COMMITTED, any event that the run gains during a transaction fails it. So that a slow one ends
# beside busy steps, later tries lock the run before they begin.
_UNLOCKED_TRIES = 2
_LEAST_TRIES = 10
_SEEN = "orchestrator.shared_commits"


class _AlreadyCommitted(Exception):
    """An earlier try committed, though its answer was lost. Holds the value that it stored."""


class HeldByFrozen(StoreError):
    """A run is locked by a server process that has stopped answering, and could not be ended."""


def unless_frozen(attempt: Callable[[], T], database: Database, *, may_run_again: bool) -> T:
    """Waits for a step's run to be unlocked, but not for a frozen process if the step may run again.

    Such a process may hold the runs of all of a worker's steps, which would then keep every slot. It is
    suspected when a lock outlasts a silence, since our silent transactions are ended at once otherwise.
    """
    busy_since = None

    def once() -> T:
        nonlocal busy_since
        try:
            return attempt()
        except Busy as error:
            busy_since = busy_since or steady()
            is_suspect = steady() - busy_since > BLOCKING_S and steady() - database.silent_at < LOCK_WAIT_S
            if is_suspect and may_run_again:
                raise HeldByFrozen(f"{error} Its server process seems to be frozen.") from error
            raise

    return retry_while_locked(once)


def in_session(caller: sqlalchemy.Connection, work: Callable[[Session], StoreCheckpoint]) -> StoreCheckpoint:
    """A `commit()` or `rollback()` in the user's code ends only a savepoint."""
    with Session(caller, join_transaction_mode="create_savepoint", expire_on_commit=False) as session:
        command = work(session)
        session.commit()
    return command


class StepTransactions:
    """It has a memory of its own, since the group commit's belongs to whoever leads that."""

    def __init__(self, database: Database, memory: ProcessCache) -> None:
        self._database = database
        self._memory = ProcessCache(
            plans=memory.plans, unreadable=memory.unreadable, said=memory.said, dealt=memory.dealt
        )
        self._lock = threading.Lock()
        self._epoch = 0

    def commit(
        self, grant: ClaimedTask, actor: str, name: str, work: Callable[[Session], StoreCheckpoint]
    ) -> Any:
        """Gives the stored value. After a conflict or a lost connection, `work` is called again."""
        failed, backoff, is_in_doubt = 0, None, False
        while True:
            try:
                if is_in_doubt:
                    if memo := self._retry_while_locked(
                        grant, self._database.write, partial(self._stored, grant, name)
                    ):
                        return memo.value
                    is_in_doubt = False
                return self._try(grant, actor, work, locks_first=failed >= _UNLOCKED_TRIES)
            except _AlreadyCommitted as repeated:
                return repeated.args[0]
            except (RolledBack, Unreachable) as error:
                is_in_doubt |= isinstance(error, InDoubt)
                if not (is_in_doubt or isinstance(error, RolledBack)):
                    # The user's own code has raised it.
                    raise
                failed, backoff = failed + 1, backoff or Backoff(LOCK_WAIT_S, growth=0.05)
                if backoff.has_expired and (is_in_doubt or failed >= _LEAST_TRIES):
                    raise
                backoff.pause()

    def _try(
        self, grant: ClaimedTask, actor: str, work: Callable[[Session], StoreCheckpoint], locks_first: bool
    ) -> Any:
        """As a rule the run is locked, and the claim checked, only once `work` is done."""
        claim = grant.stream, grant.fence
        with ExitStack() as after_commit, self._database.lend(claim=claim) as caller:
            if locks_first:
                self._retry_while_locked(grant, self._database.join, caller, partial(self._lock_run, grant))
            command = in_session(caller, work)
            caller.execution_options(**{OWN_STATEMENTS: True})
            transaction = self._retry_while_locked(
                grant, self._join, caller, partial(self._record, grant, command, actor)
            )
            after_commit.callback(self._lock.release)
            after_commit.push(lambda failed, *_: None if failed else transaction.committed())
        return command.value

    def _retry_while_locked(self, grant: ClaimedTask, attempt: Callable[..., T], *arguments: object) -> T:
        return unless_frozen(partial(attempt, *arguments), self._database, may_run_again=grant.may_run_again)

    def _join(
        self, caller: sqlalchemy.Connection, record: Callable[[Connection], Transaction]
    ) -> Transaction:
        """On return, our lock is held. Its holder's commit may be waiting for a row of the caller's."""
        if not self._lock.acquire(timeout=1):
            raise Busy("Another step's transaction has not ended.")
        try:
            if self._database.has_many_writers and caller.info.get(_SEEN) is not self:
                # A new connection may be to a server that has lost commits, before the group commit knows.
                self._memory.begin_generation(self._memory.generation)
                caller.info[_SEEN] = self
            return self._database.join(caller, record)
        except BaseException:
            self._lock.release()
            raise

    def _lock_run(self, grant: ClaimedTask, connection: Connection) -> Stream:
        return Transaction(connection, ProcessCache(plans=self._memory.plans), epoch=0, asked_at=0).get(
            grant.stream
        )

    def _stored(self, grant: ClaimedTask, name: str, connection: Connection) -> Memo | None:
        """Finds what a transaction in doubt has stored. Our lock's commit waits for the standbys."""
        task = self._lock_run(grant, connection).state.tasks.get(grant.task.id)
        memo = (task.memos or {}).get(name) if task else None
        if memo is None and not (task and holds(task, grant.fence)):
            raise LeaseLost(f"The claim was lost during transaction {name!r}, which has been rolled back.")
        return memo

    def _record(
        self, grant: ClaimedTask, command: StoreCheckpoint, actor: str, connection: Connection
    ) -> Transaction:
        if self._database.generation != self._memory.generation:
            self._memory.begin_generation(self._database.generation)
        # Never the same twice, so that what is remembered is always brought up to date.
        self._epoch += 1
        transaction = Transaction(connection, self._memory, self._epoch, asked_at=0)
        try:
            stream = transaction.get(grant.stream)
            if memo := (stream.state.tasks[command.task].memos or {}).get(command.name):
                raise _AlreadyCommitted(memo.value)
            transaction.execute(stream, command, actor)
        except Exception:
            if not transaction.appended:
                transaction.committed()
            raise
        transaction.flush()
        return transaction
