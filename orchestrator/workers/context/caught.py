"""An error that a step has caught, as JSON and back, so that a later pass gets it without the call."""

import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError

from orchestrator.saga.codec import codec_of

_MAX_CHARS = 4_000
_MAX_PARTS = 100
_TYPED = bytes, Decimal, date, time, timedelta, UUID, Enum, BaseModel
# Clients keep their requests' credentials on their errors.
_SECRET = re.compile(
    r"(^|[_\W])(\w*headers?|cookies?|auth|authorization|token|secret|password|api_?key)$", re.IGNORECASE
)


@dataclass(frozen=True)
class StoredResponse:
    """What handlers of HTTP clients' errors look at."""

    status_code: int
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


def store(error: Exception) -> dict[str, Any]:
    """Its class, its text, and those of its arguments and attributes that are small and plain."""
    attributes = _public(vars(error), depth=1)
    if isinstance(error, OSError) and error.filename is not None:
        attributes["filename"] = error.filename
    stored = {
        "type": _name(type(error)),
        "text": _text(error),
        "args": list(error.args) if _is_plain(list(error.args)) else [_text(error)],
        "attributes": _public({name: value for name, value in attributes.items() if _is_plain(value)}),
        "others": {name: tagged for name, value in attributes.items() if (tagged := _tagged(value))},
    }
    with suppress(Exception):
        response = attributes["response"]
        stored["response"] = [int(response.status_code), ""]
        stored["response"] = [int(response.status_code), _text(response.text)]
    if isinstance(error, ExceptionGroup):
        stored["group"] = [error.message, [store(each) for each in error.exceptions[:_MAX_PARTS]]]
    elif isinstance(error, ValidationError):
        faults = [[each["type"], each["msg"], list(each["loc"])] for each in error.errors()[:_MAX_PARTS]]
        stored["faults"] = [error.title, faults]
    return stored


def restore(stored: dict[str, Any]) -> Exception:
    """Nothing is imported, and no `__init__` is run. If it cannot be made, any error may be raised."""
    if "faults" in stored:
        title, faults = stored["faults"]
        return ValidationError.from_exception_data(
            title,
            [
                {"type": PydanticCustomError(kind, text), "loc": tuple(at), "input": None}
                for kind, text, at in faults
            ],
        )
    kind: type[Exception] = _class_named(stored["type"], (Exception,))
    if "group" in stored:
        return kind.__new__(kind, stored["group"][0], [*map(restore, stored["group"][1])])
    error = _made(kind, stored)
    if _text(error) == stored["text"]:
        return error
    # Its text is made from something that was not kept.
    return _made(
        type(kind.__name__, (kind,), {"__str__": lambda _: stored["text"], "__module__": kind.__module__}),
        stored,
    )


def _made(kind: type[Exception], stored: dict[str, Any]) -> Exception:
    args, attributes = json.loads(json.dumps([stored["args"], stored["attributes"]]))
    attributes |= {name: _untagged(*tagged) for name, tagged in stored["others"].items()}
    if "response" in stored:
        attributes["response"] = StoredResponse(*stored["response"])
    error = kind.__new__(kind, *args)
    error.args = tuple(args)
    if isinstance(error, OSError) and "filename" in attributes:
        error.filename = attributes.pop("filename")
    vars(error).update(attributes)
    return error


def _tagged(value: object) -> list[Any] | None:
    """A small value of a type that JSON lacks, with the name of that."""
    if isinstance(value, _TYPED):
        with suppress(Exception):
            stored = codec_of(type(value), "An attribute").encode(value, "An attribute", _MAX_CHARS)
            return [_name(type(value)), stored] if _public(stored) == stored else None
    return None


def _untagged(kind: str, stored: Any) -> Any:
    return codec_of(_class_named(kind, _TYPED), "An attribute").decode(stored, "An attribute")


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str, bases: tuple[type, ...]) -> Any:
    """One that a function has made is in no module, but is below a base. The latest is this pass's."""
    module, _, bare = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(bare)
    if isinstance(found, type) and issubclass(found, bases):
        return found
    return {_name(each): each for base in bases for each in _kinds(base)}[name]


def _kinds(base: type) -> list[type]:
    below: list[type] = type.__subclasses__(base)
    return [base, *(kind for direct in below for kind in _kinds(direct))]


def _text(value: object) -> str:
    try:
        return str(value)[:_MAX_CHARS].encode(errors="replace").decode()
    except Exception:
        return ""


def _is_plain(value: Any) -> bool:
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return len(text) <= _MAX_CHARS and json.loads(text) == value


def _public(value: Any, depth: int = -1) -> Any:
    if depth and isinstance(value, dict):
        return {name: _public(each, depth - 1) for name, each in value.items() if not _SECRET.search(name)}
    return [_public(each, depth - 1) for each in value] if depth and isinstance(value, list) else value
