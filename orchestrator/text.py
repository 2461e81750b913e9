"""Values as text of a bounded length.

MERGED: Small helpers for sentences.
"""

import re
from typing import Any

from pydantic_core import to_json

from orchestrator.limits import storable

_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(value: object) -> str:
    """On one line, with control and direction codes escaped."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def via(name: str | None, actor: str | None) -> str | None:
    """Gives the actor if it acted in a name that is neither its own nor under its own."""
    return None if name is None or actor is None or f"{name}/".startswith(f"{actor}/") else actor


def signed(name: str, actor: str | None) -> str:
    """Gives the name, and the actor too if that is another: "ben via ana"."""
    return f"{name} via {actor}" if via(name, actor) else name


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def shown(value: Any, most: int, *, indent: int | None = 2) -> str:
    """As JSON. A browser that was given the value itself would round its large numbers."""
    return storable(to_json(value, indent=indent).decode(), most)
