"""Lays policies over a plan, setting by setting. The most specific one wins.

From the least specific: the file's setting for all steps, the file's for the saga, the step's own in its
code, and the file's for that step.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple

from orchestrator.events.plan import ActionPlan, BreakerPlan, Plan, RetryPlan, StepPlan, TaskPolicy
from orchestrator.events.types import Role
from orchestrator.limits import MAX_NAME_CHARS
from orchestrator.rules.graph import Graph
from orchestrator.saga import breaker
from orchestrator.saga.program import Own, Program, graph_of
from orchestrator.saga.step import Section

_MAX_KEPT = 1_024
_DEFAULT, _ALL_STEPS, _SAGA, _CODE, _STEP = range(5)


@dataclass(slots=True)
class PolicyScope:
    """What is said of all steps, of one saga's, or of one step. `within` are its sagas or its steps."""

    # By section: retry, breaker, action, run, and those of a compensation, undo_retry and undo_action.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    within: dict[str, "PolicyScope"] = field(default_factory=dict)

    def has(self, section: str) -> bool:
        return section in self.settings or any(each.has(section) for each in self.within.values())


class _Setting(NamedTuple):
    """A value from the file, and how specific its scope is."""

    value: Any
    rank: int


class Policies:
    def __init__(self, everything: PolicyScope) -> None:
        self._everything = everything
        self._graphs: dict[tuple[str, Own], Graph] = {}

    @property
    def has_settings_for_starts(self) -> bool:
        """Whether it has any that a claim cannot carry."""
        return self._everything.has("breaker") or self._everything.has("run")

    def apply(self, program: Program) -> Program:
        key = program.graph.digest, program.own
        if (graph := self._graphs.get(key)) is None:
            if len(self._graphs) >= _MAX_KEPT:
                self._graphs.clear()
            graph = self._graphs[key] = graph_of(self._plan(program.graph.plan, program.own))
        return replace(program, graph=graph)

    def for_task(self, saga: str, step: StepPlan, role: Role, own: Own) -> TaskPolicy:
        """For a task of a step as a run has recorded it, which another file may have changed already."""
        tuner = self._tuner(saga, step.name, own)
        undo = step.undo if role == "undo" else None
        action = tuner.action(undo or step.do, is_undo=undo is not None)
        # A step's timeout is not for its preparation or its fallback.
        timeout = action.timeout if role in ("do", "undo") else None
        return TaskPolicy(retry=action.retry, timeout=timeout, on_failure=step.on_failure)

    def _plan(self, plan: Plan, own: Own) -> Plan:
        changes = {"steps": tuple(self._tuner(plan.saga, step.name, own).step(step) for step in plan.steps)}
        if plan.timeout is None:
            changes |= self._everything.settings.get("run", {})
        saga = self._everything.within.get(plan.saga, PolicyScope())
        return plan.model_copy(update=changes | saga.settings.get("run", {}))

    def _tuner(self, saga: str, step: str, own: Own) -> "_StepPolicy":
        of_saga = self._everything.within.get(saga, PolicyScope())
        scopes = {
            _ALL_STEPS: self._everything,
            _SAGA: of_saga,
            _STEP: of_saga.within.get(step, PolicyScope()),
        }
        return _StepPolicy(saga, step, scopes, own)


class _StepPolicy(NamedTuple):
    """The scopes that bear on one step, by rank."""

    saga: str
    name: str
    scopes: dict[int, PolicyScope]
    own: Own

    def step(self, step: StepPlan) -> StepPlan:
        changes = {
            "do": self.action(step.do, is_undo=False),
            "undo": step.undo and self.action(step.undo, is_undo=True),
            "breaker": self._breaker(step.breaker),
        }
        return step.model_copy(update=changes)

    def action(self, action: ActionPlan, *, is_undo: bool) -> ActionPlan:
        section: Section = "undo" if is_undo else "do"
        held = dict.fromkeys(action.set_for_saga, _SAGA)
        held |= self._in_code(section, [*RetryPlan.model_fields, "timeout"])
        held |= dict.fromkeys(action.set_for_step, _STEP)
        said = self._said(["undo_retry", "undo_action"] if is_undo else ["retry", "action"], held)
        ranks = held | {key: each.rank for key, each in said.items()}
        values = {key: each.value for key, each in said.items()}
        timeout = values.pop("timeout", action.timeout)
        retry = action.retry.model_copy(update=values)
        if retry.initial_delay > retry.max_delay:
            is_capped = ranks.get("max_delay", _DEFAULT) > ranks.get("initial_delay", _DEFAULT)
            delay = retry.max_delay if is_capped else retry.initial_delay
            retry = retry.model_copy(update={"initial_delay": delay, "max_delay": delay})
        changes = {
            "retry": retry,
            "timeout": timeout,
            "set_for_saga": tuple(sorted(key for key, rank in ranks.items() if rank == _SAGA)),
            "set_for_step": tuple(sorted(key for key, rank in ranks.items() if rank == _STEP)),
        }
        return action.model_copy(update=changes)

    def _breaker(self, plan: BreakerPlan | None) -> BreakerPlan | None:
        if not any("breaker" in scope.settings for scope in self.scopes.values()):
            return plan
        held = self._in_code("breaker", [*BreakerPlan.model_fields, "enabled"]) if plan else {}
        values = {key: each.value for key, each in self._said(["breaker"], held).items()}
        if not values.pop("enabled", True):
            return None
        plan = plan or breaker.plan_of(breaker.Breaker(_breaker_name(self.saga, self.name)))
        return plan.model_copy(update=values)

    def _in_code(self, section: Section, keys: Iterable[str]) -> dict[str, int]:
        return {key: _CODE for key in keys if self.own is None or (self.name, section, key) in self.own}

    def _said(self, sections: list[str], held: dict[str, int]) -> dict[str, _Setting]:
        """The file's settings, without those that a more specific source has `held`."""
        return {
            key: _Setting(value, rank)
            for rank, scope in self.scopes.items()
            for section in sections
            for key, value in scope.settings.get(section, {}).items()
            if rank >= held.get(key, _DEFAULT)
        }


def _breaker_name(saga: str, step: str) -> str:
    name = f"{saga}.{step}"
    return name if len(name) <= MAX_NAME_CHARS else f"{name[:200]}-{sha256(name.encode()).hexdigest()[:16]}"
