"""Even spacing: how many starts a rate allows now. Its whole state is the time of the next start.

MERGED: A queue's settings and its pause. Its stream's latest event is its whole state.
"""

from math import ceil
from typing import NamedTuple

from orchestrator.events import types
from orchestrator.events.plan import QueuePlan
from orchestrator.events.types import Payload


class QueueState(NamedTuple):
    settings: QueuePlan = QueuePlan()
    paused: bool = False


def state_of(latest: Payload | None) -> QueueState:
    if isinstance(latest, types.QueueConfigured):
        return QueueState(latest.settings, latest.paused)
    if isinstance(latest, types.QueuePaused | types.QueueResumed):
        return QueueState(latest.settings, isinstance(latest, types.QueuePaused))
    return QueueState()


def configure(latest: Payload | None, settings: QueuePlan) -> list[Payload]:
    """A deploy leaves a paused queue paused."""
    state = state_of(latest)
    if latest is not None and state.settings == settings:
        return []
    return [types.QueueConfigured(settings=settings, paused=state.paused)]


def pause(latest: Payload | None, paused: bool) -> list[Payload]:
    state = state_of(latest)
    if state.paused == paused:
        return []
    return [(types.QueuePaused if paused else types.QueueResumed)(settings=state.settings)]


# A worker cannot wake on time for starts that are closer than this. So it makes up for being late, a little.
_FAST_US = 20_000
_CATCH_UP_US = 10_000
# Any later than this, and the queue was idle. Idle time earns no burst.
_IDLE_US = 100_000


def allowed(next_us: int, gap_us: float, now_us: int) -> tuple[int, int]:
    """The time from which the starts count, and how many there may be."""
    late_us = now_us - next_us
    if late_us < 0:
        return next_us, 0
    credit_us = min(late_us, _CATCH_UP_US) if gap_us < _FAST_US and late_us < _IDLE_US else 0
    return now_us - credit_us, int(credit_us / gap_us) + 1


def next_after(from_us: int, starts: int, gap_us: float, now_us: int) -> int:
    """`now_us` is the time of the last of these starts, which may be later than it was allowed."""
    return (from_us if gap_us < _FAST_US or not starts else now_us) + ceil(starts * gap_us)
