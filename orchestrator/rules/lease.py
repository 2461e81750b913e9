"""Decides when a claim is lost: its lease ran out, its attempt timed out, or an undo's grace ended."""

from orchestrator.events import types as events
from orchestrator.events.types import Failure, Payload
from orchestrator.rules.basics import about, holds, must_stop
from orchestrator.rules.commands import Expire
from orchestrator.rules.failing import failure, has_attempts, time_out
from orchestrator.rules.state import FORWARD, RunState, Task


def revoke_at(state: RunState, task: Task) -> int | None:
    """When a running task loses its claim, however often that is renewed."""
    if state.stop_us is None or task.role not in FORWARD:
        return task.timeout_us
    return min(state.stop_us, task.timeout_us or state.stop_us)


def is_suspect(task: Task) -> bool:
    """Of a ready task: it may be what killed its workers, and its next claim is for its last attempt."""
    return task.has_lost_lease and task.attempts + 1 - task.forgiven >= task.action.retry.max_attempts


def expire(state: RunState, command: Expire, now_us: int) -> list[Payload]:
    """Whoever sends this read a projection, so all is checked again: same claim, and really overdue."""
    task = state.tasks[command.task]
    if not holds(task, command.fence):
        return []
    lease_us = max(task.due_us or 0, command.renewed_us or 0)
    if command.holder_is_dead:
        lease_us = min(lease_us, now_us)
    revoke_us = revoke_at(state, task)
    if revoke_us is not None and revoke_us <= min(now_us, lease_us):
        return time_out(state, task) if revoke_us == task.timeout_us else [about(task, events.TaskCancelled)]
    if lease_us > now_us:
        return []
    expired = about(task, events.LeaseExpired, worker=task.owner, fence=task.fence)
    if must_stop(state, task):
        return [expired, about(task, events.TaskCancelled)]
    if has_attempts(task):
        return [expired]
    message = f"Worker {task.owner!r} died or lost touch during attempt {task.attempts}, which was the last."
    error = Failure(type="LeaseExpired", message=message)
    return [expired, *failure(state, task, error, "other", revoked=True)]
