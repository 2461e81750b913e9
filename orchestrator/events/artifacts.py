"""This module defines how an event refers to an artifact, which is a file that holds a large result.

The reference is `{"$artifact": SHA-256, "bytes": size}`. A user's own value that looks like a reference is
stored as an artifact too, so that it is never mistaken for one. If no file can be written, the reference to
such a value has the value's JSON in a third field, `text`, and names no file.
"""

import re
from hashlib import sha256
from typing import Any

from orchestrator.events.catalog import decode
from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import RunSnapshot

KEY = "$artifact"
TEXT = "text"
# The data of every event that refers to an artifact contains this text, so other events need no decoding.
TRACE = "artifact"
_HASH = re.compile("[0-9a-f]{64}")


def reference(name: str, size: int) -> dict[str, Any]:
    """Returns the reference to the artifact with this hash and size."""
    return {KEY: name, "bytes": size}


def embedded(text: bytes) -> dict[str, Any]:
    """Returns a reference that contains the value's JSON itself, and so needs no file."""
    return reference(sha256(text).hexdigest(), len(text)) | {TEXT: text.decode()}


def is_hash(text: object) -> bool:
    return isinstance(text, str) and _HASH.fullmatch(text) is not None


def name_in(value: Any) -> str | None:
    """Returns the artifact's hash if the value is a reference, and otherwise None."""
    return value[KEY] if type(value) is dict and is_hash(value.get(KEY)) else None


def names_in(result: Any) -> list[str]:
    """Returns the hashes of the artifacts in a task's result, or in the list of a step's items' results."""
    return list(filter(None, map(name_in, result if type(result) is list else [result])))


def named_by(record: Record) -> list[str]:
    """Returns the hashes of the artifact files that an event refers to."""
    if TRACE not in record.data:
        return []
    event = decode(record)
    if isinstance(event, RunSnapshot):
        return event.artifacts
    result: Any = getattr(event, "result", None) if event.of_task else None
    return [name] if (name := name_in(result)) and TEXT not in result else []
