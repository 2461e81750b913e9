"""Reads stored data of any schema version as today's event types. Stored events never change.

MERGED: Every event type, by the name that it is stored under.
"""

from collections.abc import Callable
from typing import Any

from pydantic_core import ValidationError, from_json, to_json

from orchestrator.errors import StoreError
from orchestrator.events import decisions, facts, snapshots, tokens, types
from orchestrator.events.envelope import Record
from orchestrator.events.types import Payload

_BASES = Payload, types.TaskEvent, types.CallEvent, decisions.DecisionOpening

EVENT_TYPES: dict[str, type[Payload]] = {
    name: kind
    for module in (types, facts, decisions, snapshots, tokens)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Payload) and kind not in _BASES
}


def _split_tie_breaker(data: dict[str, Any]) -> dict[str, Any]:
    """Text that named no voter was both an outsider's name and a choice."""
    breaker = data.pop("tie_breaker", None)
    voter = breaker if isinstance(breaker, str) else None
    choice = None if voter in data["voters"] else breaker
    return data | {"tie_voter": voter, "tie_choice": choice, "unchecked": True}


# (type, schema version) -> a function from that version's data to the next version's.
UPCASTS: dict[tuple[str, int], Callable[[dict[str, Any]], dict[str, Any]]] = {
    ("VoteOpened", 1): _split_tie_breaker,
}


class Unreadable(StoreError):
    """A stream holds something that this release cannot read. Other streams are not affected."""


def from_newer_release(what: str) -> Unreadable:
    return Unreadable(f"{what} is from a newer release. Upgrade saga-orchestrator to use it.")


def misplaced(record: Record) -> Unreadable:
    return Unreadable(
        f"Event {record.version} of {record.stream!r} does not follow from those before it: the log is "
        "damaged. Restore the database from a backup."
    )


def decode(record: Record, *, whole: bool = False) -> Payload:
    """With `whole`, a field that a later release added is refused: deciding without it could be wrong."""
    kind = EVENT_TYPES.get(record.type)
    if kind is None or record.schema_version > kind.schema_version:
        raise from_newer_release(
            f"Event {record.version} of {record.stream!r} ({record.type}, schema {record.schema_version})"
        )
    data: str | bytes = record.data
    try:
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
