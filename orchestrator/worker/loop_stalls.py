"""Keeps the time that an attempt has lost to a stalled event loop out of its timeout.

MERGED: Measures how long an event loop goes without a turn, and finds the code that holds it.
"""

import asyncio
import math
import sys
import traceback
from collections import Counter
from concurrent.futures import Future
from types import FrameType

from orchestrator import current_attempt
from orchestrator.clock import steady
from orchestrator.rules.state import TaskState
from orchestrator.worker.event_loop import Loop

LOOK_EVERY_S = 0.05
# A loop that one piece of code has held for this long is blocked.
BLOCKED_S = 1.0
# After a longer gap between two looks, the whole process may have been paused.
_LONGEST_GAP_S = 0.25
_MAX_FRAMES = 8


class Stall:
    """One worker's measurements of one loop. A stall lasts for as long as a probe goes unanswered."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        # The time between the last two looks, if the loop had no turn in it.
        self.lost_s = 0.0
        # The attempt whose code holds the loop, if it is a step's.
        self.holder: current_attempt.CurrentAttempt | None = None
        self.is_blocked = False
        self._held_ms: Counter[object] = Counter()
        self._probe: Future[None] | None = None
        self._looked_at = self._since = 0.0

    @property
    def is_pending(self) -> bool:
        return self._probe is not None and not self._probe.done()

    @property
    def length_s(self) -> float:
        return self._looked_at - self._since

    @property
    def holder_s(self) -> float:
        """The current holder's part of the stall. A loop that goes from one to the next is not stuck."""
        return self._held_ms[self.holder] / 1000

    def look(self) -> None:
        now = steady()
        if self.is_pending:
            self.lost_s, self.holder = now - self._looked_at, _holder(self._frame())
            self._held_ms[self.holder] += round(min(self.lost_s, _LONGEST_GAP_S) * 1000)
            self.is_blocked |= self._held_ms[self.holder] >= BLOCKED_S * 1000
        else:
            self.lost_s, self.holder, self.is_blocked = 0, None, False
            self._held_ms.clear()
            self._probe, self._since = self.loop.probe(), now
        self._looked_at = now

    def stack(self) -> str:
        frame = self._frame()
        return "".join(traceback.format_stack(frame, _MAX_FRAMES)).rstrip() if frame else ""

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self.loop.thread_id or 0)


def _holder(frame: FrameType | None) -> current_attempt.CurrentAttempt | None:
    """Finds the attempt by the context of the running callback, which a step's own tasks inherit.

    Before Python 3.12, asyncio has no public way to that context. uvloop has none, and there only the
    step's own task is recognised.
    """
    while frame is not None:
        if frame.f_code is asyncio.Handle._run.__code__:
            attempt: current_attempt.CurrentAttempt | None = frame.f_locals["self"]._context.get(
                current_attempt.current
            )
            return attempt
        if frame.f_code.co_qualname == "RunningAttempt._run_async":
            return frame.f_locals["self"].ctx  # type: ignore[no-any-return]
        frame = frame.f_back
    return None


class Timing:
    __slots__ = ("_due_at", "_granted_s", "_is_stopped", "has_blocked", "held_up_at", "held_up_s")

    def __init__(self, task: TaskState) -> None:
        # How long other code has kept the loop from it, and when that last happened.
        self.held_up_s = self.held_up_at = 0.0
        # Its own code has blocked the loop.
        self.has_blocked = False
        timeout_s, used_s = task.action.timeout, (task.paused_after_us or 0) / 1e6
        self._due_at = math.inf if timeout_s is None else steady() + timeout_s - used_s
        # What the log has been told: the part of `held_up_s` that it allows for, or to stop the clock.
        self._granted_s = 0.0
        self._is_stopped = False

    @property
    def left_s(self) -> float | None:
        """The time that it has left, or None while its clock is stopped."""
        return None if self._is_stopped else max(self._due_at + self.held_up_s - steady(), 0)

    def move(self, near_s: float, *, is_held_up: bool) -> bool:
        """Returns whether the log must be told `left_s` now, and takes it that it will be."""
        if self._is_stopped:
            is_news = not is_held_up
        else:
            is_news = self.held_up_s > self._granted_s and self._due_at + self._granted_s - steady() < near_s
        if is_news:
            self._is_stopped, self._granted_s = is_held_up, self.held_up_s
        return is_news
