"""This module converts an error that a step has caught to JSON and back.

When the step runs again, the stored error is raised in place of repeating the call that failed.
"""

import json
import sys
from contextlib import suppress
from dataclasses import astuple, dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticCustomError
from sqlalchemy.exc import StatementError

from orchestrator.credential_masking import MASK, is_secret_name, names_secret, without_credentials
from orchestrator.errors import StepFailed
from orchestrator.observability.error_text import Redactor, message_of
from orchestrator.queries.run_status import ErrorInfo
from orchestrator.redaction import WITHHELD
from orchestrator.saga.codec import codec_of
from orchestrator.value_size import is_printable

_PACKAGE = "orchestrator"
_MAX_CHARS = 4_000
_MAX_PARTS = 100
_PREFIX_CHARS = 60
# These types are not JSON, and are stored with the name of their class.
_TAGGED_TYPES = bytes, Decimal, date, time, timedelta, UUID, Enum, BaseModel
# Attributes with these names hold a message for readers, as `str(error)` does.
_MESSAGE_ATTRIBUTES = "message", "msg", "detail", "reason", "description"


@dataclass(frozen=True)
class StoredResponse:
    """A `StoredResponse` replaces the HTTP response on a replayed error, and has only its status and body."""

    status_code: int
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


def store(error: Exception, redactor: Redactor) -> dict[str, Any]:
    """Returns an error's class, text, and small JSON arguments and attributes, with secrets redacted."""
    texts = _ErrorRedactor(redactor)
    stored = _encode(error, texts)
    return stored | {"redacted": texts.changed} if texts.changed else stored


def is_quoted(redacted: list[str], arguments: Any) -> bool:
    """Returns whether a `ctx` call's JSON arguments quote text that was redacted in a stored error.

    The step's first execution saw the original text, so its arguments cannot match these.
    """
    if not redacted:
        return False
    text = json.dumps(arguments)
    return MASK in text or any(json.dumps(each)[1:-1] in text for each in redacted)


class _ErrorRedactor:
    """This class removes secrets from the strings in one error, before the error is stored.

    It keeps numbers and dict keys, because `except` blocks test them.
    """

    def __init__(self, redactor: Redactor) -> None:
        # The beginning of each text that has changed.
        self.changed: list[str] = []
        self.parts_left = _MAX_PARTS * 10
        self._redactor = redactor

    def text(self, text: str) -> str:
        if (redacted := self._redactor.text(text)) != text:
            self._remember_change(redacted)
        return _storable(redacted)

    def data(self, value: Any, *, is_secret: bool = False) -> Any:
        """Redacts the secrets in JSON data.

        A value also counts as a secret if its key, or the list item before it, is a name such as "password".
        """
        if isinstance(value, dict):
            # An entry of pydantic's `errors()`, as in the body of FastAPI's 422, quotes the invalid input.
            is_validation_error = "msg" in value and "input" in value
            return {
                without_credentials(key): self._mask()
                if is_validation_error and key == "input"
                else self.data(each, is_secret=is_secret or is_secret_name(key))
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [
                self.data(each, is_secret=is_secret or _follows_secret_name(value, index))
                for index, each in enumerate(value)
            ]
        if is_secret and value is not None and not isinstance(value, bool):
            return self._mask()
        return self.text(value) if isinstance(value, str) else value

    def attributes(self, fields: dict[str, Any], kind: type) -> dict[str, Any]:
        """Returns an error's attributes for storing, without most of those that contain a secret.

        A rerun step that reads a dropped attribute escalates to an operator, and so never acts on a masked
        value. Three kinds are kept in redacted form: a message, a dict (which may hold an error code), and an
        attribute for which the class has a default, since the step would silently get that default.
        """
        redacted = {name: self.data(value) for name, value in fields.items()}
        return {
            name: value
            for name, value in redacted.items()
            if WITHHELD not in str(value)
            and (
                value == fields[name]
                or name in _MESSAGE_ATTRIBUTES
                or isinstance(value, dict)
                or hasattr(kind, name)
            )
        }

    def body(self, text: str) -> str:
        """Redacts an HTTP response's body. JSON stays valid, so `response.json()` works on a replay."""
        with suppress(ValueError, RecursionError):
            if len(text) <= _MAX_CHARS:
                redacted = self.data(parsed := json.loads(text))
                return _storable(text if redacted == parsed else json.dumps(redacted, ensure_ascii=False))
        return self.text(text)

    def _mask(self) -> str:
        self._remember_change(MASK)
        return MASK

    def _remember_change(self, redacted: str) -> None:
        if (start := _storable(redacted)[:_PREFIX_CHARS]) not in self.changed:
            self.changed.append(start)


def _follows_secret_name(items: list[Any], index: int) -> bool:
    """Returns whether a list item is a secret because of the item before it.

    Examples are the value in a header's (name, value) pair, and the argument after `--password`.
    """
    if not index or not isinstance(before := items[index - 1], str) or not names_secret(before):
        return False
    return not str(items[index]).startswith("--") if before.startswith("-") else len(items) == 2


def _encode(error: Exception, texts: _ErrorRedactor) -> dict[str, Any]:
    attributes, text = _without_secrets(vars(error), depth=1), texts.text(message_of(error))
    if isinstance(error, OSError) and error.filename is not None:
        attributes["filename"] = error.filename
    plain = _without_secrets({name: value for name, value in attributes.items() if _is_small_json(value)})
    if isinstance(error, StatementError):
        plain["params"] = None
    stored = {
        "type": _class_name(type(error)),
        "text": text,
        "args": texts.data(list(error.args)) if _is_small_json(list(error.args)) else [text],
        "attributes": texts.attributes(plain, type(error)),
        "others": {name: tagged for name, value in attributes.items() if (tagged := _tagged(value, texts))},
    }
    with suppress(Exception):
        response = attributes["response"]
        stored["response"] = [int(response.status_code), ""]
        stored["response"] = [int(response.status_code), texts.body(str(response.text))]
    if isinstance(error, ExceptionGroup):
        members = error.exceptions[: max(min(_MAX_PARTS, texts.parts_left), 1)]
        texts.parts_left -= len(members)
        stored["group"] = [texts.text(error.message), [_encode(each, texts) for each in members]]
    elif isinstance(error, StepFailed) and isinstance(error.error, ErrorInfo):
        # This was redacted when the step's failure was stored.
        stored["step_error"] = list(astuple(error.error))
    elif isinstance(error, ValidationError):
        listed = error.errors()[:_MAX_PARTS]
        stored["faults"] = [
            error.title,
            [[each["type"], texts.text(each["msg"]), list(each["loc"])] for each in listed],
        ]
    return stored


def restore(stored: dict[str, Any]) -> Exception:
    """Rebuilds an error from what `store` returned, without importing a module or running `__init__`.

    If the error cannot be rebuilt, this may raise any exception.
    """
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
    error = _instantiate(kind, stored)
    if isinstance(error, StepFailed) and "step_error" in stored:
        error.error = ErrorInfo(*stored["step_error"])
    if _storable(message_of(error)) == stored["text"]:
        return error
    # The error's text depends on something that was not stored, so a subclass supplies the stored text.
    return _instantiate(
        type(kind.__name__, (kind,), {"__str__": lambda _: stored["text"], "__module__": kind.__module__}),
        stored,
    )


def _instantiate(kind: type[Exception], stored: dict[str, Any]) -> Exception:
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


def _tagged(value: object, texts: _ErrorRedactor) -> list[Any] | None:
    """Returns the class name and JSON form of a small value such as a date, or None for any other value."""
    if isinstance(value, _TAGGED_TYPES):
        with suppress(Exception):
            text = value.decode("latin-1") if isinstance(value, bytes) and len(value) <= _MAX_CHARS else ""
            if text and texts.body(text) != text:
                return None
            stored = codec_of(type(value), "An attribute").encode(value, "An attribute", _MAX_CHARS)
            # A model with a secret is left out, because it might fail validation with a masked field.
            is_clean = not isinstance(value, BaseModel) or texts.data(_without_secrets(stored)) == stored
            return [_class_name(type(value)), stored] if is_clean else None
    return None


def _untagged(kind: str, stored: Any) -> Any:
    return codec_of(_class_named(kind, _TAGGED_TYPES), "An attribute").decode(stored, "An attribute")


def _class_name(kind: type) -> str:
    """Returns the name under which a class is stored.

    This package's classes are stored without their modules, so that they can move. Their names are unique.
    """
    module = _PACKAGE if kind.__module__.startswith(f"{_PACKAGE}.") else kind.__module__
    return f"{module}:{kind.__qualname__}"


def _class_named(name: str, bases: tuple[type, ...]) -> Any:
    """Finds a loaded subclass of one of `bases` by its stored name, of the form "module:Class".

    A class that is defined inside a function is found among the subclasses. There may be several of that
    name, and the newest is the one that the current execution of the step has defined.
    """
    module, _, bare = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(bare)
    if isinstance(found, type) and issubclass(found, bases):
        return found
    loaded = [each for base in bases for each in _subclasses(base)]
    # Replaying an error may have made a subclass of the same name. For our own classes, take the original.
    return {_class_name(each): each for each in (reversed(loaded) if module == _PACKAGE else loaded)}[name]


def _subclasses(base: type) -> list[type]:
    direct_subclasses: list[type] = type.__subclasses__(base)
    return [base, *(kind for direct in direct_subclasses for kind in _subclasses(direct))]


def _storable(text: str) -> str:
    return text[:_MAX_CHARS].encode(errors="replace").decode()


def _is_small_json(value: Any) -> bool:
    if not is_printable(value, _MAX_CHARS):
        return False
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return len(text) <= _MAX_CHARS and json.loads(text) == value


def _may_hold_secret(name: str) -> bool:
    """Returns whether an attribute may hold credentials, which HTTP clients keep on errors and in headers."""
    return is_secret_name(name) or name.lower().endswith(("header", "headers"))


def _without_secrets(value: Any, depth: int = -1) -> Any:
    """Removes the keys that may hold credentials, down to `depth` levels (by default, all levels)."""
    if depth and isinstance(value, dict):
        return {
            name: _without_secrets(each, depth - 1)
            for name, each in value.items()
            if not _may_hold_secret(name)
        }
    return (
        [_without_secrets(each, depth - 1) for each in value] if depth and isinstance(value, list) else value
    )
