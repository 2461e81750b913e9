"""A worker's whole turn in one transaction: record results, renew, fire timers, and fill its free slots."""

from dataclasses import dataclass, field

from orchestrator.durations import micros
from orchestrator.engine import claims, roster
from orchestrator.engine.coordination import topics
from orchestrator.engine.streams import Stream
from orchestrator.engine.sweeping import sweep
from orchestrator.engine.taking import Claimant, Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost
from orchestrator.projections import ready
from orchestrator.rules.basics import holds, must_stop
from orchestrator.rules.commands import Report
from orchestrator.store import leases
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import Heartbeat


@dataclass(slots=True)
class Request:
    """`held` are the claims to check on, which are renewed too if there is a `heartbeat`.

    `first`: the worker has written no heartbeat before.
    """

    claimant: Claimant
    reports: list[tuple[Grant, Report]]
    slots: int = 0
    search: bool = True
    held: list[Grant] = field(default_factory=list)
    heartbeat: Heartbeat | None = None
    first: bool = False
    sweep: bool = False
    ask_if_idle: bool = False


@dataclass(slots=True)
class Answer:
    """`next_due_us` answers a sweep. `nothing_under_way` and `run_is_over` concern what the worker wants.

    `deferred` are the reports whose streams, facts or decisions another transaction held.
    """

    at_us: int
    grants: list[Grant] = field(default_factory=list)
    deferred: list[tuple[Grant, Report]] = field(default_factory=list)
    lost: list[Grant] = field(default_factory=list)
    asked_to_stop: list[Grant] = field(default_factory=list)
    next_due_us: int | None = None
    more_to_claim: bool = False
    nothing_under_way: bool = False
    run_is_over: bool = False


def exchange(transaction: Transaction, request: Request) -> Answer:
    if request.reports:
        transaction.load([grant.stream for grant, _ in request.reports])
    claimant, answer = request.claimant, Answer(transaction.now_us)
    own = None
    if claimant.only is not None:
        own = transaction.peek_or_load(claimant.only)
        if own is None:
            # The job that starts it is still on its way.
            return answer
    _record(transaction, request, answer)
    if request.heartbeat is not None:
        held = [*request.held, *(grant for grant, _ in answer.deferred)]
        if roster.beat(transaction, request.heartbeat, claimant.lease_s, first=request.first):
            for grant in held:
                grant.was_renewed = True
        else:
            # That transaction holds their renewals too, and waiting for those would fail every turn.
            held = [grant for grant in held if not grant.was_renewed]
        _renew(transaction, claimant, held)
    if request.sweep:
        answer.next_due_us = sweep(transaction, claimant)
    if request.held:
        _check(transaction, request.held, answer)
    if answer.lost:
        # Their code is stopped first, and the next turn claims.
        transaction.contended = True
    elif request.slots > 0 and not (own and _is_over(own)):
        answer.grants = claims.claim(transaction, claimant, request.slots, search=request.search)
        answer.more_to_claim = 0 < (transaction.look_again_us or 0) <= transaction.now_us
    answer.run_is_over = own is not None and _is_over(own)
    if request.ask_if_idle and not answer.grants:
        answer.nothing_under_way = not _any_under_way(transaction, claimant, own)
    return answer


def record_all(transaction: Transaction, claimant: Claimant, reports: list[tuple[Grant, Report]]) -> None:
    """For a worker that has gone, and so has no next turn."""
    if exchange(transaction, Request(claimant, reports)).deferred:
        raise Busy("A run that has a result to record is held by another transaction.")


def _record(transaction: Transaction, request: Request, answer: Answer) -> None:
    for grant, report in request.reports:
        stream = transaction.find(grant.stream)
        # A database that was restored, or has failed over, may never have heard of the task.
        if not (report.task in stream.state.tasks if stream else transaction.is_busy(grant.stream)):
            continue
        if stream is None or (command := topics.as_things_stand(transaction, stream, report)) is None:
            answer.deferred.append((grant, report))
            transaction.contended = True
            continue
        try:  # noqa: SIM105
            transaction.execute(stream, command, request.claimant.name)
        except LeaseLost:
            # An unstarted claim that is handed back too late changes nothing.
            pass


def _renew(transaction: Transaction, claimant: Claimant, held: list[Grant]) -> None:
    now_us = transaction.now_us
    deadline_us = now_us + micros(claimant.lease_s)
    renewals = {(each.stream, each.fence, deadline_us, each.progress) for each in held}
    leases.renew(transaction.connection, list(renewals), now_us)


def _check(transaction: Transaction, held: list[Grant], answer: Answer) -> None:
    transaction.load([grant.stream for grant in held], lock=False)
    for grant in held:
        stream = transaction.peek(grant.stream)
        task = stream.state.tasks.get(grant.task.id) if stream else None
        if stream is None or task is None or not holds(task, grant.fence):
            answer.lost.append(grant)
        elif must_stop(stream.state, task):
            answer.asked_to_stop.append(grant)


def _is_over(own: Stream) -> bool:
    return own.state.ended_us is not None and not own.state.open


def _any_under_way(transaction: Transaction, claimant: Claimant, own: Stream | None) -> bool:
    wants = claims.not_paused(transaction, claimant.wants)
    root = None if own is None else own.place
    if own is not None and claims.is_small(own):
        tasks = [task for task in own.state.open.values() if wants(task.action.lane)]
        if any(task.phase not in ("escalated", "waiting") for task in tasks):
            return True
        if not any(task.wait and task.wait.topic is not None for task in tasks):
            return False
    transaction.flush()
    avoid = transaction.memory.unreadable
    return ready.any_open(transaction.connection, wants, avoid, root) or topics.news_is_near(
        transaction, wants, root
    )
