"""This module reads saga plans (their steps and settings, as data) from the log by hash, and caches them."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from orchestrator.events.decoding import Unreadable, decode
from orchestrator.events.envelope import PLAN_PREFIX
from orchestrator.events.types import PlanRecorded
from orchestrator.rules.graph import Graph
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.database import Database

_MAX_CACHED_STEPS = 20_000

# Returns the graph of the plan with this hash.
Graphs = Callable[[str], Graph]


class Plans:
    """`Plans` caches the step graphs of recorded saga plans. A plan never changes, so none goes stale."""

    def __init__(self) -> None:
        # Each graph by its hash, with the reason why this release must not execute it, if there is one.
        self._graphs: dict[str, tuple[Graph, str | None]] = {}
        self._steps = 0
        self._lock = threading.Lock()

    def graph(self, connection: Connection, digest: str) -> Graph:
        """Returns a saga's step graph for display. Settings that only a later release knows are ignored."""
        graph, _ = self._graphs.get(digest) or self._read(connection, digest)
        return graph

    def executable_graph(self, connection: Connection, digest: str) -> Graph:
        """Returns a saga's step graph for running it. Raises `Unreadable` if it needs a later release."""
        graph, problem = self._graphs.get(digest) or self._read(connection, digest)
        if problem is not None:
            raise Unreadable(problem)
        return graph

    def lookup_with_connection(self, connection: Connection) -> Graphs:
        """Returns a function that finds a saga's step graph by hash. A cache miss reads on `connection`."""
        return partial(self.executable_graph, connection)

    def cached(self, digest: str) -> Graph:
        """Returns a saga's step graph for running it, or raises `Unreadable` if that would take a read."""
        graph, problem = self._graphs.get(digest) or (None, None)
        if graph is None or problem is not None:
            raise Unreadable(problem or f"Plan {digest} has not been read yet.")
        return graph

    def lookup_with_database(self, database: Database) -> Graphs:
        """Returns a function that finds a saga's step graph by hash. A cache miss opens its own read."""

        def lookup(digest: str) -> Graph:
            with suppress(Unreadable):
                return self.cached(digest)
            return database.read(partial(self.executable_graph, digest=digest))

        return lookup

    def remember(self, graph: Graph, problem: str | None = None) -> None:
        """Caches a saga's step graph. A full cache is emptied first."""
        with self._lock:
            if graph.digest not in self._graphs:
                if self._steps + len(graph.nodes) > _MAX_CACHED_STEPS:
                    self._graphs, self._steps = {}, 0
                self._graphs[graph.digest] = graph, problem
                self._steps += len(graph.nodes)

    def _read(self, connection: Connection, digest: str) -> tuple[Graph, str | None]:
        records, problem = log.of_stream(connection, PLAN_PREFIX + digest), None
        try:
            event = decode(records[0], whole=True) if records else None
        except Unreadable as error:
            event, problem = decode(records[0]), str(error)
        if not isinstance(event, PlanRecorded):
            raise Unreadable(f"Plan {digest} is missing from the log. Restore the database from a backup.")
        self.remember(graph := Graph(event.plan, digest), problem)
        return graph, problem
