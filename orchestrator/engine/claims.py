"""Claims the best ready tasks: by one search, or through a `Line` where a policy is in play."""

from functools import partial

from orchestrator.engine.line import Line
from orchestrator.engine.streams import Stream
from orchestrator.engine.taking import Claimant, Grant, Haul
from orchestrator.engine.transaction import Transaction
from orchestrator.projections import reach, ready
from orchestrator.projections.ready import Candidate, Wants
from orchestrator.rules import order
from orchestrator.rules.lanes import read_lane
from orchestrator.store import heartbeats

_MAX_LANES_TRIED = 16
_MAX_RIVALS = 8
# Open breakers fail tasks without filling a slot, so one transaction stops after this many events.
_MAX_EVENTS_IN_VAIN = 2_000
# A run with no more open tasks than this, and no children, is searched in memory.
_FEW_TASKS = 64


def claim(transaction: Transaction, claimant: Claimant, limit: int, *, search: bool = True) -> list[Grant]:
    """In the order of `rules/order.py`. Tasks that this transaction enqueued compete too.

    Without `search`, the caller knows that those are the only ones, unless a policy has held others back.
    """
    if transaction.verdicts:
        transaction.judge()
    haul, wants = Haul(claimant, limit), _claimable(transaction, claimant.wants)
    while haul.in_vain <= _MAX_EVENTS_IN_VAIN:
        in_vain = haul.in_vain
        _claim_some(transaction, haul, wants, search)
        if not haul.wanted or haul.in_vain == in_vain:
            return haul.grants
        # A breaker or a timeout has ended a pick, and what follows from that may be in any lane.
        transaction.flush()
    transaction.look_again(transaction.now_us)
    return haul.grants


def not_paused(transaction: Transaction, wants: Wants) -> Wants:
    paused = transaction.survey.queues.paused
    return (lambda lane: wants(lane) and read_lane(lane).queue not in paused) if paused else wants


def is_small(stream: Stream) -> bool:
    return len(stream.state.open) <= _FEW_TASKS and not (stream.state.children or stream.root_origin)


def _claimable(transaction: Transaction, wants: Wants) -> Wants:
    def claimable(lane: str) -> bool:
        held_by = read_lane(lane).held_by
        return wants(lane) and (held_by is None or transaction.breakers.passage(held_by) != "barred")

    return not_paused(transaction, claimable)


def _claim_some(transaction: Transaction, haul: Haul, wants: Wants, search: bool) -> None:
    (queues, held_until_us, routed, _), only = transaction.survey, haul.claimant.only
    is_held = held_until_us and held_until_us > transaction.now_us
    if queues.any_pushes:
        transaction.deal()
    limited = queues.limited
    if haul.claimant.sagas is not None:
        transaction.flush()
        lanes = [*filter(wants, ready.lanes(transaction.connection))]
        of_sagas = partial(_best_of_sagas, transaction, haul.claimant.sagas, lanes)
        _claim_in_line(transaction, haul, Line(transaction, haul.claimant.name, lanes, of_sagas))
    elif routed or is_held or transaction.outgrew_survey or (limited and _has_changed(transaction, limited)):
        transaction.flush()
        family = None if only is None else partial(_best, transaction, only, True)
        line = Line(
            transaction, haul.claimant.name, [*filter(wants, ready.lanes(transaction.connection))], family
        )
        if line.has_policy:
            _claim_in_line(transaction, haul, line)
        elif line.lanes:
            # Any lane that has come since may be under a policy.
            _claim_best(transaction, haul, line.lanes.__contains__, True)
    elif limited:
        # A task that has come to one of those queues since the survey waits for the next claim.
        _claim_best(
            transaction, haul, lambda lane: wants(lane) and read_lane(lane).queue not in limited, search
        )
    else:
        _claim_best(transaction, haul, wants, search)


def _best_of_sagas(
    transaction: Transaction, sagas: tuple[str, ...], lanes: list[str], wants: Wants, limit: int
) -> list[Candidate]:
    found = reach.best_ready(
        transaction.connection, sagas, [*filter(wants, lanes)], limit, transaction.unclaimable
    )
    return [each for each in found if not transaction.is_busy(each[3])]


def _has_changed(transaction: Transaction, queues: set[str]) -> bool:
    """Whether a task of one of these queues has events that are not flushed."""
    tasks = (task for stream in transaction.changed.values() for task in stream.changed_tasks.values())
    return any(task.action.queue in queues for task in tasks)


def _claim_in_line(transaction: Transaction, haul: Haul, line: Line) -> None:
    in_vain, misses, stolen = haul.in_vain, 0, 0
    while picks := line.pick(haul.wanted):
        missed = haul.take(transaction, picks)
        stolen += sum(map(line.is_theft, set(picks).difference(missed)))
        for pick in missed:
            line.give_back(pick)
        if not haul.wanted or haul.in_vain > in_vain:
            break
        if (misses := misses + bool(missed)) > _MAX_RIVALS:
            transaction.contended = True
            break
        transaction.flush()
    line.allowance.settle()
    if stolen:
        heartbeats.count_steals(transaction.connection, haul.claimant.name, stolen)


def _claim_best(transaction: Transaction, haul: Haul, wanted: Wants, search: bool) -> None:
    def wants(text: str) -> bool:
        """A task with a key or a backlog can have come since the survey. It waits for the next claim."""
        return wanted(text) and not ((lane := read_lane(text)).keyed or lane.backlog)

    only, in_vain = haul.claimant.only, haul.in_vain
    while True:
        avoided, appended, before = len(transaction.unclaimable), transaction.appended, haul.wanted
        missed = haul.take(transaction, _best(transaction, only, search, wants, haul.wanted))
        if not (missed and haul.wanted) or haul.in_vain > in_vain:
            return
        # This transaction has overtaken a row, changed a breaker, or just found a stream to avoid.
        if not (
            any(pick[3] in transaction.changed for pick in missed)
            or transaction.appended - appended > before - haul.wanted
            or len(transaction.unclaimable) > avoided
        ):
            break
        transaction.flush()
    if not transaction.connection.exclusive:
        if only is None:
            haul.take(transaction, _instead_of(transaction, wants, missed))
        transaction.contended |= haul.wanted > 0


def _best(
    transaction: Transaction, only: str | None, search: bool, wants: Wants, limit: int
) -> list[Candidate]:
    found: list[Candidate] = []
    connection, avoid = transaction.connection, transaction.unclaimable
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
        if stream.id not in avoid
        for task in tasks.values()
        if task.phase == "ready" and wants(order.lane_of(task))
    ]
    return sorted(set(found))[:limit]


def _instead_of(transaction: Transaction, wants: Wants, missed: list[Candidate]) -> list[Candidate]:
    """Rivals had our picks. A plain search says which lanes come next, and `SKIP LOCKED` what is free."""
    transaction.flush()
    connection, avoid, after = transaction.connection, transaction.unclaimable, missed[-1][:2]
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
