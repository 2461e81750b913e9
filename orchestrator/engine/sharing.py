"""A step's own writes and its checkpoint, in one commit."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import sqlalchemy
from sqlmodel import Session

from orchestrator.clock import steady
from orchestrator.engine.holdings import Memory
from orchestrator.engine.patience import next_pause_s, patiently
from orchestrator.engine.taking import Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.rules.commands import Checkpoint
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S, Busy, Database, RolledBack

# Above READ COMMITTED, any event that the run gains during a transaction fails it. So that a slow one ends
# beside busy steps, later tries lock the run before they begin.
_UNLOCKED_TRIES = 2
_LEAST_TRIES = 10


class _Repeated(Exception):
    """An earlier try committed, though its answer was lost. Holds the value that it stored."""


def in_session(caller: sqlalchemy.Connection, work: Callable[[Session], Checkpoint]) -> Checkpoint:
    """A `commit()` or `rollback()` in the user's code ends only a savepoint."""
    with Session(caller, join_transaction_mode="create_savepoint", expire_on_commit=False) as session:
        command = work(session)
        session.commit()
    return command


class SharedCommits:
    """It has a memory of its own, since the group commit's belongs to whoever leads that."""

    def __init__(self, database: Database, memory: Memory) -> None:
        self._database = database
        self._memory = Memory(
            plans=memory.plans, unreadable=memory.unreadable, said=memory.said, dealt=memory.dealt
        )
        self._lock = threading.Lock()
        self._epoch = 0

    def commit(self, grant: Grant, actor: str, work: Callable[[Session], Checkpoint]) -> Any:
        """Gives the stored value. After a serialization failure or a deadlock, `work` is called again."""
        began, failed = steady(), 0
        while True:
            try:
                return self._try(grant, actor, work, locks_first=failed >= _UNLOCKED_TRIES)
            except RolledBack:
                failed, waited_s = failed + 1, steady() - began
                if failed >= _LEAST_TRIES and waited_s > LOCK_WAIT_S:
                    raise
            time.sleep(next_pause_s(waited_s / 10))

    def _try(self, grant: Grant, actor: str, work: Callable[[Session], Checkpoint], locks_first: bool) -> Any:
        """As a rule the run is locked, and the claim checked, only once `work` is done."""
        try:
            with (
                ExitStack() as after_commit,
                self._database.lend(claim=(grant.stream, grant.fence)) as caller,
            ):
                if locks_first:
                    patiently(partial(self._database.join, caller, partial(self._lock_run, grant)))
                command = in_session(caller, work)
                transaction = patiently(
                    partial(self._join, caller, partial(self._record, grant, command, actor))
                )
                after_commit.callback(self._lock.release)
                after_commit.push(lambda failed, *_: None if failed else transaction.committed())
        except _Repeated as repeated:
            return repeated.args[0]
        return command.value

    def _join(
        self, caller: sqlalchemy.Connection, record: Callable[[Connection], Transaction]
    ) -> Transaction:
        """On return, our lock is held. Its holder's commit may be waiting for a row of the caller's."""
        if not self._lock.acquire(timeout=1):
            raise Busy("Another step's transaction has not ended.")
        try:
            return self._database.join(caller, record)
        except BaseException:
            self._lock.release()
            raise

    def _lock_run(self, grant: Grant, connection: Connection) -> None:
        Transaction(connection, Memory(plans=self._memory.plans), epoch=0, asked_at=0).get(grant.stream)

    def _record(self, grant: Grant, command: Checkpoint, actor: str, connection: Connection) -> Transaction:
        if self._database.generation != self._memory.generation:
            self._memory.begin_generation(self._database.generation)
        # Never the same twice, so that what is remembered is always brought up to date.
        self._epoch += 1
        transaction = Transaction(connection, self._memory, self._epoch, asked_at=0)
        try:
            stream = transaction.get(grant.stream)
            if memo := (stream.state.tasks[command.task].memos or {}).get(command.name):
                raise _Repeated(memo.value)
            transaction.execute(stream, command, actor)
        except Exception:
            if not transaction.appended:
                transaction.committed()
            raise
        transaction.flush()
        return transaction
