"""This module retries an operation, with growing pauses, until it succeeds or a deadline passes."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from orchestrator.clock import steady

T = TypeVar("T")

# A generator of our own leaves the sequence of a user's seeded `random` unchanged.
_jitter = random.Random()


class Backoff:
    """A backoff keeps the deadline of one operation, and chooses the pauses between its tries.

    A pause is `growth` times the time spent so far, kept between `shortest_s` and `longest_s`. It is then
    varied by up to half, so that competing callers do not retry together. Use `retry` for a plain loop,
    and this class for a loop that must do more between its tries, or that is async.
    """

    def __init__(
        self,
        timeout_s: float,
        *,
        shortest_s: float = 0.001,
        longest_s: float = 1,
        growth: float = 0.5,
    ) -> None:
        self._began = steady()
        self._deadline = self._began + timeout_s
        self._shortest_s, self._longest_s, self._growth = shortest_s, longest_s, growth

    @property
    def waited_s(self) -> float:
        return steady() - self._began

    @property
    def has_expired(self) -> bool:
        return steady() > self._deadline

    def expire_within(self, seconds: float) -> None:
        """Moves the deadline to `seconds` from now, unless it is already sooner."""
        self._deadline = min(self._deadline, steady() + seconds)

    def next_pause_s(self) -> float:
        pause_s = min(max(self.waited_s * self._growth, self._shortest_s), self._longest_s)
        return pause_s * (0.5 + _jitter.random())

    def pause(self) -> None:
        time.sleep(self.next_pause_s())


def retry(
    attempt: Callable[[], T],
    on: type[Exception],
    backoff: Backoff,
    sleep: Callable[[float], None] | None = None,
) -> T:
    """Calls `attempt`, and retries it for as long as it raises the exception class `on`.

    `backoff` sets the pauses and the deadline. After the deadline, the last error is raised.
    """
    while True:
        try:
            return attempt()
        except on:
            if backoff.has_expired:
                raise
        (sleep or time.sleep)(backoff.next_pause_s())
