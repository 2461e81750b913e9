"""Values as text of a bounded length."""

from typing import Any

from pydantic_core import to_json

from orchestrator.limits import storable


def shown(value: Any, most: int, *, indent: int | None = 2) -> str:
    """As JSON. A browser that was given the value itself would round its large numbers."""
    return storable(to_json(value, indent=indent).decode(), most)
