"""This module lists the event types, and decodes a stored event of any schema version into today's type.

Stored events are never rewritten. Data of an older schema version is converted each time it is read.
"""

from collections.abc import Callable
from typing import Any

from pydantic_core import ValidationError, from_json, to_json

from orchestrator.errors import StoreError
from orchestrator.events import decisions, entities, facts_and_markers, snapshots, types
from orchestrator.events.envelope import METADATA_MARK, Record
from orchestrator.events.types import Payload

# These classes only hold fields that several event types share.
_BASES = Payload, types.TaskEvent, types.CallEvent, decisions.DecisionOpening, entities.EntityEvent

# Every event type, by the name that it is stored under.
EVENT_TYPES: dict[str, type[Payload]] = {
    name: kind
    for module in (types, facts_and_markers, decisions, entities, snapshots)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Payload) and kind not in _BASES
}


def _split_tie_breaker(data: dict[str, Any]) -> dict[str, Any]:
    """Upgrades a `VoteOpened` event from schema 1, by splitting its `tie_breaker` field in two.

    That field held either the name of the voter who breaks a tie, or the choice that wins a tie. Text that
    named none of the voters served as both: the name of an outside tie-breaker, and a choice.
    """
    breaker = data.pop("tie_breaker", None)
    voter = breaker if isinstance(breaker, str) else None
    choice = None if voter in data["voters"] else breaker
    return data | {"tie_voter": voter, "tie_choice": choice, "unchecked": True}


# (type, schema version) -> a function from that version's data to the next version's.
UPCASTS: dict[tuple[str, int], Callable[[dict[str, Any]], dict[str, Any]]] = {
    ("VoteOpened", 1): _split_tie_breaker,
}


class Unreadable(StoreError):
    """`Unreadable` means that a stream holds something this release cannot read. Other streams still work."""


def from_newer_release(what: str) -> Unreadable:
    """Returns the error for stored data that only a newer release can read."""
    return Unreadable(f"{what} is from a newer release. Upgrade saga-orchestrator to use it.")


def misplaced(record: Record) -> Unreadable:
    """Returns the error for an event that cannot follow the events before it in its stream."""
    return Unreadable(
        f"Event {record.version} of {record.stream!r} does not follow from those before it: the log is "
        "damaged. Restore the database from a backup."
    )


def decode(record: Record, *, whole: bool = False) -> Payload:
    """Returns a row's data as an instance of its event type. Raises `Unreadable` if that is not possible.

    A field that a later release added is ignored, unless `whole` is true, which makes it an error. Code that
    acts on the event passes `whole`, because acting without that field could be wrong.
    """
    kind = EVENT_TYPES.get(record.type)
    if kind is None or record.schema_version > kind.schema_version:
        raise from_newer_release(
            f"Event {record.version} of {record.stream!r} ({record.type}, schema {record.schema_version})"
        )
    data: str | bytes = record.data
    try:
        if record.data.endswith(METADATA_MARK):
            data = record.data.removesuffix(METADATA_MARK) + "}"
        if record.schema_version < kind.schema_version:
            for version in range(record.schema_version, kind.schema_version):
                data = to_json(UPCASTS[record.type, version](from_json(data)))
        event: Payload = kind.__pydantic_validator__.validate_json(
            data, extra="forbid" if whole else "ignore"
        )
        return event
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        if isinstance(error, ValidationError) and all(e["type"] == "extra_forbidden" for e in error.errors()):
            raise from_newer_release(f"Event {record.version} of {record.stream!r}") from error
        raise Unreadable(
            f"Event {record.version} of {record.stream!r} is not a valid {record.type}: the log is damaged. "
            "Restore the database from a backup."
        ) from error
