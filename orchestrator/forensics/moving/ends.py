"""Opens what an export is written to, or read from."""

import gzip
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TypeAlias

from orchestrator import textfiles
from orchestrator.errors import InvalidInput, StoreError
from orchestrator.forensics.moving import form
from orchestrator.forensics.moving.reading import Reader, opened
from orchestrator.limits import check_name
from orchestrator.store.folders import replacing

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
                out = stack.enter_context(replacing(path.resolve()))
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
    """An export is read more than once, so one that comes through a pipe is copied first."""
    path = _path(file)
    if path is not None and (path.is_file() or path.is_dir() or not path.exists()):
        yield Reader(path, str(path))
        return
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as folder:
        copy = Path(folder, "export")
        try:
            with ExitStack() as stack, copy.open("wb") as out:
                shutil.copyfileobj(file if path is None else stack.enter_context(path.open("rb")), out)  # type: ignore[arg-type]
        except OSError as error:
            raise StoreError(f"The export cannot be copied to {folder}: {error.strerror}.") from error
        yield Reader(copy, str(path or "The export's"))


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
            with opened(path) as file, textfiles.as_text(file) as text:
                start = text.read(100)
        except (EOFError, gzip.BadGzipFile):
            start = ""
        if form.MARK not in start or '"export"' not in start:
            raise InvalidInput(
                f"{path} exists, and is not an export. Nothing was written; choose another name."
            )
