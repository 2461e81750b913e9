"""This module holds the transactions in which workers and external agents claim, renew and report on tasks.

A worker does all of that in one transaction, `poll`. An external agent makes a separate call for each:
`claim_for_agent`, `renew_for_agent` and `report_for_agent`.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from orchestrator.clock import steady
from orchestrator.coordination import deferred_work
from orchestrator.coordination.entities.writes import entity_of
from orchestrator.coordination.facts import writes as fact_writes
from orchestrator.durations import micros
from orchestrator.engine.projector import awaited_stream
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, LeaseLost
from orchestrator.events.decoding import Unreadable
from orchestrator.events.types import Failure
from orchestrator.queries import ready_tasks
from orchestrator.queries.ready_tasks import LaneFilter
from orchestrator.rules.budgets import Spend
from orchestrator.rules.claims import CompleteTask, DeferTask, ExpireClaim, MoveTimeout
from orchestrator.rules.failures import FailTask
from orchestrator.rules.handler_registry import Command
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.state_machine import TaskReport
from orchestrator.rules.tasks import LOST_CLAIM_ENDS, holds_claim, is_within_timeout, lease_lost, must_stop
from orchestrator.rules.waits import BeginWait
from orchestrator.scheduling import claim, exchanges, worker_liveness
from orchestrator.scheduling.claim import Claimant, ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, ExchangeCommand, Reply, WorkerReport
from orchestrator.scheduling.lookahead import Lookahead
from orchestrator.scheduling.timers import fire_due_timers
from orchestrator.store.database import Busy
from orchestrator.store.heartbeats import Heartbeat, renew_leases

logger = logging.getLogger("orchestrator")

# An agent is told that there is no task once other transactions have held all the ready ones for this long.
AGENT_LOCK_WAIT_S = 0.5


@dataclass(slots=True)
class PollRequest:
    """A `PollRequest` says what a worker wants done in one transaction."""

    claimant: Claimant
    # What has become of the worker's tasks since its last poll.
    reports: list[tuple[ClaimedTask, WorkerReport]]
    # How many tasks to claim, and whether to search the database for them. See `claim.claim`.
    slots: int = 0
    search: bool = True
    lookahead: Lookahead | None = None
    # The claims to check. If there is a heartbeat, their leases are renewed too.
    held: list[ClaimedTask] = field(default_factory=list)
    heartbeat: Heartbeat | None = None
    # Whether this is the worker's first heartbeat.
    first: bool = False
    # Whether to fire the timers that are due.
    fire_timers: bool = False
    # Whether to set `PollResult.nothing_under_way` if no task is claimed.
    ask_if_idle: bool = False
    # A live view of the claims whose code the worker is running.
    running: Collection[ClaimedTask] = ()


@dataclass(slots=True)
class PollResult:
    """A `PollResult` tells a worker which tasks it has gained or lost in a poll, and when to poll again."""

    at_us: int
    claimed: list[ClaimedTask] = field(default_factory=list)
    # The reports to send again, because another transaction held their run, fact or decision.
    deferred: list[tuple[ClaimedTask, WorkerReport]] = field(default_factory=list)
    lost: list[ClaimedTask] = field(default_factory=list)
    asked_to_stop: list[ClaimedTask] = field(default_factory=list)
    # The exchanges that get replies now, those that wait with their claims, and those that wait without.
    replies: list[tuple[ClaimedTask, Exchange, Reply | None]] = field(default_factory=list)
    kept: list[tuple[ClaimedTask, Exchange]] = field(default_factory=list)
    suspended: list[tuple[ClaimedTask, Exchange]] = field(default_factory=list)
    # When the next timer is due. It is set only if the request asked for timers to be fired.
    next_due_us: int | None = None
    more_to_claim: bool = False
    # No task that this worker could take is ready, running, delayed or about to be woken.
    nothing_under_way: bool = False
    # The one run that this worker is restricted to has ended.
    run_is_over: bool = False


def poll(transaction: Transaction, request: PollRequest) -> PollResult:
    """Records the outcomes of a worker's tasks, renews its leases, fires due timers, and claims tasks."""
    if request.reports:
        transaction.load([claimed.stream for claimed, _ in request.reports])
    claimant, result = request.claimant, PollResult(transaction.now_us)
    only_run = None
    if claimant.only_run is not None:
        only_run = transaction.peek_or_load(claimant.only_run)
        if only_run is None:
            # The job that starts the run has not been committed yet.
            return result
    undecided = _record_reports(transaction, request, result)
    # A function whose wait is over needs a slot again.
    slots = request.slots - sum(exchange.wait is not None for _, exchange, _ in result.replies)
    if request.heartbeat is not None:
        held = [*request.held, *(claimed for claimed, _ in result.deferred)]
        if worker_liveness.record_heartbeat(
            transaction, request.heartbeat, claimant.lease_s, first=request.first
        ):
            for claimed in held:
                claimed.was_renewed = True
        else:
            # A frozen transaction has locked the heartbeat's row, and the rows of the leases that it renewed.
            # Waiting for those rows would fail every poll.
            held = [claimed for claimed in held if not claimed.was_renewed]
        _renew(transaction, claimant, held)
    if request.fire_timers:
        result.next_due_us = fire_due_timers(transaction, claimant)
    if request.held:
        _check_claims(transaction, request.held, result)
    if result.lost:
        # The worker must stop the code of the lost tasks first. Its next poll claims new ones.
        transaction.contended = True
    elif slots > 0 and not (only_run and _is_over(only_run)):
        result.claimed = claim.claim(
            transaction, claimant, slots, search=request.search, lookahead=request.lookahead
        )
        result.more_to_claim = 0 < (transaction.next_poll_us or 0) <= transaction.now_us
    if undecided:
        _keep_if_local(transaction, request, result, undecided)
    result.run_is_over = only_run is not None and _is_over(only_run)
    if request.ask_if_idle and not result.claimed:
        result.nothing_under_way = not _any_under_way(transaction, claimant, only_run)
    return result


def record_all(
    transaction: Transaction, claimant: Claimant, reports: list[tuple[ClaimedTask, WorkerReport]]
) -> None:
    """Records the last task outcomes of a worker that has stopped. Raises `Busy` unless all are recorded."""
    if poll(transaction, PollRequest(claimant, reports)).deferred:
        raise Busy("A run that has a result to record is held by another transaction.")


def _record_reports(
    transaction: Transaction, request: PollRequest, result: PollResult
) -> list[tuple[ClaimedTask, Exchange]]:
    """Records a worker's reports. Returns the exchanges whose fate depends on what the worker claims next."""
    actor, undecided, held_up = request.claimant.name, list[tuple[ClaimedTask, Exchange]](), set[str]()
    for claimed, report in request.reports:
        stream = transaction.find(claimed.stream)
        # After a restore or a failover, or once the run has continued as new, it may lack the task.
        if not (report.task in stream.state.tasks if stream else transaction.is_busy(claimed.stream)):
            if type(report) is Exchange:
                for spend in report.commands if stream and stream.state.continued_version else ():
                    if type(spend) is Spend:
                        _execute(transaction, stream, spend, actor)  # type: ignore[arg-type]
                result.replies.append((claimed, report, None))
            elif stream and stream.state.continued_version and type(report) is CompleteTask:
                _warn_of_forgotten_result(claimed)
            continue
        if stream and isinstance(report, CompleteTask | BeginWait | DeferTask | Exchange):
            _allow_for_delay(transaction, stream, claimed, actor)
        commands = report.commands if isinstance(report, Exchange) else (report,)
        # The reports about one run must stay in order.
        is_done = stream is not None and claimed.stream not in held_up
        for command in commands:
            is_done = is_done and _execute(transaction, stream, command, actor)  # type: ignore[arg-type]
        if stream is None or not is_done:
            pass
        elif type(report) is Exchange:
            if report.on_reply is not None:
                is_done = _settle_exchange(transaction, stream, claimed, report, actor, result, undecided)
        elif (caller := claimed.handed_to) and stream.state.ended_claims.get(claimed.fence) != "completed":
            # The caller has gone on with a result that came too late, so it must begin again.
            _execute(transaction, stream, DeferTask(caller.task.id, caller.fence, 0, interrupted=True), actor)
        if not is_done:
            held_up.add(claimed.stream)
            result.deferred.append((claimed, report))
            transaction.contended = True
    return undecided


def _warn_of_forgotten_result(claimed: ClaimedTask) -> None:
    task = claimed.task
    if task.role == "do" and "undo" in task.node.actions:
        logger.warning(
            "Step %r of run %r gave a result after the run had continued as new, and had forgotten the "
            "call. If that call was undone, check its effect by the idempotency key %s.",
            *(task.node.plan.name, claimed.state.id, claimed.idempotency_key),
        )


def _execute(
    transaction: Transaction, stream: Stream, report: TaskReport | ExchangeCommand, actor: str
) -> bool:
    """Executes a worker's command. Returns False if it must wait for another transaction's lock."""
    if (command := _command_for(transaction, stream, report)) is None:
        return False
    # A claim that has ended can neither be handed back nor begin anything new, and that changes nothing.
    with suppress(LeaseLost):
        transaction.execute(stream, command, actor)
    return True


def _settle_exchange(
    transaction: Transaction,
    stream: Stream,
    claimed: ClaimedTask,
    exchange: Exchange,
    actor: str,
    result: PollResult,
    undecided: list[tuple[ClaimedTask, Exchange]],
) -> bool:
    """Replies to an exchange or lets it wait. Returns False if that must wait for another transaction."""
    match exchanges.verdict_for(transaction, stream.state, exchange):
        case "reply":
            reply = exchanges.reply_for(stream.state.tasks[exchange.task], exchange.known)
            result.replies.append((claimed, exchange, reply))
        case "end":
            result.replies.append((claimed, exchange, None))
        case "keep":
            result.kept.append((claimed, exchange))
        case "keep if local" | "keep if begun":
            undecided.append((claimed, exchange))
        case "wait":
            assert exchange.wait is not None
            if not _execute(transaction, stream, exchange.wait, actor):
                return False
            result.suspended.append((claimed, exchange))
    return True


def _keep_if_local(
    transaction: Transaction,
    request: PollRequest,
    result: PollResult,
    undecided: list[tuple[ClaimedTask, Exchange]],
) -> None:
    """Lets each workflow keep its claim if this worker runs all that it waits for, and suspends the rest."""
    local, has_all = {(each.stream, each.fence) for each in result.claimed}, False
    for claimed, exchange in undecided:
        stream = transaction.get(claimed.stream)
        subtasks = stream.state.tasks[exchange.task].subtasks or ()
        if not has_all and any((stream.id, each.fence) not in local for each in subtasks):
            local.update((each.stream, each.fence) for each in list(request.running))
            has_all = True
        # The poll may have changed the run since the exchange was looked at.
        verdict = exchanges.verdict_for(transaction, stream.state, exchange)
        is_local = subtasks and all(
            each.phase == "running" and (stream.id, each.fence) in local for each in subtasks
        )
        if exchange.is_busy:
            queue = claimed.task.action.queue
            if not any(each.phase == "ready" and each.action.queue == queue for each in subtasks):
                result.kept.append((claimed, exchange))
            else:
                result.replies.append((claimed, exchange, None))
        elif verdict == "keep if local" and is_local:
            result.kept.append((claimed, exchange))
        else:
            assert exchange.wait is not None
            _execute(transaction, stream, exchange.wait, request.claimant.name)
            result.suspended.append((claimed, exchange))
            result.more_to_claim |= verdict == "reply"


def _allow_for_delay(transaction: Transaction, stream: Stream, claimed: ClaimedTask, actor: str) -> None:
    """Moves the timeout of an attempt that ended in time, if its report had to wait, as in an outage."""
    task, now_us = stream.state.tasks[claimed.task.id], transaction.now_us
    if claimed.reported_at is not None and task.timeout_us is not None and task.timeout_us <= now_us:
        left_us = task.timeout_us - now_us + micros(steady() - claimed.reported_at)
        if left_us > 0:
            transaction.execute(stream, MoveTimeout(task.id, claimed.fence, left_us / 1e6), actor)


def _command_for(
    transaction: Transaction, stream: Stream, report: TaskReport | ExchangeCommand
) -> Command | None:
    """Returns the command to execute for a task's reported outcome, after checking what that depends on.

    A result may depend on shared facts (versioned values), and a wait on a fact or a group decision. Returns
    None if another transaction has locked one of those, so the report must wait for the next poll.
    """
    try:
        if type(report) is CompleteTask:
            _check_expected_facts(transaction, stream, report)
            _lock_entity(transaction, stream, report)
        elif type(report) is BeginWait and report.topic is not None:
            version = deferred_work.current_version(transaction, awaited_stream(report), report.after_version)
            if report.kind == "decision" and "on_escalation" in stream.state.graph.hooks:
                decision = transaction.decisions.get(report.topic)
                if decision is not None and decision.escalation is not None:
                    transaction.defer_to_outbox(awaited_stream(report))
            return replace(report, met_by_version=version if version > report.after_version else 0)
    except Busy:
        return None
    except Conflict as conflict:
        assert type(report) is CompleteTask
        return _fail_on_stale_facts(stream.state.tasks[report.task], report, conflict)
    except Unreadable as error:
        deferred_work.log_unreadable(transaction, error, "A step that depends on it escalates.")
        return FailTask(
            report.task, report.fence, Failure(type="StoreError", message=str(error)), escalate=True
        )
    return report


def _lock_entity(transaction: Transaction, stream: Stream, report: CompleteTask) -> None:
    """Locks the entity whose state this result may change, so that the state changes as the run completes.

    Otherwise a caller could see the run's result, and then read the old state.
    """
    root = stream.state if stream.state.lineage is None else transaction.get(stream.root).state
    if (report.new_state or root.new_state) and (entity := entity_of(root)) is not None:
        transaction.registers.lock_and_read(entity)


def _check_expected_facts(transaction: Transaction, stream: Stream, report: CompleteTask) -> None:
    """Raises `Conflict` if a task's result depends on a shared fact (a versioned value) that has changed.

    A result that is a repeat, or that comes after the claim was lost or timed out, is not checked.
    """
    task = stream.state.tasks[report.task]
    if report.expect and holds_claim(task, report.fence) and is_within_timeout(task, transaction.now_us):
        fact_writes.expect(transaction, report.expect, (stream.state.id, task.id))


def _fail_on_stale_facts(task: TaskState, report: CompleteTask, conflict: Conflict) -> FailTask:
    """Returns the failure of a task whose result depends on a shared fact (a value) that has changed.

    The failure is permanent if the step's read of the fact has been stored for replay, because a retry would
    get the same old version.
    """
    stale = [
        [key, version]
        for key, version in (report.expect or {}).items()
        if conflict.current[key].version != version
    ]
    reads = [answer.value for answer in (task.answers or {}).values() if isinstance(answer.value, list)]
    message = str(conflict)
    if is_permanent := any(each in read for each in stale for read in reads):
        key, version = stale[0]
        message = (
            f"Fact {key!r} has moved on from version {version}. The step has made a checkpoint, "
            "a write or a wait since it read that, so it cannot read again."
        )
    return FailTask(
        report.task, report.fence, Failure(type="Conflict", message=message), retry_is_useless=is_permanent
    )


def _renew(transaction: Transaction, claimant: Claimant, held: list[ClaimedTask]) -> None:
    now_us = transaction.now_us
    deadline_us = now_us + micros(claimant.lease_s)
    renewals = {(each.stream, each.fence, deadline_us, each.progress) for each in held}
    renew_leases(transaction.connection, list(renewals), now_us)


def _check_claims(transaction: Transaction, held: list[ClaimedTask], result: PollResult) -> None:
    transaction.load([claimed.stream for claimed in held], lock=False)
    for claimed in held:
        stream = transaction.peek(claimed.stream)
        task = stream.state.tasks.get(claimed.task.id) if stream else None
        if stream is None or task is None or not holds_claim(task, claimed.fence):
            result.lost.append(claimed)
        elif must_stop(stream.state, task):
            result.asked_to_stop.append(claimed)


def _is_over(run: Stream) -> bool:
    return run.state.ended_us is not None and not run.state.open


def _any_under_way(transaction: Transaction, claimant: Claimant, only_run: Stream | None) -> bool:
    """Returns whether a task that the claimant could take is ready, running, delayed or about to be woken."""
    wants = claim.without_paused(transaction, claimant.wants)
    tree_origin = None if only_run is None else only_run.tree_origin
    if only_run is not None and claim.can_search_in_memory(only_run):
        tasks = [task for task in only_run.state.open.values() if wants(task.action.lane)]
        if any(task.phase not in ("escalated", "waiting") for task in tasks):
            return True
        if not any(task.wait and task.wait.topic is not None for task in tasks):
            return False
    transaction.flush()
    return _any_open(transaction, wants, tree_origin) or deferred_work.may_wake_a_task_soon(
        transaction, wants, tree_origin
    )


def _any_open(transaction: Transaction, wants: LaneFilter, tree_origin: int | None) -> bool:
    connection, avoid = transaction.connection, transaction.cache.unreadable
    if tree_origin is None and (floors := transaction.queues.floors):
        if ready_tasks.any_open_above_floors(connection, wants, avoid, floors):
            return True
        # That search can have missed only a task that changed in the meantime.
        if not transaction.queues.refresh_tasks():
            return False
    return ready_tasks.any_open(connection, wants, avoid, tree_origin)


class ExternalClaim(NamedTuple):
    """An `ExternalClaim` is an external agent's claim on a task, with the version and time of its event."""

    claimed: ClaimedTask
    stream: Stream
    version: int
    at_us: int


def claim_for_agent(
    transaction: Transaction, claimant: Claimant, heartbeat: Heartbeat
) -> ExternalClaim | None:
    """Claims one task for an external agent, or returns None if there is no task for it.

    It fires the due timers first, since there may be no worker to do that. It raises `Busy` if other
    transactions hold all the ready tasks.
    """
    worker_liveness.record_agent_heartbeat(transaction, heartbeat, claimant.lease_s, claimant.actor)
    # `now_us` must be read before the call, because on PostgreSQL the clock moves on while timers fire.
    while transaction.now_us == fire_due_timers(transaction, claimant):
        transaction.unload()
    for claimed in claim.claim(transaction, claimant, 1):
        return ExternalClaim(
            claimed, transaction.get(claimed.stream), claimed.task.version, claimed.task.since_us
        )
    if transaction.contended:
        raise Busy("Other transactions hold the tasks that are ready.")
    return None


def renew_for_agent(
    transaction: Transaction,
    stream_id: str,
    claim: ExpireClaim,
    heartbeat: Heartbeat,
    lease_s: float,
    actor: str,
) -> bool | LeaseLost:
    """Renews an external agent's lease, and returns whether the agent is asked to stop.

    If the claim is lost, the error is returned and not raised, so that the claim's expiry is committed.
    """
    stream = transaction.get(stream_id)
    worker_liveness.record_agent_heartbeat(transaction, heartbeat, lease_s, actor)
    deadline_us = transaction.now_us + micros(lease_s)
    # Despite the renewal, the claim ends if its timeout or the grace period of an undo is over.
    transaction.execute(stream, replace(claim, renewed_us=deadline_us), actor)
    task = stream.state.tasks[claim.task]
    if not holds_claim(task, claim.fence):
        return lease_lost(stream.state, task, claim.fence)
    renew_leases(transaction.connection, [(stream_id, claim.fence, deadline_us, None)], transaction.now_us)
    return must_stop(stream.state, task)


def report_for_agent(
    transaction: Transaction, stream_id: str, command: TaskReport, actor: str
) -> tuple[RunState, bool, LeaseLost | None]:
    """Records the outcome that an external agent reports for its task.

    Returns the run's state, whether an event was appended, and a `LeaseLost` error if the agent had already
    lost its claim. The error is returned and not raised, so that the late result is still committed.
    """
    stream = transaction.get(stream_id)
    state, version_before = stream.state, stream.state.version
    if isinstance(command, CompleteTask):
        _check_expected_facts(transaction, stream, command)
    transaction.execute(stream, command, actor)
    is_late = state.ended_claims[command.fence] in LOST_CLAIM_ENDS
    error = lease_lost(state, state.tasks[command.task], command.fence) if is_late else None
    return state, state.version > version_before, error
