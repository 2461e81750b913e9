"""This module holds the rules for a run as a whole: its start, cancellation, undo, timeout and end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.durations import micros
from orchestrator.errors import Conflict, Refused
from orchestrator.events import types as events
from orchestrator.events.types import Amounts, Failure, Lineage, Payload, Source
from orchestrator.rules import tasks, undo
from orchestrator.rules.handler_registry import Command, always, decides, evolves, operator_action
from orchestrator.rules.seeds_and_hashes import same_value
from orchestrator.rules.state import DEADLINE_TASK, CallState, RunState, TaskState
from orchestrator.rules.tasks import task_event

# A caller that computes a delay from a due time reads its own clock, some time before the start is stored.
_DELAY_TOLERANCE_S = 30


def check_version(state: RunState, expected: int | None, verb: str) -> None:
    """Raises `Conflict` if the run is not at the version that the caller expects.

    `verb` names the caller's action in the error message, such as "cancel".
    """
    if expected not in (None, state.version):
        raise Conflict(
            f"Run {state.id!r} is at version {state.version}, not {expected}. "
            f"Read it again before you {verb}."
        )


# Starting


@dataclass(slots=True)
class StartRun(Command):
    """This command starts a run. The `RunStarted` event describes all its fields except `options`."""

    saga: str
    seed: str
    input: Any
    labels: dict[str, str]
    priority: int = 0
    delay: float = 0
    lineage: Lineage | None = None
    gated: bool = False
    rerun_of: str | None = None
    key: str | None = None
    assign: str | None = None
    source: Source | None = None
    trace: str | None = None
    budget: Amounts | None = None
    # The keyword arguments that the caller chose. If a run with this id exists, it must have the same.
    options: Mapping[str, Any] = field(default_factory=dict)


@decides(StartRun)
def _start(state: RunState, command: StartRun, now_us: int) -> list[Payload]:
    if state.version:
        _check_repeated_start(state, command, now_us)
        return []
    started = events.RunStarted(
        saga=state.graph.plan.saga,
        plan=state.graph.digest,
        seed=command.seed,
        input=command.input,
        labels=command.labels,
        priority=command.priority,
        delay=command.delay,
        lineage=command.lineage,
        gated=command.gated,
        rerun_of=command.rerun_of,
        key=command.key,
        assign=command.assign,
        source=command.source,
        trace=command.trace,
        budget=command.budget,
    )
    return [started]


def _check_repeated_start(state: RunState, command: StartRun, now_us: int) -> None:
    """Raises `Conflict` if a run with this id exists but was started with other arguments.

    The error names the first difference. Only the caller's arguments are compared, because a deploy may have
    changed the code or a policy file.
    """
    plan = state.graph.plan
    if command.saga != plan.saga:
        raise _id_conflict(state, f"exists, and is of saga {plan.saga!r}")
    if not same_value(state.first_input, command.input):
        raise _id_conflict(state, "exists with another input")
    if "queue" in command.options and not (len(plan.steps) == 1 and plan.steps[0].remote):
        raise _id_conflict(state, "exists, and is not a standalone task")
    recorded = _recorded_options(state)
    for name, given in command.options.items():
        if name == "delay":
            is_same = _is_same_delay(state, given, now_us)
        elif name in ("labels", "priority"):
            # These do not change what runs or where, so a repeat may leave them out.
            is_same = not given or recorded[name] == given
        else:
            is_same = recorded[name] == given or name in plan.steps[0].do.set_for_step
        if not is_same:
            raise _id_conflict(state, f"exists with {name}={recorded[name]!r}, not {given!r}")


def _recorded_options(state: RunState) -> dict[str, Any]:
    step = state.graph.plan.steps[0]
    return {
        "labels": state.first_labels,
        "priority": state.priority,
        "delay": state.delay,
        "budget": state.budget,
        "key": state.key,
        "assign": state.assign,
        # A caller gives the remaining options only for a standalone task.
        "queue": step.do.queue,
        "pin": step.do.pin,
        "requires": step.do.requires,
        "on_failure": step.on_failure,
        **dict(step.do.retry),
    }


def _is_same_delay(state: RunState, delay: float, now_us: int) -> bool:
    """Returns whether a repeated request to start a run asks for the same delay as the first request.

    Any delay between the original one and what is left of it by now counts as the same.
    """
    if delay and not state.delay:
        return False
    left = state.delay - (now_us - state.created_us) / 1e6
    return left - _DELAY_TOLERANCE_S <= delay <= state.delay + _DELAY_TOLERANCE_S


def _id_conflict(state: RunState, difference: str) -> Conflict:
    return Conflict(f"Run {state.id!r} {difference}. Use another id.")


@evolves(events.RunStarted, valid_if=lambda state, event: state.version == 0)
def _on_started(state: RunState, event: events.RunStarted, at_us: int) -> None:
    state.seed, state.input, state.labels = event.seed, event.input, event.labels
    state.first_input, state.first_labels = event.input, event.labels
    state.priority, state.delay, state.created_us = event.priority, event.delay, at_us
    state.lineage, state.gated, state.source = event.lineage, event.gated, event.source
    state.key, state.assign, state.aged_from_us = event.key, event.assign, at_us
    state.trace, state.budget = event.trace, event.budget
    state.steps_to_start = dict.fromkeys(state.graph.roots)
    if state.graph.plan.timeout is not None and not event.gated:
        start_timeout(state, at_us + micros(event.delay))


@evolves(events.RunReleased, valid_if=lambda state, event: state.gated)
def _on_released(state: RunState, event: events.RunReleased, at_us: int) -> None:
    state.gated = False
    if state.undoing:
        undo.compensate_if_stopped(state)
    else:
        start_timeout(state, at_us)


@dataclass(slots=True)
class ReplaceInput(Command):
    """This command gives a delayed run another input and a new delay. `is_still_delayed` must be true."""

    input: Any
    delay: float
    labels: dict[str, str] = field(default_factory=dict)


def is_still_delayed(state: RunState, now_us: int) -> bool:
    """Returns whether a run's start is still delayed, so that none of its code has seen its input."""
    is_untouched = not (state.fences or state.undoing or state.continued_version) and bool(state.open)
    return is_untouched and all(
        task.phase == "delayed" and (task.due_us or 0) > now_us for task in state.open.values()
    )


@decides(ReplaceInput)
def _replace_input(state: RunState, command: ReplaceInput, now_us: int) -> list[Payload]:
    return [events.InputReplaced(input=command.input, delay=command.delay, labels=command.labels)]


@evolves(events.InputReplaced, valid_if=lambda state, event: is_still_delayed(state, 0))
def _on_input_replaced(state: RunState, event: events.InputReplaced, at_us: int) -> None:
    state.input, state.has_new_input, due_us = event.input, True, at_us + micros(event.delay)
    state.labels, state.has_new_labels = event.labels, True
    for task in state.open.values():
        task.due_us, task.labels = due_us, event.labels
    start_timeout(state, due_us)


# Cancelling and undoing


@dataclass(slots=True)
class CancelRun(Command):
    """This command cancels a run: its steps are stopped, and their compensations then run."""

    reason: str = ""
    expected_version: int | None = None


@decides(CancelRun)
def _cancel(state: RunState, command: CancelRun, now_us: int) -> list[Payload]:
    check_version(state, command.expected_version, "cancel")
    if _is_cancel_redundant(state):
        return []
    if refusal := _cancel_refusal(state):
        raise Refused(f"Run {state.id!r} {refusal}.")
    return start_undo(state, events.UndoStarted(outcome="cancelled", reason=command.reason))


@operator_action("cancel")
def _allows_cancel(state: RunState) -> bool:
    return not _is_cancel_redundant(state) and _cancel_refusal(state) is None


def _is_cancel_redundant(state: RunState) -> bool:
    return state.undoing and (state.ended_us is None or state.outcome == "cancelled")


def _cancel_refusal(state: RunState) -> str | None:
    # A late result can reopen a compacted run, but its snapshot has kept nothing for undoing the other steps.
    if state.ended_us is not None or state.snapshot_version:
        return f"has ended as {state.outcome}, so it cannot be cancelled"
    if state.pivots:
        return "is past its pivot, so it goes only forward and cannot be cancelled"
    return None


def start_undo(state: RunState, started: events.UndoStarted, ended: TaskState | None = None) -> list[Payload]:
    """Returns the events that begin a run's undo: `started`, then a `TaskCancelled` for each idle task.

    Compensations and hooks are not cancelled, and running tasks get the plan's grace period to stop. The task
    `ended` is left out, because the caller's own events end it.
    """
    idle = (task for task in state.open.values() if task.purpose == "forward" and task.phase != "running")
    return [started, *(task_event(task, events.TaskCancelled) for task in idle if task is not ended)]


def undo_caused_by(
    failed: TaskState, error: Failure | None = None, cause: str | None = None
) -> events.UndoStarted:
    """Returns the event that starts a run's undo because of this task's failure. See `failed_step`."""
    return events.UndoStarted(outcome="compensated", step=failed_step(failed, error, cause), task=failed.id)


def failed_step(task: TaskState, error: Failure | None, cause: str | None) -> str | None:
    """Returns the name of the step to blame for a task's error, which the call or wait `cause` has led to.

    That is the task's own step, unless the task has only passed on the error of a step that it called.
    """
    if task.calls and cause is not None and cause in task.calls:
        ended = (task.outcomes or {}).get(cause) or task.calls[cause]
        for work in ended.members or [task.calls[cause].value]:
            if type(work) is CallState and error is not None and work.own.error == error:
                return failed_step(work.own, error, work.own.failed_wait)
    return task.node.name or None


@evolves(events.UndoStarted, valid_if=lambda state, event: not state.undoing and state.ended_us is None)
def _on_undo_started(state: RunState, event: events.UndoStarted, at_us: int) -> None:
    state.undo_outcome, state.stop_us = event.outcome, at_us + micros(state.graph.plan.grace)
    state.error_step, state.gated = event.step, event.gated
    if event.task is None:
        state.error = event.error or Failure(type="Cancelled", message=event.reason)
    else:
        failed = mark_timed_out(state) if event.task == DEADLINE_TASK else state.tasks[event.task]
        state.error = failed.error
    stop_timeout(state)
    undo.begin(state)


# The run's timeout, which is kept as the task `DEADLINE_TASK`


def start_timeout(state: RunState, from_us: int) -> None:
    """Starts or restarts the run's timeout at `from_us`, if the run's plan has a timeout."""
    node, timeout = state.graph.deadline, state.graph.plan.timeout
    if timeout is not None:
        task = state.tasks.setdefault(
            DEADLINE_TASK, TaskState(DEADLINE_TASK, node, node.actions["deadline"], "deadline", 0)
        )
        task.phase, task.version = "waiting", state.version
        task.due_us = state.deadline_us = from_us + micros(timeout)


def time_out(state: RunState) -> list[Payload]:
    """Returns the events for a run whose timeout has passed, which normally begin its undo.

    A run that has passed a pivot step cannot be undone, so it is escalated to an operator instead.
    """
    task = state.tasks[DEADLINE_TASK]
    if state.pivots:
        return [task_event(task, events.TaskEscalated, why="pivot")]
    return start_undo(state, undo_caused_by(task))


def mark_timed_out(state: RunState) -> TaskState:
    """Sets a timeout error on the placeholder task that represents the run's timeout, and returns it."""
    task, state.deadline_us = state.tasks[DEADLINE_TASK], None
    message = f"The run did not end within its timeout of {state.graph.plan.timeout:g} s."
    task.error = Failure(type="TimeoutError", message=message)
    return task


def stop_timeout(state: RunState) -> None:
    """Cancels the run's timeout. If the timeout was escalated to an operator, closes that escalation."""
    if task := state.tasks.get(DEADLINE_TASK):
        if task.escalation is not None:
            tasks.close_escalation(state, task)
        task.phase, task.due_us, state.deadline_us = "cancelled", None, None


# Ending


def end(state: RunState) -> Payload:
    """Returns the event that ends a run that has nothing left to do."""
    if not (state.signals or state.unconsumed):
        # pydantic would be slow to copy the default.
        return events.RunEnded(status=state.outcome, unconsumed={})
    counts = {name: len(payloads) for name, payloads in state.signals.items()}
    # A run that was restored from a snapshot has the counts of its signals, but not their payloads.
    return events.RunEnded(status=state.outcome, unconsumed=counts or state.unconsumed)


def end_abandoned(state: RunState) -> list[Payload]:
    """Returns the events that cancel an abandoned run's tasks, except for its hooks, and end the run."""
    if state.ended_us is not None:
        return []
    # A concurrent wait ends with the function that it belongs to.
    to_cancel = (task for task in state.open.values() if (task.of or task).purpose != "hook")
    return [*(task_event(task, events.TaskCancelled) for task in to_cancel), end(state)]


@evolves(events.RunAbandoned, valid_if=always)
def _on_abandoned(state: RunState, event: events.RunAbandoned, at_us: int) -> None:
    state.abandoned = state.undo_incomplete = True
    state.steps_to_start.clear()
    state.tasks_to_compensate.clear()
    state.tasks_to_bypass.clear()
    state.error = state.error or Failure(type="Abandoned", message=event.reason)
    still_open = (child for child in state.children.values() if child.status is None and not child.detached)
    state.orders_to_send = {child: "abandon" for child in still_open if child.task.purpose != "hook"}


def _can_end(state: RunState, event: events.RunEnded) -> bool:
    return state.ended_us is None and len(state.open) == state.open_hooks and event.status == state.outcome


@evolves(events.RunEnded, valid_if=_can_end)
def _on_ended(state: RunState, event: events.RunEnded, at_us: int) -> None:
    state.ended_us, state.unconsumed = at_us, event.unconsumed
    if DEADLINE_TASK in state.tasks:
        stop_timeout(state)
    if "on_end" in state.graph.hooks and state.reported_outcome != event.status:
        state.reported_outcome, state.hooks_to_call[None] = event.status, (None, state.version)


@evolves(events.RunReopened, valid_if=always)
def _on_reopened(state: RunState, event: events.RunReopened, at_us: int) -> None:
    state.ended_us = None
