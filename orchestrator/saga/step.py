"""A declared step: its part of the plan, its functions, and the type of its result."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar, Unpack, overload

from orchestrator.errors import DefinitionError
from orchestrator.events.plan import StepPlan
from orchestrator.rules.lanes import Part
from orchestrator.saga import actors, callables
from orchestrator.saga.codec import ANY_JSON, Codec
from orchestrator.saga.function import Function, Preparation
from orchestrator.saga.options import AllStepOptions, CompensationOptions, with_compensation

T_co = TypeVar("T_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])


class Step(Generic[T_co]):
    """A declared step, from `Saga.step`. Calling it calls the function itself, as a unit test may."""

    def __init__(
        self, plan: StepPlan, do: Function | None, options: AllStepOptions, changed: Callable[[], None]
    ) -> None:
        self._plan = plan
        self._do = do
        # `after` and `requires` may have been iterators, which the plan has used up.
        self._options = options.copy()
        self._options["requires"] = plan.do.requires
        if options.get("after") is not None:
            self._options["after"] = plan.after
        self._undo: Function | None = None
        self._undo_options: CompensationOptions | None = None
        self._has_own_undo = False
        self._changed = changed
        self._others = _other_functions(plan.name, options)
        if do is not None:
            self.__doc__ = do.call.__doc__
        # Early, before a test can freeze `datetime`. A type declared further down is tried again later,
        # as is one that needs an import, which could be circular now.
        with suppress(DefinitionError):
            self._compile(imports=False)

    @property
    def name(self) -> str:
        """Its name in its saga."""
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
        if self._has_own_undo:
            raise DefinitionError(f"Step {self.name!r} already has a compensation.")
        call, options = actors.adapt(fn, options)
        self._set_undo(Function(call, ("ctx", "result"), self._undo_name()), options)
        self._has_own_undo = True
        return fn

    def _inherit_undo(self, original: "Step[Any]") -> None:
        if original._undo_options is not None:
            undo = original._undo and original._undo.known_as(self._undo_name())
            self._set_undo(undo, original._undo_options)

    def _set_undo(self, undo: Function | None, options: CompensationOptions) -> None:
        """A remote step's undo has no function."""
        plan = with_compensation(self._plan, options)
        if undo is not None:
            _require_optional_result(plan, undo)
        self._plan, self._undo, self._undo_options = plan, undo, options.copy()
        if "requires" in options and plan.undo is not None:
            self._undo_options["requires"] = plan.undo.requires
        self._changed()

    def _undo_name(self) -> str:
        return f"The compensation of step {self.name!r}"

    def _compile(self, *, imports: bool = True) -> "Compiled":
        functions = dict(self._others)
        if self._do is not None:
            functions["item" if self._plan.each else "do"] = self._do
        if self._undo is not None:
            _require_optional_result(self._plan, self._undo)
            functions["undo"] = self._undo
        preparation = functions.get("prepare")
        return Compiled(
            self._plan,
            functions,
            ANY_JSON if self._do is None else self._do.codec(imports=imports),
            preparation.item_codec(imports=imports) if isinstance(preparation, Preparation) else ANY_JSON,
        )


class Compiled(NamedTuple):
    """Under `each`, `result` is the type of one item's result."""

    plan: StepPlan
    functions: dict[Part, Function]
    result: Codec
    item: Codec


def _other_functions(name: str, options: AllStepOptions) -> dict[Part, Function]:
    functions: dict[Part, Function] = {}
    if any(options.get(part) is not None for part in Preparation.PARTS):
        functions["prepare"] = Preparation(name, options)
    if callable(fallback := options.get("on_failure")):
        functions["fallback"] = Function(fallback, ("ctx", "error"), f"The fallback of step {name!r}")
    return functions


def _require_optional_result(plan: StepPlan, undo: Function) -> None:
    if plan.undo_unfinished and not callables.allows_none(undo.last_parameter()):
        raise DefinitionError(
            f"{undo.what} is annotated as always getting a result, but a step that failed halfway is "
            "undone too, with None. Either add `| None` to the annotation and handle that case, or write "
            "compensate(unfinished=False) to undo only a step that gave a result."
        )


def name_of(step: Step[Any] | str) -> str:
    return step.name if isinstance(step, Step) else step
