"""This module resolves the type annotations of users' functions and classes.

It handles the cases that `typing.get_type_hints` does not: a type that is local to a function, one that is
defined further down, and one that is imported only under `TYPE_CHECKING`.
"""

import ast
import dataclasses
import inspect
import linecache
import sys
import typing
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar, get_args, get_origin

import typing_extensions
from pydantic import BaseModel, PydanticUserError, TypeAdapter

T = TypeVar("T")

# From Python 3.14 on, reading annotations evaluates them. With this format, an unknown name does not raise.
_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    _SIGNATURE_OPTIONS["annotation_format"] = typing_extensions.Format.FORWARDREF


class Namespace:
    """A `Namespace` holds the local names that a type annotation may use, in addition to its module's names.

    They are the local variables of the running functions in which a class or a function was defined.
    `subject` identifies that class or function, by its qualified name or by the `repr` of a type. The
    variables are read again at each use, since a class may be defined further down in the function.
    """

    def __init__(self, subject: str = "", names: Mapping[str, Any] | None = None) -> None:
        self._names = dict(names or {})
        self._frames: list[FrameType] = []
        frame = inspect.currentframe() if "<locals>" in subject else None
        while frame is not None:
            if f"{frame.f_code.co_qualname}.<locals>." in subject:
                self._frames.insert(0, frame)
            frame = frame.f_back

    def names(self) -> dict[str, Any]:
        return self._names | {name: value for frame in self._frames for name, value in frame.f_locals.items()}

    def close(self) -> None:
        """Copies the local variables as they are now, and drops the references to their stack frames.

        A reference to a frame would keep the frames of all its callers alive.
        """
        self._names, self._frames = self.names(), []


def signature_of(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Returns a function's signature, even if its annotations use names that are not defined."""
    return inspect.signature(fn, follow_wrapped=follow_wrapped, **_SIGNATURE_OPTIONS)


def evaluate(annotation: Any, module: dict[str, Any], names: Mapping[str, Any], *, imports: bool) -> Any:
    """Evaluates one type annotation, which may be written as text.

    With `imports`, it also runs any import under `if TYPE_CHECKING:` that the annotation needs.
    """
    holder, known = SimpleNamespace(__annotations__={"it": annotation}), dict(names)
    return _importing_missing_names(
        lambda: typing.get_type_hints(holder, module, known, include_extras=True)["it"],
        module if imports else None,
        known,
    )


def adapter_of(annotation: Any, names: Mapping[str, Any], *, imports: bool) -> TypeAdapter[Any]:
    """Returns pydantic's adapter for a type, or raises `NameError`, `TypeError` or `PydanticUserError`."""
    with suppress(NameError, PydanticUserError):
        return _built(annotation, {})
    known = Namespace(repr(annotation), names).names()
    _collect_field_names(annotation, known, set(), imports)
    return _built(annotation, known)


def _built(annotation: Any, names: dict[str, Any]) -> TypeAdapter[Any]:
    adapter = TypeAdapter(annotation)
    adapter.rebuild(raise_errors=True, _types_namespace=names)
    return adapter


def _collect_field_names(annotation: Any, names: dict[str, Any], seen: set[type], imports: bool) -> None:
    """Walks the classes within a type, and adds to `names` what their fields' annotations refer to.

    pydantic needs those names to resolve annotations that are written as text.
    """
    for argument in get_args(annotation):
        _collect_field_names(argument, names, seen, imports)
    kind = get_origin(annotation) or annotation
    if not isinstance(kind, type) or kind in seen:
        return
    seen.add(kind)
    is_model = issubclass(kind, BaseModel)
    if is_model and kind.__pydantic_complete__:  # type: ignore[attr-defined]
        return
    if not (is_model or dataclasses.is_dataclass(kind) or issubclass(kind, tuple | dict)):
        return
    names.setdefault(kind.__name__, kind)
    hints, needs_backport = {}, sys.version_info < (3, 12) and typing.is_typeddict(kind)
    for base in reversed(kind.__mro__):
        if base not in BaseModel.__mro__ and base.__module__ in sys.modules:
            module = vars(sys.modules[base.__module__])
            nested = {name: each for name, each in vars(base).items() if isinstance(each, type)}
            fields = typing_extensions.get_annotations(base, format=typing_extensions.Format.FORWARDREF)
            for name, written in fields.items():
                # Ignore a name that is still missing. If pydantic needs it, pydantic's own error will name
                # it.
                with suppress(TypeError), nullcontext() if needs_backport else suppress(NameError):
                    hints[name] = _importing_missing_names(
                        lambda: _field_type(written, module, names | nested),  # noqa: B023
                        module if imports else None,
                        names,
                    )
    for hint in hints.values():
        _collect_field_names(hint, names, seen, imports)
    if is_model:
        kind.model_rebuild(raise_errors=False, _types_namespace=names)  # type: ignore[attr-defined]
    elif needs_backport and len(hints) == len(kind.__annotations__):
        _backport_typed_dict(kind, hints)


def _field_type(written: Any, module: dict[str, Any], names: dict[str, Any]) -> Any:
    holder = type("Holder", (), {"__annotations__": {"it": written}})
    return typing.get_type_hints(holder, module, names, include_extras=True)["it"]


def _backport_typed_dict(kind: Any, hints: dict[str, Any]) -> None:
    """Makes pydantic accept a `typing.TypedDict` before Python 3.12.

    There pydantic takes only the `TypedDict` of typing_extensions, so it is given a copy of that kind.
    """
    marks: Any = typing.NotRequired, typing.Required
    fields = {
        name: hint if get_origin(hint) in marks else marks[name in kind.__required_keys__][hint]
        for name, hint in hints.items()
    }
    backport = typing_extensions.TypedDict(kind.__name__, fields)  # type: ignore[misc]
    kind.__get_pydantic_core_schema__ = staticmethod(lambda _, handler: handler.generate_schema(backport))


def _importing_missing_names(
    attempt: Callable[[], T], module: dict[str, Any] | None, names: dict[str, Any]
) -> T:
    """Calls `attempt`, and retries after each `NameError` with the missing name imported into `names`.

    Only the imports that `module` has under `if TYPE_CHECKING:` are used.
    """
    while True:
        try:
            return attempt()
        except NameError as error:
            name = error.name or ""
            if module is None or name in names or name not in (found := _import(name, module)):
                raise
            names[name] = found[name]


def _import(name: str, module: dict[str, Any]) -> dict[str, Any]:
    """Runs the module's `if TYPE_CHECKING:` imports of this one name, and returns what they define."""
    source = "".join(linecache.getlines(module.get("__file__") or "", module))
    blocks = [
        node.body
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    ]
    scope = {key: module.get(key) for key in ("__name__", "__package__", "__spec__")}
    for statement in (each for block in blocks for each in block):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [
                each for each in statement.names if (each.asname or each.name.partition(".")[0]) == name
            ]
            if statement.names:
                with suppress(ImportError):
                    exec(ast.unparse(statement), scope)
    return scope
