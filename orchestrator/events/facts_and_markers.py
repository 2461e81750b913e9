"""This module defines the event types of facts, markers and triggers.

A fact is a shared, versioned value. A marker is a key that agents compete for. A trigger starts a run when a
fact is written.
"""

from typing import Any

from orchestrator.events.types import Payload


class FactWritten(Payload):
    """A fact (a shared, versioned value) was set to `value`. Its new version is this event's version.

    If a step wrote the fact, `run` and `task` identify the step's task. A write can trigger a run that writes
    in turn, and `depth` counts the triggers in a row that led to the step's run.
    """

    key: str
    value: Any
    run: str | None = None
    task: int | None = None
    depth: int = 0


class FactTypeSet(Payload):
    """The facts (shared values) whose keys match a pattern were given a type, or lost it if `typed` is false.

    The pattern is in the stream's name. Only a writer that knows a type for such facts may write them.
    """

    typed: bool


class MarkerClaimed(Payload):
    """An agent claimed a marker (a key that agents compete for) for `ttl` seconds, or renewed its claim.

    `sequence` numbers the claim, and a renewal repeats it. If `run` is set, the claim does not expire while
    the task `task` of that run holds it.
    """

    key: str
    agent: str
    sequence: int
    ttl: float
    run: str | None = None
    task: int = 0


class MarkerReleased(Payload):
    """The agent gave up its claim on a marker (a key that agents compete for)."""

    key: str
    agent: str


class MarkerExpired(Payload):
    """The agent's claim on a marker (a key that agents compete for) was not renewed in time, and expired."""

    key: str
    agent: str


class TriggerSet(Payload):
    """A trigger was set, which starts a run of a saga whenever a matching fact (a shared value) is written.

    A fact matches if its key matches one of `patterns`. `plan` is the hash of the saga's plan. A triggered
    run can write facts in turn, so `max_depth` limits how many triggers in a row may lead to a run.
    """

    patterns: list[str]
    plan: str
    max_depth: int


class TriggerRemoved(Payload):
    """The saga's trigger was removed, so writing a fact (a shared value) no longer starts the saga."""
