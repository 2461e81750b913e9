"""When a worker next needs the database: to renew its leases, to look at timers and cancels, or to claim."""

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.store.leases import RENEWALS_PER_LEASE

# While the log keeps changing, timers and cancels are looked at this often.
_SWEEP_EVERY_S = 0.02
_PROGRESS_EVERY_S = 0.25
_STALL_S = 0.5
_LONGEST_GRACE_S = 3.0
# The least and the most that we wait for a stream that another transaction holds.
_YIELD_S = 0.001, 0.05


class Agenda:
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
