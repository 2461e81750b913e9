"""This module defines the event types of facts, of claims on markers, and of triggers."""

from typing import Any

from orchestrator.events.types import Payload


class FactWritten(Payload):
    """The fact was given the value `value`. The fact's new version is this event's version.

    If a step wrote the fact, `run` and `task` identify the step's task, and `depth` counts the triggers in a
    row that led to that run.
    """

    key: str
    value: Any
    run: str | None = None
    task: int | None = None
    depth: int = 0


class FactTypeSet(Payload):
    """The facts that match the stream's key pattern were given a type, or lost it if `typed` is false.

    Only a writer that knows a type for such facts may write them.
    """

    typed: bool


class MarkerClaimed(Payload):
    """An agent claimed the marker for `ttl` seconds, or renewed its claim.

    A renewal repeats the `sequence` of the claim that it renews. If `run` is set, the claim does not expire
    while the task `task` of that run holds it.
    """

    key: str
    agent: str
    sequence: int
    ttl: float
    run: str | None = None
    task: int = 0


class MarkerReleased(Payload):
    """The agent gave up its claim on the marker."""

    key: str
    agent: str


class MarkerExpired(Payload):
    """The agent's claim on the marker expired, because it was not renewed in time."""

    key: str
    agent: str


class TriggerSet(Payload):
    """A trigger was set. Each new version of a fact whose key matches one of `patterns` starts a run of
    `plan`.

    `max_depth` limits how many triggers in a row may lead to such a run.
    """

    patterns: list[str]
    plan: str
    max_depth: int


class TriggerRemoved(Payload):
    """The saga's trigger was removed, so facts no longer start the saga."""
