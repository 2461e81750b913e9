"""This module decides how a worker or external agent claims a task, and how that claim ends.

A claim ends when its holder completes, releases or defers the task, or when the claim expires. Failures are
in `failures`, and waits in `waits`. A command about a claim identifies it by its fencing token, `fence`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.durations import micros
from orchestrator.errors import Refused
from orchestrator.events import types as events
from orchestrator.events.plan import TaskPolicy
from orchestrator.events.types import DeferralScope, Emission, Failure, Payload
from orchestrator.rules import (
    checkpoints,
    failures,
    late_results,
    tasks,
    undo,
    unneeded_work,
    unsettled_output,
)
from orchestrator.rules.handler_registry import Command, always, decides, evolves
from orchestrator.rules.seeds_and_hashes import same_value
from orchestrator.rules.state import Route, RunState, TaskState
from orchestrator.rules.tasks import (
    holds_claim,
    is_from_holder,
    is_within_timeout,
    lease_lost,
    must_stop,
    task_event,
)

_ROUTES_PER_EVENT = 1_000


@dataclass(slots=True)
class AssignTask(Command):
    """This command assigns a ready task to one worker, by putting it in that worker's own backlog."""

    task: int
    worker: str


@decides(AssignTask)
def _assign(state: RunState, command: AssignTask, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    return [task_event(task, events.TaskAssigned, worker=command.worker)] if task.phase == "ready" else []


def _is_ready(state: RunState, event: events.TaskEvent) -> bool:
    return state.tasks[event.task].phase == "ready"


@evolves(events.TaskAssigned, valid_if=_is_ready)
def _on_assigned(state: RunState, event: events.TaskAssigned, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.backlog = event.worker
    return task


@dataclass(slots=True)
class ClaimTask(Command):
    """This command claims a ready task for `lease` seconds, even if it is assigned to another worker.

    For an external agent, `proof` is a hash of the secret in the claim's id. `policy` has any retry, timeout
    and failure settings that replace those in the run's plan.
    """

    task: int
    worker: str
    lease: float
    proof: str = ""
    policy: TaskPolicy | None = None


@decides(ClaimTask)
def _claim(state: RunState, command: ClaimTask, now_us: int) -> list[Payload]:
    task, worker = state.tasks[command.task], command.worker
    if task.phase != "ready":
        raise Refused(f"Step {task.node.name!r} of run {state.id!r} is {task.phase}, not ready.")
    claimed = task_event(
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
    return [task_event(task, events.TaskStolen, victim=task.backlog, worker=worker), claimed]


@evolves(events.TaskStolen, valid_if=_is_ready)
def _on_stolen(state: RunState, event: events.TaskStolen, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.backlog = None
    return task


def _is_next_claim(state: RunState, event: events.TaskClaimed) -> bool:
    task = state.tasks[event.task]
    attempt = task.attempts + (task.paused_after_us is None)
    return (task.phase, event.fence, event.attempt) == ("ready", state.fences + 1, attempt)


@evolves(events.TaskClaimed, valid_if=_is_next_claim)
def _on_claimed(state: RunState, event: events.TaskClaimed, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if not task.fence and task.role != "hook":
        state.steps[event.step].unclaimed -= 1
    task.phase, task.owner, task.attempts = "running", event.worker, event.attempt
    state.fences = task.fence = event.fence
    task.starts += 1
    task.due_us = at_us + micros(event.lease)
    if (policy := event.policy) is not None:
        task.policy, task.action = policy, replace(task.action, retry=policy.retry, timeout=policy.timeout)
    if task.action.timeout is not None:
        task.timeout_us = at_us + micros(task.action.timeout) - (task.paused_after_us or 0)
    if task.node.plan.pivot:
        undo.pass_pivot(state, task)
    return task


@dataclass(slots=True)
class CompleteTask(Command):
    """This command reports the result of a claimed task."""

    task: int
    fence: int
    result: Any
    emitted: Sequence[Emission] = ()
    # From a preparation: the step's items in pages, the name of their class, and their keys and affinities.
    pages: Sequence[list[Any]] = ()
    model: str | None = None
    routes: Sequence[Route] = ()
    took_us: int = 0
    # The versions of the facts that the result depends on. The engine checks these before the rule runs.
    expect: Mapping[str, int] | None = None
    # The checkpoints that the attempt made after it had lost its claim.
    late_checkpoints: dict[str, Any] | None = None
    # From a preparation whose step has a `pin` function: its result for each route.
    pins: Sequence[str | None] = ()
    # From a workflow: the result is the input with which to continue as new.
    continues: bool = False
    # From an entity's handler that has changed the entity's state: a list of the one new state.
    new_state: Sequence[Any] = ()


@decides(CompleteTask)
def _complete(state: RunState, command: CompleteTask, now_us: int) -> list[Payload]:
    """Records a task's result, or a `LateResult` event if the worker had already lost its claim.

    A late result raises no error here, so the caller must tell the worker that its claim was lost.
    """
    task, fence = state.tasks[command.task], command.fence
    if holds_claim(task, fence):
        if not is_within_timeout(task, now_us):
            failed, *consequences = failures.time_out(state, task)
            return [failed, _late_result(task, command), *consequences]
        completed = task_event(
            task,
            events.TaskCompleted,
            fence=fence,
            result=command.result,
            took_us=command.took_us,
            continues=command.continues,
        )
        if not (command.pages or command.routes or command.emitted or task.started or command.new_state):
            return [completed]
        emitted = (
            task_event(task, events.Emitted, type=each.type, data=each.data) for each in command.emitted
        )
        changed = (task_event(task, events.StateChanged, state=each) for each in command.new_state)
        return [*_list_items(task, command), *unneeded_work.drop(state, task), *changed, completed, *emitted]
    end = state.ended_claims.get(fence)
    if end == "late" or (end == "completed" and same_value(task.result, command.result)):
        return []
    if end in ("lost", "failed", "released", "paused", "ended_late"):
        return [_late_result(task, command)]
    raise lease_lost(state, task, fence)


def _list_items(task: TaskState, command: CompleteTask) -> list[Payload]:
    routes, pins, size = command.routes, command.pins, _ROUTES_PER_EVENT
    pages = (slice(start, start + size) for start in range(0, len(routes), size))
    return [
        *(task_event(task, events.ItemsListed, items=page, model=command.model) for page in command.pages),
        *(task_event(task, events.RoutesListed, routes=routes[page], pins=pins[page]) for page in pages),
    ]


def _late_result(task: TaskState, command: CompleteTask) -> Payload:
    unstored = command.late_checkpoints or {}
    return task_event(
        task, events.LateResult, fence=command.fence, result=command.result, checkpoints=unstored
    )


def _can_complete(state: RunState, event: events.TaskCompleted) -> bool:
    if event.continues and not state.is_workflow(state.tasks[event.task]):
        return False
    return is_from_holder(state, event) and (event.role != "prepare" or _matches_listing(state, event))


def _matches_listing(state: RunState, event: events.TaskCompleted) -> bool:
    """Returns whether the result of the task that prepares a step agrees with what that task has listed.

    Such a task lists the step's items, and a fairness key and worker affinity for each. Its result says
    whether to run the step or, for a step with `each=`, how many items there are.
    """
    step, result = state.steps[event.step], event.result
    if step.pins and len(step.pins) != len(step.routes or ()):
        return False
    if result is False or not state.graph.nodes[event.step].plan.each:
        return type(result) is bool and step.items is None and len(step.routes or [None]) == 1
    count = len(step.items or ())
    return type(result) is int and result == count and (not step.routes or len(step.routes) == count)


@evolves(events.TaskCompleted, valid_if=_can_complete)
def _on_completed(state: RunState, event: events.TaskCompleted, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    tasks.end_claim(state, task, "completed")
    tasks.close_with_result(state, task, event.result)
    if event.continues and not state.undoing:
        state.continues = True
        undo.commit(state)
    return task


@evolves(events.StateChanged, valid_if=lambda state, event: bool(state.source and state.source.entity))
def _on_state_changed(state: RunState, event: events.StateChanged, at_us: int) -> TaskState:
    state.new_state = [event.state]
    return state.tasks[event.task]


@evolves(events.Emitted, valid_if=always)
def _on_emitted(state: RunState, event: events.Emitted, at_us: int) -> None:
    """Does nothing, because a user's own event does not affect the run."""


@dataclass(slots=True)
class ReleaseTask(Command):
    """This command gives up a claim before the task's code has started, so that no attempt is used."""

    task: int
    fence: int


@decides(ReleaseTask)
def _release(state: RunState, command: ReleaseTask, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if holds_claim(task, command.fence):
        return _cancel_if_undoing(state, task, task_event(task, events.TaskReleased, fence=command.fence))
    if state.ended_claims.get(command.fence) == "released":
        return []
    raise lease_lost(state, task, command.fence)


@evolves(events.TaskReleased, valid_if=is_from_holder)
def _on_released(state: RunState, event: events.TaskReleased, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    tasks.end_claim(state, task, "released", had_no_effect=True)
    task.owner = task.backlog = None
    task.starts -= 1
    task.attempts -= task.paused_after_us is None
    return task


@dataclass(slots=True)
class DeferTask(Command):
    """This command gives up a claim and makes the task ready after `delay` seconds. It uses no attempt."""

    task: int
    fence: int
    delay: float
    scope: DeferralScope = "task"
    # See `checkpoints.forget`.
    forgets: Sequence[str] = ()
    # The step did not ask to be deferred. For example, other code blocked its event loop.
    interrupted: bool = False


@decides(DeferTask)
def _defer(state: RunState, command: DeferTask, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    deferred = task_event(
        task,
        events.TaskDeferred,
        fence=command.fence,
        interrupted=command.interrupted,
        delay=failures.deferral_delay(command.delay, task.deferrals, task.action.retry),
        scope="task" if command.scope == "key" and task.key is None else command.scope,
        forgets=list(command.forgets),
    )
    return events_for_pause(state, task, command.fence, [deferred], now_us)


def events_for_pause(
    state: RunState, task: TaskState, fence: int, pausing: list[Payload], now_us: int
) -> list[Payload]:
    """Returns the events for a step that gives up its claim in order to resume the same attempt later.

    Normally those are the events given as `pausing`. If the claim has timed out or has ended already, the
    events for that case are returned instead.
    """
    if holds_claim(task, fence):
        if not is_within_timeout(task, now_us):
            return failures.time_out(state, task)
        return _cancel_if_undoing(state, task, *pausing)
    if state.ended_claims.get(fence) == "paused":
        return []
    return late_results.end_without_result(state, task, fence)


def _cancel_if_undoing(state: RunState, task: TaskState, *ending: Payload) -> list[Payload]:
    """Returns the events that end a claim, followed by `TaskCancelled` if the task must stop for an undo."""
    return [*ending, task_event(task, events.TaskCancelled)] if must_stop(state, task) else [*ending]


@evolves(events.TaskDeferred, valid_if=is_from_holder)
def _on_deferred(state: RunState, event: events.TaskDeferred, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if event.interrupted:
        # The step's code may have had an effect, and may still report a late result.
        tasks.end_claim(state, task, "lost")
        task.owner = task.backlog = None
    else:
        tasks.pause_attempt(state, task, at_us)
    # The step repeats the call that was deferred, so it gets its whole timeout again.
    task.paused_after_us = 0
    unsettled_output.discard(state, task)
    task.deferrals += 1
    task.interruptions += 1
    checkpoints.forget(task, event.forgets, is_deferral=True)
    tasks.delay_until(task, event.delay and at_us + micros(event.delay))
    return task


@dataclass(slots=True)
class MoveTimeout(Command):
    """This command makes a running attempt time out `left` seconds from now. None pauses the timeout."""

    task: int
    fence: int
    left: float | None


@decides(MoveTimeout)
def _move_timeout(state: RunState, command: MoveTimeout, now_us: int) -> list[Payload]:
    """Moves an attempt's timeout, even if the timeout has passed, as long as no event has recorded that.

    The attempt is not to blame for the lost time. Other code was blocking its event loop, or its report could
    not reach the database.
    """
    task = state.tasks[command.task]
    if not holds_claim(task, command.fence) or task.action.timeout is None:
        return []
    return [task_event(task, events.TimeoutMoved, fence=command.fence, left=command.left)]


@evolves(events.TimeoutMoved, valid_if=is_from_holder)
def _on_timeout_moved(state: RunState, event: events.TimeoutMoved, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.timeout_us = None if event.left is None else at_us + micros(event.left)
    return task


@dataclass(slots=True)
class ExpireClaim(Command):
    """This command ends a claim whose lease or timeout has run out, or that did not stop for an undo.

    When an undo begins, a running step has a grace period to stop before it loses its claim.
    """

    task: int
    fence: int
    # When the latest renewal of the lease ends, if the lease was renewed.
    renewed_us: int | None = None
    # The holder's process is known to have ended, so the lease ends now.
    holder_is_dead: bool = False


@decides(ExpireClaim)
def _expire(state: RunState, command: ExpireClaim, now_us: int) -> list[Payload]:
    """Ends a task's claim, but only if the claim is still current and overdue.

    The check is needed because the sender found the claim in a projection, which may since have changed.
    """
    task = state.tasks[command.task]
    if not holds_claim(task, command.fence):
        return []
    lease_us = max(task.due_us or 0, command.renewed_us or 0)
    if command.holder_is_dead:
        lease_us = min(lease_us, now_us)
    revoke_us = tasks.revoke_at(state, task)
    if revoke_us is not None and revoke_us <= min(now_us, lease_us):
        if revoke_us == task.timeout_us:
            return failures.time_out(state, task)
        return [task_event(task, events.TaskCancelled)]
    if lease_us > now_us:
        return []
    expired = task_event(task, events.LeaseExpired, worker=task.owner, fence=task.fence)
    if must_stop(state, task) or failures.has_attempts(task) or failures.is_blameless(state, task):
        return _cancel_if_undoing(state, task, expired)
    message = f"Worker {task.owner!r} died or lost touch during attempt {task.attempts}, which was the last."
    error = Failure(type="LeaseExpired", message=message)
    return [expired, *failures.fail_attempt(state, task, error, "other", revoked=True)]


@evolves(events.LeaseExpired, valid_if=is_from_holder)
def _on_lease_expired(state: RunState, event: events.LeaseExpired, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    tasks.end_claim(state, task, "lost")
    if failures.is_blameless(state, task):
        task.uncounted_attempts += 1
    else:
        task.has_lost_lease = True
    task.owner = task.backlog = None
    return task
