"""Finds a recorded plan by its hash."""

import threading
from collections.abc import Callable
from functools import partial

from orchestrator.events.catalog import Unreadable, decode
from orchestrator.events.envelope import PLAN_PREFIX
from orchestrator.events.types import PlanRecorded
from orchestrator.rules.graph import Graph
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database

_MAX_CACHED_STEPS = 20_000

# From a plan's hash to its graph.
Graphs = Callable[[str], Graph]


class Plans:
    """A plan never changes, so what is cached is never stale."""

    def __init__(self) -> None:
        # Each with the reason, if there is one, why this release must not decide by it.
        self._graphs: dict[str, tuple[Graph, str | None]] = {}
        self._steps = 0
        self._lock = threading.Lock()

    def graph(self, connection: Connection, digest: str) -> Graph:
        return (self._graphs.get(digest) or self._read(connection, digest))[0]

    def whole_graph(self, connection: Connection, digest: str) -> Graph:
        """For deciding: a plan with a policy from a later release is refused, not followed in part."""
        graph, fault = self._graphs.get(digest) or self._read(connection, digest)
        if fault is not None:
            raise Unreadable(fault)
        return graph

    def through(self, connection: Connection) -> Graphs:
        return partial(self.whole_graph, connection)

    def apart(self, database: Database) -> Graphs:
        """For use outside any read."""
        return lambda digest: (
            known[0]
            if (known := self._graphs.get(digest)) and known[1] is None
            else database.read(partial(self.whole_graph, digest=digest))
        )

    def learn(self, graph: Graph, fault: str | None = None) -> None:
        with self._lock:
            if graph.digest not in self._graphs:
                if self._steps + len(graph.nodes) > _MAX_CACHED_STEPS:
                    self._graphs, self._steps = {}, 0
                self._graphs[graph.digest] = graph, fault
                self._steps += len(graph.nodes)

    def _read(self, connection: Connection, digest: str) -> tuple[Graph, str | None]:
        records, fault = log.of_stream(connection, PLAN_PREFIX + digest), None
        try:
            event = decode(records[0], whole=True) if records else None
        except Unreadable as error:
            event, fault = decode(records[0]), str(error)
        if not isinstance(event, PlanRecorded):
            raise Unreadable(f"Plan {digest} is missing from the log. Restore the database from a backup.")
        self.learn(graph := Graph(event.plan, digest), fault)
        return graph, fault
