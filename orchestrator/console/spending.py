"""This module builds the JSON for what a run has spent, for the console's page about that run."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from orchestrator.app.server_operations import RunAtVersion
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import Record
from orchestrator.events.types import Amounts, DescendantSpent, Spent

# Sums are rounded to this many decimal places, so that 0.1 and 0.2 make 0.3.
_PLACES = 9


def spending_data(run: RunAtVersion) -> dict[str, Any]:
    """Returns what the run's tree has spent, the part of that which is the run's `own`, and its budget.

    `root` is set if the budget of a run above this one limits it too.
    """
    state = run.state
    return {
        "spent": state.spent,
        "own": sum_spending(run.records[: state.version], "Spent"),
        "budget": state.budget or {},
        "root": state.lineage.root if state.lineage and state.lineage.has_budget else None,
    }


def sum_spending(records: Iterable[Record], *types: str) -> Amounts:
    """Adds up what the events of these types have spent."""
    sums = defaultdict[str, int | float](int)
    for event in (decode(each) for each in records if each.type in types):
        if isinstance(event, DescendantSpent) or (isinstance(event, Spent) and not event.refused):
            for name, amount in event.amounts.items():
                sums[name] += amount
    return {name: round(amount, _PLACES) for name, amount in sums.items()}
