"""This module inspects the names, signatures and types of the functions that users give a saga."""

import collections.abc
import inspect
import types
from collections.abc import AsyncIterable, Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import partial
from types import GenericAlias
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from orchestrator.errors import DefinitionError, short_repr
from orchestrator.saga.annotations import Namespace, evaluate, signature_of
from orchestrator.saga.codec import Codec, codec_of

_CONTEXT_MANAGERS = "contextmanager.<locals>.helper", "asynccontextmanager.<locals>.helper"
UNRESOLVED = NameError, AttributeError, TypeError, SyntaxError


def name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def is_async(fn: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def refuse_generator(fn: Callable[..., Any], what: str) -> None:
    """Raises if calling `fn` would only create a generator or a context manager, and run none of its code.

    Only the outermost function is checked, because a decorator may consume the generator that it wraps.
    """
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


def scope_of(fn: Callable[..., Any]) -> Namespace:
    """Returns the local names that a function's annotations may use.

    They come from its class, its type parameters, its closure, and the functions in which it was defined.
    """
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
    return Namespace(qualname, names)


def annotations(fn: object, parameters: tuple[str, ...], what: str, *, more: bool = False) -> tuple[Any, Any]:
    """Checks that `fn` can be called with `parameters`, and returns two of its type annotations.

    They are those of the last of these parameters and of the result. They are not evaluated, and a missing
    annotation is returned as `Any`. With `more`, the function may have further parameters.
    """
    if not callable(fn):
        raise DefinitionError(f"{what} must be a callable, not {short_repr(fn)}. Options go by keyword.")
    try:
        signature = signature_of(fn)
    except ValueError:
        return Any, Any
    returns = fn if isinstance(fn, type) else signature.return_annotation
    try:
        bound = list((signature.bind_partial if more else signature.bind)(*parameters).arguments)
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
    """Evaluates one type annotation of the function `fn`.

    The other annotations are left alone, since they may use names that exist only for a type checker.
    """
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
    """Returns whether the wrapper that a decorator put around `fn` can be called with `parameters`.

    The decorator may supply the function's other arguments, such as a database session.
    """
    try:
        signature_of(fn, follow_wrapped=False).bind(*parameters)
    except (TypeError, ValueError):
        return False
    return True


def _defined(fn: Callable[..., Any]) -> Any:
    """Returns the function that the user wrote, from inside any partials, decorators and callable objects."""
    while isinstance(fn := inspect.unwrap(fn), partial):
        fn = fn.func
    return fn if inspect.isroutine(fn) else inspect.unwrap(type(fn).__call__)


class Function:
    """A `Function` wraps one of a user's functions, such as a step, and gives the JSON codec for its results.

    `what` names the function in errors. A generator function is refused unless `may_yield` is true. With
    `more`, the function may have further parameters after `parameters`.
    """

    def __init__(
        self,
        call: Callable[..., Any],
        parameters: tuple[str, ...],
        what: str,
        *,
        may_yield: bool = False,
        more: bool = False,
    ) -> None:
        self._last, self._returns = annotations(call, parameters, what, more=more)
        if not may_yield:
            refuse_generator(call, what)
        self.call = call
        self.what = what
        self.is_async = is_async(call)
        self._scope = scope_of(call) if (self._last, self._returns) != (Any, Any) else Namespace()
        if self._returns in (Any, None, "None"):
            self._scope.close()
        self._codec: Codec | None = None

    def known_as(self, what: str) -> "Function":
        """Returns a copy of this function wrapper that has another name, `what`, in error messages."""
        renamed = copy(self)
        renamed.what, renamed._codec = what, None
        return renamed

    def last_parameter(self) -> Any:
        """Returns the annotated type of the last argument that the engine passes to the user's function.

        Returns `Any` if the annotation cannot be resolved.
        """
        try:
            return resolve(self._last, self.call, self._scope.names(), imports=False)
        except UNRESOLVED:
            return Any

    def known_result(self) -> Any:
        """Returns the function's annotated return type, or `Any` if that cannot be resolved yet."""
        try:
            return self.returns(imports=False)
        except DefinitionError:
            return Any

    def returns(self, *, imports: bool = True) -> Any:
        """Returns the function's annotated return type.

        With `imports`, it runs any import under `if TYPE_CHECKING:` that the annotation needs.
        """
        try:
            return resolve(self._returns, self.call, self._scope.names(), imports=imports)
        except UNRESOLVED as error:
            raise DefinitionError(
                f"{self.what} is annotated to return {self._returns!r}, but {error}. "
                "The type must exist at run time, because results are decoded by it."
            ) from None

    def codec(self, *, imports: bool = True) -> Codec:
        if self._codec is None:
            hint = self.returns(imports=imports)
            # Store such a result as a list. A decorator may have turned a generator into one.
            if get_origin(hint) in (Collection, Iterator, Generator):
                hint = GenericAlias(list, _item_type(hint))
            self._codec = self._codec_of(hint, "has a result that", imports)
        return self._codec

    def _codec_of(self, hint: Any, role: str, imports: bool) -> Codec:
        codec = codec_of(hint, f"{self.what} {role}", self._scope.names(), imports=imports)
        self._scope.close()
        return codec


class Preparation(Function):
    """A `Preparation` holds the user's functions that a separate task calls, in order, before a step starts.

    They say whether the step runs (`when`), which items it fans out over (`each`), its fairness key (`key`),
    and which worker should get it (`affinity`) or must get it (`pin`).
    """

    PARTS = "when", "each", "key", "affinity", "pin"

    def __init__(self, step: str, options: Mapping[str, Any]) -> None:
        self.when, self.each, self.key, self.affinity, self.pin = parts = [
            None
            if not is_given(options, part)
            else Function(options[part], ("ctx",), f"{part}= of step {step!r}", may_yield=part == "each")
            for part in self.PARTS
        ]
        what = f"The preparation of step {step!r}"
        super().__init__(next(filter(None, parts)).call, ("ctx",), what, may_yield=True)
        self._scope = self.each._scope if self.each else Namespace()

    def item_codec(self, *, imports: bool = True) -> Codec:
        if self._codec is None:
            hint = Any if self.each is None else _item_type(self.each.returns(imports=imports))
            self._codec = self._codec_of(hint, "gives items that", imports)
        return self._codec


def is_given(options: Mapping[str, Any], part: str) -> bool:
    """Returns whether a step's options have a function for this part of its preparation."""
    # A pin may also be a worker's name.
    return callable(options.get(part)) if part == "pin" else options.get(part) is not None


def _item_type(hint: Any) -> Any:
    """Returns the type of the items of an iterable type, or `Any` if the type does not say."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _item_type(arguments[0])
    if hasattr(hint, "__value__"):
        return _item_type(hint.__value__)
    if not (isinstance(origin, type) and issubclass(origin, Iterable | AsyncIterable) and arguments):
        return Any
    if origin is tuple and not {*arguments[1:]} <= {arguments[0], ...}:
        return Any
    # Iterating over a mapping gives its keys, which is the first argument. `items()` gives pairs.
    return tuple[arguments] if origin.__name__ == "ItemsView" else arguments[0]  # type: ignore[valid-type]
