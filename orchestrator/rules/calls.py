"""This module decides how a task's function calls a step, and how it cancels its calls and concurrent waits.

Each call is a task of its own, so the rules for claims, failures and escalations apply to it. The caller
learns how a call has ended from `outcomes`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.events import types as events
from orchestrator.events.plan import StepPlan
from orchestrator.events.types import Failure, Payload
from orchestrator.limits import MAX_CALLS
from orchestrator.rules import checkpoints, failures, signals, tasks, undo
from orchestrator.rules.checkpoints import CallTrace
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.state import CallState, RecordedCall, RunState, StartedGroup, StepState, TaskState
from orchestrator.rules.tasks import holds_claim, require_claim, require_may_begin_work, task_event


@dataclass(slots=True)
class CallStep(Command):
    """This command creates the task for one call of a step. The `StepCalled` event describes its fields."""

    task: int
    fence: int
    name: str
    plan: StepPlan
    arguments: dict[str, Any]
    trace: CallTrace
    key: str | None = None
    affinity: str | None = None
    pin: str | None = None
    traceparent: str | None = None


@decides(CallStep)
def _call(state: RunState, command: CallStep, now_us: int) -> list[Payload]:
    caller, plan, trace = state.tasks[command.task], command.plan, command.trace
    if not checkpoints.is_new_call(state, caller, command, now_us):
        return []
    require_may_begin_work(state, caller, command.fence, now_us)
    if state.calls >= MAX_CALLS:
        message = (
            f"Run {state.id!r} has called steps {MAX_CALLS:,} times, which is the limit. Use "
            "ctx.continue_as_new, or move the calls into child runs."
        )
        error = Failure(type="LimitExceeded", message=message)
        return failures.fail_attempt(state, caller, error, "other", escalate="limit")
    earlier_plan, number = state.called.get(plan.name, (None, 0))
    label = f"{plan.name}#{number + 1}" if number else plan.name
    while label in state.steps or label in state.graph.nodes or label in state.graph.hooks:
        number += 1
        label = f"{plan.name}#{number + 1}"
    fields = {
        "task": state.last_task + 1,
        "step": label,
        "of": caller.id,
        "fence": command.fence,
        "name": command.name,
        "place": trace.place,
        "required": trace.required,
        "asked": trace.asked,
        "function": None if label == plan.name else plan.name,
        "plan": None if plan is earlier_plan or plan == earlier_plan else plan,
        "arguments": command.arguments,
        "key": command.key,
        "affinity": command.affinity,
        "pin": command.pin,
        "trace": command.traceparent,
    }
    called = events.StepCalled.__pydantic_validator__.validate_python(fields)
    return [*checkpoints.answer_events(caller, command.fence, trace.answers), called]


def _can_call(state: RunState, event: events.StepCalled) -> bool:
    caller = state.tasks[event.of or 0]
    is_new = event.step not in state.steps and event.step not in state.graph.nodes
    return (
        is_new
        and holds_claim(caller, event.fence)
        and event.name not in (caller.calls or ())
        and (event.task, event.role, event.index, event.delay) == (state.last_task + 1, "do", None, 0)
        and not (event.plan and (event.plan.each or event.plan.name != (event.function or event.step)))
    )


@evolves(events.StepCalled, valid_if=_can_call)
def _on_called(state: RunState, event: events.StepCalled, at_us: int) -> TaskState:
    caller, function = state.tasks[event.of or 0], event.function or event.step
    earlier = state.called.get(function)
    node = state.graph.call_node(event.step, event.plan or state.called[function][0])
    state.called[function] = node.plan, earlier[1] + 1 if earlier else 1
    state.calls += 1
    priority = state.priority + node.plan.priority
    task = TaskState(event.task, node, node.actions["do"], "do", priority, None, caller.purpose)
    task.key, task.affinity = event.key, event.affinity
    tasks.pin(task, event.pin)
    tasks.add(state, task)
    state.steps[event.step] = StepState([task], unclaimed=1)
    group = caller.started = caller.started or StartedGroup()
    task.call = CallState(
        name=event.name,
        task=caller,
        level=group.min_level,
        own=task,
        arguments=event.arguments,
        trace=event.trace,
    )
    group.members.append(task.call)
    group.max_level = max(group.max_level, group.min_level)
    checkpoints.record_subtask(caller, task, event, "step", task.call)
    return task


@dataclass(slots=True)
class CancelCalls(Command):
    """This command stops and undoes called steps, and ends concurrent waits, that their task no longer wants.

    `answers` has what the task's function has read since it last stored anything.
    """

    task: int
    fence: int
    names: Sequence[str]
    answers: Mapping[str, Any]


@decides(CancelCalls)
def _cancel(state: RunState, command: CancelCalls, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    require_claim(state, task, command.fence, now_us)
    names = [name for name in command.names if _can_cancel(task, name)]
    cancelled = [task_event(task, events.CallsCancelled, names=names)] if names else []
    return [*checkpoints.answer_events(task, command.fence, command.answers), *cancelled]


def _can_cancel(task: TaskState, name: str) -> bool:
    if (recorded := (task.calls or {}).get(name)) is None:
        return False
    if type(recorded.value) is CallState:
        return recorded.value.batch is None
    if type(recorded.value) is TaskState and recorded.value in (task.subtasks or ()):
        return True
    return (task.outcomes or {}).get(name, recorded).signal is not None


@evolves(
    events.CallsCancelled,
    valid_if=lambda state, event: all(_can_cancel(state.tasks[event.task], name) for name in event.names),
)
def _on_cancelled(state: RunState, event: events.CallsCancelled, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    calls, outcomes, steps = task.calls or {}, task.outcomes or {}, []
    for name in event.names:
        begun = calls[name].value
        if type(begun) is CallState:
            steps.append(begun)
        elif type(begun) is TaskState and begun.id in state.open:
            state.tasks_to_stop[begun] = None
        else:
            _return_signal(state, outcomes if name in outcomes else calls, name)
    undo.undo_some(state, steps)
    return task


def _return_signal(state: RunState, records: dict[str, RecordedCall], name: str) -> None:
    """Buffers a signal again, because the wait that consumed it was cancelled before it could return."""
    ended = records[name]
    assert ended.signal is not None
    signals.put_back(state, *ended.signal, ended.value)
    records[name] = ended._replace(signal=None)
