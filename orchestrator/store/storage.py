"""A database's files: its archive and its artifacts.

MERGED: Keeps large results out of the log, where there is a folder that every reader can reach.
"""

import logging
import os
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import from_json, to_json

from orchestrator.errors import StoreError
from orchestrator.events.artifacts import TEXT, embedded, name_in, names_in, reference
from orchestrator.limits import DEFAULT_VALUE_BYTES, INLINE_RESULT_BYTES
from orchestrator.store.archive import Archive
from orchestrator.store.database import Database
from orchestrator.store.files import ContentStore, Kind, address

logger = logging.getLogger("orchestrator")


class Artifacts:
    def __init__(self, database: Database, given: str | None) -> None:
        self.shelf = ContentStore(database, "artifacts", given)
        # On a server, a folder that only another process has named is used for the largest results alone.
        is_at_hand = given is not None or not database.has_many_writers
        self._inline_bytes = INLINE_RESULT_BYTES if is_at_hand else DEFAULT_VALUE_BYTES

    def is_needed(self, result: Any) -> bool:
        """Whether `stow` has anything to do. This does no I/O."""
        if type(result) not in (str, list, dict):
            return False
        return len(to_json(result)) > self._inline_bytes or bool(names_in(result))

    def stow(self, result: Any) -> Any:
        """What to record of a result. Its file, if it gets one, is durable by then."""
        if not self.is_needed(result):
            return result
        text = to_json(result)
        try:
            if self.shelf.has_home():
                return reference(self.shelf.put(text), len(text))
        except StoreError as error:
            logger.warning("A large result goes into the log. %s", error)
        return embedded(text) if names_in(result) else result

    def load(self, stored: Any) -> Any:
        """A recorded result as it was given, or the list of a step's items' results."""
        if type(stored) is list:
            return list(map(self._one, stored)) if names_in(stored) else stored
        return self._one(stored)

    def _one(self, stored: Any) -> Any:
        if (name := name_in(stored)) is None:
            return stored
        return from_json(stored[TEXT] if TEXT in stored else self.shelf.get(name))


Place: TypeAlias = str | os.PathLike[str]


class Folders(NamedTuple):
    """Those that were named, by the caller or else by the environment."""

    archive: str | None
    artifacts: str | None

    @classmethod
    def named(cls, archive: Place | None, artifacts: Place | None) -> "Folders":
        return cls(_named(archive, "archive"), _named(artifacts, "artifacts"))


class Storage:
    def __init__(self, database: Database, folders: Folders) -> None:
        self.database = database
        self.folders = folders
        self.archive = Archive(database, folders.archive)
        self.artifacts = Artifacts(database, folders.artifacts)

    def shelf(self, kind: Kind) -> ContentStore:
        return self.archive.shelf if kind == "archive" else self.artifacts.shelf


def _named(given: Place | None, kind: Kind) -> str | None:
    place = os.environ.get(f"ORCHESTRATOR_{kind.upper()}") or None if given is None else given
    return None if place is None else address(place, f"The name of the {kind} folder")
