"""This module records what a step has done so far, to be replayed when the step's function runs again.

A *pass* is one execution of a step's function from its first line. A wait or a retry leads to a new pass. A
*call* is a checkpoint, a wait, a call of a step or the start of a child run. An *answer* is a value that the
step read from its context, or an error that it caught. Answers are stored together with the next call.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol

from orchestrator.events import types as events
from orchestrator.events.types import CallEvent, CheckpointKind, Emission, Payload, StepCalled, WaitKind
from orchestrator.rules import outcomes, unsettled_output
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.state import CallState, RecordedAnswer, RecordedCall, RunState, StartedWork, TaskState
from orchestrator.rules.tasks import is_from_holder, require_claim, task_event

# The name of a call or an answer shows what kind it is. These parts of names are a stored format.
# An answer that holds the error with which a call failed:
CAUGHT_ERROR_PREFIX = "error "
# An answer that holds the outcome of a claim on a marker:
MARKER_CLAIM_PREFIX = "claim "
# An answer that says that the function cancelled a call or a wait, and after how many seconds:
CANCELLED_PREFIX = "cancel of "
# The answer "order 3" names the third call or wait of an async function to return or to be cancelled:
ORDER_PREFIX = "order "
# An answer that lists the calls that were made inside a checkpoint:
INNER_CALLS_PREFIX = "inside "
# A call of `ctx.commit`:
COMMIT_PREFIX = "commit "
# A call that released a marker:
MARKER_RELEASE_PREFIX = "release "
# A call that was made in an `except` or `finally` block:
ERROR_HANDLER_INFIX = " on error"
# In an event's `forgets`, this marks a caught error. The call that raised the error is made again, and the
# step must then still make the calls that it had recorded after that one:
SAME_PATH_PREFIX = "again "


_ANSWERS_PER_EVENT = 1_000


class CallTrace(NamedTuple):
    """A call trace says how a step's function reached a stored `ctx` call, such as a checkpoint.

    `answers` has the values that the function has read from `ctx` and the errors that it has caught. `place`
    is how far into the function the call lies. `required` means that the function must repeat the call when
    it runs again, and `asked` is a hash of the call's arguments.
    """

    answers: Mapping[str, Any] = MappingProxyType({})
    place: Sequence[int] = ()
    required: bool = False
    asked: str = ""


NO_TRACE = CallTrace()


class _TracedCommand(Protocol):
    """This protocol has the fields of every command that stores a `ctx` call, such as a checkpoint."""

    fence: int
    name: str
    trace: CallTrace


@dataclass(slots=True)
class StoreCheckpoint(Command):
    """This command stores a named value, so that the step need not compute it when it runs again."""

    task: int
    fence: int
    name: str
    value: Any
    emitted: Sequence[Emission] = ()
    trace: CallTrace = NO_TRACE
    effect: CheckpointKind = "value"


@decides(StoreCheckpoint)
def _store_checkpoint(state: RunState, command: StoreCheckpoint, now_us: int) -> list[Payload]:
    """Stores the checkpoint even if the step must stop for an undo, because its compensation may need it."""
    task = state.tasks[command.task]
    if not is_new_call(state, task, command, now_us):
        return []
    emitted, effect = list(command.emitted), command.effect
    return call_events(
        task, command, events.Checkpointed, value=command.value, emitted=emitted, effect=effect
    )


def is_new_call(state: RunState, task: TaskState, command: _TracedCommand, now_us: int) -> bool:
    """Returns whether the task has yet to store a `ctx` call, such as a checkpoint, of the command's name.

    Raises `LeaseLost` if the command's claim has ended, unless that same claim recorded the call.
    """
    recorded = task.calls.get(command.name) if task.calls else None
    if recorded is not None and recorded.fence == command.fence:
        return False
    require_claim(state, task, command.fence, now_us)
    return recorded is None


def call_events(
    task: TaskState, command: _TracedCommand, event_type: type[CallEvent], /, **fields: Any
) -> list[Payload]:
    """Returns the events that store a step's `ctx` call, such as a checkpoint or a wait.

    The call's own event comes last. The events before it store the values that the step has newly read from
    `ctx`, and the errors that it has caught.
    """
    trace = command.trace
    fields.update(name=command.name, place=list(trace.place), required=trace.required, asked=trace.asked)
    return [
        *answer_events(task, command.fence, trace.answers),
        task_event(task, event_type, fence=command.fence, **fields),
    ]


def answer_events(task: TaskState, fence: int, answers: Mapping[str, Any]) -> list[Payload]:
    """Returns the events that store those of a step's reads and caught errors that are not stored yet."""
    if not answers:
        return []
    stored = task.answers or {}
    new = [(key, value) for key, value in answers.items() if key not in stored or stored[key].value is None]
    pages = (
        dict(new[start : start + _ANSWERS_PER_EVENT]) for start in range(0, len(new), _ANSWERS_PER_EVENT)
    )
    return [task_event(task, events.AnswersStored, fence=fence, answers=page) for page in pages]


def checkpoints_in(calls: Mapping[str, RecordedCall]) -> dict[str, Any]:
    """Returns the values of the checkpoints that a step or its compensation can read, by name."""
    return {
        name: call.value
        for name, call in calls.items()
        if call.kind == "checkpoint" and call.effect != "request"
    }


@evolves(events.AnswersStored, valid_if=is_from_holder)
def _on_answers_stored(state: RunState, event: events.AnswersStored, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    task.answers, calls_before = task.answers or {}, len(task.calls or ())
    task.answers.update((name, RecordedAnswer(value, calls_before)) for name, value in event.answers.items())
    return task


@evolves(events.Checkpointed, valid_if=is_from_holder)
def _on_checkpointed(state: RunState, event: events.Checkpointed, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    call = RecordedCall(
        "checkpoint", event.value, event.fence, None, tuple(event.emitted), effect=event.effect
    )
    record_call_event(task, event, call)
    if event.effect == "write" and task.role == "undo" and task.of and task.of.pending_undo:
        task.of.pending_undo.writes[event.name] = RecordedCall("checkpoint", event.value, effect="write")
    return task


def record_call_event(task: TaskState, event: CallEvent, call: RecordedCall) -> None:
    """Adds the `ctx` call in an event, such as a checkpoint, to the calls that the task will replay.

    If the call lies further into the step than any before, the task's count of attempts starts again.
    """
    record_call(task, event.name, call._replace(required=event.required, asked=event.asked))
    note_progress(task, event)


def record_subtask(
    caller: TaskState,
    subtask: TaskState,
    event: CallEvent | StepCalled,
    kind: WaitKind | Literal["step"],
    value: Any,
) -> None:
    """Adds the beginning of a called step or a concurrent wait to the calls that its task will replay."""
    if caller.calls is None:
        caller.calls = {}
    caller.calls[event.name] = RecordedCall(
        kind, value, event.fence, required=event.required, asked=event.asked, attempt=caller.attempts
    )
    caller.may_have_effect = True
    note_progress(caller, event)
    outcomes.add_subtask(caller, subtask)


def record_call(task: TaskState, name: str, call: RecordedCall) -> None:
    """Stores a `ctx` call, such as a checkpoint, in the task's state, with the current attempt's number."""
    if task.calls is None:
        task.calls = {}
    task.calls[name], task.may_have_effect = call._replace(attempt=task.attempts), True


def note_progress(task: TaskState, event: CallEvent | StepCalled) -> None:
    """Restarts the task's count of attempts if this `ctx` call lies further into the step than any before.

    Progress is judged by the call's position, and not by whether its name is new. Otherwise a step that names
    a checkpoint at random would be retried forever. The call also settles the task's chunks and spending.
    """
    if task.chunks or task.unsettled_spendings:
        unsettled_output.settle(task, event.name if type(event) is events.Checkpointed else "")
    if event.place > list(task.furthest_place):
        task.furthest_place, task.uncounted_attempts, task.deferrals = event.place, task.attempts - 1, 0


def forget(task: TaskState, entries: Sequence[str], *, is_deferral: bool = False) -> None:
    """Lets a step that failed or raised `RetryAfter` run again without replaying what led to that.

    Each entry names a stored `ctx` call, or an answer (a value that the step read, or an error that it
    caught). `SAME_PATH_PREFIX` before an answer's name means that the step's later calls are still required.
    """
    answers, calls = task.answers or {}, task.calls or {}
    # The failure has passed through these scopes, so the retry must do again what they have undone.
    if scopes := [entry for entry in entries if entry in calls and calls[entry].kind == "undo"]:
        members = [work for each in scopes for work in outcome_of(task, each).members]
        forget_undone(task, filter(_was_undone, members), scopes)
    for entry in entries:
        if (name := entry.removeprefix(SAME_PATH_PREFIX)) in answers:
            answer = answers.pop(name)
            if _is_outcome_of_call(name):
                # The call is made again. An answer without a value keeps the call's place in the record.
                answers[name] = answer._replace(value=None)
                may_take_other_path = name == entry
                if may_take_other_path:
                    make_optional(task, answer.calls_before)
        elif entry in calls and _is_marker_release(entry):
            # The next pass claims the marker again, so it must also release the marker again.
            del calls[entry]
        elif call := calls.get(entry):
            # A different call may replace this one only after a deferral, or if this one is a write or was
            # made in an error handler. Otherwise a start or a signal with other arguments would be sent
            # twice.
            is_replaceable = is_deferral or call.effect == "write" or _is_in_error_handler(entry)
            calls[entry] = call._replace(required=False, forgotten=call.forgotten or is_replaceable)


def _was_undone(work: StartedWork) -> bool:
    """Returns whether an undo has covered this work. An undo leaves out what has been committed."""
    pending = work.own.pending_undo if type(work) is CallState else None
    return work.batch is not None and not (pending and pending.is_final)


def outcome_of(task: TaskState, name: str) -> RecordedCall:
    """Returns the record of how a task's call or wait has ended, or else the record of how it began."""
    return (task.outcomes or {}).get(name) or (task.calls or {})[name]


def forget_undone(task: TaskState, undone: Iterable[StartedWork], waits: Iterable[str] = ()) -> None:
    """Lets a task call steps and start children again that have been undone, and forgets the waits for them.

    `waits` names further waits to forget. The function may then take another path, so it may leave out or
    replace the calls that came later.
    """
    calls, forgotten = task.calls or {}, set(undone)
    names = {each.name for each in forgotten if each.name in calls and calls[each.name].value is each}
    names.update(waits, (name for name in calls if not forgotten.isdisjoint(outcome_of(task, name).members)))
    names.update(_forget_order(task, names))
    is_later = False
    for name, call in list(calls.items()):
        if name in names:
            is_later = True
            del calls[name]
            (task.outcomes or {}).pop(name, None)
            (task.answers or {}).pop(CANCELLED_PREFIX + name, None)
        elif is_later and call.effect == "request" and name.startswith(COMMIT_PREFIX):
            # The calls that are made again must be committed again.
            del calls[name]
        elif is_later:
            calls[name] = call._replace(required=False, forgotten=type(call.value) is CallState)


def _forget_order(task: TaskState, names: Collection[str]) -> list[str]:
    """Forgets the order in which an async function got its outcomes, from the first of these calls onwards.

    Returns the calls and waits that the function cancelled from then on, since the retry may need them.
    """
    answers, calls = task.answers or {}, task.calls or {}
    order = {key: answer.value for key, answer in answers.items() if key.startswith(ORDER_PREFIX)}
    numbered = sorted(order, key=lambda key: int(key.removeprefix(ORDER_PREFIX)))
    cancelled = []
    for key in dropwhile(lambda key: order[key].removeprefix(CANCELLED_PREFIX) not in names, numbered):
        del answers[key]
        name = order[key].removeprefix(CANCELLED_PREFIX)
        is_cancelled = name != order[key] and name in calls
        if is_cancelled and (type(work := calls[name].value) is not CallState or _was_undone(work)):
            cancelled.append(name)
    return cancelled


def _is_outcome_of_call(answer_name: str) -> bool:
    """Returns whether a value kept for a step's replay is the outcome of a `ctx` call, not a plain read.

    Such an outcome is the error that a call raised, or the result of claiming a marker (a key that agents
    compete for).
    """
    return answer_name.startswith((CAUGHT_ERROR_PREFIX, MARKER_CLAIM_PREFIX))


def _is_marker_release(call_name: str) -> bool:
    return call_name.startswith(MARKER_RELEASE_PREFIX)


def _is_in_error_handler(call_name: str) -> bool:
    return ERROR_HANDLER_INFIX in call_name


def make_optional(task: TaskState, start: int) -> None:
    """Lets the step leave out its stored `ctx` calls from the index `start` onwards when it runs again."""
    calls = task.calls or {}
    for name, call in list(islice(calls.items(), start, None)):
        calls[name] = call._replace(required=False)
