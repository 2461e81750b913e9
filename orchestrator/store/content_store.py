"""This module stores files under the SHA-256 of their content, on a local disk or at an fsspec URL.

The database records each folder that has been written to, so a process that has only the database's URL can
find the files.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import IO, Any, Literal

from sqlalchemy import bindparam, select

from orchestrator.credential_masking import without_credentials
from orchestrator.errors import InvalidInput, StoreError
from orchestrator.limits import check_name
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy, Database
from orchestrator.store.file_permissions import OWNER_ONLY, FilePermissions
from orchestrator.store.sqlite.database import SqliteDatabase
from orchestrator.store.statement_builders import Insert, Statement
from orchestrator.store.tables import FOLDERS

FileKind = Literal["archive", "artifacts"]

_NOUNS = {"archive": "Archive file", "artifacts": "Artifact"}
_SUFFIXES = {"archive": ".jsonl.gz", "artifacts": ".json"}
_PASSWORD = re.compile(r"://[^/]*:[^/]*@")

_FOLDERS_OF_KIND = Statement(
    select(FOLDERS.c.url, FOLDERS.c.chosen_us)
    .where(FOLDERS.c.kind == bindparam("kind"))
    .order_by(FOLDERS.c.chosen_us.desc())
)
_RECORD_FOLDER = Insert(FOLDERS, replace=("chosen_us",))


class MissingFile(StoreError):
    """A file that the log refers to is missing or damaged."""


class FolderUnavailable(MissingFile):
    """A file was not found, but a folder that may have it cannot be read at the moment."""


class ContentStore:
    """A content store keeps either archive files or large results, each named by the hash of its content.

    It writes to one folder, and reads from all known folders. It queries the database for those folders, so
    do not use it from within `Database.read`.
    """

    def __init__(self, database: Database, kind: FileKind, configured_url: str | None) -> None:
        # The URLs of the folders in which `get` has found a file.
        self.folders_read: set[str] = set()
        self._configured_url = configured_url
        self._database = database
        self._kind = kind
        self._folders: dict[str, Folder] = {}
        # This is set once the database has recorded the folder.
        self._write_folder: Folder | None = None

    def get(self, name: str, owner: str = "") -> bytes:
        """Returns the content of the file with this hash.

        `owner` names what the file belongs to, such as a run, for the error about a missing file.
        """
        problems: dict[str, str] = {}
        error_type = MissingFile
        for folder in self._folders_to_search():
            if folder.url not in problems:
                try:
                    content = folder.read(self._path(name))
                except StoreError as error:
                    problems[folder.url], error_type = str(error), FolderUnavailable
                    continue
                if content is not None and sha256(content).hexdigest() == name:
                    self.folders_read.add(folder.url)
                    return content
                problems[folder.url] = (
                    "" if content is None else f"The copy in {folder.url} has been changed."
                )
        reason = " ".join(filter(None, problems.values())) or f"It is not in {' or '.join(problems)}."
        file = f"{_NOUNS[self._kind]} {self._path(name)}{owner and f' of {owner}'}"
        raise error_type(
            f"{file} is missing or damaged. {reason} "
            f"Restore it, or name its folder in ORCHESTRATOR_{self._kind.upper()}."
        )

    def put(self, content: bytes) -> str:
        """Writes a file, reads it back, records its folder in the database, and returns its hash."""
        name, folder = sha256(content).hexdigest(), self.write_folder()
        folder.write(self._path(name), content)
        if folder.read(self._path(name)) != content:
            raise StoreError(f"The folder {folder.url} did not give back what was written to it.")
        if self._write_folder is None:
            self._record_write_folder(folder)
        return name

    def discard(self, name: str) -> None:
        """Deletes the file with this hash, and ignores any failure.

        The caller must be sure that no event refers to the file, and that nobody else has stored the same
        content, which would be the same file.
        """
        with suppress(StoreError):
            self.write_folder().remove(self._path(name))

    def has_write_folder(self) -> bool:
        """Returns whether there is a folder to which new files can be written.

        On PostgreSQL there is none until a user configures one, since other machines could not read a local
        default folder.
        """
        return self._write_folder is not None or self._choose_write_url() is not None

    def write_folder(self) -> "Folder":
        """Returns the folder for new files, or raises `InvalidInput` if there is none."""
        if self._write_folder is not None:
            return self._write_folder
        if (url := self._choose_write_url()) is None:
            kind = self._kind
            raise InvalidInput(
                f"On PostgreSQL, name a folder for the {kind} with {kind}=, --{kind} or "
                f"ORCHESTRATOR_{kind.upper()}: one that all machines share, and that outlasts them. "
                "The database will have no copy of its files, and has not been changed."
            )
        return self._folder(url)

    def _choose_write_url(self) -> str | None:
        if self._configured_url:
            return self._configured_url
        chosen = [url for url, is_chosen in self._recorded_folders().items() if is_chosen]
        if not self._database.has_many_writers:
            return chosen[0] if chosen else self._database.default_folder(self._kind)
        return next((url for url in chosen if not self._may_be_old_default(url)), None)

    def _may_be_old_default(self, url: str) -> bool:
        """Returns whether a folder that the database lists may be an old default, which no user chose.

        On PostgreSQL, early releases wrote files to a default folder under the working directory, and
        recorded that folder as if a user had chosen it. Other machines may be unable to read it.
        """
        if not self._database.has_many_writers or "://" in url:
            return False
        has_default_name = Path(url).name == Path(self._database.default_folder(self._kind)).name
        return has_default_name and url not in self._database.read(
            partial(_read_folders, kind=f"confirmed {self._kind}")
        )

    def _record_write_folder(self, folder: "Folder") -> None:
        # A SQLite file's default folder moves with the file, so its path is recorded only to be searched.
        is_chosen = self._database.has_many_writers or folder.url != self._database.default_folder(self._kind)
        recorded, confirms = self._recorded_folders(), self._may_be_old_default(folder.url)
        if confirms or folder.url not in recorded or (is_chosen and folder.url != next(iter(recorded))):
            kinds = [self._kind, f"confirmed {self._kind}"] if confirms else [self._kind]
            try:
                self._database.write(
                    partial(_record_folder, kinds=kinds, url=folder.url, is_chosen=is_chosen)
                )
            except Busy:
                # Another process is recording the same folder. In case that fails, the next `put` checks
                # again.
                return
        self._write_folder = folder

    def _folders_to_search(self) -> Iterator["Folder"]:
        default_url = self._database.default_folder(self._kind)
        yield from map(self._folder, filter(None, [self._configured_url, default_url]))
        yield from list(self._folders.values())
        yield from map(self._folder, self._recorded_folders())

    def _recorded_folders(self) -> dict[str, bool]:
        return self._database.read(partial(_read_folders, kind=self._kind))

    def _folder(self, url: str) -> "Folder":
        sqlite_file = self._database.path if isinstance(self._database, SqliteDatabase) else None
        return self._folders.setdefault(url, Folder(url, sqlite_file))

    def _path(self, name: str) -> str:
        return f"{name[:2]}/{name}{_SUFFIXES[self._kind]}"


def _read_folders(connection: Connection, kind: str) -> dict[str, bool]:
    """Returns the file folders that the database lists, each with whether it was chosen for new files.

    The folder that was chosen most recently comes first.
    """
    return {url: bool(chosen_us) for url, chosen_us in connection.rows(_FOLDERS_OF_KIND, kind=kind)}


def _record_folder(connection: Connection, kinds: Sequence[str], url: str, *, is_chosen: bool) -> None:
    connection.insert(
        _RECORD_FOLDER, [(kind, url, connection.now_us() if is_chosen else 0) for kind in kinds]
    )


def folder_url(given: object, what: str) -> str:
    """Validates a folder's name without I/O, and returns it as a URL or an absolute path."""
    text = check_name(os.fspath(given) if isinstance(given, os.PathLike) else given, what)
    if _PASSWORD.search(text) or ("://" in text and without_credentials(text) != text):
        raise InvalidInput(
            f"{what} holds a password or a key, which would be kept in the database. "
            "Put it in fsspec's settings."
        )
    text = text.removeprefix("file://")
    return text.rstrip("/") if "://" in text else str(Path(text).expanduser().absolute())


class Folder:
    """A `Folder` reads and writes files under one local path or fsspec URL.

    New local files take the permissions of the database file `sqlite_file` if that is given, or else those of
    the folder.
    """

    def __init__(self, url: str, sqlite_file: Path | None = None) -> None:
        self.url = url
        self._is_local = "://" not in url
        self._sqlite_file = sqlite_file

    def read(self, name: str) -> bytes | None:
        """Returns a file's content, or None if the file does not exist."""
        with self._as_store_error("read"), suppress(FileNotFoundError, NotADirectoryError):
            file_system, root = self._file_system_and_root
            return bytes(file_system.cat_file(f"{root}/{name}"))
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._as_store_error("written"):
            file_system, root = self._file_system_and_root
            if not self._is_local:
                file_system.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
                file_system.pipe_file(f"{root}/{name}", content)
                return
            # fsspec writes local files neither atomically nor with a flush to disk.
            path = Path(self.url, name)
            permissions = (
                FilePermissions.of_database(self._sqlite_file)
                if self._sqlite_file
                else FilePermissions.shared_by(Path(self.url))
            )
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir(0o700, exist_ok=True)
                    permissions.apply(folder)
                    _fsync_folder(folder.parent)
            with atomic_write(path, permissions) as file:
                file.write(content)

    def remove(self, name: str) -> None:
        with self._as_store_error("changed"):
            file_system, root = self._file_system_and_root
            file_system.rm_file(f"{root}/{name}")

    @cached_property
    def _file_system_and_root(self) -> tuple[Any, str]:
        import fsspec

        # A local path is not parsed, since fsspec gives a meaning to `::`, which may be in a folder's name.
        if self._is_local:
            return fsspec.filesystem("file"), self.url
        file_system, root = fsspec.url_to_fs(self.url)
        return file_system, root

    @contextmanager
    def _as_store_error(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Each of fsspec's back ends has errors of its own.
            cause = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
            raise StoreError(f"The folder {self.url} cannot be {verb}: {cause}.") from error


@contextmanager
def atomic_write(path: Path, permissions: FilePermissions) -> Iterator[IO[bytes]]:
    """Opens a temporary file that, if the block succeeds, is flushed to disk and renamed to `path`."""
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=OWNER_ONLY)) as file:
            permissions.apply(temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()
    _fsync_folder(path.parent)


def _fsync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
