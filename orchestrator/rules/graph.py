"""This module indexes a saga's plan, so that each rule finds a step and its settings in constant time."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import TopologicalSorter

from orchestrator.events.plan import ActionPlan, BreakerPlan, Plan, RetryPlan, StepPlan
from orchestrator.events.types import Role
from orchestrator.rules.lanes import CALL_PARTS, CodeRef, Lane, StepPart, read_lane, write_lane


@dataclass(frozen=True, slots=True)
class ActionSettings:
    """These settings say how to run one kind of task of a step, such as the step's compensations."""

    queue: str
    retry: RetryPlan
    timeout: float | None
    # The function that a worker calls, or None if an external agent does the work.
    code: CodeRef | None
    # The stored text of the lane for tasks that have no key and are in no backlog.
    lane: str
    breaker: BreakerPlan | None

    def pinned_to(self, worker: str) -> "ActionSettings":
        """Returns these settings for a task that only `worker` may claim, unless they name another worker."""
        lane = read_lane(self.lane)
        return self if lane.pin else replace(self, lane=write_lane(lane._replace(pin=worker)))


@dataclass(slots=True)
class Node:
    """A node is a part of a run that can have tasks: a step, one call of a step, a hook, or the timeout."""

    # For a call, this is a name such as "charge#2", and `plan.name` is the name of the step.
    name: str
    # The step's position in the plan, or -1 if the node is not a step of the graph.
    index: int
    plan: StepPlan
    # The steps that come directly before this one. `followers` has those that come directly after it.
    after: tuple[str, ...]
    # The role of the node's first task.
    first_role: Role
    actions: dict[Role, ActionSettings]
    followers: list[str] = field(default_factory=list)


class Graph:
    """A graph is a saga's plan with its steps indexed by name and linked to the steps around them."""

    def __init__(self, plan: Plan, digest: str) -> None:
        self.plan = plan
        self.digest = digest
        self.nodes = {step.name: self._step_node(index, step) for index, step in enumerate(plan.steps)}
        for node in self.nodes.values():
            for name in node.after:
                self.nodes[name].followers.append(node.name)
        self.roots = [node.name for node in self.nodes.values() if not node.after]
        self.hooks = {name: self._non_step_node(name, hook, "hook") for name, hook in plan.hooks.items()}
        self.deadline = self._non_step_node("", plan.steps[0].do, "deadline")
        # By step name: the settings of the step's latest call, and the actions that they give.
        self._called: dict[str, tuple[StepPlan, dict[Role, ActionSettings]]] = {}

    def call_node(self, name: str, step: StepPlan) -> Node:
        """Returns the node for one call of a step, which the run knows as `name`."""
        known = self._called.get(step.name)
        if known is None or not (known[0] is step or known[0] == step):
            own = self._settings(step.name, step.do, CALL_PARTS["do"], step.breaker)
            actions: dict[Role, ActionSettings] = {"do": own}
            if step.undo:
                actions["undo"] = self._settings(step.name, step.undo, CALL_PARTS["undo"])
            if step.on_failure == "fallback":
                actions["fallback"] = self._settings(step.name, _unrestricted(step), CALL_PARTS["fallback"])
            known = self._called[step.name] = step, actions
        return Node(name, -1, known[0], (), "do", known[1])

    def follows(self, step: str, other: str) -> bool:
        """Returns whether `other` must be done before `step` starts, directly or through other steps."""
        return other in self.nodes[step].after or bool(self._ancestors[step] >> self.nodes[other].index & 1)

    def actions(self) -> list[tuple[Node, Role, ActionSettings]]:
        """Returns the settings for each kind of task, such as a compensation, of every step and hook."""
        nodes = (*self.nodes.values(), *self.hooks.values())
        return [(node, role, action) for node in nodes for role, action in node.actions.items()]

    @cached_property
    def _ancestors(self) -> dict[str, int]:
        """Returns, for each step, a bit mask of the positions of all the steps that come before it."""
        masks: dict[str, int] = {}
        for name in TopologicalSorter({node.name: node.after for node in self.nodes.values()}).static_order():
            masks[name] = 0
            for earlier in self.nodes[name].after:
                masks[name] |= masks[earlier] | 1 << self.nodes[earlier].index
        return masks

    def _step_node(self, index: int, step: StepPlan) -> Node:
        name, is_prepared = step.name, step.when or step.each or step.key or step.affinity or step.pin
        part: StepPart | None = None if step.remote else "item" if step.each else "do"
        actions: dict[Role, ActionSettings] = {"do": self._settings(name, step.do, part, step.breaker)}
        if step.undo:
            actions["undo"] = self._settings(name, step.undo, None if step.remote else "undo")
        if is_prepared:
            actions["prepare"] = self._settings(name, _unrestricted(step), "prepare")
        if step.on_failure == "fallback":
            actions["fallback"] = self._settings(name, _unrestricted(step), "fallback")
        return Node(name, index, step, step.after, "prepare" if is_prepared else "do", actions)

    def _non_step_node(self, name: str, plan: ActionPlan, role: Role) -> Node:
        actions = {role: self._settings(name, plan, role)}
        return Node(name, -1, StepPlan(name=name, do=plan), (), role, actions)

    def _settings(
        self, name: str, plan: ActionPlan, part: StepPart | None, breaker: BreakerPlan | None = None
    ) -> ActionSettings:
        code = None if part is None else CodeRef(self.plan.saga, self.plan.version, name, part)
        held_by = breaker.name if breaker and breaker.when_open == "wait" else None
        lane = write_lane(Lane(plan.queue, code, held_by, plan.requires, plan.pin))
        return ActionSettings(plan.queue, plan.retry, plan.timeout, code, lane, breaker)


def _unrestricted(step: StepPlan) -> ActionPlan:
    """Returns the settings for a preparation or a fallback, which lack the step's timeout, tags and pin."""
    return ActionPlan(queue=step.do.queue, retry=step.do.retry)
