"""Opens what an export is written to, or read from."""

import gzip
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

from orchestrator import textfiles
from orchestrator.errors import InvalidInput, StoreError
from orchestrator.forensics.moving import form
from orchestrator.forensics.moving.reading import Reader, unpacked
from orchestrator.limits import check_name
from orchestrator.store.folders import replacing
from orchestrator.store.permissions import Rights

File: TypeAlias = str | os.PathLike[str] | IO[bytes]

_BUFFER_BYTES = 1024 * 1024


@contextmanager
def writing(file: File) -> Iterator[IO[bytes]]:
    """A path gets the whole export or nothing, and only ever replaces another export."""
    path = _path(file)
    try:
        with ExitStack() as stack:
            if path is None:
                out: IO[bytes] = file  # type: ignore[assignment]
            elif path.exists() and not path.is_file():
                out = stack.enter_context(path.open("wb"))
            else:
                _refuse_to_replace(path)
                out = stack.enter_context(replacing(path.resolve(), Rights.shared_by(path)))
            if path is not None and path.suffix == ".gz":
                packed = gzip.GzipFile("", "wb", 4, out)
                out = stack.enter_context(io.BufferedWriter(packed, _BUFFER_BYTES))
            yield out
            out.flush()
    except OSError as error:
        is_the_path = isinstance(
            error, FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError
        )
        message = f"{path or 'The export'} cannot be written: {error.strerror}."
        raise (InvalidInput if is_the_path else StoreError)(message) from error


@contextmanager
def reading(file: File) -> Iterator[Reader]:
    """An export is read more than once, so one that comes through a pipe is copied as it is first read."""
    path = _path(file)
    if path is not None and (path.is_file() or path.is_dir() or not path.exists()):
        yield Reader(lambda: path.open("rb"), str(path))
        return
    with ExitStack() as stack:
        try:
            source: IO[bytes] = file if path is None else stack.enter_context(path.open("rb"))  # type: ignore[assignment]
            copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        except OSError as error:
            raise _not_copied(error) from error
        yield Reader(lambda: io.BufferedReader(_Rereadable(source, copy)), str(path or "The export's"))


class _Rereadable(io.RawIOBase):
    """Reads from the copy, and extends that from the source when it gets to its end."""

    def __init__(self, source: IO[bytes], copy: IO[bytes]) -> None:
        self._source, self._copy, self._position = source, copy, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        try:
            self._copy.seek(self._position)
            if not (data := self._copy.read(len(buffer))):
                rest = data = self._source.read(len(buffer))
                while rest:
                    rest = rest[self._copy.write(rest) :]
        except OSError as error:
            raise _not_copied(error) from error
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _not_copied(error: OSError) -> StoreError:
    return StoreError(f"The export cannot be copied to {tempfile.gettempdir()}: {error.strerror}.")


def is_taken(file: File) -> bool:
    path = _path(file)
    return path is not None and path.is_file() and path.stat().st_size > 0


def _path(file: object) -> Path | None:
    if isinstance(file, str | os.PathLike):
        return Path(check_name(os.fspath(file), "The file's path")).expanduser()
    if isinstance(file, io.TextIOBase) or not (hasattr(file, "read") or hasattr(file, "write")):
        raise InvalidInput(f"Give a path, or a file that is open in binary mode, not {type(file).__name__}.")
    return None


def _refuse_to_replace(path: Path) -> None:
    if is_taken(path):
        try:
            with path.open("rb") as file, textfiles.as_text(unpacked(file)) as text:
                start = text.read(100)
        except (EOFError, gzip.BadGzipFile):
            start = ""
        if form.MARK not in start or '"export"' not in start:
            raise InvalidInput(
                f"{path} exists, and is not an export. Nothing was written; choose another name."
            )
