"""Keeps the time that an attempt has lost to a stalled event loop out of its timeout."""

import math

from orchestrator.clock import steady
from orchestrator.rules.state import Task


class Timing:
    __slots__ = ("_due_at", "_granted_s", "_is_stopped", "has_blocked", "held_up_at", "held_up_s")

    def __init__(self, task: Task) -> None:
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
