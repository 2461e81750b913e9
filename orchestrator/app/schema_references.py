"""This module checks the references in the JSON Schema that an external agent gives for an answer.

A question whose schema has a broken reference could never be answered, so it is refused when it is asked.
"""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from orchestrator.errors import InvalidInput, short_repr


def check_references(schema: dict[str, Any]) -> None:
    """Raises `InvalidInput` unless each `$ref` of a valid schema leads to a schema in the same document."""
    # These libraries are slow to import, and only questions need them.
    from jsonschema import Draft202012Validator, SchemaError
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    # For each schema, by its identity: the schemas that apply to the very same value.
    applied: dict[int, list[int]] = {}
    pending = [(schema, Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema)), "")]
    while pending:
        node, resolver, reference = pending.pop()
        if isinstance(node, bool) or id(node) in applied:
            continue
        try:
            # A reference may point at a part of the document that has not been checked as a schema.
            if reference:
                Draft202012Validator.check_schema(node)
            applied[id(node)] = [id(each) for each in _applied_in_place(node)]
            for reference in (node[key] for key in ("$ref", "$dynamicRef") if key in node):
                target = resolver.lookup(reference)
                applied[id(node)].append(id(target.contents))
                pending.insert(0, (target.contents, target.resolver, reference or "#"))
            for inner in map(DRAFT202012.create_resource, DRAFT202012.subresources_of(node)):
                pending.append((inner.contents, resolver.in_subresource(inner), ""))
        # The library lets the last three through for a malformed address or pointer.
        except (Unresolvable, SchemaError, ValueError, TypeError, AttributeError):
            raise InvalidInput(
                f"The $ref {short_repr(reference)} in the answer's schema leads nowhere. It must point at a "
                'schema in the same document, as "#/$defs/name" does.'
            ) from None
    try:
        TopologicalSorter(applied).prepare()
    except CycleError:
        raise InvalidInput("A $ref in the answer's schema leads nowhere, but only back to itself.") from None


def _applied_in_place(node: dict[str, Any]) -> Iterator[Any]:
    yield from (node[key] for key in ("not", "if", "then", "else") if key in node)
    for key in ("allOf", "anyOf", "oneOf"):
        yield from node.get(key, ())
    yield from node.get("dependentSchemas", {}).values()
