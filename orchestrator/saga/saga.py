"""This module defines `Saga`, with which users declare a graph of steps, and hooks."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, Never, Protocol, Unpack, get_args, overload

from typing_extensions import TypeVar

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, LimitExceeded, short_repr
from orchestrator.limits import MAX_COUNT, MAX_STEPS, bounded, check_int, check_list_of, check_name
from orchestrator.saga import dramatiq_actors, type_conflicts, user_functions
from orchestrator.saga.annotations import Namespace
from orchestrator.saga.called_step import CalledStep
from orchestrator.saga.called_step_lookup import CalledSteps
from orchestrator.saga.codec import ANY_JSON, Codec
from orchestrator.saga.compiler import DEFAULT_GRACE_S, Program, compile_saga
from orchestrator.saga.function_types import Actor, In, Out, T
from orchestrator.saga.mermaid import flowchart
from orchestrator.saga.options import (
    ActionOptions,
    AllStepOptions,
    ConditionalOptions,
    OnlySkippableOptions,
    SkippableOptions,
    UnskippedOptions,
)
from orchestrator.saga.step import Step, hook_plan, name_of, step_plan
from orchestrator.saga.user_functions import Function

if TYPE_CHECKING:
    from orchestrator.saga.function_types import AsyncStepFunction, Each, StepFunction

F = TypeVar("F", bound=Callable[..., Any])
In_co = TypeVar("In_co", covariant=True)
# Each of these is None if a step, or one of its items, can be skipped, and is otherwise `Never`.
Skipped = TypeVar("Skipped", covariant=True)
SkippedItem = TypeVar("SkippedItem", covariant=True)


class StepDecorator(Protocol[In_co, Skipped]):
    """This protocol tells type checkers what `@saga.step(...)` returns."""

    @overload
    def __call__(self, fn: Step[T] | Actor[T], /) -> Step[T | Skipped]: ...
    @overload
    def __call__(self, fn: "AsyncStepFunction[In_co, T]", /) -> Step[T | Skipped]: ...
    @overload
    def __call__(self, fn: "StepFunction[In_co, T]", /) -> Step[T | Skipped]: ...


class EachDecorator(Protocol[In_co, SkippedItem, Skipped]):
    """This protocol tells type checkers that `@saga.step(each=...)` gives a step whose result is a list."""

    @overload
    def __call__(self, fn: Actor[T], /) -> Step[list[T | SkippedItem] | Skipped]: ...
    @overload
    def __call__(self, fn: "AsyncStepFunction[In_co, T]", /) -> Step[list[T | SkippedItem] | Skipped]: ...
    @overload
    def __call__(self, fn: "StepFunction[In_co, T]", /) -> Step[list[T | SkippedItem] | Skipped]: ...


class Saga(Generic[In, Out]):
    """A `Saga` is work made of steps, each of which may have a compensation that reverses it.

    `Saga(...)` declares the steps as a graph, and `@workflow` makes a `Saga` from a function.

    `input` is the type of a run's input. A run that has not ended within `timeout` is undone. `grace` is how
    long running steps get to stop once an undo begins. `steps` lists any `@step` that the saga's functions
    call without naming it in their code, so that every worker can find it.

    To a type checker, `Saga[Order, Receipt]` takes an `Order`, and its runs give a `Receipt`. `@workflow`
    infers both types. A graph's input type is inferred from `input`, and its result is `Any` unless you write
    `Saga[Order, Receipt](...)`.
    """

    @overload
    def __init__(
        self,
        name: str,
        *,
        input: type[In],
        version: int = 1,
        timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_S,
        steps: Iterable[CalledStep[..., Any]] = (),
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        *,
        input: object = None,
        version: int = 1,
        timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_S,
        steps: Iterable[CalledStep[..., Any]] = (),
    ) -> None: ...
    def __init__(
        self,
        name: str,
        *,
        input: Any = None,
        version: int = 1,
        timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_S,
        steps: Iterable[CalledStep[..., Any]] = (),
    ) -> None:
        self.name = check_name(name, "A saga's name", DefinitionError)
        self.version = check_int(version, f"The version of saga {name!r}", 0, MAX_COUNT, DefinitionError)
        self._settings: dict[str, Any] = {
            "grace": seconds(grace, f"The grace of saga {name!r}", DefinitionError)
        }
        if timeout is not None:
            what = f"The timeout of saga {name!r}"
            self._settings["timeout"] = seconds(timeout, what, DefinitionError, zero=False)
        self._hooks: dict[str, Function] = {}
        self._input_type, self._scope = input, Namespace(repr(input))
        self._input = ANY_JSON if input is None else None
        try:
            self._input_codec(imports=False)
        except DefinitionError as error:
            # A type that is declared further down is looked for again when the saga is first used.
            if not isinstance(error.__cause__, NameError):
                raise
        self._steps: dict[str, Step[Any]] = {}
        self._called = CalledSteps(self.name, check_list_of(steps, CalledStep, "steps"), self._functions)
        self._compiled: Program | None = None

    def __repr__(self) -> str:
        return f"Saga({self.name!r}, version={self.version})"

    # The forms differ only in the type of the step's result. See `options`.
    @overload
    def step(
        self, /, *, name: str | None = None, **options: Unpack[UnskippedOptions[In]]
    ) -> StepDecorator[In, Never]: ...
    @overload
    def step(
        self, /, *, name: str | None = None, **options: Unpack[ConditionalOptions[In]]
    ) -> StepDecorator[In, None]: ...
    @overload
    def step(
        self, /, *, name: str | None = None, **options: Unpack[SkippableOptions[In]]
    ) -> StepDecorator[In, None]: ...
    @overload
    def step(
        self, /, *, each: "Each[In]", name: str | None = None, **options: Unpack[UnskippedOptions[In]]
    ) -> EachDecorator[In, Never, Never]: ...
    @overload
    def step(
        self, /, *, each: "Each[In]", name: str | None = None, **options: Unpack[ConditionalOptions[In]]
    ) -> EachDecorator[In, Never, None]: ...
    @overload
    def step(
        self, /, *, each: "Each[In]", name: str | None = None, **options: Unpack[OnlySkippableOptions[In]]
    ) -> EachDecorator[In, None, Never]: ...
    @overload
    def step(
        self, /, *, each: "Each[In]", name: str | None = None, **options: Unpack[SkippableOptions[In]]
    ) -> EachDecorator[In, None, None]: ...
    @overload
    def step(
        self, fn: Step[T] | Actor[T], /, *, name: str | None = None, **options: Unpack[UnskippedOptions[In]]
    ) -> Step[T]: ...
    @overload
    def step(
        self,
        fn: "AsyncStepFunction[In, T]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[UnskippedOptions[In]],
    ) -> Step[T]: ...
    @overload
    def step(
        self,
        fn: "StepFunction[In, T]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[UnskippedOptions[In]],
    ) -> Step[T]: ...
    @overload
    def step(
        self, fn: Step[T] | Actor[T], /, *, name: str | None = None, **options: Unpack[ConditionalOptions[In]]
    ) -> Step[T | None]: ...
    @overload
    def step(
        self,
        fn: "AsyncStepFunction[In, T]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[ConditionalOptions[In]],
    ) -> Step[T | None]: ...
    @overload
    def step(
        self,
        fn: "StepFunction[In, T]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[ConditionalOptions[In]],
    ) -> Step[T | None]: ...
    @overload
    def step(
        self, fn: Step[T] | Actor[T], /, *, name: str | None = None, **options: Unpack[SkippableOptions[In]]
    ) -> Step[T | None]: ...
    @overload
    def step(
        self,
        fn: "AsyncStepFunction[In, T]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[SkippableOptions[In]],
    ) -> Step[T | None]: ...
    @overload
    def step(
        self,
        fn: "StepFunction[In, T]",
        /,
        *,
        name: str | None = None,
        **options: Unpack[SkippableOptions[In]],
    ) -> Step[T | None]: ...
    @overload
    def step(
        self,
        fn: Actor[T],
        /,
        *,
        each: "Each[In]",
        name: str | None = None,
        **options: Unpack[UnskippedOptions[In]],
    ) -> Step[list[T]]: ...
    @overload
    def step(
        self,
        fn: "AsyncStepFunction[In, T]",
        /,
        *,
        each: "Each[In]",
        name: str | None = None,
        **options: Unpack[UnskippedOptions[In]],
    ) -> Step[list[T]]: ...
    @overload
    def step(
        self,
        fn: "StepFunction[In, T]",
        /,
        *,
        each: "Each[In]",
        name: str | None = None,
        **options: Unpack[UnskippedOptions[In]],
    ) -> Step[list[T]]: ...
    @overload
    def step(
        self,
        fn: "StepFunction[In] | Actor[Any]",
        /,
        *,
        each: "Each[In]",
        name: str | None = None,
        **options: Unpack[ConditionalOptions[In]],
    ) -> Step[Any]: ...
    @overload
    def step(
        self,
        fn: "StepFunction[In] | Actor[Any]",
        /,
        *,
        each: "Each[In]",
        name: str | None = None,
        **options: Unpack[SkippableOptions[In]],
    ) -> Step[Any]: ...
    def step(self, fn: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
        """Declares `fn(ctx)` as a step of the saga.

        `after` names the steps that it follows. By default it follows the step that was declared just before.
        `fn` may also be a step of another saga or version, which is then reused with its name, options and
        compensation.
        """
        if fn is None:
            return lambda fn: self.step(fn, name=name, **options)
        if isinstance(fn, Step):
            return self._reuse(fn, fn.name if name is None else name, options)
        if isinstance(fn, Saga):
            raise DefinitionError(
                f"{fn!r} cannot be a step of saga {self.name!r}. Write a step that runs it with ctx.call."
            )
        fn, adapted = dramatiq_actors.adapt(fn, options)
        name = user_functions.name_of(fn) if name is None else name
        return self._add(name, Function(fn, ("ctx",), f"Step {name!r}"), adapted)

    def remote(
        self, name: str, *, compensate: bool = False, **options: Unpack[AllStepOptions[In]]
    ) -> Step[Any]:
        """Declares a step that an external agent (a program in any language) claims and executes.

        With `compensate`, the step has a compensation, which an external agent executes too.
        """
        step = self._add(name, None, options)
        if compensate:
            step._set_undo(None, {})
        return step

    @overload
    def on_end(self, fn: F, /, **options: Unpack[ActionOptions]) -> F: ...
    @overload
    def on_end(self, /, **options: Unpack[ActionOptions]) -> Callable[[F], F]: ...
    def on_end(self, fn: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
        """Declares `fn(ctx, status)` as a hook that runs after a run has ended, whatever the outcome."""
        return self._hook("on_end", fn, options)

    @overload
    def on_escalation(self, fn: F, /, **options: Unpack[ActionOptions]) -> F: ...
    @overload
    def on_escalation(self, /, **options: Unpack[ActionOptions]) -> Callable[[F], F]: ...
    def on_escalation(self, fn: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
        """Declares `fn(ctx, status)` as a hook that runs when a run is escalated to an operator.

        It also runs when a consensus that the run has opened, or waits for, is escalated. `status.error`
        says what has happened.
        """
        return self._hook("on_escalation", fn, options)

    @overload
    def on_question(self, fn: F, /, **options: Unpack[ActionOptions]) -> F: ...
    @overload
    def on_question(self, /, **options: Unpack[ActionOptions]) -> Callable[[F], F]: ...
    def on_question(self, fn: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
        """Declares `fn(ctx, question)` as a hook that runs once for each `Question` that a run asks."""
        return self._hook("on_question", fn, options)

    def mermaid(self) -> str:
        """Returns the saga's steps as a Mermaid flowchart."""
        return flowchart(self._program().graph)

    def _hook(self, name: str, fn: Any, options: ActionOptions) -> Any:
        if fn is None:
            return lambda fn: self._hook(name, fn, options)
        if name in self._hooks:
            raise DefinitionError(f"Saga {self.name!r} already has an {name} hook.")
        function = Function(fn, ("ctx", "question" if name == "on_question" else "status"), f"Hook {name!r}")
        self._settings[name], self._hooks[name] = hook_plan(name, options), function
        self._changed()
        return fn

    def _reuse(self, original: Step[Any], name: str, options: Any) -> Step[Any]:
        original._require_reusable()
        do = original._do and original._do.known_as(f"Step {name!r}")
        step = self._add(name, do, original._options | options)
        step._inherit_undo(original)
        return step

    def _add(self, name: str, do: Function | None, options: AllStepOptions) -> Step[Any]:
        name = check_name(name, f"A step's name in saga {self.name!r}", DefinitionError)
        if name in self._steps:
            raise DefinitionError(f"Saga {self.name!r} has two steps named {name!r}. Give one another name=.")
        if len(self._steps) >= MAX_STEPS:
            raise LimitExceeded(f"Saga {self.name!r} has more than {MAX_STEPS:,} steps, which is the limit.")
        plan = step_plan(name, self._after(name, options.get("after")), options, remote=do is None)
        self._steps[name] = step = Step[Any](plan, do, options, self._changed)
        self._changed()
        return step

    def _after(self, name: str, given: object) -> tuple[str, ...]:
        if given is None:
            return (next(reversed(self._steps)),) if self._steps else ()
        steps: list[Any] = (
            list(bounded(given, f"after= of step {name!r}", error=DefinitionError))
            if isinstance(given, Iterable) and not isinstance(given, str)
            else [given]
        )
        for step in steps:
            if not isinstance(step, Step | str):
                raise DefinitionError(
                    f"after= of step {name!r} takes steps or their names, not {short_repr(step)}."
                )
        names = dict.fromkeys(
            check_name(name_of(step), f"A name in after= of step {name!r}", DefinitionError) for step in steps
        )
        # Sort a set, because its order differs between processes and the plan's hash must not.
        return tuple(sorted(names) if isinstance(given, set | frozenset) else names)

    def _functions(self) -> list[Function]:
        return list(self._program().functions.values())

    def _changed(self) -> None:
        self._compiled = None

    def _input_codec(self, *, imports: bool = True) -> Codec:
        if self._input is None:
            what = f"The input of saga {self.name!r}"
            self._input = Codec(self._input_type, what, self._scope.names(), imports=imports)
            self._scope = Namespace()
        return self._input

    def _program(self) -> Program:
        if self._compiled is None:
            program = compile_saga(
                self.name,
                self.version,
                self._settings,
                self._input_codec(),
                self._steps,
                self._hooks,
                self._called,
            )
            self._check_type_arguments(program)
            self._compiled = program
        return self._compiled

    def _check_type_arguments(self, program: Program) -> None:
        """Raises if `Saga[Input, Result](...)` contradicts the saga, which a type checker cannot see."""
        input, result = (*get_args(getattr(self, "__orig_class__", None)), Any, Any)[:2]
        last = program.graph.plan.steps[-1]
        actual = list if last.each else program.results[last.name].annotation
        if type_conflicts.cannot_be(program.input.annotation, input):
            raise DefinitionError(
                f"Saga {self.name!r} is declared to take {type_conflicts.name_of(input)}, but its input= is "
                f"{type_conflicts.name_of(program.input.annotation)}."
            )
        if type_conflicts.cannot_be(actual, result):
            raise DefinitionError(
                f"Saga {self.name!r} is declared to give {type_conflicts.name_of(result)}, but its last "
                f"step, {last.name!r}, gives {type_conflicts.name_of(actual)}."
            )
