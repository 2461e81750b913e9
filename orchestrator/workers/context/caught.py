"""An error that a step has caught, as JSON and back, so that a later pass gets it without the call."""

import json
import re
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

_MAX_CHARS = 4_000
# Clients keep their requests' credentials on their errors.
_SECRET = re.compile("header|cookie|auth|token|secret|password|key$", re.IGNORECASE)


def store(error: Exception) -> dict[str, Any]:
    """Its class, its text, and those of its arguments and attributes that are small JSON values."""
    attributes = dict(vars(error))
    if isinstance(error, OSError) and error.filename is not None:
        attributes["filename"] = error.filename
    text = _text(error)
    return {
        "type": _name(type(error)),
        "text": text,
        "args": list(error.args) if _is_plain(list(error.args)) else [text],
        "attributes": _public({name: value for name, value in attributes.items() if _is_plain(value)}),
        # What handlers of HTTP clients' errors mostly look at.
        "status": _status_of(attributes.get("response")),
    }


def restore(stored: dict[str, Any]) -> Exception | None:
    """None if it would not be the same error. Nothing is imported, and no `__init__` is run."""
    if (kind := _class_named(stored["type"])) is not None:
        with suppress(Exception):
            error = kind.__new__(kind, *stored["args"])
            error.args = tuple(stored["args"])
            for name, value in json.loads(json.dumps(stored["attributes"])).items():
                setattr(error, name, value)
            if stored["status"] is not None:
                vars(error)["response"] = SimpleNamespace(status_code=stored["status"])
            return error if _text(error) == stored["text"] else None
    return None


def _status_of(response: object) -> int | None:
    status = getattr(response, "status_code", None)
    return int(status) if isinstance(status, int) else None


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str) -> type[Exception] | None:
    """One that a function has made is in no module. The latest of that name is this pass's."""
    module, _, bare = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(bare)
    if isinstance(found, type) and issubclass(found, Exception):
        return found
    return next((each for each in reversed(_kinds(Exception)) if _name(each) == name), None)


def _kinds(base: type[Exception]) -> list[type[Exception]]:
    return [base, *(kind for direct in type.__subclasses__(base) for kind in _kinds(direct))]


def _text(error: Exception) -> str:
    try:
        return str(error)[:_MAX_CHARS].encode(errors="replace").decode()
    except Exception:
        return ""


def _is_plain(value: Any) -> bool:
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return len(text) <= _MAX_CHARS and json.loads(text) == value


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _public(each) for name, each in value.items() if not _SECRET.search(name)}
    return [*map(_public, value)] if isinstance(value, list) else value
