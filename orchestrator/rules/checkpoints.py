"""What a task keeps for its later passes: the calls that it has made, and the answers that led to them."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, TypeVar

from orchestrator.events import types as events
from orchestrator.events.types import CallEvent, Payload
from orchestrator.rules.commands import BeginWait, SpawnChild, StoreCheckpoint
from orchestrator.rules.common import task_event
from orchestrator.rules.state import Memo, RecordedAnswer, RunState, TaskState

C = TypeVar("C", bound=CallEvent)

# How the names of stored errors, and of claims on markers and their releases, begin.
ERROR, CLAIM, RELEASE = "error ", "claim ", "release "
# Before the name of an error whose call is made again, though the step must then go the same way.
AGAIN = "again "
# In the name of a handler's call.
ON_ERROR = " on error"
_ANSWERS_PER_EVENT = 1_000


def call(
    task: TaskState, command: BeginWait | StoreCheckpoint | SpawnChild, kind: type[C], /, **fields: Any
) -> list[Payload]:
    """The answers that are not stored yet, and then the call's own event."""
    answers, place, required, asked = command.trace
    stored = task.answers or {}
    new = [(key, value) for key, value in answers.items() if key not in stored or stored[key].value is None]
    pages = (dict(new[at : at + _ANSWERS_PER_EVENT]) for at in range(0, len(new), _ANSWERS_PER_EVENT))
    fields |= {"name": command.name, "place": list(place), "required": required, "asked": asked}
    return [
        *(task_event(task, events.AnswersStored, fence=command.fence, answers=page) for page in pages),
        task_event(task, kind, fence=command.fence, **fields),
    ]


def checkpoints_in(memos: Mapping[str, Memo]) -> dict[str, Any]:
    """Those that a step can read by name."""
    return {
        name: memo.value
        for name, memo in memos.items()
        if memo.kind == "checkpoint" and memo.effect != "request"
    }


def on_answers(state: RunState, event: events.AnswersStored, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.answers = task.answers or {}
    task.answers.update(
        (name, RecordedAnswer(value, len(task.memos or ()))) for name, value in event.answers.items()
    )
    return task


def on_checkpointed(state: RunState, event: events.Checkpointed, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    memo = Memo("checkpoint", event.value, event.fence, None, tuple(event.emitted), effect=event.effect)
    remember_call(task, event, memo)
    if event.effect == "write" and task.role == "undo" and task.of is not None and task.of.debt is not None:
        task.of.debt.writes[event.name] = Memo("checkpoint", event.value, effect="write")
    return task


def remember_call(task: TaskState, event: CallEvent, memo: Memo) -> None:
    remember(task, event.name, memo._replace(required=event.required, asked=event.asked))
    note_place(task, event)


def remember(task: TaskState, name: str, memo: Memo) -> None:
    if task.memos is None:
        task.memos = {}
    task.memos[name], task.uncertain = memo._replace(attempt=task.attempts), True


def note_place(task: TaskState, event: CallEvent) -> None:
    """After progress, the attempt under way counts as the first.

    A new name alone is no progress, or a step that names a checkpoint at random would be retried for ever.
    """
    if event.place > list(task.furthest):
        task.furthest, task.forgiven, task.deferrals = event.place, task.attempts - 1, 0


def forget(task: TaskState, names: Iterable[str], *, defers: bool = False) -> None:
    """A call that had failed is made again, as are the claim and the release of a marker that was given up.

    The step may then go another way. An answer without a value keeps such a call's place in the record.
    """
    answers, memos = task.answers or {}, task.memos or {}
    for given in names:
        if (name := given.removeprefix(AGAIN)) in answers:
            answer = answers.pop(name)
            if name.startswith((ERROR, CLAIM)):
                answers[name] = answer._replace(value=None)
                loosen(task, answer.memos if name == given else len(memos))
        elif given in memos and given.startswith(RELEASE):
            del memos[given]
        elif memo := memos.get(given):
            # A start or a signal with other arguments would be a second one, unless it only reported.
            forgotten = memo.forgotten or defers or memo.effect == "write" or ON_ERROR in given
            memos[given] = memo._replace(required=False, forgotten=forgotten)


def loosen(task: TaskState, kept: int) -> None:
    """A later pass need not make the calls that came after the first `kept`."""
    memos = task.memos or {}
    for name, memo in list(islice(memos.items(), kept, None)):
        memos[name] = memo._replace(required=False)
