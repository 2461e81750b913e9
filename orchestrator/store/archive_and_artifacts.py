"""This module gives access to the two kinds of files that are kept outside the database.

The archive holds old events of finished runs. An artifact holds a step's result that is too large for the
event log.
"""

import os
from typing import NamedTuple, TypeAlias

from orchestrator.store.archive import Archive
from orchestrator.store.artifacts import Artifacts
from orchestrator.store.content_store import ContentStore, FileKind, folder_url
from orchestrator.store.database import Database

FolderName: TypeAlias = str | os.PathLike[str]


class Folders(NamedTuple):
    """These are the folders, if any, that the user has configured for archived events and large results."""

    archive: str | None
    artifacts: str | None

    @classmethod
    def named(cls, archive: FolderName | None, artifacts: FolderName | None) -> "Folders":
        """Returns the folders for archived events and large results.

        An argument that is None is taken from `ORCHESTRATOR_ARCHIVE` or `ORCHESTRATOR_ARTIFACTS`.
        """
        return cls(_configured_url(archive, "archive"), _configured_url(artifacts, "artifacts"))


def _configured_url(given: FolderName | None, kind: FileKind) -> str | None:
    name = os.environ.get(f"ORCHESTRATOR_{kind.upper()}") or None if given is None else given
    return None if name is None else folder_url(name, f"The name of the {kind} folder")


class Storage:
    """A `Storage` bundles a database with the files that hold its archived events and large results."""

    def __init__(self, database: Database, folders: Folders) -> None:
        self.database = database
        self.folders = folders
        self.archive = Archive(database, folders.archive)
        self.artifacts = Artifacts(database, folders.artifacts)

    def files_of(self, kind: FileKind) -> ContentStore:
        return self.archive.files if kind == "archive" else self.artifacts.files
