"""Tries again what another transaction was in the way of."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from orchestrator.clock import steady
from orchestrator.store.database import LOCK_WAIT_S, Busy

T = TypeVar("T")

_SHORTEST_S = 0.001
# Our own, so that a user's seeded `random` is left alone.
_jitter = random.Random()


def patiently(
    attempt: Callable[[], T],
    patience_s: float = LOCK_WAIT_S,
    pause: Callable[[float], None] | None = None,
    through: type[Exception] = Busy,
    longest_pause_s: float = 1,
) -> T:
    began = steady()
    while True:
        try:
            return attempt()
        except through:
            waited_s = steady() - began
            if waited_s > patience_s:
                raise
        (pause or time.sleep)(next_pause_s(waited_s, longest_pause_s))


def next_pause_s(waited_s: float, longest_s: float = 1) -> float:
    return min(max(waited_s / 2, _SHORTEST_S), longest_s) * (0.5 + _jitter.random())
