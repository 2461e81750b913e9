"""Writes outside the group commit, in a transaction that may stay open for long, or be rolled back."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from orchestrator.engine.group_commit import Engine
from orchestrator.engine.loaded_runs import ProcessCache
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import OrchestratorError
from orchestrator.events.envelope import PLAN_PREFIX
from orchestrator.rules.graph import Graph
from orchestrator.store import caller_session, log
from orchestrator.store.connection import Connection
from orchestrator.store.database import retry_while_locked

T = TypeVar("T")

_PLAN_WAIT_S = 0.75


class ExternalTransaction:
    """The transaction is that of the caller's `session`, or without one is on a connection of its own.

    `graph` is the plan of the runs that it starts, if it starts any.
    """

    def __init__(self, engine: Engine, session: object, graph: Graph | None, actor: str) -> None:
        self._engine = engine
        self._caller = None if session is None else caller_session.connection_of(session)
        self._graph = graph
        self._actor = actor

    def commit(self, work: Callable[[Transaction], T]) -> T:
        database, run = self._engine.database, partial(self._run, work)
        if self._caller is None:
            return retry_while_locked(partial(database.write_apart, run))
        return database.join(self._caller, run)

    def commit_patiently(self, work: Callable[[Transaction], T]) -> T:
        """For work on a run that exists, which a worker may be holding."""
        return retry_while_locked(
            partial(self.commit, work),
            sleep=lambda s: caller_session.aside(self._caller, partial(time.sleep, s)),
        )

    def _run(self, work: Callable[[Transaction], T], connection: Connection) -> T:
        # Nothing that this transaction learns may be kept, since we do not see how it ends.
        shared = self._engine.memory
        memory = ProcessCache(plans=shared.plans, dealt=shared.dealt, depths=shared.depths)
        if graph := self._graph:
            memory.plans.learn(graph)
            if not connection.exclusive and self._has_plan_outside(connection, graph):
                memory.recorded_plans.add(graph.digest)
        transaction = Transaction(connection, memory, epoch=0, asked_at=0)
        if connection.exclusive and shared.undeclared:
            memory.undeclared = shared.undeclared
            transaction.declare()
        result = work(transaction)
        transaction.flush()
        return result

    def _has_plan_outside(self, connection: Connection, graph: Graph) -> bool:
        """Recorded in this transaction, it would hold up every other start of the saga until that ended.

        That is still better than waiting for a pooler's connection that only our callers can free.
        """
        digest, memory = graph.digest, self._engine.memory
        # Any commit of the engine's records the application's queues and triggers too.
        if not memory.undeclared and (
            digest in memory.recorded_plans or log.of_stream(connection, PLAN_PREFIX + digest)
        ):
            return True
        recorded = threading.Event()

        def record() -> None:
            with suppress(OrchestratorError):
                self._engine.commit(partial(Transaction.record_plan, graph=graph, actor=self._actor))
                recorded.set()

        threading.Thread(target=record, name="orchestrator-plan", daemon=True).start()
        return caller_session.aside(self._caller, partial(recorded.wait, _PLAN_WAIT_S))
