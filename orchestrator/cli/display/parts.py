"""What every display is made of: coloured words, short values, times and tables."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal import text

_STYLES = {
    "green": ("completed", "done", "decided", "idle", "busy", "ok", "closed"),
    "yellow": (
        "compensating",
        "compensated",
        "cancelled",
        "withdrawn",
        "skipped",
        "undoing",
        "undone",
        "retry",
        "draining",
        "recovered",
        "paused",
        "warning",
    ),
    "red": ("failed", "escalated", "abandoned", "dead", "expired", "late", "fault", "open"),
    "cyan": ("running", "waiting", "starting"),
}
_STYLE_OF = {word: style for style, words in _STYLES.items() for word in words}
_MAX_VALUE_CHARS = 120
MAX_LISTED = 20


def word(status: str) -> Text:
    return text(status, _STYLE_OF.get(status, "dim"))


def failure(error: Mapping[str, Any]) -> str:
    """The error in an event's data."""
    return f"{error['type']}: {error['message']}"


def value(stored: Any) -> str:
    written = json.dumps(stored, ensure_ascii=False)
    return written if len(written) <= _MAX_VALUE_CHARS else f"{written[: _MAX_VALUE_CHARS - 3]}..."


def time(moment: datetime, precision: str = "seconds") -> str:
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def facts(pairs: Iterable[tuple[str, object]]) -> Table:
    return table((), [(text(name, "bold"), value) for name, value in pairs if value])


def table_or(otherwise: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> RenderableType:
    return table(headers, rows) if rows else text(otherwise)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], whole: Collection[str] = ()) -> Table:
    """On a narrow terminal, the columns that are not to be kept `whole` are folded."""
    made = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers or ("", ""):
        made.add_column(header, overflow="fold", no_wrap=header in whole)
    for row in rows:
        made.add_row(
            *(cell if isinstance(cell, Text) else text("" if cell is None else cell) for cell in row)
        )
    return made
