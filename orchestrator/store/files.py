"""Files that are named by their content's SHA-256, in whichever of a database's folders has them.

MERGED: Where files have been written, so that someone with only the database can find them.

MERGED: One folder of files, on a local disk or wherever fsspec reaches.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import IO, Any, Literal

from sqlalchemy import bindparam, select

from orchestrator.credentials import without_credentials
from orchestrator.errors import InvalidInput, StoreError
from orchestrator.limits import check_name
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy, Database
from orchestrator.store.file_permissions import OWNER_ONLY, Rights
from orchestrator.store.sqlite.database import SqliteDatabase
from orchestrator.store.statements import Insert, Statement
from orchestrator.store.tables import PLACES

_PASSWORD = re.compile(r"://[^/]*:[^/]*@")


def address(given: object, what: str) -> str:
    """A URL as it is, or a path made absolute. It does no I/O."""
    text = check_name(os.fspath(given) if isinstance(given, os.PathLike) else given, what)
    if _PASSWORD.search(text) or ("://" in text and without_credentials(text) != text):
        raise InvalidInput(
            f"{what} holds a password or a key, which would be kept in the database. "
            "Put it in fsspec's settings."
        )
    text = text.removeprefix("file://")
    return text.rstrip("/") if "://" in text else str(Path(text).expanduser().absolute())


@contextmanager
def replacing(path: Path, rights: Rights) -> Iterator[IO[bytes]]:
    """The file appears whole, and on disk, or not at all."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.part")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=OWNER_ONLY)) as file:
            rights.give(draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
    _sync(path.parent)


class Folder:
    def __init__(self, url: str, database: Path | None = None) -> None:
        """New local files take the rights of the SQLite file `database`, or else those of the folder."""
        self._database = database
        self.url = url
        self.is_local = "://" not in url

    def read(self, name: str) -> bytes | None:
        with self._explaining("read"), suppress(FileNotFoundError, NotADirectoryError):
            system, root = self._opened
            return bytes(system.cat_file(f"{root}/{name}"))
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._explaining("written"):
            system, root = self._opened
            if not self.is_local:
                system.makedirs(f"{root}/{name}".rpartition("/")[0], exist_ok=True)
                system.pipe_file(f"{root}/{name}", content)
                return
            # fsspec's local files are neither atomic nor flushed.
            path = Path(self.url, name)
            rights = (
                Rights.of_database(self._database) if self._database else Rights.shared_by(Path(self.url))
            )
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir(0o700, exist_ok=True)
                    rights.give(folder)
                    _sync(folder.parent)
            with replacing(path, rights) as file:
                file.write(content)

    def remove(self, name: str) -> None:
        with self._explaining("changed"):
            system, root = self._opened
            system.rm_file(f"{root}/{name}")

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        # A path is not parsed, since `::` may be part of a folder's name.
        system, root = (fsspec.filesystem("file"), self.url) if self.is_local else fsspec.url_to_fs(self.url)
        return system, root

    @contextmanager
    def _explaining(self, done: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Each of fsspec's back ends has errors of its own.
            cause = str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
            raise StoreError(f"The folder {self.url} cannot be {done}: {cause}.") from error


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


Kind = Literal["archive", "artifacts"]

_OF_KIND = Statement(
    select(PLACES.c.url, PLACES.c.chosen_us)
    .where(PLACES.c.kind == bindparam("kind"))
    .order_by(PLACES.c.chosen_us.desc())
)
_NOTE = Insert(PLACES, replace=("chosen_us",))


def recorded_folders(connection: Connection, kind: Kind) -> dict[str, bool]:
    """Each with whether new files may go there, the latest choice first."""
    return {url: bool(chosen_us) for url, chosen_us in connection.rows(_OF_KIND, kind=kind)}


def confirmed_folders(connection: Connection, kind: Kind) -> set[str]:
    """Those that have a default folder's name, and that somebody did choose."""
    return {url for url, _ in connection.rows(_OF_KIND, kind=f"confirmed {kind}")}


def record_folder(connection: Connection, kind: Kind, url: str, *, chosen: bool, confirms: bool) -> None:
    kinds = [kind, f"confirmed {kind}"] if confirms else [kind]
    connection.insert(_NOTE, [(each, url, connection.now_us() if chosen else 0) for each in kinds])


_NOUNS = {"archive": "Archive file", "artifacts": "Artifact"}
_SUFFIXES = {"archive": ".jsonl.gz", "artifacts": ".json"}


class MissingFile(StoreError):
    """A file that the log names is not to be had whole."""


class FolderUnavailable(MissingFile):
    """A folder that may have it cannot be read just now."""


class ContentStore:
    """It reads the database for its folders, so it must not be used from within `Database.read`."""

    def __init__(self, database: Database, kind: Kind, given: str | None) -> None:
        self.given = given
        # The folders in which files have been found.
        self.used: set[str] = set()
        self._database = database
        self._kind = kind
        self._folders: dict[str, Folder] = {}
        self._home: Folder | None = None

    def get(self, name: str, owner: str = "") -> bytes:
        """`owner` says whose it is, for the error."""
        faults: dict[str, str] = {}
        kind = MissingFile
        for folder in self._everywhere():
            if folder.url not in faults:
                try:
                    content = folder.read(self._path(name))
                except StoreError as error:
                    faults[folder.url], kind = str(error), FolderUnavailable
                    continue
                if content is not None and sha256(content).hexdigest() == name:
                    self.used.add(folder.url)
                    return content
                faults[folder.url] = "" if content is None else f"The copy in {folder.url} has been changed."
        said = " ".join(filter(None, faults.values())) or f"It is not in {' or '.join(faults)}."
        what = f"{_NOUNS[self._kind]} {self._path(name)}{owner and f' of {owner}'}"
        raise kind(
            f"{what} is missing or damaged. {said} "
            f"Restore it, or name its folder in ORCHESTRATOR_{self._kind.upper()}."
        )

    def put(self, content: bytes) -> str:
        """On return it has been stored and read back, and the database knows its folder."""
        name, home = sha256(content).hexdigest(), self.home()
        home.write(self._path(name), content)
        if home.read(self._path(name)) != content:
            raise StoreError(f"The folder {home.url} did not give back what was written to it.")
        if self._home is None:
            self._settle_in(home)
        return name

    def has_home(self) -> bool:
        """False on a server until somebody names a folder. This process's own would be lost to all others."""
        return self._home is not None or self._chosen() is not None

    def discard(self, name: str) -> None:
        """Only for a file that nobody else can have made, and that nothing names."""
        with suppress(StoreError):
            self.home().remove(self._path(name))

    def home(self) -> Folder:
        """Where new files go. It raises if there is no such folder."""
        if self._home is not None:
            return self._home
        if (url := self._chosen()) is None:
            kind = self._kind
            raise InvalidInput(
                f"On PostgreSQL, name a folder for the {kind} with {kind}=, --{kind} or "
                f"ORCHESTRATOR_{kind.upper()}: one that all machines share, and that outlasts them. "
                "The database will have no copy of its files, and has not been changed."
            )
        return self._folder(url)

    def _chosen(self) -> str | None:
        if self.given:
            return self.given
        chosen = [url for url, is_chosen in self._noted().items() if is_chosen]
        if not self._database.has_many_writers:
            return chosen[0] if chosen else self._database.folder_for(self._kind)
        return next((url for url in chosen if not self._may_be_unnamed(url)), None)

    def _may_be_unnamed(self, url: str) -> bool:
        """Format 1 noted a server's default folder, under any working directory, as if it had been named."""
        if not self._database.has_many_writers or "://" in url:
            return False
        is_like_default = Path(url).name == Path(self._database.folder_for(self._kind)).name
        return is_like_default and url not in self._database.read(partial(confirmed_folders, kind=self._kind))

    def _settle_in(self, home: Folder) -> None:
        # A SQLite file's own folder moves with it, so that one is only ever searched.
        chosen = self._database.has_many_writers or home.url != self._database.folder_for(self._kind)
        noted, confirms = self._noted(), self._may_be_unnamed(home.url)
        if confirms or home.url not in noted or (chosen and home.url != next(iter(noted))):
            note = partial(record_folder, kind=self._kind, url=home.url, chosen=chosen, confirms=confirms)
            try:
                self._database.write(note)
            except Busy:
                # Another process is noting the same folder. In case that fails, the next file looks again.
                return
        self._home = home

    def _everywhere(self) -> Iterator[Folder]:
        yield from map(self._folder, filter(None, [self.given, self._database.folder_for(self._kind)]))
        yield from list(self._folders.values())
        yield from map(self._folder, self._noted())

    def _noted(self) -> dict[str, bool]:
        return self._database.read(partial(recorded_folders, kind=self._kind))

    def _folder(self, url: str) -> Folder:
        file = self._database.path if isinstance(self._database, SqliteDatabase) else None
        return self._folders.setdefault(url, Folder(url, file))

    def _path(self, name: str) -> str:
        return f"{name[:2]}/{name}{_SUFFIXES[self._kind]}"
