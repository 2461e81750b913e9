"""A user's function, with its annotations."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from copy import copy
from typing import Annotated, Any, get_args, get_origin

from orchestrator.errors import DefinitionError
from orchestrator.saga import callables
from orchestrator.saga.codec import Codec, codec_of


class Function:
    def __init__(self, call: Callable[..., Any], parameters: tuple[str, ...], what: str) -> None:
        self._last, self._returns = callables.annotations(call, parameters, what)
        self.call = call
        self.what = what
        self.is_async = callables.is_async(call)
        self._names = callables.enclosing_names(call) if (self._last, self._returns) != (Any, Any) else {}
        self._codec: Codec | None = None

    def known_as(self, what: str) -> "Function":
        renamed = copy(self)
        renamed.what, renamed._codec = what, None
        return renamed

    def last_parameter(self) -> Any:
        try:
            return callables.resolve(self._last, self.call, self._names)
        except NameError:
            return Any

    def returns(self) -> Any:
        try:
            return callables.resolve(self._returns, self.call, self._names)
        except NameError as error:
            raise DefinitionError(
                f"{self.what} is annotated to return {self._returns!r}, but {error}. "
                "The type must exist at run time, because results are decoded by it."
            ) from None

    def codec(self) -> Codec:
        if self._codec is None:
            self._codec = codec_of(self.returns(), f"{self.what} has a result that")
        return self._codec


class Preparation(Function):
    """A step's `when`, `each`, `key` and `affinity`, which one task calls in that order."""

    PARTS = "when", "each", "key", "affinity"

    def __init__(self, step: str, options: Mapping[str, Any]) -> None:
        self.when, self.each, self.key, self.affinity = parts = [
            None
            if options.get(part) is None
            else Function(options[part], ("ctx",), f"{part}= of step {step!r}")
            for part in self.PARTS
        ]
        super().__init__(next(filter(None, parts)).call, ("ctx",), f"The preparation of step {step!r}")

    def item_codec(self) -> Codec:
        if self._codec is None:
            hint = Any if self.each is None else _item_type(self.each.returns())
            self._codec = codec_of(hint, f"{self.what} gives items that")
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
