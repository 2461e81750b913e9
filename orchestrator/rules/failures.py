"""Decides what follows a failure: a retry, the step's `on_failure`, or a person.

MERGED: The wait before another attempt.
"""

from collections.abc import Sequence

from orchestrator.events import types
from orchestrator.events.plan import RetryPlan
from orchestrator.events.types import AfterFailure, Failure, Fault, Payload, Why
from orchestrator.rules import commands, late_results, undo
from orchestrator.rules.common import holds, must_stop, task_event, turn_back, undo_for
from orchestrator.rules.derived_keys import derive
from orchestrator.rules.state import FORWARD, RunState, TaskState

# By then any delay has passed its `max_delay`, and a float would soon overflow.
_MAX_DOUBLINGS = 100
_SHORTEST_DEFERRAL_S = 0.01
_FREE_DEFERRALS = 3


def delay_after(attempt: int, plan: RetryPlan, seed: str, task: int) -> float:
    """Seconds. Jitter takes off up to half, so that a delay never exceeds what the policy states."""
    doublings = min(attempt - 1, _MAX_DOUBLINGS) if plan.backoff == "exponential" else 0
    delay = min(plan.initial_delay * 2.0**doublings, plan.max_delay)
    if plan.jitter:
        delay *= 1 - int.from_bytes(derive(seed, f"jitter:{task}:{attempt}")[:4]) / 2**33
    return round(delay, 6)


def deferral(asked_s: float, earlier: int, plan: RetryPlan) -> float:
    """A step that keeps asking for no delay gets one that doubles, or it would call its service in a loop."""
    if asked_s >= _SHORTEST_DEFERRAL_S or earlier < _FREE_DEFERRALS:
        return asked_s
    return min(_SHORTEST_DEFERRAL_S * 2.0 ** min(earlier, _MAX_DOUBLINGS), max(plan.max_delay, 1))


def fail(state: RunState, command: commands.FailTask, now_us: int) -> list[Payload]:
    task, fence, error = state.tasks[command.task], command.fence, command.error
    if not holds(task, fence):
        is_repeat = state.ended_claims.get(fence) == "failed"
        return [] if is_repeat else late_results.ending(state, task, fence, error, command.refused)
    if command.refused:
        # Its time had run out, though no sweep had seen that.
        failed, *consequences = time_out(state, task)
        ended = task_event(task, types.LateEnding, fence=fence, error=error, checkpoints=command.refused)
        return [failed, ended, *consequences]
    if command.only_if_late:
        return []
    fault: Fault = "other" if command.hopeless or command.escalate else "error"
    fault = "permanent" if command.permanent else fault
    return failure(
        state, task, error, fault, escalate=command.escalate, wait=command.wait, forgets=command.forgets
    )


def bar(state: RunState, command: commands.FailByBreaker, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if task.phase != "ready" or task.action.breaker is None:
        return []
    message = f"Circuit breaker {task.action.breaker.name!r} is open, so the step was not tried."
    return failure(state, task, Failure(type="BreakerOpen", message=message), "breaker")


def halt(state: RunState, command: commands.HaltTriggerLoop, now_us: int) -> list[Payload]:
    """Whatever the step's own policy, since only a person can tell a loop from a long chain."""
    task, source = state.tasks[command.task], state.source
    assert source is not None
    message = (
        f"Version {source.version} of fact {source.fact!r} is trigger number {source.depth} in a row, "
        f"and the max_depth is {command.max_depth}."
    )
    error = Failure(type="TriggerLoop", message=message)
    failed = task_event(
        task, types.TaskFailed, fence=0, attempt=0, error=error, then="escalate", fault="loop"
    )
    return [failed, task_event(task, types.TaskEscalated, why="loop")]


def time_out(state: RunState, task: TaskState) -> list[Payload]:
    message = f"The attempt did not finish within its timeout of {task.action.timeout:g} s."
    return failure(state, task, Failure(type="TimeoutError", message=message), "error", revoked=True)


def has_attempts(task: TaskState) -> bool:
    return task.attempts - task.forgiven < task.action.retry.max_attempts


def failure(
    state: RunState,
    task: TaskState,
    error: Failure,
    fault: Fault,
    *,
    escalate: bool = False,
    revoked: bool = False,
    wait: str | None = None,
    forgets: Sequence[str] = (),
) -> list[Payload]:
    """The current attempt has failed: that event, then what it leads to."""
    then, why = _after_failure(state, task, fault, escalate=escalate)
    tries = task.attempts - task.forgiven
    failed = task_event(
        task,
        types.TaskFailed,
        fence=0 if fault == "breaker" else task.fence,
        attempt=task.attempts,
        error=error,
        then=then,
        retry_in=delay_after(tries, task.action.retry, state.seed, task.id) if then == "retry" else 0,
        revoked=revoked,
        fault=fault,
        wait=wait,
        forgets=list(forgets),
    )
    if then == "escalate":
        return [failed, task_event(task, types.TaskEscalated, why=why)]
    if then == "compensate":
        return [failed, *turn_back(state, undo_for(task), task)]
    return [failed]


def own_policy(task: TaskState) -> AfterFailure:
    """A fallback has none of its own, and stands in for one item, never for the list of them."""
    policy = (task.policy or task.node.plan).on_failure
    if policy == "fallback" and (task.role == "fallback" or (task.role == "prepare" and task.node.plan.each)):
        return "compensate"
    return policy


def _after_failure(
    state: RunState, task: TaskState, fault: Fault, *, escalate: bool
) -> tuple[AfterFailure, Why | None]:
    if must_stop(state, task):
        return "stop", None
    if escalate:
        return "escalate", "mismatch"
    if fault == "error" and has_attempts(task):
        return "retry", None
    if task.role not in FORWARD:
        return "escalate", "exhausted"
    policy = own_policy(task)
    if policy == "escalate":
        return policy, "policy"
    if undo.forbids_undo(state, task, whole_run=policy == "compensate", declined=fault == "permanent"):
        return "escalate", "pivot"
    return policy, None
