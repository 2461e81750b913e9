"""This module has the two clocks that the engine reads.

`now_us` gives the time that is written in the event log, in microseconds since 1970 UTC. `steady` is a
monotonic clock in seconds, for measuring how long a real wait has lasted.
"""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from orchestrator.durations import to_us

# freezegun replaces `time.monotonic` in every module that refers to it, and a wait on a frozen clock would
# never end. It does not see the function inside a `partial`.
steady: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "clock_gettime")
    else partial(time.monotonic)
)

# `prove` moves Python's clock forward for the saga that it tests. Meanwhile this function gives the real
# time, so that the other applications in the process do not jump ahead too.
unmoved_us: Callable[[], int] | None = None


def now_us() -> int:
    """Returns the current time in microseconds since 1970 UTC."""
    # Under freezegun, `datetime.now` is frozen in every thread, and `time.time` is not.
    before, now = unmoved_us, datetime.now(UTC)
    # Read the override twice, because another thread may set or clear it while `datetime.now` runs.
    unmoved = before or unmoved_us
    return to_us(now) if unmoved is None else unmoved()
