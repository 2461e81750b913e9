"""Tries again what another transaction was in the way of."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from orchestrator.clock import steady
from orchestrator.errors import StoreError
from orchestrator.store.database import BLOCKING_S, LOCK_WAIT_S, Busy, Database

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


class HeldByFrozen(StoreError):
    """A run is locked by a server process that has stopped answering, and could not be ended."""


def unless_frozen(attempt: Callable[[], T], database: Database, *, may_run_again: bool) -> T:
    """Waits for a step's run as `patiently` does, but not for a frozen process if the step may run again.

    Such a process may hold the runs of all of a worker's steps, which would then keep every slot. It is
    suspected when a lock outlasts a silence, since our silent transactions are ended at once otherwise.
    """
    busy_since = None

    def once() -> T:
        nonlocal busy_since
        try:
            return attempt()
        except Busy as error:
            busy_since = busy_since or steady()
            is_suspect = steady() - busy_since > BLOCKING_S and steady() - database.silent_at < LOCK_WAIT_S
            if is_suspect and may_run_again:
                raise HeldByFrozen(f"{error} Its server process seems to be frozen.") from error
            raise

    return patiently(once)
