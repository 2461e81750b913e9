"""Reads an export line by line, and refuses it at the first that is not as it was written."""

import binascii
import gzip
import zlib
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import IO, NamedTuple, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from orchestrator import textfiles
from orchestrator.errors import InvalidInput
from orchestrator.events.envelope import Record
from orchestrator.events.lines import record_in
from orchestrator.events.upcasting import Unreadable
from orchestrator.forensics import chains
from orchestrator.forensics.moving import form
from orchestrator.store.places import Kind

F = TypeVar("F", bound=form.Frame)

_EDITED = "It has been edited, or a line before it removed or moved."


class BadExport(InvalidInput):
    """It says where, and why."""


class Content(NamedTuple):
    kind: Kind
    content: bytes


class Reader:
    """It can be read more than once. `name` is what errors call it, and `line` the number of the latest."""

    def __init__(self, open_file: Callable[[], IO[bytes]], name: str) -> None:
        self.header: form.Header | None = None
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

    def _header(self, text: str) -> form.Header:
        try:
            fields = from_json(text)
        except ValueError:
            fields = None
        if not (isinstance(fields, dict) and fields.get(form.MARK) == "export"):
            raise ValueError("This is not the header that `orchestrator export` writes.")
        if type(number := fields.get("format")) is int and number > form.FORMAT:
            raise ValueError(
                f"The export is in format {number}, from a newer release, and this one reads up to "
                f"{form.FORMAT}. Upgrade saga-orchestrator."
            )
        header = _frame(form.Header, text)
        self._follow(form.check_of_frame(header, 0), header.check)
        return header

    def _item(self, text: str) -> Record | Content | None:
        """None for the trailer."""
        try:
            record, check = record_in(text)
        except ValueError as error:
            return self._other(text, str(error))
        before = self._before if self._before and self._before.stream == record.stream else None
        chains.check(before, record)
        self._follow(form.check_of_event(record, self._check), check)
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
        frame = _frame(form.File, text) if "file" in fields else _frame(form.Trailer, text)
        self._follow(form.check_of_frame(frame, self._check), frame.check)
        if isinstance(frame, form.Trailer):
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
