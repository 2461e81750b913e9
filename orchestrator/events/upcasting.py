"""Reads stored data of any schema version as today's event types. Stored events never change."""

from collections.abc import Callable
from typing import Any

from pydantic_core import from_json, to_json

from orchestrator.errors import StoreError
from orchestrator.events.envelope import Record
from orchestrator.events.types import EVENT_TYPES, Payload

# (type, schema version) -> a function from that version's data to the next version's.
UPCASTS: dict[tuple[str, int], Callable[[dict[str, Any]], dict[str, Any]]] = {}


class Unreadable(StoreError):
    """A stream holds something that this release cannot read. Other streams are not affected."""


def decode(record: Record) -> Payload:
    kind = EVENT_TYPES.get(record.type)
    if kind is None or record.schema_version > kind.schema_version:
        raise Unreadable(
            f"Event {record.version} of {record.stream!r} is a {record.type} of schema version "
            f"{record.schema_version}, from a newer release. Upgrade saga-orchestrator to read it."
        )
    data: str | bytes = record.data
    try:
        for version in range(record.schema_version, kind.schema_version):
            data = to_json(UPCASTS[record.type, version](from_json(data)))
        return kind.model_validate_json(data)
    except (ValueError, KeyError) as error:
        raise Unreadable(
            f"Event {record.version} of {record.stream!r} is not a valid {record.type}: the log is damaged. "
            "Restore the database from a backup."
        ) from error
