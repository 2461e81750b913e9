"""A database's files: its archive and its artifacts."""

import os
from typing import NamedTuple, TypeAlias

from orchestrator.store.archive import Archive
from orchestrator.store.artifacts import Artifacts
from orchestrator.store.database import Database
from orchestrator.store.folders import address
from orchestrator.store.places import Kind
from orchestrator.store.shelf import Shelf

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

    def shelf(self, kind: Kind) -> Shelf:
        return self.archive.shelf if kind == "archive" else self.artifacts.shelf


def _named(given: Place | None, kind: Kind) -> str | None:
    place = os.environ.get(f"ORCHESTRATOR_{kind.upper()}") or None if given is None else given
    return None if place is None else address(place, f"The name of the {kind} folder")
