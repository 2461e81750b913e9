"""Decides a task's life: it is claimed, stores checkpoints, and completes or is handed back."""

from orchestrator.errors import Refused
from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.rules import commands, dropping, late, passes
from orchestrator.rules.basics import about, holds, in_time, lease_lost, may_write, must_stop
from orchestrator.rules.failing import time_out
from orchestrator.rules.keys import same_value
from orchestrator.rules.retry import deferral
from orchestrator.rules.state import RunState, Task

_ROUTES_PER_EVENT = 1_000


def assign(state: RunState, command: commands.Assign, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    return [about(task, events.TaskAssigned, worker=command.worker)] if task.phase == "ready" else []


def claim(state: RunState, command: commands.Claim, now_us: int) -> list[Payload]:
    task, worker = state.tasks[command.task], command.worker
    if task.phase != "ready":
        raise Refused(f"Step {task.node.name!r} of run {state.id!r} is {task.phase}, not ready.")
    claimed = about(
        task,
        events.TaskClaimed,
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
    return [about(task, events.TaskStolen, victim=task.backlog, worker=worker), claimed]


def checkpoint(state: RunState, command: commands.Checkpoint, now_us: int) -> list[Payload]:
    """A step that is asked to stop still stores one that it had begun, for its compensation."""
    task = state.tasks[command.task]
    if not may_write(state, task, command.name, command.fence, now_us):
        return []
    fields = {"emitted": list(command.emitted), "effect": command.effect}
    return passes.call(task, command, events.Checkpointed, value=command.value, **fields)


def complete(state: RunState, command: commands.Complete, now_us: int) -> list[Payload]:
    """A lost claim's result is kept as a `LateResult`. It is for the caller to tell the holder."""
    task, fence = state.tasks[command.task], command.fence
    if holds(task, fence):
        if in_time(task, now_us):
            completed = about(
                task, events.TaskCompleted, fence=fence, result=command.result, took_us=command.took_us
            )
            if not (command.pages or command.routes or command.emitted or task.brood):
                return [completed]
            routes, size = command.routes, _ROUTES_PER_EVENT
            return [
                *(about(task, events.ItemsListed, items=page, model=command.model) for page in command.pages),
                *(
                    about(task, events.RoutesListed, routes=routes[at : at + size])
                    for at in range(0, len(routes), size)
                ),
                *dropping.drop(state, task),
                completed,
                *(about(task, events.Emitted, type=each.type, data=each.data) for each in command.emitted),
            ]
        failed, *consequences = time_out(state, task)
        return [failed, _late_result(task, command), *consequences]
    end = state.ended_claims.get(fence)
    if end == "late" or (end == "completed" and same_value(task.result, command.result)):
        return []
    if end in ("lost", "failed", "released", "paused", "ended_late"):
        return [_late_result(task, command)]
    raise lease_lost(state, task, fence)


def release(state: RunState, command: commands.Release, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if holds(task, command.fence):
        return _hand_back(state, task, about(task, events.TaskReleased, fence=command.fence))
    if state.ended_claims.get(command.fence) == "released":
        return []
    raise lease_lost(state, task, command.fence)


def defer(state: RunState, command: commands.Defer, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    scope = "task" if command.scope == "key" and task.key is None else command.scope
    delay = deferral(command.delay, task.deferrals, task.action.retry)
    fields = {"delay": delay, "scope": scope, "forgets": list(command.forgets)}
    deferred = about(
        task, events.TaskDeferred, fence=command.fence, interrupted=command.interrupted, **fields
    )
    return pause(state, command, [deferred], now_us)


def move_timeout(state: RunState, command: commands.MoveTimeout, now_us: int) -> list[Payload]:
    """Also past the timeout, if no sweep has seen that: the time was not the attempt's own."""
    task = state.tasks[command.task]
    if not holds(task, command.fence) or task.action.timeout is None:
        return []
    return [about(task, events.TimeoutMoved, fence=command.fence, left=command.left)]


def pause(
    state: RunState, command: commands.Defer | commands.Await, pausing: list[Payload], now_us: int
) -> list[Payload]:
    """The claim ends with these events, and the attempt goes on later."""
    task = state.tasks[command.task]
    if holds(task, command.fence):
        return _hand_back(state, task, *pausing) if in_time(task, now_us) else time_out(state, task)
    if state.ended_claims.get(command.fence) == "paused":
        return []
    return late.ending(state, task, command.fence)


def _hand_back(state: RunState, task: Task, *ending: Payload) -> list[Payload]:
    return [*ending, about(task, events.TaskCancelled)] if must_stop(state, task) else [*ending]


def _late_result(task: Task, command: commands.Complete) -> Payload:
    refused = command.refused or {}
    return about(task, events.LateResult, fence=command.fence, result=command.result, checkpoints=refused)
