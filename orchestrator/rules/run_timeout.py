"""The part of `evolve` that keeps a run's timeout, as task 0: it waits, and may escalate, like any other."""

from orchestrator.durations import micros
from orchestrator.events.types import Failure
from orchestrator.rules import task_transitions
from orchestrator.rules.state import DEADLINE, RunState, TaskState


def arm(state: RunState, from_us: int) -> None:
    node, timeout = state.graph.deadline, state.graph.plan.timeout
    if timeout is not None:
        task = state.tasks.setdefault(
            DEADLINE, TaskState(DEADLINE, node, node.actions["deadline"], "deadline", 0)
        )
        task.phase, task.version = "waiting", state.version
        task.due_us = state.deadline_us = from_us + micros(timeout)


def expire(state: RunState) -> TaskState:
    task, state.deadline_us = state.tasks[DEADLINE], None
    message = f"The run did not end within its timeout of {state.graph.plan.timeout:g} s."
    task.error = Failure(type="TimeoutError", message=message)
    return task


def disarm(state: RunState) -> None:
    if task := state.tasks.get(DEADLINE):
        if task.escalation is not None:
            task_transitions.take_from_inbox(state, task)
        task.phase, task.due_us, state.deadline_us = "cancelled", None, None
