"""This module finds annotations that contradict each other, in programs that no type checker has seen."""

import sys
from numbers import Number
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from typing_extensions import is_protocol, is_typeddict

from orchestrator.errors import DefinitionError


def cannot_be(given: Any, wanted: Any) -> bool:
    """Returns whether it is certain that no value of the type `given` is of the type `wanted`."""
    return all(_are_unrelated(one, other) for one in _members(given) for other in _members(wanted))


def require_fit(given: Any, wanted: Any, what: str, role: str, advice: str = "") -> None:
    """Raises if the function `what` gets `role`, which is a `given`, in a parameter annotated as `wanted`."""
    if cannot_be(given, wanted):
        raise DefinitionError(
            f"{what} gets {role} as {name_of(given)}, but that parameter is annotated as {name_of(wanted)}."
            + (advice and f" {advice}")
        )


def is_context(hint: Any) -> bool:
    # This layer cannot import `Context`, but whoever has annotated a parameter with it has.
    module = sys.modules.get("orchestrator.worker.context.protocol")
    return module is not None and (get_origin(hint) or hint) is module.Context


def input_of(ctx_hint: Any) -> Any:
    """Returns `Order` for the annotation `Context[Order]`, and `Any` if the annotation names no input."""
    return get_args(ctx_hint)[0] if is_context(ctx_hint) and get_args(ctx_hint) else Any


def is_data(hint: Any) -> bool:
    """Returns whether a type is a model, a dataclass or a built-in value, and so not a type for `ctx`."""
    kinds = [kind for kind in _members(hint) if kind is not NoneType]
    return bool(kinds) and all(
        kind in (str, bytes, int, float, bool, list, dict, set, tuple)
        or hasattr(kind, "__pydantic_fields__")
        or hasattr(kind, "__dataclass_fields__")
        for kind in kinds
    )


def name_of(hint: Any) -> str:
    return "None" if hint is NoneType else hint.__name__ if isinstance(hint, type) else str(hint)


def _members(hint: Any) -> list[Any]:
    """Returns the alternatives of a type, each without its type arguments."""
    origin = get_origin(hint)
    if origin is Annotated:
        return _members(get_args(hint)[0])
    if origin in (Union, UnionType):
        return [member for each in get_args(hint) for member in _members(each)]
    kind = NoneType if hint is None else origin or hint
    return [dict if is_typeddict(kind) else kind]


def _are_unrelated(one: Any, other: Any) -> bool:
    if not all(isinstance(kind, type) and kind is not Any and not is_protocol(kind) for kind in (one, other)):
        return False
    if issubclass(one, Number) and issubclass(other, Number):
        return False
    return not (issubclass(one, other) or issubclass(other, one))
