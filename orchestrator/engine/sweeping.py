"""Fires the timers: delays, waits, timeouts, leases, schedules and heartbeats. Any worker or agent may."""

from orchestrator.engine import roster, schedules
from orchestrator.engine.taking import Claimant
from orchestrator.engine.transaction import Transaction
from orchestrator.projections import timers
from orchestrator.rules.commands import Expire

# How soon a timer is looked at again, if another transaction held its stream.
_RETRY_US = 20_000


def sweep(transaction: Transaction, claimant: Claimant) -> int | None:
    """Fire a batch. Returns when to sweep again: now, if there are more."""
    connection, now_us, avoid = transaction.connection, transaction.now_us, transaction.memory.unreadable
    due, actor, held = timers.due(connection, now_us, avoid), claimant.name, False
    if claimant.plans is not None:
        for (stream_id,) in due.schedules:
            held |= not schedules.fire(transaction, stream_id, claimant.plans, actor)
    for (worker,) in due.silent_workers:
        held |= not roster.bury(transaction, worker, actor)
    transaction.load([stream_id for stream_id, _ in due.commands])
    if due.commands and not connection.exclusive and isinstance(due.commands[0][1], Expire):
        # A claim may have been renewed just before we had its stream.
        due = timers.due(connection, now_us, avoid)
    done = 0
    for stream_id, command in due.commands:
        if stream := transaction.find(stream_id):
            transaction.execute(stream, command, actor)
        done += stream is not None or stream_id in avoid
    if due.more and done:
        return now_us
    if held or done < len(due.commands):
        transaction.contended = True
        return min(now_us + _RETRY_US, due.next_us or now_us + _RETRY_US)
    return due.next_us
