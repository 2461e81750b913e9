"""A queue's settings and its pause. Its stream's latest event is its whole state."""

from typing import NamedTuple

from orchestrator.events import types as events
from orchestrator.events.plan import QueuePlan
from orchestrator.events.types import Payload


class QueueState(NamedTuple):
    settings: QueuePlan = QueuePlan()
    paused: bool = False


def state_of(latest: Payload | None) -> QueueState:
    if isinstance(latest, events.QueueConfigured):
        return QueueState(latest.settings, latest.paused)
    if isinstance(latest, events.QueuePaused | events.QueueResumed):
        return QueueState(latest.settings, isinstance(latest, events.QueuePaused))
    return QueueState()


def configure(latest: Payload | None, settings: QueuePlan) -> list[Payload]:
    """A deploy leaves a paused queue paused."""
    state = state_of(latest)
    if latest is not None and state.settings == settings:
        return []
    return [events.QueueConfigured(settings=settings, paused=state.paused)]


def pause(latest: Payload | None, paused: bool) -> list[Payload]:
    state = state_of(latest)
    if state.paused == paused:
        return []
    return [(events.QueuePaused if paused else events.QueueResumed)(settings=state.settings)]
