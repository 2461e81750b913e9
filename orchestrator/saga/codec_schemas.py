"""Rewrites pydantic's core schema of a type, for the ways in which stored values are read."""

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
    """A copy in which each node is what `change` makes of a copy of it, innermost first."""
    if type(schema) in (list, tuple):
        return type(schema)(rewrite(part, change) for part in schema)
    if type(schema) is not dict:
        return schema
    # These keys hold users' data in a node, but are ordinary names in a mapping of fields.
    is_node = isinstance(schema.get("type"), str)
    opaque = ("default", "metadata") if is_node else ()
    copy = {key: part if key in opaque else rewrite(part, change) for key, part in schema.items()}
    return change(copy) if is_node else copy


def for_storage(node: Node) -> Node:
    """Bytes are base64, and an `Iterable` is a list."""
    if node["type"] in ("model", "dataclass", "typed-dict"):
        node["config"] = {**node.get("config", {}), **BASE64}
    elif node["type"] == "generator":
        node["type"] = "list"
    return node


def without_init(node: Node) -> Node:
    """A model with an `__init__` of its own would validate by its own schema, and not by this copy."""
    return node | {"custom_init": False} if node.get("custom_init") else node


def without_checks(node: Node) -> Any:
    """Types hold, but bounds on times do not, and a user's validator that raises is passed over."""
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
    """pydantic's own functions, and those of a custom type, make the value and cannot be passed over."""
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
