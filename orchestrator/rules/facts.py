"""A fact is a register. A write must carry the version that was read, and may start sagas."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from orchestrator.errors import Refused
from orchestrator.events.facts import FactWritten, TriggerSet
from orchestrator.events.types import Payload

_MAX_NAMED = 3


class Origin(NamedTuple):
    """Who writes. For a step: its run, and how many triggers in a row led to that."""

    actor: str
    run: str | None = None
    step: str | None = None
    depth: int = 0
    is_hook: bool = False


class Value(NamedTuple):
    """As it is to be stored. `typed` is None where its writer has not been told the fact's type."""

    stored: Any
    typed: bool | None


def moved_on(versions: Mapping[str, int], expected: Mapping[str, int]) -> str | None:
    """In words, which of the facts are not at the versions that were read."""
    stale = [
        f"Fact {key!r} is at version {versions[key]}, not {version}."
        for key, version in expected.items()
        if versions[key] != version
    ]
    more = [f"{len(stale) - _MAX_NAMED:,} more have changed."] if len(stale) > _MAX_NAMED else []
    return " ".join([*stale[:_MAX_NAMED], *more, "Read again, and plan anew."]) if stale else None


def write(latest: Payload | None, key: str, value: Value, origin: Origin) -> FactWritten:
    if isinstance(latest, FactWritten) and latest.typed and value.typed is None:
        raise Refused(
            f"Fact {key!r} has a type, which this writer does not know and so cannot check. Give the "
            "application facts=, or the command --app. To drop the type, declare it as Any."
        )
    return FactWritten(
        key=key, value=value.stored, typed=bool(value.typed), run=origin.run, depth=origin.depth
    )


def fits(key: str, pattern: str) -> bool:
    """Only `*` is special, and stands for any text."""
    return fnmatchcase(key, pattern.replace("[", "[[]").replace("?", "[?]"))


def fires(trigger: TriggerSet, key: str, origin: Origin) -> bool:
    """The hook of a run that was stopped as a loop would otherwise carry that loop on, by escalations."""
    stopped = origin.is_hook and origin.depth > trigger.max_depth
    return not stopped and any(fits(key, pattern) for pattern in trigger.patterns)
