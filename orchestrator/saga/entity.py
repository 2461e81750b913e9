"""This module defines `Entity`, which declares state under a key, and the handlers that change it."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from numbers import Number
from typing import TYPE_CHECKING, Any, Generic, Protocol, Unpack, overload

from typing_extensions import TypeVar

from orchestrator.errors import DefinitionError, InvalidInput, NotFound, did_you_mean, short_repr
from orchestrator.limits import MAX_ENTITY_NAME_CHARS, MAX_VALUE_BYTES, check_key_or_affinity, check_name
from orchestrator.saga import type_conflicts, user_functions
from orchestrator.saga.annotations import Namespace
from orchestrator.saga.codec import codec_of
from orchestrator.saga.compiler import EntityState
from orchestrator.saga.function_types import In, Out
from orchestrator.saga.function_types import Key as Key
from orchestrator.saga.user_functions import Function
from orchestrator.saga.workflow import Workflow, WorkflowOptions

if TYPE_CHECKING:
    from orchestrator.saga.function_types import Context

S = TypeVar("S", default=Any)
S_co = TypeVar("S_co", covariant=True)


class HandlerDecorator(Protocol[S_co]):
    """This protocol tells type checkers what `@entity.handler(...)` returns."""

    @overload
    def __call__(
        self, fn: "Callable[[Context, S_co, In], Coroutine[Any, Any, Out]]", /
    ) -> Workflow[In, Out]: ...
    @overload
    def __call__(
        self, fn: "Callable[[Context, S_co], Coroutine[Any, Any, Out]]", /
    ) -> Workflow[Any, Out]: ...
    @overload
    def __call__(self, fn: "Callable[[Context, S_co, In], Out]", /) -> Workflow[In, Out]: ...
    @overload
    def __call__(self, fn: "Callable[[Context, S_co], Out]", /) -> Workflow[Any, Out]: ...


class Entity(Generic[S]):
    """An `Entity` is a kind of object, such as a cart, that has a state under each key.

    `state` is the type of that state, such as a model, a dataclass or `dict`. The first state is `state()`,
    so `state` may also be a function. The handlers of one key run one at a time.
    """

    def __init__(self, name: str, *, state: Callable[[], S]) -> None:
        self.name = check_entity_name(name, DefinitionError)
        self._first, self._scope = state, Namespace(repr(state))
        self._handlers: dict[tuple[str, int], Workflow[Any, Any]] = {}
        self._compiled: EntityState | None = None
        if not callable(state):
            raise DefinitionError(
                f"state= of entity {name!r} takes the state's class, such as {type(state).__name__}, or a "
                f"function that makes the first state, and not {short_repr(state)}."
            )
        try:
            first = state()
        except Exception as error:
            raise DefinitionError(
                f"The first state of entity {name!r} is {user_functions.name_of(state)}(), which fails: "
                f"{short_repr(error)}. Give state= a class whose fields all have defaults."
            ) from error
        if isinstance(first, str | bytes | Number | tuple | frozenset | None):
            raise DefinitionError(
                f"The state of entity {name!r} has the type {type(first).__name__}, which a handler cannot "
                "change. Put it in a model, a dataclass or a dict."
            )
        self._class = type(first)
        # See `Step.__init__`.
        with suppress(DefinitionError):
            self._state(imports=False)

    def __repr__(self) -> str:
        return f"Entity({self.name!r})"

    @overload
    def handler(
        self,
        fn: "Callable[[Context, S, In], Coroutine[Any, Any, Out]]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[WorkflowOptions],
    ) -> Workflow[In, Out]: ...
    @overload
    def handler(
        self,
        fn: "Callable[[Context, S], Coroutine[Any, Any, Out]]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[WorkflowOptions],
    ) -> Workflow[Any, Out]: ...
    @overload
    def handler(
        self,
        fn: "Callable[[Context, S, In], Out]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[WorkflowOptions],
    ) -> Workflow[In, Out]: ...
    @overload
    def handler(
        self,
        fn: "Callable[[Context, S], Out]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[WorkflowOptions],
    ) -> Workflow[Any, Out]: ...
    @overload
    def handler(
        self, /, *, name: str | None = None, **options: Unpack[WorkflowOptions]
    ) -> HandlerDecorator[S]: ...
    def handler(
        self, fn: Any = None, /, *, name: str | None = None, **options: Unpack[WorkflowOptions]
    ) -> Any:
        """Declares `fn(ctx, state, input)` or `fn(ctx, state)` as a workflow that may change `state`.

        It changes `state` in place, and its return value is the call's result. The options are those of
        `@workflow`. The saga of the handler `add` of the entity `cart` is "cart.add".
        """
        if fn is None:
            return lambda fn: self.handler(fn, name=name, **options)
        name = check_name(
            user_functions.name_of(fn) if name is None else name, "A handler's name", DefinitionError
        )
        handler = Workflow[Any, Any](fn, f"{self.name}.{name}", options, self._state)
        type_conflicts.require_fit(
            self._class,
            handler._parameters.skipped_type(1),
            f"Handler {handler.name!r}",
            "the state",
            "A handler takes ctx, the state, and then its input.",
        )
        if self._handlers.setdefault((name, handler.version), handler) is not handler:
            raise DefinitionError(
                f"Entity {self.name!r} has two handlers named {name!r}. Give one another name=."
            )
        return handler

    def _find(self, handler: object) -> Workflow[Any, Any]:
        """Returns a handler of this entity. A name selects the handler's highest version."""
        if isinstance(handler, str):
            if versions := [key for key in self._handlers if key[0] == handler]:
                return self._handlers[max(versions)]
            hint = did_you_mean(handler, {name for name, _ in self._handlers})
            raise NotFound(f"Entity {self.name!r} has no handler named {handler!r}.{hint}")
        if not (isinstance(handler, Workflow) and handler in self._handlers.values()):
            raise InvalidInput(f"{short_repr(handler)} is not a handler of entity {self.name!r}.")
        return handler

    def _state(self, *, imports: bool = True) -> EntityState:
        if self._compiled is None:
            what = f"The state of entity {self.name!r}"
            codec = codec_of(self._state_type(imports), what, self._scope.names(), imports=imports)
            try:
                codec.encode(self._first(), f"The first state of entity {self.name!r}", MAX_VALUE_BYTES)
            except InvalidInput as error:
                raise DefinitionError(str(error)) from error
            self._compiled = EntityState(codec, self._first)
            self._scope.close()
        return self._compiled

    def _state_type(self, imports: bool) -> Any:
        if isinstance(self._first, type) or hasattr(self._first, "__origin__"):
            return self._first
        # A function's annotation can say more than its value, as `-> list[Item]` does.
        hint = Function(self._first, (), f"state= of entity {self.name!r}").returns(imports=imports)
        return self._class if hint is Any or type_conflicts.cannot_be(self._class, hint) else hint


def check_entity_name(name: object, error: type[DefinitionError | InvalidInput] = InvalidInput) -> str:
    """Checks the name of a kind of entity, which is stored before its key with a colon between them."""
    checked = check_name(name, "An entity's name", error)
    if ":" in checked or len(checked) > MAX_ENTITY_NAME_CHARS:
        raise error(
            f"An entity's name must have no colon and at most {MAX_ENTITY_NAME_CHARS} characters, "
            f"which {short_repr(checked)} does not meet."
        )
    return checked


def check_entity_key(key: object) -> str:
    """Checks an entity's key, and returns it as text."""
    if (checked := check_key_or_affinity(key, "An entity's key")) is None:
        raise InvalidInput("An entity's key is empty.")
    return checked
