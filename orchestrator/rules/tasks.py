"""This module holds the life cycle that all tasks share: how a task is enqueued, ranked, paused and closed.

The other rules of a run build on it. The commands that a worker sends about a task are in `claims`.
"""

from itertools import islice
from typing import Any, TypeVar

from orchestrator.durations import micros
from orchestrator.errors import LeaseLost
from orchestrator.events import types as events
from orchestrator.events.snapshots import ClaimEnd
from orchestrator.events.types import Payload, Role, TaskEvent
from orchestrator.rules import outcomes, undo, unsettled_output
from orchestrator.rules.handler_registry import always, evolves
from orchestrator.rules.lanes import read_lane, shorten, write_lane
from orchestrator.rules.seeds_and_hashes import same_value
from orchestrator.rules.state import (
    DEADLINE_TASK,
    Phase,
    Purpose,
    RunState,
    StepState,
    TaskState,
    WaitState,
)

E = TypeVar("E", bound=TaskEvent)

# The ways in which a claim can have ended that mean it was taken from its holder.
LOST_CLAIM_ENDS = ("lost", "late", "ended_late")

# A step has at most this many tasks that have never been claimed, and gets more once there is room for a
# batch. So the size of a transaction, even one that cancels the run, does not grow with the number of items.
MAX_UNCLAIMED = 10_000
_MIN_BATCH = 1_000

# Ages are rounded to ticks, so that there are few distinct ranks. A tick is less than one point of
# priority, or else rounding could make a task tie with one of the next priority.
_TICK_US = 15_000_000
_TICKS_PER_POINT = 4
# This exceeds any priority plus age, so compensations are claimed before all other tasks.
_COMPENSATION_BOOST = 2**30


def task_event(task: TaskState, event_type: type[E], /, **fields: Any) -> E:
    """Returns an event of the given type about a task, with the fields that identify the task filled in."""
    fields["task"], fields["step"] = task.id, task.node.name
    if task.role != "do" or task.index is not None:
        fields["compensation"], fields["role"], fields["index"] = task.role == "undo", task.role, task.index
    # This is faster than calling the class, and most events are made here.
    return event_type.__pydantic_validator__.validate_python(fields)  # type: ignore[no-any-return]


def describes_its_task(state: RunState, event: TaskEvent) -> bool:
    """Returns whether an imported event agrees with its task on the step, kind of task and item index."""
    task = state.tasks[event.task]
    expected = task.node.name, task.role, task.index, task.role == "undo"
    return (event.step, event.role, event.index, event.compensation) == expected


# Checks on a task's claim


def holds_claim(task: TaskState, fence: int) -> bool:
    """Returns whether the task is running under the claim that has this fencing token."""
    return task.phase == "running" and task.fence == fence


def is_from_holder(state: RunState, event: Any) -> bool:
    """Returns whether an imported event carries the fencing token of its task's current claim."""
    return holds_claim(state.tasks[event.task], event.fence)


def is_within_timeout(task: TaskState, now_us: int) -> bool:
    """Returns whether the task's running attempt still has time left.

    A timeout counts even before a timer has recorded it. So a result that is overdue is treated the same
    whether it arrives before or after the timer fires.
    """
    return task.timeout_us is None or now_us < task.timeout_us


def must_stop(state: RunState, task: TaskState) -> bool:
    """Returns whether an undo requires this task to stop. Compensations and hooks never have to."""
    return (state.stop_us is not None and task.purpose == "forward") or task.stop_us is not None


def lease_lost(state: RunState, task: TaskState, fence: int) -> LeaseLost:
    """Returns the error for a caller whose claim on the task has ended."""
    end = state.ended_claims.get(fence, "lost")
    how = "was lost to a lease expiry, a timeout or an undo" if end in LOST_CLAIM_ENDS else f"already {end}"
    return LeaseLost(
        f"The claim on step {task.node.name!r} of run {state.id!r} {how}. Stop, and claim other work."
    )


def require_claim(state: RunState, task: TaskState, fence: int, now_us: int) -> None:
    """Raises `LeaseLost` unless the claim with this fencing token is current and within its timeout."""
    if not (holds_claim(task, fence) and is_within_timeout(task, now_us)):
        raise lease_lost(state, task, fence)


def require_may_begin_work(state: RunState, task: TaskState, fence: int, now_us: int) -> None:
    """Raises `LeaseLost` if the step must begin nothing new, because it lost its claim or is being undone."""
    require_claim(state, task, fence, now_us)
    if must_stop(state, task):
        what = "Run" if task.stop_us is None else "A part of run"
        raise LeaseLost(
            f"{what} {state.id!r} is being undone, so step {task.node.name!r} begins nothing new."
        )


# A task's place in its queue


def set_rank(task: TaskState, aged_from_us: int) -> None:
    """Sets the task's rank, which orders the ready tasks of a queue: the lowest rank is claimed first.

    A run gains one point of priority for each minute since `aged_from_us`. All runs age at the same rate, so
    their order never changes, and a database index can hold it.
    """
    task.aged_from_us = aged_from_us
    task.urgency = task.priority + _COMPENSATION_BOOST if task.purpose == "undo" else task.priority
    task.rank = aged_from_us // _TICK_US - task.urgency * _TICKS_PER_POINT


def rank_after_wait(state: RunState, task: TaskState, at_us: int) -> None:
    """Recomputes a task's place in its queue when it returns from a delay, a wait or an escalation.

    A task gains priority as it ages, but the time that it spent outside the queue does not count.
    """
    set_rank(task, min(task.aged_from_us + at_us - task.since_us, at_us))
    state.aged_from_us = max(state.aged_from_us, task.aged_from_us)


def lane_of(task: TaskState) -> str:
    """Returns the stored text of the task's lane (the group of tasks that the same workers can claim)."""
    if task.key is None and task.backlog is None:
        return task.action.lane
    keyed, backlog = task.key is not None, task.backlog and shorten(task.backlog)
    return write_lane(read_lane(task.action.lane)._replace(keyed=keyed, backlog=backlog))


def lane_and_key_of(task: TaskState) -> tuple[str, str | None]:
    """Returns the lane and the fairness key that an open task's row holds."""
    if task.key is None and task.backlog is None:
        return task.action.lane, None
    return lane_of(task), indexed_key_of(task)


def indexed_key_of(task: TaskState) -> str | None:
    """Returns the task's fairness key as it is stored in the task's row.

    A task that has no such key but is assigned to a particular worker gets "" instead of None. One partial
    index can then cover both the tasks with a key and the assigned tasks.
    """
    return shorten(task.key) if task.key is not None else None if task.backlog is None else ""


# Enqueuing tasks


def start_steps(state: RunState) -> list[Payload]:
    """Returns the events that enqueue the first task of each step whose predecessors are all done."""
    delay, nodes = 0 if state.last_task else state.delay, state.graph.nodes
    return [
        events.TaskEnqueued(
            task=task_id, step=step, compensation=False, role=nodes[step].first_role, delay=delay
        )
        for task_id, step in enumerate(state.steps_to_start, state.last_task + 1)
    ]


def delay_turn(state: RunState) -> list[Payload]:
    """Returns the event that starts the timer of a delayed call of an entity, which then awaits its turn."""
    step = state.graph.roots[0]
    return [events.TaskEnqueued(task=1, step=step, compensation=False, role="wait", delay=state.delay)]


def enqueue_items(state: RunState) -> list[Payload]:
    """Returns the events that enqueue the next batch of a step's tasks, such as the items of a fan-out.

    A step may have only so many unclaimed tasks. The batch is for the first step that has tasks left to
    enqueue and is far enough below that limit.
    """
    for name in state.steps_to_fill:
        step = state.steps[name]
        if room := _room_for_tasks(step):
            indexes = [None] if step.items is None else range(len(step.tasks), len(step.items))[:room]
            return [
                events.TaskEnqueued(task=task_id, step=name, compensation=False, index=index)
                for task_id, index in enumerate(indexes, state.last_task + 1)
            ]
    return []


def enqueue_compensations(state: RunState) -> list[Payload]:
    """Returns the events that enqueue the due compensations, within each step's limit on unclaimed tasks."""
    due = [
        task
        for name, tasks in state.tasks_to_compensate.items()
        for task in islice(tasks, _room_for_tasks(state.steps[name]))
    ]
    return [_enqueue_for(task, "undo", new_id) for new_id, task in enumerate(due, state.last_task + 1)]


def stop_tasks(state: RunState) -> list[Payload]:
    """Returns the events that stop the calls and waits which are no longer wanted, while the run goes on."""
    return [
        task_event(task, events.StopRequested if task.phase == "running" else events.TaskCancelled)
        for task in state.tasks_to_stop
    ]


def next_bypass_event(state: RunState) -> Payload:
    """Returns the event that takes a run past the next task that failed or whose `when` was false.

    The event skips the task, or enqueues the fallback that supplies a substitute result.
    """
    task = next(iter(state.tasks_to_bypass))
    if task.pending_undo is not None and task.pending_undo.then == "fallback":
        return _enqueue_for(task, "fallback", state.last_task + 1)
    return task_event(task, events.StepSkipped)


def enqueue_hook(state: RunState) -> list[Payload]:
    """Returns the event that enqueues the next due call of one of the saga's hooks.

    A step has one `on_escalation` call at a time, so the escalations of its items are reported together.
    There is no event if every due call must wait for an earlier one.
    """
    for key, (task, _) in state.hooks_to_call.items():
        earlier = state.escalation_hooks.get(key) if isinstance(key, str) else None
        if earlier is None or earlier.id not in state.open or earlier.phase == "escalated":
            name = "on_end" if key is None else "on_escalation" if isinstance(key, str) else key[0]
            of = None if task is None else task.id
            return [events.TaskEnqueued(task=state.last_task + 1, step=name, role="hook", of=of)]
    return []


def _room_for_tasks(step: StepState) -> int:
    return MAX_UNCLAIMED - step.unclaimed if step.unclaimed <= MAX_UNCLAIMED - _MIN_BATCH else 0


def _enqueue_for(original: TaskState, role: Role, new_id: int) -> Payload:
    """Returns the event that enqueues a compensation or a fallback for the task `original`."""
    pending = original.pending_undo
    return events.TaskEnqueued(
        task=new_id,
        step=original.node.name,
        compensation=role == "undo",
        role=role,
        index=original.index,
        of=original.id,
        undoes=pending.to_compensate[0] if role == "undo" and pending else None,
    )


def _can_be_enqueued(state: RunState, event: events.TaskEnqueued) -> bool:
    if event.task != state.last_task + 1 or event.compensation != (event.role == "undo"):
        return False
    if event.role == "hook":
        return event.index is None
    if event.role in ("undo", "fallback") or (event.role == "wait" and event.of is not None):
        original = state.tasks[event.of or DEADLINE_TASK]
        is_open = state.ended_us is None or original.purpose == "hook"
        return is_open and (original.node.name, original.index) == (event.step, event.index)
    if state.ended_us is not None:
        return False
    if event.role == "wait":
        return state.gated and [event] == delay_turn(state)
    step = None if event.role == state.graph.nodes[event.step].first_role else state.steps[event.step]
    return event.of is None and event.index == (None if not step or step.items is None else len(step.tasks))


@evolves(events.TaskEnqueued, valid_if=_can_be_enqueued)
def _on_enqueued(state: RunState, event: events.TaskEnqueued, at_us: int) -> TaskState:
    name, role, of = event.step, event.role, None if event.of is None else state.tasks[event.of]
    node = state.graph.hooks[name] if role == "hook" else of.node if of else state.graph.nodes[name]
    action = (of.action if of else node.actions["do"]) if role == "wait" else node.actions[role]
    priority = state.priority + node.plan.priority
    task = TaskState(event.task, node, action, role, priority, event.index, purpose_of(role, of))
    task.of = of
    add(state, task)
    if event.delay:
        delay_until(task, at_us + micros(event.delay))
    if role == "hook":
        _add_hook(state, task)
    elif role != "wait":
        if role == node.first_role:
            state.steps[name] = StepState([task]) if role == "do" else StepState([], preparation=task)
            del state.steps_to_start[name]
            task.key, task.backlog = state.key, state.assign
            if state.continued_version:
                _adopt_kept_calls(state, task)
        elif of is None:
            _add_item(state, task)
        else:
            _add_compensation_or_fallback(state, task, of)
        state.steps[name].unclaimed += 1
    return task


def _adopt_kept_calls(state: RunState, function: TaskState) -> None:
    """Gives the calls that a workflow has kept from before it continued as new a caller that the run has."""
    for task in state.tasks.values():
        if task.call is not None:
            task.call.task = function


def purpose_of(role: Role, of: TaskState | None) -> Purpose:
    """Returns whom a task works for, given its role and the task that it undoes, replaces or waits for."""
    if of is None:
        return "hook" if role == "hook" else "forward"
    if role in ("hook", "wait") or of.purpose == "hook":
        return "hook"
    return "undo" if role == "undo" else of.purpose


def add(state: RunState, task: TaskState) -> None:
    """Adds a new task to the run's open tasks."""
    state.tasks[task.id] = state.open[task.id] = task
    state.last_task, task.labels = task.id, state.labels
    set_rank(task, state.aged_from_us)
    if task.purpose == "forward":
        state.open_forward += 1
    elif task.purpose == "hook":
        state.open_hooks += 1


def pin(task: TaskState, worker: str | None) -> None:
    """Lets only the worker that a step's `pin` function has chosen claim the task, if it has chosen one."""
    if worker is not None:
        task.pin, task.action = worker, task.action.pinned_to(worker)


def _add_item(state: RunState, task: TaskState) -> None:
    step = state.steps[task.node.name]
    if step.routes:
        task.key, task.affinity = step.routes[len(step.tasks)]
    if step.pins:
        pin(task, step.pins[len(step.tasks)])
    step.tasks.append(task)
    if len(step.tasks) >= len(step.items or ()):
        del state.steps_to_fill[task.node.name]


def _add_compensation_or_fallback(state: RunState, task: TaskState, original: TaskState) -> None:
    pending = original.pending_undo
    if pending is None:
        raise LookupError(original.id)
    if task.role == "undo":
        pending.compensation, fence = task, pending.to_compensate.pop(0)
        task.key, task.affinity, task.undoes = original.key, original.affinity, fence
        task.subject = original.result if fence is None else (original.late_results or {}).get(fence)
        task.calls = dict(pending.writes) or None
        pin(task, original.pin)
    else:
        pending.then = None
    undo.update_progress(state, original)


def _add_hook(state: RunState, task: TaskState) -> None:
    key: str | tuple[str, int] | None = None
    if task.of is not None:
        key = task.of.node.name
        state.escalation_hooks[key], task.of = task, None
    elif task.node.name != "on_end":
        key = [each for each in state.hooks_to_call if type(each) is tuple and each[0] == task.node.name][0]  # noqa: RUF015
    _, task.subject = state.hooks_to_call.pop(key)


# What a preparation lists


def _is_being_prepared(state: RunState, event: TaskEvent) -> bool:
    return state.tasks[event.task].phase == "running" and event.role == "prepare"


@evolves(events.ItemsListed, valid_if=_is_being_prepared)
def _on_items_listed(state: RunState, event: events.ItemsListed, at_us: int) -> TaskState:
    step = state.steps[event.step]
    step.items, step.model = step.items or [], event.model
    step.items += event.items
    return state.tasks[event.task]


@evolves(events.RoutesListed, valid_if=_is_being_prepared)
def _on_routes_listed(state: RunState, event: events.RoutesListed, at_us: int) -> TaskState:
    step = state.steps[event.step]
    step.routes = step.routes or []
    step.routes += event.routes
    if event.pins:
        step.pins = step.pins or []
        step.pins += event.pins
    return state.tasks[event.task]


# Changes of phase that several events share


def end_claim(state: RunState, task: TaskState, end: ClaimEnd, *, had_no_effect: bool = False) -> None:
    """Records how the task's claim ended, and leaves the task ready."""
    state.ended_claims[task.fence] = end
    task.phase, task.due_us, task.timeout_us = "ready", None, None
    if end == "lost":
        task.lost_fences = [*task.lost_fences, task.fence]
    if end != "released":
        task.paused_after_us = None
        task.interruptions += end != "paused"
    if end in ("lost", "failed") and (task.chunks or task.unsettled_spendings):
        unsettled_output.discard(state, task)
    if state.pivots:
        undo.pivot_claim_ended(state, task, had_no_effect=had_no_effect)


def pause_attempt(state: RunState, task: TaskState, at_us: int) -> None:
    """Ends the task's claim but not its attempt, which the next claim resumes.

    The time that the attempt has already run still counts towards its timeout.
    """
    timeout, timeout_us = task.action.timeout, task.timeout_us
    end_claim(state, task, "paused", had_no_effect=True)
    task.paused_after_us = micros(timeout) - (timeout_us - at_us) if timeout and timeout_us else 0
    # This attempt has got further than any attempt whose worker died.
    task.owner, task.has_lost_lease = None, False


def delay_until(task: TaskState, until_us: float) -> None:
    """Delays the task until the given time, or makes it ready at once if that time is 0."""
    task.phase, task.due_us = ("delayed", int(until_us)) if until_us else ("ready", None)


def stop_waiting(state: RunState, task: TaskState) -> WaitState:
    """Removes the record of what the task is waiting for, and returns that record."""
    wait, task.wait = task.wait, None
    if wait is None:
        raise LookupError(task.id)
    state.waits_to_end.pop(task, None)
    for name in wait.signals:
        del state.signal_waiters[name][task]
        if not state.signal_waiters[name]:
            del state.signal_waiters[name]
    return wait


def close_escalation(state: RunState, task: TaskState) -> None:
    """Closes the task's escalation to an operator.

    If the run was showing this task's error, it now shows the error of the next escalated task, if any.
    """
    del state.escalations[task.escalation or 0]
    task.escalation = None
    state.blocked_by_pivot.pop(task, None)
    if task.purpose == "hook":
        return
    state.escalated -= 1
    if state.error is task.error and not (state.undoing or state.abandoned):
        other = next((each for each, _ in state.escalations.values() if each.purpose != "hook"), None)
        state.error, state.error_step = (other.error, other.node.name or None) if other else (None, None)


def close(state: RunState, task: TaskState, phase: Phase) -> None:
    """Ends the task with the status `phase`, and lets an undo that was waiting for the task go on."""
    task.phase, task.due_us = phase, None
    del state.open[task.id]
    if task.chunks:
        unsettled_output.on_task_closed(state, task)
    if task.subtasks:
        state.tasks_to_stop |= {each: None for each in task.subtasks if each.role == "wait"}
    if state.tasks_to_stop:
        state.tasks_to_stop.pop(task, None)
    if not task.fence and task.role not in ("hook", "wait"):
        state.steps[task.node.name].unclaimed -= 1
    if task.call is not None:
        undo.on_call_closed(state, task.call)
    elif task.role == "undo" and task.of is not None and task.of.pending_undo is not None:
        task.of.pending_undo.compensation = None
        undo.update_progress(state, task.of)
    if task.purpose == "hook":
        state.open_hooks -= 1
    elif task.purpose == "forward":
        state.open_forward -= 1
        if state.stop_us is not None:
            undo.compensate_if_stopped(state)


def close_with_result(state: RunState, task: TaskState, result: Any) -> None:
    """Completes the task with a result from its claim's holder or an operator, and lets the run go on."""
    task.result, task.error, task.completed_version = result, None, state.version
    close(state, task, "completed")
    if task.role == "do":
        _advance_past(state, task)
        for fence in task.late_results or ():
            compare_late_result(state, task, fence)
    elif task.role == "prepare":
        _apply_preparation(state, task)
    elif task.role == "fallback" and task.of is not None:
        task.of.phase, task.of.result = "completed", result
        _advance_past(state, task.of)


def compare_late_result(state: RunState, task: TaskState, fence: int) -> None:
    """Flags a result that came after its claim was lost, if it differs from the task's recorded result.

    `fence` is the fencing token of the lost claim.
    """
    if task.late_results and not same_value(task.late_results[fence], task.result):
        state.results_to_dispute[fence] = task


def _advance_past(state: RunState, task: TaskState) -> None:
    """Counts a task as done. After a step's last task, marks the following steps that can now start."""
    step = state.steps[task.node.name]
    step.unsettled -= 1
    if task.call is not None:
        outcomes.settle_call(state, task.call, "completed", task.result)
        return
    if step.unsettled > 0 or state.stop_us is not None:
        return
    for name in task.node.followers:
        done = state.predecessors_done.pop(name, 0) + 1
        if done == len(state.graph.nodes[name].after):
            state.steps_to_start[name] = None
        else:
            state.predecessors_done[name] = done


def _apply_preparation(state: RunState, task: TaskState) -> None:
    step = state.steps[task.node.name]
    if state.undoing:
        return
    if task.result is False:
        state.tasks_to_bypass[task] = None
    elif task.node.plan.each and not step.items:
        step.items = []
        _advance_past(state, task)
    else:
        step.unsettled = len(step.items or [None])
        state.steps_to_fill[task.node.name] = None


@evolves(events.TaskCancelled, valid_if=always)
def _on_cancelled(state: RunState, event: events.TaskCancelled, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    if task.phase == "running":
        end_claim(state, task, "lost")
    elif task.phase == "escalated":
        close_escalation(state, task)
    elif task.wait is not None:
        stop_waiting(state, task)
    close(state, task, "cancelled")
    if task.role == "wait" and task.of is not None and task.of.subtasks:
        task.of.subtasks.pop(task, None)
    return task


@evolves(events.StopRequested, valid_if=lambda state, event: state.tasks[event.task].phase == "running")
def _on_stop_requested(state: RunState, event: events.StopRequested, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    del state.tasks_to_stop[task]
    task.stop_us = at_us + micros(state.graph.plan.grace)
    return task


@evolves(events.StepSkipped, valid_if=always)
def _on_skipped(state: RunState, event: events.StepSkipped, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.phase, task.result = "skipped", None
    if task.pending_undo is not None:
        task.pending_undo.then = None
    del state.tasks_to_bypass[task]
    _advance_past(state, task)
    return task


def revoke_at(state: RunState, task: TaskState) -> int | None:
    """Returns when a running task loses its claim to a timeout or an undo, even if its lease is renewed."""
    stop_us = task.stop_us or (state.stop_us if task.purpose == "forward" else None)
    return task.timeout_us if stop_us is None else min(stop_us, task.timeout_us or stop_us)


def may_crash_workers(task: TaskState) -> bool:
    """Returns whether a ready task is about to use its last attempt, and may have crashed a worker before.

    The sign of a crash is that one of the task's leases has expired.
    """
    counted = task.attempts - task.uncounted_attempts
    return task.has_lost_lease and counted + 1 >= task.action.retry.max_attempts
