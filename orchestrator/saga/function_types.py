"""This module names, for type checkers, the functions and inputs that a saga accepts."""

from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, TypeAlias
from uuid import UUID

from typing_extensions import TypeVar

# A saga's input and its result.
In = TypeVar("In", default=Any)
Out = TypeVar("Out", covariant=True, default=Any)

T = TypeVar("T", default=Any)
T_co = TypeVar("T_co", covariant=True)
# The type that a compensation gives its `ctx`, and the type that it returns.
C = TypeVar("C", bound="Context", default="Context")
R = TypeVar("R", default=Any)

# An input that is a model or a dataclass may also be given as a mapping of its fields.
Fields: TypeAlias = Mapping[str, Any]
# The default of an input. A checker accepts it for any saga, and yet refuses a None that the caller passes.
NO_INPUT: Any = None

Key: TypeAlias = str | int | UUID


class NamedStep(Protocol):
    """A `NamedStep` is a `Step`, which this module cannot import."""

    @property
    def name(self) -> str: ...
    def _require_reusable(self) -> None: ...


class Actor(Protocol[T_co]):
    """An `Actor` is a Dramatiq actor, whose arguments come from the run's input."""

    actor_name: str

    def __call__(self, *args: Any, **kwargs: Any) -> T_co: ...


AnyActor = TypeVar("AnyActor", bound=Actor[Any])
# What `compensate` gives back. A unit test may call it, and name its arguments as the function does.
Compensation: TypeAlias = Callable[Concatenate[C, ...], R]


if TYPE_CHECKING:
    from orchestrator.queries.run_status import ErrorInfo
    from orchestrator.worker.context.protocol import Context as Context

    StepFunction: TypeAlias = Callable[[Context[In]], T]
    AsyncStepFunction: TypeAlias = Callable[[Context[In]], Coroutine[Any, Any, T]]
    When: TypeAlias = Callable[[Context[In]], object]
    Each: TypeAlias = Callable[[Context[In]], Iterable[Any] | AsyncIterable[Any] | Awaitable[Iterable[Any]]]
    Route: TypeAlias = Callable[[Context[In]], Key | Awaitable[Key | None] | None]
    Fallback: TypeAlias = Callable[[Context[In], ErrorInfo], object]
