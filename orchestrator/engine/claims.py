"""Claims the best ready tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from orchestrator.engine.line import Line
from orchestrator.engine.schedules import Plans
from orchestrator.engine.streams import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.projections import ready
from orchestrator.projections.ready import Candidate, Wants
from orchestrator.rules import order
from orchestrator.rules.commands import Bar, Claim
from orchestrator.rules.keys import idempotency_key
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import RunState, Task
from orchestrator.store import heartbeats

C = TypeVar("C", bound=Candidate)

_MAX_LANES_TRIED = 16
_MAX_RIVALS = 8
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
    """In the order of `rules/order.py`. Tasks that this transaction enqueued compete too.

    Without `search`, the caller knows that those are the only ones, unless a policy has held others back.
    """
    if transaction.verdicts:
        transaction.judge()
    wants, (queues, held_until_us, routed, _) = _claimable(transaction, claimant.wants), transaction.survey
    is_held = held_until_us and held_until_us > transaction.now_us
    if routed or is_held or queues.any_limits or queues.any_pushes or transaction.outgrew_survey:
        transaction.flush()
        family = (
            None if claimant.only is None else partial(_best, transaction, wants, claimant.only, search=True)
        )
        line = Line(transaction, claimant.name, [*filter(wants, ready.lanes(transaction.connection))], family)
        if line.has_policy:
            return _claim_in_line(transaction, claimant, line, limit)
        # Any lane that has come since may be under a policy.
        wants, search = line.lanes.__contains__, True
    return _claim_best(transaction, claimant, wants, limit, search)


def not_paused(transaction: Transaction, wants: Wants) -> Wants:
    paused = transaction.survey.queues.paused
    return (lambda lane: wants(lane) and read_lane(lane).queue not in paused) if paused else wants


def _claim_in_line(transaction: Transaction, claimant: Claimant, line: Line, limit: int) -> list[Grant]:
    grants: list[Grant] = []
    began, misses, stolen = transaction.appended, 0, 0
    while len(grants) < limit and (picks := line.pick(limit - len(grants))):
        missed = _take(transaction, claimant, picks, grants)
        stolen += sum(line.is_theft(pick) for pick in picks if pick not in missed)
        for pick in missed:
            line.allowance.give_back(pick)
            if transaction.find(pick.stream) is None:
                line.avoid.add(pick.stream)
                transaction.contended |= transaction.is_busy(pick.stream)
        misses += bool(missed)
        if misses > _MAX_RIVALS or transaction.appended - began - 2 * len(grants) > _MAX_EVENTS_IN_VAIN:
            transaction.look_again(transaction.now_us)
            break
        if len(grants) < limit:
            transaction.flush()
    line.allowance.settle()
    if stolen:
        heartbeats.count_steals(transaction.connection, claimant.name, stolen)
    return grants


def _claim_best(
    transaction: Transaction, claimant: Claimant, wanted: Wants, limit: int, search: bool
) -> list[Grant]:
    def wants(text: str) -> bool:
        """A task with a key or a backlog can have come since the survey. It waits for the next claim."""
        return wanted(text) and not ((lane := read_lane(text)).keyed or lane.backlog)

    grants: list[Grant] = []
    began = transaction.appended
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

    return not_paused(transaction, claimable)


def _take(transaction: Transaction, claimant: Claimant, picks: Sequence[C], grants: list[Grant]) -> list[C]:
    """Adds to `grants`, and returns the picks that could not be had."""
    missed = []
    transaction.load([pick[3] for pick in picks])
    for pick in picks:
        stream = transaction.find(pick[3])
        task = stream.state.tasks.get(pick[2]) if stream else None
        # A row may be out of date, and its task in another backlog by now.
        moved = task is None or order.lane_of(task) != pick[4]
        if (
            stream is None
            or task is None
            or moved
            or not _may_start(transaction, stream, task, claimant.name)
        ):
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
        ready.candidate(stream.id, stream.place, task)
        for stream, tasks in fresh
        for task in tasks.values()
        if task.phase == "ready" and wants(order.lane_of(task))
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
