"""This module holds the rules of a queue: its settings, its pause, and its rate limit on starting tasks.

The latest event in a queue's stream holds its settings and its pause. The whole state of a rate limit is the
earliest time at which the next task may start.
"""

from math import ceil
from typing import NamedTuple

from orchestrator.events import types as events
from orchestrator.events.plan import QueuePlan
from orchestrator.events.types import Payload

# A worker cannot wake on time for starts that are closer together than this. At such rates it may make up
# for being late, by at most `_MAX_CATCH_UP_US`.
_SHORT_GAP_US = 20_000
_MAX_CATCH_UP_US = 10_000
# A start that is later than this means that the queue was idle, and idle time earns no burst.
_IDLE_US = 100_000


class QueueState(NamedTuple):
    """This class holds a queue's settings, and whether the queue is paused."""

    settings: QueuePlan = QueuePlan()
    paused: bool = False


def state_of(latest: Payload | None) -> QueueState:
    """Returns the state of the queue whose latest event is `latest`."""
    if isinstance(latest, events.QueueConfigured):
        return QueueState(latest.settings, latest.paused)
    if isinstance(latest, events.QueuePaused | events.QueueResumed):
        return QueueState(latest.settings, isinstance(latest, events.QueuePaused))
    return QueueState()


def configure(latest: Payload | None, settings: QueuePlan) -> list[Payload]:
    """Returns the event that gives a queue these settings, if they are new. A paused queue stays paused."""
    state = state_of(latest)
    if latest is not None and state.settings == settings:
        return []
    return [events.QueueConfigured(settings=settings, paused=state.paused)]


def pause(latest: Payload | None, paused: bool) -> list[Payload]:
    """Returns the event that pauses or resumes a queue, unless the queue is in that state already."""
    state = state_of(latest)
    if state.paused == paused:
        return []
    return [(events.QueuePaused if paused else events.QueueResumed)(settings=state.settings)]


def allowed_starts(next_us: int, gap_us: float, now_us: int) -> tuple[int, int]:
    """Returns how many tasks a queue's rate limit lets start now, as the pair `(from_us, count)`.

    `from_us` is the time from which those starts are spaced. `next_us` is the earliest time of the next
    start, and `gap_us` is the least time between two starts.
    """
    late_us = now_us - next_us
    if late_us < 0:
        return next_us, 0
    credit_us = min(late_us, _MAX_CATCH_UP_US) if gap_us < _SHORT_GAP_US and late_us < _IDLE_US else 0
    return now_us - credit_us, int(credit_us / gap_us) + 1


def next_start_after(from_us: int, starts: int, gap_us: float, now_us: int) -> int:
    """Returns when a queue's rate limit next lets a task start, after `starts` tasks have started.

    Those starts were spaced from `from_us`, `gap_us` apart. `now_us` is the time of the last of them, which
    may be later than the time when it was allowed.
    """
    return (from_us if gap_us < _SHORT_GAP_US or not starts else now_us) + ceil(starts * gap_us)
