"""The two clocks: the log's, in microseconds since 1970 UTC, and a steady one for real waiting."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

# freezegun replaces `time.monotonic` wherever a module names it, and a frozen wait would never end.
steady: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "clock_gettime")
    else partial(time.monotonic)
)


def now_us() -> int:
    # Unlike `time.time`, this stays frozen in every thread under freezegun.
    return to_us(datetime.now(UTC))


def to_us(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(moment_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment_us)
