"""Lays policies over a plan, setting by setting: a step's own over its saga's, and those over all steps'."""

from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

from orchestrator.events.plan import ActionPlan, Plan, StepPlan
from orchestrator.limits import MAX_NAME_CHARS
from orchestrator.rules.graph import Graph
from orchestrator.saga import breaker
from orchestrator.saga.program import Program, graph_of

_MAX_KEPT = 1_024


@dataclass(slots=True)
class Scope:
    """What is said of all steps, of one saga's, or of one step. `within` are its sagas or its steps."""

    # By section: retry, breaker, action, run, and those of a compensation, undo_retry and undo_action.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    within: dict[str, "Scope"] = field(default_factory=dict)


class Policies:
    def __init__(self, everything: Scope) -> None:
        self._everything = everything
        self._graphs: dict[str, Graph] = {}

    def apply(self, program: Program) -> Program:
        graph = self._graphs.get(program.graph.digest)
        if graph is None:
            if len(self._graphs) >= _MAX_KEPT:
                self._graphs.clear()
            graph = self._graphs[program.graph.digest] = graph_of(_plan(program.graph.plan, self._everything))
        return replace(program, graph=graph)


def _plan(plan: Plan, everything: Scope) -> Plan:
    saga = everything.within.get(plan.saga, Scope())
    steps = tuple(
        _step(plan.saga, step, [everything, saga, saga.within.get(step.name, Scope())]) for step in plan.steps
    )
    return plan.model_copy(update={"steps": steps, **_said([everything, saga], "run")})


def _step(saga: str, step: StepPlan, scopes: list[Scope]) -> StepPlan:
    changes: dict[str, Any] = {"do": _action(step.do, scopes, "")}
    if step.undo is not None:
        changes["undo"] = _action(step.undo, scopes, "undo_")
    if any("breaker" in scope.settings for scope in scopes):
        said = _said(scopes, "breaker")
        enabled = said.pop("enabled", True)
        own = step.breaker or breaker.plan_of(breaker.Breaker(_breaker_name(saga, step.name)))
        changes["breaker"] = own.model_copy(update=said) if enabled else None
    return step.model_copy(update=changes)


def _action(action: ActionPlan, scopes: list[Scope], prefix: str) -> ActionPlan:
    said = _said(scopes, f"{prefix}retry")
    retry = action.retry.model_copy(update=said)
    if retry.initial_delay > retry.max_delay:
        # The one that the file gives wins over the one that it does not.
        capped = "max_delay" in said and "initial_delay" not in said
        delay = retry.max_delay if capped else retry.initial_delay
        retry = retry.model_copy(update={"initial_delay": delay, "max_delay": delay})
    return action.model_copy(update={"retry": retry, **_said(scopes, f"{prefix}action")})


def _said(scopes: list[Scope], section: str) -> dict[str, Any]:
    return {key: value for scope in scopes for key, value in scope.settings.get(section, {}).items()}


def _breaker_name(saga: str, step: str) -> str:
    name = f"{saga}.{step}"
    return name if len(name) <= MAX_NAME_CHARS else f"{name[:200]}-{sha256(name.encode()).hexdigest()[:16]}"
