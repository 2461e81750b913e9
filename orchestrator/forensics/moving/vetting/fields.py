"""The bounds of events' fields, which their types leave open because the engine never passes them."""

from typing import Any

from pydantic import BaseModel

from orchestrator.durations import MAX_SECONDS
from orchestrator.limits import MAX_CHILD_DEPTH, MAX_COUNT, MAX_PRIORITY

# Users' own values and words, which reach the tables only as JSON.
_FREE = {
    *(
        "input",
        "result",
        "value",
        "payload",
        "data",
        "items",
        "item",
        "checkpoints",
        "late",
        "subject",
        "error",
        "answers",
        "writes",
    ),
    *("choice", "proposal", "default", "reason", "why", "cost", "offers", "require", "score"),
    *("choices", "tie_voter", "tie_choice"),
}
_TIME, _POSITION = (0, 2**57), (1, 2**47)
# A child adds its steps' priorities to its parent's.
_PRIORITY = (MAX_CHILD_DEPTH + 2) * MAX_PRIORITY
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("ended_us", "last_us", "stop_us", "aged_from_us"), _TIME),
    **dict.fromkeys(("first", "last", "watermark"), _POSITION),
    **dict.fromkeys(("concurrency", "per_key", "max_attempts", "index", "depth"), (0, MAX_COUNT)),
    "took_us": (-_TIME[1], _TIME[1]),
    "priority": (-_PRIORITY, _PRIORITY),
    "spacing": (1e-300, MAX_SECONDS),
    "voters": (5e-324, 1e300),
}
# Any other float is seconds. A bulk retry may add many of those up, and a late round has fewer than none.
_BY_TYPE = {int: (-MAX_COUNT, MAX_COUNT), float: (-10 * MAX_SECONDS, 10 * MAX_SECONDS)}


def check(model: BaseModel) -> None:
    """Raises `ValueError`."""
    values = model.__dict__
    for name in model.__pydantic_fields_set__ - _FREE:
        _check(name, values[name])


def _check(name: str, value: Any) -> None:
    kind = type(value)
    if kind is str:
        if "\0" in value:
            raise ValueError(f"its {name} holds a NUL character")
    elif kind is int or kind is float:
        low, high = _RANGES.get(name) or _BY_TYPE[kind]
        if not low <= value <= high:
            raise ValueError(f"its {name} is out of range")
    elif kind is list or kind is tuple or kind is dict:
        for part in (*value, *value.values()) if kind is dict else value:
            _check(name, part)
    elif kind is not bool and value is not None:
        check(value)
