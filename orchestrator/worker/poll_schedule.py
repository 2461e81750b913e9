"""This module decides when a worker next needs the database, and for which jobs."""

import math

from orchestrator.clock import steady
from orchestrator.durations import micros
from orchestrator.store.heartbeats import RENEWALS_PER_LEASE

# While the log keeps changing, a worker checks for due timers and cancelled tasks at intervals in this range.
_SWEEP_INTERVALS_S = 0.02, 0.1
# While other processes keep writing, a worker with a free slot searches at intervals in this range.
_SEARCH_INTERVALS_S = 0.0, 0.1
# A check that comes more than this long after it was allowed shows that the changes have paused.
_QUIET_S = 0.075
# This lets an interval grow from zero, and return to it.
_STEP_S = 0.002
_PROGRESS_EVERY_S = 0.25
# A transaction that waits longer than this for the database suggests an outage.
_OUTAGE_S = 0.5
_LONGEST_GRACE_S = 3.0
# The range of the pause after finding a run that another transaction has locked.
_SHORTEST_CONTENTION_PAUSE_S = 0.001
_LONGEST_CONTENTION_PAUSE_S = 0.05


class _Throttle:
    """A `_Throttle` spaces out a check that keeps finding nothing, although the log keeps changing.

    Otherwise every commit would cost some work in every worker, and each new worker would slow the others.
    The interval doubles after a needless check and halves after a useful one, so about half are useful.
    """

    def __init__(self, shortest_s: float, longest_s: float) -> None:
        self._shortest_s = self._interval_s = shortest_s
        self._longest_s = longest_s
        self._checked_at = -math.inf

    def pause_s(self, *, is_needed: bool = False) -> float:
        """Returns how long it is until the next check is allowed. One that `is_needed` waits the least."""
        interval_s = self._shortest_s if is_needed else self._interval_s
        return max(self._checked_at + interval_s - steady(), 0) if interval_s else 0

    def on_check(self, *, was_needed: bool) -> None:
        now = steady()
        if now > self._checked_at + self._interval_s + _QUIET_S:
            self.reset()
        elif was_needed:
            self._interval_s = max(self._interval_s / 2 - _STEP_S, self._shortest_s)
        else:
            self._interval_s = min(self._interval_s * 2 + _STEP_S, self._longest_s)
        self._checked_at = now

    def reset(self) -> None:
        self._interval_s = self._shortest_s


class PollSchedule:
    """A `PollSchedule` decides when a worker next needs the database, and for which jobs.

    The jobs are a *heartbeat*, which renews the worker's leases, a *sweep*, which fires due timers and finds
    cancelled tasks, and a *search* for ready tasks to claim. A sweep is usually replaced by a *preview*,
    which only reads whether there is anything to sweep.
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
        # The log has changed since the last sweep or preview.
        self.has_unswept_changes = True
        # A preview would not do for the next sweep.
        self.needs_full_sweep = True
        self.sweeps = _Throttle(*_SWEEP_INTERVALS_S)
        # This delays only the searches that other processes' commits prompt.
        self.searches = _Throttle(*_SEARCH_INTERVALS_S)
        # After an outage: until when the next sweep is postponed.
        self._postponed_until: float | None = None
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
        if not self.has_unswept_changes:
            return self.timer_is_due(now_us)
        is_needed = self.needs_full_sweep or self.timer_is_due(now_us)
        return not (self.sweeps.pause_s(is_needed=is_needed) or self.sweep_is_postponed())

    def sweep_is_postponed(self) -> bool:
        return self._postponed_until is not None and steady() < self._postponed_until

    def timer_is_due(self, now_us: int) -> bool:
        return self._next_timer_us is not None and now_us >= self._next_timer_us

    def seconds_until_timer(self, now_us: int) -> float:
        return math.inf if self._next_timer_us is None else (self._next_timer_us - now_us) / 1e6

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
        if waited_s > _OUTAGE_S and self._postponed_until is None:
            self.has_unswept_changes = True
            self._postponed_until = steady() + min(max(waited_s / 2, _OUTAGE_S), _LONGEST_GRACE_S)

    def on_log_changed(self) -> None:
        self.has_unswept_changes = True

    def on_sweep_needed(self) -> None:
        """Makes a full sweep due at once, because a preview has found something."""
        self.has_unswept_changes = self.needs_full_sweep = True

    def on_heartbeat(self, at_us: int) -> None:
        self._heartbeat_us, self._heartbeat_at = at_us, steady()

    def on_sweep(self, next_timer_us: int | None, *, is_preview: bool) -> None:
        self.sweeps.on_check(was_needed=not is_preview)
        self.has_unswept_changes = self.needs_full_sweep = False
        self._next_timer_us, self._postponed_until = next_timer_us, None

    def on_claim(self, retry_us: int | None, *, searched: bool) -> None:
        """Notes `retry_us`, the time at which a task that is being held back may become claimable.

        An earlier time that is already noted is kept, unless the poll has `searched` all the ready tasks.
        """
        times = [retry_us] if searched else [retry_us, self.next_claim_us]
        self.next_claim_us = min(filter(None, times), default=None)
