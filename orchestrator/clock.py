"""The two clocks: the log's, in microseconds since 1970 UTC, and a steady one for real waiting."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from orchestrator.durations import to_us

# freezegun replaces `time.monotonic` wherever a module names it, and a frozen wait would never end.
steady: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "clock_gettime")
    else partial(time.monotonic)
)

# Set while a proof has moved Python's clock, which other logs of the process must not follow.
unmoved_us: Callable[[], int] | None = None


def now_us() -> int:
    # Unlike `time.time`, this stays frozen in every thread under freezegun.
    before, now = unmoved_us, datetime.now(UTC)
    # Another thread may begin or end its move between the two reads.
    unmoved = before or unmoved_us
    return to_us(now) if unmoved is None else unmoved()
