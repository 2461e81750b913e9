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


def now_us() -> int:
    # Unlike `time.time`, this stays frozen in every thread under freezegun.
    return to_us(datetime.now(UTC))
