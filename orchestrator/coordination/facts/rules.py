"""This module holds the pure rules for writing a shared fact (a versioned value).

It also decides which triggers the write fires, each of which starts a run.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orchestrator.errors import Refused
from orchestrator.events.facts_and_markers import FactTypeSet, FactWritten, TriggerSet
from orchestrator.events.types import Payload
from orchestrator.saga.fact import FactValue, key_matches

_MAX_NAMED = 3


class Origin(NamedTuple):
    """An `Origin` says who makes a write: an actor, and for a step also its run and task.

    A write to a shared value can trigger a run, whose own writes can trigger another. `depth` is the length
    of the chain of triggers that led to the step's run.
    """

    actor: str
    run: str | None = None
    step: str | None = None
    task: int | None = None
    depth: int = 0
    is_hook: bool = False
    # If true, versions that this same task has written since its read do not cause a conflict.
    replaces_own: bool = False


def describe_stale(versions: Mapping[str, int], expected: Mapping[str, int]) -> str | None:
    """Returns a message that names the shared values which are not at their expected versions, or None."""
    stale = [
        f"Fact {key!r} is at version {versions[key]}, not {version}."
        for key, version in expected.items()
        if versions[key] != version
    ]
    more = [f"{len(stale) - _MAX_NAMED:,} more have changed."] if len(stale) > _MAX_NAMED else []
    return (
        " ".join([*stale[:_MAX_NAMED], *more, "Read again, and then decide what to write."])
        if stale
        else None
    )


def write(key: str, value: FactValue, origin: Origin, typed_patterns: Iterable[str]) -> FactWritten:
    """Returns the event that writes a shared fact (a versioned value).

    Raises `Refused` if a type is declared for the fact's key and the writer has not checked the value against
    it.
    """
    for pattern in () if value.is_checked else typed_patterns:
        if key_matches(key, pattern):
            raise Refused(
                f"Fact {key!r} has a type, as do all of {pattern!r}, and this writer cannot check it. "
                "Give the application facts=, or the command --app. To drop a type, declare it as Any."
            )
    return FactWritten(key=key, value=value.stored, run=origin.run, task=origin.task, depth=origin.depth)


def set_type(latest: Payload | None, typed: bool) -> list[Payload]:
    """Returns the event that records whether shared values under a key pattern have a declared type.

    Returns no event if that is unchanged.
    """
    was_typed = isinstance(latest, FactTypeSet) and latest.typed
    return [] if typed == was_typed else [FactTypeSet(typed=typed)]


def should_fire(trigger: TriggerSet, key: str, origin: Origin) -> bool:
    """Returns whether a write to the shared value `key` starts the saga that `trigger` is for.

    A run that ends too long a chain of triggered runs is escalated, and the writes of its hooks start
    nothing. Otherwise each escalation would call the hook, whose write would continue the loop.
    """
    stopped = origin.is_hook and origin.depth > trigger.max_depth
    return not stopped and any(key_matches(key, pattern) for pattern in trigger.patterns)
