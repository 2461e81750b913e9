"""A plan, indexed so that each rule finds what it needs in constant time."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from graphlib import TopologicalSorter
from typing import NamedTuple

from orchestrator.events.plan import ActionPlan, Plan, RetryPlan, StepPlan


class Code(NamedTuple):
    """Names the function that a worker must have to take a task."""

    saga: str
    version: int
    step: str
    compensation: bool


@dataclass(frozen=True, slots=True)
class Action:
    """A step's forward action or its compensation. `code` is None where an outside agent does it.

    Tasks that the same workers can claim share a `lane`, so a worker passes over a lane at a time.
    """

    queue: str
    retry: RetryPlan
    timeout: float | None
    code: Code | None
    lane: str


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    index: int
    plan: StepPlan
    after: tuple[str, ...]
    followers: list[str]
    do: Action
    undo: Action | None


class Graph:
    def __init__(self, plan: Plan, digest: str) -> None:
        self.plan = plan
        self.digest = digest
        self.nodes = {
            step.name: Node(
                name=step.name,
                index=index,
                plan=step,
                after=step.after,
                followers=[],
                do=self._action(step, step.do, compensation=False),
                undo=self._action(step, step.undo, compensation=True) if step.undo else None,
            )
            for index, step in enumerate(plan.steps)
        }
        for node in self.nodes.values():
            for name in node.after:
                self.nodes[name].followers.append(node.name)
        self.roots = [node.name for node in self.nodes.values() if not node.after]

    def follows(self, step: str, other: str) -> bool:
        """Whether `other` must be done before `step` starts, directly or through other steps."""
        return other in self.nodes[step].after or bool(self._ancestors[step] >> self.nodes[other].index & 1)

    @cached_property
    def _ancestors(self) -> dict[str, int]:
        masks: dict[str, int] = {}
        for name in TopologicalSorter({n.name: n.after for n in self.nodes.values()}).static_order():
            masks[name] = 0
            for earlier in self.nodes[name].after:
                masks[name] |= masks[earlier] | 1 << self.nodes[earlier].index
        return masks

    def _action(self, step: StepPlan, plan: ActionPlan, *, compensation: bool) -> Action:
        code = None if step.remote else Code(self.plan.saga, self.plan.version, step.name, compensation)
        return Action(plan.queue, plan.retry, plan.timeout, code, lane_of(plan.queue, code))


def lane_of(queue: str, code: Code | None) -> str:
    return json.dumps([queue, *(code or ())], ensure_ascii=False, separators=(",", ":"))


@lru_cache(maxsize=16_384)
def read_lane(lane: str) -> tuple[str, Code | None]:
    queue, *code = json.loads(lane)
    return queue, Code(*code) if code else None
