"""A declared step: its part of the plan, its functions, and the type of its result."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar, Unpack, overload

from orchestrator.errors import DefinitionError
from orchestrator.events.plan import StepPlan
from orchestrator.saga import actors, callables
from orchestrator.saga.codec import ANY_JSON, Codec
from orchestrator.saga.options import CompensationOptions, with_compensation

T_co = TypeVar("T_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


class Function:
    """A user's step or compensation, with its annotations."""

    def __init__(self, call: Callable[..., Any], parameters: tuple[str, ...], what: str) -> None:
        self._last, self._returns = callables.annotations(call, parameters, what)
        self.call = call
        self.what = what
        self.is_async = callables.is_async(call)
        self._names = callables.enclosing_names(call)
        self._codec: Codec | None = None

    def last_parameter(self) -> Any:
        try:
            return callables.resolve(self._last, self.call, self._names)
        except NameError:
            return Any

    def codec(self) -> Codec:
        if self._codec is None:
            try:
                hint = callables.resolve(self._returns, self.call, self._names)
            except NameError as error:
                raise DefinitionError(
                    f"{self.what} is annotated to return {self._returns!r}, but {error}. "
                    "The type must exist at run time, because results are decoded by it."
                ) from None
            self._codec = ANY_JSON if hint is Any else Codec(hint, f"{self.what} has a result that")
        return self._codec


class Step(Generic[T_co]):
    """Made by `Saga.step`. Calling it calls the function itself, as a unit test may want to."""

    def __init__(self, plan: StepPlan, do: Function | None, changed: Callable[[], None]) -> None:
        self._plan = plan
        self._do = do
        self._undo: Function | None = None
        self._changed = changed
        if do is not None:
            self.__doc__ = do.call.__doc__
            # Early, before a test can freeze `datetime`. A type declared further down is tried again later.
            with suppress(DefinitionError):
                do.codec()

    @property
    def name(self) -> str:
        return self._plan.name

    def __repr__(self) -> str:
        return f"Step({self.name!r})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._do is None:
            raise DefinitionError(f"Step {self.name!r} is remote, so it has no function to call.")
        return self._do.call(*args, **kwargs)

    @overload
    def compensate(self, fn: F, /, **options: Unpack[CompensationOptions]) -> F: ...
    @overload
    def compensate(self, /, **options: Unpack[CompensationOptions]) -> Callable[[F], F]: ...
    def compensate(self, fn: Any = None, /, **options: Unpack[CompensationOptions]) -> Any:
        """Declare `fn(ctx, result)` as this step's undo. `result` is None if the step did not finish."""
        if fn is None:
            return lambda fn: self.compensate(fn, **options)
        if self._do is None:
            raise DefinitionError(f"Step {self.name!r} is remote. Declare its undo with compensate=True.")
        if self._undo is not None:
            raise DefinitionError(f"Step {self.name!r} already has a compensation.")
        call, options = actors.adapt(fn, options)
        plan = with_compensation(self._plan, options)
        undo = Function(call, ("ctx", "result"), f"The compensation of step {self.name!r}")
        _require_optional_result(plan, undo)
        self._plan, self._undo = plan, undo
        self._changed()
        return fn

    def _compile(self) -> tuple[StepPlan, Function | None, Function | None, Codec]:
        if self._undo is not None:
            _require_optional_result(self._plan, self._undo)
        return self._plan, self._do, self._undo, ANY_JSON if self._do is None else self._do.codec()


def _require_optional_result(plan: StepPlan, undo: Function) -> None:
    if plan.undo_unfinished and not callables.allows_none(undo.last_parameter()):
        raise DefinitionError(
            f"{undo.what} is annotated as always getting a result, but a step that failed halfway is "
            "undone too, with None. Either add `| None` to the annotation and handle that case, or write "
            "compensate(unfinished=False) to undo only a step that gave a result."
        )


def name_of(step: Step[Any] | str) -> str:
    return step.name if isinstance(step, Step) else step
