"""Claims the best ready tasks, and fires the timers that make tasks ready."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.engine.transaction import Transaction
from orchestrator.projections import ready, timers
from orchestrator.projections.ready import Candidate, Wants
from orchestrator.rules.commands import Claim, Expire
from orchestrator.rules.keys import idempotency_key
from orchestrator.rules.state import RunState, Task

# How soon a timer is looked at again, if another transaction held its stream.
_RETRY_US = 20_000
_MAX_LANES_TRIED = 16


class Claimant(NamedTuple):
    """`wants` picks lanes. With `only`, nothing is claimed outside that stream."""

    name: str
    lease_s: float
    wants: Wants
    only: str | None = None


@dataclass(slots=True, eq=False)
class Grant:
    """A claim that was won. Its holder reads only what no later event changes: input, labels and results."""

    stream: str
    state: RunState
    task: Task
    fence: int
    attempt: int

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self.state.seed, self.task.id)

    @property
    def forward_key(self) -> str:
        return idempotency_key(self.state.seed, self.state.forward[self.task.node.name].id)


def claim(transaction: Transaction, claimant: Claimant, limit: int, *, search: bool = True) -> list[Grant]:
    """Higher priority first, then the older run. Tasks that this transaction enqueued compete too.

    Without `search`, the caller knows that those are the only ones.
    """
    grants: list[Grant] = []
    while len(grants) < limit:
        avoided = len(transaction.memory.unreadable)
        wanted = limit - len(grants)
        missed = _take(transaction, claimant, _best(transaction, claimant, wanted, search), grants)
        if not missed:
            break
        # This transaction has overtaken a row, or has just found its stream unreadable.
        overtaken = any(pick[3] in transaction.changed for pick in missed)
        if overtaken or len(transaction.memory.unreadable) > avoided:
            transaction.flush()
            continue
        if not transaction.connection.exclusive:
            if claimant.only is None:
                _take(transaction, claimant, _instead_of(transaction, claimant, missed), grants)
            transaction.contended |= len(grants) < limit
        break
    return grants


def sweep(transaction: Transaction, actor: str) -> int | None:
    """End a batch of delays and overdue claims. Returns when to sweep again: now, if there are more."""
    connection, now_us, avoid = transaction.connection, transaction.now_us, transaction.memory.unreadable
    due = timers.due(connection, now_us, avoid)
    if not due.commands:
        return due.next_us
    transaction.load([stream_id for stream_id, _ in due.commands])
    if not connection.exclusive and isinstance(due.commands[0][1], Expire):
        # A claim may have been renewed just before we had its stream.
        due = timers.due(connection, now_us, avoid)
    done = 0
    for stream_id, command in due.commands:
        if stream := transaction.find(stream_id):
            transaction.execute(stream, command, actor)
        done += stream is not None or stream_id in avoid
    if due.more and done:
        return now_us
    if done < len(due.commands):
        transaction.contended = True
        return min(now_us + _RETRY_US, due.next_us or now_us + _RETRY_US)
    return due.next_us


def _take(
    transaction: Transaction, claimant: Claimant, picks: list[Candidate], grants: list[Grant]
) -> list[Candidate]:
    """Adds to `grants`, and returns the picks that could not be had."""
    missed = []
    transaction.load([pick[3] for pick in picks])
    for pick in picks:
        stream = transaction.find(pick[3])
        task = stream.state.tasks.get(pick[2]) if stream else None
        if stream is None or task is None or task.phase != "ready":
            missed.append(pick)
        else:
            transaction.execute(stream, Claim(task.id, claimant.name, claimant.lease_s), claimant.name)
            grants.append(Grant(stream.id, stream.state, task, task.fence, task.attempts))
    return missed


def _best(transaction: Transaction, claimant: Claimant, limit: int, search: bool) -> list[Candidate]:
    found: list[Candidate] = []
    if claimant.only is None:
        if search or transaction.flushed:
            found = ready.best(transaction.connection, claimant.wants, limit, transaction.memory.unreadable)
        fresh = [(stream, stream.changed_tasks) for stream in transaction.changed.values()]
    else:
        stream = transaction.peek_or_load(claimant.only)
        fresh = [(stream, stream.state.open)] if stream else []
    found += [
        (-task.priority, stream.origin, task.id, stream.id, task.action.lane)
        for stream, tasks in fresh
        for task in tasks.values()
        if task.phase == "ready" and claimant.wants(task.action.lane)
    ]
    return sorted(set(found))[:limit]


def _instead_of(transaction: Transaction, claimant: Claimant, missed: list[Candidate]) -> list[Candidate]:
    """Rivals had our picks. A plain search says which lanes come next, and `SKIP LOCKED` what is free."""
    transaction.flush()
    connection, avoid, after = transaction.connection, transaction.memory.unreadable, missed[-1][:2]
    found: list[Candidate] = []
    tried: set[str] = set()
    while (limit := len(missed) - len(found)) and len(tried) < _MAX_LANES_TRIED:
        others = ready.best(
            connection, lambda lane: lane not in tried and claimant.wants(lane), limit, avoid, after
        )
        picks = sorted(others)[:limit]
        found += ready.lock_instead(connection, picks, avoid, after)
        tried.update(pick[4] for pick in picks)
        if len(others) < limit:
            break
    return sorted(found)
