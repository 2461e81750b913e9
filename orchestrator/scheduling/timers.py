"""This module fires the due timers: delays, waits, timeouts, leases, schedules and voting deadlines.

It also marks silent workers as dead and processes the outbox. Any worker or agent may do all this, so no
process is in charge of it.
"""

from orchestrator.coordination import deferred_work
from orchestrator.engine.transaction import Transaction
from orchestrator.limits import MAX_POSITION
from orchestrator.queries import timers
from orchestrator.queries.timers import TimerCommand
from orchestrator.rules.claims import ExpireClaim
from orchestrator.scheduling import schedules, worker_liveness
from orchestrator.scheduling.claim import Claimant

# How soon a timer is tried again if another transaction held its stream.
_RETRY_US = 20_000


def fire_due_timers(transaction: Transaction, claimant: Claimant) -> int | None:
    """Fires one batch of due timers, and returns when to call again, or None if no timer is set.

    If more timers are due already, the result is the value that `transaction.now_us` had before the call.
    """
    connection, cache, now_us = transaction.connection, transaction.cache, transaction.now_us
    due = timers.due(connection, now_us, cache.unreadable, transaction.queues.floors, cache.lease_check)
    cache.lease_check = due.checked
    actor, was_blocked = claimant.actor or claimant.name, False
    if claimant.plans is not None:
        for stream_id in due.schedules:
            was_blocked |= not schedules.fire(transaction, stream_id, claimant.plans, actor)
    for worker in due.silent_workers:
        was_blocked |= not worker_liveness.mark_dead(transaction, worker, actor)
    transaction.load([timer.stream for timer in due.commands])
    if due.commands and isinstance(due.commands[0].command, ExpireClaim):
        # Expired claims come first. One of them may have been renewed just before its run was locked.
        due = timers.due(connection, now_us, cache.unreadable, transaction.queues.floors)
    _terminate_step_transactions(transaction, due.commands)
    fired = sum(_fire(transaction, timer, actor) for timer in due.commands)
    processed = sum(
        deferred_work.process(transaction, stream_id, entries, actor)
        for stream_id, entries in due.deferred_work.items()
    )
    # A change to a run that an auction started leaves an outbox entry for the auction, which is due at once.
    if (fired or processed) and (due.more or any(each.state.source for each in transaction.changed.values())):
        return now_us
    was_blocked |= fired < len(due.commands)
    transaction.contended |= was_blocked
    if was_blocked or processed < len(due.deferred_work) or transaction.has_deferred_work:
        return min(transaction.now_us + _RETRY_US, due.next_us or MAX_POSITION)
    return due.next_us


def _terminate_step_transactions(transaction: Transaction, due: list[TimerCommand]) -> None:
    """Ends the open `ctx.transaction` of each expired claim, since it holds locks and can never commit.

    Such a transaction may have locked the run itself, and the claim's timer is then retried often. So the
    claims are remembered, and PostgreSQL is asked only once to end each transaction.
    """
    claims = {(stream_id, command.fence) for stream_id, command in due if isinstance(command, ExpireClaim)}
    if claims - transaction.cache.terminated_claims:
        transaction.connection.end_transactions_of(claims)
    transaction.cache.terminated_claims = claims


def _fire(transaction: Transaction, timer: TimerCommand, actor: str) -> bool:
    """Fires one task's timer. Returns False if another transaction holds something that it needs."""
    stream = transaction.find(timer.stream)
    if stream is None:
        return timer.stream in transaction.cache.unreadable
    # The run may have continued as new since the timer was read.
    if (task := stream.state.tasks.get(timer.command.task)) is None:
        return True
    if not deferred_work.check_wait_before_timeout(transaction, stream, task, actor):
        return False
    transaction.execute(stream, timer.command, actor)
    return True
