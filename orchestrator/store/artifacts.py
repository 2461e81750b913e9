"""This module stores a result that is too large for the log in a file, which is called an artifact.

The event then holds the reference `{"$artifact": SHA-256, "bytes": size}`. A user's own value that looks like
a reference is stored as an artifact too, so that it is never mistaken for one. If no file can be written, the
reference to such a value has the value's JSON in a third field, `text`, and names no file.
"""

import logging
import re
from hashlib import sha256
from typing import Any

from pydantic_core import from_json, to_json

from orchestrator.errors import StoreError
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import StepCalled
from orchestrator.limits import DEFAULT_VALUE_BYTES, INLINE_RESULT_BYTES
from orchestrator.store.content_store import ContentStore
from orchestrator.store.database import Database

logger = logging.getLogger("orchestrator")

KEY = "$artifact"
TEXT = "text"
# The data of every event that refers to an artifact contains this text, so other events need no decoding.
REFERENCE_SUBSTRING = "artifact"
_HASH = re.compile("[0-9a-f]{64}")


def reference(name: str, size: int) -> dict[str, Any]:
    """Returns the JSON object that stands in the log for a result file with this hash and size."""
    return {KEY: name, "bytes": size}


def embedded(text: bytes) -> dict[str, Any]:
    """Returns a file reference that contains the result's JSON itself, for when no file can be written."""
    return reference(sha256(text).hexdigest(), len(text)) | {TEXT: text.decode()}


def is_hash(text: object) -> bool:
    return isinstance(text, str) and _HASH.fullmatch(text) is not None


def name_in(value: Any) -> str | None:
    """Returns the file's hash if a stored value is a reference to a result file, and otherwise None."""
    return value[KEY] if type(value) is dict and is_hash(value.get(KEY)) else None


def names_in(result: Any) -> list[str]:
    """Returns the hashes of the result files that a stored result, or a list of results, refers to."""
    return list(filter(None, map(name_in, result if type(result) is list else [result])))


def named_by(record: Record) -> list[str]:
    """Returns the hashes of the artifacts (files that hold large results) that an event refers to."""
    if REFERENCE_SUBSTRING not in record.data:
        return []
    event = decode(record)
    if isinstance(event, RunSnapshot):
        return event.artifacts
    result: Any = getattr(event, "result", None) if event.of_task else None
    values = event.arguments.values() if isinstance(event, StepCalled) else [result]
    return [name for value in values if (name := name_in(value)) and TEXT not in value]


class Artifacts:
    """This class moves large results into files, so that the log holds only a reference to each."""

    def __init__(self, database: Database, configured_url: str | None) -> None:
        self.files = ContentStore(database, "artifacts", configured_url)
        # On PostgreSQL, a folder that only another process has configured is used only for the largest
        # results.
        has_own_folder = configured_url is not None or not database.has_many_writers
        self._inline_bytes = INLINE_RESULT_BYTES if has_own_folder else DEFAULT_VALUE_BYTES

    def needs_offloading(self, result: Any) -> bool:
        """Returns, without I/O, whether a step's result should be stored in a file instead of the log.

        That is so if the result is too large, or could be mistaken for a reference to such a file.
        """
        if type(result) not in (str, list, dict):
            return False
        return len(to_json(result)) > self._inline_bytes or bool(names_in(result))

    def offload(self, result: Any) -> Any:
        """Returns what the log should store for a result: the result itself, or a reference to a new file.

        The file is durable when this returns. If no file can be written, the result goes into the log.
        """
        if not self.needs_offloading(result):
            return result
        text = to_json(result)
        try:
            if self.files.has_write_folder():
                return reference(self.files.put(text), len(text))
        except StoreError as error:
            logger.warning("A large result goes into the log. %s", error)
        return embedded(text) if names_in(result) else result

    def load(self, stored: Any) -> Any:
        """Returns a stored result, read from its file if the log holds only a reference to that file.

        `stored` may also be a list of results, one for each item of a fan-out step.
        """
        if type(stored) is list:
            return list(map(self._load_one, stored)) if names_in(stored) else stored
        return self._load_one(stored)

    def _load_one(self, stored: Any) -> Any:
        if (name := name_in(stored)) is None:
            return stored
        return from_json(stored[TEXT] if TEXT in stored else self.files.get(name))
