"""Decides when a claim is lost: its lease ran out, its attempt timed out, or an undo's grace ended.

MERGED: Decides a task's life: it is claimed, stores checkpoints, and completes or is handed back.
"""

from orchestrator.errors import Refused
from orchestrator.events import types
from orchestrator.events.types import Failure, Payload
from orchestrator.rules import checkpoints, commands, dropped_children, late_results
from orchestrator.rules.commands import ExpireClaim
from orchestrator.rules.common import holds, in_time, lease_lost, may_write, must_stop, task_event
from orchestrator.rules.derived_keys import same_value
from orchestrator.rules.failures import deferral, failure, has_attempts, time_out
from orchestrator.rules.state import FORWARD, RunState, TaskState

_ROUTES_PER_EVENT = 1_000


def assign(state: RunState, command: commands.AssignTask, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    return [task_event(task, types.TaskAssigned, worker=command.worker)] if task.phase == "ready" else []


def claim(state: RunState, command: commands.ClaimTask, now_us: int) -> list[Payload]:
    task, worker = state.tasks[command.task], command.worker
    if task.phase != "ready":
        raise Refused(f"Step {task.node.name!r} of run {state.id!r} is {task.phase}, not ready.")
    claimed = task_event(
        task,
        types.TaskClaimed,
        worker=worker,
        lease=command.lease,
        attempt=task.attempts + (task.paused_after_us is None),
        fence=state.fences + 1,
        queue=task.action.queue,
        key=task.key,
        outside=task.action.code is None,
        proof=command.proof,
        policy=command.policy,
    )
    if task.backlog in (None, worker):
        return [claimed]
    return [task_event(task, types.TaskStolen, victim=task.backlog, worker=worker), claimed]


def checkpoint(state: RunState, command: commands.StoreCheckpoint, now_us: int) -> list[Payload]:
    """A step that is asked to stop still stores one that it had begun, for its compensation."""
    task = state.tasks[command.task]
    if not may_write(state, task, command.name, command.fence, now_us):
        return []
    fields = {"emitted": list(command.emitted), "effect": command.effect}
    return checkpoints.call(task, command, types.Checkpointed, value=command.value, **fields)


def complete(state: RunState, command: commands.CompleteTask, now_us: int) -> list[Payload]:
    """A lost claim's result is kept as a `LateResult`. It is for the caller to tell the holder."""
    task, fence = state.tasks[command.task], command.fence
    if holds(task, fence):
        if in_time(task, now_us):
            completed = task_event(
                task, types.TaskCompleted, fence=fence, result=command.result, took_us=command.took_us
            )
            if not (command.pages or command.routes or command.emitted or task.brood):
                return [completed]
            routes, size = command.routes, _ROUTES_PER_EVENT
            return [
                *(
                    task_event(task, types.ItemsListed, items=page, model=command.model)
                    for page in command.pages
                ),
                *(
                    task_event(task, types.RoutesListed, routes=routes[at : at + size])
                    for at in range(0, len(routes), size)
                ),
                *dropped_children.drop(state, task),
                completed,
                *(
                    task_event(task, types.Emitted, type=each.type, data=each.data)
                    for each in command.emitted
                ),
            ]
        failed, *consequences = time_out(state, task)
        return [failed, _late_result(task, command), *consequences]
    end = state.ended_claims.get(fence)
    if end == "late" or (end == "completed" and same_value(task.result, command.result)):
        return []
    if end in ("lost", "failed", "released", "paused", "ended_late"):
        return [_late_result(task, command)]
    raise lease_lost(state, task, fence)


def release(state: RunState, command: commands.ReleaseTask, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if holds(task, command.fence):
        return _hand_back(state, task, task_event(task, types.TaskReleased, fence=command.fence))
    if state.ended_claims.get(command.fence) == "released":
        return []
    raise lease_lost(state, task, command.fence)


def defer(state: RunState, command: commands.DeferTask, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    scope = "task" if command.scope == "key" and task.key is None else command.scope
    delay = deferral(command.delay, task.deferrals, task.action.retry)
    fields = {"delay": delay, "scope": scope, "forgets": list(command.forgets)}
    deferred = task_event(
        task, types.TaskDeferred, fence=command.fence, interrupted=command.interrupted, **fields
    )
    return pause(state, command, [deferred], now_us)


def move_timeout(state: RunState, command: commands.MoveTimeout, now_us: int) -> list[Payload]:
    """Also past the timeout, if no sweep has seen that: the time was not the attempt's own."""
    task = state.tasks[command.task]
    if not holds(task, command.fence) or task.action.timeout is None:
        return []
    return [task_event(task, types.TimeoutMoved, fence=command.fence, left=command.left)]


def pause(
    state: RunState, command: commands.DeferTask | commands.BeginWait, pausing: list[Payload], now_us: int
) -> list[Payload]:
    """The claim ends with these events, and the attempt goes on later."""
    task = state.tasks[command.task]
    if holds(task, command.fence):
        return _hand_back(state, task, *pausing) if in_time(task, now_us) else time_out(state, task)
    if state.ended_claims.get(command.fence) == "paused":
        return []
    return late_results.ending(state, task, command.fence)


def _hand_back(state: RunState, task: TaskState, *ending: Payload) -> list[Payload]:
    return [*ending, task_event(task, types.TaskCancelled)] if must_stop(state, task) else [*ending]


def _late_result(task: TaskState, command: commands.CompleteTask) -> Payload:
    refused = command.refused or {}
    return task_event(task, types.LateResult, fence=command.fence, result=command.result, checkpoints=refused)


def revoke_at(state: RunState, task: TaskState) -> int | None:
    """When a running task loses its claim, however often that is renewed."""
    if state.stop_us is None or task.role not in FORWARD:
        return task.timeout_us
    return min(state.stop_us, task.timeout_us or state.stop_us)


def is_suspect(task: TaskState) -> bool:
    """Of a ready task: it may be what killed its workers, and its next claim is for its last attempt."""
    return task.has_lost_lease and task.attempts + 1 - task.forgiven >= task.action.retry.max_attempts


def expire(state: RunState, command: ExpireClaim, now_us: int) -> list[Payload]:
    """Whoever sends this read a projection, so all is checked again: same claim, and really overdue."""
    task = state.tasks[command.task]
    if not holds(task, command.fence):
        return []
    lease_us = max(task.due_us or 0, command.renewed_us or 0)
    if command.holder_is_dead:
        lease_us = min(lease_us, now_us)
    revoke_us = revoke_at(state, task)
    if revoke_us is not None and revoke_us <= min(now_us, lease_us):
        return (
            time_out(state, task) if revoke_us == task.timeout_us else [task_event(task, types.TaskCancelled)]
        )
    if lease_us > now_us:
        return []
    expired = task_event(task, types.LeaseExpired, worker=task.owner, fence=task.fence)
    if must_stop(state, task):
        return [expired, task_event(task, types.TaskCancelled)]
    if has_attempts(task):
        return [expired]
    message = f"Worker {task.owner!r} died or lost touch during attempt {task.attempts}, which was the last."
    error = Failure(type="LeaseExpired", message=message)
    return [expired, *failure(state, task, error, "other", revoked=True)]
