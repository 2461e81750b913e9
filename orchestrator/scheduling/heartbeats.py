"""Ends the claims of a worker whose process is known to have ended, without waiting for their leases.

MERGED: Writes heartbeats, and the events by which a worker joins, drains, stops, dies and recovers.
"""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import cast

from orchestrator.durations import micros
from orchestrator.engine.transaction import Transaction
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import WORKER_PREFIX
from orchestrator.events.types import Payload, WorkerJoined, WorkerRecovered
from orchestrator.queries import timers
from orchestrator.rules import workers
from orchestrator.rules.commands import ExpireClaim
from orchestrator.store import heartbeats
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import Heartbeat
from orchestrator.text import via

logger = logging.getLogger("orchestrator")

# An agent's every call is a sign of life, but few are worth a write.
_AGENT_BEATS_PER_LEASE = 10


def beat(transaction: Transaction, heartbeat: Heartbeat, lease_s: float, *, first: bool) -> bool:
    """Writes the heartbeat. Gives False if an earlier transaction, as in a frozen process, has its row."""
    earlier = heartbeats.latest(transaction.connection, heartbeat.name)
    if first and earlier and earlier.is_working and not earlier.has_lapsed(transaction.now_us):
        logger.warning(
            "A worker named %r (process %d on %s) is running too, or has only just died. "
            "Give each its own name.",
            *(earlier.name, earlier.pid, earlier.host),
        )
    deadline_us = transaction.now_us + micros(lease_s)
    return _beat(transaction, heartbeat._replace(deadline_us=deadline_us), earlier, first)


def beat_for_agent(transaction: Transaction, heartbeat: Heartbeat, lease_s: float, actor: str | None) -> None:
    """An agent asks one queue at a time, and is taken to serve it for a lease from then."""
    earlier, now_us = heartbeats.latest(transaction.connection, heartbeat.name), transaction.now_us
    asked: dict[str, int] = {}
    [queue], until_us = json.loads(heartbeat.queues), now_us + micros(lease_s)
    if earlier and earlier.is_working and not earlier.has_lapsed(now_us):
        if earlier.kind != "agent":
            # A step that claims in its worker's name must not hide that worker's own heartbeat.
            return
        asked = {name: time_us for name, time_us in json.loads(earlier.asked).items() if time_us > now_us}
        is_fresh = until_us - asked.get(queue, 0) < micros(lease_s) // _AGENT_BEATS_PER_LEASE
        if is_fresh and heartbeat.tags == earlier.tags and earlier.via == via(heartbeat.name, actor):
            return
    asked[queue] = max(asked.get(queue, 0), until_us)
    served, deadline_us = json.dumps(sorted(asked)), max(asked.values())
    _beat(
        transaction,
        heartbeat._replace(queues=served, asked=json.dumps(asked), deadline_us=deadline_us),
        earlier,
        False,
        actor,
    )


def mark_dead(transaction: Transaction, worker: str, actor: str) -> bool:
    """False if another transaction holds its stream."""
    if _record(transaction, worker, workers.on_silence, actor) is None:
        return False
    heartbeats.bury(transaction.connection, worker, transaction.now_us)
    return True


def _beat(
    transaction: Transaction,
    heartbeat: Heartbeat,
    earlier: Heartbeat | None,
    first: bool,
    actor: str | None = None,
) -> bool:
    if not transaction.connection.try_lock(f"heartbeat:{heartbeat.name}"):
        return False
    joined = WorkerJoined(
        kind=heartbeat.kind,
        host=heartbeat.host,
        pid=heartbeat.pid,
        concurrency=heartbeat.concurrency,
        queues=json.loads(heartbeat.queues),
        tags=json.loads(heartbeat.tags),
    )
    lapsed = earlier is not None and earlier.has_lapsed(transaction.now_us)
    said = cast(workers.Said, heartbeat.state)
    rule = partial(workers.on_beat, said=said, joined=joined, first=first, lapsed=lapsed)
    events = _record(transaction, heartbeat.name, rule, actor or heartbeat.name)
    if said == "working" and events and isinstance(events[-1], WorkerRecovered):
        heartbeat = heartbeat._replace(state="recovered")
    heartbeat = heartbeat._replace(seen_us=transaction.now_us, via=via(heartbeat.name, actor))
    heartbeats.beat(transaction.connection, heartbeat)
    return True


def _record(
    transaction: Transaction, worker: str, rule: Callable[[Payload | None], list[Payload]], actor: str
) -> list[Payload] | None:
    """None if another transaction holds the stream. The worker's next beat then puts it right."""
    stream = WORKER_PREFIX + worker
    try:
        return transaction.registers.apply(stream, rule, actor)
    except Unreadable as fault:
        transaction.memory.complain(f"{fault} This worker's life is not recorded.")
        return []


def release_claims_of(transaction: Transaction, worker: str, host: str, pid: int, actor: str) -> None:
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
            transaction.execute(stream, ExpireClaim(task, fence, holder_is_dead=True), actor)
    if latest.state not in ("dead", "stopped"):
        heartbeats.beat(connection, latest._replace(deadline_us=transaction.now_us))
        mark_dead(transaction, worker, actor)
