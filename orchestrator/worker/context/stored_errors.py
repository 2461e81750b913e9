"""An error that a step has caught, as JSON and back, so that a later pass gets it without the call."""

import json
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
from sqlalchemy.exc import StatementError

from orchestrator.credentials import MASK, is_secret_name, names_secret, without_credentials
from orchestrator.observability.error_text import Redactor, message_of
from orchestrator.redaction import WITHHELD
from orchestrator.saga.codec import codec_of
from orchestrator.value_size import is_printable

_MAX_CHARS = 4_000
_MAX_PARTS = 100
_NOTED_CHARS = 60
_TYPED = bytes, Decimal, date, time, timedelta, UUID, Enum, BaseModel
# These hold words for people, as `str(error)` does.
_MESSAGES = "message", "msg", "detail", "reason", "description"


@dataclass(frozen=True)
class StoredResponse:
    """What handlers of HTTP clients' errors look at."""

    status_code: int
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


def store(error: Exception, redactor: Redactor) -> dict[str, Any]:
    """Returns its class, its text, and its small and plain arguments and attributes, all redacted."""
    texts = _Texts(redactor)
    stored = _store(error, texts)
    return stored | {"redacted": texts.changed} if texts.changed else stored


def is_quoted(redacted: list[str], arguments: Any) -> bool:
    """Returns whether a call's JSON arguments hold redacted text, where the first pass had the original."""
    if not redacted:
        return False
    text = json.dumps(arguments)
    return MASK in text or any(json.dumps(each)[1:-1] in text for each in redacted)


class _Texts:
    """Redacts the strings of one error, and leaves numbers, keys and structure for handlers to go by."""

    def __init__(self, redactor: Redactor) -> None:
        # The beginning of each text that has changed.
        self.changed: list[str] = []
        self.parts_left = _MAX_PARTS * 10
        self._redactor = redactor

    def text(self, text: str) -> str:
        if (redacted := self._redactor.text(text)) != text:
            self._note(redacted)
        return _storable(redacted)

    def within(self, value: Any, *, is_secret: bool = False) -> Any:
        """Redacts plain data. A value is also a secret by its key, or by the item before it."""
        if isinstance(value, dict):
            # One of pydantic's `errors()`, as in the body of FastAPI's 422.
            is_fault = "msg" in value and "input" in value
            return {
                without_credentials(key): self._mask()
                if is_fault and key == "input"
                else self.within(each, is_secret=is_secret or is_secret_name(key))
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [
                self.within(each, is_secret=is_secret or _follows_secret_name(value, index))
                for index, each in enumerate(value)
            ]
        if is_secret and value is not None and not isinstance(value, bool):
            return self._mask()
        return self.text(value) if isinstance(value, str) else value

    def fields(self, fields: dict[str, Any], kind: type) -> dict[str, Any]:
        """Leaves out those that redaction has changed, so that a handler that needs one escalates.

        A message stays, and so does a dict, which may hold a code. So does one for which the class has a
        default, since a handler would silently get that.
        """
        redacted = {name: self.within(value) for name, value in fields.items()}
        return {
            name: value
            for name, value in redacted.items()
            if WITHHELD not in str(value)
            and (value == fields[name] or name in _MESSAGES or isinstance(value, dict) or hasattr(kind, name))
        }

    def body(self, text: str) -> str:
        """JSON stays JSON, so that `response.json()` works in a later pass."""
        with suppress(ValueError, RecursionError):
            if len(text) <= _MAX_CHARS:
                redacted = self.within(parsed := json.loads(text))
                return _storable(text if redacted == parsed else json.dumps(redacted, ensure_ascii=False))
        return self.text(text)

    def _mask(self) -> str:
        self._note(MASK)
        return MASK

    def _note(self, redacted: str) -> None:
        if (start := _storable(redacted)[:_NOTED_CHARS]) not in self.changed:
            self.changed.append(start)


def _follows_secret_name(items: list[Any], index: int) -> bool:
    """Returns whether the item is a header's value after its name, or a command's after its option."""
    if not index or not isinstance(before := items[index - 1], str) or not names_secret(before):
        return False
    return not str(items[index]).startswith("--") if before.startswith("-") else len(items) == 2


def _store(error: Exception, texts: _Texts) -> dict[str, Any]:
    attributes, text = _public(vars(error), depth=1), texts.text(message_of(error))
    if isinstance(error, OSError) and error.filename is not None:
        attributes["filename"] = error.filename
    plain = _public({name: value for name, value in attributes.items() if _is_plain(value)})
    if isinstance(error, StatementError):
        plain["params"] = None
    stored = {
        "type": _name(type(error)),
        "text": text,
        "args": texts.within(list(error.args)) if _is_plain(list(error.args)) else [text],
        "attributes": texts.fields(plain, type(error)),
        "others": {name: tagged for name, value in attributes.items() if (tagged := _tagged(value, texts))},
    }
    with suppress(Exception):
        response = attributes["response"]
        stored["response"] = [int(response.status_code), ""]
        stored["response"] = [int(response.status_code), texts.body(str(response.text))]
    if isinstance(error, ExceptionGroup):
        members = error.exceptions[: max(min(_MAX_PARTS, texts.parts_left), 1)]
        texts.parts_left -= len(members)
        stored["group"] = [texts.text(error.message), [_store(each, texts) for each in members]]
    elif isinstance(error, ValidationError):
        listed = error.errors()[:_MAX_PARTS]
        stored["faults"] = [
            error.title,
            [[each["type"], texts.text(each["msg"]), list(each["loc"])] for each in listed],
        ]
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
    if _storable(message_of(error)) == stored["text"]:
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


def _tagged(value: object, texts: _Texts) -> list[Any] | None:
    """A small value of a type that JSON lacks, with the name of that."""
    if isinstance(value, _TYPED):
        with suppress(Exception):
            text = value.decode("latin-1") if isinstance(value, bytes) and len(value) <= _MAX_CHARS else ""
            if text and texts.body(text) != text:
                return None
            stored = codec_of(type(value), "An attribute").encode(value, "An attribute", _MAX_CHARS)
            # A model may not take a masked field back, so one with a secret is left out.
            is_clean = not isinstance(value, BaseModel) or texts.within(_public(stored)) == stored
            return [_name(type(value)), stored] if is_clean else None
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


def _storable(text: str) -> str:
    return text[:_MAX_CHARS].encode(errors="replace").decode()


def _is_plain(value: Any) -> bool:
    if not is_printable(value, _MAX_CHARS):
        return False
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return len(text) <= _MAX_CHARS and json.loads(text) == value


def _is_private(name: str) -> bool:
    """Clients keep their requests' credentials on their errors, also among headers of any name."""
    return is_secret_name(name) or name.lower().endswith(("header", "headers"))


def _public(value: Any, depth: int = -1) -> Any:
    if depth and isinstance(value, dict):
        return {name: _public(each, depth - 1) for name, each in value.items() if not _is_private(name)}
    return [_public(each, depth - 1) for each in value] if depth and isinstance(value, list) else value
