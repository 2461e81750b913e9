"""This module formats what all commands print: coloured statuses, shortened values, times and tables."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal import text

# A summary of many runs or escalations lists this many, and counts the rest.
MAX_LISTED = 20
_MAX_VALUE_CHARS = 120
_STATUSES_BY_COLOUR = {
    "green": ("completed", "done", "decided", "idle", "busy", "ok", "closed", "committed", "continued"),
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
_COLOUR_OF = {status: colour for colour, statuses in _STATUSES_BY_COLOUR.items() for status in statuses}


def coloured(status: str) -> Text:
    """Returns a status word, such as `failed`, in its colour."""
    return text(status, _COLOUR_OF.get(status, "dim"))


def error_summary(error: Mapping[str, Any]) -> str:
    """Returns the type and the message of an error that an event has stored."""
    return f"{error['type']}: {error['message']}"


def short_json(value: Any) -> str:
    """Returns a value as JSON, cut to a length that fits in a table."""
    encoded = json.dumps(value, ensure_ascii=False)
    return encoded if len(encoded) <= _MAX_VALUE_CHARS else f"{encoded[: _MAX_VALUE_CHARS - 3]}..."


def timestamp(moment: datetime, precision: str = "seconds") -> str:
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def field_list(fields: Iterable[tuple[str, object]]) -> Table:
    """Returns a two-column table of names and values. A field whose value is empty or false is left out."""
    return table((), [(text(name, "bold"), value) for name, value in fields if value])


def table_or(if_empty: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> RenderableType:
    """Returns a table of the rows, or the sentence `if_empty` if there are no rows."""
    return table(headers, rows) if rows else text(if_empty)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], no_wrap: Collection[str] = ()) -> Table:
    """Returns a table without borders. A narrow terminal wraps every column that is not in `no_wrap`."""
    result = Table(box=None, show_header=bool(headers), pad_edge=False)
    for header in headers or ("", ""):
        result.add_column(header, overflow="fold", no_wrap=header in no_wrap)
    for row in rows:
        result.add_row(
            *(cell if isinstance(cell, Text) else text("" if cell is None else cell) for cell in row)
        )
    return result


def task_label(step: str, role: str, item: int | None) -> str:
    """Returns a task's name for a table, such as `charge`, `undo charge` or `resize[3]`."""
    return ("" if role == "do" else f"{role} ") + step + ("" if item is None else f"[{item}]")
