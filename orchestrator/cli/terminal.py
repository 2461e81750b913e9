"""Writes to the terminal so that users' text stays text: no markup, and no control or direction codes."""

import dataclasses
import io
import json
import logging
import sys
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, TextIO, TypeVar

from rich.console import Console, RenderableType
from rich.text import Text

from orchestrator.credentials import without_credentials
from orchestrator.text import safe

T = TypeVar("T")

# Piped output is for programs, which do not want lines folded.
_PIPE_WIDTH = 100_000


def prepare() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def safe_lines(value: str) -> str:
    return "\n".join(map(safe, value.split("\n")))


def text(value: object, style: str = "") -> Text:
    return Text(safe(value), style=style)


def console(stream: TextIO | None = None) -> Console:
    stream = stream or sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def complain(message: str, label: str = "error") -> None:
    style = "bold red" if label == "error" else "yellow"
    # A usage error repeats the arguments, and one of those may be a URL or a connection string.
    masked = without_credentials(message)
    console(sys.stderr).print(text(f"{label}: ", style) + text(masked), soft_wrap=True)


def show(value: T, view: Callable[[T], RenderableType], as_json: bool, *, one_line: bool = False) -> None:
    if as_json:
        print_json(value, one_line=one_line)
    else:
        console().print(view(value))


def offer_more(page: Sequence[Any], limit: int, as_json: bool, field: str = "id") -> None:
    if page and len(page) == limit and not as_json:
        complain(f"There may be more. Add --after {getattr(page[-1], field)} or a higher --limit.", "note")


def print_json(value: Any, *, one_line: bool = False) -> None:
    """ASCII only, so that it is as safe on a terminal as in a pipe."""
    print(
        json.dumps(value, default=_plain, indent=None if one_line else 2).replace("\x7f", "\\u007f"),
        flush=True,
    )


def show_logs(level: int) -> None:
    """Unless the user's code has set up logging itself."""
    logger = logging.getLogger("orchestrator")
    if not logger.hasHandlers():
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(_SafeFormatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level)


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record))


def _plain(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    names = (field.name for field in dataclasses.fields(value))
    return {name: getattr(value, name) for name in names if not name.startswith("_")}
