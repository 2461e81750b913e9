"""Reads what a user's callable is: its name, whether it is async, and its annotations."""

import collections.abc
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from orchestrator.errors import DefinitionError


def name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def callers_locals() -> dict[str, Any]:
    """The local names where a saga is being declared, which annotations written as text may use."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("orchestrator."):
        frame = frame.f_back
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def annotations(fn: object, parameters: tuple[str, ...], what: str) -> tuple[Any, Any]:
    """The annotations of the last of `parameters` and of the result, as written. Missing ones are `Any`."""
    if not callable(fn):
        raise DefinitionError(f"{what} must be a callable, not {fn!r}. Options go by keyword.")
    try:
        signature = inspect.signature(fn, **_UNEVALUATED)
    except ValueError:
        return Any, Any
    try:
        *_, last = signature.bind(*parameters).arguments
    except TypeError as error:
        raise DefinitionError(
            f"{what} is called as fn({', '.join(parameters)}), but takes {signature} ({error})."
        ) from None
    found = signature.parameters[last].annotation, signature.return_annotation
    parameter, result = (Any if each is inspect.Signature.empty else each for each in found)
    return parameter, result


def resolve(annotation: Any, fn: Callable[..., Any], names: Mapping[str, Any]) -> Any:
    """Evaluate one annotation alone, since the others may name what only a type checker imports."""
    while isinstance(fn, partial):
        fn = fn.func
    fn = inspect.unwrap(fn)
    scope = getattr(fn, "__globals__", None) or getattr(inspect.getmodule(fn), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    hint = get_type_hints(holder, scope, names, include_extras=True)["it"]
    if get_origin(hint) in (collections.abc.Awaitable, collections.abc.Coroutine):
        return (get_args(hint) or (Any,))[-1]
    return Any if getattr(hint, "__name__", None) in ("NoReturn", "Never") else hint


def allows_none(hint: Any) -> bool:
    if hint in (Any, object, None, type(None)) or isinstance(hint, TypeVar):
        return True
    origin = get_origin(hint)
    if origin is Annotated:
        return allows_none(get_args(hint)[0])
    if origin in (Union, types.UnionType, Literal):
        return any(allows_none(each) for each in get_args(hint))
    return hasattr(hint, "__value__") and allows_none(hint.__value__)


_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED["annotation_format"] = Format.FORWARDREF
