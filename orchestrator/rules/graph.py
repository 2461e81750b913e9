"""A plan, indexed so that each rule finds what it needs in constant time."""

from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter

from orchestrator.events.plan import ActionPlan, BreakerPlan, Plan, RetryPlan, StepPlan
from orchestrator.events.types import Role
from orchestrator.rules.lanes import Code, Lane, Part, write_lane


@dataclass(frozen=True, slots=True)
class Action:
    """How the tasks of one role are run. `code` is None where an outside agent does it."""

    queue: str
    retry: RetryPlan
    timeout: float | None
    code: Code | None
    lane: str
    breaker: BreakerPlan | None


@dataclass(frozen=True, slots=True)
class Node:
    """A step, a hook, or the run's deadline. `first` is the role of the task that it begins with."""

    name: str
    index: int
    plan: StepPlan
    after: tuple[str, ...]
    first: Role
    actions: dict[Role, Action]
    followers: list[str] = field(default_factory=list)


class Graph:
    def __init__(self, plan: Plan, digest: str) -> None:
        self.plan = plan
        self.digest = digest
        self.nodes = {step.name: self._step(index, step) for index, step in enumerate(plan.steps)}
        for node in self.nodes.values():
            for name in node.after:
                self.nodes[name].followers.append(node.name)
        self.roots = [node.name for node in self.nodes.values() if not node.after]
        hooks = {"on_end": plan.on_end, "on_escalation": plan.on_escalation}
        self.hooks = {name: self._aside(name, action, "hook") for name, action in hooks.items() if action}
        self.deadline = self._aside("", plan.steps[0].do, "deadline")

    def follows(self, step: str, other: str) -> bool:
        """Whether `other` must be done before `step` starts, directly or through other steps."""
        return other in self.nodes[step].after or bool(self._ancestors[step] >> self.nodes[other].index & 1)

    def actions(self) -> list[tuple[Node, Role, Action]]:
        nodes = (*self.nodes.values(), *self.hooks.values())
        return [(node, role, action) for node in nodes for role, action in node.actions.items()]

    @cached_property
    def _ancestors(self) -> dict[str, int]:
        masks: dict[str, int] = {}
        for name in TopologicalSorter({n.name: n.after for n in self.nodes.values()}).static_order():
            masks[name] = 0
            for earlier in self.nodes[name].after:
                masks[name] |= masks[earlier] | 1 << self.nodes[earlier].index
        return masks

    def _step(self, index: int, step: StepPlan) -> Node:
        name, prepared = step.name, step.when or step.each or step.key or step.affinity
        own: Part | None = None if step.remote else "item" if step.each else "do"
        actions: dict[Role, Action] = {"do": self._action(name, step.do, own, step.breaker)}
        if step.undo:
            actions["undo"] = self._action(name, step.undo, None if step.remote else "undo")
        # The step's timeout, tags and pin are for the call of its service, not for preparing or standing in.
        plain = ActionPlan(queue=step.do.queue, retry=step.do.retry)
        if prepared:
            actions["prepare"] = self._action(name, plain, "prepare")
        if step.on_failure == "fallback":
            actions["fallback"] = self._action(name, plain, "fallback")
        return Node(name, index, step, step.after, "prepare" if prepared else "do", actions)

    def _aside(self, name: str, plan: ActionPlan, role: Role) -> Node:
        return Node(name, -1, StepPlan(name=name, do=plan), (), role, {role: self._action(name, plan, role)})

    def _action(
        self, name: str, plan: ActionPlan, part: Part | None, breaker: BreakerPlan | None = None
    ) -> Action:
        code = None if part is None else Code(self.plan.saga, self.plan.version, name, part)
        held_by = breaker.name if breaker and breaker.when_open == "wait" else None
        lane = write_lane(Lane(plan.queue, code, held_by, plan.requires, plan.pin))
        return Action(plan.queue, plan.retry, plan.timeout, code, lane, breaker)
