"""A worker's whole turn in one transaction: record results, renew, fire timers, and fill its free slots."""

from dataclasses import dataclass, field

from orchestrator.durations import micros
from orchestrator.engine import claims
from orchestrator.engine.claims import Claimant, Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost
from orchestrator.projections import ready, timers
from orchestrator.rules.commands import Report
from orchestrator.rules.task import holds, must_stop
from orchestrator.store import heartbeats, leases
from orchestrator.store.heartbeats import Heartbeat


@dataclass(slots=True)
class Request:
    """`held` are the claims to check on, which are renewed too if there is a `heartbeat`."""

    claimant: Claimant
    reports: list[tuple[Grant, Report]]
    slots: int = 0
    search: bool = True
    held: list[Grant] = field(default_factory=list)
    heartbeat: Heartbeat | None = None
    sweep: bool = False
    ask_if_idle: bool = False


@dataclass(slots=True)
class Answer:
    """`next_due_us` answers a sweep. `nothing_under_way` and `run_is_over` concern what the worker wants."""

    grants: list[Grant] = field(default_factory=list)
    lost: list[Grant] = field(default_factory=list)
    asked_to_stop: list[Grant] = field(default_factory=list)
    next_due_us: int | None = None
    nothing_under_way: bool = False
    run_is_over: bool = False


def exchange(transaction: Transaction, request: Request) -> Answer:
    claimant, answer = request.claimant, Answer()
    own = None
    if claimant.only is not None:
        own = transaction.get_if_exists(claimant.only)
        if own is None:
            # The job that starts it is still on its way.
            return answer
    _record(transaction, request)
    if request.heartbeat is not None:
        _renew(transaction, request, request.heartbeat)
    if request.sweep:
        now_us, avoid = transaction.now_us, transaction.memory.unreadable
        more = claims.sweep(transaction, claimant.name)
        answer.next_due_us = now_us if more else timers.next_due_us(transaction.connection, now_us, avoid)
    if request.held:
        _check(transaction, request.held, answer)
    if request.slots > 0:
        answer.grants = claims.claim(transaction, claimant, request.slots, search=request.search)
    if own is not None:
        answer.run_is_over = own.state.ended_us is not None
    if request.ask_if_idle and not answer.grants:
        answer.nothing_under_way = not _any_under_way(transaction, claimant)
    return answer


def _record(transaction: Transaction, request: Request) -> None:
    transaction.load([grant.stream for grant, _ in request.reports])
    for grant, report in request.reports:
        if stream := transaction.find(grant.stream):
            try:  # noqa: SIM105
                transaction.execute(stream, report, request.claimant.name)
            except LeaseLost:
                # The failure of an attempt that was already given up on changes nothing.
                pass


def _renew(transaction: Transaction, request: Request, heartbeat: Heartbeat) -> None:
    now_us = transaction.now_us
    deadline_us = now_us + micros(request.claimant.lease_s)
    heartbeats.beat(transaction.connection, heartbeat._replace(seen_us=now_us, deadline_us=deadline_us))
    leases.renew(
        transaction.connection, [(each.stream, each.fence, deadline_us) for each in request.held], now_us
    )


def _check(transaction: Transaction, held: list[Grant], answer: Answer) -> None:
    transaction.load([grant.stream for grant in held])
    for grant in held:
        stream = transaction.find(grant.stream)
        if stream is None or not holds(stream.state.tasks[grant.task.id], grant.fence):
            answer.lost.append(grant)
        elif must_stop(stream.state, grant.task):
            answer.asked_to_stop.append(grant)


def _any_under_way(transaction: Transaction, claimant: Claimant) -> bool:
    if claimant.only is not None:
        tasks = transaction.get(claimant.only).state.open.values()
        return any(task.phase != "escalated" and claimant.wants(task.action.lane) for task in tasks)
    transaction.flush()
    return ready.any_under_way(transaction.connection, claimant.wants, transaction.memory.unreadable)
