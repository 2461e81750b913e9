"""A compiled saga: the plan that is recorded, and the code and types that only this process has."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from orchestrator.errors import DefinitionError, nearest
from orchestrator.events.plan import OnFailure, Plan, StepPlan
from orchestrator.limits import check_key
from orchestrator.rules.graph import Code, Graph
from orchestrator.saga.codec import ANY_JSON, Codec
from orchestrator.saga.options import step_plan
from orchestrator.saga.retry import Retry
from orchestrator.saga.step import Function, Step

DEFAULT_GRACE_S = 10.0
_MAX_CYCLE_SHOWN = 12


@dataclass(frozen=True, slots=True)
class Program:
    graph: Graph
    input: Codec
    results: dict[str, Codec]
    functions: dict[Code, Function]


def compile_saga(
    name: str, version: int, grace: float, input: Codec, steps: Mapping[str, Step[Any]]
) -> Program:
    if not steps:
        raise DefinitionError(f"Saga {name!r} has no steps. Declare them before you make the Orchestrator.")
    plans, results, functions = [], {}, {}
    for step in steps.values():
        plan, do, undo, results[step.name] = step._compile()
        plans.append(plan)
        for compensation, function in ((False, do), (True, undo)):
            if function is not None:
                functions[Code(name, version, step.name, compensation)] = function
    _check_graph(name, plans)
    return Program(_graph(name, version, grace, plans), input, results, functions)


@lru_cache(maxsize=1_024)
def lone_task(name: str, queue: str, retry: Retry | None, on_failure: OnFailure) -> Program:
    """A saga of one remote step."""
    plan = step_plan(name, (), {"queue": queue, "retry": retry, "on_failure": on_failure}, remote=True)
    return Program(_graph(name, 1, DEFAULT_GRACE_S, [plan]), ANY_JSON, {}, {})


def _graph(name: str, version: int, grace: float, steps: list[StepPlan]) -> Graph:
    plan = Plan(saga=name, version=version, grace=grace, steps=tuple(steps))
    graph = Graph(plan, plan.digest())
    for node in graph.nodes.values():
        for action in filter(None, (node.do, node.undo)):
            check_key(action.lane, f"The names of step {node.name!r}, its saga and its queue")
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
