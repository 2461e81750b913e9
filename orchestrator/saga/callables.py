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


def enclosing_names(fn: Callable[..., Any]) -> dict[str, Any]:
    """The locals of the running functions that `fn` was defined in, which its annotations may name."""
    own = _defined(fn)
    qualname = getattr(own, "__qualname__", "")
    names: dict[str, Any] = {}
    frame = inspect.currentframe() if "<locals>" in qualname else None
    while frame is not None:
        if qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names


def annotations(fn: object, parameters: tuple[str, ...], what: str) -> tuple[Any, Any]:
    """The annotations of the last of `parameters` and of the result, as written. Missing ones are `Any`."""
    if not callable(fn):
        raise DefinitionError(f"{what} must be a callable, not {fn!r}. Options go by keyword.")
    try:
        signature = inspect.signature(fn, **_UNEVALUATED)
    except ValueError:
        return Any, Any
    try:
        bound = list(signature.bind(*parameters).arguments)
    except TypeError as error:
        raise DefinitionError(
            f"{what} is called as fn({', '.join(parameters)}), but takes {signature} ({error})."
        ) from None
    found = signature.parameters[bound[-1]].annotation if bound else Any, signature.return_annotation
    parameter, result = (Any if each is inspect.Signature.empty else each for each in found)
    return parameter, result


def resolve(annotation: Any, fn: Callable[..., Any], names: Mapping[str, Any]) -> Any:
    """Evaluate one annotation alone, since the others may name what only a type checker imports."""
    scope = getattr(_defined(fn), "__globals__", {})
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


def _defined(fn: Callable[..., Any]) -> Any:
    """The function that a user wrote, behind partials, decorators and callable objects."""
    while isinstance(fn := inspect.unwrap(fn), partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) else inspect.unwrap(type(fn).__call__)


_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED["annotation_format"] = Format.FORWARDREF
