"""This module writes events in a separate transaction, which may stay open long or be rolled back.

Such a write cannot join the group commit, the transaction that the process's other writes share.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from orchestrator import current_attempt
from orchestrator.engine.cache import ProcessCache
from orchestrator.engine.group_commit import Engine
from orchestrator.engine.transaction import Transaction, run_transaction
from orchestrator.errors import OrchestratorError
from orchestrator.events.envelope import PLAN_PREFIX
from orchestrator.rules.graph import Graph
from orchestrator.store import log, orm_session
from orchestrator.store.connection import Connection
from orchestrator.store.database import retry_while_locked

T = TypeVar("T")

_PLAN_WAIT_S = 0.75


class ExternalTransaction:
    """An `ExternalTransaction` writes events inside the database transaction of the caller's `session`.

    Without a session, it commits on a connection of its own. `graph` is the plan of the runs that it will
    start, if it starts any.
    """

    def __init__(self, engine: Engine, session: object, graph: Graph | None, actor: str) -> None:
        self._engine = engine
        self._caller = None if session is None else orm_session.connection_of(session)
        self._graph = graph
        self._actor = actor

    def commit(self, work: Callable[[Transaction], T]) -> T:
        """Runs `work` and writes its events. With a session, they are committed when the caller commits."""
        current_attempt.check_may_write()
        database, run = self._engine.database, partial(self._run, work)
        if self._caller is None:
            return retry_while_locked(partial(database.write_separately, run))
        return database.join(self._caller, run)

    def commit_when_unlocked(self, work: Callable[[Transaction], T]) -> T:
        """Does what `commit` does, and retries while a worker has locked a run that `work` needs."""
        return retry_while_locked(
            partial(self.commit, work),
            sleep=lambda seconds: orm_session.run_off_event_loop(self._caller, partial(time.sleep, seconds)),
        )

    def _run(self, work: Callable[[Transaction], T], connection: Connection) -> T:
        # We never learn whether this transaction commits, so it gets a cache that is thrown away.
        shared, has_many_writers = self._engine.cache, self._engine.database.has_many_writers
        cache = ProcessCache(plans=shared.plans, round_robin=shared.round_robin, depths=shared.depths)
        if graph := self._graph:
            cache.plans.remember(graph)
            if has_many_writers and self._record_plan_separately(connection, graph):
                cache.recorded_plans.add(graph.digest)
        if not has_many_writers:
            cache.pending_declarations = shared.pending_declarations
        _, result = run_transaction(work, connection, cache, self._engine.settle_ownership)
        return result

    def _record_plan_separately(self, connection: Connection, graph: Graph) -> bool:
        """Stores the saga's definition in a separate commit, and returns whether that ended before a timeout.

        Recording the plan in the caller's transaction would block every other start of the saga until that
        transaction ended. That is still the fallback, because the separate commit may be waiting for a pooled
        connection that only the caller can free.
        """
        digest, cache = graph.digest, self._engine.cache
        # The commit is also needed while the application's queues and triggers are not recorded yet.
        if not cache.pending_declarations and (
            digest in cache.recorded_plans or log.of_stream(connection, PLAN_PREFIX + digest)
        ):
            return True
        recorded = threading.Event()

        def record() -> None:
            with suppress(OrchestratorError):
                self._engine.commit(partial(Transaction.record_plan, graph=graph, actor=self._actor))
                recorded.set()

        threading.Thread(target=record, name="orchestrator-plan", daemon=True).start()
        return orm_session.run_off_event_loop(self._caller, partial(recorded.wait, _PLAN_WAIT_S))
