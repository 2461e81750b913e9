"""This module checks, encodes and decodes the arguments of a user's function, by its parameters' types."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, Optional

from orchestrator.errors import DefinitionError, InvalidInput
from orchestrator.saga import codec_metadata, type_conflicts, user_functions
from orchestrator.saga.annotations import signature_of
from orchestrator.saga.codec import Codec, codec_of

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

_POSITIONAL = {Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD}
_VARIADIC = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}


class Parameters:
    """`Parameters` describes what a function takes after its first `skip` parameters, such as `ctx`.

    Arguments are stored by name. So a deploy may reorder the parameters, or add one that has a default.
    `what` names the function in errors.
    """

    def __init__(self, fn: Callable[..., Any], skip: int, what: str) -> None:
        self._fn, self._what = fn, what
        own = _parameters_of(fn)
        # A `*args` may stand for the skipped parameters too.
        self._skipped = [each for each in own[:skip] if each.kind in _POSITIONAL]
        self.signature = Signature(own[len(self._skipped) :])
        self.names = list(self.signature.parameters)
        self._are_plain = all(
            each.kind == Parameter.POSITIONAL_OR_KEYWORD for each in self.signature.parameters.values()
        )
        self._scope = user_functions.scope_of(fn)
        self._codecs: dict[str, Codec] = {}
        # A decorator may supply these arguments, such as a database session, so `decode` passes no default.
        self._optional = {each.name for each in own if each.default is not each.empty and _is_wrapped(fn)}

    def require_ctx_first(self) -> None:
        """Raises if the function's first parameter is clearly not meant for `ctx`."""
        if not self._skipped:
            return
        first, hint = self._skipped[0].name, self.skipped_type(0)
        if first in ("self", "cls") and not type_conflicts.is_context(hint):
            raise DefinitionError(
                f"{self._what} is a method, but a worker has no object to call it on. Declare a function, "
                "which can reach your objects through ctx.deps, or pass the method of an existing object."
            )
        later = [*self._skipped[1:], *self.signature.parameters.values()]
        if first != "ctx" and (type_conflicts.is_data(hint) or any(each.name == "ctx" for each in later)):
            raise DefinitionError(f"{self._what} takes {first!r} first, but its first parameter must be ctx.")

    def skipped_type(self, index: int) -> Any:
        """Returns the annotated type of a skipped parameter, or `Any` if it has none that is known yet."""
        return self._known_type(self._skipped[index]) if index < len(self._skipped) else Any

    def ctx_type(self, *, imports: bool) -> Any:
        """Returns the annotated type of `ctx`, or `Any` if it has none that exists at run time.

        Without `imports`, raises `DefinitionError` instead, since the type may be declared further down.
        """
        if not self._skipped or (annotation := self._skipped[0].annotation) is Parameter.empty:
            return Any
        try:
            return user_functions.resolve(annotation, self._fn, self._scope.names(), imports=imports)
        except user_functions.UNRESOLVED as error:
            if imports:
                return Any
            raise DefinitionError(f"The type of ctx in {self._what} is not known yet.") from error

    def compile(self, *, imports: bool = True) -> None:
        """Builds the parameters' codecs. Raises `DefinitionError` if a needed argument cannot be stored.

        A parameter with a default may have any type, such as that of a client, as long as no call passes it.
        """
        is_complete = True
        for name, parameter in self.signature.parameters.items():
            try:
                self._codec(name, imports=imports)
            except DefinitionError:
                if parameter.default is parameter.empty:
                    raise
                is_complete = imports
        if is_complete:
            self._scope.close()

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
        # `note: str = None` is common, and its default is a value that a caller may pass on.
        if parameter.default is None and not user_functions.allows_none(hint):
            return Optional[hint]  # noqa: UP045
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
        encoded = {}
        for name, value in given.items():
            codec, what = self._codec(name), self._describe(name)
            encoded[name] = codec.store(value, what, max_bytes, "max_result_bytes")
            if codec.classes and (marked := codec_metadata.with_changes_set(value)) is not value:
                encoded[name] = codec.store(marked, what, max_bytes, "max_result_bytes")
        return encoded

    def are_same(self, given: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
        """Returns whether the arguments that `bind` has returned mean the same as some stored ones."""
        return given.keys() == stored.keys() and all(
            self._codec(name).is_same_input(codec_metadata.with_changes_set(value), stored[name])
            for name, value in given.items()
        )

    def decode(self, stored: Mapping[str, Any]) -> Arguments:
        """Returns the positional and keyword arguments for stored ones, with the defaults filled in."""
        if unknown := stored.keys() - self.signature.parameters.keys():
            raise InvalidInput(f"{self._what} was called with {min(unknown)!r}, which it no longer takes.")
        values = {
            name: self._codec(name).decode(stored[name], self._describe(name))
            for name in self.names
            if name in stored
        }
        if self._are_plain and len(values) == len(self.names):
            return list(values.values()), {}
        bound = self.signature.bind_partial()
        bound.arguments.update(values)
        bound.apply_defaults()
        if missing := {*self.names} - bound.arguments.keys():
            raise InvalidInput(f"{self._what} was called without {min(missing)!r}. Give that a default.")
        for name, parameter in reversed([*self.signature.parameters.items()]):
            if name in self._optional and name not in values:
                del bound.arguments[name]
            elif parameter.kind not in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
                break
        return bound.args, bound.kwargs

    def are_passed_to(self, other: Callable[..., Any], first: tuple[str, ...], what: str) -> bool:
        """Returns whether another function, such as a compensation, takes these arguments after `first`.

        Returns False if it takes only `first`, and raises if it can be called in neither way.
        """
        user_functions.annotations(other, first, what, more=True)
        theirs = Parameters(other, len(first), what)
        # A decorator may supply further arguments, such as a database session.
        if self._fit(other, len(first)) or (
            _is_wrapped(other) and self.names and theirs.names[: len(self.names)] == self.names
        ):
            self._require_agreement(theirs, what)
            self._optional -= theirs._needed_of(self) if _is_wrapped(other) else {*self.names}
            return True
        try:
            user_functions.annotations(other, first, what)
            if not any(
                each.name in self.names and each.default is each.empty
                for each in theirs.signature.parameters.values()
            ):
                return False
        except DefinitionError:
            pass
        own = ", ".join([*first, *(_bare(each) for each in self.signature.parameters.values())])
        raise DefinitionError(
            f"{what} is called as fn({own}), but takes {signature_of(other)}."
            + (f" It may also take only ({', '.join(first)})." if self.names else "")
        )

    def _fit(self, other: Callable[..., Any], skip: int) -> bool:
        """Returns whether another function can be called with `skip` arguments and then with any of these."""
        own, theirs = self.signature.parameters.values(), _parameters_of(other)
        if ({each.kind for each in own} & _VARIADIC) - {each.kind for each in theirs}:
            return False
        count = sum(each.kind in _POSITIONAL for each in own)
        keywords = {each.name: None for each in own if each.kind == Parameter.KEYWORD_ONLY}
        try:
            Signature(theirs).bind(*[None] * (skip + count), **keywords)
        except TypeError:
            return False
        return True

    def _require_agreement(self, theirs: "Parameters", what: str) -> None:
        """Raises if another function would get one of these arguments in a parameter meant for another."""
        for mine, their in zip(self._positional(), theirs._positional(), strict=False):
            if their.name != mine.name and their.name in self.names:
                raise DefinitionError(
                    f"{what} would get the argument {mine.name!r} as {their.name!r}. Give it the arguments "
                    f"in the step's order: {', '.join(self.names)}."
                )
            type_conflicts.require_fit(
                self._known_type(mine), theirs._known_type(their), what, f"the argument {mine.name!r}"
            )

    def _needed_of(self, source: "Parameters") -> set[str]:
        """Returns the names of those arguments of `source` for which this function has no default."""
        pairs = [*zip(source._positional(), self._positional(), strict=False)]
        pairs += [
            (each, self.signature.parameters[name])
            for name, each in source.signature.parameters.items()
            if each.kind == Parameter.KEYWORD_ONLY and name in self.names
        ]
        return {given.name for given, own in pairs if own.default is own.empty}

    def _positional(self) -> list[Parameter]:
        return [each for each in self.signature.parameters.values() if each.kind in _POSITIONAL]

    def _known_type(self, parameter: Parameter) -> Any:
        if parameter.annotation is Parameter.empty:
            return Any
        try:
            return user_functions.resolve(parameter.annotation, self._fn, self._scope.names(), imports=False)
        except user_functions.UNRESOLVED:
            return Any

    def _codec(self, name: str, *, imports: bool = True) -> Codec:
        if name not in self._codecs:
            hint = self.type_of(name, imports=imports)
            self._codecs[name] = codec_of(hint, self._describe(name), self._scope.names(), imports=imports)
        return self._codecs[name]

    def _describe(self, name: str) -> str:
        return f"The argument {name!r} of {self._what[0].lower()}{self._what[1:]}"


def _parameters_of(fn: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(signature_of(fn).parameters.values())
    except ValueError:
        # Some built-in functions have no signature.
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


def _is_wrapped(fn: Callable[..., Any]) -> bool:
    return hasattr(fn, "__wrapped__")


def _bare(parameter: Parameter) -> str:
    """Returns a parameter as it appears in a call that passes it."""
    if parameter.kind == Parameter.KEYWORD_ONLY:
        return f"{parameter.name}=..."
    return str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
