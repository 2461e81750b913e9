"""This module defines `@workflow`, which declares a saga as a plain function that calls steps."""

from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from inspect import Parameter
from typing import Any, NoReturn, Optional, Protocol, TypedDict, TypeVar, Unpack, overload

from orchestrator.durations import Duration
from orchestrator.errors import DefinitionError
from orchestrator.saga import user_functions
from orchestrator.saga.called_step import CalledStep
from orchestrator.saga.codec import Codec, codec_of
from orchestrator.saga.compiler import EntityState, Program, WorkflowSignature
from orchestrator.saga.parameters import Parameters
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import refuse_unknown
from orchestrator.saga.user_functions import Function

In = TypeVar("In")
Out = TypeVar("Out")


class WorkflowOptions(TypedDict, total=False):
    """These are the keyword options of a workflow, and of an entity's handler."""

    version: int
    timeout: Duration | None
    grace: Duration
    queue: str
    steps: Iterable[CalledStep[..., Any]]


class Workflow(Saga[In, Out]):
    """A `Workflow` is the `Saga` that `@workflow` returns. `fn` is the function that you wrote."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        options: WorkflowOptions,
        state: Callable[[], EntityState] | None = None,
    ) -> None:
        what = f"{'Handler' if state else 'Workflow'} {name!r}"
        refuse_unknown(options, [*WorkflowOptions.__optional_keys__, "name"], f"{what[0].lower()}{what[1:]}")
        first = ("ctx", "state") if state else ("ctx",)
        function = Function(fn, first, what, more=True)
        self.fn, self.__doc__, self._state = fn, fn.__doc__, state
        self._parameters = Parameters(fn, len(first), what)
        self._input_parameter = self._only_parameter(what)
        settings: Any = {option: value for option, value in options.items() if option != "queue"}
        super().__init__(name, **settings)
        self._settings["workflow"], self._input = True, None
        self._add(name, function, {"queue": options.get("queue", "default")})
        # See `Step.__init__`.
        with suppress(DefinitionError):
            self._input_codec(imports=False)

    def __repr__(self) -> str:
        return f"Workflow({self.name!r}, version={self.version})"

    def __call__(self, *args: NoReturn, **kwargs: NoReturn) -> NoReturn:
        raise DefinitionError(
            f"Workflow {self.name!r} cannot be called directly. Start it with app.run({self.name}, input) or "
            f"app.start, or from another workflow with ctx.call({self.name}, input)."
        )

    def _only_parameter(self, what: str) -> Parameter | None:
        """Returns the parameter that receives the run's input. Raises if the function needs any other."""
        positional = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
        parameters = list(self._parameters.signature.parameters.values())
        own = parameters.pop(0) if parameters and parameters[0].kind in positional else None
        for other in parameters:
            if other.default is other.empty and other.kind in (*positional, Parameter.KEYWORD_ONLY):
                raise DefinitionError(
                    f"{what} takes {other.name!r}, but a run has only one input. Put its values in one "
                    "model, dataclass or dict."
                )
        return own

    def _after(self, name: str, given: object) -> tuple[str, ...]:
        if self._steps:
            raise DefinitionError(
                f"Workflow {self.name!r} is a function, so it has no graph to add {name!r} to. Declare the step "
                "with @step, and call it."
            )
        return ()

    def _input_codec(self, *, imports: bool = True) -> Codec:
        if self._input is None:
            what, parameter, hint = f"The input of workflow {self.name!r}", self._input_parameter, Any
            if parameter is not None:
                hint = self._parameters.type_of(parameter.name, imports=imports)
                if hint is not Any and parameter.default is not parameter.empty:
                    hint = Optional[hint]  # type: ignore[assignment]  # noqa: UP045
            self._input = codec_of(hint, what, self._parameters.local_names(), imports=imports)
            self._parameters.close()
        return self._input

    def _program(self) -> Program:
        if self._compiled is None or self._compiled.workflow is None:
            state, own = self._state and self._state(), self._input_parameter
            signature = WorkflowSignature(
                state, own is not None, own is not None and own.default is not own.empty
            )
            self._compiled = replace(super()._program(), workflow=signature)
        return self._compiled


class WorkflowDecorator(Protocol):
    """This protocol tells type checkers what `@workflow(...)` returns."""

    @overload
    def __call__(self, fn: Callable[[Any, In], Coroutine[Any, Any, Out]], /) -> Workflow[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Any], Coroutine[Any, Any, Out]], /) -> Workflow[Any, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Any, In], Out], /) -> Workflow[In, Out]: ...
    @overload
    def __call__(self, fn: Callable[[Any], Out], /) -> Workflow[Any, Out]: ...


@overload
def workflow(
    fn: Callable[[Any, In], Coroutine[Any, Any, Out]],
    /,
    *,
    name: str | None = None,
    **options: Unpack[WorkflowOptions],
) -> Workflow[In, Out]: ...
@overload
def workflow(
    fn: Callable[[Any], Coroutine[Any, Any, Out]],
    /,
    *,
    name: str | None = None,
    **options: Unpack[WorkflowOptions],
) -> Workflow[Any, Out]: ...
@overload
def workflow(
    fn: Callable[[Any, In], Out], /, *, name: str | None = None, **options: Unpack[WorkflowOptions]
) -> Workflow[In, Out]: ...
@overload
def workflow(
    fn: Callable[[Any], Out], /, *, name: str | None = None, **options: Unpack[WorkflowOptions]
) -> Workflow[Any, Out]: ...
@overload
def workflow(*, name: str | None = None, **options: Unpack[WorkflowOptions]) -> WorkflowDecorator: ...
def workflow(fn: Any = None, /, *, name: str | None = None, **options: Unpack[WorkflowOptions]) -> Any:
    """Declares `fn(ctx, input)` or `fn(ctx)` as a saga. Its return value is the run's result.

    If the function raises, or the run is cancelled, the steps that it has called are undone. `queue` is the
    queue of the function, and of those steps that name none. The other options are those of `Saga`.
    """
    if fn is None:
        return lambda fn: workflow(fn, name=name, **options)
    return Workflow[Any, Any](fn, user_functions.name_of(fn) if name is None else name, options)
