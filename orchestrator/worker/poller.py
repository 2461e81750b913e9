"""This module records a worker's results, renews its leases and claims its tasks, in each transaction."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.engine.group_commit import CommitHook
from orchestrator.engine.transaction import Transaction
from orchestrator.rules.claims import MoveTimeout, ReleaseTask
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state_machine import TaskReport
from orchestrator.rules.workers import ReportedStatus
from orchestrator.saga.registry import Registry
from orchestrator.scheduling.claim import Claimant, ClaimedTask
from orchestrator.scheduling.worker_transactions import PollRequest, PollResult, poll
from orchestrator.store.heartbeats import RENEWALS_PER_LEASE
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.crash_isolation import IsolationGate, IsolationTicket
from orchestrator.worker.settings import WorkerSettings

# `Poller`'s docstring describes both sets of states.
PollerState = Literal["working", "draining", "finished"]
LoopState = Literal["responsive", "blocked", "hung"]

# While the log keeps changing, a worker checks for due timers and cancelled tasks this often.
_SWEEP_EVERY_S = 0.02
_PROGRESS_EVERY_S = 0.25
# A transaction that waits longer than this for the database suggests an outage.
_OUTAGE_S = 0.5
_LONGEST_GRACE_S = 3.0
# The range of the pause after finding a run that another transaction has locked.
_SHORTEST_CONTENTION_PAUSE_S = 0.001
_LONGEST_CONTENTION_PAUSE_S = 0.05
# An attempt that has lost its claim counts as hung after this long, or after a lease if that is shorter.
_HUNG_AFTER_S = 5.0
# A cancelled coroutine ends within this long, unless it suppresses the cancellation.
_CANCELLATION_S = 0.25
# Once the run that `app.run` executes has ended, the steps of its child runs get this long to finish.
_CHILDREN_GRACE_S = 1.0
_MAX_CACHED_LANES = 16_384
# A worker with no free slot cannot use new tasks, and checks for cancels no more often than this.
_FULL_PAUSE_S = 0.02
_SHORTEST_PAUSE_S = 0.0005


class PollSchedule:
    """A `PollSchedule` decides when a worker next needs the database, and for which jobs.

    The jobs are a *heartbeat*, which renews the worker's leases, a *sweep*, which fires due timers and finds
    cancelled tasks, and a *search* for ready tasks to claim.
    """

    def __init__(self, lease_s: float, last_heartbeat_us: int | None) -> None:
        # The database may hold ready tasks that the worker has not seen.
        self.search_due = True
        # The worker holds nothing, so its next poll should ask whether any work is left for it.
        self.idle_check_due = False
        # An attempt has reported progress, which the next heartbeat writes.
        self.has_progress = False
        # When a task that a rate limit, a `RetryAfter`, a breaker or `steal_after` delays may be claimed.
        self.next_claim_us: int | None = None
        self._heartbeat_every_us = micros(lease_s) // RENEWALS_PER_LEASE
        # The time of the last heartbeat, by the log's clock and by the monotonic clock.
        self._heartbeat_us = last_heartbeat_us
        self._heartbeat_at = 0.0
        self._next_timer_us: int | None = None
        self._has_unswept_changes = True
        self._sweep_after = 0.0
        self._is_sweep_postponed = False
        self._contention_pause_s = self._contention_pause_until = 0.0

    def contention_pause_s(self) -> float:
        """Returns how much longer to wait before retrying what another transaction had locked."""
        return max(self._contention_pause_until - steady(), 0) if self._contention_pause_s else 0

    def heartbeat_is_due(self, now_us: int) -> bool:
        if self.has_progress and steady() - self._heartbeat_at > _PROGRESS_EVERY_S:
            return True
        # The log's clock can also be set back.
        return self._heartbeat_us is None or abs(now_us - self._heartbeat_us) >= self._heartbeat_every_us

    def sweep_is_due(self, now_us: int) -> bool:
        return steady() >= self._sweep_after if self._has_unswept_changes else self.timer_is_due(now_us)

    def sweep_is_postponed(self) -> bool:
        return self._is_sweep_postponed and steady() < self._sweep_after

    def timer_is_due(self, now_us: int) -> bool:
        return self._next_timer_us is not None and now_us >= self._next_timer_us

    def claim_is_due(self, now_us: int) -> bool:
        return self.next_claim_us is not None and now_us >= self.next_claim_us

    def on_contention(self, is_contended: bool) -> None:
        """Lengthens the worker's backoff if its last poll met another transaction's lock, or resets it."""
        if is_contended:
            longer_s = max(self._contention_pause_s * 1.5, _SHORTEST_CONTENTION_PAUSE_S)
            self._contention_pause_s = min(longer_s, _LONGEST_CONTENTION_PAUSE_S)
            self._contention_pause_until = steady() + self._contention_pause_s
        else:
            self._contention_pause_s = 0

    def on_database_wait(self, waited_s: float) -> None:
        """Postpones the worker's next check of timers if `waited_s` suggests a database outage.

        That check expires leases, so other workers first get time to renew theirs. It is postponed only once.
        """
        if waited_s > _OUTAGE_S and not self._is_sweep_postponed:
            self._is_sweep_postponed = self._has_unswept_changes = True
            self._sweep_after = steady() + min(max(waited_s / 2, _OUTAGE_S), _LONGEST_GRACE_S)

    def on_log_changed(self) -> None:
        self._has_unswept_changes = True

    def on_heartbeat(self, at_us: int) -> None:
        self._heartbeat_us, self._heartbeat_at = at_us, steady()

    def on_sweep(self, next_timer_us: int | None) -> None:
        self._has_unswept_changes = self._is_sweep_postponed = False
        self._next_timer_us, self._sweep_after = next_timer_us, steady() + _SWEEP_EVERY_S

    def on_claim(self, retry_us: int | None, *, searched: bool) -> None:
        """Notes `retry_us`, the time at which a task that is being held back may become claimable.

        An earlier time that is already noted is kept, unless the poll has `searched` all the ready tasks.
        """
        times = [retry_us] if searched else [retry_us, self.next_claim_us]
        self.next_claim_us = min(filter(None, times), default=None)


class _LostAttempt(NamedTuple):
    """A `_LostAttempt` pairs an attempt with the time at which it lost its claim."""

    attempt: RunningAttempt
    lost_at: float


class LostAttempts:
    """A `LostAttempts` tracks the attempts that are still running although they have lost their claims."""

    def __init__(self, lease_s: float) -> None:
        self._hung_after_s = min(lease_s, _HUNG_AFTER_S)
        self._lost: dict[ClaimedTask, _LostAttempt] = {}

    def add(self, claim: ClaimedTask, attempt: RunningAttempt) -> None:
        if attempt.may_still_report():
            self._lost[claim] = _LostAttempt(attempt, steady())

    def discard(self, claim: ClaimedTask) -> None:
        self._lost.pop(claim, None)

    def attempts(self) -> list[RunningAttempt]:
        return [each.attempt for each in list(self._lost.values())]

    def any_being_cancelled(self) -> bool:
        """Returns whether a coroutine has only just been cancelled, and is probably about to end.

        The worker claims nothing meanwhile: a compensation that began too early would have to run again.
        """
        lost = list(self._lost.values())
        return any(each.attempt.is_on_loop and steady() - each.lost_at < _CANCELLATION_S for each in lost)

    def find_hung(self) -> dict[ClaimedTask, RunningAttempt]:
        """Returns the attempts that are still running long after they lost their claims.

        It also stops tracking the attempts that will never deliver an outcome.
        """
        self._lost = {claim: each for claim, each in self._lost.items() if each.attempt.may_still_report()}
        cutoff = steady() - self._hung_after_s
        return {claim: each.attempt for claim, each in self._lost.items() if each.lost_at < cutoff}


class Poller(CommitHook):
    """A `Poller` holds a worker's claims, and does its database work: results, lease renewals and claims.

    That work is a *poll*. It joins each group commit (a transaction that the threads of a process share). So
    a run that is started in this process is claimed in the same commit, and a step's own thread can record
    its result and continue with the next step.

    Most workers run until they are stopped. A *self-ending* worker ends when it runs out of work: that of
    `app.run`, that of `app.drain`, and one with `until_idle=True`. The worker of `app.run` is also limited to
    one run and its descendants.

    `state` only moves forward, through these states:

    - `working`: the poller claims tasks, renews leases and records results. `drain` moves it to `draining`,
      when the worker is told to stop or is about to restart its process, or when the run that it is limited
      to has ended. A self-ending worker goes straight to `finished` once it holds nothing and a poll finds no
      work left.
    - `draining`: the poller claims nothing, but still renews leases and records results. It moves to
      `finished` once it has no running attempt and no unrecorded result, or when its grace period ends.
    - `finished`: the poller takes no part in transactions, and the worker's loop ends. `finish` moves it here
      from any state. If the cause was an error in a transaction, `error` holds that error.

    `loop_state` describes the event loop, and `BlockedLoopGuard` sets it:

    - `responsive`: async steps may be claimed.
    - `blocked`: async steps are skipped. A self-ending worker waits until it can claim them.
    - `hung`: an attempt that has lost its claim blocks the loop. Async steps are skipped, and not waited for.

    Any thread may add to `incoming`, and call the methods that are marked as safe in any thread. The worker's
    own thread calls `set_loop_state`, `needs_poll` and `finish_if_drained`, which may change `loop_state`,
    `state` and the schedule. All other changes are made by the thread that runs the current group commit.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        registry: Registry,
        start_attempt: Callable[[ClaimedTask], RunningAttempt],
        wake_worker: Callable[[], None],
        now_us: Callable[[], int],
        gate: IsolationGate,
    ) -> None:
        self.state: PollerState = "working"
        self.loop_state: LoopState = "responsive"
        self.error: Exception | None = None
        # Outcomes arrive in `incoming`, and then wait in `reports` until they are committed.
        self.incoming: deque[tuple[ClaimedTask, TaskReport]] = deque()
        self.reports: list[tuple[ClaimedTask, TaskReport]] = []
        self.running: dict[ClaimedTask, RunningAttempt] = {}
        self.lost = LostAttempts(settings.lease_s)
        # The lost attempts that counted as hung at the latest heartbeat.
        self.hung: dict[ClaimedTask, RunningAttempt] = {}
        self.isolation = IsolationTicket(gate, self.running, settings.lease_s)
        self.claimant = Claimant(
            settings.name,
            settings.lease_s,
            self._can_run,
            settings.only_run,
            self._latest_plan,
            self.isolation.admit_suspect,
            policy_for=registry.policy_for,
        )
        # When a transaction that included this poller last committed.
        self.committed_at = 0.0
        # The worker's state in its latest heartbeat, if it has written one.
        self.heartbeat_state: str | None = None
        self._settings = settings
        self._registry = registry
        self._start_attempt = start_attempt
        self._wake_worker = wake_worker
        self._now_us = now_us
        self._gate = gate
        self._schedule = PollSchedule(settings.lease_s, now_us() if settings.kind == "guest" else None)
        # The lock is reentrant because a signal handler may call `drain` while its own thread holds it.
        self._state_lock = threading.RLock()
        # When the grace period of `draining` ends, if there is one.
        self._finish_at: float | None = None
        # A description of the code that blocks the event loop, for the heartbeat.
        self._loop_blocked_by: str | None = None
        self._has_skipped_async_steps = False
        # For each lane that this worker can run, whether the lane's function is async.
        self._lane_is_async: dict[str, bool] = {}
        # The database's count of changes by other processes, as of the last poll.
        self._epoch: int | None = None
        # The poll that is in the current transaction, and how many relevant events that poll has seen.
        self._uncommitted: tuple[PollRequest, PollResult] | None = None
        self._events_seen = 0
        # For the worker of `app.run`: its run's version after the last transaction that read the run.
        self._run_version = 0

    # State changes

    def drain(self) -> None:
        """Stops claiming, and lets the running attempts finish. Safe in any thread or signal handler."""
        with self._state_lock:
            if self.state == "working":
                self.state = "draining"

    def finish(self) -> None:
        """Ends the worker's polling for good, even if attempts are still running. Safe in any thread."""
        with self._state_lock:
            self.state = "finished"

    def finish_if_drained(self) -> None:
        """Ends the worker's polling if it is draining, and has no running attempt or unrecorded result."""
        if self.state == "draining" and not (self.running or self.reports):
            self.finish()

    def set_loop_state(self, state: LoopState, blocked_by: str | None = None) -> None:
        """Records whether the event loop is blocked, and searches for async steps once it has recovered."""
        before, self.loop_state, self._loop_blocked_by = self.loop_state, state, blocked_by
        if state == "responsive":
            self._has_skipped_async_steps = False
            if before != "responsive":
                self.request_search()

    # For the worker's loop

    def needs_poll(self, epoch: int) -> bool:
        """Returns whether the worker should start a transaction now.

        `epoch` is a counter that rises when another process may have committed something, such as a new task.
        """
        if self._finish_at is not None and steady() > self._finish_at:
            self.finish()
        if self._has_pending_work():
            return True
        schedule = self._schedule
        if epoch != self._epoch:
            if self._free_slots():
                return True
            schedule.on_log_changed()
        now_us = self._now_us()
        if self._free_slots() and schedule.claim_is_due(now_us) and not schedule.contention_pause_s():
            return True
        return schedule.sweep_is_due(now_us) or self._heartbeat_is_due(now_us)

    def pause_s(self, longest_s: float) -> float:
        """Returns how long the worker may sleep before it checks again whether it needs the database."""
        if not self._free_slots():
            longest_s = max(longest_s, _FULL_PAUSE_S)
        elif (claim_us := self._schedule.next_claim_us) is not None:
            longest_s = min(longest_s, max((claim_us - self._now_us()) / 1e6, _SHORTEST_PAUSE_S))
        return min(longest_s, self._settings.lease_s / 10, self._schedule.contention_pause_s() or longest_s)

    @property
    def next_claim_us(self) -> int | None:
        return self._schedule.next_claim_us

    def request_search(self) -> None:
        """Makes the worker search for ready tasks even if the log seems unchanged. Safe in any thread."""
        self._epoch = None
        self._wake_worker()

    def on_progress(self) -> None:
        """Makes the worker write its attempts' progress soon. Safe in any thread."""
        self._schedule.has_progress = True

    # The commit hook

    def prefetch(self, transaction: Transaction) -> None:
        if self.state != "finished":
            self._collect_incoming()
            transaction.load([claim.stream for claim, _ in self.reports])

    def before_commit(self, transaction: Transaction) -> None:
        self._uncommitted = None
        if self.state == "finished":
            return
        # On PostgreSQL, a report that came after `prefetch` would cost another round trip, so it waits.
        if transaction.connection.is_only_writer:
            self._collect_incoming()
        if transaction.epoch != self._epoch:
            self._epoch, self._schedule.search_due = transaction.epoch, True
            self._schedule.on_log_changed()
        # This is set before the gate is read, so that of two workers at least one sees the other.
        self._events_seen, self.isolation.is_claiming = 0, True
        request = self._build_request(transaction)
        self.isolation.is_claiming = request is not None and request.slots > 0
        if request:
            self._uncommitted = request, poll(transaction, request)
            self._events_seen = self._relevant_events(transaction)

    def after_commit(self, transaction: Transaction) -> None:
        if self.state == "finished":
            return
        if self._uncommitted is not None:
            self._apply_result(*self._uncommitted, transaction)
            self._uncommitted = None
        self.committed_at = steady()
        self._schedule.on_database_wait(self.committed_at - transaction.asked_at)
        if events := self._relevant_events(transaction):
            self._schedule.on_log_changed()
            self._schedule.search_due |= events != self._events_seen
            if self.claimant.only_run is not None and (run := transaction.peek(self.claimant.only_run)):
                self._run_version = run.state.version
        if self.state != "working":
            self.finish_if_drained()
            if self.state != "draining":
                self._wake_worker()

    def on_idle(self) -> None:
        if self._has_pending_work():
            self._wake_worker()

    def on_error(self, error: Exception) -> None:
        self.error = error
        self.finish()
        self._wake_worker()

    def _collect_incoming(self) -> None:
        while self.incoming:
            claim, report = self.incoming.popleft()
            self.reports.append((claim, report))
            # Every report but a `MoveTimeout` ends its attempt.
            if type(report) is not MoveTimeout and self.running.pop(claim, None) is None:
                self.lost.discard(claim)

    def _build_request(self, transaction: Transaction) -> PollRequest | None:
        """Returns what the worker needs from this transaction, such as new claims, or None for nothing."""
        schedule, slots = self._schedule, self._free_slots()
        # Reading PostgreSQL's clock costs a round trip, which a transaction with nothing to do is spared.
        now_us = transaction.now_us if transaction.connection.is_only_writer else self._now_us()
        sweep = schedule.idle_check_due or schedule.sweep_is_due(now_us)
        if sweep:
            # The wait is measured after this query, because a pooler keeps clients waiting through an outage.
            now_us = transaction.now_us
            schedule.on_database_wait(steady() - transaction.asked_at)
            if schedule.sweep_is_postponed():
                sweep = schedule.idle_check_due = False
        beat = self._heartbeat_is_due(now_us)
        schedule.search_due |= schedule.claim_is_due(now_us)
        search = schedule.search_due or sweep or beat
        if not (self.reports or sweep or beat or (slots and (search or self._relevant_events(transaction)))):
            return None
        request = PollRequest(self.claimant, self.reports, slots, search=search, fire_timers=sweep)
        request.ask_if_idle = sweep and self._settings.until != "stopped" and not self.running
        if sweep or beat:
            request.held = list(self.running)
        if beat:
            schedule.has_progress = False
            request.first = self.heartbeat_state is None
            state: ReportedStatus = "working" if self.state == "working" else "draining"
            heartbeat = self._settings.heartbeat(state, self._registry.codes())
            request.heartbeat = heartbeat._replace(blocked_by=self._loop_blocked_by)
        return request

    def _apply_result(self, request: PollRequest, result: PollResult, transaction: Transaction) -> None:
        """Acts on the outcome of the worker's committed transaction.

        It schedules the next poll, stops the attempts that have lost their claims, and starts the claimed
        tasks.
        """
        schedule, is_contended = self._schedule, transaction.contended
        self.reports = result.deferred
        schedule.search_due = is_contended or len(result.claimed) >= request.slots
        schedule.on_contention(is_contended)
        if request.fire_timers:
            schedule.on_sweep(result.next_due_us)
        if request.slots and (transaction.next_poll_us or schedule.next_claim_us):
            schedule.on_claim(transaction.next_poll_us, searched=request.search)
        if request.heartbeat is not None:
            self.heartbeat_state = request.heartbeat.state
            schedule.on_heartbeat(result.at_us)
            self.hung = self.lost.find_hung()
        for claim in result.lost:
            (attempt := self.running.pop(claim)).abandon()
            self.lost.add(claim, attempt)
        for claim in result.asked_to_stop:
            self.running[claim].ask_to_stop()
        for claim in result.claimed:
            if self.state == "working":
                self.running[claim] = self._start_attempt(claim)
            else:
                self.reports.append((claim, ReleaseTask(claim.task.id, claim.fence)))
        if self._gate.owner is self.isolation:
            self.isolation.on_owner_commit(result.claimed)
        self.isolation.is_claiming = False
        if self._settings.until != "stopped":
            self._finish_if_out_of_work(request, result, is_contended=is_contended)

    def _finish_if_out_of_work(self, request: PollRequest, result: PollResult, *, is_contended: bool) -> None:
        """Ends a worker that runs only until it is out of work, if this poll has found no work left.

        If the worker is limited to one run and that run has ended, the worker drains for a short time first.
        """
        is_idle = not (self.running or self.reports or is_contended or self.lost.any_being_cancelled())
        nothing_is_due = (
            self._settings.until == "drained"
            and request.ask_if_idle
            and not (self._schedule.timer_is_due(result.at_us) or result.more_to_claim)
        )
        awaits_loop = self._has_skipped_async_steps and self.loop_state != "hung"
        if is_idle and not awaits_loop and (nothing_is_due or result.nothing_under_way):
            self.finish()
        if result.run_is_over:
            self._finish_at = self._finish_at or steady() + _CHILDREN_GRACE_S
            self.drain()
        self._schedule.idle_check_due = is_idle and not request.ask_if_idle

    def _can_run(self, lane_text: str) -> bool:
        """Returns whether the worker may now claim from a lane (tasks that the same workers can claim)."""
        # Only a positive answer is cached, because a saga may be registered later.
        if lane_text not in self._lane_is_async:
            lane = read_lane(lane_text)
            if lane.code is None or not (self._settings.serves(lane) and self._registry.has(lane.code)):
                return False
            if len(self._lane_is_async) >= _MAX_CACHED_LANES:
                self._lane_is_async.clear()
            program = self._registry.program(lane.code.saga, lane.code.version)
            self._lane_is_async[lane_text] = program is not None and program.functions[lane.code].is_async
        if self.loop_state != "responsive" and self._lane_is_async[lane_text]:
            self._has_skipped_async_steps = True
            return False
        return True

    def _latest_plan(self, saga: str) -> Graph | None:
        program = self._registry.latest(saga)
        return None if program is None else program.graph

    def _free_slots(self) -> int:
        """Returns how many tasks the worker may claim now."""
        if self.state != "working" or self.lost.any_being_cancelled():
            return 0
        if self._gate.owner is not None and not self.isolation.may_claim:
            return 0
        return self._settings.concurrency - len(self.running)

    def _has_pending_work(self) -> bool:
        """Returns whether the worker already has a reason for a transaction, such as a result to record.

        Timers, heartbeats and changes by other processes are not considered here.
        """
        if self.incoming:
            return True
        if self._schedule.contention_pause_s():
            return False
        if self.reports or self._schedule.idle_check_due:
            return True
        if self.state == "working":
            return self._schedule.search_due and self._free_slots() > 0
        return not self.running

    def _heartbeat_is_due(self, now_us: int) -> bool:
        has_begun_draining = self.state != "working" and self.heartbeat_state == "working"
        return has_begun_draining or self._schedule.heartbeat_is_due(now_us)

    def _relevant_events(self, transaction: Transaction) -> int:
        """Returns a measure of the events that this transaction has written and that concern the worker.

        It is 0 if there are none, and rises with each one, so a change means that new tasks may be ready.
        """
        if self.claimant.only_run is None:
            return transaction.appended
        run = transaction.peek(self.claimant.only_run)
        if run is None:
            return 0
        return run.state.version - self._run_version + (transaction.appended if run.state.children else 0)
