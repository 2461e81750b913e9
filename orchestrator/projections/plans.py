"""Finds a recorded plan by its hash."""

import threading

from orchestrator.events.envelope import PLAN_PREFIX
from orchestrator.events.types import PlanRecorded
from orchestrator.events.upcasting import Unreadable, decode
from orchestrator.rules.graph import Graph
from orchestrator.store import log
from orchestrator.store.connection import Connection

_MAX_CACHED_STEPS = 20_000


class Plans:
    """A plan never changes, so what is cached is never stale."""

    def __init__(self) -> None:
        self._graphs: dict[str, Graph] = {}
        self._steps = 0
        self._understood: set[str] = set()
        self._lock = threading.Lock()

    def whole_graph(self, connection: Connection, digest: str) -> Graph:
        """For deciding: a plan with a policy from a later release is refused, not followed in part."""
        graph = self.graph(connection, digest)
        if digest not in self._understood:
            decode(log.of_stream(connection, PLAN_PREFIX + digest)[0], whole=True)
            self._understood.add(digest)
        return graph

    def graph(self, connection: Connection, digest: str) -> Graph:
        graph = self._graphs.get(digest)
        if graph is None:
            records = log.of_stream(connection, PLAN_PREFIX + digest)
            event = decode(records[0]) if records else None
            if not isinstance(event, PlanRecorded):
                raise Unreadable(
                    f"Plan {digest} is missing from the log. Restore the database from a backup."
                )
            graph = Graph(event.plan, digest)
            with self._lock:
                if self._steps + len(graph.nodes) > _MAX_CACHED_STEPS:
                    self._graphs, self._steps, self._understood = {}, 0, set()
                self._graphs[digest] = graph
                self._steps += len(graph.nodes)
        return graph
