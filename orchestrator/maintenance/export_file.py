"""This module defines the format of an export file, and opens such files for reading and writing.

An export is JSON Lines: a header, the events by stream and version, the files that the events name, and a
trailer. Each line has a checksum, `check`, that covers that line and all the lines before it. So a change is
reported at the line where it was made.
"""

import binascii
import gzip
import io
import os
import tempfile
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json

from orchestrator import textfiles
from orchestrator.errors import InvalidInput, StoreError
from orchestrator.events import hash_chain
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import Record
from orchestrator.events.export_lines import ascii_line, record_in
from orchestrator.events.snapshots import Hash
from orchestrator.limits import check_name
from orchestrator.store.content_store import FileKind, atomic_write
from orchestrator.store.file_permissions import FilePermissions

FORMAT = 1
# The key in the header by which a file is recognised as an export.
_HEADER_KEY = "saga_orchestrator"
_BUFFER_BYTES = 1024 * 1024

File: TypeAlias = str | os.PathLike[str] | IO[bytes]
L = TypeVar("L", bound="ControlLine")


class ControlLine(BaseModel):
    """A control line is any line of an export that is not an event."""

    model_config = ConfigDict(strict=True, extra="forbid")


class Header(ControlLine):
    """The header is the first line of an export.

    `run` is the run whose tree of parent and child runs was exported, or null for the whole log. `views`
    names the user's views (tables kept up to date from the log) that had begun to read the log. How far they
    had read is not exported.
    """

    saga_orchestrator: Literal["export"] = "export"
    format: int = FORMAT
    created_at: str
    run: str | None
    views: list[str]
    check: int = 0


class FileLine(ControlLine):
    """A file line of an export holds an archive file or a large stored value, named by its content's hash."""

    file: FileKind
    name: Hash
    base64: str
    check: int = 0

    @classmethod
    def of(cls, kind: FileKind, name: str, content: bytes) -> "FileLine":
        return cls(file=kind, name=name, base64=b64encode(content).decode())


class Trailer(ControlLine):
    """The trailer is the last line of an export, and counts its events and files."""

    end: Literal[True] = True
    events: int
    files: int
    check: int = 0


def checksum_of_event(record: Record, previous: int) -> int:
    """Returns the running checksum of an export, continued over one event's line.

    Only the event's position and hash are added, because that hash already covers the other fields.
    """
    return zlib.crc32(b"%d %b" % (record.position, record.hash), previous)


def checksum_of_control_line(line: ControlLine, previous: int) -> int:
    """Returns the running checksum of an export, continued over a header, file or trailer line.

    A file's content is left out, because the file's name is a hash of that content.
    """
    return zlib.crc32(ascii_line(line.model_dump(exclude={"check", "base64"})), previous)


class BadExport(InvalidInput):
    """This error says at which line an export was refused, and why."""


class ExportedFile(NamedTuple):
    """This class holds a file that was read from an export: an archive file, or a large stored value."""

    kind: FileKind
    content: bytes


class ExportReader:
    """An export reader yields an export's events and files, and refuses the first line that was changed.

    It can be iterated more than once. `name` is what error messages call the export, and `line` is the number
    of the line that was read last.
    """

    def __init__(self, open_file: Callable[[], IO[bytes]], name: str) -> None:
        self.header: Header | None = None
        self.line = 0
        self._open_file = open_file
        self._name = name

    def __iter__(self) -> Iterator[Record | ExportedFile]:
        self.line, self._checksum, self._events, self._files = 0, 0, 0, 0
        self._previous: Record | None = None
        lines = self._lines()
        try:
            self.header = self._parse_header(next(lines, ""))
            for text in lines:
                if (item := self._parse_line(text)) is None:
                    break
                yield item
            else:
                raise ValueError("The export ends here, without its trailer: it has been cut off.")
            if next(lines, None):
                raise ValueError("There is more after the trailer. Import each export alone.")
        except (ValueError, Unreadable) as error:
            raise self.refusal(str(error)) from None

    def events(self) -> Iterator[Record]:
        """Yields only the export's events, and stops before its files.

        Reading the files too could leave the import's database transaction idle for too long.
        """
        for item in self:
            if not isinstance(item, Record):
                return
            yield item

    def where(self, line: int | None = None) -> str:
        """Returns the export's name and a line number, by default the current one, for an error message."""
        return f"{self._name} line {line or max(self.line, 1)}"

    def refusal(self, why: str, line: int | None = None) -> BadExport:
        """Returns the error that refuses the export at a line, by default the current one."""
        return BadExport(f"{self.where(line)}: {why} Nothing was imported.")

    def _lines(self) -> Iterator[str]:
        try:
            with self._open_file() as file, textfiles.as_text(_decompressed(file)) as text:
                for line in textfiles.json_lines(text):
                    self.line += 1
                    if line:
                        yield line
        except ValueError:
            self.line += 1
            raise
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise ValueError("What is compressed after this is cut off or damaged.") from None
        except OSError as error:
            raise BadExport(f"{self._name} cannot be read: {error.strerror}.") from error

    def _parse_header(self, text: str) -> Header:
        try:
            fields = from_json(text)
        except ValueError:
            fields = None
        if not (isinstance(fields, dict) and fields.get(_HEADER_KEY) == "export"):
            raise ValueError("This is not the header that `orchestrator export` writes.")
        if type(number := fields.get("format")) is int and number > FORMAT:
            raise ValueError(
                f"The export is in format {number}, from a newer release, and this one reads up to "
                f"{FORMAT}. Upgrade saga-orchestrator."
            )
        header = _parse_control_line(Header, text)
        self._verify_checksum(checksum_of_control_line(header, 0), header.check)
        return header

    def _parse_line(self, text: str) -> Record | ExportedFile | None:
        """Returns the event or the file on a line after the header, or None for the trailer."""
        try:
            record, check = record_in(text)
        except ValueError as error:
            return self._parse_file_or_trailer(text, str(error))
        previous = self._previous if self._previous and self._previous.stream == record.stream else None
        hash_chain.check(previous, record)
        self._verify_checksum(checksum_of_event(record, self._checksum), check)
        if self._files:
            raise ValueError("It is an event, and comes after a file.")
        self._previous, self._events = record, self._events + 1
        return record

    def _parse_file_or_trailer(self, text: str, problem: str) -> ExportedFile | None:
        """Parses a line of an export as a file or the trailer. `problem` says why it is not an event."""
        try:
            fields = from_json(text)
        except ValueError:
            raise ValueError("It is not whole JSON: it has been cut off or edited.") from None
        if not (isinstance(fields, dict) and fields.keys() & {"file", "end"}):
            raise ValueError(f"It is not an event ({problem}).")
        line = _parse_control_line(FileLine, text) if "file" in fields else _parse_control_line(Trailer, text)
        self._verify_checksum(checksum_of_control_line(line, self._checksum), line.check)
        if isinstance(line, Trailer):
            if (line.events, line.files) != (self._events, self._files):
                raise ValueError("The trailer counts other lines than there are.")
            return None
        try:
            content = binascii.a2b_base64(line.base64)
        except ValueError:
            content = b""
        if sha256(content).hexdigest() != line.name:
            raise ValueError(f"The file {line.name} does not match its hash: it has been edited.")
        self._files += 1
        return ExportedFile(line.file, content)

    def _verify_checksum(self, expected: int, found: int | None) -> None:
        if expected != found:
            raise ValueError("It has been edited, or a line before it removed or moved.")
        self._checksum = expected


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    is_gzip = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return gzip.GzipFile(fileobj=file, mode="rb") if is_gzip else file  # type: ignore[return-value]


def _parse_control_line(kind: type[L], text: str) -> L:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"It has been edited ({problem['loc'][0]}: {problem['msg']}).") from None


@contextmanager
def writing(file: File) -> Iterator[IO[bytes]]:
    """Opens the destination of an export, and compresses the output if a path ends in `.gz`.

    A regular file gets the whole export or nothing, and may replace only another export.
    """
    path = _path(file)
    try:
        with ExitStack() as stack:
            if path is None:
                out: IO[bytes] = file  # type: ignore[assignment]
            elif path.exists() and not path.is_file():
                out = stack.enter_context(path.open("wb"))
            else:
                _check_replaceable(path)
                out = stack.enter_context(atomic_write(path.resolve(), FilePermissions.shared_by(path)))
            if path is not None and path.suffix == ".gz":
                compressed = gzip.GzipFile("", "wb", 4, out)
                out = stack.enter_context(io.BufferedWriter(compressed, _BUFFER_BYTES))
            yield out
            out.flush()
    except OSError as error:
        is_bad_path = isinstance(
            error, FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError
        )
        message = f"{path or 'The export'} cannot be written: {error.strerror}."
        raise (InvalidInput if is_bad_path else StoreError)(message) from error


@contextmanager
def reading(file: File) -> Iterator[ExportReader]:
    """Opens an export for reading.

    An import reads its export more than once, so a pipe is copied to a temporary file as it is first read.
    """
    path = _path(file)
    if path is not None and (path.is_file() or path.is_dir() or not path.exists()):
        yield ExportReader(lambda: path.open("rb"), str(path))
        return
    with ExitStack() as stack:
        try:
            source: IO[bytes] = file if path is None else stack.enter_context(path.open("rb"))  # type: ignore[assignment]
            copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        except OSError as error:
            raise _copy_error(error) from error
        yield ExportReader(
            lambda: io.BufferedReader(_RereadableStream(source, copy)), str(path or "The export's")
        )


class _RereadableStream(io.RawIOBase):
    """This stream makes a pipe readable more than once, by keeping a copy of what it has read."""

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
            raise _copy_error(error) from error
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _copy_error(error: OSError) -> StoreError:
    return StoreError(f"The export cannot be copied to {tempfile.gettempdir()}: {error.strerror}.")


def has_content(file: File) -> bool:
    """Returns whether `file` is the path of an existing file that is not empty."""
    path = _path(file)
    return path is not None and path.is_file() and path.stat().st_size > 0


def _path(file: object) -> Path | None:
    """Returns the path that `file` names, or None if `file` is an open binary file."""
    if isinstance(file, str | os.PathLike):
        return Path(check_name(os.fspath(file), "The file's path")).expanduser()
    if isinstance(file, io.TextIOBase) or not (hasattr(file, "read") or hasattr(file, "write")):
        raise InvalidInput(f"Give a path, or a file that is open in binary mode, not {type(file).__name__}.")
    return None


def _check_replaceable(path: Path) -> None:
    """Raises `InvalidInput` if the path has content that is not an export."""
    if has_content(path):
        try:
            with path.open("rb") as file, textfiles.as_text(_decompressed(file)) as text:
                start = text.read(100)
        except (EOFError, gzip.BadGzipFile):
            start = ""
        if _HEADER_KEY not in start or '"export"' not in start:
            raise InvalidInput(
                f"{path} exists, and is not an export. Nothing was written; choose another name."
            )
