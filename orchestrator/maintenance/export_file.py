"""Opens what an export is written to, or read from.

MERGED: Reads an export line by line, and refuses it at the first that is not as it was
written.

MERGED: The form of an export: a header, events by stream and version, the files that they name, and a
trailer.

Each line has a `check` that covers it and all lines before it, so that any slip shows at its own line.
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
from orchestrator.events.catalog import Unreadable
from orchestrator.events.envelope import Record
from orchestrator.events.export_lines import ascii_line, record_in
from orchestrator.events.snapshots import Hash
from orchestrator.limits import check_name
from orchestrator.store.file_permissions import Rights
from orchestrator.store.files import Kind, replacing

FORMAT = 1
MARK = "saga_orchestrator"


class ControlLine(BaseModel):
    """A line that is not an event."""

    model_config = ConfigDict(strict=True, extra="forbid")


class Header(ControlLine):
    """`run` is null for the whole log. `views` had checkpoints, which are not exported."""

    saga_orchestrator: Literal["export"] = "export"
    format: int = FORMAT
    created_at: str
    run: str | None
    views: list[str]
    check: int = 0


class FileLine(ControlLine):
    file: Kind
    name: Hash
    base64: str
    check: int = 0

    @classmethod
    def of(cls, kind: Kind, name: str, content: bytes) -> "FileLine":
        return cls(file=kind, name=name, base64=b64encode(content).decode())


class Trailer(ControlLine):
    end: Literal[True] = True
    events: int
    files: int
    check: int = 0


def check_of_event(record: Record, before: int) -> int:
    """The hash covers all else."""
    return zlib.crc32(b"%d %b" % (record.position, record.hash), before)


def check_of_frame(frame: ControlLine, before: int) -> int:
    """A file's name covers its content."""
    return zlib.crc32(ascii_line(frame.model_dump(exclude={"check", "base64"})), before)


F = TypeVar("F", bound=ControlLine)

_EDITED = "It has been edited, or a line before it removed or moved."


class BadExport(InvalidInput):
    """It says where, and why."""


class Content(NamedTuple):
    kind: Kind
    content: bytes


class ExportReader:
    """It can be read more than once. `name` is what errors call it, and `line` the number of the latest."""

    def __init__(self, open_file: Callable[[], IO[bytes]], name: str) -> None:
        self.header: Header | None = None
        self.line = 0
        self._open_file = open_file
        self._name = name

    def __iter__(self) -> Iterator[Record | Content]:
        self.line, self._check, self._events, self._files = 0, 0, 0, 0
        self._before: Record | None = None
        lines = self._lines()
        try:
            self.header = self._header(next(lines, ""))
            for text in lines:
                if (item := self._item(text)) is None:
                    break
                yield item
            else:
                raise ValueError("The export ends here, without its trailer: it has been cut off.")
            if next(lines, None):
                raise ValueError("There is more after the trailer. Import each export alone.")
        except (ValueError, Unreadable) as error:
            raise self.refusal(str(error)) from None

    def events(self) -> Iterator[Record]:
        """Without reading the files after them, which could leave a transaction silent for too long."""
        for item in self:
            if not isinstance(item, Record):
                return
            yield item

    def where(self, line: int | None = None) -> str:
        return f"{self._name} line {line or max(self.line, 1)}"

    def refusal(self, why: str, line: int | None = None) -> BadExport:
        return BadExport(f"{self.where(line)}: {why} Nothing was imported.")

    def _lines(self) -> Iterator[str]:
        try:
            with self._open_file() as file, textfiles.as_text(unpacked(file)) as text:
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

    def _header(self, text: str) -> Header:
        try:
            fields = from_json(text)
        except ValueError:
            fields = None
        if not (isinstance(fields, dict) and fields.get(MARK) == "export"):
            raise ValueError("This is not the header that `orchestrator export` writes.")
        if type(number := fields.get("format")) is int and number > FORMAT:
            raise ValueError(
                f"The export is in format {number}, from a newer release, and this one reads up to "
                f"{FORMAT}. Upgrade saga-orchestrator."
            )
        header = _frame(Header, text)
        self._follow(check_of_frame(header, 0), header.check)
        return header

    def _item(self, text: str) -> Record | Content | None:
        """None for the trailer."""
        try:
            record, check = record_in(text)
        except ValueError as error:
            return self._other(text, str(error))
        before = self._before if self._before and self._before.stream == record.stream else None
        hash_chain.check(before, record)
        self._follow(check_of_event(record, self._check), check)
        if self._files:
            raise ValueError("It is an event, and comes after a file.")
        self._before, self._events = record, self._events + 1
        return record

    def _other(self, text: str, fault: str) -> Content | None:
        try:
            fields = from_json(text)
        except ValueError:
            raise ValueError("It is not whole JSON: it has been cut off or edited.") from None
        if not (isinstance(fields, dict) and fields.keys() & {"file", "end"}):
            raise ValueError(f"It is not an event ({fault}).")
        frame = _frame(FileLine, text) if "file" in fields else _frame(Trailer, text)
        self._follow(check_of_frame(frame, self._check), frame.check)
        if isinstance(frame, Trailer):
            if (frame.events, frame.files) != (self._events, self._files):
                raise ValueError("The trailer counts other lines than there are.")
            return None
        try:
            content = binascii.a2b_base64(frame.base64)
        except ValueError:
            content = b""
        if sha256(content).hexdigest() != frame.name:
            raise ValueError(f"The file {frame.name} does not match its hash: it has been edited.")
        self._files += 1
        return Content(frame.file, content)

    def _follow(self, wanted: int, found: int | None) -> None:
        if wanted != found:
            raise ValueError(_EDITED)
        self._check = wanted


def unpacked(file: IO[bytes]) -> IO[bytes]:
    is_packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return gzip.GzipFile(fileobj=file, mode="rb") if is_packed else file  # type: ignore[return-value]


def _frame(kind: type[F], text: str) -> F:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"It has been edited ({fault['loc'][0]}: {fault['msg']}).") from None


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
def reading(file: File) -> Iterator[ExportReader]:
    """An export is read more than once, so one that comes through a pipe is copied as it is first read."""
    path = _path(file)
    if path is not None and (path.is_file() or path.is_dir() or not path.exists()):
        yield ExportReader(lambda: path.open("rb"), str(path))
        return
    with ExitStack() as stack:
        try:
            source: IO[bytes] = file if path is None else stack.enter_context(path.open("rb"))  # type: ignore[assignment]
            copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        except OSError as error:
            raise _not_copied(error) from error
        yield ExportReader(lambda: io.BufferedReader(_Rereadable(source, copy)), str(path or "The export's"))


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
        if MARK not in start or '"export"' not in start:
            raise InvalidInput(
                f"{path} exists, and is not an export. Nothing was written; choose another name."
            )
