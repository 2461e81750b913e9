"""What an outside agent does, one transaction each: claim a task, renew the claim, report on it.

MERGED: A worker's whole turn in one transaction: record results, renew, fire timers, and fill its free slots.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from orchestrator.coordination import task_reports
from orchestrator.durations import micros
from orchestrator.engine.cache import Stream
from orchestrator.engine.claimed_task import Claimant, ClaimedTask
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import LeaseLost
from orchestrator.queries import ready_tasks
from orchestrator.rules.commands import CompleteTask, ExpireClaim, Report
from orchestrator.rules.common import holds, lease_lost, must_stop
from orchestrator.rules.state import RunState
from orchestrator.scheduling import claim, heartbeats
from orchestrator.scheduling.timers import sweep
from orchestrator.store import leases
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import Heartbeat


@dataclass(slots=True)
class PollRequest:
    """`held` are the claims to check on, which are renewed too if there is a `heartbeat`.

    `first`: the worker has written no heartbeat before.
    """

    claimant: Claimant
    reports: list[tuple[ClaimedTask, Report]]
    slots: int = 0
    search: bool = True
    held: list[ClaimedTask] = field(default_factory=list)
    heartbeat: Heartbeat | None = None
    first: bool = False
    sweep: bool = False
    ask_if_idle: bool = False


@dataclass(slots=True)
class PollResult:
    """`next_due_us` answers a sweep. `nothing_under_way` and `run_is_over` concern what the worker wants.

    `deferred` are the reports whose streams, facts or decisions another transaction held.
    """

    at_us: int
    grants: list[ClaimedTask] = field(default_factory=list)
    deferred: list[tuple[ClaimedTask, Report]] = field(default_factory=list)
    lost: list[ClaimedTask] = field(default_factory=list)
    asked_to_stop: list[ClaimedTask] = field(default_factory=list)
    next_due_us: int | None = None
    more_to_claim: bool = False
    nothing_under_way: bool = False
    run_is_over: bool = False


def exchange(transaction: Transaction, request: PollRequest) -> PollResult:
    if request.reports:
        transaction.load([grant.stream for grant, _ in request.reports])
    claimant, answer = request.claimant, PollResult(transaction.now_us)
    own = None
    if claimant.only is not None:
        own = transaction.peek_or_load(claimant.only)
        if own is None:
            # The job that starts it is still on its way.
            return answer
    _record(transaction, request, answer)
    if request.heartbeat is not None:
        held = [*request.held, *(grant for grant, _ in answer.deferred)]
        if heartbeats.beat(transaction, request.heartbeat, claimant.lease_s, first=request.first):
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
        answer.grants = claim.claim(transaction, claimant, request.slots, search=request.search)
        answer.more_to_claim = 0 < (transaction.look_again_us or 0) <= transaction.now_us
    answer.run_is_over = own is not None and _is_over(own)
    if request.ask_if_idle and not answer.grants:
        answer.nothing_under_way = not _any_under_way(transaction, claimant, own)
    return answer


def record_all(
    transaction: Transaction, claimant: Claimant, reports: list[tuple[ClaimedTask, Report]]
) -> None:
    """For a worker that has gone, and so has no next turn."""
    if exchange(transaction, PollRequest(claimant, reports)).deferred:
        raise Busy("A run that has a result to record is held by another transaction.")


def _record(transaction: Transaction, request: PollRequest, answer: PollResult) -> None:
    for grant, report in request.reports:
        stream = transaction.find(grant.stream)
        # A database that was restored, or has failed over, may never have heard of the task.
        if not (report.task in stream.state.tasks if stream else transaction.is_busy(grant.stream)):
            continue
        if stream is None or (command := task_reports.as_things_stand(transaction, stream, report)) is None:
            answer.deferred.append((grant, report))
            transaction.contended = True
            continue
        try:  # noqa: SIM105
            transaction.execute(stream, command, request.claimant.name)
        except LeaseLost:
            # An unstarted claim that is handed back too late changes nothing.
            pass


def _renew(transaction: Transaction, claimant: Claimant, held: list[ClaimedTask]) -> None:
    now_us = transaction.now_us
    deadline_us = now_us + micros(claimant.lease_s)
    renewals = {(each.stream, each.fence, deadline_us, each.progress) for each in held}
    leases.renew(transaction.connection, list(renewals), now_us)


def _check(transaction: Transaction, held: list[ClaimedTask], answer: PollResult) -> None:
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
    wants = claim.not_paused(transaction, claimant.wants)
    root = None if own is None else own.place
    if own is not None and claim.is_small(own):
        tasks = [task for task in own.state.open.values() if wants(task.action.lane)]
        if any(task.phase not in ("escalated", "waiting") for task in tasks):
            return True
        if not any(task.wait and task.wait.topic is not None for task in tasks):
            return False
    transaction.flush()
    return _any_open(transaction, wants, root) or task_reports.news_is_near(transaction, wants, root)


def _any_open(transaction: Transaction, wants: ready_tasks.Wants, root: int | None) -> bool:
    connection, avoid = transaction.connection, transaction.memory.unreadable
    if root is None and (floors := transaction.floors):
        if ready_tasks.any_open_above(connection, wants, avoid, floors):
            return True
        if not transaction.refresh_tasks():
            return False
    return ready_tasks.any_open(connection, wants, avoid, root)


# An agent is told that there is nothing once rivals have held all the ready tasks for this long.
CLAIM_PATIENCE_S = 0.5


class ExternalClaim(NamedTuple):
    """`version` and `at_us` are those of the TaskClaimed."""

    grant: ClaimedTask
    stream: Stream
    version: int
    at_us: int


def claim_one(transaction: Transaction, claimant: Claimant, heartbeat: Heartbeat) -> ExternalClaim | None:
    heartbeats.beat_for_agent(transaction, heartbeat, claimant.lease_s, claimant.actor)
    # Not by the clock after it, which on a server moves on during a sweep.
    while transaction.now_us == sweep(transaction, claimant):
        transaction.unload()
    grants = claim.claim(transaction, claimant, 1)
    if not grants and transaction.contended:
        raise Busy("Other transactions hold the tasks that are ready.")
    for grant in grants:
        return ExternalClaim(grant, transaction.get(grant.stream), grant.task.version, grant.task.since_us)
    return None


def renew(
    transaction: Transaction,
    stream_id: str,
    claim: ExpireClaim,
    heartbeat: Heartbeat,
    lease_s: float,
    actor: str,
) -> bool | LeaseLost:
    """Whether the holder is asked to stop. A loss is returned, not raised, so that it is committed."""
    stream = transaction.get(stream_id)
    heartbeats.beat_for_agent(transaction, heartbeat, lease_s, actor)
    deadline_us = transaction.now_us + micros(lease_s)
    # A renewal does not outlast a timeout or an undo's grace period.
    transaction.execute(stream, replace(claim, renewed_us=deadline_us), actor)
    task = stream.state.tasks[claim.task]
    if not holds(task, claim.fence):
        return lease_lost(stream.state, task, claim.fence)
    leases.renew(transaction.connection, [(stream_id, claim.fence, deadline_us, None)], transaction.now_us)
    return must_stop(stream.state, task)


def report(
    transaction: Transaction, stream_id: str, command: Report, actor: str
) -> tuple[RunState, bool, LeaseLost | None]:
    """Also whether it was news. A late report's refusal is returned, so that the report is kept."""
    stream = transaction.get(stream_id)
    state, before = stream.state, stream.state.version
    if isinstance(command, CompleteTask):
        task_reports.check_expected(transaction, stream, command)
    transaction.execute(stream, command, actor)
    is_late = state.ended_claims[command.fence] in ("late", "ended_late")
    refusal = lease_lost(state, state.tasks[command.task], command.fence) if is_late else None
    return state, state.version > before, refusal
