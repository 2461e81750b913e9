"""Ends the claims of a worker whose process is known to have ended, without waiting for their leases."""

from orchestrator.engine import roster
from orchestrator.engine.transaction import Transaction
from orchestrator.projections import timers
from orchestrator.rules.commands import Expire
from orchestrator.store import heartbeats
from orchestrator.store.database import Busy


def mourn(transaction: Transaction, worker: str, host: str, pid: int, actor: str) -> None:
    connection = transaction.connection
    claims = timers.held_by(connection, worker)
    # Read second: a process that has taken the name over wrote its heartbeat with its first claim.
    latest = heartbeats.latest(connection, worker)
    if latest is None or (latest.host, latest.pid) != (host, pid):
        return
    streams = [stream_id for stream_id, _, _ in claims]
    transaction.load(streams)
    if any(map(transaction.is_busy, streams)):
        raise Busy(f"A run of worker {worker!r} is held by another transaction.")
    for stream_id, task, fence in claims:
        if stream := transaction.find(stream_id):
            transaction.execute(stream, Expire(task, fence, holder_is_dead=True), actor)
    if latest.state not in ("dead", "stopped"):
        heartbeats.beat(connection, latest._replace(deadline_us=transaction.now_us))
        roster.bury(transaction, worker, actor)
