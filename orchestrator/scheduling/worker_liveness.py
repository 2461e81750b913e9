"""This module records the life of each worker: its heartbeats, and when it joins, stops, dies or recovers."""

import json
import logging
from functools import partial
from typing import cast

from orchestrator.durations import micros
from orchestrator.engine.non_run_streams import RegisterRule
from orchestrator.engine.transaction import Transaction
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import WORKER_PREFIX
from orchestrator.events.types import Payload, WorkerJoined, WorkerRecovered
from orchestrator.queries import timers
from orchestrator.rules import workers
from orchestrator.rules.claims import ExpireClaim
from orchestrator.store import heartbeats
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import Heartbeat
from orchestrator.text import via

logger = logging.getLogger("orchestrator")

# Every call from an external agent shows that it is alive, but at most this many per lease are written.
_AGENT_BEATS_PER_LEASE = 10


def record_heartbeat(transaction: Transaction, heartbeat: Heartbeat, lease_s: float, *, first: bool) -> bool:
    """Writes a worker's heartbeat. Returns False if an earlier, perhaps frozen, transaction holds its row."""
    earlier = heartbeats.latest(transaction.connection, heartbeat.name)
    if first and earlier and earlier.is_working and not earlier.has_lapsed(transaction.now_us):
        logger.warning(
            "A worker named %r (process %d on %s) is running too, or has only just died. "
            "Give each its own name.",
            *(earlier.name, earlier.pid, earlier.host),
        )
    deadline_us = transaction.now_us + micros(lease_s)
    return _write_heartbeat(transaction, heartbeat._replace(deadline_us=deadline_us), earlier, first)


def record_agent_heartbeat(
    transaction: Transaction, heartbeat: Heartbeat, lease_s: float, actor: str | None
) -> None:
    """Writes an external agent's heartbeat, unless a recent one says the same.

    An agent asks for one queue in each call, and counts as serving that queue for one lease afterwards.
    """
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
    _write_heartbeat(
        transaction,
        heartbeat._replace(queues=served, asked=json.dumps(asked), deadline_us=deadline_us),
        earlier,
        False,
        actor,
    )


def mark_dead(transaction: Transaction, worker: str, actor: str) -> bool:
    """Records that a worker whose heartbeats have stopped is dead.

    Returns False if another transaction has locked the worker's stream.
    """
    if _update_worker(transaction, worker, workers.record_death, actor) is None:
        return False
    heartbeats.mark_dead_if_lapsed(transaction.connection, worker, transaction.now_us)
    return True


def _write_heartbeat(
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
    state = cast(workers.ReportedStatus, heartbeat.state)
    rule = partial(workers.record_heartbeat, status=state, joined=joined, first=first, lapsed=lapsed)
    events = _update_worker(transaction, heartbeat.name, rule, actor or heartbeat.name)
    if state == "working" and events and isinstance(events[-1], WorkerRecovered):
        heartbeat = heartbeat._replace(state="recovered")
    heartbeat = heartbeat._replace(seen_us=transaction.now_us, via=via(heartbeat.name, actor))
    heartbeats.save(transaction.connection, heartbeat)
    return True


def _update_worker(
    transaction: Transaction, worker: str, rule: RegisterRule, actor: str
) -> list[Payload] | None:
    """Passes a worker's latest event to `rule`, and appends and returns the events that `rule` gives.

    Returns None if the worker's stream is locked. The worker's next heartbeat then appends what is missing.
    """
    stream = WORKER_PREFIX + worker
    try:
        return transaction.registers.try_update(stream, rule, actor)
    except Unreadable as error:
        transaction.cache.log_once(f"{error} This worker's life is not recorded.")
        return []


def release_claims_of(transaction: Transaction, worker: str, host: str, pid: int, actor: str) -> None:
    """Ends the claims of a worker whose process has exited, without waiting for their leases to expire.

    It does nothing if a process other than `pid` on `host` now has the worker's name.
    """
    connection = transaction.connection
    claims = timers.claims_of(connection, worker)
    # This is read after the claims, because a process that takes over the name writes its heartbeat in the
    # same transaction as its first claim.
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
        heartbeats.save(connection, latest._replace(deadline_us=transaction.now_us))
        mark_dead(transaction, worker, actor)
