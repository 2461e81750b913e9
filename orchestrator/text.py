"""This module has small functions that format values for messages, terminals and pages."""

import re
from typing import Any

from pydantic_core import to_json

from orchestrator.limits import storable

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """Returns a value as one line of text, with control characters and direction marks escaped."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 run" or "1,200 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def via(name: str | None, actor: str | None) -> str | None:
    """Returns `actor`, who sent a request, if the request was made in someone else's `name`, or else None.

    A name counts as the actor's own if it equals `actor`, or begins with `actor` and a slash.
    """
    return None if name is None or actor is None or f"{name}/".startswith(f"{actor}/") else actor


def name_with_actor(name: str, actor: str | None) -> str:
    """Returns the name in which a request was made, plus the sender if that differs: "ben via ana"."""
    return f"{name} via {actor}" if via(name, actor) else name


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def json_text(value: Any, most: int, *, indent: int | None = 2) -> str:
    """Formats a value as JSON text of at most about `most` characters, for display.

    Web pages are sent this text instead of the value, since JavaScript would round large numbers.
    """
    return storable(to_json(value, indent=indent).decode(), most)
