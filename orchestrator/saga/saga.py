"""A saga as users declare it.

MERGED: A saga's graph as a Mermaid flowchart.
"""

import re
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Protocol, TypeVar, Unpack, overload

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, LimitExceeded, shown
from orchestrator.limits import MAX_COUNT, MAX_STEPS, bounded, check_int, check_name
from orchestrator.rules.graph import Graph, Node
from orchestrator.saga import dramatiq_actors, function
from orchestrator.saga.annotations import Namespace
from orchestrator.saga.codec import ANY_JSON, Codec
from orchestrator.saga.function import Function
from orchestrator.saga.program import DEFAULT_GRACE_S, Program, compile_saga
from orchestrator.saga.step import (
    ActionOptions,
    AllStepOptions,
    Each,
    Step,
    StepOptions,
    hook_plan,
    name_of,
    step_plan,
)

_COLOURS = {
    "#c8e6c9": ("completed",),
    "#bbdefb": ("preparing", "ready", "running", "waiting", "delayed"),
    "#ffe0b2": ("compensating", "compensated", "cancelled", "skipped"),
    "#ffcdd2": ("failed", "escalated"),
}
# All else in a name is written by its number, so that it cannot be read as Mermaid, Markdown or HTML.
_SPECIAL = re.compile(r"[^\w .,/-]|(?<![^\W_])_|_(?![^\W_])")


def flowchart(graph: Graph, statuses: Mapping[str, str] | None = None) -> str:
    """With its steps' `statuses`, it is a run's."""
    nodes, statuses = graph.nodes.values(), statuses or {}
    lines = [f's{node.index}["{_label(node, statuses.get(node.name))}"]' for node in nodes]
    lines += [f"s{graph.nodes[name].index} --> s{node.index}" for node in nodes for name in node.after]
    for number, (colour, alike) in enumerate(_COLOURS.items()):
        if members := [f"s{node.index}" for node in nodes if statuses.get(node.name) in alike]:
            lines += [f"classDef c{number} fill:{colour},color:#000", f"class {','.join(members)} c{number}"]
    return "\n    ".join(["flowchart TD", *lines])


def _label(node: Node, status: str | None) -> str:
    plan = node.plan
    traits = {"each": plan.each, "when": plan.when, "pivot": plan.pivot, "remote": plan.remote}
    notes = [*(trait for trait, has in traits.items() if has), *([status] if status else [])]
    name = _SPECIAL.sub(lambda match: f"#{ord(match[0])};", node.name)
    return f"{name}<br>{', '.join(notes)}" if notes else name


T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class StepDecorator(Protocol):
    @overload
    def __call__(self, fn: Callable[..., Coroutine[Any, Any, T]], /) -> Step[T]: ...
    @overload
    def __call__(self, fn: Callable[..., T], /) -> Step[T]: ...


class EachDecorator(Protocol):
    @overload
    def __call__(self, fn: Callable[..., Coroutine[Any, Any, T]], /) -> Step[list[T]]: ...
    @overload
    def __call__(self, fn: Callable[..., T], /) -> Step[list[T]]: ...


class Saga:
    """A graph of steps, each with an optional undo.

    `input` is the type of a run's input. A run that has not ended within `timeout` is undone.
    `grace` is how long running steps get to stop once an undo begins.
    """

    def __init__(
        self,
        name: str,
        *,
        input: Any = None,
        version: int = 1,
        timeout: Duration | None = None,
        grace: Duration = DEFAULT_GRACE_S,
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
        self._compiled: Program | None = None

    def __repr__(self) -> str:
        return f"Saga({self.name!r}, version={self.version})"

    @overload
    def step(self, fn: Step[T], /, *, name: str | None = None, **options: Unpack[StepOptions]) -> Step[T]: ...
    @overload
    def step(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        /,
        *,
        name: str | None = None,
        **options: Unpack[StepOptions],
    ) -> Step[T]: ...
    @overload
    def step(
        self, fn: Callable[..., T], /, *, name: str | None = None, **options: Unpack[StepOptions]
    ) -> Step[T]: ...
    @overload
    def step(self, /, *, name: str | None = None, **options: Unpack[StepOptions]) -> StepDecorator: ...
    @overload
    def step(
        self,
        fn: Callable[..., Coroutine[Any, Any, T]],
        /,
        *,
        each: Each,
        name: str | None = None,
        **options: Unpack[StepOptions],
    ) -> Step[list[T]]: ...
    @overload
    def step(
        self, fn: Callable[..., T], /, *, each: Each, name: str | None = None, **options: Unpack[StepOptions]
    ) -> Step[list[T]]: ...
    @overload
    def step(
        self, /, *, each: Each, name: str | None = None, **options: Unpack[StepOptions]
    ) -> EachDecorator: ...
    def step(self, fn: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
        """Declare `fn(ctx)` as a step. Without `after`, it follows the step declared just before.

        Given a step of another saga or version, it takes that over with its name, keywords and undo.
        """
        if fn is None:
            return lambda fn: self.step(fn, name=name, **options)
        if isinstance(fn, Step):
            return self._take_over(fn, fn.name if name is None else name, options)
        fn, adapted = dramatiq_actors.adapt(fn, options)
        name = function.name_of(fn) if name is None else name
        return self._add(name, Function(fn, ("ctx",), f"Step {name!r}"), adapted)

    def remote(self, name: str, *, compensate: bool = False, **options: Unpack[AllStepOptions]) -> Step[Any]:
        """Declare a step that an outside agent claims. With `compensate`, an agent claims its undo too."""
        step = self._add(name, None, options)
        if compensate:
            step._set_undo(None, {})
        return step

    @overload
    def on_end(self, fn: F, /, **options: Unpack[ActionOptions]) -> F: ...
    @overload
    def on_end(self, /, **options: Unpack[ActionOptions]) -> Callable[[F], F]: ...
    def on_end(self, fn: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
        """Declare `fn(ctx, status)`, a task that runs once a run has ended, in whatever way."""
        return self._hook("on_end", fn, options)

    @overload
    def on_escalation(self, fn: F, /, **options: Unpack[ActionOptions]) -> F: ...
    @overload
    def on_escalation(self, /, **options: Unpack[ActionOptions]) -> Callable[[F], F]: ...
    def on_escalation(self, fn: Any = None, /, **options: Unpack[ActionOptions]) -> Any:
        """Declare `fn(ctx, status)`, a task that runs when a run needs a person."""
        return self._hook("on_escalation", fn, options)

    def mermaid(self) -> str:
        """Its graph as a Mermaid flowchart."""
        return flowchart(self._program().graph)

    def _hook(self, name: str, fn: Any, options: ActionOptions) -> Any:
        if fn is None:
            return lambda fn: self._hook(name, fn, options)
        if name in self._hooks:
            raise DefinitionError(f"Saga {self.name!r} already has an {name} hook.")
        function = Function(fn, ("ctx", "status"), f"Hook {name!r}")
        self._settings[name], self._hooks[name] = hook_plan(name, options), function
        self._changed()
        return fn

    def _take_over(self, original: Step[Any], name: str, options: Any) -> Step[Any]:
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
                    f"after= of step {name!r} takes steps or their names, not {shown(step)}."
                )
        names = dict.fromkeys(
            check_name(name_of(step), f"A name in after= of step {name!r}", DefinitionError) for step in steps
        )
        # A set's order differs between processes, and the plan's hash must not.
        return tuple(sorted(names) if isinstance(given, set | frozenset) else names)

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
            self._compiled = compile_saga(
                self.name, self.version, self._settings, self._input_codec(), self._steps, self._hooks
            )
        return self._compiled
