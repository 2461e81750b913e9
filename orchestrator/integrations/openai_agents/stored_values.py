"""This module converts what tools and guardrails return to JSON and back, although no annotation is known.

A value is stored with the name of its class. The class is looked for only among the imported modules.
"""

import math
import sys
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, cast
from uuid import UUID

from pydantic import BaseModel, TypeAdapter

from orchestrator.worker.context.control_flow_exceptions import StoredDataMismatch

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_TYPED = BaseModel, Enum, Decimal, UUID, date, time, timedelta


def store(value: Any) -> Any:
    """Returns a value as plain JSON. One that cannot be restored is stored as the text that a model sees."""
    try:
        return encode(value)
    except (TypeError, ValueError, RecursionError):
        return str(value)


def encode(value: Any) -> Any:
    """Returns a value as plain JSON, or raises `TypeError` or `ValueError` if it could not be restored."""
    kind = type(value)
    if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
        return value
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [encode(each) for each in value]}
    if kind is dict:
        return {"dict": [[encode(key), encode(each)] for key, each in value.items()]}
    name = f"{kind.__module__}:{kind.__qualname__}"
    if _find_class(name) is kind:
        if is_dataclass(kind):
            return {
                "class": name,
                "fields": {one.name: encode(getattr(value, one.name)) for one in fields(kind)},
            }
        if isinstance(value, _TYPED):
            data = _adapter(kind).dump_python(
                value, mode="json", by_alias=True, round_trip=True, warnings=False
            )
            with suppress(Exception):
                if _adapter(kind).validate_python(data, strict=False) == value:
                    return {"class": name, "json": data}
    raise TypeError(f"A {name} cannot be restored from JSON.")


def restore(stored: Any) -> Any:
    """Returns the value that `store` or `encode` was given."""
    if not isinstance(stored, dict):
        return stored
    if "dict" in stored:
        return {restore(key): restore(each) for key, each in stored["dict"]}
    if "class" not in stored:
        [(kind, items)] = stored.items()
        return _COLLECTIONS[kind](map(restore, items))
    try:
        return _restore_object(_find_class(stored["class"]), stored)
    except (TypeError, ValueError) as error:
        raise StoredDataMismatch(
            f"An agent's tool or guardrail gave a {stored['class']}, which no longer fits its class: {error}"
        ) from error


def _restore_object(kind: Any, stored: dict[str, Any]) -> Any:
    if "json" in stored and isinstance(kind, type) and issubclass(kind, _TYPED):
        return _adapter(cast(Any, kind)).validate_python(stored["json"], strict=False)
    if "fields" not in stored or not (isinstance(kind, type) and is_dataclass(kind)):
        raise TypeError("no imported module has such a class.")
    # The fields have been through `__post_init__` already.
    value = object.__new__(kind)
    for name, each in stored["fields"].items():
        object.__setattr__(value, name, restore(each))
    return value


def _find_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found


@lru_cache(maxsize=256)
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
