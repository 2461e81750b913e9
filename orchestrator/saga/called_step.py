"""This module defines `@step`, which declares a step that workflows and other steps call like a function."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload
from weakref import WeakSet

from orchestrator import current_attempt
from orchestrator.errors import DefinitionError, short_repr
from orchestrator.limits import check_name
from orchestrator.rules.lanes import CALL_PARTS, StepPart
from orchestrator.saga import dramatiq_actors, user_functions
from orchestrator.saga.codec import Codec
from orchestrator.saga.parameters import Arguments, Parameters
from orchestrator.saga.step import CalledStepOptions, Step, refuse_unknown, step_plan
from orchestrator.saga.user_functions import Function

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

ROUTING_OPTIONS = "key", "affinity", "pin"

# Every `@step` of this process, for a worker that finds a step in no other way. See `called_step_lookup`.
DECLARED: "WeakSet[CalledStep[..., Any]]" = WeakSet()


@dataclass(frozen=True, slots=True)
class Call(Generic[T_co]):
    """A `Call` is the handle of a step that is running beside its caller. A step's `start` returns it.

    Pass it to `ctx.gather`, `ctx.first` or `ctx.select`. `step` is the step's name, and `name` identifies
    the call among those of its caller.
    """

    step: str
    name: str
    _step: "CalledStep[..., Any]" = field(repr=False, compare=False)


class StepCaller(Protocol):
    """This protocol lists what a step asks of the `ctx` that it is called with."""

    def start(
        self, step: "CalledStep[..., T]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call[T]: ...

    def call(self, step: "CalledStep[..., Any]", args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def acall(
        self, step: "CalledStep[..., T]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Coroutine[Any, Any, T]: ...


class CalledStep(Step[T_co], Generic[P, T_co]):
    """A `CalledStep` is what `@step` returns. Each call of it is recorded, retried, and undone if need be.

    `fn` is the function that you wrote, which a unit test can call directly.
    """

    def __init__(self, fn: Callable[..., Any], name: str, options: Any) -> None:
        what = f"Step {name!r}"
        self.fn = fn
        self._is_async = user_functions.is_async(fn)
        do = Function(fn, ("ctx",), what, more=True)
        self._parameters = Parameters(fn, 1, what)
        self._routers = {
            part: (options[part], self._gets_arguments(options[part], ("ctx",), f"{part}= of step {name!r}"))
            for part in ROUTING_OPTIONS
            if user_functions.is_given(options, part)
        }
        self._undo_gets_arguments = False
        own: Any = {option: value for option, value in options.items() if option not in self._routers}
        super().__init__(step_plan(name, (), own, remote=False), do, own, lambda: None)
        self._options |= {part: fn for part, (fn, _) in self._routers.items()}  # type: ignore[typeddict-item]
        # See `Step.__init__`.
        with suppress(DefinitionError):
            self._parameters.codecs(imports=False)

    def __call__(self, ctx: Any = None, /, *args: P.args, **kwargs: P.kwargs) -> T_co:
        """Calls the step and returns its result, which must be awaited if the step is async.

        Raises `StepFailed` if the step fails for good.
        """
        result: T_co = self._caller(ctx).call(self, args, kwargs)
        return result

    def acall(self, ctx: Any = None, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T_co]:
        """Calls the step from async code. The step itself may be sync or async."""
        return self._caller(ctx).acall(self, args, kwargs)

    def start(self, ctx: Any = None, /, *args: P.args, **kwargs: P.kwargs) -> Call[T_co]:
        """Starts the step, and returns a handle on the call without waiting for the step."""
        return self._caller(ctx).start(self, args, kwargs)

    def _caller(self, ctx: object) -> StepCaller:
        if not hasattr(type(ctx), "_step_calls"):
            raise DefinitionError(
                f"Step {self.name!r} can be called only inside a run, with ctx as its first argument, and not "
                f"with {short_repr(ctx)}. Call it from a workflow, or test its function as {self.name}.fn."
            )
        caller: StepCaller = ctx._step_calls  # type: ignore[attr-defined]
        return caller

    def _undo_function(self, fn: Callable[..., Any]) -> Function:
        undo = Function(fn, ("ctx", "result"), self._undo_name(), more=True)
        self._undo_gets_arguments = self._gets_arguments(fn, ("ctx", "result"), undo.what)
        return undo

    def _gets_arguments(self, fn: Callable[..., Any], first: tuple[str, ...], what: str) -> bool:
        """Returns whether a function takes the call's arguments after `first`, and not only `first`."""
        if callable(fn) and self._parameters.are_taken_by(fn, len(first)):
            return True
        try:
            user_functions.annotations(fn, first, what)
        except DefinitionError:
            # This raises the error that names all the arguments.
            user_functions.annotations(fn, (*first, *self._parameters.names), what)
        return False

    def _require_reusable(self) -> None:
        parameters = self._parameters.signature.parameters.values()
        if needed := [each.name for each in parameters if each.default is each.empty]:
            raise DefinitionError(
                f"Step {self.name!r} takes {needed[0]!r}, but the steps of a graph take only ctx. Write a "
                "step for the graph that calls this one."
            )

    def _route(self, part: str, ctx: object, arguments: Arguments) -> Any:
        """Returns what the step's `key`, `affinity` or `pin` function gives for a call, if it has one."""
        if part not in self._routers:
            return None
        fn, gets_arguments = self._routers[part]
        return fn(ctx, *arguments[0], **arguments[1]) if gets_arguments else fn(ctx)

    def _function(self, part: StepPart) -> Function | None:
        if part == CALL_PARTS["fallback"]:
            return self._extra_functions.get("fallback")
        return self._undo if part == CALL_PARTS["undo"] else self._do

    def _result_codec(self) -> Codec:
        assert self._do is not None
        return self._do.codec()


if TYPE_CHECKING:

    class AsyncCalledStep(CalledStep[P, T_co]):
        """This class tells type checkers that a call of an async step must be awaited."""

        def __call__(  # type: ignore[override]
            self, ctx: Any = None, /, *args: P.args, **kwargs: P.kwargs
        ) -> Coroutine[Any, Any, T_co]: ...


class CalledStepDecorator(Protocol):
    """This protocol tells type checkers what `@step(...)` returns."""

    @overload
    def __call__(
        self, fn: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], /
    ) -> "AsyncCalledStep[P, T]": ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, P], T], /) -> CalledStep[P, T]: ...


@overload
def step(
    fn: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
    /,
    *,
    name: str | None = None,
    **options: Unpack[CalledStepOptions],
) -> "AsyncCalledStep[P, T]": ...
@overload
def step(
    fn: Callable[Concatenate[Any, P], T], /, *, name: str | None = None, **options: Unpack[CalledStepOptions]
) -> CalledStep[P, T]: ...
@overload
def step(*, name: str | None = None, **options: Unpack[CalledStepOptions]) -> CalledStepDecorator: ...
def step(fn: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Declares `fn(ctx, ...)` as a step that a workflow, or another step, can call.

    The options are those of `Saga.step`, apart from `after`, `when` and `each`. A step without a `queue` runs
    on its caller's.
    """
    if fn is None:
        return lambda fn: step(fn, name=name, **options)
    fn, options = dramatiq_actors.adapt(fn, options)
    name = check_name(user_functions.name_of(fn) if name is None else name, "A step's name", DefinitionError)
    for option in {"after", "when", "each"} & options.keys():
        raise DefinitionError(
            f"Step {name!r} has {option}=, which is for the steps of a graph. Its caller decides when it runs, "
            "with `if` and `for`."
        )
    refuse_unknown(options, [*CalledStepOptions.__optional_keys__, "name"], f"step {name!r}")
    if current_attempt.current.get() is not None and "<locals>" in getattr(fn, "__qualname__", ""):
        raise DefinitionError(
            f"Step {name!r} is declared inside a running workflow or step, where another worker could not "
            "find it to retry or undo it. Declare it outside, and pass it what it needs as arguments."
        )
    DECLARED.add(declared := CalledStep[..., Any](fn, name, options))
    return declared
