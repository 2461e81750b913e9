"""This module decides how a running function tells the world how far it has got, and makes its work final.

A function can set the run's labels, publish a value and commit. Each of those is recorded like a checkpoint,
so that the function does not repeat it when it runs again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.events import types as events
from orchestrator.events.types import CallEvent, Payload
from orchestrator.limits import MAX_LABELS, MAX_PUBLISHED, check_count
from orchestrator.rules import checkpoints, undo
from orchestrator.rules.checkpoints import CallTrace
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.state import RecordedCall, RunState, TaskState
from orchestrator.rules.tasks import is_from_holder, require_may_begin_work


@dataclass(slots=True)
class SetLabels(Command):
    """This command adds labels to a run, or replaces their values. `LabelsSet` describes its fields."""

    task: int
    fence: int
    name: str
    trace: CallTrace
    labels: dict[str, str]
    numbers: Sequence[str] = ()
    times: Sequence[str] = ()


@decides(SetLabels)
def _set_labels(state: RunState, command: SetLabels, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if not checkpoints.is_new_call(state, task, command, now_us):
        return []
    check_count(len(state.labels | command.labels), MAX_LABELS, "labels")
    kinds = {"numbers": list(command.numbers), "times": list(command.times)}
    return checkpoints.call_events(task, command, events.LabelsSet, labels=command.labels, **kinds)


@evolves(events.LabelsSet, valid_if=is_from_holder)
def _on_labels_set(state: RunState, event: events.LabelsSet, at_us: int) -> TaskState:
    # The old mapping is not changed, since events and child runs share it.
    state.labels, state.has_new_labels = state.labels | event.labels, True
    return _record(state, event)


@dataclass(slots=True)
class PublishValue(Command):
    """This command publishes a value under the name `key`, in place of any earlier value."""

    task: int
    fence: int
    name: str
    trace: CallTrace
    key: str
    value: Any


@decides(PublishValue)
def _publish(state: RunState, command: PublishValue, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if not checkpoints.is_new_call(state, task, command, now_us):
        return []
    check_count(len(state.published) + (command.key not in state.published), MAX_PUBLISHED, "published names")
    return checkpoints.call_events(task, command, events.ValuePublished, key=command.key, value=command.value)


@evolves(events.ValuePublished, valid_if=is_from_holder)
def _on_published(state: RunState, event: events.ValuePublished, at_us: int) -> TaskState:
    state.published[event.key] = event.value
    return _record(state, event)


@dataclass(slots=True)
class CommitWork(Command):
    """This command makes the run's completed steps and child runs final, so that no undo covers them."""

    task: int
    fence: int
    name: str
    trace: CallTrace
    # See `WorkCommitted`.
    calls: Sequence[str] = ()
    children: Sequence[str] = ()


@decides(CommitWork)
def _commit(state: RunState, command: CommitWork, now_us: int) -> list[Payload]:
    task = state.tasks[command.task]
    if not checkpoints.is_new_call(state, task, command, now_us):
        return []
    require_may_begin_work(state, task, command.fence, now_us)
    calls = [name for name in command.calls if name in (task.calls or ())]
    return checkpoints.call_events(
        task, command, events.WorkCommitted, calls=calls, children=list(command.children)
    )


@evolves(
    events.WorkCommitted, valid_if=lambda state, event: is_from_holder(state, event) and not state.undoing
)
def _on_committed(state: RunState, event: events.WorkCommitted, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    calls = ((task.calls or {})[name].value for name in event.calls)
    undo.leave_out_of_commits(state, task, [*calls, *(state.children[each] for each in event.children)])
    undo.commit(state)
    return _record(state, event)


def _record(state: RunState, event: CallEvent) -> TaskState:
    task = state.tasks[event.task]
    checkpoints.record_call_event(
        task, event, RecordedCall("checkpoint", None, event.fence, effect="request")
    )
    return task
