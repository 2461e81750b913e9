"""This module keeps the schema names in the OpenAPI document independent of Python class names.

Clients generate code from those names, so a schema name must stay the same when its class is renamed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI

T = TypeVar("T", bound=type)

_REFERENCE_PREFIX = "#/components/schemas/"
# This maps the name of a class to the name of its schema, for the classes where the two differ.
_SCHEMA_NAMES: dict[str, str] = {}


def schema_name(name: str) -> Callable[[T], T]:
    """Returns a class decorator that publishes the class's schema under `name`."""

    def register(model: T) -> T:
        _SCHEMA_NAMES[model.__name__] = name
        return model

    return register


class StableSchemaApi(FastAPI):
    """This FastAPI application uses the names from `schema_name` in its OpenAPI document."""

    def openapi(self) -> dict[str, Any]:
        document: dict[str, Any] = _with_renamed_references(super().openapi())
        schemas = document["components"]["schemas"]
        for class_name in _SCHEMA_NAMES.keys() & schemas.keys():
            name = _SCHEMA_NAMES[class_name]
            assert name not in schemas, f"Two schemas are named {name}."
            schemas[name] = schemas.pop(class_name) | {"title": name}
        document["components"]["schemas"] = dict(sorted(schemas.items()))
        return document


def _with_renamed_references(node: Any) -> Any:
    """Returns a deep copy of part of a document, in which every reference uses the schema's public name."""
    if isinstance(node, dict):
        return {key: _with_renamed_references(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(_with_renamed_references, node))
    if isinstance(node, str) and node.startswith(_REFERENCE_PREFIX):
        class_name = node.removeprefix(_REFERENCE_PREFIX)
        return _REFERENCE_PREFIX + _SCHEMA_NAMES.get(class_name, class_name)
    return node
