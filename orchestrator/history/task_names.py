"""This module relates the names of a run's tasks to the steps and workflows that users have declared."""

import re

from orchestrator.events.descriptions import task_name
from orchestrator.events.plan import Plan
from orchestrator.rules.state import TaskState

_CALL_NUMBER = re.compile(r"#\d+\Z")


def step_of(name: str) -> str:
    """Returns the step's own name, given the name of one of its calls, such as "charge#2"."""
    return _CALL_NUMBER.sub("", name)


def workflow_of(plan: Plan) -> str | None:
    """Returns the name of the task that runs a workflow's function, or None if the saga is a graph."""
    return plan.steps[0].name if plan.workflow else None


def name_of(plan: Plan, task: TaskState) -> str:
    """Returns what a task is called in a sentence, such as "step 'charge#2'" or "workflow 'checkout'"."""
    return task_name(task.node.name, task.role, task.index, workflow_of(plan))
