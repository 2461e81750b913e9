"""What a saga's input type expects of a table's columns."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.saga.codec import Codec


@dataclass(frozen=True, slots=True)
class Column:
    """`kinds` are JSON Schema's types and formats, such as `integer`, `date` and `null`."""

    name: str
    required: bool = False
    kinds: frozenset[str] = frozenset()


def key_of(header: str) -> str:
    """`Order ID`, `order-id` and `orderId` are all `order_id`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", header).casefold())


def columns_of(codec: Codec) -> dict[str, Column]:
    """By the key of each field's name and of its alias. Empty for a type without fields."""
    aliased, named = (codec.json_schema(by_alias=by_alias) for by_alias in (True, False))
    fields, names = _with_fields(aliased), _with_fields(named)
    columns = {}
    for (alias, schema), name in zip(fields["properties"].items(), names["properties"], strict=True):
        kinds = {str(each.get("format") or each.get("type")) for each in _alternatives(schema, aliased)}
        column = Column(alias, alias in fields.get("required", ()), frozenset(kinds))
        columns[key_of(name)] = columns[key_of(alias)] = column
    return columns


def _with_fields(schema: dict[str, Any]) -> dict[str, Any]:
    found = [each for each in _alternatives(schema, schema) if "properties" in each]
    return found[0] if len(found) == 1 else {"properties": {}}


def _alternatives(schema: dict[str, Any], root: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    parts = schema.get("anyOf") or schema.get("oneOf") or []
    if "$ref" in schema:
        parts = [root["$defs"][schema["$ref"].rpartition("/")[2]]]
    if not parts:
        yield schema
    # A union may name itself.
    for part in parts if depth < 8 else ():
        yield from _alternatives(part, root, depth + 1)
