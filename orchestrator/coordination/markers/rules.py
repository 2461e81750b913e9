"""This module holds the pure rules of a marker (a key that agents compete for).

The agents' claims are ordered by arrival, and the first wins.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orchestrator.durations import micros
from orchestrator.errors import LimitExceeded
from orchestrator.events.facts_and_markers import MarkerClaimed, MarkerExpired, MarkerReleased
from orchestrator.limits import MAX_PARTIES

MarkerEvent = MarkerClaimed | MarkerReleased | MarkerExpired
# The id of a run and the id of one of its tasks.
Holder = tuple[str, int]


class ActiveMarkerClaim(NamedTuple):
    """An `ActiveMarkerClaim` is an agent's claim on a marker (a key that agents compete for).

    It has not been released or recorded as expired. `sequence` is the version of the marker's stream at which
    the claim was first made. If `run` and `task` name a task that holds the claim, the claim does not expire.
    """

    sequence: int
    agent: str
    until_us: int
    run: str | None = None
    task: int = 0

    def is_overdue(self, now_us: int) -> bool:
        return self.run is None and self.until_us <= now_us


class MarkerState(NamedTuple):
    """A `MarkerState` holds the active claims, by agent, on a marker (a key that agents compete for).

    `version` is the version of the marker's stream.
    """

    key: str
    version: int
    claims: Mapping[str, ActiveMarkerClaim]


def in_order(claims: Iterable[ActiveMarkerClaim]) -> list[ActiveMarkerClaim]:
    """Sorts agents' claims on a key by order of arrival and then by agent, so that the winner comes first."""
    return sorted(claims)


def expire(state: MarkerState, now_us: int) -> list[MarkerEvent]:
    """Returns the events that expire the overdue claims on a marker (a key that agents compete for).

    This rule runs before every command, so an agent that renews too late loses its place in the order.
    """
    overdue = (each for each in in_order(state.claims.values()) if each.is_overdue(now_us))
    return [MarkerExpired(key=state.key, agent=each.agent) for each in overdue]


def claim(state: MarkerState, agent: str, ttl: float, holder: Holder | None = None) -> list[MarkerEvent]:
    """Returns the event that makes or renews an agent's claim on a marker (a key that agents compete for).

    `holder` is the task that makes the claim, if any. A renewal from outside a step does not change which
    task holds the claim.
    """
    own = state.claims.get(agent)
    if own is None and len(state.claims) >= MAX_PARTIES:
        raise LimitExceeded(f"Marker {state.key!r} has {MAX_PARTIES:,} claims, which is the limit.")
    sequence = state.version + 1 if own is None else own.sequence
    run, task = holder or ((own.run, own.task) if own else (None, 0))
    return [MarkerClaimed(key=state.key, agent=agent, sequence=sequence, ttl=ttl, run=run, task=task)]


def release(state: MarkerState, agent: str) -> list[MarkerEvent]:
    """Returns the event that releases an agent's claim on a contested key, or none if it has no claim."""
    return [MarkerReleased(key=state.key, agent=agent)] if agent in state.claims else []


def on_task_done(state: MarkerState, sequence: int, holder: Holder, now_us: int) -> list[MarkerEvent]:
    """Returns the events for a claim on a marker (a contested key) once the task that made it has finished.

    A winning claim lasts for what remains of its ttl. A losing claim is released, because it would only be in
    other agents' way.
    """
    for position, each in enumerate(in_order(state.claims.values())):
        if (each.sequence, each.run, each.task) == (sequence, *holder):
            if position:
                return [MarkerReleased(key=state.key, agent=each.agent)]
            if (left_s := (each.until_us - now_us) / 1e6) <= 0:
                return [MarkerExpired(key=state.key, agent=each.agent)]
            return [MarkerClaimed(key=state.key, agent=each.agent, sequence=sequence, ttl=left_s)]
    return []


def on_task_undone(state: MarkerState, sequence: int, holder: Holder) -> list[MarkerEvent]:
    """Returns the event that releases a claim on a marker (a contested key) when its task is undone.

    The claim stays if another task has renewed it and now holds it.
    """
    return [
        MarkerReleased(key=state.key, agent=each.agent)
        for each in state.claims.values()
        if each.sequence == sequence and (each.run is None or (each.run, each.task) == holder)
    ]


def evolve(state: MarkerState, event: MarkerEvent, at_us: int) -> MarkerState:
    """Returns the state of a marker (a key that agents compete for) after `event`, recorded at `at_us`."""
    claims = dict(state.claims)
    if isinstance(event, MarkerClaimed):
        claims[event.agent] = ActiveMarkerClaim(
            event.sequence, event.agent, at_us + micros(event.ttl), event.run, event.task
        )
    else:
        del claims[event.agent]
    return MarkerState(state.key, state.version + 1, claims)
