"""This module defines `@step`, which declares a step that workflows and other steps call like a function."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from inspect import Parameter
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Never,
    NoReturn,
    Protocol,
    TypeVarTuple,
    Unpack,
    cast,
    overload,
)
from weakref import WeakSet

from typing_extensions import ParamSpec, TypeVar

from orchestrator import current_attempt
from orchestrator.errors import NOT_RETRYABLE, DefinitionError, short_repr
from orchestrator.limits import check_name
from orchestrator.rules.lanes import CALL_PARTS, StepPart
from orchestrator.saga import dramatiq_actors, type_conflicts, user_functions
from orchestrator.saga.codec import Codec
from orchestrator.saga.function_types import AnyActor, C, Compensation, R, T
from orchestrator.saga.options import (
    CalledStepOptions,
    CompensationOptions,
    SkippableCallOptions,
    UnskippedCallOptions,
)
from orchestrator.saga.parameters import Arguments, Parameters
from orchestrator.saga.step import Step, refuse_unknown, step_plan
from orchestrator.saga.user_functions import Function

if TYPE_CHECKING:
    from orchestrator.saga.function_types import Context

P = ParamSpec("P", default=...)
Q = ParamSpec("Q", default=...)
T_co = TypeVar("T_co", covariant=True, default=Any)
V_co = TypeVar("V_co", covariant=True)
V = TypeVar("V")
# This is None if a call can be skipped, and is otherwise `Never`.
Skipped = TypeVar("Skipped")
Positional = TypeVarTuple("Positional")
Method = TypeVar("Method", bound=Callable[..., Any])

ROUTING_OPTIONS = "key", "affinity", "pin"

# Every `@step` of this process, for a worker that finds a step in no other way. See `called_step_lookup`.
DECLARED: "WeakSet[CalledStep[..., Any]]" = WeakSet()


@dataclass(frozen=True, slots=True)
class Call(Generic[T]):
    """A `Call` is the handle of a step that is running beside its caller. A step's `start` returns it.

    Pass it to `ctx.gather`, `ctx.first` or `ctx.select`. `step` is the step's name, and `name` identifies
    the call among those of its caller. `Call[Receipt]` is a call whose result is a `Receipt`.
    """

    step: str
    name: str
    _step: "CalledStep[..., T]" = field(repr=False, compare=False)

    if not TYPE_CHECKING:

        def __await__(self):
            raise DefinitionError(
                f"A handle of step {self.step!r} has no result of its own. Pass it to ctx.gather or "
                "ctx.agather, or call the step without `start`."
            )

        result = __await__


class StepCaller(Protocol):
    """This protocol lists what a step asks of the `ctx` that it is called with."""

    def start(
        self, step: "CalledStep[..., T]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call[T]: ...

    def call(self, step: "CalledStep[..., Any]", args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def acall(
        self, step: "CalledStep[..., T]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Coroutine[Any, Any, T]: ...


class _TakesPositional(Protocol[V_co, *Positional]):
    """This protocol matches a step, and gives the types of its arguments without their names."""

    def acall(self, ctx: Any, /, *args: *Positional) -> Coroutine[Any, Any, V_co | None]: ...


class CompensationDecorator(Protocol[P, T_co]):
    """This protocol tells type checkers what `@step.compensate(...)` returns for a `CalledStep`."""

    # This is here only to be matched by `_TakesPositional`, as the step's own is.
    def acall(self, ctx: Any, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T_co]: ...

    @overload
    def __call__(self, fn: AnyActor, /) -> AnyActor: ...
    @overload
    def __call__(
        self: "CompensationDecorator[Q, V | None]", fn: Callable[Concatenate[C, V, Q], R], /
    ) -> Compensation[C, R]: ...
    @overload
    def __call__(
        self: _TakesPositional[V, *Positional], fn: Callable[[C, V, *Positional], R], /
    ) -> Compensation[C, R]: ...
    @overload
    def __call__(
        self: "CompensationDecorator[..., V | None]", fn: Callable[[C, V], R], /
    ) -> Compensation[C, R]: ...


def _inside_run(method: Method) -> Method:
    """Makes a method of a step raise a clear error unless its first argument is the `ctx` of a run."""

    @wraps(method)
    def checked(step: "CalledStep", ctx: object = None, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(type(ctx), "_step_calls"):
            return method(step, ctx, *args, **kwargs)
        if current_attempt.current.get() is not None:
            error = DefinitionError(
                f"Step {step.name!r} takes ctx as its first positional argument, and not {short_repr(ctx)}."
            )
            setattr(error, NOT_RETRYABLE, True)
            raise error
        raise DefinitionError(
            f"Step {step.name!r} can be called only inside a run, with ctx as its first argument, and not "
            f"with {short_repr(ctx)}. Call it from a workflow, or test its function as {step.name}.fn."
        )

    return cast(Method, checked)


def _caller(ctx: Any) -> StepCaller:
    caller: StepCaller = ctx._step_calls
    return caller


class CalledStep(Step[T_co], Generic[P, T_co]):
    """A `CalledStep` is what `@step` returns. Each call of it is recorded, retried, and undone if need be.

    `fn` is the function that you wrote, which a unit test can call directly. To a type checker,
    `CalledStep[[Order], Receipt]` takes an `Order` after `ctx`, and gives a `Receipt`.
    """

    def __init__(self, fn: Callable[..., Any], name: str, options: Any) -> None:
        what = f"Step {name!r}"
        self.fn = fn
        self._is_async = user_functions.is_async(fn)
        do = Function(fn, ("ctx",), what, more=True)
        self._parameters = Parameters(fn, 1, what)
        self._parameters.require_ctx_first()
        self._routers = {
            part: self._router(options[part], f"{part}= of step {name!r}")
            for part in ROUTING_OPTIONS
            if user_functions.is_given(options, part)
        }
        self._undo_gets_arguments = False
        own: Any = {option: value for option, value in options.items() if option not in self._routers}
        super().__init__(step_plan(name, (), own, remote=False), do, own, lambda: None)
        self._options |= {part: fn for part, (fn, _) in self._routers.items()}  # type: ignore[typeddict-item]
        # See `Step.__init__`.
        with suppress(DefinitionError):
            self._parameters.compile(imports=False)

    @property
    def __name__(self) -> NoReturn:
        # This is what an agent framework reads first, if it is given a step in place of a function.
        raise AttributeError(
            f"Step {self.name!r} is not a plain function. To give it to an agent, write tool({self.name}), "
            "with the tool of that framework's module in orchestrator.integrations."
        )

    @_inside_run
    def __call__(self, ctx: "Context", /, *args: P.args, **kwargs: P.kwargs) -> T_co:
        """Calls the step and returns its result, which must be awaited if the step is async.

        Raises `StepFailed` if the step fails for good. The call has been undone by then.
        """
        result: T_co = _caller(ctx).call(self, args, kwargs)
        return result

    @_inside_run
    def acall(self, ctx: "Context", /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T_co]:
        """Calls the step from async code. The step itself may be sync or async."""
        return _caller(ctx).acall(self, args, kwargs)

    @_inside_run
    def start(self, ctx: "Context", /, *args: P.args, **kwargs: P.kwargs) -> Call[T_co]:
        """Starts the step, and returns a handle on the call without waiting for the step."""
        return _caller(ctx).start(self, args, kwargs)

    # The third form lets the compensation name the arguments in its own way.
    @overload  # type: ignore[override]
    def compensate(self, fn: AnyActor, /, **options: Unpack[CompensationOptions]) -> AnyActor: ...
    @overload
    def compensate(
        self: "CalledStep[Q, V | None]",
        fn: Callable[Concatenate[C, V, Q], R],
        /,
        **options: Unpack[CompensationOptions],
    ) -> Compensation[C, R]: ...
    @overload
    def compensate(
        self: _TakesPositional[V, *Positional],
        fn: Callable[[C, V, *Positional], R],
        /,
        **options: Unpack[CompensationOptions],
    ) -> Compensation[C, R]: ...
    @overload
    def compensate(
        self: "CalledStep[..., V | None]", fn: Callable[[C, V], R], /, **options: Unpack[CompensationOptions]
    ) -> Compensation[C, R]: ...
    @overload
    def compensate(self, /, **options: Unpack[CompensationOptions]) -> CompensationDecorator[P, T_co]: ...
    def compensate(self, fn: Any = None, /, **options: Unpack[CompensationOptions]) -> Any:
        """Declares the step's compensation, which gets `ctx`, the result, and then the call's arguments.

        It may leave out all the arguments. The result is None if the step did not finish.
        """
        return super().compensate(fn, **options)

    def _declare_undo(self, fn: Any, options: CompensationOptions) -> None:
        first, what = ("ctx", "result"), self._undo_name()
        refuse_declared(fn, what)
        call, options = dramatiq_actors.adapt(fn, options, first)
        undo = Function(call, first, what, more=True)
        assert self._do is not None
        advice = "A compensation takes ctx, the step's result, and then the call's arguments."
        type_conflicts.require_fit(self._do.known_result(), undo.last_parameter(), what, "the result", advice)
        gets_arguments = self._parameters.are_passed_to(call, first, what)
        self._set_undo(undo, options)
        self._undo_gets_arguments = gets_arguments

    def _router(self, fn: Callable[..., Any], what: str) -> tuple[Callable[..., Any], bool]:
        """Checks a `key`, `affinity` or `pin` function, and returns it with whether it takes arguments."""
        gets_arguments = self._parameters.are_passed_to(fn, ("ctx",), what)
        if user_functions.is_async(fn):
            raise DefinitionError(f"{what} is async, but it is called as each call begins. Make it sync.")
        Parameters(fn, 1, what).require_ctx_first()
        return fn, gets_arguments

    def _require_storable(self) -> None:
        """Raises if the step has an argument or a result whose type cannot be stored."""
        self._parameters.compile()
        self._result_codec()

    def _require_reusable(self) -> None:
        parameters = self._parameters.signature.parameters.values()
        variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
        if needed := [
            each.name for each in parameters if each.default is each.empty and each.kind not in variadic
        ]:
            raise DefinitionError(
                f"Step {self.name!r} takes {needed[0]!r}, but the steps of a graph take only ctx. Write a "
                "step for the graph that calls this one."
            )
        if self._parameters.names and (
            self._undo_gets_arguments or any(gets_arguments for _, gets_arguments in self._routers.values())
        ):
            raise DefinitionError(
                f"The compensation or an option of step {self.name!r} takes a call's arguments, but the "
                "steps of a graph have none. Write a step for the graph that calls this one."
            )

    def _route(self, part: str, ctx: object, arguments: Arguments) -> Any:
        """Returns what the step's `key`, `affinity` or `pin` function gives for a call, if it has one."""
        if part not in self._routers:
            return None
        fn, gets_arguments = self._routers[part]
        try:
            return fn(ctx, *arguments[0], **arguments[1]) if gets_arguments else fn(ctx)
        except AttributeError as error:
            # A type checker cannot find this typo, since the option is written before the step's parameters.
            raise DefinitionError(f"{part}= of step {self.name!r} fails: {error}.") from error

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
            self, ctx: Context, /, *args: P.args, **kwargs: P.kwargs
        ) -> Coroutine[Any, Any, T_co]: ...


class _Actor(Protocol[P, T_co]):
    """An `_Actor` is a Dramatiq actor, which gets the arguments of the call."""

    actor_name: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


class CalledStepDecorator(Protocol[Skipped]):
    """This protocol tells type checkers what `@step(...)` returns."""

    @overload
    def __call__(
        self, fn: "Callable[Concatenate[Context, P], Coroutine[Any, Any, T]]", /
    ) -> "AsyncCalledStep[P, T | Skipped]": ...
    @overload
    def __call__(self, fn: "Callable[Concatenate[Context, P], T]", /) -> CalledStep[P, T | Skipped]: ...
    @overload
    def __call__(self, fn: _Actor[P, T], /) -> CalledStep[P, T | Skipped]: ...


@overload
def step(
    *, name: str | None = None, **options: Unpack[UnskippedCallOptions]
) -> CalledStepDecorator[Never]: ...
@overload
def step(
    *, name: str | None = None, **options: Unpack[SkippableCallOptions]
) -> CalledStepDecorator[None]: ...
@overload
def step(
    fn: "Callable[Concatenate[Context, P], Coroutine[Any, Any, T]]",
    /,
    *,
    name: str | None = None,
    **options: Unpack[UnskippedCallOptions],
) -> "AsyncCalledStep[P, T]": ...
@overload
def step(
    fn: "Callable[Concatenate[Context, P], T]",
    /,
    *,
    name: str | None = None,
    **options: Unpack[UnskippedCallOptions],
) -> CalledStep[P, T]: ...
@overload
def step(
    fn: _Actor[P, T], /, *, name: str | None = None, **options: Unpack[UnskippedCallOptions]
) -> CalledStep[P, T]: ...
@overload
def step(
    fn: "Callable[Concatenate[Context, P], Coroutine[Any, Any, T]]",
    /,
    *,
    name: str | None = None,
    **options: Unpack[SkippableCallOptions],
) -> "AsyncCalledStep[P, T | None]": ...
@overload
def step(
    fn: "Callable[Concatenate[Context, P], T]",
    /,
    *,
    name: str | None = None,
    **options: Unpack[SkippableCallOptions],
) -> CalledStep[P, T | None]: ...
@overload
def step(
    fn: _Actor[P, T], /, *, name: str | None = None, **options: Unpack[SkippableCallOptions]
) -> CalledStep[P, T | None]: ...
def step(fn: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Declares `fn(ctx, ...)` as a step that a workflow, or another step, can call.

    Its arguments and its result are stored as JSON, and decoded by their annotations. The options are those
    of `Saga.step`, apart from `after`, `when` and `each`. A step without a `queue` runs on its caller's. A
    function for `key`, `affinity` or `pin` gets `ctx` and then the call's arguments, or only `ctx`.
    """
    if fn is None:
        return lambda fn: step(fn, name=name, **options)
    refuse_declared(fn, "The function of a step")
    fn, options = dramatiq_actors.adapt(fn, options, ("ctx",))
    name = check_name(user_functions.name_of(fn) if name is None else name, "A step's name", DefinitionError)
    for option in {"after", "when", "each"} & options.keys():
        raise DefinitionError(
            f"Step {name!r} has {option}=, which is for the steps of a graph. Its caller decides when it "
            "runs, with `if` and `for`."
        )
    refuse_unknown(options, [*CalledStepOptions.__optional_keys__, "name"], f"step {name!r}")
    if current_attempt.current.get() is not None and "<locals>" in getattr(fn, "__qualname__", ""):
        raise DefinitionError(
            f"Step {name!r} is declared inside a running workflow or step, where another worker could not "
            "find it to retry or undo it. Declare it outside, and pass it what it needs as arguments."
        )
    DECLARED.add(declared := CalledStep[..., Any](fn, name, options))
    return declared


def refuse_declared(fn: object, what: str) -> None:
    """Raises if what should be a plain function is a step or a workflow, as after two decorators."""
    if isinstance(fn, Step) or hasattr(type(fn), "_program"):
        raise DefinitionError(
            f"{what} must be a plain function, and {short_repr(fn)} is not. Use only one of @step, @workflow "
            "and @compensate on a function, and write another function that calls it."
        )
