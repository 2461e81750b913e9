"""This module records a worker's results, renews its leases and claims its tasks, in each transaction."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from orchestrator.clock import steady
from orchestrator.engine.group_commit import CommitHook, Engine
from orchestrator.engine.transaction import Transaction
from orchestrator.rules.claims import CompleteTask, MoveTimeout, ReleaseTask
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.workers import ReportedStatus
from orchestrator.saga.registry import Registry
from orchestrator.scheduling.claim import Claimant, ClaimedTask
from orchestrator.scheduling.exchanges import Exchange, WorkerReport
from orchestrator.scheduling.lookahead import Lookahead
from orchestrator.scheduling.sweep_preview import SweepPreview
from orchestrator.scheduling.worker_transactions import PollRequest, PollResult, poll
from orchestrator.store.connection import Topic, queue_topic
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.crash_isolation import IsolationGate, IsolationTicket
from orchestrator.worker.poll_schedule import PollSchedule
from orchestrator.worker.settings import WorkerSettings
from orchestrator.worker.waiting_callers import WaitingCallers

# `Poller`'s docstring describes both sets of states.
PollerState = Literal["working", "draining", "finished"]
LoopState = Literal["responsive", "blocked", "hung"]

# An attempt that has lost its claim counts as hung after this long, or after a lease if that is shorter.
_HUNG_AFTER_S = 5.0
# A cancelled coroutine ends within this long, unless it suppresses the cancellation.
_CANCELLATION_S = 0.25
# Once the run that `app.run` executes has ended, the steps of its child runs get this long to finish.
_CHILDREN_GRACE_S = 1.0
_MAX_CACHED_LANES = 16_384
# A worker with no free slot cannot use new tasks, and checks for cancels no more often than this.
_FULL_PAUSE_S = 0.02
# A worker that has anything under way sleeps no longer than this, so other threads need not wake it.
_BUSY_PAUSE_S = 0.015
# A worker that has had no commit for this long, although one is under way, sleeps for longer.
_HELD_UP_S = 0.03
_HELD_UP_PAUSE_S = 0.25
_SHORTEST_PAUSE_S = 0.0005
_SHORTEST_TIMER_PAUSE_S = 0.004
# Results go in a commit of their own, beside one that is on its way, only if there are at least this many.
_MIN_OVERLAPPING_REPORTS = 8
_MAX_COMMITS_SKIPPED = 5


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
        if not self._lost:
            return False
        lost = list(self._lost.values())
        return any(each.attempt.is_on_loop and steady() - each.lost_at < _CANCELLATION_S for each in lost)

    def find_hung(self) -> dict[ClaimedTask, RunningAttempt]:
        """Returns the attempts that are still running long after they lost their claims.

        It also stops tracking the attempts that will never deliver an outcome.
        """
        self._lost = {claim: each for claim, each in self._lost.items() if each.attempt.may_still_report()}
        cutoff = steady() - self._hung_after_s
        return {claim: each.attempt for claim, each in self._lost.items() if each.lost_at < cutoff}


@dataclass(slots=True)
class _Poll:
    """A `_Poll` holds a worker's part in one transaction, until that transaction has ended."""

    reports: list[tuple[ClaimedTask, WorkerReport]]
    request: PollRequest | None = None
    result: PollResult | None = None
    preview: SweepPreview | None = None
    has_searched: bool = False
    # How many events that concern the worker the transaction had when the poll ended.
    events_seen: int = 0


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
    `state` and the schedule. All other changes are made in the commit hook's methods, one thread at a time.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        registry: Registry,
        start_attempt: Callable[[ClaimedTask], RunningAttempt],
        wake_worker: Callable[[], None],
        engine: Engine,
        gate: IsolationGate,
    ) -> None:
        self.state: PollerState = "working"
        self.loop_state: LoopState = "responsive"
        self.error: Exception | None = None
        # Outcomes arrive in `incoming`, and then wait in `reports` until they are committed.
        self.incoming: deque[tuple[ClaimedTask, WorkerReport]] = deque()
        self.reports: list[tuple[ClaimedTask, WorkerReport]] = []
        self.running: dict[ClaimedTask, RunningAttempt] = {}
        # The attempts that have sent an exchange with a wait, and still have their claims. They take no slot.
        self.waiting: dict[ClaimedTask, RunningAttempt] = {}
        self.callers = WaitingCallers()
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
            lambda won: self.isolation.admit_suspect([*won, *self._uncommitted_claims()]),
            policy_for=registry.policy_for,
        )
        # The notifications that make the worker check for timers and cancels, and all that it listens to.
        # A worker that ends when out of work may be waiting for a run that other workers finish.
        self._sweep_topics: list[Topic] = ["work"] if settings.until == "stopped" else ["work", "settled"]
        self.topics: list[Topic] = [*self._sweep_topics, *map(queue_topic, settings.queues or ())]
        if settings.queues is None:
            self.topics.append("ready")
        # When a transaction that included this poller last committed.
        self.committed_at = 0.0
        # The worker's state in its latest heartbeat, if it has written one.
        self.heartbeat_state: str | None = None
        self._settings = settings
        self._registry = registry
        self._start_attempt = start_attempt
        self._wake_worker = wake_worker
        self._engine = engine
        self._now_us = engine.database.now_us
        self._gate = gate
        self._schedule = PollSchedule(settings.lease_s, self._now_us() if settings.kind == "guest" else None)
        self._lookahead = Lookahead(settings.name, self._can_run, settings.concurrency)
        # The lock is reentrant because a signal handler may call `drain` while its own thread holds it.
        self._state_lock = threading.RLock()
        # When the grace period of `draining` ends, if there is one.
        self._finish_at: float | None = None
        # A description of the code that blocks the event loop, for the heartbeat.
        self._loop_blocked_by: str | None = None
        self._has_skipped_async_steps = False
        # For each lane that this worker can run, whether the lane's function is async.
        self._lane_is_async: dict[str, bool] = {}
        # The database's counts of other processes' changes as of the last poll: all of them, those of the
        # worker's topics, and those that call for a sweep.
        self._database_epoch: int | None = None
        self._epoch: int | None = None
        self._sweep_epoch: int | None = None
        # The polls of the transactions that have not ended.
        self._polls: dict[Transaction, _Poll] = {}
        # With this many results, a commit is worth preparing while another is on its way.
        self._overlapping_reports = max(settings.concurrency // 2, _MIN_OVERLAPPING_REPORTS)
        self._last_poll_had_waited = True
        # How many callers' commits have gone without the results that are waiting.
        self._commits_skipped = 0
        # A thread of the pool has been asked to commit, and has not begun yet.
        self._is_commit_requested = False
        # The last commit has failed, so the worker's own thread must make the next, and retry it.
        self._has_failed = False
        # The worker's own thread is asleep for so long that the next commit must wake it.
        self._is_in_long_pause = False
        # That thread sleeps longer than usual during a commit, so a commit that frees a slot must wake it.
        self._has_stretched_pause = False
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
        if self.state == "draining" and not (self.running or self.waiting or self.reports or self._polls):
            self.finish()

    def set_loop_state(self, state: LoopState, blocked_by: str | None = None) -> None:
        """Records whether the event loop is blocked, and searches for async steps once it has recovered."""
        before, self.loop_state, self._loop_blocked_by = self.loop_state, state, blocked_by
        if state == "responsive":
            self._has_skipped_async_steps = False
            if before != "responsive":
                self.request_search()

    # For the worker's loop

    def needs_poll(self) -> bool:
        """Returns whether the worker should start a transaction now."""
        if self._finish_at is not None and steady() > self._finish_at:
            self.finish()
        if self._has_pending_work():
            return True
        schedule, database = self._schedule, self._engine.database
        if database.epoch_of(self.topics) != self._epoch:
            if self._free_slots() and not schedule.searches.pause_s():
                return True
            if self._epoch is None or database.epoch_of(self._sweep_topics) != self._sweep_epoch:
                schedule.on_log_changed()
        now_us = self._now_us()
        if self._free_slots() and schedule.claim_is_due(now_us) and not schedule.contention_pause_s():
            return True
        return schedule.sweep_is_due(now_us) or self._heartbeat_is_due(now_us)

    def pause_s(self, longest_s: float) -> float:
        """Returns how long the worker may sleep before it checks again whether it needs the database."""
        # This is set first, so that a commit which ends meanwhile either is seen here or wakes the worker.
        self._is_in_long_pause = True
        schedule, now_us = self._schedule, self._now_us()
        longest_s = schedule.searches.pause_s() or longest_s
        # While a commit is under way, there is nothing to do until it ends.
        self._has_stretched_pause = longest_s < _BUSY_PAUSE_S and not self._engine.is_idle
        if not self._engine.is_idle:
            is_held_up = steady() - self.committed_at > _HELD_UP_S
            longest_s = max(longest_s, _HELD_UP_PAUSE_S) if is_held_up else _BUSY_PAUSE_S
        elif self._is_busy():
            longest_s = min(longest_s, _BUSY_PAUSE_S)
        if not self._free_slots():
            longest_s = max(longest_s, _FULL_PAUSE_S)
        elif schedule.next_claim_us is not None:
            longest_s = min(longest_s, max((schedule.next_claim_us - now_us) / 1e6, _SHORTEST_PAUSE_S))
        pause_s = min(
            longest_s,
            max(schedule.seconds_until_timer(now_us), _SHORTEST_TIMER_PAUSE_S),
            self._settings.lease_s / 10,
            schedule.contention_pause_s() or longest_s,
        )
        self._is_in_long_pause = pause_s > _FULL_PAUSE_S
        return pause_s

    def deliver(self, claim: ClaimedTask, report: WorkerReport) -> None:
        """Takes an attempt's outcome, and sees that a transaction records it. Safe in any thread.

        If a commit is under way, the next one includes the outcome, or else `on_room` asks for a commit.
        """
        claim.reported_at = steady()
        early = self.callers.take_for_result(claim, report) if type(report) is CompleteTask else None
        self.incoming.append((claim, report))
        if early is not None:
            # The caller is about to ask for a commit. If it takes long, the worker's own thread commits.
            early[0].reply(early[1])
        elif not self._is_commit_requested and (self._engine.is_idle or self._is_worth_overlapping()):
            self._request_commit(is_last_act=type(report) not in (MoveTimeout, Exchange))

    def interrupt(self, claim: ClaimedTask, exchange: Exchange) -> None:
        """Sends an exchange that waits with its claim into another poll. Safe in any thread."""
        if found := self.callers.take(claim):
            self.deliver(*found)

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
        if self.state == "finished":
            return
        is_announced = (
            transaction.epoch != self._database_epoch or self._epoch is None
        ) and self._note_changes()
        self._database_epoch = transaction.epoch
        self._lookahead.begin(self._epoch or 0, is_announced=is_announced)
        # While callers commit one after another, a few results wait for more, which is cheaper for all.
        are_few = 0 < 2 * len(self.incoming) < self._settings.concurrency
        if transaction.has_callers and are_few and self._commits_skipped < _MAX_COMMITS_SKIPPED:
            self._commits_skipped += 1
        elif self.incoming:
            self._collect_incoming()
        # The runs of a commit that is on its way are not in the cache, so their results wait for it.
        in_flight, reports = transaction.runs.in_flight, self.reports[:]
        if in_flight is not None or self._polls:
            sent, held_up = {id(each) for each in self._uncommitted_reports()}, in_flight or ()
            reports = [each for each in reports if not (id(each) in sent or each[0].stream in held_up)]
        self._polls[transaction] = _Poll(reports)
        if reports:
            transaction.load([claim.stream for claim, _ in reports])

    def before_commit(self, transaction: Transaction) -> None:
        current = self._polls.get(transaction)
        if current is None or self.state == "finished":
            return
        # This is set before the gate is read, so that of two workers at least one sees the other.
        self.isolation.is_claiming = True
        request, wants_preview = self._build_request(transaction, current.reports)
        if request is not None:
            current.request, current.result = request, poll(transaction, request)
            current.events_seen = self._relevant_events(transaction)
            if current.reports:
                self._last_poll_had_waited = transaction.connection.has_waited
        self.isolation.is_claiming = len(self._polls) > 1 or bool(current.result and current.result.claimed)
        if wants_preview:
            current.preview = SweepPreview(transaction, self._held(), self._now_us())
        if self.claimant.only_run is None and self.state == "working":
            current.has_searched = self._lookahead.read_ahead(transaction)
        if wants_preview or self._gate.owner is not None:
            transaction.must_commit_alone = True

    def after_commit(self, transaction: Transaction) -> None:
        if (current := self._polls.get(transaction)) is None:
            return
        self._lookahead.after_commit(transaction)
        if self.state != "finished":
            self._apply(current, transaction)
        del self._polls[transaction]
        self.isolation.is_claiming = bool(self._polls)
        if self.state != "working":
            self.finish_if_drained()
        if (
            self.state == "finished"
            or self._is_in_long_pause
            or (self._has_stretched_pause and self._free_slots())
        ):
            self._wake_worker()

    def after_rollback(self, transaction: Transaction) -> None:
        self._polls.pop(transaction, None)
        self._lookahead.after_rollback(transaction)
        self.isolation.is_claiming = bool(self._polls)
        self._schedule.search_due = True

    def on_room(self) -> None:
        if self._is_commit_requested:
            return
        if not self._engine.is_idle:
            if self.incoming and self._is_worth_overlapping():
                self._request_commit()
        elif self.incoming:
            self._request_commit()
        elif self._has_pending_work() or (self._has_unseen_change() and not self._has_failed):
            self._wake_worker()

    def on_error(self, error: Exception) -> None:
        self.error = error
        self.finish()
        self._wake_worker()

    def _note_changes(self) -> bool:
        """Schedules a search or a sweep for what other processes may have changed since the last poll.

        Returns whether notifications have announced ready tasks, and nothing else.
        """
        database, schedule, known = self._engine.database, self._schedule, self._epoch
        epoch, sweep_epoch = database.epoch_of(self.topics), database.epoch_of(self._sweep_topics)
        if epoch == known:
            return False
        if known is None:
            self._lookahead.forget()
        is_announced = known is not None and sweep_epoch == self._sweep_epoch
        self._epoch, self._sweep_epoch, schedule.search_due = epoch, sweep_epoch, True
        if not is_announced:
            schedule.on_log_changed()
        return is_announced

    def _request_commit(self, *, is_last_act: bool = False) -> None:
        """Asks a thread of the pool to commit the results, once the waiting steps have begun."""
        if self._has_failed:
            self._wake_worker()
            return
        self._is_commit_requested = True
        try:
            self._engine.threads.submit(self._commit_results, is_last_act=is_last_act)
        except RuntimeError:
            self._wake_worker()

    def _commit_results(self) -> None:
        self._is_commit_requested = False
        if self.state == "finished":
            return
        try:
            if self.incoming and (self._engine.is_idle or self._is_worth_overlapping()):
                self._engine.run_hooks_from_pool()
        except Exception:
            # The results are kept. The worker's own thread tries again, and logs the error.
            self._has_failed = True
            self._wake_worker()

    def _is_worth_overlapping(self) -> bool:
        """Returns whether to commit the waiting results now, beside the commit that is on its way."""
        has_waited = self._commits_skipped >= _MAX_COMMITS_SKIPPED - 1
        return (
            len(self.incoming) >= (1 if has_waited else self._overlapping_reports) and self._engine.has_room()
        )

    def _has_unseen_change(self) -> bool:
        """Returns whether the last commit missed another process's change, or found work for a sweep."""
        return self._schedule.needs_full_sweep or self._engine.database.epoch != self._database_epoch

    def _is_busy(self) -> bool:
        """Returns whether the worker has anything to watch, apart from timers and notifications."""
        is_waiting = (
            self._schedule.has_unswept_changes or self._schedule.search_due or self.state != "working"
        )
        return is_waiting or bool(self.running or self.waiting or self.reports or self.lost.attempts())

    def _held(self) -> list[ClaimedTask]:
        return [*self.running, *self.waiting]

    def _uncommitted_reports(self) -> list[tuple[ClaimedTask, WorkerReport]]:
        return [report for each in self._polls.values() for report in each.reports]

    def _uncommitted_claims(self) -> list[ClaimedTask]:
        return [claim for each in self._polls.values() if each.result for claim in each.result.claimed]

    def _collect_incoming(self) -> None:
        count, half, self._commits_skipped = len(self.incoming), self._overlapping_reports, 0
        # Half of the results are left for a second commit, which is prepared while the first is on its way.
        if count >= 2 * half and not self._last_poll_had_waited and self._engine.database.has_spare_writer():
            count = half
        for _ in range(count):
            try:
                claim, report = self.incoming.popleft()
            except IndexError:
                # The worker has just ended, and records the rest itself.
                return
            self.reports.append((claim, report))
            if type(report) is Exchange:
                if report.wait is None:
                    continue
                if attempt := self.running.pop(claim, None):
                    self.waiting[claim] = attempt
            elif type(report) is MoveTimeout:
                continue
            elif not (self.running.pop(claim, None) or self.waiting.pop(claim, None)):
                self.lost.discard(claim)
            if claim.handed_to is not None:
                self._take_slot(claim.handed_to)
            elif self.waiting:
                self._poll_again(self.callers.take_caller_of(claim))

    def _take_slot(self, claim: ClaimedTask) -> None:
        """Notes that a function which was waiting with its claim is running again."""
        if attempt := self.waiting.pop(claim, None):
            self.running[claim] = attempt

    def _poll_again(self, waiting: tuple[ClaimedTask, Exchange] | None) -> None:
        if waiting is not None:
            self.reports.append(waiting)

    def _build_request(
        self, transaction: Transaction, reports: list[tuple[ClaimedTask, WorkerReport]]
    ) -> tuple[PollRequest | None, bool]:
        """Returns what the worker needs from this transaction, such as new claims, or None for nothing.

        Also returns whether to preview a sweep at the end of the transaction.
        """
        schedule, now_us, is_only_poll = self._schedule, self._now_us(), len(self._polls) == 1
        slots = self._free_slots()
        if slots and not is_only_poll:
            slots = max(slots - len(self._uncommitted_claims()), 0)
        may_end = self._settings.until != "stopped" and not (self.running or self.waiting) and is_only_poll
        sweep, wants_preview = schedule.idle_check_due or schedule.sweep_is_due(now_us), False
        if sweep and not (may_end or schedule.needs_full_sweep or schedule.timer_is_due(now_us)):
            wants_preview = SweepPreview.is_worthwhile(transaction, self._held())
            sweep = not wants_preview
        beat = self._heartbeat_is_due(now_us)
        if sweep or beat:
            # Leases are renewed and expired only by the database's own time.
            now_us = transaction.stop_assuming()
            beat = self._heartbeat_is_due(now_us)
        if sweep:
            # The wait is measured after that query, because a pooler keeps clients waiting through an outage.
            schedule.on_database_wait(steady() - transaction.asked_at)
            if schedule.sweep_is_postponed():
                sweep = schedule.idle_check_due = False
        if beat or (sweep and may_end) or (slots and schedule.claim_is_due(now_us)):
            self._lookahead.forget()
            schedule.search_due = True
        # The poll that is on its way may yet ask for a search.
        search = schedule.search_due or sweep or (bool(reports) and not is_only_poll)
        if not (reports or sweep or beat or (slots and (search or self._relevant_events(transaction)))):
            return None, wants_preview
        schedule.search_due = False
        request = PollRequest(self.claimant, reports, slots, search=search, fire_timers=sweep)
        request.lookahead = self._lookahead if self.claimant.only_run is None else None
        request.ask_if_idle, request.running = sweep and may_end, self.running
        if sweep or beat:
            request.held = self._held()
        if beat:
            schedule.has_progress = False
            request.first = self.heartbeat_state is None
            state: ReportedStatus = "working" if self.state == "working" else "draining"
            heartbeat = self._settings.heartbeat(state, self._registry.codes())
            request.heartbeat = heartbeat._replace(blocked_by=self._loop_blocked_by)
        return request, wants_preview

    def _apply(self, current: _Poll, transaction: Transaction) -> None:
        """Acts on the outcome of a committed transaction, whether or not the worker has polled in it."""
        schedule, self._has_failed = self._schedule, False
        if (preview := current.preview) is not None:
            if preview.finds_nothing():
                schedule.on_sweep(preview.next_due_us, is_preview=True)
            else:
                schedule.on_sweep_needed()
        serves_all_runs = self.claimant.only_run is None
        has_more = serves_all_runs and self._lookahead.may_have_tasks(
            has_searched=current.has_searched, is_only_poll=len(self._polls) == 1
        )
        schedule.search_due |= has_more
        if (request := current.request) is not None and (result := current.result) is not None:
            if serves_all_runs and request.slots and not request.reports and (result.claimed or not has_more):
                schedule.searches.on_check(was_needed=bool(result.claimed))
            self._apply_result(request, result, transaction)
        self.committed_at = steady()
        schedule.on_database_wait(self.committed_at - transaction.asked_at)
        if events := self._relevant_events(transaction):
            if transaction.needs_sweep:
                schedule.on_log_changed()
                schedule.sweeps.reset()
            schedule.search_due |= events != current.events_seen
            if self.claimant.only_run is not None and (run := transaction.peek(self.claimant.only_run)):
                self._run_version = run.state.version

    def _apply_result(self, request: PollRequest, result: PollResult, transaction: Transaction) -> None:
        """Acts on the outcome of the worker's committed transaction.

        It schedules the next poll, stops the attempts that have lost their claims, and starts the claimed
        tasks.
        """
        schedule, is_contended = self._schedule, transaction.contended
        if len(request.reports) == len(self.reports):
            self.reports = result.deferred
        else:
            sent = set(map(id, request.reports))
            self.reports = [*result.deferred, *(each for each in self.reports if id(each) not in sent)]
        schedule.search_due |= is_contended or len(result.claimed) >= request.slots
        schedule.on_contention(is_contended)
        if request.fire_timers:
            schedule.on_sweep(result.next_due_us, is_preview=False)
        if request.slots and (transaction.next_poll_us or schedule.next_claim_us):
            schedule.on_claim(transaction.next_poll_us, searched=request.search)
        if request.heartbeat is not None:
            self.heartbeat_state = request.heartbeat.state
            schedule.on_heartbeat(result.at_us)
            self.hung = self.lost.find_hung()
        if result.replies or result.kept or result.suspended:
            self._apply_exchanges(result)
        for claim in result.lost:
            # An overlapping poll may have begun the function's wait, and then decides what becomes of it.
            if claim in self.waiting and any(each is claim for each, _ in self.reports):
                continue
            if attempt := self.running.pop(claim, None) or self.waiting.pop(claim, None):
                attempt.abandon()
                self.lost.add(claim, attempt)
                if waiting := self.callers.take(claim):
                    waiting[1].reply(None)
                self._poll_again(self.callers.take_caller_of(claim))
        for claim in result.asked_to_stop:
            if attempt := self.running.get(claim) or self.waiting.get(claim):
                attempt.ask_to_stop()
                self._poll_again(self.callers.take(claim))
        for claim in result.claimed:
            if self.state == "working":
                self.running[claim] = self._start_attempt(claim)
            else:
                self.reports.append((claim, ReleaseTask(claim.task.id, claim.fence)))
                self._poll_again(self.callers.take_caller_of(claim))
        if self._gate.owner is self.isolation:
            self.isolation.on_owner_commit(result.claimed)
        if self._settings.until != "stopped":
            self._finish_if_out_of_work(request, result, is_contended=is_contended)

    def _apply_exchanges(self, result: PollResult) -> None:
        for claim, exchange, reply in result.replies:
            if exchange.wait is not None:
                self._take_slot(claim)
            exchange.reply(reply)
        for claim, exchange in result.kept:
            exchange.commands = ()
            if exchange.is_busy and self.state != "working":
                # A stopping worker claims no calls, so the function must wait for them elsewhere.
                self._take_slot(claim)
                exchange.reply(None)
                continue
            self.callers.add(claim, exchange)
            # While this commit was on its way, the function or one of its steps may have had news.
            if exchange.is_interrupted or self._has_report_about(claim):
                self._poll_again(self.callers.take(claim))
        for claim, exchange in result.suspended:
            exchange.is_recorded = True
            if attempt := self.waiting.pop(claim, None):
                attempt.pause(exchange)
            else:
                self.lost.discard(claim)
                exchange.reply(None)
        self._schedule.search_due |= result.more_to_claim

    def _has_report_about(self, caller: ClaimedTask) -> bool:
        return any(claim.stream == caller.stream for claim, _ in self.reports)

    def _finish_if_out_of_work(self, request: PollRequest, result: PollResult, *, is_contended: bool) -> None:
        """Ends a worker that runs only until it is out of work, if this poll has found no work left.

        If the worker is limited to one run and that run has ended, the worker drains for a short time first.
        """
        is_idle = not (
            self.running or self.waiting or self.reports or is_contended or self.lost.any_being_cancelled()
        )
        is_idle = is_idle and len(self._polls) == 1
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
        if self.loop_state == "responsive" and lane_text in self._lane_is_async:
            return True
        # Only a positive answer is cached, because a saga may be registered later.
        if lane_text not in self._lane_is_async:
            lane = read_lane(lane_text)
            if lane.code is None or not (self._settings.serves(lane) and self._registry.has(lane.code)):
                return False
            if len(self._lane_is_async) >= _MAX_CACHED_LANES:
                self._lane_is_async.clear()
            program = self._registry.program(lane.code.saga, lane.code.version)
            function = program.function(lane.code) if program else None
            self._lane_is_async[lane_text] = function is not None and function.is_async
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
        return not (self.running or self.waiting)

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
