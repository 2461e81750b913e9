"""Decides a task's life: it falls due, is claimed, and then completes, fails or is handed back."""

from typing import Any, TypeVar

from orchestrator.errors import LeaseLost, Refused
from orchestrator.events import types as events
from orchestrator.events.types import AfterFailure, Failure, Payload, TaskEvent
from orchestrator.rules import commands
from orchestrator.rules.keys import same_value
from orchestrator.rules.retry import delay_after
from orchestrator.rules.state import RunState, Task

E = TypeVar("E", bound=TaskEvent)


def about(task: Task, kind: type[E], **fields: Any) -> E:
    return kind(task=task.id, step=task.node.name, compensation=task.compensation, **fields)


def holds(task: Task, fence: int) -> bool:
    return task.phase == "running" and task.fence == fence


def must_stop(state: RunState, task: Task) -> bool:
    """An undo stops forward work only: nothing interrupts a compensation."""
    return state.stop_us is not None and not task.compensation


def lease_lost(state: RunState, task: Task, fence: int) -> LeaseLost:
    end = state.ended_claims.get(fence, "lost")
    how = "was lost to a lease expiry, a timeout or an undo" if end in ("lost", "late") else f"already {end}"
    return LeaseLost(
        f"The claim on step {task.node.name!r} of run {state.id!r} {how}. Stop, and claim other work."
    )


def wake(state: RunState, command: commands.Wake, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if task.phase != "delayed" or task.due_us is None or task.due_us > now_us:
        return []
    return [about(task, events.TaskDue)]


def claim(state: RunState, command: commands.Claim, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if task.phase != "ready":
        raise Refused(f"Step {task.node.name!r} of run {state.id!r} is {task.phase}, not ready.")
    attempt, fence = task.attempts + 1, state.fences + 1
    return [
        about(
            task, events.TaskClaimed, worker=command.worker, lease=command.lease, attempt=attempt, fence=fence
        )
    ]


def complete(state: RunState, command: commands.Complete, now_us: int) -> list[Payload]:
    """A lost claim's result is kept as a `LateResult`. It is for the caller to tell the holder."""
    task, fence = state.tasks[command.task], command.fence
    if holds(task, fence):
        if task.timeout_us is None or now_us < task.timeout_us:
            return [about(task, events.TaskCompleted, fence=fence, result=command.result)]
        # No sweep has seen the timeout yet. Who looks first must not decide the outcome.
        failed, *consequences = time_out(state, task)
        return [failed, about(task, events.LateResult, fence=fence, result=command.result), *consequences]
    end = state.ended_claims.get(fence)
    if end == "late" or (end == "completed" and same_value(task.result, command.result)):
        return []
    if end in ("lost", "failed", "released"):
        return [about(task, events.LateResult, fence=fence, result=command.result)]
    raise lease_lost(state, task, fence)


def fail(state: RunState, command: commands.Fail, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if holds(task, command.fence):
        return failure(state, task, command.error, permanent=command.permanent, escalate=command.escalate)
    if state.ended_claims.get(command.fence) == "failed":
        return []
    raise lease_lost(state, task, command.fence)


def release(state: RunState, command: commands.Release, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if holds(task, command.fence):
        released = about(task, events.TaskReleased, fence=command.fence)
        return [released, about(task, events.TaskCancelled)] if must_stop(state, task) else [released]
    if state.ended_claims.get(command.fence) == "released":
        return []
    raise lease_lost(state, task, command.fence)


def time_out(state: RunState, task: Task) -> list[Payload]:
    message = f"The attempt did not finish within its timeout of {task.action.timeout:g} s."
    return failure(state, task, Failure(type="TimeoutError", message=message), revoked=True)


def failure(
    state: RunState,
    task: Task,
    error: Failure,
    *,
    permanent: bool = False,
    escalate: bool = False,
    revoked: bool = False,
) -> list[Payload]:
    """The current attempt has failed: that event, then what it leads to."""
    then = _after_failure(state, task, permanent=permanent, escalate=escalate)
    failed = about(
        task,
        events.TaskFailed,
        fence=task.fence,
        attempt=task.attempts,
        error=error,
        then=then,
        retry_in=delay_after(task.attempts, task.action.retry, state.seed, task.id) if then == "retry" else 0,
        revoked=revoked,
    )
    if then == "escalate":
        return [failed, about(task, events.TaskEscalated)]
    if then == "compensate":
        undo = events.UndoStarted(outcome="compensated", step=task.node.name)
        return [failed, undo, *cancel_waiting(state)]
    return [failed]


def cancel_waiting(state: RunState) -> list[Payload]:
    """As an undo begins, forward tasks that nobody holds end at once. Held ones get the grace period."""
    return [
        about(task, events.TaskCancelled)
        for task in state.open.values()
        if not task.compensation and task.phase != "running"
    ]


def _after_failure(state: RunState, task: Task, *, permanent: bool, escalate: bool) -> AfterFailure:
    if must_stop(state, task):
        return "stop"
    if escalate:
        return "escalate"
    if not permanent and task.attempts < task.action.retry.max_attempts:
        return "retry"
    return "escalate" if task.compensation else task.node.plan.on_failure
