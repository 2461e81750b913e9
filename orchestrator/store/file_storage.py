"""This module gives access to the two kinds of files that a database keeps outside itself.

The archive holds the events of compacted runs. An artifact holds a step's result that is too large for the
log.
"""

import logging
import os
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import from_json, to_json

from orchestrator.errors import StoreError
from orchestrator.events.artifacts import TEXT, embedded, name_in, names_in, reference
from orchestrator.limits import DEFAULT_VALUE_BYTES, INLINE_RESULT_BYTES
from orchestrator.store.archive import Archive
from orchestrator.store.content_store import ContentStore, FileKind, folder_url
from orchestrator.store.database import Database

logger = logging.getLogger("orchestrator")

FolderName: TypeAlias = str | os.PathLike[str]


class Folders(NamedTuple):
    """These are the folders that the user has configured for the archive and for artifacts, if any."""

    archive: str | None
    artifacts: str | None

    @classmethod
    def named(cls, archive: FolderName | None, artifacts: FolderName | None) -> "Folders":
        """Returns the given folders, and takes each that is None from its environment variable."""
        return cls(_configured_url(archive, "archive"), _configured_url(artifacts, "artifacts"))


def _configured_url(given: FolderName | None, kind: FileKind) -> str | None:
    name = os.environ.get(f"ORCHESTRATOR_{kind.upper()}") or None if given is None else given
    return None if name is None else folder_url(name, f"The name of the {kind} folder")


class Artifacts:
    """This class moves large results into files, so that the log holds only a reference to each."""

    def __init__(self, database: Database, configured_url: str | None) -> None:
        self.files = ContentStore(database, "artifacts", configured_url)
        # On PostgreSQL, a folder that only another process has configured is used only for the largest
        # results.
        has_own_folder = configured_url is not None or not database.has_many_writers
        self._inline_bytes = INLINE_RESULT_BYTES if has_own_folder else DEFAULT_VALUE_BYTES

    def needs_offloading(self, result: Any) -> bool:
        """Returns, without I/O, whether a result is too large for the log, or looks like a reference."""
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
        """Reverses `offload`, for one stored result or for the list of the results of a step's items."""
        if type(stored) is list:
            return list(map(self._load_one, stored)) if names_in(stored) else stored
        return self._load_one(stored)

    def _load_one(self, stored: Any) -> Any:
        if (name := name_in(stored)) is None:
            return stored
        return from_json(stored[TEXT] if TEXT in stored else self.files.get(name))

    is_needed = needs_offloading  # MOVED
    stow = offload  # MOVED

    @property  # MOVED
    def shelf(self) -> ContentStore:
        return self.files


class Storage:
    """A storage bundles a database with its archive and its artifacts."""

    def __init__(self, database: Database, folders: Folders) -> None:
        self.database = database
        self.folders = folders
        self.archive = Archive(database, folders.archive)
        self.artifacts = Artifacts(database, folders.artifacts)

    def files_of(self, kind: FileKind) -> ContentStore:
        return self.archive.files if kind == "archive" else self.artifacts.files

    shelf = files_of  # MOVED
