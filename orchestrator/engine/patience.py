"""Tries again what another transaction was in the way of."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from orchestrator.clock import steady
from orchestrator.store.database import LOCK_WAIT_S, Busy

T = TypeVar("T")

_SHORTEST_S, _LONGEST_S = 0.001, 1.0
# Our own, so that a user's seeded `random` is left alone.
_jitter = random.Random()


def patiently(
    attempt: Callable[[], T], patience_s: float = LOCK_WAIT_S, pause: Callable[[float], None] = time.sleep
) -> T:
    began = steady()
    while True:
        try:
            return attempt()
        except Busy:
            waited_s = steady() - began
            if waited_s > patience_s:
                raise
        pause(min(max(waited_s / 2, _SHORTEST_S), _LONGEST_S) * (0.5 + _jitter.random()))
