"""Reads a file as text: UTF-8, UTF-16 or UTF-32, with or without a mark, or Windows-1252."""

import codecs
import io
import re
import sys
from pathlib import Path
from typing import IO

from orchestrator.errors import InvalidInput

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
PADDING = " \t\r\n\ufeff\x1a"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Western text has an accent here and there. Cyrillic, Greek or Asian text in an old encoding has whole runs.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}")


def read_text(path: str, workbook_advice: str = "Save it as CSV.") -> str:
    """`-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError:
        raise InvalidInput(f"{path!r} cannot be read: no file can have that name.") from None
    if data.startswith(_WORKBOOKS):
        raise InvalidInput(f"{path} is a workbook or an archive. {workbook_advice}")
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
    """For a file of ASCII that is too large to read whole. Its reader must strip `PADDING` from each line."""
    encoding = _encoding(file.read(2000))
    file.seek(0)
    return io.TextIOWrapper(file, "utf-8" if encoding == "windows-1252" else encoding, errors="replace")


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
