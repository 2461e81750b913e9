"""Ends the auctions and marker claims of a task with it: in the same commit, unless another holds them."""

from collections.abc import Iterable
from functools import partial

from orchestrator.coordination.decisions import writes as decision_writes
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.coordination.markers import writes as marker_writes
from orchestrator.engine.cache import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import Owned
from orchestrator.rules.commands import RecordOwnership
from orchestrator.rules.ownership import fate
from orchestrator.rules.state import TaskState


def take(transaction: Transaction, origin: Origin, owned: Owned) -> None:
    """Outside a step, nobody owns it."""
    if origin.run is not None and origin.task is not None:
        transaction.execute(
            transaction.get(RUN_PREFIX + origin.run), RecordOwnership(origin.task, owned), origin.actor
        )


def settle(transaction: Transaction, stream: Stream, tasks: Iterable[TaskState], actor: str) -> None:
    """Doing it again changes nothing. It may raise `Busy`."""
    state = stream.state
    for task in tasks:
        for owned in task.owned or ():
            if (its_fate := fate(state, task, owned)) == "keep":
                continue
            if owned.kind == "auction":
                why = f"Step {task.node.name!r} of run {state.id!r}, which opened it, does not go on."
                decision_writes.withdraw(transaction, owned.id, why, actor)
            else:
                rule = (
                    marker_rules.end
                    if its_fate == "end"
                    else partial(marker_rules.let_go, now_us=transaction.now_us)
                )
                own = partial(rule, sequence=owned.sequence, holder=(state.id, task.id))
                marker_writes.change(transaction, owned.id, own, actor)
