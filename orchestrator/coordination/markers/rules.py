"""Claims on a marker stand in line by (sequence, agent), and the first of them wins."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orchestrator.durations import micros
from orchestrator.errors import LimitExceeded
from orchestrator.events.facts import MarkerClaimed, MarkerExpired, MarkerReleased
from orchestrator.limits import MAX_PARTIES

MarkerEvent = MarkerClaimed | MarkerReleased | MarkerExpired
# A run's id, and a task of it.
Holder = tuple[str, int]


class ActiveMarkerClaim(NamedTuple):
    """A claim that stands. `sequence` is the version of the marker's stream at which it was first made.

    It does not expire while `task` of `run` holds it.
    """

    sequence: int
    agent: str
    until_us: int
    run: str | None = None
    task: int = 0

    def is_overdue(self, now_us: int) -> bool:
        return self.run is None and self.until_us <= now_us


class MarkerState(NamedTuple):
    key: str
    version: int
    stakes: Mapping[str, ActiveMarkerClaim]


def in_line(stakes: Iterable[ActiveMarkerClaim]) -> list[ActiveMarkerClaim]:
    return sorted(stakes)


def expire(state: MarkerState, now_us: int) -> list[MarkerEvent]:
    """This comes before any command, so a claim that is renewed too late goes to the back."""
    overdue = (stake for stake in in_line(state.stakes.values()) if stake.is_overdue(now_us))
    return [MarkerExpired(key=state.key, agent=stake.agent) for stake in overdue]


def claim(state: MarkerState, agent: str, ttl: float, holder: Holder | None = None) -> list[MarkerEvent]:
    """A renewal from outside a step leaves the claim with the task that holds it."""
    own = state.stakes.get(agent)
    if own is None and len(state.stakes) >= MAX_PARTIES:
        raise LimitExceeded(f"Marker {state.key!r} has {MAX_PARTIES:,} claims, which is the limit.")
    sequence = state.version + 1 if own is None else own.sequence
    run, task = holder or ((own.run, own.task) if own else (None, 0))
    return [MarkerClaimed(key=state.key, agent=agent, sequence=sequence, ttl=ttl, run=run, task=task)]


def release(state: MarkerState, agent: str) -> list[MarkerEvent]:
    return [MarkerReleased(key=state.key, agent=agent)] if agent in state.stakes else []


def let_go(state: MarkerState, sequence: int, holder: Holder, now_us: int) -> list[MarkerEvent]:
    """Its task is done, so a winner has what is left of its ttl. A loser would only stand in others' way."""
    for place, stake in enumerate(in_line(state.stakes.values())):
        if (stake.sequence, stake.run, stake.task) == (sequence, *holder):
            if place:
                return [MarkerReleased(key=state.key, agent=stake.agent)]
            if (left_s := (stake.until_us - now_us) / 1e6) <= 0:
                return [MarkerExpired(key=state.key, agent=stake.agent)]
            return [MarkerClaimed(key=state.key, agent=stake.agent, sequence=sequence, ttl=left_s)]
    return []


def end(state: MarkerState, sequence: int, holder: Holder) -> list[MarkerEvent]:
    """Its task is undone. A claim that another task has renewed since is that one's."""
    return [
        MarkerReleased(key=state.key, agent=stake.agent)
        for stake in state.stakes.values()
        if stake.sequence == sequence and (stake.run is None or (stake.run, stake.task) == holder)
    ]


def evolve(state: MarkerState, event: MarkerEvent, at_us: int) -> MarkerState:
    stakes = dict(state.stakes)
    if isinstance(event, MarkerClaimed):
        stakes[event.agent] = ActiveMarkerClaim(
            event.sequence, event.agent, at_us + micros(event.ttl), event.run, event.task
        )
    else:
        del stakes[event.agent]
    return MarkerState(state.key, state.version + 1, stakes)
