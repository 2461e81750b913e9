"""A user's function, with its annotations."""

from collections.abc import AsyncIterable, Callable, Collection, Generator, Iterable, Iterator, Mapping
from copy import copy
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

from orchestrator.errors import DefinitionError
from orchestrator.saga import callables
from orchestrator.saga.annotations import Scope
from orchestrator.saga.codec import Codec, codec_of

_UNRESOLVED = NameError, AttributeError, TypeError, SyntaxError


class Function:
    """Only with `may_yield` can it be a generator function."""

    def __init__(
        self, call: Callable[..., Any], parameters: tuple[str, ...], what: str, *, may_yield: bool = False
    ) -> None:
        self._last, self._returns = callables.annotations(call, parameters, what)
        if not may_yield:
            callables.refuse_generator(call, what)
        self.call = call
        self.what = what
        self.is_async = callables.is_async(call)
        self._scope = callables.scope_of(call) if (self._last, self._returns) != (Any, Any) else Scope()
        if self._returns in (Any, None, "None"):
            self._scope.close()
        self._codec: Codec | None = None

    def known_as(self, what: str) -> "Function":
        renamed = copy(self)
        renamed.what, renamed._codec = what, None
        return renamed

    def last_parameter(self) -> Any:
        try:
            return callables.resolve(self._last, self.call, self._scope.names(), imports=False)
        except _UNRESOLVED:
            return Any

    def returns(self, *, imports: bool = True) -> Any:
        """With `imports`, what its module imports under `TYPE_CHECKING` is imported if it is needed."""
        try:
            return callables.resolve(self._returns, self.call, self._scope.names(), imports=imports)
        except _UNRESOLVED as error:
            raise DefinitionError(
                f"{self.what} is annotated to return {self._returns!r}, but {error}. "
                "The type must exist at run time, because results are decoded by it."
            ) from None

    def codec(self, *, imports: bool = True) -> Codec:
        if self._codec is None:
            hint = self.returns(imports=imports)
            # What is stored is a list, such as a decorator makes of a generator.
            if get_origin(hint) in (Collection, Iterator, Generator):
                hint = GenericAlias(list, _item_type(hint))
            self._codec = self._codec_of(hint, "has a result that", imports)
        return self._codec

    def _codec_of(self, hint: Any, role: str, imports: bool) -> Codec:
        codec = codec_of(hint, f"{self.what} {role}", self._scope.names(), imports=imports)
        self._scope.close()
        return codec


class Preparation(Function):
    """A step's `when`, `each`, `key` and `affinity`, which one task calls in that order."""

    PARTS = "when", "each", "key", "affinity"

    def __init__(self, step: str, options: Mapping[str, Any]) -> None:
        self.when, self.each, self.key, self.affinity = parts = [
            None
            if options.get(part) is None
            else Function(options[part], ("ctx",), f"{part}= of step {step!r}", may_yield=part == "each")
            for part in self.PARTS
        ]
        what = f"The preparation of step {step!r}"
        super().__init__(next(filter(None, parts)).call, ("ctx",), what, may_yield=True)
        self._scope = self.each._scope if self.each else Scope()

    def item_codec(self, *, imports: bool = True) -> Codec:
        if self._codec is None:
            hint = Any if self.each is None else _item_type(self.each.returns(imports=imports))
            self._codec = self._codec_of(hint, "gives items that", imports)
        return self._codec


def _item_type(hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _item_type(arguments[0])
    if hasattr(hint, "__value__"):
        return _item_type(hint.__value__)
    if not (isinstance(origin, type) and issubclass(origin, Iterable | AsyncIterable) and arguments):
        return Any
    if origin is tuple and not {*arguments[1:]} <= {arguments[0], ...}:
        return Any
    # Of a mapping, that is its keys, which is what iterating gives; but `items()` gives pairs.
    return tuple[arguments] if origin.__name__ == "ItemsView" else arguments[0]  # type: ignore[valid-type]
