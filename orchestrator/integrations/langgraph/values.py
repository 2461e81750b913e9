"""This module converts the values in a graph's state to JSON and back.

Messages, models and dataclasses are stored field by field, so that people can read them in the log. Rarer
types, such as dates, go through LangGraph's own serializer. Nothing is pickled.
"""

import dataclasses
import json
import math
import sys
from base64 import b64decode, b64encode
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Send
from pydantic import BaseModel

from orchestrator.errors import InvalidInput
from orchestrator.limits import is_unicode
from orchestrator.worker.context.control_flow_exceptions import unretryable

# An object with this key stands for a value that is not JSON. This is a stored format.
TAG = "@"

_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_serializer = JsonPlusSerializer()
_classes: "WeakValueDictionary[str, type]" = WeakValueDictionary()


def encode(value: Any, what: str) -> Any:
    """Returns a value as JSON, or raises an error that names `what` and is not retried."""
    try:
        return _encode(value)
    except (TypeError, RecursionError) as error:
        raise unretryable(
            InvalidInput(
                f"{what} cannot be stored: {error}. Pass clients and the like as the graph's context."
            )
        ) from None


def decode(stored: Any) -> Any:
    """Returns a new copy of the value that `encode` has stored."""
    if type(stored) is list:
        return [*map(decode, stored)]
    if type(stored) is not dict:
        return stored
    if (tag := stored.get(TAG)) is None:
        return _decode_fields(stored)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(stored["items"]))
    if tag == "dict":
        return dict(decode(stored["items"]))
    if tag == "send":
        return Send(stored["node"], decode(stored["arg"]), timeout=decode(stored["timeout"]))
    if tag == "serialized":
        return _serializer.loads_typed((stored["format"], b64decode(stored["data"])))
    kind: Any = _class_named(stored["class"])
    fields = _decode_fields(stored["fields"])
    if issubclass(kind, BaseModel):
        return kind.model_construct(fields.keys() - stored.get("unset", ()), **fields)
    instance: Any = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name in fields:
            object.__setattr__(instance, field.name, fields[field.name])
    return instance


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, str) and (kind is str or kind.__module__.startswith("langchain")):
        return str(value) if is_unicode(value) else value.encode(errors="replace").decode()
    if isinstance(value, list):
        return [*map(_encode, value)]
    if isinstance(value, dict):
        if TAG not in value and all(type(key) is str for key in value):
            return _encode_fields(value)
        return {TAG: "dict", "items": [[_encode(key), _encode(each)] for key, each in value.items()]}
    if kind in _SEQUENCES.values():
        items = [*map(_encode, value)]
        return {TAG: kind.__name__, "items": items if kind is tuple else sorted(items, key=json.dumps)}
    if kind is Send:
        return {TAG: "send", "node": value.node, "arg": _encode(value.arg), "timeout": _encode(value.timeout)}
    if isinstance(value, BaseMessage):
        return _encode_object(kind, _fields_of_message(value))
    if isinstance(value, BaseModel):
        unset = sorted(kind.model_fields.keys() - value.model_fields_set)
        return _encode_object(kind, dict(value)) | ({"unset": unset} if unset else {})
    if dataclasses.is_dataclass(kind):
        return _encode_object(
            kind, {each.name: getattr(value, each.name) for each in dataclasses.fields(kind)}
        )
    form, data = _serializer.dumps_typed(value)
    return {TAG: "serialized", "format": form, "data": b64encode(data).decode()}


def _fields_of_message(message: BaseMessage) -> dict[str, Any]:
    """Returns the fields of a message, without the empty ones and without the provider's HTTP headers."""
    fields = vars(message) | (message.model_extra or {})
    fields["response_metadata"] = {
        name: each for name, each in message.response_metadata.items() if name != "headers"
    }
    empty = _empty_defaults(type(message))
    return {name: each for name, each in fields.items() if name not in empty or empty[name] != each}


@cache
def _empty_defaults(kind: type[BaseMessage]) -> dict[str, Any]:
    defaults = {
        name: field.get_default(call_default_factory=True) for name, field in kind.model_fields.items()
    }
    return {name: default for name, default in defaults.items() if default in (None, [], {})}


def _encode_object(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    _classes[name := _name_of(kind)] = kind
    return {TAG: "object", "class": name, "fields": _encode_fields(fields)}


def _encode_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _encode(each) for name, each in fields.items()}


def _decode_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: decode(each) for name, each in fields.items()}


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str) -> type:
    """Finds a model or a dataclass among the loaded classes. It imports nothing."""
    if (known := _classes.get(name)) is not None:
        return known
    module, _, bare = name.partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(bare)
    if not _is_storable_class(found):
        same_name = [each for each in _loaded_classes() if each.__qualname__ == bare]
        exact = [each for each in same_name if each.__module__ == module]
        # A script's module is `__main__` in one process, and has the file's name in another.
        if not exact and len(same_name) != 1:
            raise InvalidInput(
                f"A graph's stored state has a {name}, which is not loaded. Import that class."
            )
        found = (exact or same_name)[-1]
    assert isinstance(found, type)
    _classes[name] = found
    return found


def _is_storable_class(kind: object) -> bool:
    return isinstance(kind, type) and (BaseModel in kind.__mro__ or dataclasses.is_dataclass(kind))


def _loaded_classes() -> list[type]:
    found: list[type] = [object]
    seen = {id(object)}
    for kind in found:
        subclasses: list[type] = type.__subclasses__(kind)
        new = [each for each in subclasses if id(each) not in seen]
        seen.update(map(id, new))
        found += new
    return [*filter(_is_storable_class, found)]
