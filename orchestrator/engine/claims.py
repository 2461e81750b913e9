"""Claims the best ready tasks, and fires the timers that make tasks ready."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.engine.transaction import Transaction
from orchestrator.projections import ready, timers
from orchestrator.projections.ready import Candidate, Wants
from orchestrator.rules.commands import Claim
from orchestrator.rules.keys import idempotency_key
from orchestrator.rules.state import RunState, Task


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
        picks = sorted(set(_candidates(transaction, claimant, wanted, search)))[:wanted]
        transaction.load([pick[3] for pick in picks])
        stale = False
        for _, _, task_id, stream_id, _ in picks:
            stream = transaction.find(stream_id)
            task = stream.state.tasks.get(task_id) if stream else None
            if stream is None or task is None or task.phase != "ready":
                # This transaction has overtaken the row, or has just found its stream unreadable.
                stale |= stream_id in transaction.changed or len(transaction.memory.unreadable) > avoided
                continue
            transaction.execute(stream, Claim(task_id, claimant.name, claimant.lease_s), claimant.name)
            grants.append(Grant(stream_id, stream.state, task, task.fence, task.attempts))
        if not stale:
            break
        transaction.flush()
    return grants


def sweep(transaction: Transaction, actor: str) -> bool:
    """End a batch of delays and overdue claims. True if there may be more."""
    due = timers.due(transaction.connection, transaction.now_us, transaction.memory.unreadable)
    transaction.load([stream_id for stream_id, _ in due.commands])
    for stream_id, command in due.commands:
        if stream := transaction.find(stream_id):
            transaction.execute(stream, command, actor)
    return due.more


def _candidates(transaction: Transaction, claimant: Claimant, limit: int, search: bool) -> list[Candidate]:
    found: list[Candidate] = []
    if claimant.only is None:
        if search or transaction.flushed:
            found = ready.best(transaction.connection, claimant.wants, limit, transaction.memory.unreadable)
        fresh = [(stream, stream.changed_tasks) for stream in transaction.changed.values()]
    else:
        stream = transaction.get(claimant.only)
        fresh = [(stream, stream.state.open)]
    return found + [
        (-task.priority, stream.origin, task.id, stream.id, task.action.lane)
        for stream, tasks in fresh
        for task in tasks.values()
        if task.phase == "ready" and claimant.wants(task.action.lane)
    ]
