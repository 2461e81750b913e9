"""What a step is given."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, overload

from typing_extensions import TypeVar

if TYPE_CHECKING:
    from orchestrator.saga.step import Step

T = TypeVar("T")
Input = TypeVar("Input", covariant=True, default=Any)
Deps = TypeVar("Deps", covariant=True, default=Any)


class Context(Protocol[Input, Deps]):
    """One attempt's view of its run."""

    @property
    def input(self) -> Input:
        """The run's input, read from the log."""

    @property
    def deps(self) -> Deps:
        """What the application's `lifespan` yielded, or else its `deps`."""

    @property
    def run_id(self) -> str: ...

    @property
    def labels(self) -> Mapping[str, str]: ...

    @property
    def worker(self) -> str: ...

    @property
    def attempt(self) -> int:
        """From 1."""

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt of this task, and different for every other task."""

    @property
    def forward_key(self) -> str:
        """The idempotency key of the step's forward action: in a compensation, of what it undoes."""

    @property
    def fence(self) -> int:
        """Rises with every claim in the run, so a service can refuse a caller that was replaced."""

    @property
    def cancelled(self) -> bool:
        """The run is being undone or this claim is lost: stop when you can."""

    @overload
    def result(self, step: "Step[T]") -> T: ...
    @overload
    def result(self, step: str) -> Any: ...
    def result(self, step: "Step[Any] | str") -> Any:
        """The result of a step that this one follows. That of a skipped step is None."""
