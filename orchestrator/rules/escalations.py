"""This module decides how an operator may resolve a failure that a run has escalated, and to what effect."""

from dataclasses import asdict, dataclass
from typing import Any, get_args

from orchestrator.durations import micros
from orchestrator.errors import InvalidInput, NotFound, Refused
from orchestrator.events import types as events
from orchestrator.events.types import Action, Payload
from orchestrator.limits import MAX_ITEMS, check_count
from orchestrator.rules import run, tasks, undo, unneeded_work, waits
from orchestrator.rules.failures import failure_policy
from orchestrator.rules.handler_registry import Command, decides, evolves, operator_action
from orchestrator.rules.state import DEADLINE_TASK, FORWARD_ROLES, RunState, TaskState
from orchestrator.rules.tasks import task_event

# A run that is compacted or continues as new remembers this many of the decisions that it has reported.
MAX_KEPT_DECISIONS = 100


def _can_escalate(state: RunState, event: events.TaskEscalated) -> bool:
    task = state.tasks[event.task]
    if task.id == DEADLINE_TASK:
        return task.phase == "waiting"
    return task.phase == "failed" and task.id in state.open


@evolves(events.TaskEscalated, valid_if=_can_escalate)
def _on_escalated(state: RunState, event: events.TaskEscalated, at_us: int) -> TaskState:
    task = run.mark_timed_out(state) if event.task == DEADLINE_TASK else state.tasks[event.task]
    task.phase, task.due_us, task.escalation = "escalated", at_us, state.version
    state.escalations[state.version] = task, event.why
    if task.purpose == "hook":
        return task
    state.escalated += 1
    if state.error is None:
        state.error, state.error_step = task.error, run.failed_step(task, task.error, task.failed_wait)
    if event.why == "pivot" and (task.id == DEADLINE_TASK or failure_policy(task) == "compensate"):
        state.blocked_by_pivot[task] = None
    if "on_escalation" in state.graph.hooks:
        state.hooks_to_call[task.node.name] = task, state.version
    return task


@dataclass(slots=True)
class ReportDecisionEscalation(Command):
    """This command calls the run's `on_escalation` hook for a vote or a consensus that has escalated."""

    decision: str
    escalation: int
    step: str | None
    why: str


@decides(ReportDecisionEscalation)
def _report_decision(state: RunState, command: ReportDecisionEscalation, now_us: int) -> list[Payload]:
    if (command.decision, command.escalation) in state.reported_decisions:
        return []
    return [events.DecisionEscalationReported(**asdict(command))]


@evolves(
    events.DecisionEscalationReported, valid_if=lambda state, event: "on_escalation" in state.graph.hooks
)
def _on_decision_reported(state: RunState, event: events.DecisionEscalationReported, at_us: int) -> None:
    state.reported_decisions = [*state.reported_decisions, (event.decision, event.escalation)]
    state.hooks_to_call["on_escalation", state.version] = None, state.version


@dataclass(slots=True)
class ResolveEscalation(Command):
    """This command carries an operator's answer to an open escalation."""

    # The version of the `TaskEscalated` event.
    escalation: int
    action: Action
    by: str
    reason: str
    result: Any = None
    expected_version: int | None = None
    # The seconds before a retry begins, which lets a bulk resolution spread its retries out.
    delay: float = 0


@decides(ResolveEscalation)
def _resolve(state: RunState, command: ResolveEscalation, now_us: int) -> list[Payload]:
    run.check_version(state, command.expected_version, "resolve its escalation")
    if command.escalation > state.version:
        raise NotFound(f"Run {state.id!r} has no escalation {command.escalation}.")
    if command.escalation not in state.escalations:
        raise Refused(f"Escalation {command.escalation} of run {state.id!r} is not open. List them again.")
    (task, _), action = state.escalations[command.escalation], command.action
    if refusal := _resolution_refusal(state, task, action):
        allowed = ", ".join(allowed_resolutions(state, task))
        raise Refused(
            f"The action {action!r} is not allowed in run {state.id!r}: {refusal}. "
            f"The allowed actions are: {allowed}."
        )
    if action == "complete" and task.role == "prepare":
        _check_preparation_result(task, command.result)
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
        return [*unneeded_work.drop(state, task), resolved]
    if action == "compensate":
        return [
            resolved,
            *run.start_undo(state, run.undo_caused_by(task, task.error, task.failed_wait), task),
        ]
    return [resolved, events.RunAbandoned(reason=command.reason)] if action == "abandon" else [resolved]


@operator_action("resolve")
def _allows_resolve(state: RunState) -> bool:
    return any(allowed_resolutions(state, task) for task, _ in state.escalations.values())


def allowed_resolutions(state: RunState, task: TaskState) -> list[Action]:
    """Returns the actions with which an operator can now resolve the escalation of this task."""
    return [action for action in get_args(Action) if _resolution_refusal(state, task, action) is None]


def _resolution_refusal(state: RunState, task: TaskState, action: Action) -> str | None:
    if task.purpose == "hook" and action in ("compensate", "abandon"):
        return "only a hook has failed, and that does not change the run"
    if action == "compensate" and task.purpose == "undo":
        return "what has failed is a compensation"
    if action == "compensate" and state.pivots:
        return "it is past its pivot"
    if action == "complete" and task.id == DEADLINE_TASK:
        return "no step has failed, but the run's time is over"
    return None


def _check_preparation_result(task: TaskState, result: object) -> None:
    what = f"What has failed is the preparation of step {task.node.name!r}"
    if not task.node.plan.each:
        if not isinstance(result, bool):
            raise InvalidInput(f"{what}, so the result says whether to run it: true or false.")
    elif not isinstance(result, list):
        raise InvalidInput(f"{what}, so the result is the list of its items.")
    else:
        check_count(len(result), MAX_ITEMS, "items")


def _can_resolve(state: RunState, event: events.EscalationResolved) -> bool:
    task, _ = state.escalations[event.escalation]
    return task is state.tasks[event.task] and _resolution_refusal(state, task, event.action) is None


@evolves(events.EscalationResolved, valid_if=_can_resolve)
def _on_resolved(state: RunState, event: events.EscalationResolved, at_us: int) -> TaskState:
    task, action = state.tasks[event.task], event.action
    if action == "abandon":
        # `RunAbandoned` follows, and `run.end_abandoned` then cancels the task and closes its escalation.
        return task
    tasks.close_escalation(state, task)
    tasks.rank_after_wait(state, task, at_us)
    if task.id == DEADLINE_TASK:
        if action == "retry":
            run.start_timeout(state, at_us)
        else:
            run.stop_timeout(state)
    elif action == "retry":
        task.uncounted_attempts, task.owner, task.paused_after_us = task.attempts, None, None
        waits.forget_failed_wait(task)
        tasks.delay_until(task, event.delay and at_us + micros(event.delay))
    elif action == "complete":
        _complete_for_operator(state, task, event)
    elif action == "skip" and task.role in FORWARD_ROLES:
        tasks.close(state, task, "failed")
        undo.undo_failed_task(state, task, "skip")
    elif action == "skip":
        if task.of is not None and task.of.pending_undo is not None:
            task.of.pending_undo.waived = True
            state.undo_incomplete |= task.purpose != "hook"
        tasks.close(state, task, "skipped")
    elif action == "compensate":
        tasks.close(state, task, "failed")
    return task


def _complete_for_operator(state: RunState, task: TaskState, event: events.EscalationResolved) -> None:
    result = event.result if task.role in FORWARD_ROLES else None
    if task.role == "prepare" and isinstance(result, list):
        state.steps[task.node.name].items, result = list(result), len(result)
    if task.node.plan.pivot:
        # The step counts as done, even if its failure had lifted the pivot.
        undo.pass_pivot(state, task)
    tasks.close_with_result(state, task, result)
