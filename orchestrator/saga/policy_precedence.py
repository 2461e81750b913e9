"""This module applies a policy file, which configures retries, timeouts and circuit breakers, to a saga.

Each setting comes from the most specific source that has it. From least to most specific, the sources are the
file's settings for all steps, the file's entry for the saga, the step's own code, and the file's entry for
that step.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any, NamedTuple

from orchestrator.events.plan import ActionPlan, BreakerPlan, Plan, RetryPlan, StepPlan, TaskPolicy
from orchestrator.events.types import Role
from orchestrator.limits import MAX_NAME_CHARS
from orchestrator.rules.graph import Graph
from orchestrator.saga import circuit_breaker
from orchestrator.saga.compiler import CodeSettings, Program, graph_of
from orchestrator.saga.step import Section

_MAX_CACHED = 1_024
_DEFAULT, _ALL_STEPS, _SAGA, _CODE, _STEP = range(5)


@dataclass(slots=True)
class PolicyScope:
    """A `PolicyScope` holds a policy file's retry, timeout and breaker settings for one level of the file.

    A level covers all steps, one saga, or one step. `within` holds the narrower levels by name: the sagas of
    the whole file, or the steps of a saga.
    """

    # The sections are retry, breaker, action and run, and for a compensation undo_retry and undo_action.
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    within: dict[str, "PolicyScope"] = field(default_factory=dict)

    def has(self, section: str) -> bool:
        return section in self.settings or any(each.has(section) for each in self.within.values())


class _Setting(NamedTuple):
    """This tuple holds a setting's value from the policy file, and its precedence.

    `rank` is highest for a value given for one step, lower for a saga, and lowest for all steps.
    """

    value: Any
    rank: int


class Policies:
    """This class applies a policy file of retry, timeout and circuit breaker settings.

    It applies them both to new runs as they start, and to tasks as a worker claims them.
    """

    def __init__(self, top: PolicyScope) -> None:
        self._top = top
        self._graphs: dict[tuple[str, CodeSettings], Graph] = {}

    @property
    def has_settings_for_starts(self) -> bool:
        """Whether the policy file sets a circuit breaker or a run timeout, which only new runs pick up."""
        return self._top.has("breaker") or self._top.has("run")

    def apply(self, program: Program) -> Program:
        key = program.graph.digest, program.own
        if (graph := self._graphs.get(key)) is None:
            if len(self._graphs) >= _MAX_CACHED:
                self._graphs.clear()
            graph = self._graphs[key] = graph_of(self._plan(program.graph.plan, program.own))
        return replace(program, graph=graph)

    def for_task(self, saga: str, step: StepPlan, role: Role, own: CodeSettings) -> TaskPolicy:
        """Returns one task's retry policy and timeout, with the policy file applied.

        `step` is the step's definition as stored when the run started, to which a different policy file may
        already have been applied.
        """
        policy = self._step_policy(saga, step.name, own)
        undo = step.undo if role == "undo" else None
        action = policy.action(undo or step.do, is_undo=undo is not None)
        # A step's timeout is not for its preparation or its fallback.
        timeout = action.timeout if role in ("do", "undo") else None
        return TaskPolicy(retry=action.retry, timeout=timeout, on_failure=step.on_failure)

    def for_step(self, saga: str, step: StepPlan, own: CodeSettings) -> StepPlan:
        """Returns a step's definition with the policy file applied."""
        return self._step_policy(saga, step.name, own).step(step)

    def _plan(self, plan: Plan, own: CodeSettings) -> Plan:
        # A workflow's function is not a step, so the settings for steps are only for those that it calls.
        steps = plan.steps if plan.workflow else (self.for_step(plan.saga, step, own) for step in plan.steps)
        changes: dict[str, Any] = {"steps": tuple(steps)}
        if plan.timeout is None:
            changes |= self._top.settings.get("run", {})
        saga = self._top.within.get(plan.saga, PolicyScope())
        return plan.model_copy(update=changes | saga.settings.get("run", {}))

    def _step_policy(self, saga: str, step: str, own: CodeSettings) -> "_StepPolicy":
        of_saga = self._top.within.get(saga, PolicyScope())
        scopes = {
            _ALL_STEPS: self._top,
            _SAGA: of_saga,
            _STEP: of_saga.within.get(step, PolicyScope()),
        }
        return _StepPolicy(saga, step, scopes, own)


class _StepPolicy(NamedTuple):
    """This class works out one step's settings, taking each from the most specific source that has it.

    `scopes` holds the policy file's settings for all steps, for the saga and for the step, by precedence.
    """

    saga: str
    name: str
    scopes: dict[int, PolicyScope]
    own: CodeSettings

    def step(self, step: StepPlan) -> StepPlan:
        changes = {
            "do": self.action(step.do, is_undo=False),
            "undo": step.undo and self.action(step.undo, is_undo=True),
            "breaker": self._breaker(step.breaker),
        }
        return step.model_copy(update=changes)

    def action(self, action: ActionPlan, *, is_undo: bool) -> ActionPlan:
        section: Section = "undo" if is_undo else "do"
        other_ranks = dict.fromkeys(action.set_for_saga, _SAGA)
        other_ranks |= self._in_code(section, [*RetryPlan.model_fields, "timeout"])
        other_ranks |= dict.fromkeys(action.set_for_step, _STEP)
        from_file = self._from_file(
            ["undo_retry", "undo_action"] if is_undo else ["retry", "action"], other_ranks
        )
        ranks = other_ranks | {key: each.rank for key, each in from_file.items()}
        values = {key: each.value for key, each in from_file.items()}
        timeout = values.pop("timeout", action.timeout)
        retry = action.retry.model_copy(update=values)
        if retry.initial_delay > retry.max_delay:
            # The two delays conflict, so the one from the more specific source wins.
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
        other_ranks = self._in_code("breaker", [*BreakerPlan.model_fields, "enabled"]) if plan else {}
        values = {key: each.value for key, each in self._from_file(["breaker"], other_ranks).items()}
        if not values.pop("enabled", True):
            return None
        plan = plan or circuit_breaker.plan_of(circuit_breaker.Breaker(_breaker_name(self.saga, self.name)))
        return plan.model_copy(update=values)

    def _in_code(self, section: Section, keys: Iterable[str]) -> dict[str, int]:
        return {key: _CODE for key in keys if self.own is None or (self.name, section, key) in self.own}

    def _from_file(self, sections: list[str], other_ranks: dict[str, int]) -> dict[str, _Setting]:
        """Returns the policy file's settings for the step, except where a more specific source wins.

        `other_ranks` gives the precedence of each setting that is already set elsewhere, such as in code.
        """
        return {
            key: _Setting(value, rank)
            for rank, scope in self.scopes.items()
            for section in sections
            for key, value in scope.settings.get(section, {}).items()
            if rank >= other_ranks.get(key, _DEFAULT)
        }


def _breaker_name(saga: str, step: str) -> str:
    name = f"{saga}.{step}"
    return name if len(name) <= MAX_NAME_CHARS else f"{name[:200]}-{sha256(name.encode()).hexdigest()[:16]}"
