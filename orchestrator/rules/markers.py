"""Claims on a marker stand in line by (sequence, agent), and the first of them wins."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orchestrator.durations import micros
from orchestrator.errors import LimitExceeded
from orchestrator.events.facts import MarkerClaimed, MarkerExpired, MarkerReleased
from orchestrator.limits import MAX_PARTIES

MarkerEvent = MarkerClaimed | MarkerReleased | MarkerExpired


class Stake(NamedTuple):
    """A claim that stands. `sequence` is the version of the marker's stream at which it was first made."""

    sequence: int
    agent: str
    until_us: int


class MarkerState(NamedTuple):
    key: str
    version: int
    stakes: Mapping[str, Stake]


def in_line(stakes: Iterable[Stake]) -> list[Stake]:
    return sorted(stakes)


def expire(state: MarkerState, now_us: int) -> list[MarkerEvent]:
    """This comes before any command, so a claim that is renewed too late goes to the back."""
    overdue = (stake for stake in in_line(state.stakes.values()) if stake.until_us <= now_us)
    return [MarkerExpired(key=state.key, agent=stake.agent) for stake in overdue]


def claim(state: MarkerState, agent: str, ttl: float) -> list[MarkerEvent]:
    own = state.stakes.get(agent)
    if own is None and len(state.stakes) >= MAX_PARTIES:
        raise LimitExceeded(f"Marker {state.key!r} has {MAX_PARTIES:,} claims, which is the limit.")
    sequence = state.version + 1 if own is None else own.sequence
    return [MarkerClaimed(key=state.key, agent=agent, sequence=sequence, ttl=ttl)]


def release(state: MarkerState, agent: str) -> list[MarkerEvent]:
    return [MarkerReleased(key=state.key, agent=agent)] if agent in state.stakes else []


def evolve(state: MarkerState, event: MarkerEvent, at_us: int) -> MarkerState:
    stakes = dict(state.stakes)
    if isinstance(event, MarkerClaimed):
        stakes[event.agent] = Stake(event.sequence, event.agent, at_us + micros(event.ttl))
    else:
        del stakes[event.agent]
    return MarkerState(state.key, state.version + 1, stakes)
