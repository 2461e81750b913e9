"""Reads a file as text, within limits: UTF-8, UTF-16 or UTF-32, with or without a mark, or Windows-1252."""

import codecs
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from orchestrator.errors import InvalidInput, LimitExceeded
from orchestrator.limits import MAX_HEADER_CHARS, MAX_LINE_CHARS

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_PADDING = " \t\r\n\ufeff\x1a"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Western text has an accent here and there. Cyrillic, Greek or Asian text in an old encoding has whole runs.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}")


def read_text(path: str, max_bytes: int, limit: str, workbook_advice: str = "Save it as CSV.") -> str:
    """Reads no more than `max_bytes`, and refuses a longer file by stating `limit`. `-` is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError:
        raise InvalidInput(f"{path!r} cannot be read: no file can have that name.") from None
    if data.startswith(_WORKBOOKS):
        raise InvalidInput(f"{path} is a workbook or an archive. {workbook_advice}")
    if len(data) > max_bytes:
        raise LimitExceeded(f"{path} is too large: the limit is {limit}.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidInput(
            f"{path} line {line} is not valid {encoding.upper()} text. Save the file as UTF-8."
        ) from None
    # Each of several joined files may have brought a mark, and DOS tools end a file with Ctrl-Z.
    return re.sub("(?m)^\ufeff+", "", text).rstrip("\x1a")


def as_text(file: IO[bytes]) -> io.TextIOWrapper:
    """For a file of ASCII that is too large to read whole."""
    encoding = _encoding(file.read(2000))
    file.seek(0)
    return io.TextIOWrapper(file, "utf-8" if encoding == "windows-1252" else encoding, errors="replace")


def json_lines(text: IO[str]) -> Iterator[str]:
    """Yields each line without its padding. The first that is not blank is a header, and must be short.

    A `ValueError` refuses the line that would have come next, which may have no end.
    """
    blank, has_header = 0, False
    while line := text.readline(MAX_HEADER_CHARS):
        if len(line) == MAX_HEADER_CHARS and line[-1] != "\n":
            if not has_header:
                raise ValueError(f"This is no header, since it has over {MAX_HEADER_CHARS:,} characters.")
            line = _long_line(line, text)
        blank = 0 if (stripped := line.strip(_PADDING)) else blank + len(line)
        if blank > MAX_HEADER_CHARS:
            raise ValueError(f"The blank lines here have over {MAX_HEADER_CHARS:,} characters.")
        has_header = has_header or bool(stripped)
        yield stripped


def _long_line(part: str, text: IO[str]) -> str:
    """It waits on disk until it is known to end, since a small compressed file can hold gigabytes."""
    if not part.lstrip(_PADDING).startswith("{"):
        raise ValueError("It is not a JSON object.")
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as kept:
        size = 0
        while part:
            if "\0" in part:
                raise ValueError("It holds a NUL character, which JSON cannot.")
            if (size := size + len(part)) > MAX_LINE_CHARS:
                raise ValueError(f"It has more than {MAX_LINE_CHARS:,} characters, which is the limit.")
            kept.write(part)
            part = "" if part[-1] == "\n" else text.readline(MAX_HEADER_CHARS)
        kept.seek(0)
        return kept.read()


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:2000:2].count(0), data[1:2000:2].count(0)
    if max(even, odd) > len(data[:2000]) // 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    # With any valid UTF-8 beyond ASCII in it, a bad byte is damage, and Windows-1252 would garble the rest.
    if not data.decode("utf-8", "ignore").isascii() or _NOT_WESTERN.search(data):
        return "utf-8"
    return "windows-1252"
