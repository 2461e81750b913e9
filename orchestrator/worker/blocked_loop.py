"""This module detects an async step that blocks the event loop, and protects the other steps on that loop.

The blocked time does not count against the other steps' timeouts, and does not use up their attempts.
"""

import logging
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

from orchestrator.clock import steady
from orchestrator.current_attempt import CurrentAttempt
from orchestrator.observability import log_filters
from orchestrator.rules.claims import DeferTask, MoveTimeout, ReleaseTask
from orchestrator.rules.state_machine import TaskReport
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.worker.attempt import RunningAttempt
from orchestrator.worker.event_loop import BLOCKED_S, EventLoop, Loop
from orchestrator.worker.poller import Poller
from orchestrator.worker.settings import WorkerSettings

logger = logging.getLogger("orchestrator")

_SAMPLE_EVERY_S = 0.05
# A longer gap between two samples may mean that the whole process was paused, so it counts as only this long.
_LONGEST_GAP_S = 0.25
_MAX_FRAMES = 8
# A delayed attempt's timeout is moved only when it is this near, so that most stalls write no event.
_TIMEOUT_MARGIN_S = 3.0
# An attempt that has begun waits one lease for a blocked loop before it is released, and at least this long.
_MIN_RELEASE_AFTER_S = 5.0
_MAX_DOUBLINGS = 10
# The worker keeps sampling for this long after an async attempt begins, so few attempts need to wake it.
_KEEP_SAMPLING_S = 1.0
# After this long behind a hung attempt, timeouts run again. Otherwise an attempt that cannot be released
# would never end.
_RESUME_TIMEOUTS_S = 60.0


class LoopMonitor:
    """A `LoopMonitor` samples one event loop, to measure its stalls and find the attempt that causes them.

    It schedules a callback on the loop as a probe. A stall lasts for as long as that callback has not run.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        # The time between the last two samples if the loop was stalled throughout, and otherwise 0.
        self.lost_s = 0.0
        # The attempt whose code was running at the last sample. It is None for code outside any step.
        self.blocker: CurrentAttempt | None = None
        # One blocker has used at least `BLOCKED_S` of the current stall.
        self.is_blocked = False
        self._ms_by_blocker: Counter[object] = Counter()
        self._probe: Future[None] | None = None
        self._sampled_at = self._probed_at = 0.0

    @property
    def is_stalled(self) -> bool:
        return self._probe is not None and not self._probe.done()

    @property
    def stall_s(self) -> float:
        return self._sampled_at - self._probed_at

    @property
    def blocker_s(self) -> float:
        """How many seconds of the event loop's current stall are due to the code that is running now.

        The time is counted for each attempt, because a loop that moves from step to step is busy, and not
        blocked.
        """
        return self._ms_by_blocker[self.blocker] / 1000

    def sample(self) -> None:
        now = steady()
        if self.is_stalled:
            self.lost_s, self.blocker = now - self._sampled_at, self.loop.running_attempt()
            self._ms_by_blocker[self.blocker] += round(min(self.lost_s, _LONGEST_GAP_S) * 1000)
            self.is_blocked |= self._ms_by_blocker[self.blocker] >= BLOCKED_S * 1000
        else:
            self.lost_s, self.blocker, self.is_blocked = 0, None, False
            self._ms_by_blocker.clear()
            self._probe, self._probed_at = self.loop.probe(), now
        self._sampled_at = now

    def describe_blocker(self) -> str:
        if self.blocker is None:
            return "Code outside any step"
        fields = log_filters.fields_of(self.blocker)
        return f"Step {fields['step']!r} of run {fields['run_id']!r}"

    def format_stack(self) -> str:
        """Returns the innermost frames of the loop's thread, as in a traceback."""
        frame = sys._current_frames().get(self.loop.thread_id or 0)
        return "".join(traceback.format_stack(frame, _MAX_FRAMES)).rstrip() if frame else ""


class BlockedLoopGuard:
    """A `BlockedLoopGuard` protects the attempts that cannot run because other code blocks their event loop.

    It extends their timeouts, or returns their tasks to the queue. It runs in the worker's own thread.
    `may_switch_loop` says that the application gives its steps no clients that could be bound to the loop, so
    the worker may leave a blocked loop for a new one.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        poller: Poller,
        loop: EventLoop,
        wake_worker: Callable[[], None],
        *,
        may_switch_loop: bool,
    ) -> None:
        self._settings = settings
        self._poller = poller
        self._loop = loop
        self._wake_worker = wake_worker
        self._may_switch_loop = may_switch_loop
        self._release_after_s = max(settings.lease_s, _MIN_RELEASE_AFTER_S)
        self._monitors: dict[Loop, LoopMonitor] = {}
        self._next_check_at = self._sample_until = 0.0

    def pause_s(self, longest_s: float) -> float:
        """Returns how long the worker may sleep before it next checks whether its event loop is blocked."""
        is_sampling = self._monitors or self._poller.running or steady() < self._sample_until
        return min(longest_s, _SAMPLE_EVERY_S) if is_sampling else longest_s

    def on_async_attempt(self) -> None:
        """Starts watching for a blocked event loop, as an async attempt has begun. Safe in any thread."""
        now, until = steady(), self._sample_until
        self._sample_until = now + _KEEP_SAMPLING_S
        if now >= until:
            self._wake_worker()

    def check(self, *, is_restarting: bool) -> None:
        """Checks whether any event loop in use is blocked, and protects the attempts that it holds up.

        `is_restarting` says that the worker is about to restart its process. The tasks of those attempts then
        go back to the queue without further waiting.
        """
        if steady() < self._next_check_at:
            return
        self._next_check_at = steady() + _SAMPLE_EVERY_S / 2
        running = [(claim, attempt) for claim, attempt in list(self._poller.running.items()) if attempt.loop]
        loops = {attempt.loop for _, attempt in running if attempt.loop}
        loops.update(loop for loop, monitor in self._monitors.items() if monitor.is_stalled)
        self._monitors = {loop: self._monitors.get(loop) or LoopMonitor(loop) for loop in loops}
        for monitor in self._monitors.values():
            was_blocked = monitor.is_blocked
            monitor.sample()
            if monitor.is_blocked and not was_blocked:
                self._on_blocked(monitor)
        self._update_poller(self._monitors.get(self._loop.current))
        for claim, attempt in running:
            found = self._monitors.get(attempt.loop) if attempt.loop else None
            if found and (report := self._protect(claim, attempt, found, is_restarting)):
                self._poller.incoming.append((claim, report))
                if isinstance(report, DeferTask):
                    attempt.abandon()
                self._wake_worker()

    def _on_blocked(self, monitor: LoopMonitor) -> None:
        """Moves the worker from a blocked event loop to a new one if that is safe, and logs the culprit."""
        fields, stack = log_filters.fields_of(monitor.blocker), monitor.format_stack()
        has_switched = monitor.loop is not self._loop.current or (
            self._may_switch_loop and self._loop.switch()
        )
        logger.warning(
            "%s has blocked the event loop of worker %r for %.1f s. %s Use a sync step or asyncio.to_thread "
            "for this call:\n%s",
            *(monitor.describe_blocker(), self._settings.name, monitor.stall_s),
            "Other async steps go to a new loop."
            if has_switched
            else "Clients may be bound to that loop, so other async steps wait or go to other workers.",
            stack,
            extra=fields,
        )

    def _update_poller(self, monitor: LoopMonitor | None) -> None:
        """Tells the poller, which claims tasks, whether the event loop for new async steps is blocked."""
        if monitor is None or not monitor.is_blocked:
            self._poller.set_loop_state("responsive")
        else:
            is_hung = self._is_blocker_hung(monitor, self._release_after_s)
            self._poller.set_loop_state("hung" if is_hung else "blocked", monitor.describe_blocker())

    def _is_blocker_hung(self, monitor: LoopMonitor, after_s: float) -> bool:
        hung = self._poller.hung.values()
        return monitor.stall_s > after_s and any(attempt.ctx is monitor.blocker for attempt in hung)

    def _protect(
        self, claim: ClaimedTask, attempt: RunningAttempt, monitor: LoopMonitor, is_restarting: bool
    ) -> TaskReport | None:
        """Adds the time that an attempt has lost to a blocked event loop to the attempt's timeout.

        Returns the command to commit, if any. It moves the stored timeout, or returns the task to the queue.
        """
        task, timeout = claim.task, attempt.timeout
        if attempt.is_given_up:
            return None
        is_delayed = monitor.lost_s > 0 and attempt.ctx is not monitor.blocker
        is_credited = is_delayed and not self._is_blocker_hung(monitor, _RESUME_TIMEOUTS_S)
        if is_credited:
            timeout.delay_s += monitor.lost_s
            timeout.delayed_at = steady()
        elif monitor.is_blocked and not is_delayed:
            timeout.has_blocked_loop = True
        if is_delayed and monitor.is_blocked:
            if attempt.withdraw():
                return ReleaseTask(task.id, claim.fence)
            # The wait doubles with each release, or frequent blocks would never let a long step finish.
            limit_s = self._release_after_s * 2 ** min(task.deferrals, _MAX_DOUBLINGS)
            if (is_restarting or monitor.blocker_s > limit_s) and claim.may_run_again and attempt.is_on_loop:
                return DeferTask(task.id, claim.fence, 0, interrupted=True)
        if timeout.update(_TIMEOUT_MARGIN_S, is_delayed=is_credited):
            return MoveTimeout(task.id, claim.fence, timeout.left_s)
        return None
