"""This module defines `@workflow`, which declares a saga as a plain function that calls steps."""

import dis
import inspect
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from inspect import Parameter
from itertools import pairwise
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn, Optional, Protocol, TypedDict, Unpack, overload

from orchestrator.durations import Duration
from orchestrator.errors import DefinitionError
from orchestrator.saga import type_conflicts, user_functions
from orchestrator.saga.called_step import CalledStep, refuse_declared
from orchestrator.saga.codec import Codec, codec_of
from orchestrator.saga.compiler import EntityState, Program, WorkflowSignature
from orchestrator.saga.function_types import In, Out
from orchestrator.saga.parameters import Parameters
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import refuse_unknown
from orchestrator.saga.user_functions import Function

if TYPE_CHECKING:
    from orchestrator.saga.function_types import Context


class WorkflowOptions(TypedDict, total=False):
    """These are the keyword options of a workflow, and of an entity's handler."""

    version: int
    timeout: Duration | None
    grace: Duration
    queue: str
    retry: Retry
    steps: Iterable[CalledStep[..., Any]]


class Workflow(Saga[In, Out]):
    """A `Workflow` is the `Saga` that `@workflow` returns. `fn` is the function that you wrote.

    To a type checker, `Workflow[Order, Receipt]` takes an `Order`, and its runs give a `Receipt`.
    """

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
        refuse_declared(fn, what)
        function = Function(fn, first, what, more=True)
        self.fn, self.__doc__, self._state = fn, fn.__doc__, state
        self._parameters = Parameters(fn, len(first), what)
        self._parameters.require_ctx_first()
        self._input_parameter = self._only_parameter(what)
        if state:
            _refuse_rebound_state(fn, what)
        settings: Any = dict(options)
        own: Any = {option: settings.pop(option) for option in ("queue", "retry") if option in settings}
        super().__init__(name, **settings)
        self._settings["workflow"], self._input = True, None
        self._add(name, function, {"queue": "default"} | own)
        # See `Step.__init__`.
        with suppress(DefinitionError):
            self._input_codec(imports=False)
        claimed = type_conflicts.input_of(self._parameters.skipped_type(0))
        if self._input and type_conflicts.cannot_be(self._input.annotation, claimed):
            raise DefinitionError(
                f"{what} takes its input as {type_conflicts.name_of(self._input.annotation)}, but its ctx is "
                f"annotated as Context[{type_conflicts.name_of(claimed)}]."
            )

    def __repr__(self) -> str:
        return f"Workflow({self.name!r}, version={self.version})"

    def __call__(self, *args: NoReturn, **kwargs: NoReturn) -> NoReturn:
        if self._state is not None:
            raise DefinitionError(
                f"Handler {self.name!r} cannot be called directly. Call it through app.entity(entity, key) "
                "or ctx.entity(entity, key), or test its function, which is its attribute fn."
            )
        raise DefinitionError(
            f"Workflow {self.name!r} cannot be called directly. Start it with app.run({self.name}, input) or "
            f"app.start, or from another workflow with ctx.call({self.name}, input)."
        )

    def _only_parameter(self, what: str) -> Parameter | None:
        """Returns the parameter that receives the run's input. Raises if the function needs any other."""
        positional = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
        parameters = list(self._parameters.signature.parameters.values())
        # A decorator's wrapper may hide the input's parameter behind `*args`.
        takes_one = parameters and parameters[0].kind in (*positional, Parameter.VAR_POSITIONAL)
        own = parameters.pop(0) if takes_one else None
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
                f"Workflow {self.name!r} is a function, so it has no graph to add {name!r} to. Declare the "
                "step with @step, and call it."
            )
        return ()

    def _input_codec(self, *, imports: bool = True) -> Codec:
        if self._input is None:
            what, parameter, hint = f"The input of workflow {self.name!r}", self._input_parameter, Any
            if parameter is not None and parameter.kind != Parameter.VAR_POSITIONAL:
                hint = self._parameters.type_of(parameter.name, imports=imports)
            if hint is Any:
                hint = type_conflicts.input_of(self._parameters.ctx_type(imports=imports))
            if hint is not Any and self._has_default():
                hint = Optional[hint]  # type: ignore[assignment]  # noqa: UP045
            self._input = codec_of(hint, what, self._parameters.local_names(), imports=imports)
            self._parameters.close()
        return self._input

    def _has_default(self) -> bool:
        """Returns whether the function can be called without the input that it takes."""
        own = self._input_parameter
        return own is not None and (own.default is not own.empty or own.kind == Parameter.VAR_POSITIONAL)

    def _program(self) -> Program:
        if self._compiled is None or self._compiled.workflow is None:
            state = self._state and self._state()
            signature = WorkflowSignature(state, self._input_parameter is not None, self._has_default())
            self._compiled = replace(super()._program(), workflow=signature)
        return self._compiled


def _refuse_rebound_state(fn: Callable[..., Any], what: str) -> None:
    """Raises if a handler assigns to its `state` parameter, which would leave the entity's state as it is."""
    if not isinstance(fn := inspect.unwrap(fn), FunctionType) or fn.__code__.co_argcount < 2:
        return
    name = fn.__code__.co_varnames[1]
    for before, each in pairwise(dis.get_instructions(fn)):
        # An instruction may stand for two, and then has two names. `state += ...` changes a list in place.
        stored = each.argval[: each.opname.count("STORE")] if type(each.argval) is tuple else [each.argval]
        is_store = each.opname.startswith(("STORE_FAST", "STORE_DEREF")) and name in stored
        if is_store and not (before.opname == "BINARY_OP" and before.argrepr.endswith("=")):
            raise DefinitionError(
                f"{what} assigns to {name!r}, which does not change the entity. Change the state in place, "
                f"as in {name}.count = 1."
            )


class WorkflowDecorator(Protocol):
    """This protocol tells type checkers what `@workflow(...)` returns."""

    @overload
    def __call__(self, fn: "Callable[[Context, In], Coroutine[Any, Any, Out]]", /) -> Workflow[In, Out]: ...
    @overload
    def __call__(self, fn: "Callable[[Context[In]], Coroutine[Any, Any, Out]]", /) -> Workflow[In, Out]: ...
    @overload
    def __call__(self, fn: "Callable[[Context, In], Out]", /) -> Workflow[In, Out]: ...
    @overload
    def __call__(self, fn: "Callable[[Context[In]], Out]", /) -> Workflow[In, Out]: ...


@overload
def workflow(
    fn: "Callable[[Context, In], Coroutine[Any, Any, Out]]",
    /,
    *,
    name: str | None = None,
    **options: Unpack[WorkflowOptions],
) -> Workflow[In, Out]: ...
@overload
def workflow(
    fn: "Callable[[Context[In]], Coroutine[Any, Any, Out]]",
    /,
    *,
    name: str | None = None,
    **options: Unpack[WorkflowOptions],
) -> Workflow[In, Out]: ...
@overload
def workflow(
    fn: "Callable[[Context, In], Out]", /, *, name: str | None = None, **options: Unpack[WorkflowOptions]
) -> Workflow[In, Out]: ...
@overload
def workflow(
    fn: "Callable[[Context[In]], Out]", /, *, name: str | None = None, **options: Unpack[WorkflowOptions]
) -> Workflow[In, Out]: ...
@overload
def workflow(*, name: str | None = None, **options: Unpack[WorkflowOptions]) -> WorkflowDecorator: ...
def workflow(fn: Any = None, /, *, name: str | None = None, **options: Unpack[WorkflowOptions]) -> Any:
    """Declares `fn(ctx, input)` or `fn(ctx)` as a saga. Its return value is the run's result.

    If the function raises, or the run is cancelled, the steps that it has called are undone. `queue` is the
    queue of the function, and of those steps that name none. `retry` applies when one of the function's own
    checkpoints fails, as an agent's model call can. The other options are those of `Saga`.
    """
    if fn is None:
        return lambda fn: workflow(fn, name=name, **options)
    return Workflow[Any, Any](fn, user_functions.name_of(fn) if name is None else name, options)
