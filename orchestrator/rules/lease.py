"""Decides when a claim is lost: its lease ran out, its attempt timed out, or an undo's grace ended."""

from orchestrator.events import types as events
from orchestrator.events.types import Failure, Payload
from orchestrator.rules.commands import Expire
from orchestrator.rules.state import RunState, Task
from orchestrator.rules.task import about, failure, holds, must_stop, time_out


def revoke_at(state: RunState, task: Task) -> int | None:
    """When a running task loses its claim, however often that is renewed."""
    if state.stop_us is None or task.compensation:
        return task.timeout_us
    return min(state.stop_us, task.timeout_us or state.stop_us)


def expire(state: RunState, command: Expire, now_us: int) -> list[Payload]:
    """Whoever sends this read a projection, so all is checked again: same claim, and really overdue."""
    task = state.tasks[command.task]
    if not holds(task, command.fence):
        return []
    lease_us = max(task.due_us or 0, command.renewed_us or 0)
    revoke_us = revoke_at(state, task)
    if revoke_us is not None and revoke_us <= min(now_us, lease_us):
        return time_out(state, task) if revoke_us == task.timeout_us else [about(task, events.TaskCancelled)]
    if lease_us > now_us:
        return []
    expired = about(task, events.LeaseExpired, worker=task.owner, fence=task.fence)
    if must_stop(state, task):
        return [expired, about(task, events.TaskCancelled)]
    if task.attempts < task.action.retry.max_attempts:
        return [expired]
    message = f"Worker {task.owner!r} died or lost touch during attempt {task.attempts}, which was the last."
    return [expired, *failure(state, task, Failure(type="LeaseExpired", message=message), revoked=True)]
