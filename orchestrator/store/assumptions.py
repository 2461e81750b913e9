"""This module describes what an optimistic transaction takes for granted, which the database then checks.

Such a transaction decides on what its process has cached, without reading first. Its connection checks the
assumptions just before the transaction's statements. On PostgreSQL both share one round trip.
"""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.store.statement_builders import Statement

# An estimate of the database's time may be this far behind it when the transaction reaches the database.
MAX_CLOCK_LAG_US = 250_000


class Stale(Exception):
    """An assumption of an optimistic transaction is false. Nothing was written, and it must decide again."""


@dataclass(slots=True)
class Assumptions:
    """`Assumptions` lists what must be true of the database for a transaction's decisions to be right."""

    # The database's change counter at which all of this was known to be true. SQLite can skip the check
    # if the counter has not moved since.
    epoch: int
    # The hash of each stream's latest event, or an empty hash for a stream that has no events. Unlike a
    # version, a hash also tells two histories apart after a failover has lost events.
    heads: dict[str, bytes] = field(default_factory=dict)
    # The streams whose locks must be free. The check takes those locks.
    locks: set[str] = field(default_factory=set)
    # The queries that must find no row, and the values of their parameters.
    empty_queries: list[Statement] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)

    def add_empty_query(self, query: Statement, **parameters: Any) -> None:
        """Assumes that a query finds no row. No two such queries may use the same name for a parameter."""
        if query not in self.empty_queries:
            self.empty_queries.append(query)
        self.parameters |= parameters
