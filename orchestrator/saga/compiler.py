"""This module compiles a saga into a `Program`.

A program has the saga's plan (its steps and settings, as data to store), and the functions and types that
stay in memory.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

from orchestrator.errors import DefinitionError, InvalidInput, did_you_mean
from orchestrator.events.plan import OnFailure, Plan, StepPlan
from orchestrator.limits import check_index_entry
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import CALL_PARTS, CodeRef
from orchestrator.rules.state import TaskState
from orchestrator.saga.called_step_lookup import CalledSteps
from orchestrator.saga.codec import ANY_JSON, Codec, codec_of
from orchestrator.saga.options import AllStepOptions
from orchestrator.saga.retry import Retry
from orchestrator.saga.step import Section, Step, own_settings, step_plan
from orchestrator.saga.user_functions import Function

DEFAULT_GRACE_S = 10.0
_MAX_CYCLE_SHOWN = 12

# The settings that a saga's code gives explicitly, each as (step, section, name). None means that they are
# unknown, so every setting is treated as explicit.
CodeSettings: TypeAlias = frozenset[tuple[str, Section, str]] | None


class EntityState(NamedTuple):
    """An `EntityState` has the codec for an entity's state, and the function that makes its first state."""

    codec: Codec
    first: Callable[[], Any]


class WorkflowSignature(NamedTuple):
    """A `WorkflowSignature` says what a workflow's function takes after `ctx`: a state, and then an input."""

    state: EntityState | None
    takes_input: bool
    # The input's parameter has a default, which stands in for a missing input.
    has_default: bool


@dataclass(frozen=True, slots=True)
class Program:
    """A `Program` is a compiled saga: its graph of steps, its functions, and JSON codecs for its values.

    `results` and `items` hold the codecs for each step's result and for its fan-out items, by step name. For
    a fan-out step, `results` has the codec for the result of one item. `own` lists the settings that the
    saga's code gives explicitly, which take precedence over a policy file's general settings.
    """

    graph: Graph
    input: Codec
    results: dict[str, Codec]
    items: dict[str, Codec]
    functions: dict[CodeRef, Function]
    own: CodeSettings = None
    called: CalledSteps | None = None
    workflow: WorkflowSignature | None = None

    def function(self, code: CodeRef) -> Function | None:
        """Returns one of the saga's functions, or a function of a step that the saga calls."""
        if (function := self.functions.get(code)) is not None or not code.is_called:
            return function
        step = self.called and self.called.find(code.step)
        return step._function(code.part) if step else None

    def codes(self) -> list[CodeRef]:
        """Returns an identifier for each function of the saga, and of the steps that it calls."""
        plan, steps = self.graph.plan, self.called.all() if self.called else []
        parts = ((step, part) for step in steps for part in CALL_PARTS.values() if step._function(part))
        return [*self.functions, *(CodeRef(plan.saga, plan.version, step.name, part) for step, part in parts)]

    def result_codec(self, task: TaskState) -> Codec | None:
        """Returns the codec for the result of a task's step, or None if this code lacks that step."""
        if task.step_call is None:
            return self.results.get(task.node.name)
        step = self.called and self.called.find(task.node.plan.name)
        return step._result_codec() if step else None

    def model(self, name: str) -> type | None:
        """Returns the class of this name among the saga's input, result and fan-out item types.

        Returns None unless there is exactly one such class.
        """
        codecs = (self.input, *self.results.values(), *self.items.values())
        found = {each for codec in codecs for each in codec.classes if each.__name__ == name}
        return found.pop() if len(found) == 1 else None

    def item_codec(self, step: str, model: str | None) -> Codec:
        """Returns the JSON codec for the items that a step fans out over.

        An `each` function such as `lambda ctx: ctx.input.lines` has no annotation, so the event log records
        the name of the items' class, which is passed as `model`.
        """
        if model is None or self.items[step] is not ANY_JSON:
            return self.items[step]
        if (kind := self.model(model)) is None:
            raise InvalidInput(
                f"The items of step {step!r} are of class {model}, which the saga no longer has."
            )
        return codec_of(kind, model)


def compile_saga(
    name: str,
    version: int,
    settings: Mapping[str, Any],
    input: Codec,
    steps: Mapping[str, Step[Any]],
    hooks: Mapping[str, Function],
    called: CalledSteps,
) -> Program:
    """Checks that a saga's steps form a valid graph, and returns the compiled saga."""
    if not steps:
        raise DefinitionError(f"Saga {name!r} has no steps. Declare them before you make the Orchestrator.")
    plans, results, items = [], {}, {}
    functions = {CodeRef(name, version, hook, "hook"): function for hook, function in hooks.items()}
    for step in steps.values():
        plan, parts, results[step.name], items[step.name] = step._compile()
        plans.append(plan)
        functions |= {CodeRef(name, version, step.name, part): function for part, function in parts.items()}
    _check_graph(name, plans)
    graph = graph_of(Plan(saga=name, version=version, steps=tuple(plans), **settings))
    own = (own_settings(step.name, step._options, step._undo_options or {}) for step in steps.values())
    return Program(graph, input, results, items, functions, frozenset(chain.from_iterable(own)), called)


def standalone_task(
    name: str,
    queue: str,
    retry: Retry | None,
    on_failure: OnFailure,
    requires: tuple[str, ...],
    pin: str | None,
) -> Program:
    """Returns the compiled saga for a task from `app.enqueue`: one step, for an external program to run."""
    # `Retry(max_attempts=3)` equals `Retry()`, but a policy file overrides only the second. So the cache's
    # key includes the names of the arguments.
    given = retry._given if isinstance(retry, Retry) else frozenset()
    return _standalone_task(name, queue, retry, on_failure, requires, pin, given)


@lru_cache(maxsize=1_024)
def _standalone_task(
    name: str,
    queue: str,
    retry: Retry | None,
    on_failure: OnFailure,
    requires: tuple[str, ...],
    pin: str | None,
    given: frozenset[str],
) -> Program:
    options = AllStepOptions(queue=queue, retry=retry, on_failure=on_failure, requires=requires, pin=pin)
    step = step_plan(name, (), options, remote=True)
    graph = graph_of(Plan(saga=name, version=1, grace=DEFAULT_GRACE_S, steps=(step,)))
    return replace(without_code(graph), own=frozenset((name, "do", key) for key in given))


def without_code(graph: Graph) -> Program:
    """Returns a compiled saga with no functions, for a stored definition whose code this process lacks."""
    return Program(graph, ANY_JSON, {}, {}, {})


def graph_of(plan: Plan) -> Graph:
    """Returns the graph of steps for a saga's stored definition.

    Raises if the names that route a step's tasks to workers, such as its queue and tags, are together too
    long for a database index.
    """
    graph = Graph(plan, plan.digest())
    for node, _, action in graph.actions():
        check_index_entry(
            action.lane, f"The names of step {node.name!r}, its saga, queue, breaker, tags and pin"
        )
    return graph


def _check_graph(saga: str, steps: list[StepPlan]) -> None:
    after = {step.name: step.after for step in steps}
    for step in steps:
        for name in step.after:
            if name not in after:
                raise DefinitionError(
                    f"Step {step.name!r} of saga {saga!r} comes after {name!r}, which it does not have."
                    + did_you_mean(name, after.keys() - {step.name})
                )
    try:
        TopologicalSorter(after).prepare()
    except CycleError as error:
        cycle = [repr(name) for name in error.args[1]]
        if len(cycle) > _MAX_CYCLE_SHOWN:
            cycle[_MAX_CYCLE_SHOWN - 1 : -1] = ["..."]
        raise DefinitionError(
            f"Saga {saga!r} has a cycle: {' -> '.join(cycle)}. A step without after= follows the one "
            "declared just before it; write after=[] for a step that follows none."
        ) from None
