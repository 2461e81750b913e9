"""This module defines the event types of entities, and of the keys by which starts are debounced.

The latest event of each of these streams holds the stream's whole state, or says where that state is.
"""

from typing import Any

from orchestrator.events.types import Outcome, Payload


class EntityEvent(Payload):
    """An `EntityEvent` belongs to one entity, and repeats what the entity is doing after the event.

    `current` is the id of the run whose turn it is, and `current_version` the version of its `EntityCalled`
    event. `waiting` counts the calls behind that one. `state_version` is the version of the event that holds
    the entity's state, or 0 while the entity has its first state. `awaits` has the entity's stream and the
    run's id for each call that the current run has made of other entities, and waits for.
    """

    current: str | None = None
    current_version: int = 0
    waiting: int = 0
    state_version: int = 0
    awaits: list[tuple[str, str]] = []


class EntityCalled(EntityEvent):
    """The entity accepted a call of a handler, which the run `run` executes when its turn comes."""

    run: str


class EntityCallAwaited(EntityEvent):
    """The entity's current run began to wait for another entity. This is how a cycle of calls is found."""


class EntityCallEnded(EntityEvent):
    """The run `run` ended with `status`, and the next call got its turn.

    If `state_version` is this event's version, the run has changed the entity's state to `state`.
    """

    run: str
    status: Outcome
    state: Any = None


class BurstStarted(Payload):
    """A debounced start found no run that was still waiting for its key, and so started the run `run`.

    In the stream `debounce:start:<id>`, it says which run took a step's start, so that a repeat does nothing.
    """

    run: str
