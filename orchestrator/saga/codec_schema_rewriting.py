"""This module rewrites a type's pydantic core schema, to change how its values are stored and validated."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import CoreConfig, core_schema

Node = dict[str, Any]

BASE64 = CoreConfig(ser_json_bytes="base64", val_json_bytes="base64")
_BOUNDS = "now_op", "gt", "ge", "lt", "le"


def rewrite(schema: Any, change: Callable[[Node], Any]) -> Any:
    """Returns a copy of a schema in which `change` has been applied to every node, innermost first."""
    if type(schema) in (list, tuple):
        return type(schema)(rewrite(part, change) for part in schema)
    if type(schema) is not dict:
        return schema
    # In a node, these keys hold users' data and must not be rewritten. In a mapping of fields they are just
    # names.
    is_node = isinstance(schema.get("type"), str)
    opaque = ("default", "metadata") if is_node else ()
    copy = {key: part if key in opaque else rewrite(part, change) for key, part in schema.items()}
    return change(copy) if is_node else copy


def for_storage(node: Node) -> Node:
    """Changes a node of a pydantic schema so that bytes are stored as base64, and an `Iterable` as a list."""
    if node["type"] in ("model", "dataclass", "typed-dict"):
        node["config"] = {**node.get("config", {}), **BASE64}
    elif node["type"] == "generator":
        node["type"] = "list"
    return node


def without_init(node: Node) -> Node:
    """Changes a node of a pydantic schema so that validation does not call the model's custom `__init__`.

    That `__init__` would validate by the model's original schema, and not by our rewritten copy.
    """
    return node | {"custom_init": False} if node.get("custom_init") else node


def without_checks(node: Node) -> Any:
    """Makes a node of a pydantic schema lenient, for reading a value that was valid when it was stored.

    The node still checks types, but ignores bounds on dates and times, and users' validators that fail.
    """
    kind = node["type"]
    if kind in ("date", "datetime"):
        return {key: part for key, part in node.items() if key not in _BOUNDS}
    if kind in ("function-before", "function-after", "function-wrap"):
        if _is_users_check(validator := node["function"]["function"]):
            node["function"]["function"] = partial(_wrap if kind == "function-wrap" else _call, validator)
    elif kind in ("model", "dataclass") and node.pop("post_init", None):
        ref = node.pop("ref", None)
        return core_schema.no_info_after_validator_function(_post_init, without_init(node), ref=ref)
    return without_init(node)


def _is_users_check(validator: Any) -> bool:
    """Returns whether a validator is a user's check, which may be skipped.

    pydantic's own validators, and those of a custom type, construct the value, so they must always run.
    """
    while isinstance(validator, partial):
        validator = validator.func
    owner = validator if isinstance(validator, type) else getattr(validator, "__self__", None)
    if isinstance(owner, type):
        return owner is not validator and (issubclass(owner, BaseModel) or is_dataclass(owner))
    return str(getattr(validator, "__module__", "")).partition(".")[0] != "pydantic"


def _call(validator: Callable[..., Any], value: Any, *info: Any) -> Any:
    try:
        return validator(value, *info)
    except Exception:
        return value


def _wrap(validator: Callable[..., Any], value: Any, handler: Callable[[Any], Any], *info: Any) -> Any:
    try:
        return validator(value, handler, *info)
    except Exception:
        return handler(value)


def _post_init(value: Any) -> Any:
    with suppress(Exception):
        if isinstance(value, BaseModel):
            value.model_post_init(None)
        else:
            value.__post_init__()
    return value
