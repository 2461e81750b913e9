"""The events of facts, of the claims on markers, and of triggers."""

from typing import Any

from orchestrator.events.types import Payload


class FactWritten(Payload):
    """The fact has this value, at this event's version.

    If a step wrote it, that is `task` of `run`, and `depth` is how many triggers in a row led to that run.
    """

    key: str
    value: Any
    run: str | None = None
    task: int | None = None
    depth: int = 0


class FactTypeSet(Payload):
    """Only a writer that knows a type for them may write the facts that fit the pattern; or again anyone."""

    typed: bool


class MarkerClaimed(Payload):
    """The agent claims the marker for `ttl` seconds. A renewal repeats the `sequence` of what it renews.

    While `task` of `run` holds the claim, it does not expire.
    """

    key: str
    agent: str
    sequence: int
    ttl: float
    run: str | None = None
    task: int = 0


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
