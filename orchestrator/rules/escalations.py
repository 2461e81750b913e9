"""Escalations, and what a person may do about each."""

from typing import get_args

from orchestrator.durations import micros
from orchestrator.errors import InvalidInput, NotFound, Refused
from orchestrator.events import types as events
from orchestrator.events.types import Action, Payload, Why
from orchestrator.limits import MAX_ITEMS, check_count
from orchestrator.rules import (
    commands,
    dropped_children,
    priority,
    run_timeout,
    task_transitions,
    undo,
    waits,
)
from orchestrator.rules.common import check_version, task_event, turn_back, undo_for
from orchestrator.rules.dispatch import operator_action
from orchestrator.rules.failures import own_policy
from orchestrator.rules.state import DEADLINE, FORWARD, RunState, TaskState

WHY: dict[Why, str] = {
    "policy": "The step has failed for good, and its on_failure is to escalate.",
    "pivot": "The run is past its pivot, so it cannot be undone.",
    "mismatch": "What is stored does not fit the code, or is missing. Deploy or restore, and then retry.",
    "exhausted": "It has failed for good, and nothing can take its place.",
    "loop": "Triggers seem to be in a loop. `retry` lets this one run, and `abandon` drops it.",
}


def allowed_resolutions(state: RunState, task: TaskState) -> list[Action]:
    return [action for action in get_args(Action) if _obstacle(state, task, action) is None]


open_actions = allowed_resolutions  # MOVED


@operator_action("resolve")
def _allows_resolve(state: RunState) -> bool:
    return any(allowed_resolutions(state, task) for task, _ in state.escalations.values())


def resolve(state: RunState, command: commands.ResolveEscalation, now_us: int) -> list[Payload]:
    check_version(state, command.expected_version, "resolve its escalation")
    if command.escalation > state.version:
        raise NotFound(f"Run {state.id!r} has no escalation {command.escalation}.")
    if command.escalation not in state.escalations:
        raise Refused(f"Escalation {command.escalation} of run {state.id!r} is not open. List them again.")
    task, action = state.escalations[command.escalation][0], command.action
    if obstacle := _obstacle(state, task, action):
        others = ", ".join(allowed_resolutions(state, task))
        raise Refused(
            f"The action {action!r} is not open in run {state.id!r}: {obstacle}. Open are: {others}."
        )
    if action == "complete" and task.role == "prepare":
        _check_preparation(task, command.result)
    resolved = task_event(
        task,
        events.EscalationResolved,
        escalation=command.escalation,
        action=action,
        by=command.by,
        reason=command.reason,
        result=command.result,
        delay=command.delay if action == "retry" else 0,
    )
    if action == "complete":
        return [*dropped_children.drop(state, task), resolved]
    if action == "compensate":
        return [resolved, *turn_back(state, undo_for(task), task)]
    return [resolved, events.RunAbandoned(reason=command.reason)] if action == "abandon" else [resolved]


def on_escalated(state: RunState, event: events.TaskEscalated, at_us: int) -> TaskState:
    task = run_timeout.expire(state) if event.task == DEADLINE else state.tasks[event.task]
    task.phase, task.due_us, task.escalation = "escalated", at_us, state.version
    state.escalations[state.version] = task, event.why
    if task.role == "hook":
        return task
    state.escalated += 1
    if state.error is None:
        state.error, state.error_step = task.error, task.node.name or None
    if event.why == "pivot" and (task.id == DEADLINE or own_policy(task) == "compensate"):
        state.held_back[task] = None
    if "on_escalation" in state.graph.hooks:
        state.untold[task.node.name] = task, state.version
    return task


def on_resolved(state: RunState, event: events.EscalationResolved, at_us: int) -> TaskState:
    task, action = state.tasks[event.task], event.action
    if action != "abandon":
        task_transitions.take_from_inbox(state, task)
        priority.woke(state, task, at_us)
    if task.id == DEADLINE:
        if action == "retry":
            run_timeout.arm(state, at_us)
        elif action != "abandon":
            run_timeout.disarm(state)
    elif action == "retry":
        task.forgiven, task.owner, task.paused_after_us = task.attempts, None, None
        waits.forget_failed(task)
        task_transitions.delay(task, event.delay and at_us + micros(event.delay))
    elif action == "complete":
        _complete(state, task, event)
    elif action == "skip" and task.role in FORWARD:
        task_transitions.close(state, task, "failed")
        undo.give_up(state, task, "skip")
    elif action == "skip":
        if task.of is not None and task.of.debt is not None:
            state.left_undone = task.of.debt.waived = True
        task_transitions.close(state, task, "skipped")
    elif action == "compensate":
        task_transitions.close(state, task, "failed")
    return task


def on_abandoned(state: RunState, event: events.RunAbandoned, at_us: int) -> None:
    state.abandoned = state.left_undone = True
    state.startable.clear()
    state.error = state.error or events.Failure(type="Abandoned", message=event.reason)
    still_open = (child for child in state.children.values() if child.status is None and not child.detached)
    state.orders = {child: "abandon" for child in still_open if child.task.role != "hook"}


def _complete(state: RunState, task: TaskState, event: events.EscalationResolved) -> None:
    result = event.result if task.role in FORWARD else None
    if task.role == "prepare" and isinstance(result, list):
        state.steps[task.node.name].items, result = list(result), len(result)
    if task.node.plan.pivot:
        # However it had failed, it is now done.
        undo.claimed(state, task)
    task_transitions.finish(state, task, result)


def _obstacle(state: RunState, task: TaskState, action: Action) -> str | None:
    if task.role == "hook" and action in ("compensate", "abandon"):
        return "only a hook has failed, and that does not change the run"
    if action == "compensate" and task.role == "undo":
        return "what has failed is a compensation"
    if action == "compensate" and state.pivots:
        return "it is past its pivot"
    if action == "complete" and task.id == DEADLINE:
        return "no step has failed, but the run's time is over"
    return None


def _check_preparation(task: TaskState, result: object) -> None:
    what = f"What has failed is the preparation of step {task.node.name!r}"
    if not task.node.plan.each:
        if not isinstance(result, bool):
            raise InvalidInput(f"{what}, so the result says whether to run it: true or false.")
    elif not isinstance(result, list):
        raise InvalidInput(f"{what}, so the result is the list of its items.")
    else:
        check_count(len(result), MAX_ITEMS, "items")
