"""Claims the best ready tasks."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.engine.schedules import Plans
from orchestrator.engine.streams import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.projections import ready
from orchestrator.projections.ready import Candidate, Wants
from orchestrator.rules.commands import Bar, Claim
from orchestrator.rules.graph import read_lane
from orchestrator.rules.keys import idempotency_key
from orchestrator.rules.state import RunState, Task

_MAX_LANES_TRIED = 16
# Open breakers fail tasks without filling a slot, so one transaction stops after this many events.
_MAX_EVENTS_IN_VAIN = 2_000
# A run with no more open tasks than this, and no children, is searched in memory.
_FEW_TASKS = 64


class Claimant(NamedTuple):
    """`wants` picks lanes. With `only`, nothing is claimed outside that run and its descendants.

    With `plans`, it fires schedules too.
    """

    name: str
    lease_s: float
    wants: Wants
    only: str | None = None
    plans: Plans | None = None


@dataclass(slots=True, eq=False)
class Grant:
    """A claim that was won. Its holder reads only what no later event changes: input, labels and results."""

    stream: str
    state: RunState
    task: Task
    fence: int
    attempt: int
    # As JSON. Its holder sets this, and the next renewal writes it.
    progress: str | None = None

    @property
    def idempotency_key(self) -> str:
        return idempotency_key(self.state.seed, self.task.id)

    @property
    def forward_key(self) -> str:
        return idempotency_key(self.state.seed, (self.task.of or self.task).id)


def claim(transaction: Transaction, claimant: Claimant, limit: int, *, search: bool = True) -> list[Grant]:
    """Higher priority first, then the older run. Tasks that this transaction enqueued compete too.

    Without `search`, the caller knows that those are the only ones.
    """
    grants: list[Grant] = []
    if transaction.verdicts:
        transaction.judge()
    began, wants = transaction.appended, _claimable(transaction, claimant.wants)
    while len(grants) < limit:
        avoided, appended, granted = len(transaction.memory.unreadable), transaction.appended, len(grants)
        picks = _best(transaction, wants, claimant.only, limit - granted, search)
        missed = _take(transaction, claimant, picks, grants)
        if not missed:
            break
        if transaction.appended - began - len(grants) > _MAX_EVENTS_IN_VAIN:
            transaction.look_again(transaction.now_us)
            break
        # This transaction has overtaken a row, changed a breaker, or just found a stream unreadable.
        if (
            any(pick[3] in transaction.changed for pick in missed)
            or transaction.appended - appended > len(grants) - granted
            or len(transaction.memory.unreadable) > avoided
        ):
            transaction.flush()
            continue
        if not transaction.connection.exclusive:
            if claimant.only is None:
                _take(transaction, claimant, _instead_of(transaction, wants, missed), grants)
            transaction.contended |= len(grants) < limit
        break
    return grants


def is_small(stream: Stream) -> bool:
    return len(stream.state.open) <= _FEW_TASKS and not (stream.state.children or stream.root_origin)


def _claimable(transaction: Transaction, wants: Wants) -> Wants:
    def claimable(lane: str) -> bool:
        held_by = read_lane(lane).held_by
        return wants(lane) and (held_by is None or transaction.breakers.passage(held_by) != "barred")

    return claimable


def _take(
    transaction: Transaction, claimant: Claimant, picks: list[Candidate], grants: list[Grant]
) -> list[Candidate]:
    """Adds to `grants`, and returns the picks that could not be had."""
    missed = []
    transaction.load([pick[3] for pick in picks])
    for pick in picks:
        stream = transaction.find(pick[3])
        task = stream.state.tasks.get(pick[2]) if stream else None
        if stream is None or task is None or not _may_start(transaction, stream, task, claimant.name):
            missed.append(pick)
        else:
            transaction.execute(stream, Claim(task.id, claimant.name, claimant.lease_s), claimant.name)
            grants.append(Grant(stream.id, stream.state, task, task.fence, task.attempts))
    return missed


def _may_start(transaction: Transaction, stream: Stream, task: Task, actor: str) -> bool:
    """A timeout that no sweep has seen may yet cancel the task, and an open breaker fail it."""
    if stream.state.deadline_us is not None:
        transaction.catch_up(stream, actor)
    if stream.root_origin and task.node.plan.pivot:
        transaction.catch_up_ancestors(stream, actor)
    breaker = task.action.breaker
    if task.phase != "ready" or breaker is None:
        return task.phase == "ready"
    passage = transaction.breakers.admit(breaker.name, stream.state, task)
    if passage == "barred" and breaker.when_open == "fail":
        transaction.execute(stream, Bar(task.id), actor)
    return passage in ("closed", "probe")


def _best(
    transaction: Transaction, wants: Wants, only: str | None, limit: int, search: bool
) -> list[Candidate]:
    found: list[Candidate] = []
    connection, avoid = transaction.connection, transaction.memory.unreadable
    if only is None:
        if search or transaction.flushed:
            found = ready.best(connection, wants, limit, avoid)
        fresh = [(stream, stream.changed_tasks) for stream in transaction.changed.values()]
    elif (own := transaction.peek_or_load(only)) is None or is_small(own):
        fresh = [(own, own.state.open)] if own else []
    else:
        transaction.flush()
        return ready.best_of_family(connection, wants, limit, avoid, own.place)[:limit]
    found += [
        (-task.priority, stream.place, task.id, stream.id, task.action.lane)
        for stream, tasks in fresh
        for task in tasks.values()
        if task.phase == "ready" and wants(task.action.lane)
    ]
    return sorted(set(found))[:limit]


def _instead_of(transaction: Transaction, wants: Wants, missed: list[Candidate]) -> list[Candidate]:
    """Rivals had our picks. A plain search says which lanes come next, and `SKIP LOCKED` what is free."""
    transaction.flush()
    connection, avoid, after = transaction.connection, transaction.memory.unreadable, missed[-1][:2]
    found: list[Candidate] = []
    tried: set[str] = set()
    while (limit := len(missed) - len(found)) and len(tried) < _MAX_LANES_TRIED:
        others = ready.best(connection, lambda lane: lane not in tried and wants(lane), limit, avoid, after)
        picks = sorted(others)[:limit]
        found += ready.lock_instead(connection, picks, avoid, after)
        tried.update(pick[4] for pick in picks)
        if len(others) < limit:
            break
    return sorted(found)
