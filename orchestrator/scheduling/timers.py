"""Fires the timers: delays, waits, timeouts, leases, schedules, decisions and heartbeats. Anyone may."""

from orchestrator.coordination import task_reports
from orchestrator.engine.claimed_task import Claimant
from orchestrator.engine.transaction import Transaction
from orchestrator.limits import MAX_POSITION
from orchestrator.queries import timers
from orchestrator.rules.commands import ExpireClaim, WakeTask
from orchestrator.scheduling import heartbeats, schedules

# How soon a timer is looked at again, if another transaction held its stream.
_RETRY_US = 20_000


def sweep(transaction: Transaction, claimant: Claimant) -> int | None:
    """Fire a batch. Returns when to sweep again: the time at which it began, if there are more."""
    connection, now_us, avoid = transaction.connection, transaction.now_us, transaction.memory.unreadable
    due = timers.due(connection, now_us, avoid, transaction.floors, transaction.memory.checked)
    transaction.memory.checked, actor, held = due.checked, claimant.actor or claimant.name, False
    if claimant.plans is not None:
        for (stream_id,) in due.schedules:
            held |= not schedules.fire(transaction, stream_id, claimant.plans, actor)
    for (worker,) in due.silent_workers:
        held |= not heartbeats.mark_dead(transaction, worker, actor)
    transaction.load([stream_id for stream_id, _ in due.commands])
    if due.commands and not connection.exclusive and isinstance(due.commands[0][1], ExpireClaim):
        # A claim may have been renewed just before we had its stream.
        due = timers.due(connection, now_us, avoid, transaction.floors)
    _end_transactions(transaction, due.commands)
    done = sum(_fire(transaction, *each, actor) for each in due.commands)
    attended = sum(task_reports.attend(transaction, *each, actor) for each in due.topics.items())
    # An auction may have to hear what has just become of its winner's task.
    if (done or attended) and (
        due.more or any(stream.state.source for stream in transaction.changed.values())
    ):
        return now_us
    held |= done < len(due.commands)
    transaction.contended |= held
    if held or attended < len(due.topics) or transaction.has_reminded:
        return min(transaction.now_us + _RETRY_US, due.next_us or MAX_POSITION)
    return due.next_us


def _end_transactions(transaction: Transaction, commands: list[tuple[str, WakeTask | ExpireClaim]]) -> None:
    """A step that has lost its claim can commit nothing, so its `ctx.transaction` must not keep its locks.

    That may hold the run itself. Then the sweep comes round often, and the server is not asked each time.
    """
    memory = transaction.memory
    claims = {(stream_id, each.fence) for stream_id, each in commands if isinstance(each, ExpireClaim)}
    if claims - memory.ended_claims:
        transaction.connection.end_transactions_of(claims)
    memory.ended_claims = claims


def _fire(transaction: Transaction, stream_id: str, command: WakeTask | ExpireClaim, actor: str) -> bool:
    """False if another transaction holds what it needs."""
    stream = transaction.find(stream_id)
    if stream is None:
        return stream_id in transaction.memory.unreadable
    if not task_reports.before_timeout(transaction, stream, stream.state.tasks[command.task], actor):
        return False
    transaction.execute(stream, command, actor)
    return True
