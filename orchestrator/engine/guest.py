"""Starts runs inside a caller's own transaction, which may yet be rolled back, or stay open for long."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from orchestrator.engine.engine import Engine
from orchestrator.engine.transaction import Memory, Transaction
from orchestrator.rules.graph import Graph
from orchestrator.store import sessions
from orchestrator.store.connection import Connection

T = TypeVar("T")


class Guest:
    def __init__(self, engine: Engine, session: object, graph: Graph, actor: str) -> None:
        self._engine = engine
        self._caller = sessions.connection_of(session)
        self._graph = graph
        self._actor = actor

    def commit(self, work: Callable[[Transaction], T]) -> T:
        """Like `Engine.commit`, but it is the caller who commits."""
        return self._engine.database.join(self._caller, partial(self._run, work))

    def _run(self, work: Callable[[Transaction], T], connection: Connection) -> T:
        # Nothing that this transaction learns may be kept, since we do not see how it ends.
        memory = Memory(plans=self._engine.memory.plans)
        if not connection.exclusive:
            self._record_plan_apart()
            memory.recorded_plans.add(self._graph.digest)
        transaction = Transaction(connection, memory, epoch=0, asked_at=0)
        result = work(transaction)
        transaction.flush()
        return result

    def _record_plan_apart(self) -> None:
        """In the caller's transaction, it would hold up every other start of this saga until that ended."""
        if self._graph.digest not in self._engine.memory.recorded_plans:
            record = partial(Transaction.record_plan, graph=self._graph, actor=self._actor)
            sessions.aside(self._caller, partial(self._engine.commit, record))
