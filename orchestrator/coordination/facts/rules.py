"""A fact is a register. A write must carry the version that was read, and may start sagas."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from orchestrator.errors import Refused
from orchestrator.events.facts import FactTypeSet, FactWritten, TriggerSet
from orchestrator.events.types import Payload

_MAX_NAMED = 3


class Origin(NamedTuple):
    """Who writes. For a step: its run, and how many triggers in a row led to that."""

    actor: str
    run: str | None = None
    step: str | None = None
    task: int | None = None
    depth: int = 0
    is_hook: bool = False
    # What its own task has written since the read is no conflict.
    replaces_own: bool = False


class FactValue(NamedTuple):
    """As it is to be stored. `is_checked`: its writer has a type for it, if only `Any`."""

    stored: Any
    is_checked: bool


def moved_on(versions: Mapping[str, int], expected: Mapping[str, int]) -> str | None:
    """In words, which of the facts are not at the versions that were read."""
    stale = [
        f"Fact {key!r} is at version {versions[key]}, not {version}."
        for key, version in expected.items()
        if versions[key] != version
    ]
    more = [f"{len(stale) - _MAX_NAMED:,} more have changed."] if len(stale) > _MAX_NAMED else []
    return " ".join([*stale[:_MAX_NAMED], *more, "Read again, and plan anew."]) if stale else None


def write(key: str, value: FactValue, origin: Origin, typed_patterns: Iterable[str]) -> FactWritten:
    for pattern in () if value.is_checked else typed_patterns:
        if fits(key, pattern):
            raise Refused(
                f"Fact {key!r} has a type, as do all of {pattern!r}, and this writer cannot check it. "
                "Give the application facts=, or the command --app. To drop a type, declare it as Any."
            )
    return FactWritten(key=key, value=value.stored, run=origin.run, task=origin.task, depth=origin.depth)


def set_type(latest: Payload | None, typed: bool) -> list[Payload]:
    was_typed = isinstance(latest, FactTypeSet) and latest.typed
    return [] if typed == was_typed else [FactTypeSet(typed=typed)]


def fits(key: str, pattern: str) -> bool:
    """Only `*` is special, and stands for any text."""
    return fnmatchcase(key, pattern.replace("[", "[[]").replace("?", "[?]"))


def fires(trigger: TriggerSet, key: str, origin: Origin) -> bool:
    """The hook of a run that was stopped as a loop would otherwise carry that loop on, by escalations."""
    stopped = origin.is_hook and origin.depth > trigger.max_depth
    return not stopped and any(fits(key, pattern) for pattern in trigger.patterns)
