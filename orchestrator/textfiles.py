"""This module reads users' files as text, within size limits.

It accepts UTF-8, UTF-16 and UTF-32, with or without a byte order mark, and Windows-1252.
"""

import io
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from orchestrator.errors import InvalidInput, LimitExceeded
from orchestrator.limits import MAX_HEADER_CHARS, MAX_LINE_CHARS

_PADDING = " \t\r\n\ufeff\x1a"
# These are the first bytes of a zip file, such as an .xlsx workbook, and of an .xls workbook.
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_EMPTY_FILES = (b"", *("\ufeff".encode(f"utf-{each}") for each in ("8", "16-le", "16-be", "32-le", "32-be")))
# Western text has an accent here and there. Cyrillic, Greek or Asian text in a legacy encoding has long
# sequences of bytes beyond ASCII.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}")
# A line break looks like this after UTF-16 was read as UTF-8, or in the wrong byte order.
_GARBLED_LINE_BREAK = re.compile("[\r\n]\0|\0[\r\n]|\u0a00")


def read_text(path: str, max_bytes: int, limit: str, workbook_advice: str = "Save it as CSV.") -> str:
    """Returns the text of a file, or of standard input if `path` is `-`.

    A file of more than `max_bytes` is rejected. `limit` is that size in words, for the error message.
    """
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError:
        raise InvalidInput(f"{path!r} cannot be read: no file can have that name.") from None
    if data.startswith(_WORKBOOK_SIGNATURES):
        raise InvalidInput(f"{path} is a workbook or an archive. {workbook_advice}")
    if len(data) > max_bytes:
        raise LimitExceeded(f"{path} is too large: the limit is {limit}.")
    # Files that were concatenated may each have brought a byte order mark. DOS tools end a file with Ctrl-Z.
    return re.sub("(?m)^\ufeff+", "", _decode(data, path)).rstrip("\x1a")


def as_text(file: IO[bytes]) -> io.TextIOWrapper:
    """Wraps a seekable file of JSON Lines, which may be too large to read whole, in a text stream."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="replace")


def json_lines(text: IO[str]) -> Iterator[str]:
    """Yields each line of a JSON Lines file, stripped of padding, while using a bounded amount of memory.

    The first line that is not blank is a header, and must be short. Raises `ValueError` in place of a line
    that is too long or cannot be JSON.
    """
    blank_chars, has_header = 0, False
    while line := text.readline(MAX_HEADER_CHARS):
        if len(line) == MAX_HEADER_CHARS and line[-1] != "\n":
            if not has_header:
                raise ValueError(f"This is no header, since it has over {MAX_HEADER_CHARS:,} characters.")
            line = _read_long_line(line, text)
        blank_chars = 0 if (stripped := line.strip(_PADDING)) else blank_chars + len(line)
        if blank_chars > MAX_HEADER_CHARS:
            raise ValueError(f"The blank lines here have over {MAX_HEADER_CHARS:,} characters.")
        has_header = has_header or bool(stripped)
        yield stripped


def _read_long_line(part: str, text: IO[str]) -> str:
    """Returns the whole of the line that starts with `part`.

    The line is buffered on disk until its end is found, because a small compressed file can hold gigabytes.
    """
    if not part.lstrip(_PADDING).startswith("{"):
        raise ValueError("It is not a JSON object.")
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as buffer:
        size = 0
        while part:
            if "\0" in part:
                raise ValueError("It holds a NUL character, which JSON cannot.")
            if (size := size + len(part)) > MAX_LINE_CHARS:
                raise ValueError(f"It has more than {MAX_LINE_CHARS:,} characters, which is the limit.")
            buffer.write(part)
            part = "" if part[-1] == "\n" else text.readline(MAX_HEADER_CHARS)
        buffer.seek(0)
        return buffer.read()


def _decode(data: bytes, path: str) -> str:
    """Decodes a file's bytes, in the encoding that Beautiful Soup detects. Rejects a garbled result."""
    from bs4 import UnicodeDammit  # Importing it is slow, and most programs read no file.

    if data in _EMPTY_FILES:
        return ""  # `UnicodeDammit` would log a warning.
    unicode_encoding = json.detect_encoding(data)
    # Latin-1 accepts any bytes, which keeps `UnicodeDammit` from guessing. That result is rejected below.
    decoded = UnicodeDammit(data, user_encodings=[unicode_encoding, "windows-1252", "latin-1"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    is_legible = encoding.startswith("utf") or (
        encoding == "windows-1252" and unicode_encoding == "utf-8" and _is_western(data)
    )
    if is_legible and 2 * len(_GARBLED_LINE_BREAK.findall(text)) <= text.count("\n"):
        return text
    valid_start = re.split("[\0\ufffd]", data.decode(unicode_encoding, "replace"), maxsplit=1)[0]
    line, name = valid_start.count("\n") + 1, unicode_encoding.upper().removesuffix("-SIG")
    raise InvalidInput(f"{path} line {line} is not valid {name} text. Save the file as UTF-8.")


def _is_western(data: bytes) -> bool:
    """Returns whether bytes that are not valid UTF-8 look like Western text in Windows-1252.

    That encoding accepts nearly any bytes. It would garble another alphabet's legacy encoding, and also UTF-8
    that has one damaged byte.
    """
    return data.decode("utf-8", "ignore").isascii() and not _NOT_WESTERN.search(data)
