"""This module decides what follows a failed attempt: a retry, the step's `on_failure`, or an escalation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.durations import micros
from orchestrator.events import types as events
from orchestrator.events.plan import RetryPlan
from orchestrator.events.types import AfterFailure, EscalationReason, Failure, FailureKind, Payload
from orchestrator.rules import checkpoints, late_results, run, tasks, undo
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.seeds_and_hashes import derive
from orchestrator.rules.state import FORWARD_ROLES, RunState, TaskState
from orchestrator.rules.tasks import holds_claim, must_stop, task_event

# After this many doublings any delay has passed its `max_delay`, and a float would soon overflow.
_MAX_DOUBLINGS = 100
# A step may defer itself by less than the shortest delay only this many times without making progress.
_SHORTEST_DEFERRAL_S = 0.01
_FREE_DEFERRALS = 3


@dataclass(slots=True)
class FailTask(Command):
    """This command reports that the attempt under a claim has failed."""

    task: int
    fence: int
    error: Failure
    # The step declared the failure permanent, which also says that the attempt had no effect.
    permanent: bool = False
    # The step did not declare that, but another attempt would fail in the same way.
    retry_is_useless: bool = False
    # The fault lies in stored data, so neither a retry nor an undo would help.
    escalate: bool = False
    # The name of the wait whose outcome led to the failure.
    wait: str | None = None
    # See `checkpoints.forget`.
    forgets: Sequence[str] = ()
    # The checkpoints that the attempt made after it had lost its claim.
    late_checkpoints: dict[str, Any] | None = None
    # The worker has stopped. Record the failure only if the claim is lost, and otherwise let it expire.
    only_if_late: bool = False


@decides(FailTask)
def _fail(state: RunState, command: FailTask, now_us: int) -> list[Payload]:
    task, fence, error = state.tasks[command.task], command.fence, command.error
    if not holds_claim(task, fence):
        is_repeat = state.ended_claims.get(fence) == "failed"
        return (
            []
            if is_repeat
            else late_results.end_without_result(state, task, fence, error, command.late_checkpoints)
        )
    if command.late_checkpoints:
        # A checkpoint was refused because the attempt had timed out, but that timeout is not recorded yet.
        failed, *consequences = time_out(state, task)
        ended = task_event(
            task, events.LateEnding, fence=fence, error=error, checkpoints=command.late_checkpoints
        )
        return [failed, ended, *consequences]
    if command.only_if_late:
        return []
    fault: FailureKind = "other" if command.retry_is_useless or command.escalate else "error"
    fault = "permanent" if command.permanent else fault
    return fail_attempt(
        state,
        task,
        error,
        fault,
        escalate="mismatch" if command.escalate else None,
        wait=command.wait,
        forgets=command.forgets,
    )


@dataclass(slots=True)
class FailByBreaker(Command):
    """This command fails a ready task without an attempt, because the task's circuit breaker is open."""

    task: int


@decides(FailByBreaker)
def _fail_by_breaker(state: RunState, command: FailByBreaker, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if task.phase != "ready" or task.action.breaker is None:
        return []
    message = f"Circuit breaker {task.action.breaker.name!r} is open, so the step was not tried."
    return fail_attempt(state, task, Failure(type="BreakerOpen", message=message), "breaker")


@dataclass(slots=True)
class HaltTriggerLoop(Command):
    """This command holds a new run for an operator, because triggers seem to be starting runs in a loop.

    A trigger starts a run when a shared value is written. More than `max_depth` in a row led to this run.
    """

    task: int
    max_depth: int


@decides(HaltTriggerLoop)
def _halt_trigger_loop(state: RunState, command: HaltTriggerLoop, now_us: int) -> list[Payload]:
    """Escalates a suspected loop of triggered runs to an operator, whatever the step's failure policy says.

    Only an operator can tell an endless loop from a long chain of runs that start one another.
    """
    task, source = state.tasks[command.task], state.source
    assert source is not None
    message = (
        f"Version {source.version} of fact {source.fact!r} is trigger number {source.depth} in a row, "
        f"and the max_depth is {command.max_depth}."
    )
    error = Failure(type="TriggerLoop", message=message)
    failed = task_event(
        task, events.TaskFailed, fence=0, attempt=0, error=error, then="escalate", fault="loop"
    )
    return [failed, task_event(task, events.TaskEscalated, why="loop")]


def time_out(state: RunState, task: TaskState) -> list[Payload]:
    """Returns the events for an attempt that has exceeded its timeout, starting with `TaskFailed`."""
    message = f"The attempt did not finish within its timeout of {task.action.timeout:g} s."
    return fail_attempt(state, task, Failure(type="TimeoutError", message=message), "error", revoked=True)


def fail_attempt(
    state: RunState,
    task: TaskState,
    error: Failure,
    fault: FailureKind,
    *,
    escalate: EscalationReason | None = None,
    revoked: bool = False,
    wait: str | None = None,
    forgets: Sequence[str] = (),
) -> list[Payload]:
    """Returns the `TaskFailed` event for the task's current attempt, and any escalation or undo after it."""
    then, why = _after_failure(state, task, fault, escalate=escalate)
    counted = task.attempts - task.uncounted_attempts
    failed = task_event(
        task,
        events.TaskFailed,
        fence=0 if fault == "breaker" else task.fence,
        attempt=task.attempts,
        error=error,
        then=then,
        retry_in=retry_delay(counted, task.action.retry, state.seed, task.id) if then == "retry" else 0,
        revoked=revoked,
        fault=fault,
        wait=wait,
        forgets=list(forgets),
    )
    if then == "escalate":
        return [failed, task_event(task, events.TaskEscalated, why=why)]
    if then == "compensate":
        return [failed, *run.start_undo(state, run.undo_caused_by(task, error, wait), task)]
    return [failed]


def _after_failure(
    state: RunState, task: TaskState, fault: FailureKind, *, escalate: EscalationReason | None
) -> tuple[AfterFailure, EscalationReason | None]:
    """Returns what follows a task's failed attempt and, if that is an escalation, the reason for it."""
    if must_stop(state, task):
        return "stop", None
    if escalate:
        return "escalate", escalate
    if fault == "error" and has_attempts(task):
        return "retry", None
    if task.role not in FORWARD_ROLES:
        return "escalate", "exhausted"
    policy = failure_policy(task)
    if policy == "escalate":
        return policy, "policy"
    if undo.pivot_forbids_undo(
        state, task, whole_run=policy == "compensate", had_no_effect=fault == "permanent"
    ):
        return "escalate", "pivot"
    return policy, None


def has_attempts(task: TaskState) -> bool:
    """Returns whether the task's retry policy allows another attempt after the current one."""
    return task.attempts - task.uncounted_attempts < task.action.retry.max_attempts


def is_blameless(state: RunState, task: TaskState) -> bool:
    """Returns whether a workflow's function was only waiting for a step on its own worker when it was lost.

    That step's attempt is used up, and the workflow's is not. Otherwise a step that crashes its worker would
    fail the whole workflow before it had used its own attempts.
    """
    is_function = state.graph.plan.workflow and task.node.index >= 0
    return is_function and any(
        each.has_lost_lease or each.owner == task.owner for each in task.subtasks or ()
    )


def failure_policy(task: TaskState) -> AfterFailure:
    """Returns the `on_failure` setting that applies when this task fails permanently.

    A fallback supplies a substitute result for a step or for one of its items. The setting "fallback" becomes
    "compensate" if the fallback itself has failed, or if the function that lists the step's items has. For a
    called step, "compensate" becomes "raise", since its caller may catch the error.
    """
    policy = (task.policy or task.node.plan).on_failure
    if policy == "fallback" and (task.role == "fallback" or (task.role == "prepare" and task.node.plan.each)):
        policy = "compensate"
    return "raise" if policy == "compensate" and task.step_call is not None else policy


def retry_delay(attempt: int, plan: RetryPlan, seed: str, task_id: int) -> float:
    """Returns the seconds to wait after a failed attempt.

    Jitter subtracts up to half, so that a delay never exceeds what the policy states.
    """
    doublings = min(attempt - 1, _MAX_DOUBLINGS) if plan.backoff == "exponential" else 0
    delay = min(plan.initial_delay * 2.0**doublings, plan.max_delay)
    if plan.jitter:
        delay *= 1 - int.from_bytes(derive(seed, f"jitter:{task_id}:{attempt}")[:4]) / 2**33
    return round(delay, 6)


def deferral_delay(asked_s: float, earlier_deferrals: int, plan: RetryPlan) -> float:
    """Returns the seconds to wait for a step that has asked to be retried after `asked_s` seconds.

    A step that keeps asking for no delay gets a delay that doubles each time. Otherwise it would call its
    service in a tight loop.
    """
    if asked_s >= _SHORTEST_DEFERRAL_S or earlier_deferrals < _FREE_DEFERRALS:
        return asked_s
    return min(_SHORTEST_DEFERRAL_S * 2.0 ** min(earlier_deferrals, _MAX_DOUBLINGS), max(plan.max_delay, 1))


def _can_fail(state: RunState, event: events.TaskFailed) -> bool:
    task = state.tasks[event.task]
    # A task whose lease has just expired is ready. A breaker or a trigger loop fails a task with no claim.
    phases = ("running", "ready") if event.fence else ("ready", "delayed")
    fits_role = task.role in FORWARD_ROLES or event.then in ("retry", "escalate")
    fits_role &= event.then != "raise" or task.step_call is not None
    return task.phase in phases and event.fence in (0, task.fence) and fits_role


@evolves(events.TaskFailed, valid_if=_can_fail)
def _on_failed(state: RunState, event: events.TaskFailed, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if event.fence:
        had_no_effect = event.fault == "permanent"
        tasks.end_claim(state, task, "lost" if event.revoked else "failed", had_no_effect=had_no_effect)
    task.error, task.failed_wait = event.error, event.wait
    checkpoints.forget(task, event.forgets)
    if event.then == "retry":
        task.owner = None
        tasks.delay_until(task, event.retry_in and at_us + micros(event.retry_in))
    elif event.then == "escalate":
        task.phase = "failed"
    else:
        tasks.close(state, task, "failed")
        if event.then in ("skip", "fallback", "raise"):
            undo.undo_failed_task(state, task, event.then)
    return task
