"""When a worker next needs the database: to renew its leases, or to look at timers and cancels."""

from orchestrator.clock import now_us, steady
from orchestrator.durations import micros
from orchestrator.engine.exchange import Answer
from orchestrator.engine.watcher import poll_pause

# While the log keeps changing, timers and cancels are looked at this often.
_SWEEP_EVERY_S = 0.02
_STALL_S = 0.5
_RENEWALS_PER_LEASE = 3


class Agenda:
    def __init__(self, lease_s: float, *, beat_now: bool) -> None:
        self.epoch: int | None = None
        self._beat_every_us = micros(lease_s) // _RENEWALS_PER_LEASE
        self._beat_us = None if beat_now else now_us()
        self._next_due_us: int | None = None
        self._unswept = True
        self._sweep_after = 0.0
        self._postponed = False
        self._changed_at = steady()

    def beat_is_due(self) -> bool:
        # The log's clock can be set back, too.
        return self._beat_us is None or abs(now_us() - self._beat_us) >= self._beat_every_us

    def beat_soon(self) -> None:
        self._beat_us = None

    def beaten(self, at_us: int) -> None:
        self._beat_us = at_us

    def sweep_is_due(self) -> bool:
        if self._unswept or self._postponed:
            return steady() >= self._sweep_after
        return self.has_overdue()

    def has_overdue(self) -> bool:
        return self._next_due_us is not None and now_us() >= self._next_due_us

    def postpones_sweep(self, waited_s: float) -> bool:
        """If we were kept from the database, others were kept from renewing. They get a moment to, once."""
        if waited_s > _STALL_S and not self._postponed:
            self._postponed, self._sweep_after = True, steady() + _STALL_S
        return self._postponed and steady() < self._sweep_after

    def log_changed(self) -> None:
        self._unswept, self._changed_at = True, steady()

    def note(self, answer: Answer) -> None:
        if answer.swept:
            self._unswept = self._postponed = False
            self._next_due_us, self._sweep_after = answer.next_due_us, steady() + _SWEEP_EVERY_S
        if answer.changed or (answer.epoch != self.epoch and not answer.swept):
            self.log_changed()
        self.epoch = answer.epoch

    def pause(self) -> float:
        """How long the worker may wait for results before it looks again."""
        pause_s = poll_pause(steady() - self._changed_at)
        if self._next_due_us is not None and not self._unswept:
            pause_s = min(pause_s, (self._next_due_us - now_us()) / 1e6)
        return max(min(pause_s, self._beat_every_us / 2e6), 0.000_5)
