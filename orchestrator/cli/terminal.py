"""This module writes a command's output and errors.

Text that comes from users is printed literally: Rich markup is off, and control codes and text-direction
codes are escaped.
"""

import dataclasses
import io
import json
import logging
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, TextIO, TypeVar

from rich.console import Console, RenderableType
from rich.text import Text

from orchestrator.credential_masking import without_credentials
from orchestrator.text import printable

T = TypeVar("T")

# Piped output is read by programs, so its lines must not be wrapped.
_PIPE_WIDTH = 100_000


def prepare() -> None:
    """Makes both output streams escape a character that their encoding lacks, instead of raising."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def safe_lines(value: str) -> str:
    """Escapes the control codes in a text, but keeps its line breaks."""
    return "\n".join(map(printable, value.split("\n")))


def text(value: object, style: str = "") -> Text:
    """Returns any value as one line of Rich text, with its control codes escaped."""
    return Text(printable(value), style=style)


def console(stream: TextIO | None = None) -> Console:
    """Returns a Rich console that interprets no markup. `stream` defaults to standard output."""
    stream = stream or sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def show(value: T, render: Callable[[T], RenderableType], as_json: bool, *, one_line: bool = False) -> None:
    """Prints a command's result: as JSON if `as_json`, and otherwise as `render` formats it."""
    if as_json:
        print_json(value, one_line=one_line)
    else:
        console().print(render(value))


def print_json(value: Any, *, one_line: bool = False) -> None:
    """Prints a value as JSON in printable ASCII, which is as safe on a terminal as in a pipe."""
    encoded = json.dumps(value, default=_to_json_value, indent=None if one_line else 2)
    print(encoded.replace("\x7f", "\\u007f"), flush=True)


def print_ids(ids: Iterable[str]) -> None:
    """Prints each id on a line of its own, for a script to read."""
    sys.stdout.writelines(f"{printable(each)}\n" for each in ids)


def print_error(message: str) -> None:
    _print_labelled("error", "bold red", message)


def print_warning(message: str) -> None:
    _print_labelled("warning", "yellow", message)


def print_note(message: str) -> None:
    _print_labelled("note", "yellow", message)


def hint_next_page(
    page: Sequence[T], limit: int, as_json: bool, cursor_of: Callable[[T], str] = attrgetter("id")
) -> None:
    """Tells the user how to get the next page of a list, if this page is full."""
    if page and len(page) == limit and not as_json:
        print_note(f"There may be more. Add --after {shlex.quote(cursor_of(page[-1]))} or a higher --limit.")


def show_logs(level: int) -> None:
    """Sends the package's log to standard error, unless the user's code has configured logging."""
    logger = logging.getLogger("orchestrator")
    if not logger.hasHandlers():
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(_SafeFormatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level)


class _SafeFormatter(logging.Formatter):
    """This formatter escapes the control codes in each log record."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _print_labelled(label: str, style: str, message: str) -> None:
    # A usage error repeats the arguments, which may include a URL or connection string with a password.
    masked = without_credentials(message)
    console(sys.stderr).print(text(f"{label}: ", style) + text(masked), soft_wrap=True)


def _to_json_value(value: Any) -> Any:
    """Converts a time to a string, and a dataclass to a dict of its public fields."""
    if isinstance(value, datetime):
        return value.isoformat()
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if not name.startswith("_")}
