"""What a worker holds, and what it asks of each transaction.

It rides in every transaction of its process, whichever thread leads that. So a run that is started here is
claimed in the same commit, and a step's own thread can record its result and go on with the next step.

MERGED: Counts the attempts that go on long after their claims were lost.

MERGED: When a worker next needs the database: to renew its leases, to look at timers and cancels, or to
claim.
"""

from collections import deque
from collections.abc import Callable

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.engine.claimed_task import Claimant, ClaimedTask
from orchestrator.engine.group_commit import CommitHook
from orchestrator.engine.transaction import Transaction
from orchestrator.rules.commands import MoveTimeout, ReleaseTask, Report
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.workers import Said
from orchestrator.saga.registry import Registry
from orchestrator.scheduling.poll import PollRequest, PollResult, exchange
from orchestrator.store.leases import RENEWALS_PER_LEASE
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.crash_isolation import IsolationGate, IsolationTicket
from orchestrator.worker.settings import Settings

# While the log keeps changing, timers and cancels are looked at this often.
_SWEEP_EVERY_S = 0.02
_PROGRESS_EVERY_S = 0.25
_STALL_S = 0.5
_LONGEST_GRACE_S = 3.0
# The least and the most that we wait for a stream that another transaction holds.
_YIELD_S = 0.001, 0.05


class PollSchedule:
    def __init__(self, lease_s: float, beat_us: int | None) -> None:
        self.beat_us = beat_us
        # Some attempt has a new figure, which the next renewal writes.
        self.progressed = False
        self._beat_every_us = micros(lease_s) // RENEWALS_PER_LEASE
        self._beat_at = 0.0
        self._next_due_us: int | None = None
        # When a task that a rate, a hold, a breaker or `steal_after` kept back may be claimed.
        self.claim_us: int | None = None
        self._unswept = True
        self._sweep_after = 0.0
        self._postponed = False
        self._yield_s = self._yield_until = 0.0

    def yields_for_s(self) -> float:
        """How much longer to leave alone what was found held."""
        return max(self._yield_until - steady(), 0) if self._yield_s else 0

    def note_contention(self, contended: bool) -> None:
        if contended:
            self._yield_s = min(max(self._yield_s * 1.5, _YIELD_S[0]), _YIELD_S[1])
            self._yield_until = steady() + self._yield_s
        else:
            self._yield_s = 0

    def beat_is_due(self, now_us: int) -> bool:
        if self.progressed and steady() - self._beat_at > _PROGRESS_EVERY_S:
            return True
        # The log's clock can be set back, too.
        return self.beat_us is None or abs(now_us - self.beat_us) >= self._beat_every_us

    def beaten(self, at_us: int) -> None:
        self.beat_us, self._beat_at = at_us, steady()

    def sweep_is_due(self, now_us: int) -> bool:
        return steady() >= self._sweep_after if self._unswept else self.has_overdue(now_us)

    def has_overdue(self, now_us: int) -> bool:
        return self._next_due_us is not None and now_us >= self._next_due_us

    def note_wait(self, waited_s: float) -> None:
        """If we were kept from the database, others were kept from renewing. They get a moment to, once."""
        if waited_s > _STALL_S and not self._postponed:
            self._postponed = self._unswept = True
            self._sweep_after = steady() + min(max(waited_s / 2, _STALL_S), _LONGEST_GRACE_S)

    def holds_back_sweep(self) -> bool:
        return self._postponed and steady() < self._sweep_after

    def log_changed(self) -> None:
        self._unswept = True

    def swept(self, next_due_us: int | None) -> None:
        self._unswept = self._postponed = False
        self._next_due_us, self._sweep_after = next_due_us, steady() + _SWEEP_EVERY_S

    def claimed(self, again_us: int | None, *, searched: bool) -> None:
        times = [again_us] if searched else [again_us, self.claim_us]
        self.claim_us = min(filter(None, times), default=None)

    def claim_is_due(self, now_us: int) -> bool:
        return self.claim_us is not None and now_us >= self.claim_us


# One that is merely slow gets this long, or a shorter lease, to bring its late result.
_SLOW_S = 5.0
# A coroutine that was cancelled ends at once, unless it resists.
_ENDING_S = 0.25


class HungAttempts:
    def __init__(self, lease_s: float) -> None:
        self._slow_s = min(lease_s, _SLOW_S)
        self._lost: dict[ClaimedTask, tuple[RunningAttempt, float]] = {}

    def add(self, grant: ClaimedTask, attempt: RunningAttempt) -> None:
        if attempt.lingers():
            self._lost[grant] = attempt, steady()

    def forget(self, grant: ClaimedTask) -> None:
        self._lost.pop(grant, None)

    def attempts(self) -> list[RunningAttempt]:
        return [attempt for attempt, _ in list(self._lost.values())]

    def any_ending(self) -> bool:
        """A compensation that began before such an attempt had ended would have to be made again."""
        lost = list(self._lost.values())
        return any(attempt.is_on_loop and steady() - since < _ENDING_S for attempt, since in lost)

    def hung(self) -> dict[ClaimedTask, RunningAttempt]:
        self._lost = {grant: each for grant, each in self._lost.items() if each[0].lingers()}
        return {grant: each for grant, (each, since) in self._lost.items() if steady() - since > self._slow_s}


_FAREWELL_S = 1.0
_MAX_LANES_KNOWN = 16_384
# A full worker has no use for news of work, and looks for cancels no more often than this.
_FULL_PAUSE_S = 0.02
_SHORTEST_PAUSE_S = 0.0005


class Poller(CommitHook):
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        begin: Callable[[ClaimedTask], RunningAttempt],
        nudge: Callable[[], None],
        now_us: Callable[[], int],
        room: IsolationGate,
    ) -> None:
        # Any thread may add to these two. All else belongs to the leader of the moment.
        self.incoming: deque[tuple[ClaimedTask, Report]] = deque()
        self.stopping = False
        self.held: dict[ClaimedTask, RunningAttempt] = {}
        self.reports: list[tuple[ClaimedTask, Report]] = []
        self.seat = IsolationTicket(room, self.held, settings.lease_s)
        self.stragglers = HungAttempts(settings.lease_s)
        self.claimant = Claimant(
            settings.name,
            settings.lease_s,
            self._wants,
            settings.only,
            self._plan_of,
            self.seat.admits,
            policy_for=registry.policy_for,
        )
        self.finished = False
        # While the event loop is blocked no async step is claimed. A worker that ends by itself waits for
        # those that it has passed over, unless the attempt that blocks the loop is hung.
        self.loop_is_blocked = self.waits_for_loop = self.loop_is_hung = False
        # In words, the code that blocks it.
        self.blocked_by: str | None = None
        # As of the latest heartbeat.
        self.hung: dict[ClaimedTask, RunningAttempt] = {}
        # When a transaction that it took part in was last committed.
        self.answered_at = 0.0
        self.error: Exception | None = None
        # The state in the latest heartbeat, if there was one.
        self.listed_as: str | None = None
        self._settings = settings
        self._registry = registry
        # By lane: whether its code is async.
        self._wanted: dict[str, bool] = {}
        self._begin = begin
        self._nudge = nudge
        self._now_us = now_us
        self._agenda = PollSchedule(settings.lease_s, now_us() if settings.kind == "guest" else None)
        self._epoch: int | None = None
        # Whether the table may hold ready tasks for us that we have not looked at.
        self._backlog = True
        self._ask_if_idle = False
        self._exchanged: tuple[PollRequest, PollResult] | None = None
        self._seen = 0
        # With `only`: that run's version after the last transaction that read it.
        self._version = 0
        self._leave_at: float | None = None

    def wants_turn(self, epoch: int) -> bool:
        if self._leave_at is not None and steady() > self._leave_at:
            self.finished = True
        if self._has_business():
            return True
        if epoch != self._epoch:
            if self._free():
                return True
            self._agenda.log_changed()
        now = self._now_us()
        if self._free() and self._agenda.claim_is_due(now) and not self._agenda.yields_for_s():
            return True
        return self._agenda.sweep_is_due(now) or self._beat_is_due(now)

    def pause_s(self, longest_s: float) -> float:
        """How long the worker may sleep before it asks `wants_turn` again."""
        if not self._free():
            longest_s = max(longest_s, _FULL_PAUSE_S)
        elif (claim_us := self._agenda.claim_us) is not None:
            longest_s = min(longest_s, max((claim_us - self._now_us()) / 1e6, _SHORTEST_PAUSE_S))
        return min(longest_s, self._settings.lease_s / 10, self._agenda.yields_for_s() or longest_s)

    @property
    def next_claim_us(self) -> int | None:
        return self._agenda.claim_us

    def doubt_emptiness(self) -> None:
        """Someone says that there is work. Any thread may call this."""
        self._epoch = None
        self._nudge()

    def note_progress(self) -> None:
        """Any thread may call this."""
        self._agenda.progressed = True

    def prefetch(self, transaction: Transaction) -> None:
        if not self.finished:
            self._collect()
            transaction.load([grant.stream for grant, _ in self.reports])

    def board(self, transaction: Transaction) -> None:
        self._exchanged = None
        if self.finished:
            return
        # A report that came after `prefetch` would cost a round trip of its own, so it waits for the next.
        if transaction.connection.exclusive:
            self._collect()
        if transaction.epoch != self._epoch:
            self._epoch, self._backlog = transaction.epoch, True
            self._agenda.log_changed()
        # Before it asks whether it may claim, so that of two workers at least one sees the other.
        self._seen, self.seat.is_claiming = 0, True
        request = self._request(transaction)
        self.seat.is_claiming = request is not None and request.slots > 0
        if request:
            self._exchanged = request, exchange(transaction, request)
            self._seen = self._mark(transaction)

    def arrive(self, transaction: Transaction) -> None:
        if self.finished:
            return
        if self._exchanged is not None:
            self._take(*self._exchanged, transaction)
            self._exchanged = None
        self.answered_at = steady()
        self._agenda.note_wait(self.answered_at - transaction.asked_at)
        if mark := self._mark(transaction):
            self._agenda.log_changed()
            self._backlog |= mark != self._seen
            if self.claimant.only is not None and (own := transaction.peek(self.claimant.only)):
                self._version = own.state.version
        if self.stopping and not (self.held or self.reports):
            self.finished = True
        if self.finished:
            self._nudge()

    def at_rest(self) -> None:
        if self._has_business():
            self._nudge()

    def eject(self, error: Exception) -> None:
        self.error, self.finished = error, True
        self._nudge()

    def _collect(self) -> None:
        while self.incoming:
            grant, report = self.incoming.popleft()
            self.reports.append((grant, report))
            if type(report) is not MoveTimeout and self.held.pop(grant, None) is None:
                self.stragglers.forget(grant)

    def _wants(self, text: str) -> bool:
        # Only a yes is remembered, since a saga may be registered later.
        if text not in self._wanted:
            lane = read_lane(text)
            if lane.code is None or not (self._settings.serves(lane) and self._registry.has(lane.code)):
                return False
            if len(self._wanted) >= _MAX_LANES_KNOWN:
                self._wanted.clear()
            program = self._registry.program(lane.code.saga, lane.code.version)
            self._wanted[text] = program is not None and program.functions[lane.code].is_async
        if self.loop_is_blocked and self._wanted[text]:
            self.waits_for_loop = True
            return False
        return True

    def _plan_of(self, saga: str) -> Graph | None:
        program = self._registry.latest(saga)
        return None if program is None else program.graph

    def _free(self) -> int:
        if self.stopping or not self.seat.may_claim or self.stragglers.any_ending():
            return 0
        return self._settings.concurrency - len(self.held)

    def _has_business(self) -> bool:
        if self.incoming:
            return True
        if self._agenda.yields_for_s():
            return False
        if self.reports or self._ask_if_idle:
            return True
        return not self.held if self.stopping else self._backlog and self._free() > 0

    def _beat_is_due(self, now: int) -> bool:
        return self._agenda.beat_is_due(now) or (self.stopping and self.listed_as == "working")

    def _mark(self, transaction: Transaction) -> int:
        """Rises with each event of this transaction that may concern us, from 0."""
        if self.claimant.only is None:
            return transaction.appended
        stream = transaction.peek(self.claimant.only)
        if stream is None:
            return 0
        return stream.state.version - self._version + (transaction.appended if stream.state.children else 0)

    def _request(self, transaction: Transaction) -> PollRequest | None:
        # A server's clock costs a round trip, which a turn with nothing to do is spared.
        now, slots = transaction.now_us if transaction.connection.exclusive else self._now_us(), self._free()
        sweep = self._ask_if_idle or self._agenda.sweep_is_due(now)
        if sweep:
            # Only now has the server surely answered: a pooler keeps a client waiting through an outage.
            now = transaction.now_us
            self._agenda.note_wait(steady() - transaction.asked_at)
            if self._agenda.holds_back_sweep():
                sweep = self._ask_if_idle = False
        beat = self._beat_is_due(now)
        self._backlog |= self._agenda.claim_is_due(now)
        if not (self.reports or sweep or beat or (slots and (self._backlog or self._mark(transaction)))):
            return None
        request = PollRequest(
            self.claimant, self.reports, slots, search=self._backlog or sweep or beat, sweep=sweep
        )
        request.ask_if_idle = sweep and self._settings.until != "stopped" and not self.held
        if sweep or beat:
            request.held = list(self.held)
        if beat:
            self._agenda.progressed = False
            request.first = self.listed_as is None
            state: Said = "draining" if self.stopping else "working"
            heartbeat = self._settings.heartbeat(state, self._registry.codes())
            request.heartbeat = heartbeat._replace(blocked_by=self.blocked_by)
        return request

    def _take(self, request: PollRequest, answer: PollResult, transaction: Transaction) -> None:
        contended = transaction.contended
        self.reports, self._backlog = answer.deferred, contended or len(answer.grants) >= request.slots
        self._agenda.note_contention(contended)
        if request.sweep:
            self._agenda.swept(answer.next_due_us)
        if request.slots and (transaction.look_again_us or self._agenda.claim_us):
            self._agenda.claimed(transaction.look_again_us, searched=request.search)
        if request.heartbeat is not None:
            self.listed_as = request.heartbeat.state
            self._agenda.beaten(answer.at_us)
            self.hung = self.stragglers.hung()
        for grant in answer.lost:
            (attempt := self.held.pop(grant)).abandon()
            self.stragglers.add(grant, attempt)
        for grant in answer.asked_to_stop:
            self.held[grant].ask_to_stop()
        for grant in answer.grants:
            if self.stopping:
                self.reports.append((grant, ReleaseTask(grant.task.id, grant.fence)))
            else:
                self.held[grant] = self._begin(grant)
        self.seat.took(answer.grants)
        is_busy = self.held or self.reports or contended or self.stragglers.any_ending()
        empty, until = not is_busy, self._settings.until
        drained = (
            until == "drained"
            and request.ask_if_idle
            and not (self._agenda.has_overdue(answer.at_us) or answer.more_to_claim)
        )
        is_waiting = self.waits_for_loop and not self.loop_is_hung
        self.finished = empty and not is_waiting and (drained or answer.nothing_under_way)
        if answer.run_is_over:
            # Children that the run no longer waits for get a moment to finish the steps that they are in.
            self._leave_at = self._leave_at or steady() + _FAREWELL_S
            self.stopping, self.finished = True, self.finished or not (self.held or self.reports)
        self._ask_if_idle = empty and until != "stopped" and not request.ask_if_idle
