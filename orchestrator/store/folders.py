"""One folder of files, on a local disk or wherever fsspec reaches."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from orchestrator.credentials import without_credentials
from orchestrator.errors import InvalidInput, StoreError
from orchestrator.limits import check_name
from orchestrator.store.permissions import OWNER_ONLY, Rights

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
