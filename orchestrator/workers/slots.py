"""What a worker holds, and what it asks of each transaction.

It rides in every transaction of its process, whichever thread leads that. So a run that is started here is
claimed in the same commit, and a step's own thread can record its result and go on with the next step.
"""

from collections import deque
from collections.abc import Callable

from orchestrator.clock import steady
from orchestrator.engine.engine import Rider
from orchestrator.engine.exchange import Answer, Request, exchange
from orchestrator.engine.taking import Claimant, Grant
from orchestrator.engine.transaction import Transaction
from orchestrator.rules.commands import MoveTimeout, Release, Report
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.liveness import Said
from orchestrator.saga.registry import Registry
from orchestrator.workers.agenda import Agenda
from orchestrator.workers.runner import Attempt
from orchestrator.workers.settings import Settings
from orchestrator.workers.solitude import Room, Seat
from orchestrator.workers.stragglers import Stragglers

_FAREWELL_S = 1.0
_MAX_LANES_KNOWN = 16_384
# A full worker has no use for news of work, and looks for cancels no more often than this.
_FULL_PAUSE_S = 0.02
_SHORTEST_PAUSE_S = 0.0005


class Slots(Rider):
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        begin: Callable[[Grant], Attempt],
        nudge: Callable[[], None],
        now_us: Callable[[], int],
        room: Room,
    ) -> None:
        # Any thread may add to these two. All else belongs to the leader of the moment.
        self.incoming: deque[tuple[Grant, Report]] = deque()
        self.stopping = False
        self.held: dict[Grant, Attempt] = {}
        self.reports: list[tuple[Grant, Report]] = []
        self.seat = Seat(room, self.held, settings.lease_s)
        self.stragglers = Stragglers(settings.lease_s)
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
        self.hung: dict[Grant, Attempt] = {}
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
        self._agenda = Agenda(settings.lease_s, now_us() if settings.kind == "guest" else None)
        self._epoch: int | None = None
        # Whether the table may hold ready tasks for us that we have not looked at.
        self._backlog = True
        self._ask_if_idle = False
        self._exchanged: tuple[Request, Answer] | None = None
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

    def _request(self, transaction: Transaction) -> Request | None:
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
        request = Request(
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

    def _take(self, request: Request, answer: Answer, transaction: Transaction) -> None:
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
                self.reports.append((grant, Release(grant.task.id, grant.fence)))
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
