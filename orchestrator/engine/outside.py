"""What an outside agent does, one transaction each: claim a task, renew the claim, report on it."""

from dataclasses import replace
from typing import NamedTuple

from orchestrator.durations import micros
from orchestrator.engine import claims, roster
from orchestrator.engine.coordination import topics
from orchestrator.engine.streams import Stream
from orchestrator.engine.sweeping import sweep
from orchestrator.engine.taking import Claimant, Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost
from orchestrator.rules.basics import holds, lease_lost, must_stop
from orchestrator.rules.commands import Complete, Expire, Report
from orchestrator.rules.state import RunState
from orchestrator.store import leases
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import Heartbeat

# An agent is told that there is nothing once rivals have held all the ready tasks for this long.
CLAIM_PATIENCE_S = 0.5


class Won(NamedTuple):
    """`version` and `at_us` are those of the TaskClaimed."""

    grant: Grant
    stream: Stream
    version: int
    at_us: int


def claim_one(transaction: Transaction, claimant: Claimant, heartbeat: Heartbeat) -> Won | None:
    roster.beat_for_agent(transaction, heartbeat, claimant.lease_s, claimant.actor)
    # Not by the clock after it, which on a server moves on during a sweep.
    while transaction.now_us == sweep(transaction, claimant):
        transaction.unload()
    grants = claims.claim(transaction, claimant, 1)
    if not grants and transaction.contended:
        raise Busy("Other transactions hold the tasks that are ready.")
    for grant in grants:
        return Won(grant, transaction.get(grant.stream), grant.task.version, grant.task.since_us)
    return None


def renew(
    transaction: Transaction, stream_id: str, claim: Expire, heartbeat: Heartbeat, lease_s: float, actor: str
) -> bool | LeaseLost:
    """Whether the holder is asked to stop. A loss is returned, not raised, so that it is committed."""
    stream = transaction.get(stream_id)
    roster.beat_for_agent(transaction, heartbeat, lease_s, actor)
    deadline_us = transaction.now_us + micros(lease_s)
    # A renewal does not outlast a timeout or an undo's grace period.
    transaction.execute(stream, replace(claim, renewed_us=deadline_us), actor)
    task = stream.state.tasks[claim.task]
    if not holds(task, claim.fence):
        return lease_lost(stream.state, task, claim.fence)
    leases.renew(transaction.connection, [(stream_id, claim.fence, deadline_us, None)], transaction.now_us)
    return must_stop(stream.state, task)


def report(
    transaction: Transaction, stream_id: str, command: Report, actor: str
) -> tuple[RunState, bool, LeaseLost | None]:
    """Also whether it was news. A late report's refusal is returned, so that the report is kept."""
    stream = transaction.get(stream_id)
    state, before = stream.state, stream.state.version
    if isinstance(command, Complete):
        topics.check_expected(transaction, stream, command)
    transaction.execute(stream, command, actor)
    is_late = state.ended_claims[command.fence] in ("late", "ended_late")
    refusal = lease_lost(state, state.tasks[command.task], command.fence) if is_late else None
    return state, state.version > before, refusal
