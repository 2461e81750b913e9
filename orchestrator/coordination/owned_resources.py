"""This module ends what a task owns when the task ends or is undone.

A task owns the auctions that it has opened, its claims on markers (keys that agents compete for), and the
calls of entities that it waits for.
"""

from collections.abc import Iterable
from functools import partial

from orchestrator.coordination.decisions import writes as decision_writes
from orchestrator.coordination.entities import writes as entity_writes
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.coordination.markers import writes as marker_writes
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import Owned
from orchestrator.rules.owned_resources import RecordOwnership, disposition_of
from orchestrator.rules.state import TaskState


def take(transaction: Transaction, origin: Origin, owned: Owned) -> None:
    """Makes the calling task the owner of an auction, a claim on a marker, or a call of an entity.

    That then ends if the task is undone. Outside a step this does nothing.
    """
    if origin.run is not None and origin.task is not None:
        transaction.execute(
            transaction.get(RUN_PREFIX + origin.run), RecordOwnership(origin.task, owned), origin.actor
        )


def settle(transaction: Transaction, stream: Stream, tasks: Iterable[TaskState], actor: str) -> None:
    """Ends the auctions, claims on markers and calls of entities that these tasks may no longer keep.

    Raises `Busy` if another transaction has locked one of those. Calling it again changes nothing.
    """
    state = stream.state
    for task in tasks:
        calls = []
        for owned in task.owned or ():
            if (action := disposition_of(state, task, owned)) == "keep":
                continue
            if owned.kind == "entity call":
                calls.append(owned.id)
            elif owned.kind == "auction":
                reason = f"Step {task.node.name!r} of run {state.id!r}, which opened it, does not go on."
                decision_writes.withdraw(transaction, owned.id, reason, actor)
            else:
                rule = (
                    marker_rules.on_task_undone
                    if action == "end"
                    else partial(marker_rules.on_task_done, now_us=transaction.now_us)
                )
                change = partial(rule, sequence=owned.sequence, holder=(state.id, task.id))
                marker_writes.change(transaction, owned.id, change, actor)
        if calls:
            reason = f"Step {task.node.name!r} of run {state.id!r}, which made this call, does not go on."
            entity_writes.cancel_calls(transaction, calls, reason, actor)
