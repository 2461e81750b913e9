"""A compiled saga: the plan that is recorded, and the code and types that only this process has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import Any, TypeAlias

from orchestrator.errors import DefinitionError, InvalidInput, nearest
from orchestrator.events.plan import OnFailure, Plan, StepPlan
from orchestrator.limits import check_key
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import Code
from orchestrator.saga.codec import ANY_JSON, Codec, codec_of
from orchestrator.saga.function import Function
from orchestrator.saga.retry import Retry
from orchestrator.saga.step import AllStepOptions, Section, Step, own_settings, step_plan

DEFAULT_GRACE_S = 10.0
_MAX_CYCLE_SHOWN = 12

# The step, section and name of each setting that the code gives. None if that is unknown: any may be.
Own: TypeAlias = frozenset[tuple[str, Section, str]] | None


@dataclass(frozen=True, slots=True)
class Program:
    """`results` and `items` are by step. Under `each`, a result's type is that of one item's."""

    graph: Graph
    input: Codec
    results: dict[str, Codec]
    items: dict[str, Codec]
    functions: dict[Code, Function]
    own: Own = None

    def model(self, name: str) -> type | None:
        """The one class of this name within the types of the saga's input, results and items."""
        codecs = (self.input, *self.results.values(), *self.items.values())
        found = {each for codec in codecs for each in codec.classes if each.__name__ == name}
        return found.pop() if len(found) == 1 else None

    def item_codec(self, step: str, model: str | None) -> Codec:
        """`each=lambda ctx: ctx.input.lines` has no annotation, so the log names its items' class."""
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
) -> Program:
    if not steps:
        raise DefinitionError(f"Saga {name!r} has no steps. Declare them before you make the Orchestrator.")
    plans, results, items = [], {}, {}
    functions = {Code(name, version, hook, "hook"): function for hook, function in hooks.items()}
    for step in steps.values():
        plan, parts, results[step.name], items[step.name] = step._compile()
        plans.append(plan)
        functions |= {Code(name, version, step.name, part): function for part, function in parts.items()}
    _check_graph(name, plans)
    graph = graph_of(Plan(saga=name, version=version, steps=tuple(plans), **settings))
    own = (own_settings(step.name, step._options, step._undo_options or {}) for step in steps.values())
    return Program(graph, input, results, items, functions, frozenset(chain.from_iterable(own)))


def lone_task(
    name: str,
    queue: str,
    retry: Retry | None,
    on_failure: OnFailure,
    requires: tuple[str, ...],
    pin: str | None,
) -> Program:
    """A saga of one remote step."""
    # A Retry that spells out a default equals one that leaves it out, but a policy file treats them apart.
    given = retry._given if isinstance(retry, Retry) else frozenset()
    return _lone_task(name, queue, retry, on_failure, requires, pin, given)


@lru_cache(maxsize=1_024)
def _lone_task(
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
    return Program(graph, ANY_JSON, {}, {}, {})


def graph_of(plan: Plan) -> Graph:
    graph = Graph(plan, plan.digest())
    for node, _, action in graph.actions():
        check_key(action.lane, f"The names of step {node.name!r}, its saga, queue, breaker, tags and pin")
    return graph


def _check_graph(saga: str, steps: list[StepPlan]) -> None:
    after = {step.name: step.after for step in steps}
    for step in steps:
        for name in step.after:
            if name not in after:
                raise DefinitionError(
                    f"Step {step.name!r} of saga {saga!r} comes after {name!r}, which it does not have."
                    + nearest(name, after.keys() - {step.name})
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
