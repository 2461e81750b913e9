"""The events of facts, of the claims on markers, and of triggers."""

from typing import Any

from orchestrator.events.types import Payload


class FactWritten(Payload):
    """The fact has this value, at this event's version. `typed`: it was checked against a type.

    If a step wrote it, `run` is that step's, and `depth` is how many triggers in a row led to that run.
    """

    key: str
    value: Any
    typed: bool = False
    run: str | None = None
    depth: int = 0


class MarkerClaimed(Payload):
    """The agent claims the marker for `ttl` seconds. A renewal repeats the `sequence` of what it renews."""

    key: str
    agent: str
    sequence: int
    ttl: float


class MarkerReleased(Payload):
    """The agent gives up its claim."""

    key: str
    agent: str


class MarkerExpired(Payload):
    """The agent's claim was not renewed in time."""

    key: str
    agent: str


class TriggerSet(Payload):
    """Each new version of a fact whose key fits one of `patterns` starts a run of this plan."""

    patterns: list[str]
    plan: str
    max_depth: int


class TriggerRemoved(Payload):
    """No fact starts the saga any more."""
