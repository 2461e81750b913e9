"""What an outside agent does, one transaction each: claim a task, renew the claim, report on it."""

from orchestrator.durations import micros
from orchestrator.engine import claims, roster
from orchestrator.engine.coordination import topics
from orchestrator.engine.sweeping import sweep
from orchestrator.engine.taking import Claimant, Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost
from orchestrator.rules.basics import holds, lease_lost, must_stop
from orchestrator.rules.commands import Complete, Expire, Report
from orchestrator.store import leases
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import Heartbeat

# An agent is told that there is nothing once rivals have held all the ready tasks for this long.
CLAIM_PATIENCE_S = 0.5


def claim_one(transaction: Transaction, claimant: Claimant, heartbeat: Heartbeat) -> Grant | None:
    roster.beat_for_agent(transaction, heartbeat, claimant.lease_s)
    # Not by the clock after it, which on a server moves on during a sweep.
    while transaction.now_us == sweep(transaction, claimant):
        transaction.unload()
    grants = claims.claim(transaction, claimant, 1)
    if not grants and transaction.contended:
        raise Busy("Other transactions hold the tasks that are ready.")
    return grants[0] if grants else None


def renew(
    transaction: Transaction, grant: Grant, claimant: Claimant, heartbeat: Heartbeat
) -> bool | LeaseLost:
    """Whether the holder is asked to stop. A loss is returned, not raised, so that it is committed."""
    stream = transaction.get(grant.stream)
    roster.beat_for_agent(transaction, heartbeat, claimant.lease_s)
    deadline_us = transaction.now_us + micros(claimant.lease_s)
    # A renewal does not outlast a timeout or an undo's grace period.
    transaction.execute(stream, Expire(grant.task.id, grant.fence, deadline_us), claimant.name)
    task = stream.state.tasks[grant.task.id]
    if not holds(task, grant.fence):
        return lease_lost(stream.state, task, grant.fence)
    leases.renew(transaction.connection, [(grant.stream, grant.fence, deadline_us, None)], transaction.now_us)
    return must_stop(stream.state, task)


def report(transaction: Transaction, grant: Grant, command: Report, actor: str) -> LeaseLost | None:
    """The refusal of a late result is returned, not raised, so that the result is kept."""
    stream = transaction.get(grant.stream)
    if isinstance(command, Complete):
        topics.check_expected(transaction, stream, command)
    transaction.execute(stream, command, actor)
    if isinstance(command, Complete) and stream.state.ended_claims[grant.fence] == "late":
        return lease_lost(stream.state, stream.state.tasks[command.task], grant.fence)
    return None
