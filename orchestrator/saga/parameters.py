"""This module checks, encodes and decodes the arguments of a user's function, by its parameters' types."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any

from orchestrator.errors import DefinitionError, InvalidInput
from orchestrator.saga import user_functions
from orchestrator.saga.annotations import signature_of
from orchestrator.saga.codec import Codec, codec_of

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Parameters:
    """`Parameters` describes what a function takes after its first `skip` parameters, such as `ctx`.

    Arguments are stored by name. So a deploy may reorder the parameters, or add one that has a default.
    `what` names the function in errors.
    """

    def __init__(self, fn: Callable[..., Any], skip: int, what: str) -> None:
        self._fn, self._what = fn, what
        own = list(signature_of(fn).parameters.values())
        # A `*args` may stand for the skipped parameters too.
        skipped = [each for each in own[:skip] if each.kind != Parameter.VAR_POSITIONAL]
        self.signature = Signature(own[len(skipped) :])
        self.names = list(self.signature.parameters)
        self._are_plain = all(each.kind == Parameter.POSITIONAL_OR_KEYWORD for each in own[len(skipped) :])
        self._scope = user_functions.scope_of(fn)
        self._codecs: dict[str, Codec] | None = None

    def codecs(self, *, imports: bool = True) -> dict[str, Codec]:
        """Returns the codec of each parameter, by name. Raises `DefinitionError` if a type cannot be stored."""
        if self._codecs is None:
            names = self._scope.names()
            self._codecs = {
                name: codec_of(
                    self.type_of(name, imports=imports), self._describe(name), names, imports=imports
                )
                for name in self.names
            }
            self._scope.close()
        return self._codecs

    def local_names(self) -> dict[str, Any]:
        """Returns the local names that the parameters' annotations may use."""
        return self._scope.names()

    def close(self) -> None:
        """Stops following the local variables of the code that has declared the function."""
        self._scope.close()

    def type_of(self, name: str, *, imports: bool = True) -> Any:
        """Returns the annotated type of what a parameter receives, which for `*args` is a list."""
        parameter = self.signature.parameters[name]
        annotation = Any if parameter.annotation is Parameter.empty else parameter.annotation
        try:
            hint = user_functions.resolve(annotation, self._fn, self._scope.names(), imports=imports)
        except user_functions.UNRESOLVED as error:
            raise DefinitionError(
                f"{self._describe(name)} is annotated as {annotation!r}, but {error}. "
                "The type must exist at run time, because arguments are decoded by it."
            ) from None
        if parameter.kind == Parameter.VAR_POSITIONAL:
            return list[hint]  # type: ignore[valid-type]
        return dict[str, hint] if parameter.kind == Parameter.VAR_KEYWORD else hint  # type: ignore[valid-type]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments of a call by name, without defaults. Raises if they do not fit."""
        if self._are_plain and not kwargs and len(args) == len(self.names):
            return dict(zip(self.names, args, strict=True))
        try:
            given = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidInput(f"{self._what} takes {self.signature} after ctx: {error}.") from None
        kinds = self.signature.parameters
        return {
            name: list(value) if kinds[name].kind == Parameter.VAR_POSITIONAL else value
            for name, value in given.items()
        }

    def encode(self, given: Mapping[str, Any], max_bytes: int) -> dict[str, Any]:
        """Validates the arguments that `bind` has returned, and returns each as JSON."""
        codecs = self.codecs()
        return {
            name: codecs[name].store(value, self._describe(name), max_bytes, "max_result_bytes")
            for name, value in given.items()
        }

    def are_same(self, given: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
        """Returns whether the arguments that `bind` has returned mean the same as some stored ones."""
        codecs = self.codecs()
        return given.keys() == stored.keys() and all(
            codecs[name].is_same_input(value, stored[name]) for name, value in given.items()
        )

    def decode(self, stored: Mapping[str, Any]) -> Arguments:
        """Returns the positional and keyword arguments for stored ones, with the defaults filled in."""
        codecs = self.codecs()
        if unknown := stored.keys() - codecs.keys():
            raise InvalidInput(f"{self._what} was called with {min(unknown)!r}, which it no longer takes.")
        values = {
            name: codecs[name].decode(stored[name], self._describe(name)) for name in codecs if name in stored
        }
        if self._are_plain and len(values) == len(codecs):
            return list(values.values()), {}
        bound = self.signature.bind_partial()
        bound.arguments.update(values)
        bound.apply_defaults()
        if missing := codecs.keys() - bound.arguments.keys():
            raise InvalidInput(f"{self._what} was called without {min(missing)!r}. Give that a default.")
        return bound.args, bound.kwargs

    def are_taken_by(self, other: Callable[..., Any], skip: int) -> bool:
        """Returns whether another function can be called with `skip` arguments and then with these."""
        own = self.signature.parameters.values()
        count = sum(each.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD) for each in own)
        keywords = {each.name: None for each in own if each.kind == Parameter.KEYWORD_ONLY}
        try:
            signature_of(other).bind(*[None] * (skip + count), **keywords)
        except (TypeError, ValueError):
            return False
        return True

    def _describe(self, name: str) -> str:
        return f"The argument {name!r} of {self._what[0].lower()}{self._what[1:]}"
