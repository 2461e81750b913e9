"""Reads what a user's callable is: its name, whether it is async, and its annotations."""

import collections.abc
import inspect
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from orchestrator.errors import DefinitionError, shown
from orchestrator.saga.annotations import Scope, evaluate, signature_of


def name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def refuse_generator(fn: Callable[..., Any], what: str) -> None:
    """A decorator may consume the generator that it wraps, so only the outermost function counts."""
    while isinstance(fn, partial):
        fn = fn.func
    for each in (fn, type(fn).__call__):
        maker = getattr(getattr(each, "__code__", None), "co_qualname", None)
        if (
            inspect.isgeneratorfunction(each)
            or inspect.isasyncgenfunction(each)
            or maker in _CONTEXT_MANAGERS
        ):
            raise DefinitionError(
                f"{what} is a generator, so a call would not run it. Take the `yield` out of {name_of(fn)}."
            )


def scope_of(fn: Callable[..., Any]) -> Scope:
    """What the annotations of `fn` may name: its class's names, type parameters, closure and outer locals."""
    own = _defined(fn)
    qualname = getattr(own, "__qualname__", "")
    owner = getattr(own, "__globals__", {}).get(qualname.partition(".")[0])
    if not isinstance(owner, type):
        owner = getattr(own, "__self__", fn)
    names = {
        name: each
        for base in reversed((owner if isinstance(owner, type) else type(owner)).__mro__)
        for name, each in (*vars(base).items(), (base.__name__, base))
        if isinstance(each, type) and base.__module__ != "builtins"
    }
    for generic in (owner, own):
        names |= {each.__name__: each for each in getattr(generic, "__type_params__", ())}
    if cells := getattr(own, "__closure__", None):
        for name, cell in zip(own.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):
                names[name] = cell.cell_contents
    return Scope(qualname, names)


def annotations(fn: object, parameters: tuple[str, ...], what: str) -> tuple[Any, Any]:
    """The annotations of the last of `parameters` and of the result, as written. Missing ones are `Any`."""
    if not callable(fn):
        raise DefinitionError(f"{what} must be a callable, not {shown(fn)}. Options go by keyword.")
    try:
        signature = signature_of(fn)
    except ValueError:
        return Any, Any
    returns = fn if isinstance(fn, type) else signature.return_annotation
    try:
        bound = list(signature.bind(*parameters).arguments)
    except TypeError as error:
        if not _is_wrapped_to_take(fn, parameters):
            raise DefinitionError(
                f"{what} is called as fn({', '.join(parameters)}), but takes {signature} ({error})."
            ) from None
        bound = []
    found = signature.parameters[bound[-1]].annotation if bound else Any, returns
    parameter, result = (Any if each is inspect.Signature.empty else each for each in found)
    return parameter, result


def resolve(annotation: Any, fn: Callable[..., Any], names: Mapping[str, Any], *, imports: bool) -> Any:
    """Evaluate one annotation alone, since the others may name what only a type checker can import."""
    hint = evaluate(annotation, getattr(_defined(fn), "__globals__", {}), names, imports=imports)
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


def _is_wrapped_to_take(fn: Callable[..., Any], parameters: tuple[str, ...]) -> bool:
    """A decorator may supply arguments, such as a session, to the function whose signature it shows."""
    try:
        signature_of(fn, follow_wrapped=False).bind(*parameters)
    except (TypeError, ValueError):
        return False
    return True


def _defined(fn: Callable[..., Any]) -> Any:
    """The function that a user wrote, behind partials, decorators and callable objects."""
    while isinstance(fn := inspect.unwrap(fn), partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) else inspect.unwrap(type(fn).__call__)


_CONTEXT_MANAGERS = "contextmanager.<locals>.helper", "asynccontextmanager.<locals>.helper"
