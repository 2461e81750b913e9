"""Files that are named by their content's SHA-256, in whichever of a database's folders has them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

from orchestrator.errors import InvalidInput, StoreError
from orchestrator.store import places
from orchestrator.store.database import Busy, Database
from orchestrator.store.folders import Folder
from orchestrator.store.places import Kind
from orchestrator.store.sqlite.database import SqliteDatabase

_NOUNS = {"archive": "Archive file", "artifacts": "Artifact"}
_SUFFIXES = {"archive": ".jsonl.gz", "artifacts": ".json"}


class Missing(StoreError):
    """A file that the log names is not to be had whole."""


class Unavailable(Missing):
    """A folder that may have it cannot be read just now."""


class Shelf:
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
        kind = Missing
        for folder in self._everywhere():
            if folder.url not in faults:
                try:
                    content = folder.read(self._path(name))
                except StoreError as error:
                    faults[folder.url], kind = str(error), Unavailable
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
        return is_like_default and url not in self._database.read(partial(places.confirmed, kind=self._kind))

    def _settle_in(self, home: Folder) -> None:
        # A SQLite file's own folder moves with it, so that one is only ever searched.
        chosen = self._database.has_many_writers or home.url != self._database.folder_for(self._kind)
        noted, confirms = self._noted(), self._may_be_unnamed(home.url)
        if confirms or home.url not in noted or (chosen and home.url != next(iter(noted))):
            note = partial(places.note, kind=self._kind, url=home.url, chosen=chosen, confirms=confirms)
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
        return self._database.read(partial(places.read, kind=self._kind))

    def _folder(self, url: str) -> Folder:
        file = self._database.path if isinstance(self._database, SqliteDatabase) else None
        return self._folders.setdefault(url, Folder(url, file))

    def _path(self, name: str) -> str:
        return f"{name[:2]}/{name}{_SUFFIXES[self._kind]}"
