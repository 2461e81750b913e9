"""This module finds what a tool has changed in the object that was passed to `Runner` as `context=`.

A replay skips the tool's function, and makes these changes in its place. Only the changes are stored.
"""

from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel

from orchestrator.integrations.openai_agents import stored_values
from orchestrator.worker.context.context import AttemptContext

_MAX_DEPTH = 8
_UNKNOWN = object()


class Snapshot:
    """A `Snapshot` holds the state of a value: that of its `parts`, or else its `encoded` form."""

    def __init__(self, value: Any, depth: int = 0) -> None:
        self.value, self.parts = value, None
        if depth < _MAX_DEPTH and (parts := _parts_of(value, is_root=not depth)) is not None:
            self.parts = {key: Snapshot(each, depth + 1) for key, each in parts.items()}
        self.encoded = _encoded(value) if self.parts is None else _UNKNOWN


def since(before: Snapshot) -> list[Any]:
    """Returns the changes as plain JSON. Each is a path and a new value, or only a path that was deleted."""
    return _differences(before, Snapshot(before.value), [])


def apply(context: Any, changes: list[Any]) -> None:
    for (*path, last), *new in changes:
        owner = context
        for key in path:
            owner = owner[key] if isinstance(owner, dict | list) else getattr(owner, key)
        values = [stored_values.restore(each) for each in new]
        if isinstance(owner, list):
            owner[last : last + 1 if values else None] = values
        elif isinstance(owner, dict):
            owner.update({last: values[0]}) if values else owner.pop(last, None)
        elif values:
            object.__setattr__(owner, last, values[0])
        else:
            vars(owner).pop(last, None)


def _differences(old: Snapshot | None, new: Snapshot, path: list[Any]) -> list[Any]:
    if old is None or old.parts is None or new.parts is None or old.value is not new.value:
        encoded = new.encoded if new.parts is None else _encoded(new.value)
        is_same = old is not None and old.encoded == encoded
        return [] if is_same or encoded is _UNKNOWN or not path else [[path, encoded]]
    changes = [[[*path, key]] for key in old.parts if key not in new.parts]
    for key, part in new.parts.items():
        changes += _differences(old.parts.get(key), part, [*path, key])
    return changes


def _parts_of(value: Any, *, is_root: bool) -> dict[Any, Any] | None:
    if isinstance(value, list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value) if all(type(key) in (str, int) for key in value) else None
    if is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in fields(value)}
    if isinstance(value, BaseModel) or (is_root and not isinstance(value, AttemptContext)):
        return dict(getattr(value, "__dict__", {}))
    return None


def _encoded(value: Any) -> Any:
    try:
        return stored_values.encode(value)
    except (TypeError, ValueError, RecursionError):
        return _UNKNOWN
